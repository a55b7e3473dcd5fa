"""The places in one cluster that are worth weighing: the tree's own, and those that its network suggests."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, islice, product
from math import prod

from msgspec import Struct
from msgspec.structs import replace

from spanloom_gateway.core.placement.grid import Layout
from spanloom_gateway.core.placement.mapping import WorkerMap, in_rank_order, map_workers, seat_in_groups
from spanloom_gateway.core.placement.optimizer.bounds import workers_are_independent
from spanloom_gateway.core.placement.selection.domains import (
    holders_of,
    lowest_depth_holding,
    rank_of,
    select,
    select_in,
)
from spanloom_gateway.core.placement.variants import Site, Variant
from spanloom_gateway.core.topology.bits import lowest, mask_of, pick
from spanloom_gateway.core.topology.capacity import CapacityIndex
from spanloom_gateway.core.topology.node import Node
from spanloom_gateway.core.topology.shape import SLOTS, accepts
from spanloom_schemas.spec.hardware import Dragonfly, Torus

_MAX_BOXES = 4
_MAX_RAIL_SETS = 8
_MAX_GROUP_CHAINS = 8

FeasibleSite = tuple[
    Variant, Site, CapacityIndex, int
]  # with the depth of the smallest kind of domain that has room


class Candidate(Struct, frozen=True):
    # The lowest wins among those that cost about the same: domains, a preference, room left over.
    rank: tuple[int, ...]
    opening: FeasibleSite
    map_workers: Callable[[Layout], WorkerMap]
    keeps_bounds: bool = True  # or else they must be checked
    goes_first: bool = False  # of those in as many domains, since a large gang is weighed in few places


def candidates_in(opening: FeasibleSite) -> Iterator[Candidate]:
    variant, site, counts, depth = opening
    network = site.cluster.wires.network
    if network.torus and workers_are_independent(site):
        yield from _boxes(opening, network.torus)
    if network.rails and variant.whole_node is None:
        yield from _on_rails(opening)
    if network.dragonfly and depth == 0 and counts.tree.depth_of(site.cluster.inventory.levels[0]) == 1:
        yield from _group_chains(opening, network.dragonfly)
    for domain in dict.fromkeys(holders_of(counts.domains_by_slots[depth], variant.workers)):
        yield _in_domain(opening, counts, depth, domain, preference=1)


def _in_domain(
    opening: FeasibleSite, counts: CapacityIndex, depth: int, domain: int, preference: int
) -> Candidate:
    variant, site, *_ = opening

    def seat_in_domain(layout: Layout) -> WorkerMap:
        return map_workers(
            variant, layout, [(site, select_in(counts, depth, domain, variant.workers, layout.units))]
        )

    *spread, spare = rank_of(select_in(counts, depth, domain, variant.workers, ()), variant.workers)
    return Candidate((*spread, preference, spare), opening, seat_in_domain)


def _on_rails(opening: FeasibleSite) -> Iterator[Candidate]:
    """Only nodes that all have the same GPUs free."""
    variant, site, counts, _ = opening
    gpus = counts.shape.gpus
    rail_sets = dict.fromkeys(
        mask_of(kind.gpu_order[min(first, kind.gpus - gpus) :][:gpus])
        for kind in site.cluster.types
        if accepts(counts.shape, kind) and kind.gpus >= gpus
        for first in range(0, kind.gpus, gpus)
    )
    for rails in islice(rail_sets, _MAX_RAIL_SETS):
        matching = site.cluster.capacity(replace(counts.shape, rails=rails))
        if matching.total >= variant.workers:
            depth = lowest_depth_holding(matching, variant.workers)
            if depth >= site.min_depth:
                tightest = next(holders_of(matching.domains_by_slots[depth], variant.workers))
                yield _in_domain(opening, matching, depth, tightest, preference=0)


def _group_chains(opening: FeasibleSite, dragonfly: Dragonfly) -> Iterator[Candidate]:
    """The fewest groups, each followed by the one to which it has the most global links."""
    variant, site, counts, _ = opening
    slots, paths = counts.slots[1], counts.tree.levels[1].paths
    roomiest = sorted((group for group in range(len(slots)) if slots[group]), key=lambda group: -slots[group])
    fewest = 1 + bisect_left([*accumulate(slots[group] for group in roomiest)], variant.workers)
    links = site.cluster.wires.global_links

    def could_join(chain: list[int], rest: list[int]) -> list[int]:
        """Those that leave the roomiest of the rest able to make up what is missing."""
        others = rest[: fewest - len(chain) - 1]
        least = variant.workers - sum(map(slots.__getitem__, chain + others))
        return rest[: bisect_right(rest, -least, key=lambda group: -slots[group])]

    # They rank after the tree's own choice, which is the tightest, but may split groups over global links.
    *spread, spare = rank_of(select(counts, variant.workers, 0, ()), variant.workers)
    for first in could_join([], roomiest)[:_MAX_GROUP_CHAINS]:
        chain, rest = [first], [group for group in roomiest if group != first]
        while len(chain) < fewest:
            here = paths[chain[-1]][0]
            joinable = could_join(chain, rest) if dragonfly.pairs else rest[:1]
            counted = [links(dragonfly, here, paths[group][0]) for group in joinable]
            chain.append(joinable[counted.index(max(counted))])
            rest.remove(chain[-1])
        seat_in_chain = partial(seat_in_groups, variant, site, counts, chain)
        yield Candidate((*spread, 2, spare), opening, seat_in_chain, goes_first=first == roomiest[0])


def _boxes(opening: FeasibleSite, torus: Torus) -> Iterator[Candidate]:
    variant, site, counts, _ = opening
    cluster, per_node = site.cluster, counts.most_per_node()
    free: set[Node] = set()
    for leaf, by_fit in zip(cluster.leaves, counts.nodes_by_fit, strict=True):
        for fit, own in by_fit.items():
            if fit & SLOTS == per_node:
                free.update(pick(leaf.nodes, own))
    by_place = [*map(cluster.nodes.__getitem__, cluster.wires.positions)]
    mask = int("".join(["1" if node in free else "0" for node in reversed(by_place)]), 2)
    for number, box in enumerate(
        islice(free_boxes(torus, mask, -(-variant.workers // per_node)), _MAX_BOXES)
    ):
        nodes = [by_place[place] for place in box for _ in range(per_node)][: variant.workers]
        seat_in_box = partial(in_rank_order, variant, shape=counts.shape, nodes=nodes)
        yield Candidate((0, number, 0), opening, seat_in_box, keeps_bounds=False)


_MAX_SHAPES_TRIED = 64


def free_boxes(torus: Torus, free: int, nodes: int) -> Iterator[list[int]]:
    """The places of the smallest and roundest free boxes that hold the nodes, each next to the one before."""
    strides = [prod(torus.shape[axis + 1 :]) for axis in range(len(torus.shape))]
    shifts = [_shift(torus, size, stride) for size, stride in zip(torus.shape, strides, strict=True)]
    shapes = sorted(_shapes(torus.shape, nodes), key=lambda sides: (prod(sides), sum(sides), sides))
    for sides in shapes[:_MAX_SHAPES_TRIED]:
        corners = free
        for side, shifted in zip(sides, shifts, strict=True):
            for _ in range(side - 1):
                corners &= shifted(corners)
        if corners:
            corner, places = lowest(corners), [0]
            for side, size, stride in reversed(list(zip(sides, torus.shape, strides, strict=True))):
                layers = [(corner // stride + at) % size * stride for at in range(side)]
                # Every other layer is walked backwards.
                places = [layer + place for at, layer in enumerate(layers) for place in places[:: (-1) ** at]]
            yield places[:nodes]


def _shapes(most: tuple[int, ...], nodes: int) -> Iterator[tuple[int, ...]]:
    """The sides of each box that holds the nodes, and would not if its first side were shorter."""
    for rest in product(*(range(1, min(side, nodes) + 1) for side in most[1:])):
        first = -(-nodes // prod(rest))
        if first <= most[0] and first * prod(rest) < 2 * nodes:
            yield first, *rest


def _shift(torus: Torus, size: int, stride: int) -> Callable[[int], int]:
    """From some places, to those whose next neighbour along this axis is one of them."""
    period = size * stride
    firsts = int(("1" * stride).zfill(period) * (prod(torus.shape) // period), 2)
    wrapping = firsts if torus.wrap else 0
    return lambda places: (places & ~firsts) >> stride | (places & wrapping) << (period - stride)
