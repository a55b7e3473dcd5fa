"""Helpers that the parsers of node dumps share to build a `Wiring`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from spanloom_edge.probes.graph import connected
from spanloom_schemas.errors import InputError, count
from spanloom_schemas.spec.hardware import MAX_GPUS_PER_NODE, Distance, Nic

_T = TypeVar("_T")


def check_gpu_count(gpus: int, place: str) -> None:
    if not 0 < gpus <= MAX_GPUS_PER_NODE:
        raise InputError(
            f"the dump has {count(gpus, 'GPU')}, but a node has 1 to {MAX_GPUS_PER_NODE}", place=place
        )


def matrix(gpus: int, cell: Callable[[int, int], _T]) -> tuple[tuple[_T, ...], ...]:
    return tuple(tuple(cell(a, b) for b in range(gpus)) for a in range(gpus))


def all_known(values: Iterable[_T | None]) -> tuple[_T, ...] | None:
    """Returns the values as a tuple, or None if any is None."""
    listed = list(values)
    known = tuple(value for value in listed if value is not None)
    return known if len(known) == len(listed) else None


def numa_node(text: str) -> int | None:
    """Parses a NUMA node's number. Returns None for `-1`, `N/A` or a range, which mean no single node."""
    return int(text) if text.isascii() and text.isdigit() and len(text) <= 4 else None


def find_islands(gpus: int, joined: Callable[[int, int], object]) -> tuple[tuple[int, ...], ...]:
    pairs = ((a, b) for b in range(gpus) for a in range(b) if joined(a, b))
    return tuple(sorted(tuple(sorted(island)) for island in connected(pairs)))


def place_nics(
    distances: Mapping[str, tuple[Distance, ...]], hops: Mapping[str, Sequence[int]] | None = None
) -> tuple[Nic, ...]:
    """Returns the NICs with their nearest GPUs, given each NIC's distance to each GPU. Hops break ties."""
    ranks = {
        name: [(distance, hops[name][gpu] if hops else 0) for gpu, distance in enumerate(row)]
        for name, row in distances.items()
    }
    best = [min(to_gpu) for to_gpu in zip(*ranks.values(), strict=True)]
    return tuple(
        Nic(name, tuple(gpu for gpu, rank in enumerate(row) if rank == best[gpu]), distances[name])
        for name, row in ranks.items()
    )
