"""Keeps the hardware's bookings, the tenants' charges and the indexes in step with an attempt."""

from spanloom_gateway.core.evolve import fabric, slices
from spanloom_gateway.core.state.faults import node_fault
from spanloom_gateway.core.state.job import Attempt, Phase
from spanloom_gateway.core.state.region import RegionState


def book(state: RegionState, attempt: Attempt) -> None:
    """Enters a new attempt in the state, and takes its hardware."""
    state.attempts[attempt.id] = attempt
    state.attempts.count_workers(attempt, 1)
    attempt.footprint.take()
    if attempt.job.involves_slice:
        slices.booked(attempt)
    if attempt.charge:
        state.tenancy.accounts[attempt.job.tenant].charge(attempt.charge)
    if attempt.is_active:
        state.tenancy.add_gang(attempt)
        state.reservations.count_backfill(attempt, 1)


def settle(
    state: RegionState, attempt: Attempt, *, concerns_edges: bool = True, may_displace: bool = True
) -> None:
    """Frees what the attempt no longer holds, and reindexes it and its job. Call it after any change."""
    job, attempts = attempt.job, state.attempts
    # A part that finishes early stays booked while its run lasts; a stopping gang is freed part by part.
    is_leaving = attempt.phase.is_leaving
    is_ending = is_leaving or (attempt.gone and attempt.run is not None and attempt.all_gone)
    if is_ending and attempt.is_active:
        _deactivate(state, attempt)
    if job.involves_slice and may_displace:
        slices.mark_displaced(state, job)
    if is_ending:
        _free_what_has_gone(state, attempt)
        if not attempt.footprint.nodes and job.attempt is not attempt:
            del attempts[attempt.id]
            attempts.count_workers(attempt, -1)
            attempts.leaving.pop(attempt, None)
        elif is_leaving and job.is_charged:
            attempts.leaving[attempt] = None
    if attempt in attempts.claims and not attempt.phase.is_claimed:
        del attempts.claims[attempt]
    if state.fabric.is_configured:
        fabric.track(state, attempt)
    if concerns_edges or is_ending:
        attempts.changed[attempt.id] = None
    state.reindex(job)
    if job.involves_slice and is_ending and (backing := slices.job_is_leaving(attempt)):
        settle(state, backing, may_displace=False)  # or each job that leaves would visit all the others


def _deactivate(state: RegionState, attempt: Attempt) -> None:
    attempt.is_active = False
    state.tenancy.remove_gang(attempt)
    state.reservations.count_backfill(attempt, -1)
    for index in (state.attempts.shrunk, state.attempts.throttled, state.attempts.on_drained_nodes):
        index.pop(attempt, None)


def _free_what_has_gone(state: RegionState, attempt: Attempt) -> None:
    involves_slice = attempt.job.involves_slice
    still_hosting = slices.hand_over(attempt) if involves_slice else ()
    footprint = attempt.footprint
    for cluster in attempt.gone:
        if cluster in footprint.nodes and cluster not in still_hosting:
            footprint.nodes.pop(cluster).release()
    if not footprint.nodes:
        if (links := footprint.links).mbps or links.sender:
            links.release()
            links.clear()
        if involves_slice:
            slices.freed(attempt)
    if attempt.charge and (not footprint.nodes or attempt.phase is Phase.ABORTED):
        state.tenancy.accounts[attempt.job.tenant].charge(attempt.charge, -1)
        attempt.charge = {}


def check_hardware(state: RegionState, attempt: Attempt) -> None:
    """Notes a fault, throttling or a drain under the parts of the gang that have not gone."""
    is_throttled = is_drained = False
    attempts, involves_slice = state.attempts, attempt.job.involves_slice
    for hosted in slices.hosted_attempts(attempt.job) if involves_slice else ():
        check_hardware(state, hosted)
    for cluster, allocation in attempt.footprint.nodes.items():
        if cluster in attempt.gone:
            continue
        if involves_slice:
            allocation = slices.on_real_nodes(state, attempt.job, allocation)
        if attempt.fault is None and (node := allocation.broken_node()):
            attempt.fault = node_fault(state, node)
            attempts.changed[attempt.id] = None
            state.reindex(attempt.job)
        if state.federation.clusters[cluster].degraded_nodes:
            is_throttled = is_throttled or any(node.is_throttled(gpus) for node, gpus in allocation)
            is_drained = is_drained or any(node.drained for node in allocation.nodes)
    if not (is_throttled and attempt.is_active):
        attempts.throttled.pop(attempt, None)
    elif attempt not in attempts.throttled:
        attempts.throttled[attempt] = None
        attempts.undated.setdefault(attempt, False)
    if is_drained and attempt.is_active:
        attempts.on_drained_nodes[attempt] = None
    else:
        attempts.on_drained_nodes.pop(attempt, None)
