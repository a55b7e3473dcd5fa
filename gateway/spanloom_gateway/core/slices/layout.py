"""A slice's placement as a list of workers, which a change can cut and add to."""

from msgspec.structs import replace

from spanloom_gateway.core.booking import Booking
from spanloom_gateway.core.fairness.resources import charge_of
from spanloom_gateway.core.job import Attempt
from spanloom_gateway.core.placement.selection.switched_groups import spine_after_resize
from spanloom_gateway.core.state import RegionState
from spanloom_gateway.core.topology.bits import mask_of
from spanloom_gateway.core.topology.footprint import footprint_of
from spanloom_gateway.core.topology.node import Node
from spanloom_schemas.log.gang import Devices, PlacedPart, Placement, SpineHold

Worker = tuple[Node, Devices]


def can_join(state: RegionState, attempt: Attempt, workers: list[Worker]) -> bool:
    """New workers never add a cluster, but may break a narrower bound, or need a circuit that lacks ports."""
    if _spine(state, attempt, workers) is None:
        return False
    within = attempt.job.spec.within
    if within in (None, "region", "cluster"):
        return True
    cluster = state.clusters[workers[0][0].cluster]
    groups = {name: group for group in cluster.inventory.groups for name in group.names}

    def domains(node: Node, devices: Devices) -> set[object]:
        group, levels = groups[node.name], cluster.inventory.levels
        if within in levels:
            return {group.path[: levels.index(within) + 1]}
        if within == "node":
            return {node}
        islands = (island for island in node.type.islands if island & mask_of(devices.gpus))
        return {group.nvlink_domain or (node, island) for island in islands}

    return len(set().union(*(domains(*worker) for worker in workers))) == 1


def gpus_of(workers: list[Worker]) -> int:
    return sum(len(devices.gpus) for _, devices in workers)


def workers_in(state: RegionState, placement: Placement) -> list[Worker]:
    return [
        (state.clusters[part.cluster].nodes[node], placement.devices[at])
        for part in placement.parts
        for node, at in zip(part.nodes, part.devices, strict=True)
    ]


def _spine(state: RegionState, attempt: Attempt, workers: list[Worker]) -> tuple[SpineHold, ...] | None:
    nodes = [node for node, _ in workers]
    return spine_after_resize(state.federation, attempt.job.demand, attempt.placement, nodes)


def booking_of(state: RegionState, attempt: Attempt, workers: list[Worker]) -> Booking:
    numbers: dict[Devices, int] = {}
    parts: dict[str, PlacedPart] = {}
    for index, (node, devices) in enumerate(workers):
        part = parts.setdefault(node.cluster, PlacedPart(node.cluster, [], [], []))
        part.workers.append(index)
        part.nodes.append(node.name)
        part.devices.append(numbers.setdefault(devices, len(numbers)))
    placement = replace(
        attempt.placement,
        devices=list(numbers),
        parts=list(parts.values()),
        spine=_spine(state, attempt, workers) or (),
        spine_gbps=attempt.placement.spine_gbps if len(parts) > 1 else 0,
    )
    footprint = footprint_of(state.federation, placement, attempt.job.demand.host)
    return Booking(placement, footprint, charge_of(placement, footprint))
