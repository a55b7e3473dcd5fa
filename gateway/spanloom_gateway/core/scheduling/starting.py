"""Looks for a way to start one waiting job: in free room, then by eviction, then by moving others."""

from msgspec import Struct
from msgspec.structs import replace

from spanloom_gateway.core.booking import AtCeiling, least_charges
from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.elasticity import resized, sizes_to_try
from spanloom_gateway.core.fairness.accounts import ROOT, Account
from spanloom_gateway.core.job import Job
from spanloom_gateway.core.placement.search import Miss
from spanloom_gateway.core.preemption.claimant import claimant_of
from spanloom_gateway.core.preemption.eligibility import Debts, might_evict
from spanloom_gateway.core.preemption.orders import scopes_of
from spanloom_gateway.core.preemption.pricing import Pricing
from spanloom_gateway.core.preemption.shortlist import ENOUGH_TO_PRICE, shortlist
from spanloom_gateway.core.scheduling.board import Board, Start
from spanloom_gateway.core.scheduling.eviction import make_room
from spanloom_gateway.core.scheduling.moving import loneliest, movable_among
from spanloom_gateway.core.scheduling.surge import make_room_for_surge
from spanloom_gateway.core.state import RegionState


class FloorClaim(Struct, frozen=True):
    demand: Demand  # at the largest size that the floor covers, and in only the ways in which it does
    models: tuple[str, ...] | None  # of those ways


def floor_claim(state: RegionState, account: Account, job: Job) -> FloorClaim | None:
    """The job as its tenant's floor would protect it, or None if the floor would not."""
    if not account.floor:
        return None
    if len(job.sizes) == 1:
        return _floor_claim_at(state, account, job, job.sizes[0])
    protection = state.tenancy.protection(account)
    for size in sizes_to_try(job.sizes, 0, job.spec.gpus):  # the hardware may hold it only when shrunk
        if charges := state.federation.cached(least_charges, resized(job.demand, size)):
            break
    # Only a guess, for another size may have other workers, and host resources go by the worker.
    most = max([job.sizes[0], *(protection.would_protect(job, size, each) or 0 for each in charges.values())])
    for gpus in sizes_to_try(job.sizes, 0, most):
        if claim := _floor_claim_at(state, account, job, gpus):
            return claim
    return None


def _floor_claim_at(state: RegionState, account: Account, job: Job, gpus: int) -> FloorClaim | None:
    protection, demand = state.tenancy.protection(account), resized(job.demand, gpus)
    charges = state.federation.cached(least_charges, demand)
    outside = tuple(way for way, each in charges.items() if protection.would_protect(job, gpus, each) != gpus)
    if len(outside) == len(charges):
        return None
    models = tuple(dict.fromkeys(way[0] for way in charges if way not in outside))
    inside = replace(demand, excluded_variants=outside) if outside else demand
    return FloorClaim(inside, models if gpus else None)


def _is_inside_floor(state: RegionState, job: Job, start: Start) -> bool:
    """The nodes chosen may have more HBM than the least that was checked."""
    gpus, protection = start.booking.footprint.gpus, state.tenancy.protection(state.accounts[job.tenant])
    return protection.would_protect(job, gpus, start.booking.charge) == gpus


def in_free_room(
    board: Board, account: Account, job: Job, claim: FloorClaim | None
) -> Start | Miss | AtCeiling:
    """At the largest size that fits. A floor's claim does not settle for less than the floor covers."""
    least = claim.demand if claim else resized(job.demand, job.sizes[0])
    if job.spec.preemptible and least.gpus < job.spec.gpus:
        demand = replace(job.demand, models=claim.models) if claim else job.demand
        for gpus in sizes_to_try(job.sizes, least.gpus + 1, board.unkept_gpus):
            found = board.find_room(account, resized(demand, gpus))
            if isinstance(found, Start):
                return found
    found = board.find_room(account, least, board.crowd_of(job))
    if (
        isinstance(found, Start)
        and not job.spec.preemptible
        and not _is_inside_floor(board.state, job, found)
    ):
        return Miss("no_room")
    return found


def by_evicting(board: Board, job: Job, claim: FloorClaim | None) -> Start | None:
    """A floor claims all that it covers or, failing that, less. Others try their full and least sizes."""
    state, account = board.state, board.state.accounts[job.tenant]
    if claim is None:
        for gpus in dict.fromkeys((job.spec.gpus, job.sizes[0])) if might_evict(state, job) else ():
            if start := _evict_for(board, job, resized(job.demand, gpus), fits_floor=False):
                return start
        return None
    for gpus in sizes_to_try(job.sizes, 0, claim.demand.gpus):
        if sized := _floor_claim_at(state, account, job, gpus):
            free = board.find_room(account, sized.demand) if gpus < claim.demand.gpus else None
            start = free if isinstance(free, Start) else _evict_for(board, job, sized.demand, fits_floor=True)
            if start is not None and _is_inside_floor(state, job, start):
                return start
    return None


def _evict_for(board: Board, job: Job, demand: Demand, *, fits_floor: bool) -> Start | None:
    state = board.state
    claimant = claimant_of(state, job, demand, fits_floor)
    if claimant is None:
        return None
    debts = Debts(state, claimant, board.now_s, board.busy)
    if state.reservations.of(job) and (debts.most_gangs or _jumpers_might_do(board, job, demand)):
        debts.add_jumpers()
    crowd = board.crowd_of(job)
    if crowd is None and debts.most_gangs > ENOUGH_TO_PRICE:
        pricing = Pricing(state.tenancy, claimant, board.now_s)
        few = shortlist(state, debts, scopes_of(state.federation, demand), pricing)
        if start := make_room(board, claimant, demand, few, []):
            return start
    start, owed = None, debts.all()
    if owed and crowd:
        start = make_room_for_surge(board, claimant, demand, owed, crowd)
    elif owed:
        start = make_room(board, claimant, demand, owed, [])
    if start is None and fits_floor:
        evictable = {each.attempt for each in owed}
        others = (gang for gang in state.attempts.values() if gang not in evictable)
        if movable := movable_among(board, others):
            return make_room(board, claimant, demand, owed, movable)
    return start


def _jumpers_might_do(board: Board, job: Job, demand: Demand) -> bool:
    """A holder is tried in every round, so this tells from running totals, without visiting any gang."""
    federation, reservations = board.state.federation, board.state.reservations.of(job)
    if any(each.tenant != ROOT for each in reservations):
        return True
    jumped = min(reservations, key=lambda each: each.since).jumped_gpus
    return any(
        sum(jumped[cluster] + board.leaving_gpus(cluster) for cluster in scope.sites) >= scope.least_short
        for scope in scopes_of(federation, demand)
    )


def is_only_fragmented(board: Board, job: Job) -> bool:
    """Whether enough GPUs are free for the job, were they in the right places."""
    return 1 < job.sizes[0] <= board.unkept_gpus


def by_defragmenting(board: Board, job: Job) -> Start | None:
    """Moves smaller gangs that checkpoint, and evicts nobody."""
    state, demand = board.state, resized(job.demand, job.sizes[0])
    allowance = state.moves.allowance(state.config.policy, board.now_s)
    most_gpus = min(demand.gpus - 1, allowance)
    lesser = (
        gang
        for gang in state.attempts.values()
        if gang.gpus <= most_gpus and gang.checkpoints and gang.job.class_rank <= job.class_rank
    )
    movable, claimant = movable_among(board, lesser), claimant_of(state, job, demand, False)
    if not movable or claimant is None:
        return None
    start = make_room(board, claimant, demand, [], loneliest(movable))
    return start if start and sum(each.attempt.gpus for each in start.oustings) <= allowance else None
