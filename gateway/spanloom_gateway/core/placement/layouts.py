"""The layouts of a job that are worth comparing, and the orders in which to try them."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import permutations

from spanloom_gateway.core.cost.patterns import lower_half, pattern_of
from spanloom_gateway.core.cost.traffic import Traffic
from spanloom_gateway.core.grid import Axis, Layout, layout_of

_TILE_SIDES = (2, 3, 4, 8, 16)


@lru_cache(maxsize=256)
def layouts_like(default: Layout, fixed: int) -> tuple[Layout, ...]:
    """Returns the default, the other orders of the axes that are not fixed, and tilings of the longest two.

    A tiling puts part of one axis before the other and the rest after it. A rack then holds a
    rectangle of the grid, so neither axis sends all its traffic through the uplinks.
    """
    inner, free = default.axes[:fixed], default.axes[fixed:]
    orders = list(permutations(free))[1:]
    for cut, whole in permutations(sorted(free, key=lambda axis: axis.size)[-2:], 2):
        others = [axis for axis in free if axis not in (cut, whole)]
        for size in () if cut.is_straddled else _TILE_SIDES:
            if size < cut.size and cut.size % size == 0:
                rest = Axis(cut.dimensions, cut.size // size, cut.stride * size)
                orders.append((*others, Axis(cut.dimensions, size, cut.stride), whole, rest))
    return (default, *[layout_of((*inner, *order)) for order in orders])


@lru_cache(maxsize=1024)
def narrowest_first(traffic: Traffic, layouts: tuple[Layout, ...], leaf_workers: int) -> Sequence[Layout]:
    """Sorts layouts by the most leaves of this size that one group would touch."""

    def widest(layout: Layout) -> float:
        leaves = [1.0] * len(traffic.flows)
        for axis, apart in zip(layout.axes, (1, *layout.units), strict=False):
            along = min(axis.size, max(axis.size * apart / leaf_workers, 1))
            for index, flow in enumerate(traffic.flows):
                if not axis.dimensions.isdisjoint(flow.dimensions):
                    leaves[index] *= along
        return max(leaves, default=1)

    return sorted(layouts, key=widest)


@lru_cache(maxsize=256)
def thinnest_cut_first(traffic: Traffic, layouts: tuple[Layout, ...]) -> Sequence[Layout]:
    return sorted(layouts, key=lambda layout: sum(bytes_across(traffic, layout.axes[-1])))


@lru_cache(maxsize=1024)
def bytes_across(traffic: Traffic, axis: Axis) -> Sequence[float]:
    """Returns the bytes that each flow sends in a step from the lower half of an axis to the upper."""
    lower = lower_half(axis, traffic.axes)
    return [flow.step_bytes * pattern_of(flow, traffic.axes).between(lower, ~lower) for flow in traffic.flows]
