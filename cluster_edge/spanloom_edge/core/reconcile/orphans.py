"""Workers that no assignment accounts for, after an edge's restart or a restore of the log."""

from collections.abc import Iterable, Mapping
from enum import Enum, auto

from msgspec import Struct

from spanloom_edge.core.instructions import Effects
from spanloom_edge.core.reconcile.feed import Feed, Position
from spanloom_edge.core.reconcile.parts import LivePart
from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.log.observations import UnknownPart, UnknownPartsReported


class Orphan(Struct, frozen=True):
    """Workers that the backend found, and that no live part claims."""

    attempt: AttemptId
    position: Position  # of the log that assigned it
    gpus: dict[str, int]  # masks, by node
    is_running: bool = True  # false if its workers were only held, or have ended
    lost_after_s: float | None = None


class Disposition(Enum):
    PENDING = auto()  # no assignments have arrived yet: it runs on
    UNKNOWN = auto()  # a restore has lost it: it runs on, and the log is told
    FOREIGN = auto()  # it comes from another or a rewound log, and runs on
    STALE = auto()  # the log has given it up: it is stopped
    CUT_OFF = auto()  # its `lost_after_s` is up: it is killed


class Orphans:
    """The current orphans, and what the log's position means for each."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._orphans: list[Orphan] = []
        # Remembered, because a rewound log grows past their version again and still knows nothing of them.
        self._foreign: set[AttemptId] = set()

    def replace(self, orphans: Iterable[Orphan]) -> None:
        self._orphans = list(orphans)
        self._foreign &= {orphan.attempt for orphan in self._orphans}

    def claim(self, attempt: AttemptId) -> bool:
        """Removes the attempt's orphans, and returns whether there were any."""
        before = len(self._orphans)
        self._orphans = [orphan for orphan in self._orphans if orphan.attempt != attempt]
        return len(self._orphans) < before

    def runs(self, attempt: AttemptId) -> bool:
        return any(orphan.is_running for orphan in self._orphans if orphan.attempt == attempt)

    def disposition_of(self, orphan: Orphan) -> Disposition:
        """Returns what to do with an orphan, going by the log alone."""
        position, origin = self._feed.position, orphan.position
        if position is None:
            return Disposition.PENDING
        if self._predates_restore(orphan):
            return Disposition.UNKNOWN if self._feed.allows_unknown(orphan.attempt) else Disposition.STALE
        if not position.follows(origin):
            self._foreign.add(orphan.attempt)
        return Disposition.FOREIGN if orphan.attempt in self._foreign else Disposition.STALE

    def any_stale_runs(self) -> bool:
        return any(
            orphan.is_running and self.disposition_of(orphan) is Disposition.STALE for orphan in self._orphans
        )

    def unknown_parts(self) -> list[UnknownPart]:
        """Returns the running orphans that a restore has lost, including those being stopped."""
        return [
            UnknownPart(orphan.attempt, orphan.gpus)
            for orphan in self._orphans
            if orphan.is_running and self._predates_restore(orphan)
        ]

    def _predates_restore(self, orphan: Orphan) -> bool:
        log, origin = self._feed.log, orphan.position
        return log is not None and log[0] == origin.log_id and log[1] > origin.incarnation


class UnknownParts:
    """The live parts that a restored log does not list."""

    def __init__(
        self, cluster: str, feed: Feed, live: Mapping[AttemptId, LivePart], orphans: Orphans
    ) -> None:
        self._cluster, self._feed, self._live, self._orphans = cluster, feed, live, orphans
        self.attempts: set[AttemptId] = set()
        self._reported: UnknownPartsReported | None = None

    def to_stop(self) -> list[AttemptId]:
        """Returns those that the log rejects or would never end, such as unstarted parts and idle slices."""
        gangs = {attempt: self._live[attempt].part.gang for attempt in sorted(self.attempts)}
        busy_slices = {gang.slice for gang in gangs.values() if not gang.is_slice}
        to_stop = []
        for attempt, gang in gangs.items():
            is_in_use = gang.slice in busy_slices if gang.is_slice else self._live[attempt].has_started
            if not (is_in_use and self._feed.allows_unknown(attempt)):
                to_stop.append(attempt)
        return to_stop

    def report(self) -> Effects:
        """Reports these parts and the orphans that a restore has lost, if the list has changed."""
        if self._feed.incarnation == 1:
            return []
        parts = [UnknownPart(attempt, self._live[attempt].booking.by_node()) for attempt in self.attempts]
        parts = sorted(parts + self._orphans.unknown_parts(), key=lambda part: part.attempt)
        before = self._reported
        self._reported = UnknownPartsReported(self._cluster, self._feed.incarnation, tuple(parts))
        return [] if self._reported == before else [self._reported]
