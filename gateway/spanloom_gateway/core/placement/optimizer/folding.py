"""Folds a gang's grid into a box of a torus, so that its heaviest axes take the shortest hops."""

from collections.abc import Iterator
from functools import lru_cache
from math import gcd, prod

import numpy as np
from msgspec import Struct

from spanloom_gateway.core.cost.traffic import Traffic
from spanloom_gateway.core.grid import Axis, Layout
from spanloom_gateway.core.placement.layouts import bytes_across
from spanloom_gateway.core.topology.torus import Integers

Sides = tuple[int, ...]  # along each axis of the torus, and then the workers in a node


class Fold(Struct, frozen=True):
    layout: Layout
    extents: tuple[Sides, ...]  # of each axis of the layout; some cells may be left over
    sides: Sides
    load: float  # the bytes in a step on each flow's fullest link, added up

    def cells(self) -> Integers:
        """Returns each worker's cell of the box, counted with the last side fastest."""
        cells, strides = np.zeros(1, np.int64), [prod(self.sides[at + 1 :]) for at in range(len(self.sides))]
        for axis, extents in zip(self.layout.axes, self.extents, strict=True):
            path = [0]
            for extent, stride in zip(extents[::-1], strides[::-1], strict=True):
                # Every other layer is walked backwards, so each cell is next to the one before.
                path = [layer * stride + cell for layer in range(extent) for cell in path[:: (-1) ** layer]]
            cells = np.add.outer(path[: axis.size], cells).ravel()
            strides = [stride * extent for stride, extent in zip(strides, extents, strict=True)]
        return cells


def folds_of(traffic: Traffic, layouts: tuple[Layout, ...], room: Sides) -> Iterator[Fold]:
    """Yields the folds into this room and into smaller ones, the least loaded first.

    Gaps add up along the last side, so each of its lengths is tried before another side is halved.
    """
    layout, seen = _heaviest_innermost(traffic, layouts), set()
    *others, last, per_node = room
    rooms = [(*others, -(-last >> halvings), per_node) for halvings in range(last.bit_length())]
    while rooms:
        folds = []
        for each in rooms:
            fold = _fold_into(traffic, layout, each, False) or _fold_into(traffic, layout, each, True)
            if fold and fold.sides not in seen:
                seen.add(fold.sides)
                folds.append((fold, each))
        rooms = []
        for fold, each in sorted(folds, key=lambda pair: pair[0].load):
            yield fold
            rooms[:0] = [
                (*each[:at], (side + 1) // 2, *each[at + 1 :]) for at, side in enumerate(fold.sides[:-1])
            ]


@lru_cache(maxsize=256)
def _heaviest_innermost(traffic: Traffic, layouts: tuple[Layout, ...]) -> Layout:
    """Returns the layout that starts with the axes that send the most for the room that they take."""
    densities = {axis: sum(_loads(traffic, axis, 1, 1)) / axis.size.bit_length() for axis in traffic.axes}
    untiled = [layout for layout in layouts if len(layout.axes) == len(densities)]
    return max(untiled, key=lambda layout: [densities[axis] for axis in layout.axes])


@lru_cache(maxsize=4096)
def _fold_into(traffic: Traffic, layout: Layout, room: Sides, is_tight: bool) -> Fold | None:
    """Returns a fold within the room, if it finds one. A tight one wastes no room, but has shorter rows."""
    sides, extents, loads = [1] * len(room), [], [0.0] * len(traffic.flows)
    for axis in layout.axes:
        if (own := _extents(axis, sides, room, is_tight)) is None:
            return None
        for side, extent in zip(sides[:-1], own, strict=False):
            if extent > 1:
                loads = [*map(max, loads, _loads(traffic, axis, side, extent))]
        extents.append(own)
        sides = [side * extent for side, extent in zip(sides, own, strict=True)]
    return Fold(layout, tuple(extents), tuple(sides), sum(loads))


def _loads(traffic: Traffic, axis: Axis, stride: int, extent: int) -> list[float]:
    """Returns each flow's bytes in a step on the middle link of a side that an axis lies along.

    As many groups as the stride share that link. An all-to-all sends less over it the shorter its extent.
    """
    runs = prod([each.size for each in traffic.axes]) // axis.size
    return [
        sent / runs * stride * (extent / axis.size if flow.collective == "all-to-all" else 1)
        for flow, sent in zip(traffic.flows, bytes_across(traffic, axis), strict=True)
    ]


def _extents(axis: Axis, sides: list[int], room: Sides, is_tight: bool) -> Sides | None:
    """Spreads an axis over a node, then along the shortest sides: a ring in rows, an all-to-all evenly."""
    extents, left, in_node = [1] * len(room), axis.size, len(room) - 1
    while left > 1:
        spare = [whole // (side * own) for whole, side, own in zip(room, sides, extents, strict=True)]
        if is_tight:
            spare = [gcd(left, own) for own in spare]
        if not (open_sides := [at for at in range(in_node, -1, -1) if spare[at] > 1]):
            return None
        at = min(open_sides, key=lambda at: (at != in_node) * sides[at] * extents[at])
        most = min(spare[at], 2 + left % 2) if "expert" in axis.dimensions and at != in_node else spare[at]
        rows = -(-left // most)
        extents[at] *= -(-left // rows)
        left = rows
    return tuple(extents)
