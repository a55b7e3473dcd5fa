"""Checks a job's bounds on a placement that was not built from the tree, which keeps them by itself."""

from collections.abc import Sequence

from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.placement.grid import touched_by, worker_groups
from spanloom_gateway.core.placement.variants import Site, Variant
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.node import Node
from spanloom_gateway.core.topology.shape import accepts, island_gpus_in_node


def domain_of(federation: Federation, level: str, node: Node) -> object:
    """Something that equals only that of other nodes in the same domain. An island is at least a node."""
    if level == "node":
        return node
    assert node.leaf is not None, "a placement lies on nodes of the inventory"
    if level == "island":
        return node.cluster, node.leaf.nvlink_domain or node
    levels = federation.clusters[node.cluster].inventory.levels
    return node.cluster, node.leaf.path[: levels.index(level) + 1] if level in levels else ()


def workers_are_independent(site: Site) -> bool:
    """Whether a node may take any number of them, as it may unless several share an island inside it."""
    shape = site.shape
    kinds = (kind for kind in site.cluster.types if accepts(shape, kind))
    return all(shape.gpus % island_gpus_in_node(shape, kind) == 0 for kind in kinds)


class Bounds:
    """For workers that are independent."""

    def __init__(self, federation: Federation, demand: Demand, variant: Variant) -> None:
        self._federation = federation
        gpus = demand.gpus // variant.workers
        workers = range(variant.workers)
        groups = {(demand.within or "region", frozenset(workers))} | {
            (level, frozenset(group))
            for dimension, level in variant.bounds
            for group in touched_by(worker_groups(demand.sizes, (dimension,), gpus), workers)
        }
        self._groups = [
            (level, workers) for level, workers in groups if level != "region" and len(workers) > 1
        ]

    def kept_by(self, nodes: Sequence[Node]) -> bool:
        return all(
            len({domain_of(self._federation, level, nodes[worker]) for worker in workers}) == 1
            for level, workers in self._groups
        )
