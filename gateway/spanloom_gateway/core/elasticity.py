"""The sizes at which a job can run."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import lcm

from msgspec.structs import replace

from spanloom_gateway.core.demand import Demand, replica_gpus
from spanloom_schemas.spec.job import JobSpec

_SIZES_TRIED_IN_TURN = 4
_COMMON_NODE_GPUS = 8


def sizes_of(spec: JobSpec) -> Sequence[int]:
    """In GPUs, ascending. The last is the full size, and the only one unless the job is elastic."""
    if spec.min_gpus is None:
        return (spec.gpus,)
    if spec.sizes:
        return tuple(sorted({spec.gpus, *(size for size in spec.sizes if size >= spec.min_gpus)}))
    replica = replica_gpus(spec)
    step = lcm(replica, spec.gpus_per_worker or (spec.gpus // spec.workers if spec.workers else 1))
    sizes = range(-(-spec.min_gpus // step) * step, spec.gpus + 1, step)
    batch = spec.model and spec.model.global_batch
    return _dividing(sizes, replica, batch) if batch else sizes


@lru_cache(maxsize=256)
def _dividing(sizes: range, replica_gpus: int, batch: int) -> tuple[int, ...]:
    return (*(size for size in sizes[:-1] if batch % (size // replica_gpus) == 0), sizes[-1])


def sizes_to_try(sizes: Sequence[int], least: int, most: int) -> Iterator[int]:
    """Downwards, in ever longer strides, and always ending with the smallest: each costs a search."""
    first, at = bisect_right(sizes, least - 1), bisect_right(sizes, most) - 1
    tried = 0
    while at > first:
        yield sizes[at]
        tried += 1
        below = sizes[at] - 1
        if tried >= _SIZES_TRIED_IN_TURN:
            stride = _COMMON_NODE_GPUS << (tried - _SIZES_TRIED_IN_TURN) // _SIZES_TRIED_IN_TURN
            below -= below % stride
        at = max(bisect_right(sizes, below) - 1, first)
    if at == first:
        yield sizes[first]


def resized(demand: Demand, gpus: int) -> Demand:
    """The same job with more or fewer data-parallel replicas."""
    if gpus == demand.gpus:
        return demand
    sizes = tuple(
        (name, size * gpus // demand.gpus if name == "data" else size) for name, size in demand.sizes
    )
    return replace(demand, gpus=gpus, sizes=sizes)
