"""The stored form of a snapshot."""

from spanloom_schemas.log.chain import Head
from spanloom_schemas.log.saved_state import SavedState
from spanloom_schemas.spec.region import RegionConfig
from spanloom_schemas.values import Message, TraceContext

SNAPSHOT_FORMAT = 1


class SavedSequences(Message, frozen=True):
    count: int
    latest: list[int]


class Snapshot(Message, frozen=True):
    """A region's state at one position of its log, with what a reader needs to go on from there."""

    format: int
    head: Head
    earlier_hashes: list[str]  # the running hashes just before the head's, oldest first
    events: int
    fence: int
    fence_hash: str
    epoch: int
    started_config: RegionConfig | None
    traces: dict[str, TraceContext]
    set_aside: SavedSequences
    repeated: SavedSequences
    counters: dict[str, dict[str, int]]
    state: SavedState
