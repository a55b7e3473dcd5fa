"""A job reduced to what decides where it can run, so that equal demands can share a search."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import get_args

from msgspec import Struct
from msgspec.structs import replace

from spanloom_gateway.core.topology.node import NO_HOST_RESOURCES, HostResources
from spanloom_schemas.spec.hardware import Machine, Vendor
from spanloom_schemas.spec.job import Dimension, JobSpec, Model, Parallelism, PerWorker
from spanloom_schemas.spec.region import RegionConfig
from spanloom_schemas.values import to_milli

DIMENSIONS: tuple[Dimension, ...] = get_args(Dimension)
Sizes = tuple[tuple[Dimension, int], ...]  # in rank order: the first changes fastest

_MAX_CACHED = 4096


class SetDemand(Struct, frozen=True):
    """What some consecutive workers of an unequal gang need, each."""

    workers: int
    gpus: int
    host: HostResources
    excluded_nodes: tuple[tuple[str, str], ...] = ()  # for a while, as in `Demand`


class Demand(Struct, frozen=True, cache_hash=True):
    gpus: int
    workers: int | None  # how many have no GPUs, if any
    gpus_per_worker: int | None
    host: HostResources  # per worker
    vendor: Vendor | None
    models: tuple[str, ...] | None
    min_hbm_gib: float
    sizes: Sizes
    groups_within: tuple[tuple[Dimension, str], ...]
    within: str | None
    clusters: tuple[str, ...]
    spine_mbps: int | None
    default_spine_mbps: int
    model: Model | None
    local_nics: bool
    machine: Machine | None = None
    sole_tenant: str = ""  # set only for an exclusive job, so that other jobs share searches
    cannot_save: bool = False  # so it goes to the smallest cluster that suits it, out of wide jobs' way
    sets: tuple[
        SetDemand, ...
    ] = ()  # if its workers differ; `gpus_per_worker` and `host` are then the largest
    # Temporary limits on the search. They do not change whether the job must or may span.
    avoids_suspects: bool = False
    excluded_clusters: tuple[str, ...] = ()
    excluded_nodes: tuple[tuple[str, str], ...] = ()
    excluded_variants: tuple[tuple[str, int], ...] = ()  # (model, workers)

    def has_ranks_in(self, workers: SetDemand) -> bool:
        """Whether these workers have ranks: those with GPUs do, and all in a job with none."""
        return workers.gpus > 0 or not self.gpus

    def host_of_each(self) -> list[HostResources]:
        """Returns each worker's host resources, or nothing if the workers are equal."""
        return [each.host for each in self.sets for _ in range(each.workers)]


def largest_host(sets: Iterable[SetDemand]) -> HostResources:
    cpus, memory, rdma = map(max, zip(*(each.host for each in sets), strict=True))
    return (cpus, memory, rdma) if cpus or memory or rdma else NO_HOST_RESOURCES


def replica_gpus(spec: JobSpec) -> int:
    """Returns the GPUs of one data-parallel replica, the step by which an elastic job shrinks."""
    shape = spec.parallelism
    return shape.tensor * shape.context * shape.expert * shape.pipeline


def worker_gpus(spec: JobSpec) -> int | None:
    """Returns the GPUs of each worker at the job's full size, or None if that is left to the hardware."""
    return spec.gpus_per_worker or (spec.gpus // spec.workers if spec.workers else None)


def runs_a_program(spec: JobSpec) -> bool:
    return bool(spec.command or spec.image or spec.template or spec.roles or spec.per_cluster)


def parallel_sizes(spec: JobSpec, gpus: int) -> Sizes:
    """Returns the job's dimensions and their sizes in rank order, when it runs on this many GPUs."""
    return _in_rank_order(spec.parallelism, (gpus or spec.workers or 1) // replica_gpus(spec))


@lru_cache(maxsize=_MAX_CACHED)
def _in_rank_order(shape: Parallelism, data: int) -> Sizes:
    order = dict.fromkeys((*shape.order, *DIMENSIONS))
    return tuple((name, data if name == "data" else getattr(shape, name)) for name in order)


def worker_sizes(demand: Demand, max_gpus: int) -> Iterator[int]:
    """Yields, largest first, the GPUs per worker that divide the job and align with its tensor groups."""
    tensor = dict(demand.sizes)["tensor"]
    for size in range(max_gpus, 0, -1):
        if demand.gpus % size == 0 and (size % tensor == 0 or tensor % size == 0):
            yield size


def host_resources(spec: JobSpec) -> HostResources:
    return _in_milli(spec.per_worker)


@lru_cache(maxsize=_MAX_CACHED)
def _in_milli(per_worker: PerWorker) -> HostResources:
    host = (to_milli(per_worker.cpus), to_milli(per_worker.memory_gib), to_milli(per_worker.rdma_gbps))
    return host if any(host) else NO_HOST_RESOURCES


def demand_of(
    spec: JobSpec, vendor: Vendor | None, tenant_clusters: tuple[str, ...], config: RegionConfig, tenant: str
) -> Demand:
    """Returns a job's demand, limited to the clusters that its tenant and its storage allow."""
    clusters = tenant_clusters
    if spec.clusters is not None:
        clusters = tuple(cluster for cluster in clusters if cluster in spec.clusters)
    for name in spec.storage:
        with_volume = next((volume.claims for volume in config.storage if volume.name == name), ())
        clusters = tuple(cluster for cluster in clusters if cluster in with_volume)
    demand = Demand(
        gpus=spec.gpus,
        workers=None if spec.gpus else spec.workers or 1,
        gpus_per_worker=worker_gpus(spec),
        host=host_resources(spec),
        vendor=spec.accelerator.vendor or vendor,
        models=spec.accelerator.models,
        min_hbm_gib=spec.accelerator.min_hbm_gib,
        sizes=parallel_sizes(spec, spec.gpus),
        groups_within=tuple(sorted(spec.groups_within.items())),
        within=spec.within,
        clusters=clusters,
        spine_mbps=None if spec.spine_gbps is None else to_milli(spec.spine_gbps),
        default_spine_mbps=to_milli(config.policy.default_spine_gbps),
        model=spec.model,
        local_nics=spec.local_nics,
        cannot_save=runs_a_program(spec) and not (spec.checkpoint_on_request or spec.checkpoint_every_s),
        machine=spec.machine,
        sole_tenant=tenant if spec.exclusive and spec.slice is None else "",  # or its slice is
    )
    return _interned(_with_sets(demand, spec) if spec.worker_sets else demand)


def _with_sets(demand: Demand, spec: JobSpec) -> Demand:
    sets = tuple(
        SetDemand(each.workers, each.gpus_per_worker, _in_milli(each.per_worker)) for each in spec.worker_sets
    )
    return replace(
        demand,
        workers=sum(each.workers for each in sets if not each.gpus) or None,
        gpus_per_worker=max(each.gpus for each in sets) or None,
        host=largest_host(sets),
        sets=sets,
    )


@lru_cache(maxsize=_MAX_CACHED)
def _interned(demand: Demand) -> Demand:
    """Returns one object for equal demands, so that look-ups match by identity without comparing fields."""
    return demand
