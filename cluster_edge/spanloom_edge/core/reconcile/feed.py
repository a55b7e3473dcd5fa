"""Validates the stream of assignments, whose messages can be lost, late or from another log."""

from collections.abc import Set as AbstractSet

from msgspec import Struct
from msgspec.structs import replace

from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.wire.assignments import Assignments

# A deposed leader sends only what it had queued. One that keeps sending leads a rewound log.
_MAX_STALE_SNAPSHOTS = 5


class Position(Struct, frozen=True):
    """A point in the history of one log."""

    log_id: str
    incarnation: int
    version: int

    def follows(self, earlier: "Position") -> bool:
        """Returns whether this position is in the same log as `earlier`, and not before it."""
        same_log = (self.log_id, self.incarnation) == (earlier.log_id, earlier.incarnation)
        return same_log and self.version >= earlier.version


class Feed:
    """The edge's position in the assignments, which arrive as paged snapshots and deltas."""

    def __init__(self) -> None:
        self.log: tuple[str, int] | None = None  # its id and incarnation
        self.version: int | None = None
        self.behind = False  # a delta was missed, so a snapshot is needed
        self.divergence: str | None = None  # why the last snapshot was rejected
        self.log_changes = 0  # how often it has moved to another log, or to an earlier point of its own
        self._pages: list[Assignments] = []
        self._epoch, self._leader = 0, ""
        self._stale_snapshots = 0  # from earlier leaders, since the last accepted message
        self._unknown: frozenset[AttemptId] | None = frozenset()  # None: the log has not confirmed them

    @property
    def position(self) -> Position | None:
        return None if self.log is None or self.version is None else Position(*self.log, self.version)

    @property
    def incarnation(self) -> int:
        return self.log[1] if self.log else 1

    def allows_unknown(self, attempt: AttemptId) -> bool:
        """Returns whether a part that a restored log does not list may keep running."""
        return self._unknown is None or attempt in self._unknown

    def accept(self, page: Assignments, live: AbstractSet[AttemptId]) -> Assignments | None:
        """Returns the message to apply, if this page completes a valid one. `live` is what the edge has."""
        message = page if page.pages == 1 else self._assemble(page)
        if message is None:
            return None
        if not (
            self._accepts_snapshot(message, live) if message.since is None else self._accepts_delta(message)
        ):
            return None
        self.log, self.version = (message.log_id, message.incarnation), message.version
        self.behind, self.divergence = False, None
        self._epoch, self._leader, self._stale_snapshots = message.epoch, message.leader, 0
        self._unknown = None if message.unconfirmed else frozenset(message.unknown)
        return message

    def _assemble(self, page: Assignments) -> Assignments | None:
        # NATS keeps one publisher's order, so a page out of turn means that one was lost.
        if page.page == 0:
            self._pages = []
        elif page.page != len(self._pages) or _header(page) != _header(self._pages[0]):
            self._pages, self.behind = [], True
            return None
        self._pages.append(page)
        if len(self._pages) < page.pages:
            return None
        pages, self._pages = self._pages, []
        return replace(
            page,
            parts=[part for each in pages for part in each.parts],
            gone=[attempt for each in pages for attempt in each.gone],
            to_vet=[part for each in pages for part in each.to_vet],
        )

    def _accepts_delta(self, delta: Assignments) -> bool:
        if self.version is None or (delta.log_id, delta.incarnation) != self.log:
            self.behind = True
            return False
        if delta.since == self.version and self.divergence is None:
            return True
        self.behind |= delta.version > self.version
        return False

    def _accepts_snapshot(self, snapshot: Assignments, live: AbstractSet[AttemptId]) -> bool:
        if self.log is None or self.version is None:
            self.log_changes += self.log is None and snapshot.incarnation > 1  # it may have lost our report
            return True
        if snapshot.log_id == self.log[0] and snapshot.incarnation > self.log[1]:
            self.log_changes += 1  # a restore, which asks to be told what it does not know
            return True
        if snapshot.leader and (snapshot.leader, snapshot.incarnation) == (self._leader, self.log[1]):
            return snapshot.version >= self.version  # or else it was overtaken, as across a reconnection
        if snapshot.log_id == self.log[0] and (snapshot.incarnation, snapshot.epoch) < (
            self.log[1],
            self._epoch,
        ):
            self._stale_snapshots += 1
            if self._stale_snapshots <= _MAX_STALE_SNAPSHOTS:
                return False
        return self._accepts_new_leader(snapshot, live, self.version)

    def _accepts_new_leader(self, snapshot: Assignments, live: AbstractSet[AttemptId], version: int) -> bool:
        """Checks a new leader's snapshot. One from another or a rewound log waits for the edge to be idle."""
        if (snapshot.log_id, snapshot.incarnation) != self.log:
            divergence = f"the gateway now writes log {snapshot.log_id}, incarnation {snapshot.incarnation}"
        elif snapshot.version < version:
            divergence = f"the log has gone back from version {version}"
        elif self.divergence is not None and not live <= {part.attempt for part in snapshot.parts}:
            # A rewound log grows past the old version again, still ignorant of what it lost.
            divergence = self.divergence
        else:
            return True
        if live:
            self.divergence = divergence
            return False
        self.log_changes += 1
        return True


def _header(page: Assignments) -> tuple[object, ...]:
    return page.log_id, page.incarnation, page.epoch, page.version, page.since, page.pages
