"""The messages between a region's gateways."""

from msgspec import Raw, field

from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.values import Message


class Beacon(Message, frozen=True):
    """A gateway's periodic announcement that it is alive."""

    gateway: str
    format: int  # the newest that it can read and write
    file_written_s: float  # when the region file that it started with was written
    epoch: int | None = None  # the epoch that it believes it leads
    archived: int = 0  # the last sequence in its archive


class ArchiveRequest(Message, frozen=True):
    """Asks a gateway for a page of the archive's file that holds a sequence. A short page is the last."""

    sequence: int
    offset: int


class RelayedCommand(Message, frozen=True):
    """A command on its way to the leader. An empty message only asks how far the leader has read."""

    kind: str
    command: Raw
    trace: dict[str, str] = field(default_factory=dict)  # W3C trace context


class RelayReply(Message, frozen=True):
    sequence: int  # the last that the leader had applied when it answered
    refusal: Reason | None = None
    unavailable: str | None = None
    faulted: bool = False
    trouble: Reason | None = None  # in answer to an empty message: why the leader cannot do all of its work
