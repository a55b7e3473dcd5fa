"""Says what is wrong with the hardware under a gang."""

from spanloom_gateway.core.state.job import Attempt
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.topology.bits import mask_of
from spanloom_gateway.core.topology.node import Node
from spanloom_schemas.log.observations import PartEnded
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.values import from_milli, to_milli

_NOT_READY = {"conditions: Ready=False", "conditions: Ready=Unknown"}  # as an edge's monitor words them


def node_fault(state: RegionState, node: Node) -> Reason:
    """Words the fault of a node that can no longer run a worker."""
    verdicts = (state.verdicts.get((node.cluster, node.name, gpu)) for gpu in (None, *range(node.type.gpus)))
    faults = (verdict for verdict in verdicts if verdict and verdict.health in ("faulty", "down"))
    reasons = [reason for verdict in faults for reason in verdict.reasons]
    fault = "left the inventory" if node.leaf is None else ": ".join(("has a fault", *reasons[:1]))
    return Reason("hardware_fault", f"node {node.name} in {node.cluster} {fault}")


def awaited_nodes(state: RegionState, attempt: Attempt) -> list[str]:
    """Returns the gang's nodes if Kubernetes can reach none, and its edge waits for proof that one is off."""
    if attempt.all_gone or not attempt.needs_proof:
        return []
    (part,) = attempt.placement.parts
    verdicts = (state.verdicts.get((part.cluster, node, None)) for node in part.nodes)
    is_cut_off = all(verdict and not _NOT_READY.isdisjoint(verdict.reasons) for verdict in verdicts)
    return sorted(set(part.nodes)) if is_cut_off else []


def fault_behind(state: RegionState, attempt: Attempt) -> Reason | None:
    """Returns a cause outside the job for its gang's failure, whichever part reported first."""
    if attempt.fault:
        return attempt.fault
    placement = attempt.placement
    masks = [mask_of(devices.gpus) for devices in placement.devices]
    for part in placement.parts:
        report, nodes = attempt.gone.get(part.cluster), state.clusters[part.cluster].nodes
        if isinstance(report, PartEnded) and report.outcome == "finished":
            continue
        for name, at in zip(part.nodes, part.devices, strict=True):
            if not nodes[name].can_run(masks[at]):
                return node_fault(state, nodes[name])
        if isinstance(report, PartEnded) and report.outcome == "lost":
            return Reason("part_lost", f"in {part.cluster}: {report.message or report.outcome}")
        if report is None and part.cluster in state.silent:
            return Reason("part_lost", f"its workers failed while {part.cluster} was out of reach")
    for hold in placement.spine:
        link = state.federation.spine.link(*hold.between)
        if link and link.working_mbps < to_milli(hold.gbps):
            message = f"link {' - '.join(link.between)} shrank to {from_milli(link.working_mbps)} Gb/s"
            return Reason("link_shrunk", message)
    return None
