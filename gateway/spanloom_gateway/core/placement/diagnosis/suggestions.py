"""The least changes to a job that would make it fit, each to one key."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from difflib import get_close_matches
from math import lcm, prod

from msgspec.structs import replace

from spanloom_gateway.core.demand import Demand, Sizes
from spanloom_gateway.core.placement.options import options_for
from spanloom_gateway.core.topology.cluster import Cluster
from spanloom_gateway.core.topology.federation import Federation
from spanloom_schemas.spec.hardware import MAX_GPUS_PER_NODE, Machine
from spanloom_schemas.spec.job import MAX_WORKERS
from spanloom_schemas.values import from_milli

HOST_KEYS = ("cpus", "memory_gib", "rdma_gbps")

Fits = Callable[[Demand], bool]
_Changes = Iterator[tuple[str, Demand]]  # as a job file would say them, the nearest first


def nearest_requests(federation: Federation, demand: Demand, fits: Fits) -> list[str]:
    clusters = [cluster for name, cluster in federation.clusters.items() if name in demand.clusters]
    by_key = [
        _other_accelerators(clusters, demand),
        _wider_bounds(clusters, demand),
        *(_wider_group_bounds(clusters, demand, at) for at in range(len(demand.groups_within))),
        _smaller_tensor_groups(demand),
        _smaller_workers(clusters, demand),
        *(_less_of_the_host(clusters, demand, at) for at, wanted in enumerate(demand.host) if wanted),
        iter([("local_nics: false", replace(demand, local_nics=False))] if demand.local_nics else []),
        _any_nodes(demand),
        _less_of_the_spine(federation, demand),
        _fewer_replicas(federation, demand, fits),
    ]
    found = (next((text for text, changed in changes if fits(changed)), None) for changes in by_key)
    return [text for text in found if text]


def _other_accelerators(clusters: list[Cluster], demand: Demand) -> _Changes:
    profiles = [kind.profile for cluster in clusters for kind in cluster.types if kind.gpus]
    models = {own.model.casefold(): own.model for own in profiles}
    if demand.models and models:
        for like in get_close_matches(demand.models[0].casefold(), models, n=len(models), cutoff=0):
            yield f"accelerator.models: [{models[like]}]", replace(demand, models=(models[like],))
    for vendor in sorted({own.vendor for own in profiles if own.vendor}) if demand.vendor else ():
        yield f"accelerator.vendor: {vendor}", replace(demand, vendor=vendor)
    for hbm_gib in sorted({own.hbm_gib for own in profiles if own.hbm_gib < demand.min_hbm_gib})[::-1]:
        yield f"accelerator.min_hbm_gib: {hbm_gib:g}", replace(demand, min_hbm_gib=hbm_gib)


def _any_nodes(demand: Demand) -> _Changes:
    if demand.sole_tenant:
        yield "exclusive: false", replace(demand, sole_tenant="")
    if demand.machine:
        other: Machine = "virtual" if demand.machine == "bare_metal" else "bare_metal"
        yield f"machine: {other}", replace(demand, machine=other)


def _other_levels(clusters: list[Cluster], level: str | None) -> list[str]:
    """From the narrowest. A node may be wider than an island or narrower, so each is tried for the other."""
    heights = {"island": -1, "node": 0} | {
        name: at + 1 for cluster in clusters for at, name in enumerate(reversed(cluster.inventory.levels))
    }
    levels = [*sorted(heights, key=heights.__getitem__), "cluster", "region"]
    if level == "node":
        return [other for other in levels if other != level]
    return levels[levels.index(level) + 1 :] if level in levels else levels


def _wider_bounds(clusters: list[Cluster], demand: Demand) -> _Changes:
    for level in _other_levels(clusters, demand.within or "cluster"):
        yield f"within: {level}", replace(demand, within=level)


def _wider_group_bounds(clusters: list[Cluster], demand: Demand, at: int) -> _Changes:
    bounds = demand.groups_within
    dimension, bound = bounds[at]
    for level in _other_levels(clusters, bound):
        widened = (*bounds[:at], (dimension, level), *bounds[at + 1 :])
        yield f"groups_within.{dimension}: {level}", replace(demand, groups_within=widened)


def _with_sizes(demand: Demand, **sizes: int) -> Sizes:
    return tuple((name, sizes.get(name, size)) for name, size in demand.sizes)


def _smaller_tensor_groups(demand: Demand) -> _Changes:
    tensor, data = (dict(demand.sizes)[name] for name in ("tensor", "data"))
    for size in range(min(tensor // 2, 2 * MAX_GPUS_PER_NODE), 0, -1):
        if tensor % size == 0:
            sizes = _with_sizes(demand, tensor=size, data=data * tensor // size)
            yield (
                f"parallelism.tensor: {size} with data {data * tensor // size}",
                replace(demand, sizes=sizes),
            )


def _smaller_workers(clusters: list[Cluster], demand: Demand) -> _Changes:
    widest = max((kind.gpus for cluster in clusters for kind in cluster.types), default=0)
    for size in range(min((demand.gpus_per_worker or demand.gpus) - 1, widest), 0, -1):
        if demand.gpus % size == 0:
            yield f"gpus_per_worker: {size}", replace(demand, gpus_per_worker=size)


def _less_of_the_host(clusters: list[Cluster], demand: Demand, at: int) -> _Changes:
    """A whole node's, or its GPUs' share of it."""
    kinds = {kind for cluster in clusters for kind in cluster.types}
    gpus = demand.gpus_per_worker or demand.gpus
    amounts = {kind.host[at] for kind in kinds} | {
        kind.host[at] * gpus // kind.gpus for kind in kinds if 0 < gpus < kind.gpus
    }
    for amount in sorted((amount for amount in amounts if amount < demand.host[at]), reverse=True):
        cpus, memory, rdma = (amount if key == at else own for key, own in enumerate(demand.host))
        yield f"per_worker.{HOST_KEYS[at]}: {from_milli(amount)}", replace(demand, host=(cpus, memory, rdma))


def _less_of_the_spine(federation: Federation, demand: Demand) -> _Changes:
    asked = max((own.spine_mbps for own in federation.cached(options_for, demand).considered), default=0)
    links = federation.spine.links.values()
    rates = {mbps for link in links for mbps in (link.built_mbps, link.free_mbps, link.free_mbps // 2)}
    # In the middle of a chain, an end has half of its ports for each neighbour.
    rates |= {ports.count // 2 * link.port_mbps for link in links for ports in link.ports}
    for mbps in sorted((mbps for mbps in rates if 0 < mbps < asked), reverse=True):
        yield f"spine_gbps: {from_milli(mbps)}", replace(demand, spine_mbps=mbps)


def _fewer_replicas(federation: Federation, demand: Demand, fits: Fits) -> _Changes:
    """In whole workers of today's size, among which what fits is always below what does not."""
    ranks = prod(size for _, size in demand.sizes)
    replica = ranks // dict(demand.sizes)["data"]
    widths = [kind.gpus for kind in federation.node_types() if kind.gpus]
    worker = demand.gpus_per_worker or (max(widths, default=1) if demand.gpus else 1)
    step = lcm(replica, worker)

    def at_size(size: int) -> Demand:
        sizes = _with_sizes(demand, data=size // replica)
        if demand.gpus:
            return replace(demand, gpus=size, sizes=sizes)
        return replace(demand, workers=size, sizes=sizes)

    whole = range(step, min(ranks, MAX_WORKERS * worker + 1), step)
    fitting = bisect_left(whole, True, key=lambda size: not fits(at_size(size)))
    part_node = () if demand.gpus_per_worker else range(replica, min(ranks, worker), replica)
    for size in (*whole[:fitting][-1:], *reversed(part_node)):
        yield f"{'gpus' if demand.gpus else 'workers'}: {size}", at_size(size)
