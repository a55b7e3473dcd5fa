"""Chooses devices inside a node: the best-connected GPUs, and the NICs, sockets and CPUs beside them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache, reduce
from itertools import combinations
from math import comb
from operator import and_, or_

from spanloom_gateway.core.topology.bits import mask_of, members
from spanloom_gateway.core.topology.cluster import Cluster
from spanloom_gateway.core.topology.node import Availability, Node, NodeType
from spanloom_gateway.core.topology.shape import WorkerShape, fit_of
from spanloom_schemas.log.gang import Devices
from spanloom_schemas.spec.hardware import Nic

_MAX_SUBSETS_COMPARED = 128


@lru_cache(maxsize=16384)
def best_gpus(kind: NodeType, free: int, count: int, island_gpus: int) -> int | None:
    """Returns the best `count` free GPUs, taken from each island in multiples of `island_gpus`."""
    subsets = _subsets(kind, free, count, island_gpus)
    ranked = [(_distance(kind, gpus), _fragmentation(kind, free & ~gpus), gpus) for gpus in subsets]
    return min(ranked)[-1] if ranked else None


@lru_cache(maxsize=16384)
def pin_workers(
    kind: NodeType, gpus: int, workers: int, rdma_mbps: int, local_nics: bool
) -> tuple[Devices, ...]:
    """Divides GPUs among equal workers so that consecutive ranks are adjacent, and adds their NICs."""
    ordered = [gpu for gpu in kind.gpu_order if gpus >> gpu & 1]
    size = len(ordered) // workers
    shares = (ordered[worker * size : (worker + 1) * size] for worker in range(workers))
    return tuple(
        _devices(kind, share, _nics(kind, mask_of(share), rdma_mbps, local_nics)) for share in shares
    )


def _subsets(kind: NodeType, free: int, count: int, step: int) -> Iterator[int]:
    ordered = [1 << gpu for gpu in kind.gpu_order if free >> gpu & 1]
    if comb(len(ordered), count) <= _MAX_SUBSETS_COMPARED:
        for gpus in map(sum, combinations(ordered, count)):
            if step == 1 or all((gpus & island).bit_count() % step == 0 for island in kind.islands):
                yield gpus
        return
    # Too many to try them all: take runs of neighbouring groups.
    groups = []
    for island in kind.islands:
        bits = [bit for bit in ordered if bit & island]
        groups += [sum(bits[end - step : end]) for end in range(step, len(bits) + 1, step)]
    wanted = count // step
    for first in range(len(groups) - wanted + 1):
        yield sum(groups[first : first + wanted])


@lru_cache(maxsize=16384)
def _distance(kind: NodeType, gpus: int) -> tuple[int, int, int, int]:
    """Returns the islands touched, the fast links negated, the sockets touched and the PCIe distance."""
    wiring = kind.profile.wiring
    return (
        sum(1 for island in kind.islands if island & gpus),
        -_sum_over_pairs(wiring.fast_links, gpus),
        sum(1 for socket in kind.sockets if socket & gpus),
        _sum_over_pairs(wiring.distances, gpus),
    )


@lru_cache(maxsize=16384)
def _fragmentation(kind: NodeType, left: int) -> tuple[int, ...]:
    """Ranks the GPUs left free. It is lower when they lie in larger and better-connected pieces."""
    islands, sockets = (
        -sum((left & piece).bit_count() ** 2 for piece in pieces) for pieces in (kind.islands, kind.sockets)
    )
    return (islands, sockets, *_distance(kind, left))


def _sum_over_pairs(matrix: Sequence[Sequence[int]] | None, gpus: int) -> int:
    if matrix is None:
        return 0
    chosen = [gpu for gpu in range(len(matrix)) if gpus >> gpu & 1]
    return sum(matrix[one][other] for one, other in combinations(chosen, 2))


def _devices(kind: NodeType, gpus: list[int], nics: list[Nic]) -> Devices:
    wiring = kind.profile.wiring
    numa = sorted({wiring.numa[gpu] for gpu in gpus}) if wiring.numa else []
    cpu_lists = dict.fromkeys(wiring.cpu_lists[gpu] for gpu in gpus) if wiring.cpu_lists else {}
    cpus = ",".join(filter(None, cpu_lists))
    return Devices(tuple(gpus), tuple(nic.name for nic in nics), tuple(numa), cpus)


def _nics(kind: NodeType, gpus: int, rdma_mbps: int, local_only: bool) -> list[Nic]:
    """Returns the NICs nearest to the GPUs, and the next nearest if those carry too little."""
    nics = [nic for nic in kind.profile.wiring.nics if not local_only or kind.local_gpus(nic) & gpus]
    sockets = sum(socket for socket in kind.sockets if socket & gpus)

    def remoteness(nic: Nic) -> tuple[bool, int, bool]:
        served = mask_of(nic.gpus)
        hops = min((hop for gpu, hop in enumerate(nic.distances or ()) if gpus >> gpu & 1), default=0)
        return (not served & gpus, hops, not served & sockets)

    nearest = sum(1 for nic in nics if mask_of(nic.gpus) & gpus)
    if gpus == kind.all_gpus:  # it has no neighbour, so it also takes those that are only more hops away
        nearest = len({*nics} & {nic for gpu in members(gpus) for nic in kind.profile.wiring.near_nics(gpu)})
    ordered = sorted(nics, key=remoteness)
    chosen = ordered[: max(nearest, kind.nics_needed(rdma_mbps))]
    for nic in ordered if local_only else ():  # a GPU may be no NIC's nearest
        if kind.local_gpus(nic) & gpus & ~reduce(or_, map(kind.local_gpus, chosen), 0):
            chosen.append(nic)
    return [nic for nic in nics if nic in chosen]


def whole_node_devices(clusters: list[Cluster], shape: WorkerShape) -> Devices | None:
    """Returns the devices that every worker gets, if workers fill nodes that are all alike."""
    kinds = {kind for cluster in clusters for kind in cluster.types if fit_of(shape, kind.empty_availability)}
    if not shape.gpus or any(kind.gpus > shape.gpus for kind in kinds):
        return None
    devices = {pin_workers(kind, kind.all_gpus, 1, shape.host[2], shape.local_nics)[0] for kind in kinds}
    return devices.pop() if len(devices) == 1 else None


def assign_devices(nodes: Sequence[Node], shape: WorkerShape) -> list[Devices]:
    """Returns each worker's devices. Workers on one node get its GPUs in the order listed."""
    if nodes.count(nodes[0]) == len(nodes):
        return list(_pin(shape, nodes[0].availability, len(nodes), rails=0))
    # GPUs of one index share a rail, so workers take those that are free on all their nodes, if they can.
    rails = reduce(and_, {node.availability[1] for node in nodes})
    workers = Counter(nodes)
    pinned = {node: iter(_pin(shape, node.availability, count, rails)) for node, count in workers.items()}
    return [next(pinned[node]) for node in nodes]


def _pin(shape: WorkerShape, availability: Availability, workers: int, rails: int) -> tuple[Devices, ...]:
    kind = availability[0]
    free = availability[1] & shape.usable_gpus(kind)
    count, island_gpus = workers * shape.gpus, shape.island_gpus_on(kind)
    gpus = best_gpus(kind, rails & free, count, island_gpus) if rails else None
    if gpus is None:
        gpus = best_gpus(kind, free, count, island_gpus)
    assert gpus is not None, "the index counted these slots"
    return pin_workers(kind, gpus, workers, shape.host[2], shape.local_nics)
