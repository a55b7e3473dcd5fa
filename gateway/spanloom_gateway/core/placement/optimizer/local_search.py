"""Improves a small gang one step at a time, where uneven room leaves no layout that is plainly best."""

from collections import Counter
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from itertools import combinations, islice

from msgspec import Struct

from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.placement.cost.model import CostModel
from spanloom_gateway.core.placement.mapping import WorkerMap, devices_for
from spanloom_gateway.core.placement.optimizer.bounds import Bounds, workers_are_independent
from spanloom_gateway.core.placement.variants import Site, Variant
from spanloom_gateway.core.topology.bits import members
from spanloom_gateway.core.topology.capacity import CapacityIndex
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.node import Node
from spanloom_gateway.core.topology.shape import SLOTS, THROTTLED_FIT, accepts

_MAX_WORKERS = 12
_MAX_TRIES = 400
_MAX_TRIES_WITHOUT_GAIN = 150
_MAX_OTHER_LEAVES = 4
_MAX_SPARE_NODES = 64


class Weighed(Struct, frozen=True):
    seating: WorkerMap
    seconds: float
    pressure: float
    spine_bytes: float

    @property
    def cost(self) -> tuple[float, float]:
        """Rounded, so that the order of a sum never passes for a gain."""
        return round(self.seconds, 9), round(self.pressure, 9)


def weigh(model: CostModel, variant: Variant, seating: WorkerMap) -> Weighed:
    assert variant.traffic is not None, "only a job with traffic is weighed"
    timings = model.time(variant.traffic.flows, *seating)
    return Weighed(
        seating,
        sum([timing.seconds for timing in timings]),
        sum([timing.pressure for timing in timings]),
        sum([timing.spine_bytes for timing in timings]),
    )


def is_worth_polishing(variant: Variant, sites: list[Site], start: Weighed) -> bool:
    if variant.workers > _MAX_WORKERS or not all(map(workers_are_independent, sites)):
        return False
    cluster = sites[0].cluster
    kinds = [kind for kind in cluster.types if accepts(sites[0].shape, kind)]
    if len(sites) > 1 or len(kinds) > 1 or variant.whole_node is None or cluster.wires.network.torus:
        return True
    # Whole nodes that are all alike differ only in the links between their leaves.
    has_uneven_links = kinds[0].in_nvlink_domain or cluster.inventory.network is not None
    return has_uneven_links and len({node.leaf for node in start.seating[0]}) > 1


def polish(
    model: CostModel,
    demand: Demand,
    variant: Variant,
    parts: list[tuple[Site, CapacityIndex]],
    start: Weighed,
) -> Weighed:
    """Tries swaps and moves from the cheapest placement not yet explored, even if that is not the best."""
    bounds = Bounds(model.federation, demand, variant)
    spare = {node: slots for site, counts in parts for node, slots in _spare(site, counts, start.seating[0])}
    kinds = {node: _kind_of(model.federation, node) for node in spare}
    tried = {_pattern(kinds, start.seating[0])}
    best, unexplored, last_gain = start, [(start.cost, 0, start.seating[0])], 0
    while unexplored and len(tried) - last_gain < _MAX_TRIES_WITHOUT_GAIN:
        before, origin = best, heappop(unexplored)[2]
        for steps in (_single_steps, _joint_moves):
            for nodes in steps(origin, spare) if best is before else ():
                if (pattern := _pattern(kinds, nodes)) in tried:
                    continue
                if len(tried) > _MAX_TRIES or model.is_spent:
                    return best
                tried.add(pattern)
                if bounds.kept_by(nodes):
                    weighed = weigh(model, variant, (nodes, devices_for(variant, parts[0][1].shape, nodes)))
                    heappush(unexplored, (weighed.cost, len(tried), nodes))
                    if weighed.cost < best.cost:
                        best, last_gain = weighed, len(tried)
    return best


def _spare(site: Site, counts: CapacityIndex, used: Sequence[Node]) -> Iterator[tuple[Node, int]]:
    """With their slots: the gang's own nodes, and some of each fit in its leaves and the roomiest others."""
    own = {node: node.leaf.index for node in used if node.leaf and node.cluster == site.cluster.name}
    for node, leaf in own.items():
        yield (
            node,
            next(
                fit & SLOTS for fit, nodes in counts.nodes_by_fit[leaf].items() if nodes >> node.position & 1
            ),
        )
    by_slots = counts.domains_by_slots[-1]
    roomiest = (leaf for slots in sorted(by_slots, reverse=True) for leaf in members(by_slots[slots]))
    others = islice((leaf for leaf in roomiest if leaf not in own.values()), _MAX_OTHER_LEAVES)
    nearby = (
        (site.cluster.leaves[leaf].nodes[at], fit & SLOTS)
        for leaf in dict.fromkeys((*own.values(), *others))
        for fit, nodes in sorted(counts.nodes_by_fit[leaf].items())
        if fit < THROTTLED_FIT
        for at in members(nodes, 2 * len(used))
    )
    yield from islice(nearby, _MAX_SPARE_NODES)


def _kind_of(federation: Federation, node: Node) -> object:
    """Equal for nodes that could take each other's place at no cost."""
    return node.leaf, node.availability, federation.clusters[node.cluster].wires.positions.get(node.name)


def _pattern(kinds: dict[Node, object], nodes: Sequence[Node]) -> tuple[object, ...]:
    return tuple([(kinds[node], nodes.index(node)) for node in nodes])


def _single_steps(nodes: Sequence[Node], spare: dict[Node, int]) -> Iterator[list[Node]]:
    for one, other in combinations(range(len(nodes)), 2):
        swapped = list(nodes)
        swapped[one], swapped[other] = nodes[other], nodes[one]
        yield swapped
    used = Counter(nodes)
    for target, slots in spare.items():
        if used[target] < slots:
            for at in range(len(nodes)):
                yield [*nodes[:at], target, *nodes[at + 1 :]]


def _joint_moves(nodes: Sequence[Node], spare: dict[Node, int]) -> Iterator[list[Node]]:
    """Two workers, or all those of a leaf, go to one leaf together. One alone might only add a crossing."""
    used = Counter(nodes)
    seats_by_leaf: dict[object, list[Node]] = {}
    for node in sorted(spare, key=lambda node: used[node] - spare[node]):
        seats_by_leaf.setdefault(node.leaf, []).extend([node] * (spare[node] - used[node]))
    places = range(len(nodes))
    leaves = dict.fromkeys(tuple(at for at in places if nodes[at].leaf is node.leaf) for node in nodes)
    for movers in (*leaves, *combinations(places, 2)):
        for seats in seats_by_leaf.values():
            if len(seats) >= len(movers):
                targets = dict(zip(movers, seats, strict=False))
                yield [targets.get(at, node) for at, node in enumerate(nodes)]
