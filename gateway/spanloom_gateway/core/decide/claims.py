"""Claims: placements on what leaving gangs still hold. A claim starts when they have gone."""

from collections import defaultdict

from spanloom_gateway.core import effort
from spanloom_gateway.core.decide.booking import Booking, find_booking
from spanloom_gateway.core.decide.memory import LeaderMemory
from spanloom_gateway.core.decide.transaction import Transaction
from spanloom_gateway.core.decide.trial import Trial
from spanloom_gateway.core.elasticity import resized
from spanloom_gateway.core.placement.search import Miss, Search
from spanloom_gateway.core.state.accounts import Account
from spanloom_gateway.core.state.floors import tested_by_floor
from spanloom_gateway.core.state.job import Attempt, Phase
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.saving import cannot_save
from spanloom_gateway.core.topology.node import Node
from spanloom_gateway.core.topology.spine import Link
from spanloom_schemas.log.decisions import ClaimCleared, GangAborted
from spanloom_schemas.log.reasons import Reason

_Resource = Node | Link | Account
_Holders = dict[_Resource, list[Attempt]]
_MAX_OVERTAKINGS = 4
_STRANDED = Reason("claim_stranded", "what it waited for will not be freed")
_OVERTAKEN = Reason("claim_overtaken", "other room came free first")


def advance_claims(tx: Transaction, memory: LeaderMemory) -> list[ClaimCleared | GangAborted]:
    """Clears each claim whose way is free, and aborts those that are stuck or could start sooner."""
    effort.spend(len(tx.state.attempts.claims) // 2 + len(tx.state.attempts.leaving) // 4)
    events, holders = [], _holders(tx.state)
    for claim in tx.state.attempts.claims:
        with tx.containing(claim.job):
            if event := _next_step(tx, memory, claim, holders):
                events.append(event)
                tx.handled.add(claim.job)
    return events


def _next_step(
    tx: Transaction, memory: LeaderMemory, claim: Attempt, holders: _Holders
) -> ClaimCleared | GangAborted | None:
    state, now_s, job = tx.state, tx.now_s, claim.job
    if job.kind.has_expired(now_s):  # it ends in this round
        return None
    # A slice that gave up its next place would displace all its jobs, and silence must kill nothing.
    waits_out_silence = not state.silent.isdisjoint(job.kind.clusters_in_use())
    if claim is job.successor:
        # It waits for its job's own gang, and holds GPUs only while that is sure to go.
        is_reachable = job.attempt and state.is_reachable(job.attempt) and state.is_reachable(claim)
        is_stuck = claim.fault or job.suspended or not (is_reachable or waits_out_silence)
        return GangAborted(now_s, claim.id, claim.fault or _STRANDED) if is_stuck else None
    if claim.next_step_s() is not None or waits_out_silence:  # in the first case, its lifecycle aborts it
        return None
    waiting_for = _blockers(state, claim, holders)
    if waiting_for == [] or not state.is_reachable(claim):
        return GangAborted(now_s, claim.id, _STRANDED)
    if waiting_for is None:
        return ClaimCleared(now_s, claim.id, now_s + state.config.policy.hold_timeout_s)
    if claim not in memory.no_room and _could_start_sooner(state, memory, claim, waiting_for, tx.search):
        return GangAborted(now_s, claim.id, _OVERTAKEN)
    return None


def blockers(state: RegionState, claim: Attempt) -> list[Attempt] | None:
    """Returns the leaving gangs that the claim is waiting for, or None if nothing is in its way."""
    return _blockers(state, claim, _holders(state))


def _holders(state: RegionState) -> _Holders:
    """Indexes the leaving gangs by their nodes, links and accounts, leaving out those in silent clusters."""
    holders: _Holders = defaultdict(list)
    for attempt in filter(state.is_reachable, state.attempts.leaving):
        footprint = attempt.footprint
        charged = state.accounts[attempt.job.tenant].lineage if attempt.charge else ()
        held: list[_Resource] = [*footprint.all_nodes(), *footprint.links.mbps, *charged]
        for resource in held:
            holders[resource].append(attempt)
    return holders


def _blockers(state: RegionState, claim: Attempt, holders: _Holders) -> list[Attempt] | None:
    job = claim.job
    nodes = {node for allocation in claim.footprint.nodes.values() for node in allocation.overbooked_nodes()}
    links = claim.footprint.links.overbooked_links()
    over_ceiling = {
        account
        for account in state.accounts[job.tenant].lineage
        if any(account.used[key] > ceiling for key, ceiling in account.ceiling.items() if key in claim.charge)
    }
    if job.kind.shrinks_in_place(claim):  # a ceiling that was lowered must not prevent that
        over_ceiling.clear()
    if claim is job.successor and job.attempt is not None:
        nodes |= job.attempt.footprint.all_nodes()
    if not (nodes or links or over_ceiling):
        return None
    wanted: list[_Resource] = [*nodes, *links, *over_ceiling]
    found = {attempt for resource in wanted for attempt in holders.get(resource, ())}
    return sorted(found, key=lambda attempt: (attempt.job.number, attempt.id.number))


def _could_start_sooner(
    state: RegionState, memory: LeaderMemory, claim: Attempt, waiting_for: list[Attempt], search: Search
) -> bool:
    job = claim.job
    # Only a checkpoint's grace, which may be hours, is long enough to be worth a search in each round.
    if not job.kind.can_queue or all(attempt.phase is not Phase.CHECKPOINTING for attempt in waiting_for):
        return False
    # The queue's own search may not choose the room that this one finds, so the tries are counted.
    if claim.id.number - (job.runs[-1].attempt.number if job.runs else 0) > _MAX_OVERTAKINGS:
        return False
    if state.reservations.by_key and cannot_save(job):  # the room may be kept for a holder
        return False
    if state.calendar and state.entries_closed_to(job, state.now_s):  # or for the calendar
        return False
    account = state.accounts[job.tenant]
    with Trial(state.tenancy) as trial:
        trial.vacate(claim)
        found = find_booking(state.federation, account, resized(job.demand, claim.gpus), search)
    if isinstance(found, Miss):
        memory.no_room.add(claim)
    # It would only come back from a throttled node, or pass over room that its floor does not cover.
    return (
        isinstance(found, Booking)
        and not found.has_throttled_node
        and tested_by_floor(account.floor, found.charge) == tested_by_floor(account.floor, claim.charge)
    )
