"""The three ways to start one waiting job: in free room, by preempting others, or by moving them."""

from collections.abc import Iterable
from functools import cache

from msgspec.structs import replace

from spanloom_gateway.core.decide.booking import AtCeiling, FloorClaim, floor_claim, floor_claim_at
from spanloom_gateway.core.decide.preemption.candidates import Candidates, Right, preemptor_of
from spanloom_gateway.core.decide.preemption.eviction import make_room
from spanloom_gateway.core.decide.transaction import Nomination, Postponement, Transaction
from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.elasticity import resized, sizes_to_try
from spanloom_gateway.core.placement.search import Miss, find_placement
from spanloom_gateway.core.state.job import Attempt, Job, Phase
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.saving import is_safe_to_stop, saves

_OWED = (Right.OWED,)


def dry_run(state: RegionState, job: Job, now_s: float) -> Nomination | Postponement | None:
    """Returns what a round would do for the job, were no other waiting."""
    claim = floor_claim(state, state.accounts[job.tenant], job)
    with Transaction(state, now_s, find_placement) as tx, tx.minding_calendar(job):
        for way in [*([claim] if claim else []), *([None] if job.spec.preemptible else [])]:
            found = in_free_room(tx, job, way)
            if nomination := found if isinstance(found, Nomination) else by_preempting(tx, job, way):
                return nomination
        moved = by_defragmenting(tx, job) if job.spec.preemptible and is_only_fragmented(tx, job) else None
        if moved or not tx.postponed:
            return moved
        tx.postponed, tx.looks_ahead = {}, True
        return by_preempting(tx, job, None) or tx.postponed.get(job.id)


def in_free_room(tx: Transaction, job: Job, claim: FloorClaim | None) -> Nomination | Miss | AtCeiling:
    """Places the job at the largest size that fits. A floor's claim takes no less than the floor covers."""
    account = tx.state.accounts[job.tenant]
    least = claim.demand if claim else resized(job.demand, job.sizes[0])
    if job.spec.preemptible and least.gpus < job.spec.gpus:
        demand = replace(job.demand, models=claim.models) if claim else job.demand
        for gpus in sizes_to_try(job.sizes, least.gpus + 1, tx.available_gpus):
            found = tx.find_room(account, resized(demand, gpus))
            if isinstance(found, Nomination):
                return found
    found = tx.find_room(account, least, tx.spread_of(job))
    if isinstance(found, Nomination) and not (job.spec.preemptible or is_inside_floor(tx.state, job, found)):
        return Miss("no_room")
    return found


def is_inside_floor(state: RegionState, job: Job, nomination: Nomination) -> bool:
    """Tests the floor again, since the nodes chosen may have more HBM than the least that was checked."""
    booking, protection = nomination.booking, state.tenancy.protection(state.accounts[job.tenant])
    return protection.would_protect(job, booking.footprint.gpus, booking.charge) == booking.footprint.gpus


def by_preempting(tx: Transaction, job: Job, claim: FloorClaim | None) -> Nomination | None:
    """Tries each size that the floor covers, the largest first, or else the full size and the least."""
    state, account = tx.state, tx.state.accounts[job.tenant]
    if claim is None:
        for gpus in dict.fromkeys((job.spec.gpus, job.sizes[0])):
            if found := preempt(tx, job, resized(job.demand, gpus), fits_floor=False):
                return found
        return None
    for gpus in sizes_to_try(job.sizes, 0, claim.demand.gpus):
        if sized := floor_claim_at(state, account, job, gpus):
            free = tx.find_room(account, sized.demand) if gpus < claim.demand.gpus else None
            found = free if isinstance(free, Nomination) else preempt(tx, job, sized.demand, fits_floor=True)
            if found is not None and is_inside_floor(state, job, found):
                return found
    return None


def preempt(tx: Transaction, job: Job, demand: Demand, *, fits_floor: bool) -> Nomination | None:
    """Takes the cheapest victims. If stopping those does not pay yet, it takes only those that are owed."""
    state = tx.state
    if (preemptor := preemptor_of(state, job, demand, fits_floor, tx.now_s)) is None:
        return None
    candidates = Candidates(state, preemptor, tx.now_s, tx.handled)
    found = make_room(tx, candidates, demand) if candidates else None
    if found is None and candidates.has_owed and (job.id in tx.postponed or candidates.has_peers):
        found = make_room(tx, Candidates(state, preemptor, tx.now_s, tx.handled, _OWED), demand)
    if found is None and fits_floor and (movable := _movable(state.attempts.values())):
        found = make_room(tx, Candidates(state, preemptor, tx.now_s, tx.handled, _OWED, movable), demand)
    return found


def is_only_fragmented(tx: Transaction, job: Job) -> bool:
    """Whether enough GPUs are free for the job, were they in the right places."""
    return 1 < job.sizes[0] <= tx.available_gpus


def by_defragmenting(tx: Transaction, job: Job) -> Nomination | None:
    """Moves smaller, unprotected gangs whose work is saved, within the policy's hourly budget."""
    state, demand = tx.state, resized(job.demand, job.sizes[0])
    moved = sum(gpus for until_s, gpus in state.attempts.recent_moves if until_s > tx.now_s)
    budget = state.config.policy.defrag_gpus_per_hour - moved
    max_gpus = min(demand.gpus - 1, budget)
    has_room = cache(lambda demand, gpus: tx.book_any(state.tenancy.root, resized(demand, gpus)) is not None)
    movable = _movable(
        gang
        for gang in state.attempts.values()
        if gang.gpus <= max_gpus
        and saves(gang.job)
        and gang.job.class_rank <= job.class_rank
        and is_safe_to_stop(gang, tx.now_s)
        and not state.tenancy.is_protected(gang)
        and has_room(gang.job.demand, gang.gpus)
    )
    if not movable or (preemptor := preemptor_of(state, job, demand, False, tx.now_s)) is None:
        return None
    candidates = Candidates(state, preemptor, tx.now_s, tx.handled, (), movable)
    found = make_room(tx, candidates, demand)
    return found if found and sum(victim.attempt.gpus for victim in found.victims) <= budget else None


def _movable(gangs: Iterable[Attempt]) -> set[Attempt]:
    return {gang for gang in gangs if gang.phase is Phase.COMMITTED and gang.is_active}
