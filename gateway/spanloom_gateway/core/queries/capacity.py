"""What is still whole in a cluster, for the nodes of one GPU model."""

from collections import Counter

from spanloom_gateway.core.topology.cluster import Cluster
from spanloom_gateway.core.topology.node import CLOSED, OPEN, NodeType


def count_islands(cluster: Cluster, model: str) -> tuple[int, int]:
    """All of them, and those whose GPUs are all free and healthy."""
    total = whole = 0
    domains: dict[str, bool] = {}
    for leaf in cluster.leaves:
        for (kind, free, _, _, _, condition, _), nodes in leaf.nodes_by_availability.items():
            if kind.profile.model != model or not kind.has_islands:
                continue
            healthy = free if condition == OPEN else 0
            if name := leaf.nvlink_domain:
                domains[name] = domains.get(name, True) and healthy == kind.all_gpus
                continue
            for island in (island for island in kind.islands if island.bit_count() > 1):
                total += nodes.bit_count()
                whole += nodes.bit_count() * (healthy & island == island)
    return total + len(domains), whole + sum(domains.values())


def largest_jobs(cluster: Cluster, model: str) -> dict[str, int]:
    """The most GPUs that a job with the default workers could start on, inside one domain of each level."""
    levels = cluster.inventory.levels
    frees: set[tuple[NodeType, int]] = set()
    in_whole_nodes = Counter[tuple[str, object, int]]()  # by level, domain and size of node
    for leaf in cluster.leaves:
        for (kind, free, _, _, _, condition, _), nodes in leaf.nodes_by_availability.items():
            if kind.profile.model != model or condition == CLOSED:
                continue
            frees.add((kind, free))
            if free == kind.all_gpus:
                gpus = kind.gpus * nodes.bit_count()
                in_whole_nodes["cluster", (), kind.gpus] += gpus
                for depth, level in enumerate(levels, 1):
                    in_whole_nodes[level, leaf.path[:depth], kind.gpus] += gpus
                if leaf.nvlink_domain:
                    in_whole_nodes["island", leaf.nvlink_domain, kind.gpus] += gpus
    in_node = max((free.bit_count() for _, free in frees), default=0)
    in_island = max(((free & each).bit_count() for kind, free in frees for each in kind.islands), default=0)
    largest = {"island": in_island} | dict.fromkeys(("node", *reversed(levels), "cluster"), in_node)
    for (level, _, _), gpus in in_whole_nodes.items():
        largest[level] = max(largest[level], gpus)
    return largest
