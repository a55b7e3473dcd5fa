"""Brings what a cluster runs into line with its assignments: events in, instructions out.

The live edge and the simulator drive the same class. The caller publishes the observations and hands the
instructions to its backend, each in the order given. A late or repeated report returns nothing.
"""

from collections.abc import Iterable
from itertools import islice

from spanloom_edge.core.instructions import Adopt, Effects, Hold
from spanloom_edge.core.reconcile.feed import Feed, Position
from spanloom_edge.core.reconcile.ledger import Ledger
from spanloom_edge.core.reconcile.orphans import Disposition, Orphan, Orphans, UnknownParts
from spanloom_edge.core.reconcile.parts import CUT_OFF, Contact, Leases, LivePart, Phase
from spanloom_schemas.log.gang import AttemptId, Rendezvous
from spanloom_schemas.log.observations import (
    AddressesFound,
    CheckpointSaved,
    Endpoint,
    ObservedWorker,
    PartEnded,
    PartOutcome,
    PartRefused,
    ReadinessChanged,
    RendezvousFound,
)
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.hardware import Inventory
from spanloom_schemas.wire.assignments import Assignments, Part, Step

# So many of the longest names still fit in one message.
_MAX_NODES_NAMED = 512
_STOPPING_STRAYS = Reason("stopping_strays", "the edge is still stopping stale attempts")


class Reconciler:
    def __init__(self, cluster: str, inventory: Inventory, life: str = "") -> None:
        """`life` must differ each time that the edge starts."""
        self._cluster = cluster
        self._life = life
        self._contact = Contact()
        self._ledger = Ledger(inventory)
        self._feed = Feed()
        self._live: dict[AttemptId, LivePart] = {}
        self._over: dict[AttemptId, PartEnded | PartRefused] = {}  # kept for as long as they are listed
        self._newest: dict[str, AttemptId] = {}  # of each listed job
        self._strays: set[AttemptId] = set()  # live, but no longer listed
        self._leases = Leases(self._live)
        self._survivors = Orphans(self._feed)
        self._unknown = UnknownParts(cluster, self._feed, self._live, self._survivors)

    @property
    def version(self) -> int | None:
        """What a heartbeat says. None while the edge needs the whole state."""
        return None if self._feed.behind or self._feed.doubt else self._feed.version

    @property
    def incarnation(self) -> int:
        return self._feed.incarnation

    @property
    def doubt(self) -> str | None:
        """Why the edge sets its assignments aside, if it does."""
        return self._feed.doubt

    @property
    def log_changes(self) -> int:
        """Rises when the edge moves to another or a rewound log, which may not know its hardware."""
        return self._feed.log_changes

    @property
    def position(self) -> Position | None:
        """Of the assignments last applied, if any."""
        return self._feed.position

    @property
    def confirmed_s(self) -> float | None:
        """The latest time at which the gateway is known not to have given the cluster up."""
        return self._contact.confirmed_s

    def part(self, attempt: AttemptId) -> Part | None:
        """The gateway's latest word on a live part, which can gain a rendezvous without a new step."""
        return live.part if (live := self._live.get(attempt)) else None

    def install(self, inventory: Inventory) -> None:
        """The cluster's hardware has changed."""
        self._ledger.install(inventory)

    def restore_contact(self, confirmed_s: float, now_s: float) -> None:
        """What `confirmed_s` was in the edge's last life."""
        self._contact.recall(confirmed_s, now_s)

    def set_orphans(self, survivors: Iterable[Orphan]) -> Effects:
        """All that the backend has and no part accounts for: before any assignment, and as it changes."""
        self._survivors.replace(survivors)
        return self._unknown.report()

    def disposition_of(self, survivor: Orphan) -> Disposition:
        """The backend carries it out, since a survivor is no part."""
        is_cut_off = self._contact.is_cut_off(survivor.lost_after_s)
        return Disposition.CUT_OFF if is_cut_off else self._survivors.fate(survivor)

    def assign(self, assignments: Assignments, now_s: float) -> Effects:
        self._contact.now_s = now_s
        if self.confirmed_s is None:
            self.confirm(now_s)
        log, log_changes = self._feed.log, self._feed.log_changes
        message = self._feed.accept(assignments, self._live.keys())
        if message is None:
            return []
        effects = self._follow_new_log(message, log) if self._feed.log != log else []
        effects += self._unlist(self._no_longer_listed(message))
        if self._unknown.attempts:
            effects += self._unlist(self._unknown.unspared())
        if self._feed.log_changes != log_changes:
            effects += self._over.values()  # a rewound log may have lost these endings
        # Holds come last, or survivors that a later part is about to claim would count as strays.
        for part in sorted(message.parts, key=lambda part: part.step is Step.HOLD):
            if live := self._live.get(part.attempt):
                effects += live.follow(part, self._contact)
            elif part.attempt not in self._over:
                effects += self._meet(part, now_s)
        return effects + self._unknown.report()

    def next_deadline_s(self) -> float | None:
        return self._leases.next_end_s()

    def confirm(self, sent_s: float) -> None:
        """The leader has answered the heartbeat sent at this time, so it had not given the cluster up."""
        self._contact.confirm(sent_s)

    def tick(self, now_s: float) -> Effects:
        self._contact.now_s = now_s
        effects: Effects = []
        for live in self._leases.take_ended(now_s):
            effects += live.give_up("the hold's lease ran out before the gateway's commit arrived")
        for live in self._live.values():
            lost_after_s = live.part.gang.lost_after_s
            if lost_after_s and live.runs and self._contact.is_cut_off(lost_after_s):
                effects += live.give_up(CUT_OFF)
        return effects

    def held(self, attempt: AttemptId, rendezvous: Rendezvous | None = None) -> Effects:
        return live.held(rendezvous, self._contact) if (live := self._live.get(attempt)) else []

    def refused(
        self, attempt: AttemptId, reason: Reason, nodes: tuple[str, ...] = (), lasting: bool = False
    ) -> Effects:
        return self._close(PartRefused(self._cluster, attempt, reason, nodes, lasting))

    def found(self, attempt: AttemptId, rendezvous: Rendezvous) -> Effects:
        return [RendezvousFound(self._cluster, attempt, rendezvous)] if attempt in self._live else []

    def started(self, attempt: AttemptId, workers: tuple[ObservedWorker, ...] = ()) -> Effects:
        return live.started(workers) if (live := self._live.get(attempt)) else []

    def ended(
        self,
        attempt: AttemptId,
        outcome: PartOutcome,
        message: str = "",
        exit_codes: tuple[tuple[int, int], ...] = (),
        failed_worker: int | None = None,
    ) -> Effects:
        if (live := self._live.get(attempt)) and live.lost_because:
            outcome, message = "lost", live.lost_because
        return self._close(PartEnded(self._cluster, attempt, outcome, message, exit_codes, failed_worker))

    def polled(self, attempt: AttemptId) -> Effects:
        return live.polled() if (live := self._live.get(attempt)) else []

    def saved(self, attempt: AttemptId, path: str | None, step: int | None, final: bool) -> Effects:
        return [CheckpointSaved(self._cluster, attempt, path, step, final)] if attempt in self._live else []

    def ready(self, attempt: AttemptId, endpoint: Endpoint | None) -> Effects:
        return self._if_new(ReadinessChanged(self._cluster, attempt, endpoint))

    def addressed(self, attempt: AttemptId, addresses: tuple[str, ...]) -> Effects:
        return self._if_new(AddressesFound(self._cluster, attempt, addresses))

    def _if_new(self, report: ReadinessChanged | AddressesFound) -> Effects:
        return live.if_new(report) if (live := self._live.get(report.attempt)) else []

    def _follow_new_log(self, whole: Assignments, before: tuple[str, int] | None) -> Effects:
        """Whatever a restored log does not list is unknown, for as long as the log spares it."""
        if before is None or before[0] != whole.log_id:
            self._over, self._leases = {}, Leases(self._live)
        self._newest = {}  # or an attempt that the log has lost would hide the older one that it lists
        self._unknown.attempts = self._live.keys() - {part.attempt for part in whole.parts}
        if whole.incarnation == 1:
            return []
        known = [self._live[part.attempt] for part in whole.parts if part.attempt in self._live]
        return [report for live in known for report in live.retell()]

    def _no_longer_listed(self, message: Assignments) -> list[AttemptId]:
        if message.since is not None:
            return message.gone
        kept = self._unknown.attempts | {part.attempt for part in message.parts}
        return [attempt for attempt in (*self._live, *self._over) if attempt not in kept]

    def _meet(self, part: Part, now_s: float) -> Effects:
        attempt = part.attempt
        if part.step is Step.HOLD and self._survivors.runs(attempt):
            return []  # a late word from before its commit, and a refusal would say that nothing runs
        newest = self._newest[attempt.job] = max(attempt, self._newest.get(attempt.job, attempt))
        has_survived = self._survivors.claim(attempt)  # then one that must stop is not gone yet
        if part.step is Step.STOP and not has_survived:
            self._over[attempt] = PartEnded(self._cluster, attempt, "stopped")
            return [self._over[attempt]]
        if attempt < newest and part.step < Step.CHECKPOINT:
            return []
        booking = self._ledger.book(part.gang)
        if part.step is not Step.HOLD:
            live = self._live[attempt] = LivePart(self._cluster, part, booking, Phase.RUNNING)
            return [Adopt(part), *live.advance(self._contact)]
        hold = self._life and f"{self._life}.{self._feed.log_changes}"
        self._live[attempt] = LivePart(self._cluster, part, booking, Phase.HOLDING, hold)
        if any(self._live[stray].has_started for stray in self._strays) or self._survivors.any_stray_runs():
            return self.refused(attempt, _STOPPING_STRAYS)
        if booking.faults:
            nodes = tuple(islice(booking.faults, _MAX_NODES_NAMED))
            return self.refused(attempt, booking.faults[nodes[0]], nodes)
        self._leases.grant(part, now_s)
        return [Hold(part)]

    def _unlist(self, attempts: Iterable[AttemptId]) -> Effects:
        effects: Effects = []
        for attempt in attempts:
            self._over.pop(attempt, None)
            if self._newest.get(attempt.job) == attempt:
                del self._newest[attempt.job]
            if live := self._live.get(attempt):
                self._strays.add(attempt)
                effects += live.stop()
        return effects

    def _close(self, ending: PartEnded | PartRefused) -> Effects:
        live = self._live.pop(ending.attempt, None)
        if live is None:
            return []
        self._ledger.release(live.booking)
        if ending.attempt in self._unknown.attempts:
            self._unknown.attempts.remove(ending.attempt)
            self._strays.discard(ending.attempt)
            return self._unlist(self._unknown.unspared()) + self._unknown.report()
        if ending.attempt in self._strays:
            self._strays.remove(ending.attempt)
        else:
            self._over[ending.attempt] = ending
        return [ending]
