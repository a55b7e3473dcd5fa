"""The sizes at which a job can run."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import isqrt, lcm

from msgspec.structs import replace

from spanloom_gateway.core.demand import Demand, replica_gpus, worker_gpus
from spanloom_schemas.spec.job import JobSpec

_SIZES_TRIED_IN_TURN = 4
_COMMON_NODE_GPUS = 8


def sizes_of(spec: JobSpec) -> Sequence[int]:
    """Returns the job's sizes in GPUs, ascending. A job that is not elastic has only its full size."""
    if spec.min_gpus is None:
        return (spec.gpus,)
    if spec.sizes:
        return tuple(sorted({spec.gpus, *(size for size in spec.sizes if size >= spec.min_gpus)}))
    replica = replica_gpus(spec)
    step = lcm(replica, worker_gpus(spec) or 1)
    sizes = range(-(-spec.min_gpus // step) * step, spec.gpus + 1, step)
    batch = spec.model and spec.model.global_batch
    return _sizes_dividing_batch(sizes, replica, batch) if batch else sizes


@lru_cache(maxsize=256)
def _sizes_dividing_batch(sizes: range, replica_gpus: int, batch: int) -> tuple[int, ...]:
    dividing = (replicas * replica_gpus for replicas in divisors(batch))
    return (*(size for size in dividing if size in sizes[:-1]), sizes[-1])


def divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})


def sizes_to_try(sizes: Sequence[int], min_gpus: int, max_gpus: int) -> Iterator[int]:
    """Yields sizes downwards in growing strides, since each costs a search. The smallest is always last."""
    first, index = bisect_right(sizes, min_gpus - 1), bisect_right(sizes, max_gpus) - 1
    tried = 0
    while index > first:
        yield sizes[index]
        tried += 1
        below = sizes[index] - 1
        if tried >= _SIZES_TRIED_IN_TURN:
            stride = _COMMON_NODE_GPUS << (tried - _SIZES_TRIED_IN_TURN) // _SIZES_TRIED_IN_TURN
            below -= below % stride
        index = max(bisect_right(sizes, below) - 1, first)
    if index == first:
        yield sizes[first]


def resized(demand: Demand, gpus: int) -> Demand:
    """Returns the demand with its data-parallel size scaled to this many GPUs.

    At a listed size that its workers do not divide, the hardware decides their size, as it does by default.
    """
    if gpus == demand.gpus:
        return demand
    sizes = tuple(
        (name, size * gpus // demand.gpus if name == "data" else size) for name, size in demand.sizes
    )
    worker = demand.gpus_per_worker
    return replace(demand, gpus=gpus, sizes=sizes, gpus_per_worker=None if gpus % (worker or 1) else worker)
