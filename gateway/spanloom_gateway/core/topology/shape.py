"""How many workers of one shape fit on a node, and how well the node suits them."""

from bisect import bisect_right
from functools import lru_cache, partial
from typing import Final

from msgspec import Struct

from spanloom_gateway.core.topology.bits import mask_of
from spanloom_gateway.core.topology.node import (
    CLOSED,
    IDLE,
    SHARED,
    SUSPECT,
    THROTTLED,
    Availability,
    HostResources,
    NodeType,
)
from spanloom_schemas.spec.hardware import MAX_GPUS_PER_NODE, Machine
from spanloom_schemas.spec.job import MAX_WORKERS


class WorkerShape(Struct, frozen=True, cache_hash=True):
    """What a job's workers need of one cluster. It keys the index, and jobs of any size can share one."""

    model: str | None  # None: any node, for workers with no GPUs
    gpus: int
    host: HostResources
    min_hbm_gib: float
    node_gpus: range  # the GPU counts of the nodes that it may use
    island_gpus: int  # GPUs come from each island in multiples of this
    multiples: tuple[int, ...]  # each domain takes workers in multiples of this: by depth, then for a node
    throttled_too: bool = False
    local_nics: bool = False  # only GPUs that reach enough NICs without crossing sockets
    rails: int = -1  # a mask of the GPU indices that it may use
    whole_racks: bool = False  # counted on the cluster's `rack_tree`
    machine: Machine | None = None
    sole_tenant: str = SHARED
    avoids_suspects: bool = False
    spares_gpus: bool = False  # a node takes only as many as strand none of its GPUs

    def island_gpus_on(self, kind: NodeType) -> int:
        """Returns the multiple of GPUs to take from each island. An NVLink domain's is in `multiples`."""
        return 1 if kind.in_nvlink_domain else self.island_gpus

    def usable_gpus(self, kind: NodeType) -> int:
        return self.rails & (gpus_with_local_nics(kind, self.gpus, self.host[2]) if self.local_nics else -1)


# How well a node suits a shape, packed into an integer because the index compares and hashes it often.
# From the high bits: throttled, GPUs that one worker strands, island penalty, islands and sockets that it
# touches, free GPUs, and slots. The lowest fit is the best node for a small job, and 0 means that none fits.
Fit = int
SLOTS: Final = 0xFFFF  # masks the slots of a fit
THROTTLED_FIT: Final = 1 << 56

_FILLS_ISLANDS, _USES_PCIE, _USES_BROKEN_ISLAND, _BREAKS_ISLAND, _SLOWS_TENSOR_GROUP = range(5)


def accepts(shape: WorkerShape, kind: NodeType) -> bool:
    profile = kind.profile
    if shape.machine not in (None, profile.machine):
        return False
    if shape.model is None:
        return True
    return (
        profile.model == shape.model and profile.hbm_gib >= shape.min_hbm_gib and kind.gpus in shape.node_gpus
    )


def fit_of(shape: WorkerShape, availability: Availability) -> Fit:
    """Returns the shape's `Fit` on a node with this availability."""
    kind, free, *host_free, condition, occupancy = availability
    if (
        condition == CLOSED
        or (condition == THROTTLED and not shape.throttled_too)
        or (condition == SUSPECT and shape.avoids_suspects)
        or occupancy not in (IDLE, shape.sole_tenant)
        or not accepts(shape, kind)
    ):
        return 0
    by_host = [available // needed for available, needed in zip(host_free, shape.host, strict=True) if needed]
    slots = min([MAX_WORKERS, *by_host])
    multiple = shape.multiples[-1]
    allowed = free & shape.usable_gpus(kind)
    if shape.gpus:
        group = shape.island_gpus_on(kind)
        usable = sum((allowed & island).bit_count() // group * group for island in kind.islands)
        slots = min(slots, usable // shape.gpus)
        multiple = max(multiple, group // shape.gpus)
    if shape.spares_gpus:
        slots = bisect_right(range(1, slots + 1), 0, key=partial(_stranded_gpus, shape, availability))
    slots -= slots % multiple
    if slots <= 0:
        return 0
    if shape.gpus:
        penalty = _island_penalty(shape, kind, free)
        islands = _fewest_to_cover(kind.islands, allowed, shape.gpus)
        sockets = _fewest_to_cover(kind.sockets, allowed, shape.gpus)
    else:  # GPU nodes come last, because GPU jobs will need their CPUs and memory
        penalty, islands, sockets = int(kind.gpus > 0), 0, 0
    stranded = _stranded_gpus(shape, availability, 1) if by_host else 0
    if penalty == _SLOWS_TENSOR_GROUP:  # the job's own speed comes first
        stranded += MAX_GPUS_PER_NODE + 1
    quality = bytes((condition == THROTTLED, stranded, penalty, islands, sockets, free.bit_count()))
    return int.from_bytes(quality) << 16 | slots


def _stranded_gpus(shape: WorkerShape, availability: Availability, workers: int) -> int:
    """Returns how many more of a node's free GPUs these workers would leave without their CPUs or memory.

    A GPU needs an equal share of its node's. Workers with GPUs may overrun theirs by less than one share.
    """
    kind, free = availability[:2]

    def unserved_milli(count: int) -> int:
        resources = zip(availability[2:4], shape.host, kind.host, strict=False)
        shares = [
            1000 * kind.gpus * max(left - count * each, 0) // whole
            for left, each, whole in resources
            if whole
        ]
        gpus = 1000 * (free.bit_count() - count * shape.gpus)
        return gpus - min([gpus, *shares])

    added = max(unserved_milli(workers) - unserved_milli(0), 0)
    return added // 1000 if shape.gpus else -(-added // 1000)


def _fewest_to_cover(groups: list[int], free: int, gpus: int) -> int:
    count = 0
    for size in sorted(((free & group).bit_count() for group in groups), reverse=True):
        if gpus > 0:
            gpus -= size
            count += 1
    return count


def _island_penalty(shape: WorkerShape, kind: NodeType, free: int) -> int:
    """Ranks how badly one worker would use the node's islands. Lower is better."""
    if not kind.has_islands:
        return _SLOWS_TENSOR_GROUP if shape.island_gpus > 1 else _USES_PCIE
    holders = [island for island in kind.islands if (free & island).bit_count() >= shape.gpus]
    whole_sizes = [island.bit_count() for island in holders if free & island == island]
    if shape.gpus in whole_sizes or shape.gpus == kind.gpus:
        return _FILLS_ISLANDS if shape.gpus > 1 else _USES_PCIE
    return _BREAKS_ISLAND if len(whole_sizes) == len(holders) else _USES_BROKEN_ISLAND


@lru_cache(maxsize=4096)
def gpus_with_local_nics(kind: NodeType, gpus_per_worker: int, rdma_mbps: int) -> int:
    """Returns the GPUs on which a worker finds all the NICs that it needs on its own sockets."""
    by_nic = [kind.local_gpus(nic) for nic in kind.profile.wiring.nics]
    needed = max(1, kind.nics_needed(rdma_mbps))
    min_sockets = -(-gpus_per_worker // max((gpus.bit_count() for gpus in by_nic if gpus), default=1))
    return mask_of(
        gpu for gpu in range(kind.gpus) if min_sockets * sum(gpus >> gpu & 1 for gpus in by_nic) >= needed
    )
