"""Improves a small gang's placement by swaps and moves, where no layout is clearly the best."""

from collections import Counter
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from itertools import combinations, islice

from spanloom_gateway.core.cost.embedding import SpineShare
from spanloom_gateway.core.cost.patterns import pattern_of
from spanloom_gateway.core.cost.traffic import Traffic
from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.grid import layout_of
from spanloom_gateway.core.placement.mapping import Chain
from spanloom_gateway.core.placement.optimizer.pricing import Priced, draft_of
from spanloom_gateway.core.placement.variants import Bounds, Site, workers_are_independent
from spanloom_gateway.core.topology.bits import members
from spanloom_gateway.core.topology.capacity import CapacityIndex
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.node import Node
from spanloom_gateway.core.topology.shape import SLOTS, THROTTLED_FIT

_MAX_WORKERS = 7
_MAX_TRIES = 200
_TRIES_PER_FAILURE = 16  # a single step counts for less than a whole candidate
_MAX_OTHER_LEAVES = 4
_MAX_SPARE_NODES = 64

_Transfer = tuple[int, int, int, int]  # the number of a flow, a count, and the workers at the two ends


def improve(
    federation: Federation,
    demand: Demand,
    parts: Chain,
    spine: SpineShare | None,
    start: Priced,
    patience: int,
) -> Priced:
    """Runs a best-first search over swaps and moves. Returns the start unless it finds a gain."""
    variant = start.draft.variant
    if variant.workers > _MAX_WORKERS or not (
        patience and parts and all(workers_are_independent(site) for site, _ in parts)
    ):
        return start
    bounds, first = Bounds(federation, demand, variant), start.mapping()[0]
    as_ranked, shape = layout_of(start.cost.traffic.axes), parts[0][1].shape
    usable = {node: slots for site, capacity in parts for node, slots in _usable_nodes(site, capacity, first)}
    classes = {node: _equivalence_class(federation, node) for node in usable}
    tried = {_pattern(classes, first)}
    best, least = start, _rank(start)
    transfers = _transfers(start.cost.traffic)
    ranks = {_routes(transfers, first): least}
    unexplored, in_vain = [(least, 0, first)], (patience + 1) * _TRIES_PER_FAILURE
    max_tries = min(in_vain, _MAX_TRIES)
    while unexplored and len(tried) < max_tries:
        before, origin = best, heappop(unexplored)[2]
        for steps in (_single_steps, _joint_moves):
            for nodes in steps(origin, usable) if best is before else ():
                if len(tried) >= max_tries:
                    break
                if (pattern := _pattern(classes, nodes)) in tried:
                    continue
                tried.add(pattern)
                if not bounds.are_met_by(nodes):
                    continue
                if (rank := ranks.get(routes := _routes(transfers, nodes))) is None:
                    priced = draft_of(federation, variant, shape, nodes, spine).in_layout(as_ranked)
                    rank = ranks[routes] = _rank(priced)
                    if rank < least:
                        best, least, max_tries = priced, rank, min(len(tried) + in_vain, _MAX_TRIES)
                heappush(unexplored, (rank, len(tried), nodes))
    return best if best.beats(start) else start


def _rank(priced: Priced) -> tuple[float, float]:
    """Returns the sort key. It is rounded, so that floating-point noise never counts as a gain."""
    return round(priced.price_s, 9), float(f"{priced.cost.pressure():.9g}")


def _usable_nodes(site: Site, capacity: CapacityIndex, used: Sequence[Node]) -> Iterator[tuple[Node, int]]:
    """Yields nodes with their slots: the gang's, and some of each fit in its leaves and a few others."""
    used_leaves = {node: node.leaf.index for node in used if node.leaf and node.cluster == site.cluster.name}
    for node, leaf in used_leaves.items():
        by_fit = capacity.nodes_by_fit[leaf]
        yield node, next(fit & SLOTS for fit, nodes in by_fit.items() if nodes >> node.position & 1)
    by_slots = capacity.domains_by_slots[-1]
    largest_first = (leaf for slots in sorted(by_slots, reverse=True) for leaf in members(by_slots[slots]))
    others = islice((leaf for leaf in largest_first if leaf not in used_leaves.values()), _MAX_OTHER_LEAVES)
    nearby = (
        (site.cluster.leaves[leaf].nodes[position], fit & SLOTS)
        for leaf in dict.fromkeys((*used_leaves.values(), *others))
        for fit, nodes in sorted(capacity.nodes_by_fit[leaf].items())
        if fit < THROTTLED_FIT
        for position in members(nodes, 2 * len(used))
    )
    yield from islice(nearby, _MAX_SPARE_NODES)


def _equivalence_class(federation: Federation, node: Node) -> object:
    """Returns a key that is equal for nodes that could replace each other at no cost."""
    return node if federation.clusters[node.cluster].routing.torus else (node.leaf, node.availability)


def _pattern(classes: dict[Node, object], nodes: Sequence[Node]) -> tuple[object, ...]:
    return tuple([(classes[node], nodes.index(node)) for node in nodes])


def _transfers(traffic: Traffic) -> list[_Transfer]:
    return [
        (number, count, source, source + distance)
        for number, flow in enumerate(traffic.flows)
        for distance, count, sources in pattern_of(flow, traffic.axes).shifts
        for source in members(sources)
    ]


def _routes(transfers: list[_Transfer], nodes: Sequence[Node]) -> frozenset[object]:
    """Returns a key that is equal for orders with the same transfers, such as a ring's rotations."""
    slots = [(node, nodes[:worker].count(node)) for worker, node in enumerate(nodes)]
    return frozenset([(flow, count, slots[one], slots[other]) for flow, count, one, other in transfers])


def _single_steps(nodes: Sequence[Node], usable: dict[Node, int]) -> Iterator[list[Node]]:
    for one, other in combinations(range(len(nodes)), 2):
        swapped = list(nodes)
        swapped[one], swapped[other] = nodes[other], nodes[one]
        yield swapped
    used = Counter(nodes)
    for target, slots in usable.items():
        if used[target] < slots:
            for worker in range(len(nodes)):
                yield [*nodes[:worker], target, *nodes[worker + 1 :]]


def _joint_moves(nodes: Sequence[Node], usable: dict[Node, int]) -> Iterator[list[Node]]:
    """Moves two workers, or all of a leaf's, to one leaf, since moving one may only add a crossing."""
    used = Counter(nodes)
    slots_by_leaf: dict[object, list[Node]] = {}
    for node in sorted(usable, key=lambda node: used[node] - usable[node]):
        slots_by_leaf.setdefault(node.leaf, []).extend([node] * (usable[node] - used[node]))
    workers = range(len(nodes))
    leaves = dict.fromkeys(tuple(w for w in workers if nodes[w].leaf is node.leaf) for node in nodes)
    for movers in (*leaves, *combinations(workers, 2)):
        for slots in slots_by_leaf.values():
            if len(slots) >= len(movers):
                targets = dict(zip(movers, slots, strict=False))
                yield [targets.get(worker, node) for worker, node in enumerate(nodes)]
