"""How many workers of one shape fit in a node's room, and how well."""

from typing import Final

from msgspec import Struct

from spanloom_gateway.core.topology.nics import gpus_with_local_nics
from spanloom_gateway.core.topology.node import (
    CLOSED,
    IDLE,
    SHARED,
    THROTTLED,
    Availability,
    HostResources,
    NodeType,
)
from spanloom_schemas.spec.hardware import Machine
from spanloom_schemas.spec.job import MAX_WORKERS


class WorkerShape(Struct, frozen=True, cache_hash=True):
    """All that the index needs to know of a job, in one cluster. Jobs of any size can share one."""

    model: str | None  # None: any node, for workers with no GPUs
    gpus: int
    host: HostResources
    min_hbm_gib: float
    node_gpus: range  # the sizes of node that it may use
    island_gpus: int  # GPUs come from each island in multiples of this
    multiples: tuple[int, ...]  # workers come from each domain in multiples of this: by depth, then a node's
    throttled_too: bool = False
    local_nics: bool = False  # only GPUs that reach enough NICs without crossing sockets
    rails: int = -1  # a mask of the GPU indices that it may use
    whole_racks: bool = False  # counted on the cluster's `rack_tree`
    machine: Machine | None = None
    sole_tenant: str = SHARED


# How well a room suits the shape, packed into an integer because the index compares and hashes these all
# the time. From the top: throttled, harm to the fabric, islands and sockets that one worker touches, free
# GPUs, and workers that fit. So the least fit is the best node for a small job, and 0 holds no worker.
Fit = int
SLOTS: Final = 0xFFFF  # a mask
THROTTLED_FIT: Final = 1 << 48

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


def island_gpus_in_node(shape: WorkerShape, kind: NodeType) -> int:
    """A node of an NVLink domain is all one island, whose multiple is kept at the domain's own depth."""
    return 1 if kind.in_nvlink_domain else shape.island_gpus


def usable_gpus(shape: WorkerShape, kind: NodeType) -> int:
    if shape.local_nics:
        return shape.rails & gpus_with_local_nics(kind, shape.gpus, shape.host[2])
    return shape.rails


def fit_of(shape: WorkerShape, room: Availability) -> Fit:
    kind, free, *host_free, condition, use = room
    if (
        condition == CLOSED
        or (condition == THROTTLED and not shape.throttled_too)
        or use not in (IDLE, shape.sole_tenant)
        or not accepts(shape, kind)
    ):
        return 0
    by_host = [left // each for left, each in zip(host_free, shape.host, strict=True) if each]
    slots = min([MAX_WORKERS, *by_host])
    multiple = shape.multiples[-1]
    allowed = free & usable_gpus(shape, kind)
    if shape.gpus:
        group = island_gpus_in_node(shape, kind)
        usable = sum((allowed & island).bit_count() // group * group for island in kind.islands)
        slots = min(slots, usable // shape.gpus)
        multiple = max(multiple, group // shape.gpus)
    slots -= slots % multiple
    if slots <= 0:
        return 0
    if shape.gpus:
        harm = _harm(shape, kind, free)
        islands = _fewest_to_cover(kind.islands, allowed, shape.gpus)
        sockets = _fewest_to_cover(kind.sockets, allowed, shape.gpus)
    else:  # host resources beside GPUs are the last to give away, for GPU jobs will need them
        harm, islands, sockets = int(kind.gpus > 0), 0, 0
    quality = bytes((condition == THROTTLED, harm, islands, sockets, free.bit_count()))
    return int.from_bytes(quality) << 16 | slots


def _fewest_to_cover(groups: list[int], free: int, gpus: int) -> int:
    count = 0
    for size in sorted(((free & group).bit_count() for group in groups), reverse=True):
        if gpus > 0:
            gpus -= size
            count += 1
    return count


def _harm(shape: WorkerShape, kind: NodeType, free: int) -> int:
    if not kind.has_islands:
        return _SLOWS_TENSOR_GROUP if shape.island_gpus > 1 else _USES_PCIE
    holders = [island for island in kind.islands if (free & island).bit_count() >= shape.gpus]
    whole_sizes = [island.bit_count() for island in holders if free & island == island]
    if shape.gpus in whole_sizes or shape.gpus == kind.gpus:
        return _FILLS_ISLANDS if shape.gpus > 1 else _USES_PCIE
    return _BREAKS_ISLAND if len(whole_sizes) == len(holders) else _USES_BROKEN_ISLAND
