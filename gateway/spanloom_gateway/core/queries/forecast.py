"""What can be known of a waiting job's future."""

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
    """In its slice, or among its tenant's jobs. The order between tenants changes with each start and end."""
    queue = slice_.queue if (slice_ := slice_of(job)) else state.queue
    own = queue.bucket_of.get(job)
    if own is None:
        return None
    ahead = 0
    for line in queue.by_leaf[own.account]:
        rank, own_rank = (line.class_rank, line.priority), (own.class_rank, own.priority)
        if rank >= own_rank:
            ahead += len(line.jobs) if rank > own_rank else bisect_left(line.jobs, job.number, key=age)
    return ahead + 1


def latest_start_s(state: RegionState, job: Job) -> float | None:
    """Known for a claim, and for a reservation that time limits will satisfy, unless it is then displaced."""
    if job.attempt is not None and job.attempt.phase is Phase.CLAIMED:
        return max(
            (each.deadline_s or state.now_s for each in blockers(state, job.attempt) or ()), default=None
        )
    return _when_reservation_is_met_s(state, job) if state.reservations.of(job) else None


def _when_reservation_is_met_s(state: RegionState, job: Job) -> float | None:
    account, demand = state.accounts[job.tenant], resized(job.demand, job.sizes[0])
    preemptor = preemptor_of(state, job, demand, floor_claim(state, account, job) is not None)
    if preemptor is None:
        return None
    candidates = Candidates(state, preemptor, state.now_s, ())
    candidates.include_backfill()
    evictable = [
        each.attempt for each in candidates.all() if not (each.protected_gpus or each.for_fair_share)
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
                # Any job may yet jump the reservation, and is then owed its grace.
                return ends_s[gang] + state.tenancy.root.max_grace_s
    return None
