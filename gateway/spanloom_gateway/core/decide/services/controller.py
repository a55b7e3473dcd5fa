"""Adds and retires replicas until each service has what it should. The scheduler places them as any job."""

from collections import Counter

from msgspec import Struct

from spanloom_gateway.core import effort
from spanloom_gateway.core.decide.lifecycle import Lifecycle, back_off_s
from spanloom_gateway.core.decide.memory import LeaderMemory
from spanloom_gateway.core.decide.services.scale_down import first_to_retire
from spanloom_gateway.core.decide.services.schedule import scheduled_at
from spanloom_gateway.core.decide.transaction import Transaction
from spanloom_gateway.core.state.job import Attempt, Job, Run
from spanloom_gateway.core.state.queue import age
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.services import (
    SELF_ENDED,
    as_service,
    became_unready,
    has_been_ready,
    is_ready,
    is_short,
    recent_failures,
    revision_of,
)
from spanloom_schemas.log.decisions import (
    Decision,
    JobBackedOff,
    ReplicaRetired,
    ReplicasAdded,
    RolloutHalted,
    ServiceScheduled,
)
from spanloom_schemas.log.gang import EndedBy
from spanloom_schemas.log.observations import PartRefused
from spanloom_schemas.log.reasons import LateReplica, Reason, RolloutHalt
from spanloom_schemas.log.services import Halt
from spanloom_schemas.spec.job import Rollout

_MAX_RUNS = 256  # in one replica's record, which a crash loop would otherwise fill without end
_MAX_CHANGED = 1024  # of a tenant's replicas in one record, whose applying would otherwise hold the gateway
_REPLICAS_PER_STEP = 32
_MAX_REFUSALS = 5  # by edges, before one is no longer taken for bad luck
_SCALED_DOWN = Reason("scaled_down", "its service needs fewer replicas")
_REPLACED = Reason("replaced", "a replica of another revision takes its place")
_NEVER_READY = Reason("rollout_halted", "its revision did not become ready")
_TOO_MANY_RUNS = Reason("replaced", f"it has run {_MAX_RUNS} times, and a fresh replica takes its place")
_EXITED = Reason("exited", "its workers exited, and a replica is meant to run on")


class ReplicaLifecycle(Lifecycle):
    """A replica never fails or finishes. It backs off, and starts again."""

    def fails_on(self, refusal: PartRefused) -> bool:
        return False

    def after_run(self, attempt: Attempt, run: Run, ended_by: EndedBy) -> list[Decision]:
        if ended_by not in SELF_ENDED:
            return super().after_run(attempt, run, ended_by)
        failures = len(recent_failures(self.job)) if is_short(run, self.now_s) else 0
        until_s = self.now_s + back_off_s(failures)
        return [JobBackedOff(self.now_s, self.job.id, run.reason or _EXITED, until_s, uses_retry=True)]


class Scaling(Struct, frozen=True):
    """A round's changes to services."""

    events: list[Decision]  # they go last in their record: they are right whatever else the round decides
    defers_queue: bool  # so that new replicas join it before others take their room


def reconcile_services(tx: Transaction, memory: LeaderMemory) -> Scaling:
    """Takes each service that is due one step on. A tenant's others stay due once it has changed enough."""
    if not memory.services_due_s:
        return Scaling([], defers_queue=False)
    state, events, changed = tx.state, [], Counter[str]()
    for service_id, due_s in list(memory.services_due_s.items()):
        if (job := state.services.live.get(service_id)) is None:
            del memory.services_due_s[service_id]
        elif due_s <= tx.now_s and changed[job.tenant] < _MAX_CHANGED:
            controller, steps = _Controller(state, job, tx.now_s), []
            with tx.containing(job):
                steps = controller.reconcile()
            if steps:
                events += steps
                changed[job.tenant] += sum(
                    step.count if isinstance(step, ReplicasAdded) else 1 for step in steps
                )
            elif controller.wake_times_s:
                memory.services_due_s[service_id] = min(controller.wake_times_s)
            else:
                del memory.services_due_s[service_id]
    # The round must neither evict for a retired replica, nor count on evicting it.
    tx.handled.update(state.jobs[event.job] for event in events if isinstance(event, ReplicaRetired))
    return Scaling(events, not all(_is_in_bulk(state, tenant, count) for tenant, count in changed.items()))


def _is_in_bulk(state: RegionState, tenant: str, changed: int) -> bool:
    """Whether the tenant's scaling takes many rounds, which other tenants' jobs must not wait out."""
    return changed >= _MAX_CHANGED and state.count_not_started(state.accounts[tenant]) >= _MAX_CHANGED


class _Controller:
    """Decides the next change to one service."""

    def __init__(self, state: RegionState, job: Job, now_s: float) -> None:
        service = as_service(job)
        assert service is not None
        self.wake_times_s: list[float] = []
        self._state = state
        self._job = job
        self._service = service
        self._now_s = now_s
        self._rollout = service.spec.rollout or Rollout()

    def reconcile(self) -> list[Decision]:
        job, service = self._job, self._service
        scheduled, changes_s = scheduled_at(service.spec.schedule, self._now_s)
        if scheduled != service.scheduled:
            return [ServiceScheduled(self._now_s, job.id, scheduled)]
        self._has_passed(changes_s)
        effort.spend(len(job.kind.members) // _REPLICAS_PER_STEP)
        replicas = sorted(job.kind.members, key=age)
        if worn := [
            replica for replica in replicas if len(replica.runs) >= _MAX_RUNS and not replica.attempt
        ]:
            return self._retire(worn, _TOO_MANY_RUNS)
        old = [replica for replica in replicas if revision_of(replica) != service.revision]
        if old and service.halt is None:
            new = [replica for replica in replicas if revision_of(replica) == service.revision]
            return self._roll_out(old, new)
        return self._scale(
            replicas, service.wanted, service.halt.back_to if service.halt else service.revision
        )

    def _scale(self, replicas: list[Job], count: int, revision: int) -> list[Decision]:
        if len(replicas) < count:
            added = min(count - len(replicas), _MAX_CHANGED)
            return [ReplicasAdded(self._now_s, self._job.id, self._service.made, added, revision)]
        return self._retire(first_to_retire(self._state, replicas, len(replicas) - count), _SCALED_DOWN)

    def _roll_out(self, old: list[Job], new: list[Job]) -> list[Decision]:
        """Retires an old replica when a new one has proved itself, or when nothing is lost with it."""
        state, wanted, rollout = self._state, self._service.wanted, self._rollout
        settled = [replica for replica in new if self._has_settled(replica)]
        # One that has become unready does not condemn a revision that others show to work.
        proven = set() if all(map(became_unready, settled)) else set(settled)
        unproven = [replica for replica in new if replica not in proven]
        if late := [replica for replica in unproven if self._is_late(replica)]:
            return self._halt(old, unproven, late[0])
        if state.silent:  # a cluster's return makes its replicas ready, and changes none of them
            self.wake_times_s.append(self._now_s + state.config.policy.silent_after_s)
        if idle := [
            replica for replica in old if not replica.attempt and (proven or not _may_return(replica))
        ]:
            return self._retire(idle, _REPLACED)
        ready = sum(is_ready(replica, state.silent) for replica in settled)
        if (needed := max(wanted - rollout.unavailable - ready, 0)) < len(old):
            return self._retire(first_to_retire(state, old, len(old) - needed), _REPLACED)
        extra = rollout.extra or -(-wanted // 4)
        return self._scale(new, min(wanted, wanted - len(old) + extra), self._service.revision)

    def _halt(self, old: list[Job], unproven: list[Job], late: Job) -> list[Decision]:
        ready = Counter(revision_of(replica) for replica in old if is_ready(replica, self._state.silent))
        back_to = max(map(revision_of, old), key=lambda revision: (ready[revision], revision))
        failures, pause = recent_failures(late), late.retries.back_off
        cause = pause.reason if pause else failures[0].reason if failures else None
        replica = LateReplica(late.spec.name, self._service.revision, self._rollout.ready_within_s, cause)
        halt = RolloutHalted(self._now_s, self._job.id, Halt(RolloutHalt(replica, back_to).reason(), back_to))
        return [halt, *self._retire(unproven, _NEVER_READY)]

    def _has_settled(self, replica: Job) -> bool:
        """Whether it has been ready and has lasted. One that soon fails must not replace one that works."""
        return has_been_ready(replica) and self._has_passed(replica.runs[-1].start_s + self._rollout.settle_s)

    def _is_late(self, replica: Job) -> bool:
        since_s = None if replica.suspended else _trying_since_s(replica)
        rollout = self._rollout
        return since_s is not None and self._has_passed(since_s + rollout.ready_within_s + rollout.settle_s)

    def _has_passed(self, time_s: float | None) -> bool:
        """Whether that time has come. If it is still ahead, the service is looked at again then."""
        if time_s is not None and time_s > self._now_s:
            self.wake_times_s.append(time_s)
        return time_s is not None and time_s <= self._now_s

    def _retire(self, replicas: list[Job], reason: Reason) -> list[Decision]:
        drain_by_s = self._now_s + self._state.grace_s(self._job)
        return [ReplicaRetired(self._now_s, replica.id, reason, drain_by_s) for replica in replicas]


def _trying_since_s(replica: Job) -> float | None:
    """Returns when it first tried to become ready, or None while it only waits for room."""
    run = replica.attempt.run if replica.attempt and replica.attempt.is_active else None
    if run is None and replica.retries.back_off is None:
        return None
    if tries := recent_failures(replica) or ([run] if run else []):
        return tries[-1].start_s
    return replica.submission.at_s if replica.retries.failed_starts >= _MAX_REFUSALS else None


def _may_return(replica: Job) -> bool:
    """Whether it is between two runs, and so is what a halted rollout would fall back on."""
    return bool(replica.runs) and not replica.suspended
