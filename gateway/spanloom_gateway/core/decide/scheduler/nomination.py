"""The three ways to start one waiting job: in free room, by preempting others, or by moving them."""

from collections.abc import Iterable
from functools import cache
from heapq import nsmallest

from msgspec.structs import replace

from spanloom_gateway.core.decide.booking import AtCeiling, FloorClaim, floor_claim, floor_claim_at
from spanloom_gateway.core.decide.preemption.candidates import Candidates, might_preempt, preemptor_of
from spanloom_gateway.core.decide.preemption.cost import Pricing
from spanloom_gateway.core.decide.preemption.eviction import make_room
from spanloom_gateway.core.decide.preemption.shortlist import SHORTLIST_ABOVE, shortlist
from spanloom_gateway.core.decide.preemption.surge import make_room_for_surge
from spanloom_gateway.core.decide.preemption.victims import scopes_of
from spanloom_gateway.core.decide.transaction import Nomination, Transaction
from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.elasticity import resized, sizes_to_try
from spanloom_gateway.core.placement.search import Miss, find_placement
from spanloom_gateway.core.state.accounts import ROOT
from spanloom_gateway.core.state.job import Attempt, Job, Phase
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.topology.node import Leaf

_MAX_MOVABLE = 128


def dry_run(state: RegionState, job: Job, now_s: float) -> Nomination | None:
    """Returns what a round would do for the job, were no other waiting."""
    claim = floor_claim(state, state.accounts[job.tenant], job)
    with Transaction(state, now_s, find_placement) as tx:
        for way in [*([claim] if claim else []), *([None] if job.spec.preemptible else [])]:
            found = in_free_room(tx, job, way)
            if nomination := found if isinstance(found, Nomination) else by_preempting(tx, job, way):
                return nomination
        return by_defragmenting(tx, job) if job.spec.preemptible and is_only_fragmented(tx, job) else None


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
    if isinstance(found, Nomination) and not (job.spec.preemptible or _is_inside_floor(tx.state, job, found)):
        return Miss("no_room")
    return found


def _is_inside_floor(state: RegionState, job: Job, nomination: Nomination) -> bool:
    """Tests the floor again, since the nodes chosen may have more HBM than the least that was checked."""
    booking, protection = nomination.booking, state.tenancy.protection(state.accounts[job.tenant])
    return protection.would_protect(job, booking.footprint.gpus, booking.charge) == booking.footprint.gpus


def by_preempting(tx: Transaction, job: Job, claim: FloorClaim | None) -> Nomination | None:
    """Evicts for all that a floor covers or, failing that, less. Others try their full and least sizes."""
    state, account = tx.state, tx.state.accounts[job.tenant]
    if claim is None:
        for gpus in dict.fromkeys((job.spec.gpus, job.sizes[0])) if might_preempt(state, job) else ():
            if found := _preempt(tx, job, resized(job.demand, gpus), fits_floor=False):
                return found
        return None
    for gpus in sizes_to_try(job.sizes, 0, claim.demand.gpus):
        if sized := floor_claim_at(state, account, job, gpus):
            free = tx.find_room(account, sized.demand) if gpus < claim.demand.gpus else None
            found = free if isinstance(free, Nomination) else _preempt(tx, job, sized.demand, fits_floor=True)
            if found is not None and _is_inside_floor(state, job, found):
                return found
    return None


def _preempt(tx: Transaction, job: Job, demand: Demand, *, fits_floor: bool) -> Nomination | None:
    state = tx.state
    preemptor = preemptor_of(state, job, demand, fits_floor)
    if preemptor is None:
        return None
    candidates = Candidates(state, preemptor, tx.now_s, tx.handled)
    if state.reservations.of(job) and (candidates.max_count or _backfill_might_do(tx, job, demand)):
        candidates.include_backfill()
    spread = tx.spread_of(job)
    if spread is None and candidates.max_count > SHORTLIST_ABOVE:
        pricing = Pricing(state.tenancy, preemptor, tx.now_s)
        few = shortlist(state, candidates, scopes_of(state.federation, demand), pricing)
        if found := make_room(tx, preemptor, demand, few, []):
            return found
    found, evictable = None, candidates.all()
    if evictable and spread:
        found = make_room_for_surge(tx, preemptor, demand, evictable, spread)
    elif evictable:
        found = make_room(tx, preemptor, demand, evictable, [])
    if found is None and fits_floor:  # a floor may also move protected gangs out of its way
        gangs = {candidate.attempt for candidate in evictable}
        if movable := _movable(tx, (gang for gang in state.attempts.values() if gang not in gangs)):
            return make_room(tx, preemptor, demand, evictable, movable)
    return found


def _backfill_might_do(tx: Transaction, holder: Job, demand: Demand) -> bool:
    """Whether the backfill has enough GPUs. It reads only totals, since a holder is tried in every round."""
    reservations = tx.state.reservations.of(holder)
    if any(reservation.tenant != ROOT for reservation in reservations):
        return True
    gpus = min(reservations, key=lambda reservation: reservation.since).backfill_gpus
    return any(
        sum(gpus[cluster] + tx.leaving_gpus(cluster) for cluster in scope.sites) >= scope.min_shortfall
        for scope in scopes_of(tx.state.federation, demand)
    )


def is_only_fragmented(tx: Transaction, job: Job) -> bool:
    """Whether enough GPUs are free for the job, were they in the right places."""
    return 1 < job.sizes[0] <= tx.available_gpus


def by_defragmenting(tx: Transaction, job: Job) -> Nomination | None:
    """Moves smaller gangs that checkpoint, within the policy's hourly budget, and evicts nobody."""
    state, demand = tx.state, resized(job.demand, job.sizes[0])
    moved = sum(gpus for until_s, gpus in state.attempts.recent_moves if until_s > tx.now_s)
    budget = state.config.policy.defrag_gpus_per_hour - moved
    max_gpus = min(demand.gpus - 1, budget)
    lesser = (
        gang
        for gang in state.attempts.values()
        if gang.gpus <= max_gpus and gang.checkpoints and gang.job.class_rank <= job.class_rank
    )
    movable, preemptor = _movable(tx, lesser), preemptor_of(state, job, demand, False)
    if not movable or preemptor is None:
        return None
    found = make_room(tx, preemptor, demand, [], _most_isolated(movable))
    return found if found and sum(victim.attempt.gpus for victim in found.victims) <= budget else None


def _movable(tx: Transaction, gangs: Iterable[Attempt]) -> list[Attempt]:
    return [
        gang
        for gang in gangs
        if gang.phase is Phase.COMMITTED
        and gang.is_active
        and gang.job.spec.preemptible
        and gang.job not in tx.handled
        and tx.state.is_reachable(gang)
    ]


def _most_isolated(gangs: list[Attempt]) -> list[Attempt]:
    """Returns those on the emptiest nodes, and then in the emptiest leaves."""
    free_in = cache(_free_gpus)

    def crowding(gang: Attempt) -> tuple[int, int]:
        node = next(iter(gang.footprint.nodes.values())).nodes[0]
        return (-node.free_gpus.bit_count(), -free_in(node.leaf))

    return nsmallest(_MAX_MOVABLE, gangs, key=crowding)


def _free_gpus(leaf: Leaf | None) -> int:
    return sum(node.free_gpus.bit_count() for node in leaf.nodes) if leaf else 0
