"""Fits a job to the shape of its slice, which may hold only part of each node."""

from collections.abc import Sequence

from msgspec.structs import replace

from spanloom_gateway.core.demand import Demand, host_resources, worker_sizes
from spanloom_gateway.core.elasticity import resized, sizes_of, sizes_to_try
from spanloom_gateway.core.placement.search import has_room
from spanloom_gateway.core.slices.book import Slice
from spanloom_gateway.core.slices.pool import seats_of
from spanloom_gateway.core.topology.federation import Federation
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.job import JobSpec


def why_never_in(own: Slice, spec: JobSpec, demand: Demand) -> Reason | None:
    """Why the slice, as it is, could not hold the job even if it were idle."""
    sizes, outer = sizes_of(spec), own.job.spec
    if sizes[0] > outer.gpus:
        return Reason(
            "larger_than_slice", f"gpus: it needs {sizes[0]}, and slice {outer.name} has {outer.gpus}"
        )
    if outer.preemptible and not spec.preemptible:
        return Reason(
            "outside_floor", f"preemptible: false needs a slice that has it too, unlike {outer.name}"
        )
    if spec.exclusive and not outer.exclusive:
        return Reason("never_fits_slice", f"exclusive: it needs a slice that has it too, unlike {outer.name}")
    if own.is_open and own.ground and own.ground.gpus == outer.gpus and not demands_in(own, demand, sizes):
        counts = sorted((gpus.bit_count() for gpus in seats_of(own.ground.placement).values()), reverse=True)
        shown = ", ".join(map(str, counts[:8])) + (", ..." if counts[8:] else "")
        return Reason(
            "never_fits_slice",
            f"slice {outer.name} could not hold it even if idle: its nodes have {shown} "
            f"{own.ground.placement.model} GPUs. Check its workers, groups, bounds and `per_worker`",
        )
    return None


def demands_in(own: Slice, demand: Demand, sizes: Sequence[int]) -> list[Demand]:
    """The job at each size that the open slice could hold were it idle, largest first."""
    assert own.ground is not None
    own.pool.fit_to(own.ground.placement, host_resources(own.job.spec))
    idle = own.pool.idle
    unshunned = replace(demand, excluded_clusters=(), excluded_nodes=())
    excluded_nodes = tuple(node for node in demand.excluded_nodes if node[0] in idle.clusters)
    return [
        replace(shaped, excluded_clusters=demand.excluded_clusters, excluded_nodes=excluded_nodes)
        for gpus in sizes_to_try(sizes, 0, own.ground.gpus)
        for shaped in idle.cached(_best_shape, resized(unshunned, gpus))
    ]


def _best_shape(idle: Federation, demand: Demand) -> list[Demand]:
    """One cluster if it can be, and then the fewest workers. Empty if nothing fits."""
    sizes = [demand.gpus_per_worker]
    if demand.gpus and demand.gpus_per_worker is None:
        sizes = [*worker_sizes(demand, max(kind.gpus for kind in idle.node_types()))]
    for within in ("cluster", "region") if demand.within is None else (demand.within,):
        for size in sizes:
            if has_room(idle, shaped := replace(demand, gpus_per_worker=size, within=within)):
                return [shaped]
    return []
