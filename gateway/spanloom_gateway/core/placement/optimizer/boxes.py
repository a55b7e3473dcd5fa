"""Finds free boxes in a torus. A set of its positions is a bit mask."""

from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import groupby, product
from math import prod

from spanloom_gateway.core.topology.bits import lowest, repeated
from spanloom_gateway.core.topology.capacity import CapacityIndex
from spanloom_gateway.core.topology.cluster import Cluster
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.node import Node
from spanloom_gateway.core.topology.shape import SLOTS
from spanloom_schemas.spec.hardware import Torus

_MAX_SHAPES_TRIED = 64
_firsts = lru_cache(maxsize=256)(repeated)

_Run = tuple[
    int, int, int
]  # of a leaf's nodes: the first one's bit, a mask of their number, and its position


def free_boxes(
    federation: Federation, cluster: Cluster, capacity: CapacityIndex, workers: int
) -> Iterator[list[Node]]:
    """Yields the workers' nodes in the smallest, most cubic free boxes, each adjacent to the one before."""
    assert cluster.routing.torus is not None
    by_position, runs = federation.cached(_positions, cluster.name)
    per_node, free = capacity.max_per_node(), 0
    for by_fit, own in zip(capacity.nodes_by_fit, runs, strict=True):
        for fit, nodes in by_fit.items():
            for first, mask, position in own if fit & SLOTS == per_node else ():
                free |= (nodes >> first & mask) << position
    for box in _boxes(cluster.routing.torus.torus, free, -(-workers // per_node)):
        yield [by_position[position] for position in box for _ in range(per_node)][:workers]


def _positions(federation: Federation, name: str) -> tuple[dict[int, Node], list[list[_Run]]]:
    """Returns the node at each position, and each leaf's runs of nodes whose positions are consecutive."""
    cluster = federation.clusters[name]
    assert cluster.routing.torus is not None
    positions, by_leaf = cluster.routing.torus.positions, []
    for leaf in cluster.leaves:
        placed = [(node.position, positions[node.name]) for node in leaf.nodes if node.name in positions]
        runs = ([*run] for _, run in groupby(placed, lambda pair: pair[1] - pair[0]))
        by_leaf.append([(run[0][0], (1 << len(run)) - 1, run[0][1]) for run in runs])
    return {position: cluster.nodes[node] for node, position in positions.items()}, by_leaf


def _boxes(torus: Torus, free: int, nodes: int) -> Iterator[list[int]]:
    strides = [prod(torus.shape[axis + 1 :]) for axis in range(len(torus.shape))]

    @cache
    def corners(sides: tuple[int, ...]) -> int:
        """Returns where a free box may start with these sides on the first axes, and 1 on the rest."""
        if not sides:
            return free
        *inner, side = sides
        if side == 1:
            return corners(tuple(inner))
        # Two boxes of half the length, which may overlap, cover it.
        halves, axis = corners((*inner, (side + 1) // 2)), len(inner)
        return halves and halves & _shifted(torus, axis, strides[axis], side // 2, halves)

    for sides in _shapes(torus.shape, nodes):
        if starts := corners(sides):
            corner, box = lowest(starts), [0]
            for side, size, stride in reversed(list(zip(sides, torus.shape, strides, strict=True))):
                layers = [(corner // stride + index) % size * stride for index in range(side)]
                # Every other layer is walked backwards.
                box = [layer + cell for index, layer in enumerate(layers) for cell in box[:: (-1) ** index]]
            yield box[:nodes]


@lru_cache(maxsize=256)
def _shapes(torus_sides: tuple[int, ...], nodes: int) -> list[tuple[int, ...]]:
    """Returns the sides of the boxes that hold the nodes, and would not with a shorter first side."""
    rests = product(*(range(1, min(side, nodes) + 1) for side in torus_sides[1:]))
    shapes = ((-(-nodes // prod(rest)), *rest) for rest in rests)
    fitting = (sides for sides in shapes if sides[0] <= torus_sides[0] and prod(sides) < 2 * nodes)
    return sorted(fitting, key=lambda sides: (prod(sides), sum(sides), sides))[:_MAX_SHAPES_TRIED]


def _shifted(torus: Torus, axis: int, stride: int, steps: int, positions: int) -> int:
    """Returns the positions that lie this many steps before these, along an axis."""
    period = torus.shape[axis] * stride
    firsts = _firsts(steps * stride, period, prod(torus.shape))
    wrapped = (positions & firsts) << (period - steps * stride) if torus.wrap else 0
    return (positions & ~firsts) >> steps * stride | wrapped
