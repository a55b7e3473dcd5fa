"""The state machine of one held or running part, and the timeouts that end it: its lease and lost contact."""

import heapq
import math
from collections.abc import Iterator, Mapping
from enum import IntEnum, auto

from msgspec import Struct, field

from spanloom_edge.core.environment import ports_of
from spanloom_edge.core.instructions import Effects, RequestCheckpoint, Start, Stop
from spanloom_edge.core.reconcile.ledger import Booking
from spanloom_edge.core.reconcile.progress import Progress
from spanloom_schemas.log.gang import AttemptId, Rendezvous
from spanloom_schemas.log.observations import (
    AddressesFound,
    CheckpointPolled,
    Observation,
    ObservedWorker,
    PartEnded,
    PartEvicted,
    PartHeld,
    PartStarted,
    ProgressChanged,
    ReadinessChanged,
)
from spanloom_schemas.wire.assignments import HEARTBEAT_INTERVAL_S, Part, Step

CUT_OFF = "the edge was cut off from the gateway for the job's `lost_after_s`"

# The rest of `lost_after_s`, plus the gateway's time to notice silence, is the safety margin.
_CUT_OFF_SHARE = 0.9
_MIN_CUT_OFF_S = 3 * HEARTBEAT_INTERVAL_S


def cut_off_after_s(lost_after_s: float | None) -> float:
    """Returns how long a part may run on after the gateway was last heard."""
    return math.inf if lost_after_s is None else lost_after_s * _CUT_OFF_SHARE


class GatewayContact:
    """When the gateway last answered a heartbeat, which decides when a job's `lost_after_s` is up."""

    def __init__(self) -> None:
        self.now_s: float = 0
        self.confirmed_s: float | None = None  # by this process
        self._since_s = self._earliest_cut_off_s = math.inf

    def confirm(self, sent_s: float) -> None:
        self.confirmed_s = self._since_s = max(sent_s, self.confirmed_s or sent_s)
        self._earliest_cut_off_s = self._since_s + _MIN_CUT_OFF_S

    def restore(self, confirmed_s: float, now_s: float) -> None:
        """Restores the last contact from before a restart, and allows a short time for a new answer."""
        if self.confirmed_s is None:
            self._since_s, self._earliest_cut_off_s = confirmed_s, now_s + _MIN_CUT_OFF_S

    def is_cut_off(self, lost_after_s: float | None) -> bool:
        return self.now_s >= self.cut_off_s(lost_after_s)

    def cut_off_s(self, lost_after_s: float | None) -> float:
        return max(self._since_s + cut_off_after_s(lost_after_s), self._earliest_cut_off_s)


class Phase(IntEnum):
    """The last instruction given to the backend, or for HELD, its answer."""

    HOLDING = auto()
    HELD = auto()
    RUNNING = auto()
    SAVING = auto()
    STOPPING = auto()


class LivePart(Struct, gc=False):
    """A held or running part. Its methods return the next instructions, and the reports that are new."""

    cluster: str
    part: Part  # as the gateway last sent it
    booking: Booking
    phase: Phase
    hold: str = ""
    has_started: bool = False
    has_polled: bool = False
    lost_because: str | None = None  # set if the edge itself stopped it
    began_s: float = 0
    is_advisory: bool = False  # something else chose some worker's GPUs
    ending: PartEnded | None = None  # kept back until the hardware's verdict is in
    ended_s: float = math.inf  # the first tick after that
    last_reports: dict[type, Observation] = field(default_factory=dict)  # of the kinds that can change
    progress: Progress = field(default_factory=Progress)

    @property
    def awaits_commit(self) -> bool:
        return self.part.step is Step.HOLD and self.phase <= Phase.HELD

    @property
    def runs(self) -> bool:
        return self.phase in (Phase.RUNNING, Phase.SAVING)

    @property
    def should_progress(self) -> bool:
        gang = self.part.gang
        has_work = gang.program is not None or gang.workload is not None
        return self.has_started and self.phase is Phase.RUNNING and has_work and gang.serving is None

    def needs_verdict(self, ending: PartEnded) -> bool:
        """Returns whether the job is about to be blamed for a crash. A replica restarts regardless."""
        if self.part.gang.serving or ending.outcome not in ("failed", "stopped"):
            return False
        if self.part.step is Step.RUN:
            return ending.failed_worker in dict(ending.exit_codes)
        return self.part.seeks_fault and bool(ending.exit_codes)

    def follow(self, part: Part, contact: GatewayContact) -> Effects:
        """Takes the gateway's new version of the part, ignoring one from an earlier step."""
        before = self.part.step
        if part.step >= before:
            self.part = part
        return self.advance(contact) if part.step > before else []

    def advance(self, contact: GatewayContact) -> Effects:
        """Returns the instruction that takes the part from its phase towards the step that is wanted."""
        part = self.part
        if part.step is Step.RUN and self.phase is Phase.HELD:
            if part.hold not in ("", self.hold):  # or a deposed gateway could start an attempt again
                return self.give_up("the order to start was out of date, so the edge ignored it")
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
        """Stops the part as lost. A running one is killed at once, as its job may soon start elsewhere."""
        self.lost_because = why
        if self.phase is Phase.RUNNING:
            self.phase = Phase.SAVING
        return self.stop()

    def stop(self) -> Effects:
        before, self.phase = self.phase, Phase.STOPPING
        return [] if before is Phase.STOPPING else [Stop(self.part.attempt, before is Phase.SAVING)]

    def held(self, rendezvous: Rendezvous | None, contact: GatewayContact) -> Effects:
        if self.phase is not Phase.HOLDING:
            return []
        self.phase = Phase.HELD
        return [PartHeld(self.cluster, self.part.attempt, rendezvous, self.hold), *self.advance(contact)]

    def started(self, workers: tuple[ObservedWorker, ...]) -> Effects:
        if self.has_started or not self.runs:
            return []
        self.has_started, self.is_advisory = True, any(worker.advisory for worker in workers)
        return [PartStarted(self.cluster, self.part.attempt, workers)]

    def polled(self) -> Effects:
        if self.has_polled:
            return []
        self.has_polled = True
        return [CheckpointPolled(self.cluster, self.part.attempt)]

    def stalled(self, is_quiet: bool, is_idle: bool) -> Effects:
        gang = self.part.gang
        quiet_s, idle_s = gang.quiet_after_s if is_quiet else None, gang.stalled_after_s if is_idle else None
        report = ProgressChanged(self.cluster, self.part.attempt, quiet_s, idle_s, self.progress.step)
        return self.if_new(report)

    def if_new(self, report: ReadinessChanged | AddressesFound | PartEvicted | ProgressChanged) -> Effects:
        if self.last_reports.get(type(report)) == report:
            return []
        self.last_reports[type(report)] = report
        return [report]

    def repeat_reports(self) -> Effects:
        """Repeats the part's reports, which a restored log may have lost and the gateway would wait for."""
        kinds = ((PartStarted, self.has_started), (CheckpointPolled, self.has_polled))
        reports = (kind(self.cluster, self.part.attempt) for kind, was_sent in kinds if was_sent)
        return [*reports, *self.last_reports.values()]


# A commit made at the gateway's last moment must still find the hold, even across a failover.
_MARGIN_S = 60


class HoldLeases:
    """The expiry time of each hold, so that a gateway that never commits cannot keep GPUs for ever."""

    def __init__(self, live: Mapping[AttemptId, LivePart]) -> None:
        self._live = live
        self._heap: list[tuple[float, AttemptId]] = []  # obsolete entries are dropped lazily

    def grant(self, part: Part, now_s: float) -> None:
        self._drop_obsolete()
        heapq.heappush(self._heap, (now_s + max(part.seconds_left or 0, 0) + _MARGIN_S, part.attempt))

    def next_expiry_s(self) -> float | None:
        self._drop_obsolete()
        return self._heap[0][0] if self._heap else None

    def pop_expired(self, now_s: float) -> Iterator[LivePart]:
        while (end_s := self.next_expiry_s()) is not None and end_s <= now_s:
            yield self._live[heapq.heappop(self._heap)[1]]

    def _drop_obsolete(self) -> None:
        while self._heap and not ((live := self._live.get(self._heap[0][1])) and live.awaits_commit):
            heapq.heappop(self._heap)
