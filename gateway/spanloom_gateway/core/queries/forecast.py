"""A waiting job's place in its queue, and the latest time at which it will start."""

from bisect import bisect_left

from spanloom_gateway.core.decide.booking import floor_claim
from spanloom_gateway.core.decide.claims import blockers
from spanloom_gateway.core.decide.preemption.candidates import Candidates, preemptor_of
from spanloom_gateway.core.decide.transaction import Transaction
from spanloom_gateway.core.elasticity import resized
from spanloom_gateway.core.placement.search import find_any_placement
from spanloom_gateway.core.state.job import Job, Phase
from spanloom_gateway.core.state.queue import age
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.slices import slice_of


def place_in_line(state: RegionState, job: Job) -> int | None:
    """Returns a job's place, from 1, in its slice's or its tenant's queue. Tenants have no fixed order."""
    queue = slice_.queue if (slice_ := slice_of(job)) else state.queue
    bucket = queue.bucket_of.get(job)
    if bucket is None:
        return None
    ahead = 0
    for other in queue.by_leaf[bucket.account]:
        other_rank, rank = (other.class_rank, other.priority), (bucket.class_rank, bucket.priority)
        if other_rank >= rank:
            ahead += len(other.jobs) if other_rank > rank else bisect_left(other.jobs, job.number, key=age)
    return ahead + 1


def latest_start_s(state: RegionState, job: Job) -> float | None:
    """Returns the latest start of a claim, or of a reservation that time limits will satisfy, else None."""
    if job.attempt is not None and job.attempt.phase is Phase.CLAIMED:
        return max(
            (gang.deadline_s or state.now_s for gang in blockers(state, job.attempt) or ()), default=None
        )
    return _reservation_start_s(state, job) if state.reservations.of(job) else None


def _reservation_start_s(state: RegionState, job: Job) -> float | None:
    account, demand = state.accounts[job.tenant], resized(job.demand, job.sizes[0])
    preemptor = preemptor_of(state, job, demand, floor_claim(state, account, job) is not None)
    if preemptor is None:
        return None
    candidates = Candidates(state, preemptor, state.now_s, ())
    candidates.include_backfill()
    evictable = [
        victim.attempt for victim in candidates.all() if not (victim.protected_gpus or victim.for_fair_share)
    ]
    ends_s = {
        gang: gang.run.start_s + gang.job.spec.time_limit_s + state.grace_s(gang.job)
        for gang in state.attempts.values()
        if gang.is_active
        and gang.run
        and gang.job.spec.time_limit_s
        and state.silent.isdisjoint(gang.clusters)
    }
    ends_s |= dict.fromkeys(
        evictable, max([state.now_s, *(gang.deadline_s or 0 for gang in state.attempts.leaving)])
    )
    with Transaction(state, state.now_s, find_any_placement) as tx, tx.once_vacated() as trial:
        for gang in sorted(ends_s, key=ends_s.__getitem__):
            trial.vacate(gang)
            if tx.try_book(account, demand):
                # A job may yet be backfilled onto the reservation, and is then owed its grace.
                return ends_s[gang] + state.tenancy.root.max_grace_s
    return None
