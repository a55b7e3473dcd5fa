"""Workers that outlived the edge's last life, and that no assignment has claimed since."""

from collections.abc import Iterable, Mapping
from enum import Enum, auto

from msgspec import Struct

from spanloom_edge.core.instructions import Effects
from spanloom_edge.core.reconcile.feed import Feed, Position
from spanloom_edge.core.reconcile.parts import LivePart
from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.log.observations import UnknownPart, UnknownPartsReported


class Orphan(Struct, frozen=True):
    attempt: AttemptId
    position: Position  # of the log that asked for it
    gpus: dict[str, int]  # masks, by node
    is_running: bool = True  # or else its workers were only held, or have ended
    lost_after_s: float | None = None


class Disposition(Enum):
    WAITS = auto()  # for the first assignments
    UNKNOWN = auto()  # a restore has lost it: it runs on, and the log is told
    FOREIGN = auto()  # it comes from another or a rewound log, and runs on
    STALE = auto()  # the log has given it up: it is stopped
    CUT_OFF = auto()  # its `lost_after_s` is up: it is killed


class Orphans:
    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._found: list[Orphan] = []
        # Remembered, because a rewound log grows past their version again and still knows nothing of them.
        self._foreign: set[AttemptId] = set()

    def replace(self, found: Iterable[Orphan]) -> None:
        self._found = list(found)
        self._foreign &= {survivor.attempt for survivor in self._found}

    def claim(self, attempt: AttemptId) -> bool:
        """Whether there was any of this attempt."""
        before = len(self._found)
        self._found = [survivor for survivor in self._found if survivor.attempt != attempt]
        return len(self._found) < before

    def runs(self, attempt: AttemptId) -> bool:
        return any(survivor.is_running for survivor in self._found if survivor.attempt == attempt)

    def fate(self, survivor: Orphan) -> Disposition:
        """As far as the log decides it."""
        position, origin = self._feed.position, survivor.position
        if position is None:
            return Disposition.WAITS
        if self._predates_restore(survivor):
            return Disposition.UNKNOWN if self._feed.spares(survivor.attempt) else Disposition.STALE
        if not position.follows(origin):
            self._foreign.add(survivor.attempt)
        return Disposition.FOREIGN if survivor.attempt in self._foreign else Disposition.STALE

    def any_stray_runs(self) -> bool:
        return any(
            survivor.is_running and self.fate(survivor) is Disposition.STALE for survivor in self._found
        )

    def unknown_parts(self) -> list[UnknownPart]:
        """Spared or not, each is reported until it is gone."""
        return [
            UnknownPart(survivor.attempt, survivor.gpus)
            for survivor in self._found
            if survivor.is_running and self._predates_restore(survivor)
        ]

    def _predates_restore(self, survivor: Orphan) -> bool:
        log, origin = self._feed.log, survivor.position
        return log is not None and log[0] == origin.log_id and log[1] > origin.incarnation


class UnknownParts:
    def __init__(
        self, cluster: str, feed: Feed, live: Mapping[AttemptId, LivePart], survivors: Orphans
    ) -> None:
        self._cluster, self._feed, self._live, self._survivors = cluster, feed, live, survivors
        self.attempts: set[AttemptId] = set()
        self._told: UnknownPartsReported | None = None

    def unspared(self) -> list[AttemptId]:
        """With those that no gateway will end: a start that hangs, and a slice with no unknown job in it."""
        gangs = {attempt: self._live[attempt].part.gang for attempt in sorted(self.attempts)}
        busy_slices = {gang.slice for gang in gangs.values() if not gang.is_slice}
        unspared = []
        for attempt, gang in gangs.items():
            is_of_use = gang.slice in busy_slices if gang.is_slice else self._live[attempt].has_started
            if not (is_of_use and self._feed.spares(attempt)):
                unspared.append(attempt)
        return unspared

    def report(self) -> Effects:
        """All of them and the survivors like them, if that is news."""
        if self._feed.incarnation == 1:
            return []
        parts = [UnknownPart(attempt, self._live[attempt].booking.by_node()) for attempt in self.attempts]
        parts = sorted(parts + self._survivors.unknown_parts(), key=lambda part: part.attempt)
        before = self._told
        self._told = UnknownPartsReported(self._cluster, self._feed.incarnation, tuple(parts))
        return [] if self._told == before else [self._told]
