"""The requests that the gateway sends to an edge's health monitor, and the replies."""

from typing import Literal

from msgspec import field

from spanloom_schemas.log.observations import HealthChanged, NicHealthChanged
from spanloom_schemas.spec.hardware import GpuCount, Health, SpineLink
from spanloom_schemas.values import Amount, Document, Message, Name, Token

ReadFailure = Literal["unreachable", "slow", "huge", "malformed", "empty"]


class Target(Document, frozen=True):
    """A node, one of its GPUs or NICs, or else a link."""

    node: Name | None = None
    cluster: Token | None = None  # needed only if two clusters have a node of that name
    gpu: GpuCount | None = None
    nic: Name | None = None
    spine: tuple[Token, Token] | None = None

    def __post_init__(self) -> None:
        if (self.node is None) == (self.spine is None):
            raise ValueError("name either a node or a spine link")
        if sum(part is not None for part in (self.gpu, self.nic, self.spine)) > 1:
            raise ValueError("name only one of a GPU, a NIC and a spine link")


class Fault(Target, frozen=True):
    health: Literal["throttled", "faulty", "down"] = "faulty"
    gbps: Amount | None = None  # what is left of a link

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.gbps is None) != (self.spine is None):
            raise ValueError("a spine link needs `gbps`, and nothing else takes it")


class LoggedHealth(Message, frozen=True):
    """The log's view of one cluster's health, so that its edge can report any difference."""

    verdicts: list[HealthChanged]
    links: list[SpineLink]
    reserved_gbps: dict[str, float]  # by peer
    nics: list[NicHealthChanged] = field(default_factory=list)


class MonitorRequest(Message, frozen=True):
    logged: LoggedHealth
    actor: str = ""
    inject: Fault | None = None
    repair: Target | None = None


class DeviceView(Message, frozen=True, omit_defaults=False):
    cluster: str
    node: str
    gpu: int | None
    nic: str | None  # with neither, it is the whole node
    health: Health | Literal["unknown"]
    since_s: float | None
    reasons: tuple[str, ...]
    jobs: tuple[str, ...] = ()  # the jobs that run on it
    moved: tuple[str, ...] = ()  # unfinished jobs that were moved off it
    job_ids: tuple[str, ...] = ()  # of `jobs`, in the same order
    moved_ids: tuple[str, ...] = ()


class SourceView(Message, frozen=True, omit_defaults=False):
    """The read counts of one telemetry source, since its edge started."""

    cluster: str
    name: str
    reads: int
    failures: dict[ReadFailure, int]
    failing: int  # nodes whose last read failed; at most 1 for a source that is read once
    last_error: str | None
    unmatched: int = 0  # readings of its last answer that name no node of the cluster
    first_unmatched: str | None = None  # what the first of those names


class MonitorReply(Message, frozen=True):
    """The details of health that only an edge has: no decision uses them, so they are not logged."""

    devices: list[DeviceView] = field(default_factory=list)  # whatever has no readings
    omitted: int = 0  # further devices, for which a message has no room
    sources: list[SourceView] = field(default_factory=list)
    stepped_s: dict[str, float] = field(default_factory=dict)  # when each link last changed, by peer
    error: str | None = None
