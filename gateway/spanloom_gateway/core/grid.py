"""A job's ranks seen as a grid of workers, and the order in which that grid is laid on the nodes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate
from math import gcd, prod
from operator import itemgetter, mul
from typing import Any, TypeVar

from msgspec import Struct

from spanloom_gateway.core.demand import Sizes
from spanloom_schemas.spec.job import Dimension

_Location = TypeVar("_Location")


class Axis(Struct, frozen=True, cache_hash=True):
    """A direction of the grid. It covers several dimensions if a worker straddles them."""

    dimensions: frozenset[Dimension]
    size: int
    stride: int  # between neighbours' worker indices

    @property
    def is_straddled(self) -> bool:
        return len(self.dimensions) > 1


class GroupPattern(Struct, frozen=True):
    """Groups of ranks that lie on their workers in the same way."""

    pattern: tuple[int, ...]  # a group's workers in rank order, as offsets; each holds as many ranks
    starts: tuple[int, ...]  # the first worker of each group


class Layout(Struct, frozen=True, eq=False, dict=True):
    """An order of the axes, from the innermost, whose groups are kept closest together."""

    axes: tuple[Axis, ...]
    units: tuple[int, ...]  # workers in a group of the first axis, of the first two, ...; all but the whole

    @cached_property
    def reorder(self) -> Callable[[Sequence[Any]], Sequence[Any]] | None:
        """A function from this order to rank order, if that differs."""
        in_rank_order = sorted(
            zip(self.axes, (1, *self.units), strict=False), key=lambda each: each[0].stride
        )
        if all(axis.stride == apart for axis, apart in in_rank_order):
            return None
        positions = [0]
        for axis, apart in in_rank_order:
            positions = [
                position + offset for offset in range(0, axis.size * apart, apart) for position in positions
            ]
        return itemgetter(*positions)

    def workers_joined_by(self, dimension: Dimension) -> int:
        """Returns how many consecutive workers of the layout hold whole groups of this dimension."""
        last = max(
            (index for index, axis in enumerate(self.axes) if dimension in axis.dimensions), default=-1
        )
        return prod(axis.size for axis in self.axes[: last + 1])


def axes_of(sizes: Sizes, ranks_per_worker: int) -> list[Axis]:
    """Returns the axes in rank order. A dimension that lies wholly inside each worker has none."""
    axes: list[Axis] = []
    straddled: set[Dimension] = set()
    ranks = stride = 1
    for dimension, size in sizes:
        missing = ranks_per_worker // gcd(ranks, ranks_per_worker)  # the factor up to a whole worker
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
    return layout_of(tuple(sorted(axes, key=lambda axis: min(map(innermost_first.index, axis.dimensions)))))


@lru_cache(maxsize=64)
def worker_groups(
    sizes: Sizes, dimensions: tuple[Dimension, ...], ranks_per_worker: int
) -> tuple[GroupPattern, ...]:
    """Returns the groups of ranks that differ only in these dimensions, if they cross workers."""
    offsets, firsts, stride = [0], [0], 1
    for dimension, size in sizes:
        # The innermost ranks, which always share a worker, count as one.
        shared = gcd(size, ranks_per_worker) if stride == 1 else 1
        size, ranks_per_worker = size // shared, ranks_per_worker // shared
        if size > 1:
            ranks = offsets if dimension in dimensions else firsts
            ranks[:] = [rank + step for step in range(0, size * stride, stride) for rank in ranks]
            stride *= size
    starts: dict[int, list[int]] = defaultdict(list)  # by the first rank's index in its worker
    for rank in firsts:
        starts[rank % ranks_per_worker].append(rank // ranks_per_worker)
    alike = dict.fromkeys(
        (tuple([(local_rank + offset) // ranks_per_worker for offset in offsets]), tuple(workers))
        for local_rank, workers in starts.items()
    )
    return tuple(GroupPattern(*key) for key in alike if key[0][-1])


def locations_of_groups(
    groups: Iterable[GroupPattern], locations: Sequence[_Location]
) -> Iterator[set[_Location]]:
    """Yields the set of locations of each group, given the location of every worker."""
    for group in groups:
        offsets = set(group.pattern)
        for start in group.starts:
            yield {locations[start + offset] for offset in offsets}


@lru_cache(maxsize=1024)
def layout_of(ordered: tuple[Axis, ...]) -> Layout:
    """Returns the layout with the axes in this order, the innermost first."""
    return Layout(ordered, tuple(accumulate([axis.size for axis in ordered[:-1]], mul)))
