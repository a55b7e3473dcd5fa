"""The facts about a placement: why it was chosen, what it uses, and what its communication costs."""

from collections.abc import Iterator
from operator import itemgetter
from typing import Literal

from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.placement.cost.model import CostModel
from spanloom_gateway.core.placement.cost.traffic import traffic_of
from spanloom_gateway.core.placement.grid import locations_of_groups, worker_groups
from spanloom_gateway.core.placement.mapping import WorkerMap
from spanloom_gateway.core.placement.options import options_for
from spanloom_gateway.core.placement.variants import domain_of
from spanloom_gateway.core.topology.cluster import Cluster
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.node import Node
from spanloom_schemas.api.jobs import Analysis, Estimate, TrafficView
from spanloom_schemas.log.gang import PlacedPart, Placement
from spanloom_schemas.values import to_milli

Basis = Literal["least_cost", "smallest_domain", "fewest_groups", "no_cluster_free", "no_cluster_big_enough"]


def analyse_placement(federation: Federation, demand: Demand, placement: Placement) -> Analysis:
    """Returns a placement's spread and cost. It is empty if the hardware can no longer run it."""
    mapping = _worker_map_of(federation, placement)
    if mapping is None or len({each.gpus for each in demand.sets} - {0}) > 1:  # then it has no dimensions
        return Analysis()
    if demand.sets and demand.gpus:
        ranks = [(node, devices) for node, devices in zip(*mapping, strict=True) if devices.gpus]
        mapping = [node for node, _ in ranks], [devices for _, devices in ranks]
    estimate = _estimate(federation, demand, placement, mapping) if demand.model and demand.gpus else None
    return Analysis(_spread(federation, demand, placement, mapping), estimate)


def basis_of(federation: Federation, demand: Demand, placement: Placement) -> Basis:
    """Returns the rule by which the search chose this placement."""
    local = federation.cached(options_for, demand).local
    if not placement.spine:
        compared = any(variant.traffic for variant in local) and len(set(placement.parts[0].nodes)) > 1
        return "least_cost" if compared else "smallest_domain"
    if len(placement.parts) == 1:
        return "fewest_groups"
    return "no_cluster_free" if local else "no_cluster_big_enough"


def domains_used(cluster: Cluster, part: PlacedPart) -> Iterator[tuple[str, list[str]]]:
    """Yields each level, from the leaves up, with the names of the domains that the part touches."""
    touched = {leaf.index for name in part.nodes if (leaf := cluster.nodes[name].leaf) is not None}
    for level in cluster.tree.levels[:0:-1]:
        if any(names := [level.paths[domain][-1] for domain in sorted(touched)]):
            yield level.name, names
        touched = {level.parents[domain] for domain in touched}


def _worker_map_of(federation: Federation, placement: Placement) -> WorkerMap | None:
    nodes: list[Node] = []
    numbers: list[int] = []
    for part in placement.parts:
        nodes += map(federation.clusters[part.cluster].nodes.__getitem__, part.nodes)
        numbers += part.devices
    highest_gpus = [max(devices.gpus, default=-1) for devices in placement.devices]
    for node, number in zip(nodes, numbers, strict=True):
        if node.leaf is None or highest_gpus[number] >= node.type.gpus:
            return None
    if len(placement.parts) > 1:
        workers = [worker for part in placement.parts for worker in part.workers]
        in_rank_order = itemgetter(*sorted(range(len(workers)), key=workers.__getitem__))
        nodes, numbers = in_rank_order(nodes), in_rank_order(numbers)
    return nodes, [placement.devices[number] for number in numbers]


def _spread(
    federation: Federation, demand: Demand, placement: Placement, mapping: WorkerMap
) -> dict[str, dict[str, int]]:
    nodes, devices = mapping
    trees = [federation.clusters[part.cluster].tree for part in placement.parts]
    # Only the levels that all the clusters have can describe the whole gang.
    names = [level.name for level in trees[0].levels]
    levels = [name for name in names if all(tree.depth_of(name) is not None for tree in trees)]
    spread: dict[str, dict[str, int]] = {
        name: dict.fromkeys((*levels, "node"), 1) for name, size in demand.sizes if size > 1
    }
    # A leaf lies in one domain of each declared level, so one of its nodes stands for all.
    sample = {node.leaf: node for node in nodes}
    domains = {
        level: {leaf: domain_of(federation, level, node) for leaf, node in sample.items()} for level in levels
    }
    for dimension, size in demand.sizes:
        patterns = size > 1 and worker_groups(demand.sizes, (dimension,), len(devices[0].gpus) or 1)
        if not patterns:
            continue
        groups = list(locations_of_groups(patterns, nodes))
        leaves = {frozenset([node.leaf for node in group]) for group in groups}
        widest = spread[dimension]
        widest["node"] = max(map(len, groups))
        for level, by_leaf in domains.items():
            if level == "island":  # which may be as small as a node
                touched = [{domain_of(federation, level, node) for node in group} for group in groups]
            else:
                touched = [set(map(by_leaf.__getitem__, group)) for group in leaves]
            widest[level] = max(map(len, touched))
    return spread


def _estimate(federation: Federation, demand: Demand, placement: Placement, mapping: WorkerMap) -> Estimate:
    traffic = traffic_of(demand.model, demand.sizes, len(mapping[1][0].gpus))
    held = {federation.spine.links[hold.between]: to_milli(hold.gbps) for hold in placement.spine}
    timings = CostModel(federation, held).time(traffic.flows, *mapping)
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
