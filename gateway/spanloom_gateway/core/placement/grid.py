"""A job's ranks seen as a grid of workers, and the order in which to lay that grid on the fabric."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import permutations
from math import gcd, prod
from operator import itemgetter
from typing import Any, TypeVar

from msgspec import Struct

from spanloom_gateway.core.demand import Sizes
from spanloom_schemas.spec.job import Dimension

_TILE_SIDES = (2, 3, 4, 8, 16)
_Place = TypeVar("_Place")


class Axis(Struct, frozen=True):
    """A direction in which workers differ. It serves several dimensions if a worker straddles them."""

    dimensions: frozenset[Dimension]
    size: int
    stride: int  # between neighbours' worker indices


class Groups(Struct, frozen=True):
    """Groups of ranks that lie on their workers in the same way."""

    pattern: tuple[int, ...]  # its workers in rank order, counted from the first; each entry is as many ranks
    starts: tuple[int, ...]  # the first worker of each group
    copies: int  # the groups that share each start


class Layout(Struct, frozen=True):
    """Axes from the innermost, whose groups are kept closest together, to the outermost."""

    axes: tuple[Axis, ...]
    units: tuple[int, ...]  # workers in a group of the first axis, of the first two, ...; all but the whole
    reorder: (
        Callable[[Sequence[Any]], Sequence[Any]] | None
    )  # from layout order to rank order, if they differ

    def workers_joined_by(self, dimension: Dimension) -> int:
        """How many consecutive places hold whole groups of this dimension."""
        last = max((at for at, axis in enumerate(self.axes) if dimension in axis.dimensions), default=-1)
        return prod(axis.size for axis in self.axes[: last + 1])


def axes_of(sizes: Sizes, ranks_per_worker: int) -> list[Axis]:
    """The axes in rank order. A dimension that lies wholly inside each worker has none."""
    axes: list[Axis] = []
    straddled: set[Dimension] = set()
    ranks = stride = 1
    for dimension, size in sizes:
        missing = ranks_per_worker // gcd(
            ranks, ranks_per_worker
        )  # the factor that would end on a worker's edge
        if size % missing:
            if size > 1 and ranks_per_worker % (ranks * size):
                straddled.add(dimension)
        else:
            if straddled:
                stride = ranks * missing // ranks_per_worker
                axes.append(Axis(frozenset({*straddled, dimension}), stride, 1))
                straddled.clear()
            if size > missing:
                axes.append(Axis(frozenset({dimension}), size // missing, stride))
                stride *= size // missing
        ranks *= size
    return axes


def lay_out(axes: Sequence[Axis], innermost_first: Sequence[Dimension]) -> Layout:
    return layout_of(sorted(axes, key=lambda axis: min(map(innermost_first.index, axis.dimensions))))


def other_orders(layout: Layout, bound: Collection[Dimension]) -> list[tuple[Axis, ...]]:
    """Every other order of the axes that no bound holds in place, and then tilings of the longest two.

    In a tiling, part of one axis comes before the other and the rest after it, so that a rack holds a
    rectangle of the grid and neither axis sends all its traffic through the uplinks.
    """
    held = max((at + 1 for at, axis in enumerate(layout.axes) if axis.dimensions & set(bound)), default=0)
    inner, free = layout.axes[:held], layout.axes[held:]
    orders = list(permutations(free))[1:]
    for cut, whole in permutations(sorted(free, key=lambda axis: axis.size)[-2:], 2):
        others = [axis for axis in free if axis not in (cut, whole)]
        for size in (size for size in _TILE_SIDES if size < cut.size and cut.size % size == 0):
            rest = Axis(cut.dimensions, cut.size // size, cut.stride * size)
            orders.append((*others, Axis(cut.dimensions, size, cut.stride), whole, rest))
    return [(*inner, *order) for order in orders]


@lru_cache(maxsize=64)
def worker_groups(
    sizes: Sizes, dimensions: tuple[Dimension, ...], ranks_per_worker: int
) -> tuple[Groups, ...]:
    """The groups of ranks that differ only in these dimensions, unless they lie inside one worker."""
    offsets, firsts, stride, copies = [0], [0], 1, 1
    for dimension, size in sizes:
        # The innermost ranks, which always share a worker, count as one.
        shared = gcd(size, ranks_per_worker) if stride == 1 else 1
        size, ranks_per_worker = size // shared, ranks_per_worker // shared
        copies *= 1 if dimension in dimensions else shared
        if size > 1:
            own = offsets if dimension in dimensions else firsts
            own[:] = [rank + step for step in range(0, size * stride, stride) for rank in own]
            stride *= size
    starts: dict[int, list[int]] = defaultdict(list)  # by the first rank's place in its worker
    for rank in firsts:
        starts[rank % ranks_per_worker].append(rank // ranks_per_worker)
    alike = Counter(
        (tuple([(place + offset) // ranks_per_worker for offset in offsets]), tuple(own))
        for place, own in starts.items()
    )
    return tuple(Groups(*where, copies * count) for where, count in alike.items() if where[0][-1])


def touched_by(groups: Iterable[Groups], places: Sequence[_Place]) -> Iterator[set[_Place]]:
    """The places of each group's workers, given the place of every worker."""
    for own in groups:
        members = set(own.pattern)
        for start in own.starts:
            yield {places[start + at] for at in members}


def layout_of(ordered: Sequence[Axis]) -> Layout:
    place_strides = {axis: prod(inner.size for inner in ordered[:at]) for at, axis in enumerate(ordered)}
    units = tuple(place_strides[axis] for axis in ordered[1:])
    in_rank_order = sorted(ordered, key=lambda axis: axis.stride)
    if list(ordered) == in_rank_order:
        return Layout(tuple(ordered), units, None)
    positions = [0]
    for axis in in_rank_order:
        offsets = range(0, axis.size * place_strides[axis], place_strides[axis])
        positions = [position + offset for offset in offsets for position in positions]
    return Layout(tuple(ordered), units, itemgetter(*positions))
