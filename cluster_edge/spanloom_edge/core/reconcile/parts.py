"""When the edge last knew that the gateway counted it as heard, which decides when `lost_after_s` is up."""

import heapq
import math
from collections.abc import Iterator, Mapping
from enum import IntEnum, auto

from msgspec import Struct, field

from spanloom_edge.core.environment import ports_of
from spanloom_edge.core.instructions import Effects, RequestCheckpoint, Start, Stop
from spanloom_edge.core.reconcile.ledger import Booking
from spanloom_schemas.log.gang import AttemptId, Rendezvous
from spanloom_schemas.log.observations import (
    AddressesFound,
    CheckpointPolled,
    Observation,
    ObservedWorker,
    PartHeld,
    PartStarted,
    ReadinessChanged,
)
from spanloom_schemas.wire.assignments import HEARTBEAT_INTERVAL_S, Part, Step

CUT_OFF = "the edge was cut off from the gateway for the job's `lost_after_s`"

# The rest of `lost_after_s`, and the time that the gateway takes to notice silence, are the margin.
_CUT_OFF_SHARE = 0.9
_LEAST_CUT_OFF_S = 3 * HEARTBEAT_INTERVAL_S


class Contact:
    def __init__(self) -> None:
        self.now_s: float = 0
        self.confirmed_s: float | None = None  # in this life of the edge
        self._since_s = self._earliest_cut_off_s = math.inf

    def confirm(self, sent_s: float) -> None:
        self.confirmed_s = self._since_s = max(sent_s, self.confirmed_s or sent_s)
        self._earliest_cut_off_s = self._since_s + _LEAST_CUT_OFF_S

    def recall(self, confirmed_s: float, now_s: float) -> None:
        """From the edge's last life. This one still gets a moment to be answered."""
        if self.confirmed_s is None:
            self._since_s, self._earliest_cut_off_s = confirmed_s, now_s + _LEAST_CUT_OFF_S

    def is_cut_off(self, lost_after_s: float | None) -> bool:
        if lost_after_s is None:
            return False
        return self.now_s >= max(self._since_s + lost_after_s * _CUT_OFF_SHARE, self._earliest_cut_off_s)


class Phase(IntEnum):
    """The last thing asked of the backend, or for HELD, heard from it."""

    HOLDING = auto()
    HELD = auto()
    RUNNING = auto()
    SAVING = auto()
    STOPPING = auto()


class LivePart(Struct, gc=False):
    cluster: str
    part: Part  # the gateway's latest word
    booking: Booking
    phase: Phase
    hold: str = ""
    has_started: bool = False
    has_polled: bool = False
    lost_because: str | None = None  # the edge stopped it of its own accord
    standing: dict[type, Observation] = field(default_factory=dict)  # the last report of each lasting kind

    @property
    def awaits_commit(self) -> bool:
        return self.part.step is Step.HOLD and self.phase <= Phase.HELD

    @property
    def runs(self) -> bool:
        return self.phase in (Phase.RUNNING, Phase.SAVING)

    def follow(self, part: Part, contact: Contact) -> Effects:
        before = self.part.step
        if part.step >= before:
            self.part = part
        return self.advance(contact) if part.step > before else []

    def advance(self, contact: Contact) -> Effects:
        part = self.part
        if part.step is Step.RUN and self.phase is Phase.HELD:
            if part.hold not in ("", self.hold):  # or a deposed gateway could start an attempt again
                return self.give_up("the commit was for an earlier hold of the part")
            if contact.is_cut_off(part.gang.lost_after_s):
                return self.give_up(CUT_OFF)
            self.phase = Phase.RUNNING
            return [Start(part)]
        if part.step is Step.CHECKPOINT and self.phase is Phase.RUNNING:
            if not ports_of(part.gang):  # a replica only drains, and still gets SIGTERM afterwards
                self.phase = Phase.SAVING
            return [RequestCheckpoint(part)]
        # A part that never ran has nothing to save.
        return self.stop() if part.step > Step.RUN else []

    def give_up(self, why: str) -> Effects:
        """A part that runs is killed at once: the gateway may soon start its job elsewhere."""
        self.lost_because = why
        if self.phase is Phase.RUNNING:
            self.phase = Phase.SAVING
        return self.stop()

    def stop(self) -> Effects:
        before, self.phase = self.phase, Phase.STOPPING
        return [] if before is Phase.STOPPING else [Stop(self.part.attempt, before is Phase.SAVING)]

    def held(self, rendezvous: Rendezvous | None, contact: Contact) -> Effects:
        if self.phase is not Phase.HOLDING:
            return []
        self.phase = Phase.HELD
        return [PartHeld(self.cluster, self.part.attempt, rendezvous, self.hold), *self.advance(contact)]

    def started(self, workers: tuple[ObservedWorker, ...]) -> Effects:
        if self.has_started or not self.runs:
            return []
        self.has_started = True
        return [PartStarted(self.cluster, self.part.attempt, workers)]

    def polled(self) -> Effects:
        if self.has_polled:
            return []
        self.has_polled = True
        return [CheckpointPolled(self.cluster, self.part.attempt)]

    def if_new(self, report: ReadinessChanged | AddressesFound) -> Effects:
        if self.standing.get(type(report)) == report:
            return []
        self.standing[type(report)] = report
        return [report]

    def retell(self) -> Effects:
        """An archive may end between a commit and this news, and the gateway would wait for it in vain."""
        news = ((PartStarted, self.has_started), (CheckpointPolled, self.has_polled))
        told = (kind(self.cluster, self.part.attempt) for kind, was_told in news if was_told)
        return [*told, *self.standing.values()]


# A commit made at the gateway's last moment must still find the hold, even across a failover.
_MARGIN_S = 60


class Leases:
    def __init__(self, live: Mapping[AttemptId, LivePart]) -> None:
        self._live = live
        self._heap: list[tuple[float, AttemptId]] = []  # spent ones drop lazily

    def grant(self, part: Part, now_s: float) -> None:
        self._drop_spent()
        heapq.heappush(self._heap, (now_s + max(part.seconds_left or 0, 0) + _MARGIN_S, part.attempt))

    def next_end_s(self) -> float | None:
        self._drop_spent()
        return self._heap[0][0] if self._heap else None

    def take_ended(self, now_s: float) -> Iterator[LivePart]:
        while (end_s := self.next_end_s()) is not None and end_s <= now_s:
            yield self._live[heapq.heappop(self._heap)[1]]

    def _drop_spent(self) -> None:
        while self._heap and not ((live := self._live.get(self._heap[0][1])) and live.awaits_commit):
            heapq.heappop(self._heap)
