"""What can be known of a waiting job's future."""

from bisect import bisect_left

from spanloom_gateway.core.booking import Booking
from spanloom_gateway.core.claims import blockers
from spanloom_gateway.core.elasticity import resized
from spanloom_gateway.core.fairness.queue import age
from spanloom_gateway.core.job import Job, Phase
from spanloom_gateway.core.placement.search import find_any_placement
from spanloom_gateway.core.preemption.claimant import claimant_of
from spanloom_gateway.core.preemption.eligibility import Debts
from spanloom_gateway.core.scheduling.board import Board
from spanloom_gateway.core.scheduling.starting import floor_claim
from spanloom_gateway.core.state import RegionState
from spanloom_gateway.core.trial import Trial


def place_in_line(state: RegionState, job: Job) -> int | None:
    """In its slice, or among its tenant's jobs. The order between tenants changes with each start and end."""
    queue = job.in_slice.queue if job.in_slice else state.queue
    own = queue.line_of.get(job)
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
    claimant = claimant_of(state, job, demand, floor_claim(state, account, job) is not None)
    if claimant is None:
        return None
    debts = Debts(state, claimant, state.now_s, ())
    debts.add_jumpers()
    evictable = [each.attempt for each in debts.all() if not (each.keeps_gpus or each.for_fair_share)]
    ends_s = {
        gang: gang.run.start_s + gang.job.spec.time_limit_s + state.grace_s(gang.job)
        for gang in state.attempts.values()
        if gang.is_kept and gang.run and gang.job.spec.time_limit_s and state.silent.isdisjoint(gang.clusters)
    }
    ends_s |= dict.fromkeys(evictable, max([state.now_s, *(gang.deadline_s or 0 for gang in state.leaving)]))
    with Trial() as outer:
        board = Board(state, state.now_s, find_any_placement, outer, set())
        with board.once_vacated() as trial:
            for gang in sorted(ends_s, key=ends_s.__getitem__):
                trial.release(gang.footprint)
                trial.charge(state.accounts[gang.job.tenant], gang.charge, -1)
                if isinstance(board.book(account, demand), Booking):
                    # Any job may yet jump the reservation, and is then owed its grace.
                    return ends_s[gang] + state.tenancy.root.most_grace_s
    return None
