"""Claims: placements on what leaving gangs still hold. A claim starts when they have gone."""

from collections import defaultdict

from spanloom_gateway.core.booking import Booking, find_booking
from spanloom_gateway.core.elasticity import resized
from spanloom_gateway.core.fairness.accounts import Account
from spanloom_gateway.core.fairness.floors import tested
from spanloom_gateway.core.job import Attempt, Phase
from spanloom_gateway.core.placement.search import Search
from spanloom_gateway.core.state import RegionState
from spanloom_gateway.core.topology.node import OPEN, Node
from spanloom_gateway.core.topology.spine import Link
from spanloom_gateway.core.trial import Trial
from spanloom_schemas.log.decisions import ClaimCleared, GangAborted
from spanloom_schemas.log.reasons import Reason

_Held = Node | Link | Account
_Holders = dict[_Held, list[Attempt]]

_STRANDED = Reason("claim_stranded", "what it waited for will not be freed")
_OVERTAKEN = Reason("claim_overtaken", "other room came free first")


def soon_gone(state: RegionState) -> list[Attempt]:
    """The leaving gangs that can be counted on, because all their edges are in reach."""
    return [attempt for attempt in state.leaving if state.silent.isdisjoint(attempt.footprint.nodes)]


def blockers(state: RegionState, claim: Attempt) -> list[Attempt] | None:
    """The leaving gangs that the claim is waiting for, or None if nothing is in its way."""
    return _blockers(state, claim, _holders(state))


def _holders(state: RegionState) -> _Holders:
    """The gangs that will soon have gone, under all that they hold or are charged to."""
    holders: _Holders = defaultdict(list)
    for attempt in soon_gone(state):
        footprint = attempt.footprint
        charged = state.accounts[attempt.job.tenant].lineage if attempt.charge else ()
        own: list[_Held] = [*footprint.all_nodes(), *footprint.links.mbps, *charged]
        for held in own:
            holders[held].append(attempt)
    return holders


def _blockers(state: RegionState, claim: Attempt, holders: _Holders) -> list[Attempt] | None:
    nodes = {node for holds in claim.footprint.nodes.values() for node in holds.overbooked_nodes()}
    links = claim.footprint.links.overbooked_links()
    full = {
        account
        for account in state.accounts[claim.job.tenant].lineage
        if any(
            account.used[resource] > ceiling
            for resource, ceiling in account.ceiling.items()
            if resource in claim.charge
        )
    }
    if (own := claim.job.as_slice) and own.ground and own.had_all_of(claim):
        full.clear()  # a ceiling that was lowered does not keep a slice from shrinking
    if claim is claim.job.successor and claim.job.attempt is not None:
        nodes |= claim.job.attempt.footprint.all_nodes()
    if not (nodes or links or full):
        return None
    wanted: list[_Held] = [*nodes, *links, *full]
    found = {attempt for held in wanted for attempt in holders.get(held, ())}
    return sorted(found, key=lambda attempt: (attempt.job.number, attempt.id.number))


def move_claims_on(state: RegionState, now_s: float, search: Search) -> list[ClaimCleared | GangAborted]:
    events: list[ClaimCleared | GangAborted] = []
    holders = _holders(state) if state.claims else {}
    for claim in state.claims:
        job = claim.job
        if job.as_slice and (expiry := job.as_slice.expiry()) and expiry[0] <= now_s:
            continue  # it ends in this round
        if claim is job.successor:
            events += _give_up_successor(state, claim, now_s)
            continue
        if job.step_due_s() is not None or _sits_out_silence(state, claim):  # the first is aborted now
            continue
        waiting_for = _blockers(state, claim, holders)
        if waiting_for == [] or not state.silent.isdisjoint(claim.clusters):
            events.append(GangAborted(now_s, claim.id, _STRANDED))
        elif waiting_for is None:
            events.append(ClaimCleared(now_s, claim.id, now_s + state.config.policy.hold_timeout_s))
        elif _could_start_sooner(state, claim, waiting_for, search):
            events.append(GangAborted(now_s, claim.id, _OVERTAKEN))
    return events


def _give_up_successor(state: RegionState, claim: Attempt, now_s: float) -> list[GangAborted]:
    """It waits for its job's own gang, and holds GPUs only while that is sure to go."""
    before = claim.job.attempt
    is_in_reach = before is not None and state.silent.isdisjoint([*claim.clusters, *before.footprint.nodes])
    if claim.fault or claim.job.suspended or not (is_in_reach or _sits_out_silence(state, claim)):
        return [GangAborted(now_s, claim.id, claim.fault or _STRANDED)]
    return []


def _sits_out_silence(state: RegionState, claim: Attempt) -> bool:
    """A slice that gave up its next place would displace all its jobs, and silence kills nothing."""
    own = claim.job.as_slice
    return own is not None and not state.silent.isdisjoint(own.clusters_in_use())


def _could_start_sooner(
    state: RegionState, claim: Attempt, waiting_for: list[Attempt], search: Search
) -> bool:
    """Only a checkpoint's grace, which may be hours, is long enough to be worth a search each round."""
    if all(attempt.phase is not Phase.CHECKPOINTING for attempt in waiting_for):
        return False
    if claim.job.as_slice and claim.job.as_slice.ground:  # it would have to let go of what it has
        return False
    job, account = claim.job, state.accounts[claim.job.tenant]
    with Trial() as trial:
        trial.release(claim.footprint)
        trial.charge(account, claim.charge, -1)
        found = find_booking(state.federation, account, resized(job.demand, claim.gpus), search)
    # It would only come back from a throttled node, or pass over room that its floor does not cover.
    return (
        isinstance(found, Booking)
        and all(node.condition == OPEN for node in found.footprint.all_nodes())
        and tested(account.floor, found.charge) == tested(account.floor, claim.charge)
    )
