"""Decides which of the gateway's messages to believe, since they can be lost, late or from another log."""

from collections.abc import Set as AbstractSet

from msgspec import Struct
from msgspec.structs import replace

from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.wire.assignments import Assignments

# A deposed leader can deliver only what it had ready. One that keeps answering leads a rewound log.
_MAX_LAST_WORDS = 5


class Position(Struct, frozen=True):
    """A point in the history of one log."""

    log_id: str
    incarnation: int
    version: int

    def follows(self, earlier: "Position") -> bool:
        """Whether the log, at this point, knows all that it knew at that one."""
        same_log = (self.log_id, self.incarnation) == (earlier.log_id, earlier.incarnation)
        return same_log and self.version >= earlier.version


class Feed:
    def __init__(self) -> None:
        self.log: tuple[str, int] | None = None  # its id and incarnation
        self.version: int | None = None
        self.behind = False  # a change was missed, and only the whole state can make up for it
        self.doubt: str | None = None  # why the last whole state was set aside
        self.log_changes = 0  # how often it has moved to another log, or to an earlier point of its own
        self._pages: list[Assignments] = []
        self._epoch, self._leader = 0, ""
        self._last_words = 0  # whole states from earlier leaders, since a message was last believed
        self._unknown: frozenset[AttemptId] | None = frozenset()  # None: the log has yet to be told

    @property
    def position(self) -> Position | None:
        return None if self.log is None or self.version is None else Position(*self.log, self.version)

    @property
    def incarnation(self) -> int:
        return self.log[1] if self.log else 1

    def spares(self, attempt: AttemptId) -> bool:
        """Whether a part that a restored log does not list may run on."""
        return self._unknown is None or attempt in self._unknown

    def accept(self, page: Assignments, live: AbstractSet[AttemptId]) -> Assignments | None:
        """The message to apply now, if this page completes one. `live` is what the edge holds or runs."""
        message = page if page.pages == 1 else self._assemble(page)
        if message is None:
            return None
        if not (self._believes(message, live) if message.since is None else self._continues(message)):
            return None
        self.log, self.version = (message.log_id, message.incarnation), message.version
        self.behind, self.doubt = False, None
        self._epoch, self._leader, self._last_words = message.epoch, message.leader, 0
        self._unknown = None if message.unconfirmed else frozenset(message.unknown)
        return message

    def _assemble(self, page: Assignments) -> Assignments | None:
        # NATS keeps one publisher's order, so a page out of turn means that one was lost.
        if page.page == 0:
            self._pages = []
        elif page.page != len(self._pages) or _heading(page) != _heading(self._pages[0]):
            self._pages, self.behind = [], True
            return None
        self._pages.append(page)
        if len(self._pages) < page.pages:
            return None
        pages, self._pages = self._pages, []
        parts = [part for each in pages for part in each.parts]
        return replace(page, parts=parts, gone=[attempt for each in pages for attempt in each.gone])

    def _continues(self, delta: Assignments) -> bool:
        if self.version is None or (delta.log_id, delta.incarnation) != self.log:
            self.behind = True
            return False
        if delta.since == self.version and self.doubt is None:
            return True
        self.behind |= delta.version > self.version
        return False

    def _believes(self, whole: Assignments, live: AbstractSet[AttemptId]) -> bool:
        if self.log is None or self.version is None:
            self.log_changes += self.log is None and whole.incarnation > 1  # it may have lost our report
            return True
        if whole.log_id == self.log[0] and whole.incarnation > self.log[1]:
            self.log_changes += 1  # a restore, which asks to be told what it does not know
            return True
        if whole.leader and (whole.leader, whole.incarnation) == (self._leader, self.log[1]):
            return whole.version >= self.version  # or else it was overtaken, as across a reconnection
        if whole.log_id == self.log[0] and (whole.incarnation, whole.epoch) < (self.log[1], self._epoch):
            self._last_words += 1
            if self._last_words <= _MAX_LAST_WORDS:
                return False
        return self._follows_stranger(whole, live, self.version)

    def _follows_stranger(self, whole: Assignments, live: AbstractSet[AttemptId], version: int) -> bool:
        """A new leader, which may be that of another or a rewound log."""
        if (whole.log_id, whole.incarnation) != self.log:
            doubt = f"the gateway now writes log {whole.log_id}, incarnation {whole.incarnation}"
        elif whole.version < version:
            doubt = f"the log has gone back from version {version}"
        elif self.doubt is not None and not live <= {part.attempt for part in whole.parts}:
            # A rewound log grows past the old version again, still ignorant of what it lost.
            doubt = self.doubt
        else:
            return True
        if live:
            self.doubt = doubt
            return False
        self.log_changes += 1
        return True


def _heading(page: Assignments) -> tuple[object, ...]:
    return page.log_id, page.incarnation, page.epoch, page.version, page.since, page.pages
