"""The placements in one cluster that are worth comparing: by its tree, rails, dragonfly or torus."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, compress, islice, product
from math import prod

from msgspec import Struct
from msgspec.structs import replace

from spanloom_gateway.core.placement.grid import Layout
from spanloom_gateway.core.placement.mapping import WorkerMap, in_rank_order, map_in_groups, map_workers
from spanloom_gateway.core.placement.selection import domains
from spanloom_gateway.core.placement.variants import Site, Variant, workers_are_independent
from spanloom_gateway.core.topology.bits import lowest, mask_of, pick
from spanloom_gateway.core.topology.capacity import CapacityIndex
from spanloom_gateway.core.topology.node import Node
from spanloom_gateway.core.topology.shape import SLOTS, accepts
from spanloom_schemas.spec.hardware import Dragonfly, Torus

_MAX_BOXES = 4
_MAX_SHAPES_TRIED = 64
_MAX_RAIL_SETS = 8
_MAX_GROUP_CHAINS = 8

# A site that can hold the variant now, and the greatest depth at which one domain does.
FeasibleSite = tuple[Variant, Site, CapacityIndex, int]


class Candidate(Struct, frozen=True):
    # Breaks ties in cost, lowest first: domains touched, a preference, and slots left over.
    rank: tuple[int, ...]
    feasible: FeasibleSite
    map_workers: Callable[[Layout], WorkerMap]
    meets_bounds: bool = True  # by construction; if False, they must be checked
    goes_first: bool = False  # among those in as many domains; a large gang tries only a few


def candidates_in(feasible: FeasibleSite) -> Iterator[Candidate]:
    variant, site, capacity, depth = feasible
    network = site.cluster.routing.network
    if network.torus and workers_are_independent(site):
        yield from _boxes(feasible, network.torus)
    if network.rails and variant.whole_node is None:
        yield from _on_rails(feasible)
    if network.dragonfly and depth == 0 and capacity.tree.depth_of(site.cluster.inventory.levels[0]) == 1:
        yield from _group_chains(feasible, network.dragonfly)
    for domain in dict.fromkeys(domains.holders_of(capacity.domains_by_slots[depth], variant.workers)):
        yield _in_domain(feasible, capacity, depth, domain, preference=1)


def _in_domain(
    feasible: FeasibleSite, capacity: CapacityIndex, depth: int, domain: int, preference: int
) -> Candidate:
    variant, site, workers = feasible[0], feasible[1], feasible[0].workers

    def map_in_domain(layout: Layout) -> WorkerMap:
        selection = domains.select_in(capacity, depth, domain, workers, layout.units)
        return map_workers(variant, layout, [(site, selection)])

    *spread, spare = domains.rank_of(domains.select_in(capacity, depth, domain, workers, ()), workers)
    return Candidate((*spread, preference, spare), feasible, map_in_domain)


def _on_rails(feasible: FeasibleSite) -> Iterator[Candidate]:
    """Yields candidates whose nodes all have the same GPU indices free."""
    variant, site, capacity, _ = feasible
    gpus = capacity.shape.gpus
    rail_sets = dict.fromkeys(
        mask_of(kind.gpu_order[min(first, kind.gpus - gpus) :][:gpus])
        for kind in site.cluster.types
        if accepts(capacity.shape, kind) and kind.gpus >= gpus
        for first in range(0, kind.gpus, gpus)
    )
    for rails in islice(rail_sets, _MAX_RAIL_SETS):
        matching = site.cluster.capacity(replace(capacity.shape, rails=rails))
        if matching.total >= variant.workers:
            depth = domains.lowest_depth_holding(matching, variant.workers)
            if depth >= site.min_depth:
                tightest = next(domains.holders_of(matching.domains_by_slots[depth], variant.workers))
                yield _in_domain(feasible, matching, depth, tightest, preference=0)


def _group_chains(feasible: FeasibleSite, dragonfly: Dragonfly) -> Iterator[Candidate]:
    """Yields chains of the fewest groups, each followed by the one with the most global links to it."""
    variant, site, capacity, _ = feasible
    slots, paths = capacity.slots[1], capacity.tree.levels[1].paths
    largest_first = sorted(compress(range(len(slots)), slots), key=lambda group: -slots[group])
    fewest = 1 + bisect_left([*accumulate(slots[group] for group in largest_first)], variant.workers)
    links = site.cluster.routing.global_links

    def could_join(chain: list[int], rest: list[int]) -> list[int]:
        """Returns the groups with which the largest of the rest can still complete the chain."""
        others = rest[: fewest - len(chain) - 1]
        min_slots = variant.workers - sum(map(slots.__getitem__, chain + others))
        return rest[: bisect_right(rest, -min_slots, key=lambda group: -slots[group])]

    # These rank after the tree's choice, which is tightest but may split groups over global links.
    *spread, spare = domains.rank_of(domains.select(capacity, variant.workers, 0, ()), variant.workers)
    for first in could_join([], largest_first)[:_MAX_GROUP_CHAINS]:
        chain, rest = [first], [group for group in largest_first if group != first]
        while len(chain) < fewest:
            here = paths[chain[-1]][0]
            joinable = could_join(chain, rest) if dragonfly.pairs else rest[:1]
            counted = [links(dragonfly, here, paths[group][0]) for group in joinable]
            chain.append(joinable[counted.index(max(counted))])
            rest.remove(chain[-1])
        map_in_chain = partial(map_in_groups, variant, site, capacity, chain)
        yield Candidate((*spread, 2, spare), feasible, map_in_chain, goes_first=first == largest_first[0])


def _boxes(feasible: FeasibleSite, torus: Torus) -> Iterator[Candidate]:
    variant, site, capacity, _ = feasible
    cluster, per_node = site.cluster, capacity.max_per_node()
    free: set[Node] = set()
    for leaf, by_fit in zip(cluster.leaves, capacity.nodes_by_fit, strict=True):
        for fit, node_mask in by_fit.items():
            if fit & SLOTS == per_node:
                free.update(pick(leaf.nodes, node_mask))
    by_position = [*map(cluster.nodes.__getitem__, cluster.routing.positions)]
    mask = int("".join(["1" if node in free else "0" for node in reversed(by_position)]), 2)
    boxes = _free_boxes(torus, mask, -(-variant.workers // per_node))
    for number, box in enumerate(islice(boxes, _MAX_BOXES)):
        nodes = [by_position[position] for position in box for _ in range(per_node)][: variant.workers]
        map_in_box = partial(in_rank_order, variant, shape=capacity.shape, nodes=nodes)
        yield Candidate((0, number, 0), feasible, map_in_box, meets_bounds=False)


def _free_boxes(torus: Torus, free: int, nodes: int) -> Iterator[list[int]]:
    """Yields the positions of the smallest, most cubic free boxes, each adjacent to the one before."""
    strides = [prod(torus.shape[axis + 1 :]) for axis in range(len(torus.shape))]
    shifts = [_shift(torus, size, stride) for size, stride in zip(torus.shape, strides, strict=True)]
    shapes = sorted(_shapes(torus.shape, nodes), key=lambda sides: (prod(sides), sum(sides), sides))
    for sides in shapes[:_MAX_SHAPES_TRIED]:
        corners = free
        for side, shifted in zip(sides, shifts, strict=True):
            for _ in range(side - 1):
                corners &= shifted(corners)
        if corners:
            corner, box = lowest(corners), [0]
            for side, size, stride in reversed(list(zip(sides, torus.shape, strides, strict=True))):
                layers = [(corner // stride + index) % size * stride for index in range(side)]
                # Every other layer is walked backwards.
                box = [layer + cell for index, layer in enumerate(layers) for cell in box[:: (-1) ** index]]
            yield box[:nodes]


def _shapes(torus_sides: tuple[int, ...], nodes: int) -> Iterator[tuple[int, ...]]:
    """Yields the sides of each box that holds the nodes, and would not with a shorter first side."""
    for rest in product(*(range(1, min(side, nodes) + 1) for side in torus_sides[1:])):
        first = -(-nodes // prod(rest))
        if first <= torus_sides[0] and first * prod(rest) < 2 * nodes:
            yield first, *rest


def _shift(torus: Torus, size: int, stride: int) -> Callable[[int], int]:
    """Returns a function from a mask of positions to the mask of their predecessors along an axis."""
    period = size * stride
    firsts = int(("1" * stride).zfill(period) * (prod(torus.shape) // period), 2)
    wrapping = firsts if torus.wrap else 0
    return lambda positions: (positions & ~firsts) >> stride | (positions & wrapping) << (period - stride)
