"""Stops an idle slice whose jobs await others that cannot start while it holds its GPUs.

Such a slice is not empty, so it would never end. It stays out of the queue until it has a job to run.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import islice

from msgspec import Struct

from spanloom_gateway.core import effort
from spanloom_gateway.core.decide.booking import floor_claim_at
from spanloom_gateway.core.decide.memory import LeaderMemory
from spanloom_gateway.core.decide.transaction import Stop, Transaction
from spanloom_gateway.core.decide.trial import Trial
from spanloom_gateway.core.elasticity import resized
from spanloom_gateway.core.state.job import Attempt, Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.slices import YIELDED
from spanloom_schemas.log.reasons import Reason

_PAUSE_S = 30  # between searches that find nothing
_JOBS_PER_STEP = 16


class _Need(Struct, frozen=True):
    """What the region must place before an awaited job can run: that job, or its slice."""

    job: Job
    gpus: int


def break_deadlock(tx: Transaction, memory: LeaderMemory) -> None:
    """Stops at most one slice. The round must have decided nothing yet."""
    if tx.now_s < memory.timers.deadlocks_paused_until_s:
        tx.wake_at(memory.timers.deadlocks_paused_until_s)
    elif found := _find_deadlock(tx):
        gang, awaited = found
        message = f"it gave up its idle GPUs so that {awaited.spec.name}, which its jobs await, can run"
        tx.relocate(Stop(gang, "preempted", Reason(YIELDED, message)))
    else:
        memory.timers.deadlocks_paused_until_s = tx.now_s + _PAUSE_S


def _find_deadlock(tx: Transaction) -> tuple[Attempt, Job] | None:
    """Returns the youngest slice that is in one, and a job that it waits for in vain."""
    state = tx.state
    idle = {
        slice_.job: slice_.backing
        for slice_ in state.slices.all()
        if slice_.backing and slice_.is_open and slice_.members and not (slice_.attempts or slice_.queue)
    }
    waiters = defaultdict[Job, list[Job]](list)
    for job in (reached := _reach(idle, lambda job: _waits_for(state, job))):
        for awaited in _waits_for(state, job):
            waiters[awaited].append(job)
    blocked = {job: need for job in reached if (need := _need_of(job))}
    with Trial(state.tenancy) as trial:
        # Every other gang is taken to end. A few are usually enough to show that there will be room.
        others = (gang for gang in state.attempts.values() if gang.job.is_charged and gang.job not in idle)
        batch = 1
        while blocked and (gangs := list(islice(others, batch))):
            blocked, batch = _blocked_without(tx, trial, gangs, blocked), batch * 4
        # So is each slice whose jobs will get their turn.
        causes = _reach(blocked, waiters.__getitem__)
        while blocked and (gangs := [idle.pop(job) for job in list(idle) if job not in causes]):
            blocked = _blocked_without(tx, trial, gangs, blocked)
            causes = _reach(blocked, waiters.__getitem__)
        # What is blocked even without the rest is not their doing.
        hopeless = _blocked_without(tx, trial, list(idle.values()), blocked) if blocked else {}
    causes = _reach((job for job in blocked if job not in hopeless), waiters.__getitem__)
    return next(((idle[job], causes[job]) for job in reversed(idle) if job in causes), None)


def _reach(roots: Iterable[Job], edges: Callable[[Job], Iterable[Job]]) -> dict[Job, Job]:
    """Returns all the jobs that the roots lead to, each with one such root."""
    root_of = {job: job for job in roots}
    stack = list(root_of)
    while stack:
        for other in edges(job := stack.pop()):
            if other not in root_of:
                root_of[other] = root_of[job]
                stack.append(other)
    effort.spend(len(root_of) // _JOBS_PER_STEP)
    return root_of


def _waits_for(state: RegionState, job: Job) -> Iterable[Job]:
    if not (job.dependencies and job.dependencies.awaited):
        return job.kind.members
    if job.membership.array:
        return (job.membership.array,)
    return () if job.dependencies.failure else [state.jobs[job_id] for job_id in job.dependencies.awaited]


def _need_of(job: Job) -> _Need | None:
    if not job.is_waiting:
        return None
    if (host := job.membership.slice) is None:
        return _Need(job, job.sizes[0])
    index = bisect_left(host.sizes, job.sizes[0])
    is_short = host.attempt.gpus < job.sizes[0] if host.attempt else host.is_waiting
    return _Need(host, host.sizes[index]) if is_short and index < len(host.sizes) else None


def _blocked_without(
    tx: Transaction, trial: Trial, gangs: list[Attempt], blocked: dict[Job, _Need]
) -> dict[Job, _Need]:
    """Takes these gangs away, and returns the needs that still cannot be met."""
    effort.spend(len(gangs))
    for gang in gangs:
        if gang.charge:
            trial.vacate(gang)
        else:  # an aborted gang may outlive its tenant
            trial.release(gang.footprint)
        if gang.is_active:
            trial.count_gang(gang, -1)
    alike = {_shape(need): need for need in blocked.values()}
    unmet = {shape for shape, need in alike.items() if not _can_be_met(tx, need)}
    return {job: need for job, need in blocked.items() if _shape(need) in unmet}


def _shape(need: _Need) -> object:
    return need.job.tenant, need.job.demand, need.gpus, need.job.spec.preemptible, need.job.rank


def _can_be_met(tx: Transaction, need: _Need) -> bool:
    job, account = need.job, tx.state.accounts[need.job.tenant]
    if job.spec.preemptible:
        return tx.book_any(account, resized(job.demand, need.gpus)) is not None
    claim = floor_claim_at(tx.state, account, job, need.gpus)
    return claim is not None and tx.book_any(account, claim.demand) is not None
