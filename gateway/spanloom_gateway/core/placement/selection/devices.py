"""Inside a node: the best-connected GPUs, and the NICs, sockets and CPUs beside them."""

from collections.abc import Iterator, Sequence
from functools import lru_cache, reduce
from itertools import combinations
from math import comb
from operator import or_

from spanloom_gateway.core.topology.bits import mask_of
from spanloom_gateway.core.topology.nics import local_gpus, nics_needed
from spanloom_gateway.core.topology.node import NodeType
from spanloom_schemas.log.gang import Devices
from spanloom_schemas.spec.hardware import Nic

_MAX_SUBSETS_COMPARED = 128


@lru_cache(maxsize=16384)
def best_gpus(kind: NodeType, free: int, count: int, island_gpus: int) -> int | None:
    """The best `count` of the free GPUs that takes from each island in multiples of `island_gpus`."""
    subsets = _subsets(kind, free, count, island_gpus)
    return min(
        subsets, key=lambda gpus: (_distance(kind, gpus), _breakage(kind, free & ~gpus), gpus), default=None
    )


@lru_cache(maxsize=16384)
def pin_workers(
    kind: NodeType, gpus: int, workers: int, rdma_mbps: int, local_nics: bool
) -> tuple[Devices, ...]:
    """Deal these GPUs to equal workers, so that consecutive ranks are neighbours."""
    ordered = [gpu for gpu in kind.gpu_order if gpus >> gpu & 1]
    size = len(ordered) // workers
    hands = (ordered[at * size : (at + 1) * size] for at in range(workers))
    return tuple(_pin(kind, hand, _nics(kind, mask_of(hand), rdma_mbps, local_nics)) for hand in hands)


def _subsets(kind: NodeType, free: int, count: int, island_gpus: int) -> Iterator[int]:
    ordered = [1 << gpu for gpu in kind.gpu_order if free >> gpu & 1]
    if comb(len(ordered), count) <= _MAX_SUBSETS_COMPARED:
        for gpus in map(sum, combinations(ordered, count)):
            if island_gpus == 1 or all(
                (gpus & island).bit_count() % island_gpus == 0 for island in kind.islands
            ):
                yield gpus
        return
    # Too many to try them all: take runs of neighbouring groups.
    groups = []
    for island in kind.islands:
        own = [bit for bit in ordered if bit & island]
        groups += [sum(own[at - island_gpus : at]) for at in range(island_gpus, len(own) + 1, island_gpus)]
    wanted = count // island_gpus
    for first in range(len(groups) - wanted + 1):
        yield sum(groups[first : first + wanted])


@lru_cache(maxsize=16384)
def _distance(kind: NodeType, gpus: int) -> tuple[int, int, int, int]:
    """Islands touched, fast links among the GPUs negated, sockets touched, and PCIe distance."""
    wiring = kind.profile.wiring
    return (
        sum(1 for island in kind.islands if island & gpus),
        -_sum_over_pairs(wiring.fast_links, gpus),
        sum(1 for socket in kind.sockets if socket & gpus),
        _sum_over_pairs(wiring.distances, gpus),
    )


@lru_cache(maxsize=16384)
def _breakage(kind: NodeType, left: int) -> tuple[int, ...]:
    """Lower when what is left lies in larger and better-connected pieces."""
    islands, sockets = (
        -sum((left & piece).bit_count() ** 2 for piece in pieces) for pieces in (kind.islands, kind.sockets)
    )
    return (islands, sockets, *_distance(kind, left))


def _sum_over_pairs(matrix: Sequence[Sequence[int]] | None, gpus: int) -> int:
    if matrix is None:
        return 0
    chosen = [gpu for gpu in range(len(matrix)) if gpus >> gpu & 1]
    return sum(matrix[one][other] for one, other in combinations(chosen, 2))


def _pin(kind: NodeType, gpus: list[int], nics: list[Nic]) -> Devices:
    wiring = kind.profile.wiring
    numa = sorted({wiring.numa[gpu] for gpu in gpus}) if wiring.numa else []
    cpu_lists = dict.fromkeys(wiring.cpu_lists[gpu] for gpu in gpus) if wiring.cpu_lists else {}
    return Devices(
        tuple(gpus), tuple(nic.name for nic in nics), tuple(numa), ",".join(filter(None, cpu_lists))
    )


def _nics(kind: NodeType, gpus: int, rdma_mbps: int, local_only: bool) -> list[Nic]:
    """The NICs nearest to the GPUs and, if those carry too little, the next nearest."""
    nics = [nic for nic in kind.profile.wiring.nics if not local_only or local_gpus(kind, nic) & gpus]
    sockets = sum(socket for socket in kind.sockets if socket & gpus)

    def remoteness(nic: Nic) -> tuple[bool, int, bool]:
        served = mask_of(nic.gpus)
        hops = min((hop for gpu, hop in enumerate(nic.distances or ()) if gpus >> gpu & 1), default=0)
        return (not served & gpus, hops, not served & sockets)

    nearest = sum(1 for nic in nics if mask_of(nic.gpus) & gpus)
    ordered = sorted(nics, key=remoteness)
    chosen = ordered[: max(nearest, nics_needed(kind, rdma_mbps))]
    for nic in ordered if local_only else ():  # a GPU may be no NIC's nearest
        if local_gpus(kind, nic) & gpus & ~reduce(or_, (local_gpus(kind, own) for own in chosen), 0):
            chosen.append(nic)
    return [nic for nic in nics if nic in chosen]
