"""Measures a placement: how far each dimension's groups spread, and what a step's communication costs."""

from collections.abc import Sequence
from operator import itemgetter

from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.placement.cost.model import CostModel
from spanloom_gateway.core.placement.cost.traffic import traffic_of
from spanloom_gateway.core.placement.grid import touched_by, worker_groups
from spanloom_gateway.core.placement.mapping import WorkerMap
from spanloom_gateway.core.placement.optimizer.bounds import domain_of
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.node import Node
from spanloom_schemas.api.jobs import Analysis, Estimate, TrafficView
from spanloom_schemas.log.gang import Placement
from spanloom_schemas.values import to_milli


def analyse_placement(federation: Federation, demand: Demand, placement: Placement) -> Analysis:
    """Empty if the hardware has changed so that the placement could no longer run."""
    seating = _seating_of(federation, placement)
    if seating is None:
        return Analysis()
    estimate = _estimate(federation, demand, placement, seating) if demand.model and demand.gpus else None
    return Analysis(_spread(federation, demand, placement, seating[0]), estimate)


def _seating_of(federation: Federation, placement: Placement) -> WorkerMap | None:
    nodes: list[Node] = []
    numbers: list[int] = []
    for part in placement.parts:
        nodes += map(federation.clusters[part.cluster].nodes.__getitem__, part.nodes)
        numbers += part.devices
    highest_gpus = [max(own.gpus, default=-1) for own in placement.devices]
    for node, number in zip(nodes, numbers, strict=True):
        if node.leaf is None or highest_gpus[number] >= node.type.gpus:
            return None
    if len(placement.parts) > 1:
        workers = [worker for part in placement.parts for worker in part.workers]
        in_rank_order = itemgetter(*sorted(range(len(workers)), key=workers.__getitem__))
        nodes, numbers = in_rank_order(nodes), in_rank_order(numbers)
    return nodes, [placement.devices[number] for number in numbers]


def _spread(
    federation: Federation, demand: Demand, placement: Placement, nodes: Sequence[Node]
) -> dict[str, dict[str, int]]:
    first, *others = [federation.clusters[part.cluster].tree for part in placement.parts]
    # Clusters may differ, and only a level that they all have says something of the whole gang.
    levels = [own.name for own in first.levels]
    for tree in others:
        levels = [level for level in levels if tree.depth_of(level) is not None]
    spread: dict[str, dict[str, int]] = {
        name: dict.fromkeys((*levels, "node"), 1) for name, size in demand.sizes if size > 1
    }
    # A leaf lies in one domain of any declared level, so one of its nodes answers for all.
    sample = {node.leaf: node for node in nodes}
    domains = {
        level: {leaf: domain_of(federation, level, node) for leaf, node in sample.items()} for level in levels
    }
    for dimension, size in demand.sizes:
        apart = size > 1 and worker_groups(demand.sizes, (dimension,), len(placement.devices[0].gpus) or 1)
        if not apart:
            continue
        groups = list(touched_by(apart, nodes))
        leaves = {frozenset([node.leaf for node in group]) for group in groups}
        widest = spread[dimension]
        widest["node"] = max(map(len, groups))
        for level, own in domains.items():
            if level == "island":  # which may be as small as a node
                touched = [{domain_of(federation, level, node) for node in group} for group in groups]
            else:
                touched = [set(map(own.__getitem__, group)) for group in leaves]
            widest[level] = max(map(len, touched))
    return spread


def _estimate(federation: Federation, demand: Demand, placement: Placement, seating: WorkerMap) -> Estimate:
    traffic = traffic_of(demand.model, demand.sizes, len(placement.devices[0].gpus))
    held = {federation.spine.links[hold.between]: to_milli(hold.gbps) for hold in placement.spine}
    timings = CostModel(federation, held).time(traffic.flows, *seating)
    views = [
        TrafficView(
            dimension=flow.dimensions[0],
            collective=flow.collective,
            algorithm=timing.algorithm,
            bytes_per_call=round(flow.bytes_per_call),
            calls=round(flow.calls, 2),
            seconds=timing.seconds,
            bottleneck=timing.bottleneck.name,
            bottleneck_gbps=round(timing.bottleneck.gbps, 3),
        )
        for flow, timing in zip(traffic.flows, timings, strict=True)
    ]
    return Estimate(sum(view.seconds for view in views), traffic.bubble, views)
