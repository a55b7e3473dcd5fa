"""Keeps the books in step with an attempt: what it holds, what it is charged, and where it is filed."""

from msgspec.structs import replace

from spanloom_gateway.core.evolve import fabric
from spanloom_gateway.core.evolve.slices import is_needed_in, let_go, mark_displaced
from spanloom_gateway.core.job import Attempt, Phase
from spanloom_gateway.core.state import RegionState
from spanloom_gateway.core.topology.footprint import NodeAllocation
from spanloom_gateway.core.topology.node import Node
from spanloom_schemas.log.reasons import Reason


def check_hardware(state: RegionState, attempt: Attempt) -> None:
    """Notes a fault, throttling or a drain under the gang. A part that has gone can come to no harm."""
    slowed = drained = False
    for inner in attempt.job.as_slice.attempts if attempt.job.as_slice else ():
        check_hardware(state, inner)
    for cluster, holds in attempt.footprint.nodes.items():
        if cluster in attempt.gone:
            continue
        if attempt.job.in_slice is not None:
            holds = _on_real_nodes(state, holds)
        if attempt.fault is None and (node := holds.broken_node()):
            attempt.fault = Reason("hardware_fault", f"node {node.name} in {cluster} {_trouble(state, node)}")
            state.file(attempt.job)
        if state.clusters[cluster].degraded_nodes:
            slowed = slowed or any(node.is_throttled(gpus) for node, gpus in holds)
            drained = drained or any(node.drained for node in holds.nodes)
    if not (slowed and attempt.is_kept):
        state.slowed.pop(attempt, None)
    elif attempt not in state.slowed:
        state.slowed[attempt] = None
        state.undated.setdefault(attempt, False)
    if drained and attempt.is_kept:
        state.on_drained_nodes[attempt] = None
    else:
        state.on_drained_nodes.pop(attempt, None)


def _on_real_nodes(state: RegionState, holds: NodeAllocation) -> NodeAllocation:
    return replace(holds, nodes=[state.clusters[node.cluster].nodes[node.name] for node in holds.nodes])


def _trouble(state: RegionState, node: Node) -> str:
    if node.leaf is None:
        return "left the inventory"
    verdicts = (state.verdicts.get((node.cluster, node.name, gpu)) for gpu in (None, *range(node.type.gpus)))
    reasons = [
        reason for each in verdicts if each and each.health in ("faulty", "down") for reason in each.reasons
    ]
    return f"has a fault: {reasons[0]}" if reasons else "has a fault"


def settle(state: RegionState, attempt: Attempt) -> None:
    """Free what the attempt no longer holds, and file it and its job under what they now are."""
    job = attempt.job
    # A part that finishes early stays booked while its run lasts; a stopping gang is freed part by part.
    is_ending = attempt.is_leaving or (attempt.run is not None and attempt.all_gone)
    if is_ending and attempt.is_kept:
        _stop_keeping(state, attempt)
    if job.as_slice is not None:
        mark_displaced(state, job.as_slice)
    if is_ending:
        _wind_up(state, attempt)
    if attempt in state.claims and attempt.phase is not Phase.CLAIMED:
        del state.claims[attempt]
    if state.fabric.is_configured:
        fabric.follow(state, attempt)
    state.changed[attempt.id] = None
    state.file(job)
    if is_ending and (own := job.in_slice) is not None:
        if not attempt.footprint.nodes:
            own.attempts.pop(attempt, None)
        if own.ground is not None and not own.ground.is_kept:
            settle(state, own.ground)


def _wind_up(state: RegionState, attempt: Attempt) -> None:
    _free_what_has_gone(state, attempt)
    if not attempt.footprint.nodes and attempt.job.attempt is not attempt:
        del state.attempts[attempt.id]
        state.leaving.pop(attempt, None)
    elif attempt.is_leaving and attempt.job.in_slice is None:
        state.leaving[attempt] = None


def _free_what_has_gone(state: RegionState, attempt: Attempt) -> None:
    if (own := attempt.job.as_slice) is not None and own.ground is attempt:
        let_go(own, attempt)
    footprint = attempt.footprint
    for cluster in attempt.gone:
        if cluster in footprint.nodes and not (own and is_needed_in(own, attempt, cluster)):
            footprint.nodes.pop(cluster).release()
    if not footprint.nodes:
        footprint.links.release()
        footprint.links.mbps.clear()
        if own is not None and own.ground is attempt:
            own.ground = None
    if attempt.charge and (attempt.phase is Phase.ABORTED or not footprint.nodes):
        state.accounts[attempt.job.tenant].charge(attempt.charge, -1)
        attempt.charge = {}


def _stop_keeping(state: RegionState, attempt: Attempt) -> None:
    attempt.is_kept = False
    state.tenancy.leave(attempt)
    state.reservations.count(attempt, -1)
    for filed in (state.shrunken, state.slowed, state.on_drained_nodes):
        filed.pop(attempt, None)
