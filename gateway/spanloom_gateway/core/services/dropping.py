"""The order in which a service gives up replicas."""

from collections import Counter
from collections.abc import Collection, Iterator
from functools import cache

from spanloom_gateway.core.job import Attempt, Job
from spanloom_gateway.core.services.replicas import is_ready
from spanloom_gateway.core.state import RegionState
from spanloom_gateway.core.topology.node import Leaf, Node

_Island = tuple[Node, int]  # a mask of the node's GPUs


def first_to_drop(state: RegionState, replicas: Collection[Job], count: int) -> list[Job]:
    """Those with no place, then the unready, and then those whose leaving frees the most fabric."""
    if count <= 0:
        return []
    placed = {job: job.attempt for job in replicas if job.attempt and job.attempt.is_kept}
    fabric = _Fabric(placed.values())
    unplaced = sorted((job for job in replicas if job not in placed), key=lambda job: -job.number)
    by_worth = sorted(placed, key=lambda job: (is_ready(state, job), fabric.rank(placed[job]), -job.number))
    return [*unplaced, *by_worth][:count]


class _Fabric:
    """Who holds the islands and racks that some gangs touch."""

    def __init__(self, gangs: Collection[Attempt]) -> None:
        self._in_island, self._in_leaf = Counter[_Island](), Counter[Leaf | None]()
        self._held_in = cache(_held_in)
        for gang in gangs:
            for island, gpus in _islands_of(gang):
                self._in_island[island] += gpus
                self._in_leaf[island[0].leaf] += gpus

    def rank(self, gang: Attempt) -> tuple[object, ...]:
        """Lowest for spine bandwidth, then for an island that is soonest whole again, and then for a rack.

        Neighbours rank side by side, so that they leave together.
        """
        own = Counter[_Island]()
        for island, gpus in _islands_of(gang):
            own[island] += gpus
        held = {(node, mask): (node.held & mask).bit_count() for node, mask in own}
        leaves = {node.leaf for node, _ in own}
        first = next(iter(gang.footprint.nodes.values())).nodes[0]
        return (
            -sum(gang.footprint.links.mbps.values()),
            any(gpus > self._in_island[island] for island, gpus in held.items()),
            sum(held.values()) - own.total(),
            any(self._held_in(leaf) > self._in_leaf[leaf] for leaf in leaves),
            sum(map(self._held_in, leaves)),
            (first.cluster, first.leaf.index if first.leaf else -1, first.position),
            [mask for _, mask in own],
        )


def _islands_of(gang: Attempt) -> Iterator[tuple[_Island, int]]:
    for holds in gang.footprint.nodes.values():
        for node, gpus in holds:
            yield from (
                ((node, mask), (gpus & mask).bit_count()) for mask in node.type.islands if gpus & mask
            )


def _held_in(leaf: Leaf | None) -> int:
    return sum(node.held.bit_count() for node in leaf.nodes) if leaf else 0
