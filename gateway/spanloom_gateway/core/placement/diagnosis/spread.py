"""Where a placement's workers lie: the domains that it touches, and how far each of its groups spreads."""

from collections.abc import Collection, Iterator

from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.grid import locations_of_groups, worker_groups
from spanloom_gateway.core.placement.mapping import WorkerMap
from spanloom_gateway.core.placement.variants import domain_of
from spanloom_gateway.core.topology.cluster import Cluster
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.node import Node
from spanloom_schemas.log.gang import PlacedPart, Placement


def domains_used(cluster: Cluster, part: PlacedPart) -> Iterator[tuple[str, list[str]]]:
    """Yields each level, from the leaves up, with the names of the domains that the part touches."""
    nodes = cluster.nodes
    touched = {leaf.index for leaf in {nodes[name].leaf for name in part.nodes} if leaf is not None}
    for level in cluster.tree.levels[:0:-1]:
        if any(names := [level.paths[domain][-1] for domain in sorted(touched)]):
            yield level.name, names
        touched = {level.parents[domain] for domain in touched}


def spread_of(
    federation: Federation, demand: Demand, placement: Placement, mapping: WorkerMap
) -> dict[str, dict[str, int]]:
    """Returns, for each dimension and level, the most domains that one of its groups touches."""
    nodes, devices = mapping
    trees = [federation.clusters[part.cluster].tree for part in placement.parts]
    # Only the levels that all the clusters have can describe the whole gang.
    names = [level.name for level in trees[0].levels]
    levels = [name for name in names if all(tree.depth_of(name) is not None for tree in trees[1:])]
    dimensions = [name for name, size in demand.sizes if size > 1]
    spread: dict[str, dict[str, int]] = {}
    for dimension in dimensions:
        if len(dimensions) == 1:
            groups = [set(nodes)]
        else:
            patterns = worker_groups(demand.sizes, (dimension,), len(devices[0].gpus) or 1)
            groups = list(locations_of_groups(patterns, nodes))
        spread[dimension] = _widest(federation, levels, groups or [{nodes[0]}])
    return spread


def _widest(federation: Federation, levels: list[str], groups: list[set[Node]]) -> dict[str, int]:
    # A leaf lies in one domain of each declared level, so one of its nodes stands for all.
    by_leaf = ({node.leaf: node for node in group} for group in groups)
    samples = {frozenset(sample): sample.values() for sample in by_leaf}.values()

    def count(level: str, nodes: Collection[Node]) -> int:
        return len({domain_of(federation, level, node) for node in nodes})

    widest = {  # an island may be as small as a node
        level: max(count(level, nodes) for nodes in (groups if level == "island" else samples))
        for level in levels
    }
    return widest | {"node": max(map(len, groups))}
