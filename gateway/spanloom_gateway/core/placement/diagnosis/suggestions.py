"""The smallest changes to a job that would make it fit, each to one key of its file."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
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
_Changes = Iterable[tuple[str, Demand]]  # each in the syntax of a job file, the smallest first


def suggest_changes(federation: Federation, demand: Demand, fits: Fits) -> list[str]:
    """Returns, for each key that has one, the smallest change with which the job fits."""
    clusters = [cluster for name, cluster in federation.clusters.items() if name in demand.clusters]
    is_equal = not demand.sets  # or its sizes are its roles'
    changes_by_key: list[_Changes] = [
        _other_accelerators(clusters, demand),
        _wider_bounds(clusters, demand),
        *(_wider_group_bounds(clusters, demand, index) for index in range(len(demand.groups_within))),
        _smaller_tensor_groups(demand),
        _smaller_workers(clusters, demand) if is_equal else (),
        *(
            _less_per_worker(clusters, demand, at)
            for at, wanted in enumerate(demand.host)
            if wanted and is_equal
        ),
        [("local_nics: false", replace(demand, local_nics=False))] if demand.local_nics else [],
        _other_node_choices(demand),
        _less_spine_bandwidth(federation, demand),
        _fewer_replicas(federation, demand, fits) if is_equal else (),
    ]
    found = (next((text for text, changed in changes if fits(changed)), None) for changes in changes_by_key)
    return [text for text in found if text]


def _other_accelerators(clusters: list[Cluster], demand: Demand) -> _Changes:
    profiles = [kind.profile for cluster in clusters for kind in cluster.types if kind.gpus]
    models = {profile.model.casefold(): profile.model for profile in profiles}
    if demand.models and models:
        for match in get_close_matches(demand.models[0].casefold(), models, n=len(models), cutoff=0):
            yield f"accelerator.models: [{models[match]}]", replace(demand, models=(models[match],))
    for vendor in sorted({profile.vendor for profile in profiles if profile.vendor}) if demand.vendor else ():
        yield f"accelerator.vendor: {vendor}", replace(demand, vendor=vendor)
    smaller = {profile.hbm_gib for profile in profiles if profile.hbm_gib < demand.min_hbm_gib}
    for hbm_gib in sorted(smaller, reverse=True):
        yield f"accelerator.min_hbm_gib: {hbm_gib:g}", replace(demand, min_hbm_gib=hbm_gib)


def _other_node_choices(demand: Demand) -> _Changes:
    if demand.sole_tenant:
        yield "exclusive: false", replace(demand, sole_tenant="")
    if demand.machine:
        other: Machine = "virtual" if demand.machine == "bare_metal" else "bare_metal"
        yield f"machine: {other}", replace(demand, machine=other)


def _other_levels(clusters: list[Cluster], level: str | None) -> list[str]:
    """Returns the levels to try, narrowest first. A node and an island may each be the wider."""
    heights = {"island": -1, "node": 0}
    for cluster in clusters:
        heights |= {name: height for height, name in enumerate(reversed(cluster.inventory.levels), 1)}
    levels = [*sorted(heights, key=heights.__getitem__), "cluster", "region"]
    if level == "node":
        return [other for other in levels if other != level]
    return levels[levels.index(level) + 1 :] if level in levels else levels


def _wider_bounds(clusters: list[Cluster], demand: Demand) -> _Changes:
    for level in _other_levels(clusters, demand.within or "cluster"):
        yield f"within: {level}", replace(demand, within=level)


def _wider_group_bounds(clusters: list[Cluster], demand: Demand, index: int) -> _Changes:
    bounds = demand.groups_within
    dimension, bound = bounds[index]
    for level in _other_levels(clusters, bound):
        widened = (*bounds[:index], (dimension, level), *bounds[index + 1 :])
        yield f"groups_within.{dimension}: {level}", replace(demand, groups_within=widened)


def _with_sizes(demand: Demand, **sizes: int) -> Sizes:
    return tuple((name, sizes.get(name, size)) for name, size in demand.sizes)


def _smaller_tensor_groups(demand: Demand) -> _Changes:
    tensor, data = (dict(demand.sizes)[name] for name in ("tensor", "data"))
    for size in range(min(tensor // 2, 2 * MAX_GPUS_PER_NODE), 0, -1):
        if tensor % size == 0:
            replicas = data * tensor // size
            sizes = _with_sizes(demand, tensor=size, data=replicas)
            yield f"parallelism.tensor: {size} with data {replicas}", replace(demand, sizes=sizes)


def _smaller_workers(clusters: list[Cluster], demand: Demand) -> _Changes:
    widest = max((kind.gpus for cluster in clusters for kind in cluster.types), default=0)
    for size in range(min((demand.gpus_per_worker or demand.gpus) - 1, widest), 0, -1):
        if demand.gpus % size == 0:
            yield f"gpus_per_worker: {size}", replace(demand, gpus_per_worker=size)


def _less_per_worker(clusters: list[Cluster], demand: Demand, resource: int) -> _Changes:
    """Yields smaller amounts of one host resource: a whole node's, or the worker's GPUs' share."""
    kinds = {kind for cluster in clusters for kind in cluster.types}
    gpus = demand.gpus_per_worker or demand.gpus
    amounts = {kind.host[resource] for kind in kinds}
    amounts |= {kind.host[resource] * gpus // kind.gpus for kind in kinds if 0 < gpus < kind.gpus}
    for amount in sorted((amount for amount in amounts if amount < demand.host[resource]), reverse=True):
        cpus, memory, rdma = (amount if key == resource else wanted for key, wanted in enumerate(demand.host))
        changed = replace(demand, host=(cpus, memory, rdma))
        yield f"per_worker.{HOST_KEYS[resource]}: {from_milli(amount)}", changed


def _less_spine_bandwidth(federation: Federation, demand: Demand) -> _Changes:
    variants = federation.cached(options_for, demand).considered
    asked = max((variant.spine_mbps for variant in variants), default=0)
    links = federation.spine.links.values()
    rates = {mbps for link in links for mbps in (link.built_mbps, link.free_mbps, link.free_mbps // 2)}
    # In the middle of a chain, an end has half of its ports for each neighbour.
    rates |= {ports.count // 2 * link.port_mbps for link in links for ports in link.ports}
    for mbps in sorted((mbps for mbps in rates if 0 < mbps < asked), reverse=True):
        yield f"spine_gbps: {from_milli(mbps)}", replace(demand, spine_mbps=mbps)


def _fewer_replicas(federation: Federation, demand: Demand, fits: Fits) -> _Changes:
    """Yields smaller sizes. It bisects over whole workers, where fewer always fit if more do."""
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
