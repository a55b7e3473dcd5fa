"""Finds where a folded gang fits in a torus. A box may have gaps: it skips nodes, rows or planes in use."""

from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate, islice, repeat
from math import prod, sqrt
from operator import attrgetter

import numpy as np
from msgspec import Struct

from spanloom_gateway.core import effort
from spanloom_gateway.core.placement.optimizer.folding import Fold, Sides, folds_of
from spanloom_gateway.core.placement.variants import Variant
from spanloom_gateway.core.topology.capacity import CapacityIndex
from spanloom_gateway.core.topology.cluster import Cluster
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.node import Node
from spanloom_gateway.core.topology.routing import FULL
from spanloom_gateway.core.topology.shape import SLOTS
from spanloom_gateway.core.topology.torus import Integers, TorusLinks

_MAX_FOLDS = 12
_NO_FIT = -1
# Among more cells than this, boxes are tried only from every few.
_FEW_CELLS = 2048
_COARSE_STEP = 4
_STEP_ASIDE = FULL  # the cost of a node that lies one place from where it should, as a load on its links


class Box(Struct, frozen=True):
    fold: Fold
    corner: int
    strain: float  # how far its mean node is displaced, plus the load on that node's links

    @property
    def rank(self) -> float:
        """A guess at its cost. The first gaps hurt most, since one crowded link slows a whole collective."""
        return self.fold.load * (1 + sqrt(self.strain))


class Boxes:
    """The best box of each shape for one gang."""

    def __init__(
        self, federation: Federation, cluster: Cluster, capacity: CapacityIndex, variant: Variant
    ) -> None:
        links, per_node = cluster.routing.torus, capacity.max_per_node()
        assert links is not None
        self._places = federation.cached(_places, cluster.name)
        self._fits = _Fits(links, self._places.free(capacity, per_node))
        self._folds = folds_of(variant.traffic, variant.layouts, (*links.torus.shape, per_node))

    def each(self, max_folds: int | None = None) -> Iterator[Box]:
        for fold in islice(self._folds, max_folds):
            if found := self._fits.best(fold.sides[:-1]):
                yield Box(fold, *found)

    def likeliest(self) -> Iterator[Box]:
        """Yields boxes by rank. A perfect one is offered before any further fold is looked at."""
        found: list[Box] = []
        for box in self.each(_MAX_FOLDS):
            if box.strain or any(other.rank < box.rank for other in found):
                found.append(box)
            else:
                yield box
        yield from sorted(found, key=attrgetter("rank"))

    def nodes_in(self, box: Box) -> list[Node]:
        """Returns each worker's node, in the order of the fold's layout."""
        *sides, per_node = box.fold.sides
        positions = self._fits.positions(tuple(sides), box.corner)[box.fold.cells() // per_node]
        return [*map(self._places.nodes.__getitem__, positions.tolist())]


class _Places(Struct, frozen=True):
    """Where a torus's nodes are in the index, whose masks for all leaves are read as one string of bits."""

    nodes: list[Node]  # by position
    leaf_bytes: list[int]
    bits: Integers  # by position

    def free(self, capacity: CapacityIndex, per_node: int) -> Integers:
        """Returns the positions whose nodes have room for this many workers."""
        is_free = np.zeros(len(self.bits), np.uint8)
        for fit in capacity.leaves_by_fit:
            if fit & SLOTS == per_node:
                masks = map(dict.get, capacity.nodes_by_fit, repeat(fit), repeat(0))
                packed = b"".join(map(int.to_bytes, masks, self.leaf_bytes))
                is_free |= np.unpackbits(np.frombuffer(packed, np.uint8))[self.bits]
        return is_free.view(np.bool_).nonzero()[0]


def _places(federation: Federation, name: str) -> _Places:
    cluster = federation.clusters[name]
    assert cluster.routing.torus is not None
    leaf_bytes = [len(leaf.nodes) // 8 + 1 for leaf in cluster.leaves]
    ends = [*accumulate(leaf_bytes)]
    nodes = [cluster.nodes[node] for node in cluster.routing.torus.positions]
    bits = [8 * ends[node.leaf.index] - 1 - node.position for node in nodes if node.leaf]
    return _Places(nodes, leaf_bytes, np.array(bits, np.int64))


class _Fits:
    """The cost of boxes from each corner: the load on their nodes' links, and how far those are displaced.

    A row is the next free nodes along the last axis, a plane is the next rows that fit, and so on.
    """

    def __init__(self, links: TorusLinks, free: Integers) -> None:
        self._shape, self._wrap = links.torus.shape, links.torus.wrap
        self._node_costs = np.full(links.size, _NO_FIT)
        self._node_costs[free] = links.node_loads()[free]
        self._lines: dict[Sides, _Lines] = {}

    def _costs(self, sides: Sides) -> Integers:
        """Takes a box's last sides. Their axes come first in the result, with only the corners tried."""
        return self._lines_of(sides[1:]).runs(sides[0]).T.ravel() if sides else self._node_costs

    def _lines_of(self, inner: Sides) -> "_Lines":
        if inner not in self._lines:
            cells = self._costs(inner).reshape(-1, self._shape[-1 - len(inner)])
            effort.spend(2 + cells.size // 1024)
            self._lines[inner] = _Lines(cells, _STEP_ASIDE * prod(inner), self._wrap)
        return self._lines[inner]

    def best(self, sides: Sides) -> tuple[int, float] | None:
        """Returns the corner of the cheapest such box, and its cost for each node."""
        costs = self._costs(sides)
        corner = int(costs.view(np.uint64).argmin())  # which makes _NO_FIT the greatest
        return None if costs[corner] == _NO_FIT else (corner, int(costs[corner]) / FULL / prod(sides))

    def positions(self, sides: Sides, corner: int) -> Integers:
        """Returns the position of each cell of a box."""
        positions, outer = np.zeros(1, np.int64), 1
        for axis, (side, size) in enumerate(zip(sides, self._shape, strict=True)):
            lines, outer = self._lines_of(sides[axis + 1 :]), outer * size
            by_corner = lines.cells.reshape(-1, outer)
            start, corner = divmod(corner, len(by_corner))
            ahead = positions[:, None] * size + (start * lines.step(side) + np.arange(size)) % size
            fit = by_corner[corner][ahead] != _NO_FIT
            positions = ahead[fit & (fit.cumsum(axis=1) <= side)]
        return positions


class _Lines:
    """Lines of cells along one axis. A cell costs `aside` more for each that is skipped before it."""

    def __init__(self, cells: Integers, aside: int, wrap: bool) -> None:
        self.cells, self._aside, self._wrap = cells, aside, wrap

    def step(self, length: int) -> int:
        """Returns how far apart the starts are that are tried."""
        return min(length, _COARSE_STEP) if self.cells.size > _FEW_CELLS else 1

    def runs(self, length: int) -> Integers:
        """Returns, for each line and start, the cost of the next `length` cells that fit."""
        if length == 1:
            return self.cells
        places, ranks, totals = self._fitting
        lines, size = self.cells.shape
        starts = np.arange(0, lines * 2 * size, 2 * size)[:, None] + np.arange(0, size, self.step(length))
        first = ranks[:, : size : self.step(length)]
        costs = totals.take(first + length, mode="clip") - totals.take(first)
        costs -= (starts * length + length * (length - 1) // 2) * self._aside
        costs[places.take(first + (length - 1), mode="clip") - starts >= size] = _NO_FIT
        return costs

    @cached_property
    def _fitting(self) -> tuple[Integers, Integers, Integers]:
        """The places of the cells that fit, how many come before each place, and their running costs.

        Each line is laid out twice over, so that a run may wrap.
        """
        again = self.cells if self._wrap else np.full_like(self.cells, _NO_FIT)
        twice = np.concatenate([self.cells, again], axis=1)
        fit = twice != _NO_FIT
        places = fit.ravel().nonzero()[0]
        totals = np.zeros(len(places) + 1, np.int64)
        (twice.take(places) + places * self._aside).cumsum(out=totals[1:])
        return np.append(places, 2 * twice.size), fit.cumsum().reshape(fit.shape) - fit, totals
