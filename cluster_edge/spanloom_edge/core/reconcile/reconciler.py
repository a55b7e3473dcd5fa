"""Reconciles what a cluster runs with its assignments: events in, instructions and observations out.

The live edge and the simulator drive the same class. The caller publishes the observations and passes the
instructions to its backend, both in the order given. A late or repeated report returns nothing.
"""

from collections.abc import Callable, Iterable
from itertools import islice

from msgspec.structs import replace

from spanloom_edge.core.health.cluster import CrashedRun
from spanloom_edge.core.health.rules import HEALTHY, Verdict
from spanloom_edge.core.instructions import Adopt, Effects, Hold, Vet
from spanloom_edge.core.reconcile.feed import Feed, Position
from spanloom_edge.core.reconcile.ledger import Ledger
from spanloom_edge.core.reconcile.orphans import Disposition, Orphan, Orphans, UnknownParts
from spanloom_edge.core.reconcile.parts import CUT_OFF, GatewayContact, HoldLeases, LivePart, Phase
from spanloom_schemas.log.gang import AttemptId, Rendezvous
from spanloom_schemas.log.observations import (
    AddressesFound,
    CheckpointSaved,
    Endpoint,
    ObservedWorker,
    PartEnded,
    PartEvicted,
    PartOutcome,
    PartRefused,
    PartVetted,
    ReadinessChanged,
    RendezvousFound,
    WorkerFailed,
)
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.hardware import Inventory
from spanloom_schemas.wire.assignments import Assignments, Gang, Part, Step

# This many of the longest node names still fit in one message.
_MAX_NODES_NAMED = 512
_GONE = "its edge restarted, and its workers were gone"
_STOPPING_STALE = Reason("stopping_strays", "the edge is still stopping the workers of earlier runs")


class Reconciler:
    """The edge's state. The gateway drives it through `assign`, and the backend through its reports."""

    def __init__(
        self,
        cluster: str,
        inventory: Inventory,
        session: str = "",
        examine: Callable[[CrashedRun], Verdict | None] = lambda _: HEALTHY,
        is_idle: Callable[[Gang, bool], bool] = lambda *_: False,
    ) -> None:
        """`session` must differ each time that the edge starts. `examine` gives None while it cannot tell.

        `is_idle` takes a gang, and whether something else chose its GPUs.
        """
        self._examine, self._is_idle = examine, is_idle
        self._cluster = cluster
        self._session = session
        self._contact = GatewayContact()
        self._ledger = Ledger(inventory)
        self._feed = Feed()
        self._live: dict[AttemptId, LivePart] = {}
        self._ended: dict[AttemptId, PartEnded | PartRefused] = {}  # kept for as long as they are listed
        self._newest: dict[str, AttemptId] = {}  # of each listed job
        self._unlisted: set[AttemptId] = set()  # live, but no longer listed
        self._leases = HoldLeases(self._live)
        self._orphans = Orphans(self._feed)
        self._unknown = UnknownParts(cluster, self._feed, self._live, self._orphans)

    @property
    def version(self) -> int | None:
        """The version of the assignments, for heartbeats. None while the edge needs a snapshot."""
        return None if self._feed.behind or self._feed.divergence else self._feed.version

    @property
    def incarnation(self) -> int:
        return self._feed.incarnation

    @property
    def divergence(self) -> str | None:
        """Why the edge is rejecting snapshots as those of another or a rewound log, if it is."""
        return self._feed.divergence

    @property
    def log_changes(self) -> int:
        """How often the edge has moved to another or a rewound log, which may not know its hardware."""
        return self._feed.log_changes

    @property
    def position(self) -> Position | None:
        """The position of the assignments last applied, if any."""
        return self._feed.position

    @property
    def confirmed_s(self) -> float | None:
        """The send time of the latest heartbeat that the gateway answered."""
        return self._contact.confirmed_s

    def part(self, attempt: AttemptId) -> Part | None:
        """Returns a live part as the gateway last sent it. Its rendezvous and grace change with no step."""
        return live.part if (live := self._live.get(attempt)) else None

    def needs_proof(self, attempt: AttemptId) -> bool:
        """Returns whether the gateway would run the job again on word that this part has ended."""
        part = self.part(attempt)
        return part is not None and part.needs_proof and attempt not in self._unlisted

    def cut_off_s(self, lost_after_s: float | None) -> float:
        """Returns when a part with this `lost_after_s` must be dead, unless the gateway is heard again."""
        return self._contact.cut_off_s(lost_after_s)

    def set_inventory(self, inventory: Inventory) -> None:
        self._ledger.set_inventory(inventory)

    def restore_contact(self, confirmed_s: float, now_s: float) -> None:
        """Restores `confirmed_s` from before the edge restarted."""
        self._contact.restore(confirmed_s, now_s)

    def set_orphans(self, orphans: Iterable[Orphan]) -> Effects:
        """Takes the backend's workers that no part claims. Call it before any assignment, and on changes."""
        self._orphans.replace(orphans)
        return self._unknown.report()

    def disposition_of(self, orphan: Orphan) -> Disposition:
        """Returns what the backend must do with an orphan, for which it gets no instruction."""
        is_cut_off = self._contact.is_cut_off(orphan.lost_after_s)
        return Disposition.CUT_OFF if is_cut_off else self._orphans.disposition_of(orphan)

    def assign(self, assignments: Assignments, now_s: float) -> Effects:
        """Applies a page of assignments from the gateway."""
        self._contact.now_s = now_s
        if self.confirmed_s is None:
            self.confirm(now_s)
        log, log_changes = self._feed.log, self._feed.log_changes
        message = self._feed.accept(assignments, self._live.keys())
        if message is None:
            return []
        effects = self._follow_new_log(message, log) if self._feed.log != log else []
        if unlisted := self._no_longer_listed(message):
            effects += self._unlist(unlisted)
        if self._unknown.attempts:
            effects += self._unlist(self._unknown.to_stop())
        if self._feed.log_changes != log_changes:
            effects += self._ended.values()  # a rewound log may have lost these endings
        # Holds come last, or orphans that a later part is about to claim would count as stale.
        for part in sorted(message.parts, key=lambda part: part.step is Step.HOLD):
            if live := self._live.get(part.attempt):
                effects += live.follow(part, self._contact) + self._end_if_judged(live)
            elif part.attempt not in self._ended:
                effects += self._add_part(part, now_s)
        for part in message.to_vet:
            effects += self._vet(part)
        return effects + self._unknown.report()

    def next_deadline_s(self) -> float | None:
        return self._leases.next_expiry_s()

    def confirm(self, sent_s: float) -> None:
        """Records that the leader has answered the heartbeat sent at `sent_s`."""
        self._contact.confirm(sent_s)

    def tick(self, now_s: float) -> Effects:
        """Stops the holds whose lease has expired, and the parts whose `lost_after_s` is up.

        It also ends the crashed parts whose hardware has been judged, and reports those that stall.
        """
        self._contact.now_s = now_s
        effects: Effects = []
        for live in self._leases.pop_expired(now_s):
            effects += live.give_up(
                "the edge held its GPUs, but the gateway's order to start did not come in time"
            )
        for live in self._live.values():
            lost_after_s = live.part.gang.lost_after_s
            if lost_after_s and live.runs and self._contact.is_cut_off(lost_after_s):
                effects += live.give_up(CUT_OFF)
            if live.should_progress:
                gang = live.part.gang
                live.progress.has_sign |= gang.interactive  # its work is in a shell, and not in its log
                is_idle = self._is_idle(gang, live.is_advisory)
                if found := live.progress.tick(now_s, is_idle, gang.quiet_after_s, gang.stalled_after_s):
                    effects += live.stalled(*found)
        for live in [live for live in self._live.values() if live.ending]:
            live.ended_s = min(live.ended_s, now_s)
            effects += self._end_if_judged(live)
        return effects

    def vetted(
        self,
        part: Part,
        reason: Reason | None = None,
        nodes: tuple[str, ...] = (),
        lasting: bool = False,
        role: int | None = None,
    ) -> Effects:
        return [PartVetted(self._cluster, part.attempt.job, reason, nodes, lasting, role)]

    def held(self, attempt: AttemptId, rendezvous: Rendezvous | None = None) -> Effects:
        return live.held(rendezvous, self._contact) if (live := self._live.get(attempt)) else []

    def refused(
        self,
        attempt: AttemptId,
        reason: Reason,
        nodes: tuple[str, ...] = (),
        lasting: bool = False,
        role: int | None = None,
    ) -> Effects:
        return self._close(PartRefused(self._cluster, attempt, reason, nodes, lasting, role=role))

    def rendezvous_found(self, attempt: AttemptId, rendezvous: Rendezvous) -> Effects:
        return [RendezvousFound(self._cluster, attempt, rendezvous)] if attempt in self._live else []

    def started(self, attempt: AttemptId, workers: tuple[ObservedWorker, ...] = ()) -> Effects:
        return live.started(workers) if (live := self._live.get(attempt)) else []

    def failed(self, attempt: AttemptId, worker: int | None, message: str) -> Effects:
        """Reports a part's first failure before its other workers are stopped, so the log has their order."""
        live = self._live.get(attempt)
        return [WorkerFailed(self._cluster, attempt, worker, message)] if live and live.runs else []

    def ended(
        self,
        attempt: AttemptId,
        outcome: PartOutcome,
        message: str = "",
        exit_codes: tuple[tuple[int, int], ...] = (),
        failed_worker: int | None = None,
    ) -> Effects:
        """Reports the part's end, unless a crash must first wait for the verdict on its hardware.

        Until then its GPUs stay booked, so no other job is sent to them, and a fault is repaired in place.
        """
        live = self._live.get(attempt)
        if live is None or live.ending:
            return []
        if live.lost_because:
            outcome, message = "lost", live.lost_because
        step = live.progress.step
        live.ending = PartEnded(
            self._cluster, attempt, outcome, message, exit_codes, failed_worker, step=step
        )
        live.phase = Phase.STOPPING
        return self._end_if_judged(live)

    def polled(self, attempt: AttemptId) -> Effects:
        return live.polled() if (live := self._live.get(attempt)) else []

    def saved(self, attempt: AttemptId, path: str | None, step: int | None, final: bool) -> Effects:
        self.progressed(attempt)
        return [CheckpointSaved(self._cluster, attempt, path, step, final)] if attempt in self._live else []

    def stepped(self, attempt: AttemptId, step: int) -> None:
        if live := self._live.get(attempt):
            live.progress.note_step(step)

    def progressed(self, attempt: AttemptId) -> None:
        """Notes a sign of progress other than a step, such as output."""
        if live := self._live.get(attempt):
            live.progress.has_sign = True

    def output_unreadable(self, attempt: AttemptId) -> None:
        """Gives a part the benefit of the doubt, unless it reports steps, which would show its progress."""
        if (live := self._live.get(attempt)) and live.progress.step is None:
            live.progress.has_sign = True

    def fell_quiet(self, attempt: AttemptId) -> Effects:
        """Reports a part as `tick` would, for a simulator, which times the quiet itself."""
        live = self._live.get(attempt)
        return live.stalled(True, False) if live and live.should_progress else []

    def ready(self, attempt: AttemptId, endpoint: Endpoint | None) -> Effects:
        return self._if_new(ReadinessChanged(self._cluster, attempt, endpoint))

    def addresses_found(self, attempt: AttemptId, addresses: tuple[str, ...]) -> Effects:
        return self._if_new(AddressesFound(self._cluster, attempt, addresses))

    def evicted(self, attempt: AttemptId, node: str) -> Effects:
        return self._if_new(PartEvicted(self._cluster, attempt, node))

    def _end_if_judged(self, live: LivePart) -> Effects:
        if (ending := live.ending) is None:
            return []
        if live.needs_verdict(ending) and ending.attempt not in self._unlisted:
            verdict = self._examine(CrashedRun(live.part.gang, live.began_s, live.ended_s, live.is_advisory))
            if verdict is None:
                return []
            if verdict.drains:
                ending = replace(ending, outcome="lost", message=verdict.reasons[0])
        return self._close(ending)

    def _if_new(self, report: ReadinessChanged | AddressesFound | PartEvicted) -> Effects:
        return live.if_new(report) if (live := self._live.get(report.attempt)) else []

    def _follow_new_log(self, snapshot: Assignments, before: tuple[str, int] | None) -> Effects:
        """Moves to another or a restored log. The live parts that it does not list become unknown."""
        if before is None or before[0] != snapshot.log_id:
            self._ended, self._leases = {}, HoldLeases(self._live)
        self._newest = {}  # or an attempt that the log has lost would hide the older one that it lists
        self._unknown.attempts = self._live.keys() - {part.attempt for part in snapshot.parts}
        if snapshot.incarnation == 1:
            return []
        known = [self._live[part.attempt] for part in snapshot.parts if part.attempt in self._live]
        return [report for live in known for report in live.repeat_reports()]

    def _no_longer_listed(self, message: Assignments) -> list[AttemptId]:
        if message.since is not None:
            return message.gone
        kept = self._unknown.attempts | {part.attempt for part in message.parts}
        return [attempt for attempt in (*self._live, *self._ended) if attempt not in kept]

    def _vet(self, part: Part) -> Effects:
        missing = self._ledger.missing(part.gang)
        nodes = tuple(islice(missing, _MAX_NODES_NAMED))
        return self.vetted(part, missing[nodes[0]], nodes) if nodes else [Vet(part)]

    def _add_part(self, part: Part, now_s: float) -> Effects:
        """Takes on a part that the edge does not have yet: holds, adopts, refuses or ignores it."""
        attempt = part.attempt
        if part.step is Step.HOLD and self._orphans.runs(attempt):
            return []  # a late message from before its commit; a refusal would say that nothing runs
        newest = self._newest[attempt.job] = max(attempt, self._newest.get(attempt.job, attempt))
        has_orphans = self._orphans.claim(attempt)  # if so, it must be adopted before it can be stopped
        if part.step is Step.STOP and not has_orphans:
            # Its peers may have crashed for want of workers that died with the last edge.
            outcome: PartOutcome = "lost" if part.seeks_fault else "stopped"
            self._ended[attempt] = PartEnded(
                self._cluster, attempt, outcome, _GONE if part.seeks_fault else ""
            )
            return [self._ended[attempt]]
        if attempt < newest and part.step < Step.CHECKPOINT:
            return []
        booking = self._ledger.book(part.gang)
        if part.step is not Step.HOLD:
            live = self._live[attempt] = LivePart(self._cluster, part, booking, Phase.RUNNING, began_s=now_s)
            live.progress.logged = None
            return [Adopt(part), *live.advance(self._contact)]
        hold = self._session and f"{self._session}.{self._feed.log_changes}"
        self._live[attempt] = LivePart(self._cluster, part, booking, Phase.HOLDING, hold, began_s=now_s)
        if any(self._live[other].has_started for other in self._unlisted) or self._orphans.any_stale_runs():
            return self.refused(attempt, _STOPPING_STALE)
        if booking.conflicts:
            nodes = tuple(islice(booking.conflicts, _MAX_NODES_NAMED))
            return self.refused(attempt, booking.conflicts[nodes[0]], nodes)
        self._leases.grant(part, now_s)
        return [Hold(part)]

    def _unlist(self, attempts: Iterable[AttemptId]) -> Effects:
        effects: Effects = []
        for attempt in attempts:
            self._ended.pop(attempt, None)
            if self._newest.get(attempt.job) == attempt:
                del self._newest[attempt.job]
            if live := self._live.get(attempt):
                self._unlisted.add(attempt)
                effects += live.stop()
        return effects

    def _close(self, ending: PartEnded | PartRefused) -> Effects:
        live = self._live.pop(ending.attempt, None)
        if live is None:
            return []
        self._ledger.release(live.booking)
        if ending.attempt in self._unknown.attempts:
            self._unknown.attempts.remove(ending.attempt)
            self._unlisted.discard(ending.attempt)
            return self._unlist(self._unknown.to_stop()) + self._unknown.report()
        if ending.attempt in self._unlisted:
            self._unlisted.remove(ending.attempt)
        else:
            self._ended[ending.attempt] = ending
        return [ending]
