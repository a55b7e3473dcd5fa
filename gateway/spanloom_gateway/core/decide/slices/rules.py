"""What a slice, a resize and a job for a slice must satisfy. Each check raises RefusedError."""

from msgspec.structs import replace

from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.core.decide.admission import resolve, why_never
from spanloom_gateway.core.decide.limits import check_numbers
from spanloom_gateway.core.decide.slices.jobs import demands_in
from spanloom_gateway.core.decide.validation import invalid_job
from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.elasticity import sizes_of
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.slice_pool import gpu_masks
from spanloom_gateway.core.state.slices import Slice, as_slice, resized_spec
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.job import MAX_WORKERS, JobSpec

_DEFAULTS = JobSpec("", 0)
_ONLY_FOR_SLICES = ("lifetime_s", "idle_timeout_s")
_NOT_FOR_SLICES = (
    *("slice", "array", "workers", "sizes", "parallelism", "groups_within", "model", "local_nics"),
    *("after", "time_limit_s", "lost_after_s", "image", "command", "env", "template", "roles", "per_cluster"),
)


def check_spec(spec: JobSpec) -> None:
    is_slice = spec.kind == "slice"
    for key in _NOT_FOR_SLICES if is_slice else _ONLY_FOR_SLICES:
        if getattr(spec, key) != getattr(_DEFAULTS, key):
            raise invalid_job(
                key,
                "a slice cannot have this; set it on the jobs in the slice"
                if is_slice
                else "only a slice has this; add `kind: slice`",
            )
    if is_slice and not spec.gpus:
        raise invalid_job("gpus", "a slice holds at least one GPU")
    if is_slice and spec.gpus > MAX_WORKERS and not spec.gpus_per_worker:
        raise invalid_job("gpus_per_worker", f"a slice of more than {MAX_WORKERS} GPUs needs it, such as 8")


def check_name_is_free(state: RegionState, spec: JobSpec, tenant: str) -> None:
    if spec.kind == "slice" and state.slices.named(tenant, spec.name):
        raise RefusedError(
            "conflict",
            f"name: {tenant} already has a slice called {spec.name}; resize it, or choose another name",
        )


def check_resize(state: RegionState, job: Job, gpus: int) -> None:
    """Checks that the new size is one at which the slice could have been created."""
    if as_slice(job) is None:
        raise RefusedError("not_a_slice", "gpus: only a slice can be resized")
    spec = replace(resized_spec(job, gpus), tenant=job.tenant)
    check_numbers(spec)
    check_spec(spec)
    resolved = resolve(state, spec)
    if reason := why_never(state, resolved.account, spec, replace(resolved.demand, models=job.demand.models)):
        raise RefusedError(reason.code, reason.message)


def find_slice(state: RegionState, tenant: str, name: str) -> Slice:
    """Returns the tenant's slice. Another tenant's is refused as a missing one is, to hide its name."""
    if slice_ := state.slices.named(tenant, name):
        return slice_
    known = [slice_.job.spec.name for slice_ in state.slices.by_tenant.get(tenant, ())]
    hint = f"its own are {', '.join(known[:10])}" if known else "it has none"
    raise RefusedError("unknown_slice", f"slice: tenant {tenant} has no slice {name!r}; {hint}")


def why_never_in(slice_: Slice, spec: JobSpec, demand: Demand) -> Reason | None:
    """Returns why the slice, as it is, could not hold the job even if it were idle."""
    sizes, host, backing = sizes_of(spec), slice_.job.spec, slice_.backing
    if sizes[0] > host.gpus:
        return Reason(
            "larger_than_slice", f"gpus: it needs {sizes[0]}, and slice {host.name} has {host.gpus}"
        )
    if host.preemptible and not spec.preemptible:
        return Reason(
            "outside_floor", f"preemptible: false needs a slice that has it too, unlike {host.name}"
        )
    if spec.exclusive and not host.exclusive:
        return Reason("never_fits_slice", f"exclusive: it needs a slice that has it too, unlike {host.name}")
    if slice_.is_open and backing and backing.gpus == host.gpus and not demands_in(slice_, demand, sizes):
        counts = sorted((gpus.bit_count() for gpus in gpu_masks(backing.placement).values()), reverse=True)
        shown = ", ".join(map(str, counts[:8])) + (", ..." if counts[8:] else "")
        return Reason(
            "never_fits_slice",
            f"slice {host.name} could not hold it even if idle: its nodes have {shown} "
            f"{backing.placement.model} GPUs. Check its workers, groups, bounds and `per_worker`",
        )
    return None
