"""What makes a job wrong in itself, whatever the region holds."""

from math import isqrt

from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.core.demand import DIMENSIONS, parallel_sizes, replica_gpus
from spanloom_gateway.core.services.rules import check_service
from spanloom_schemas.spec.job import MAX_WORKERS, JobSpec

_PLAIN = JobSpec("", 0)
_ONLY_FOR_SLICES = ("lifetime_s", "idle_timeout_s")
_NOT_FOR_SLICES = (
    *("slice", "array", "workers", "sizes", "parallelism", "groups_within", "model", "local_nics"),
    *("time_limit_s", "lost_after_s", "image", "command", "env", "template", "roles", "per_cluster"),
)


def check_job(spec: JobSpec) -> None:
    _check_slice(spec)
    check_service(spec)
    _check_workers(spec)
    _check_parallelism(spec)
    _check_order(spec)
    _check_elastic_sizes(spec)
    _check_roles(spec)
    if spec.model and spec.model.expert_parameters > spec.model.parameters:
        raise _invalid(
            "model.expert_parameters", f"they are part of its {spec.model.parameters} `parameters`"
        )
    if spec.local_nics and not spec.gpus:
        raise _invalid("local_nics", "a job with no GPUs has no path from a GPU to a NIC")


def _invalid(key: str, message: str) -> RefusedError:
    return RefusedError("invalid_job", f"{key}: {message}")


def _nearest_divisors(number: int, wanted: int) -> str:
    small = [factor for factor in range(1, isqrt(number) + 1) if number % factor == 0]
    divisors = sorted({*small, *(number // factor for factor in small)})
    below, above = [each for each in divisors if each < wanted], [each for each in divisors if each > wanted]
    return " or ".join(map(str, below[-1:] + above[:1]))


def _check_slice(spec: JobSpec) -> None:
    is_slice = spec.kind == "slice"
    for key in _NOT_FOR_SLICES if is_slice else _ONLY_FOR_SLICES:
        if getattr(spec, key) != getattr(_PLAIN, key):
            raise _invalid(key, "it is for the jobs in a slice" if is_slice else "only a slice has this")
    if is_slice and not spec.gpus:
        raise _invalid("gpus", "a slice holds at least one")
    if is_slice and spec.gpus > MAX_WORKERS and not spec.gpus_per_worker:
        raise _invalid("gpus_per_worker", f"a slice of more than {MAX_WORKERS} GPUs needs it, such as 8")
    if spec.kind == "service" and (spec.slice or spec.array):
        raise _invalid("slice" if spec.slice else "array", "a service cannot have this")


def _check_workers(spec: JobSpec) -> None:
    gpus, each, workers = spec.gpus, spec.gpus_per_worker, spec.workers
    if not gpus and each:
        raise _invalid("gpus_per_worker", "a job with no GPUs is sized by `workers`")
    for key, factor in (("gpus_per_worker", each), ("workers", workers)):
        if gpus and factor and gpus % factor:
            raise _invalid(
                key, f"{factor} does not divide {gpus} GPUs evenly; try {_nearest_divisors(gpus, factor)}"
            )
    if each and workers and each * workers != gpus:
        raise _invalid("workers", f"{workers} workers of {each} GPUs make {each * workers} GPUs, not {gpus}")
    if (count := workers or (gpus // each if each else 1)) > MAX_WORKERS:
        raise _invalid("workers", f"{count} workers are more than the limit of {MAX_WORKERS}")


def _check_parallelism(spec: JobSpec) -> None:
    shape = spec.parallelism
    ranks, unit = (spec.gpus, "GPUs") if spec.gpus else (spec.workers or 1, "workers")
    replica = replica_gpus(spec)
    named = (name for name in DIMENSIONS if name != "data")
    stated = {name: size for name in named if (size := getattr(shape, name)) > 1} or {"tensor": 1}
    written = " x ".join(f"{name} {size}" for name, size in stated.items())
    if ranks % replica:
        below = ranks - ranks % replica
        counts = " or ".join(str(count) for count in (below, below + replica) if count)
        others = "".join(
            f", or {name} {_nearest_divisors(ranks * size // replica, size)}"
            for name, size in stated.items()
            if ranks % (replica // size) == 0
        )
        raise _invalid(
            "parallelism",
            f"{written} = {replica} does not divide {ranks} {unit}; try {counts} {unit}{others}",
        )
    if shape.data is not None and replica * shape.data != ranks:
        product = replica * shape.data
        raise _invalid(
            "parallelism",
            f"{written} x data {shape.data} = {product}, not {ranks} {unit}; "
            f"try data {ranks // replica}, or {product} {unit}",
        )


def _check_order(spec: JobSpec) -> None:
    order = spec.parallelism.order
    complete = [name for name, size in parallel_sizes(spec, spec.gpus) if size > 1 or name in order]
    if order and list(order) != complete:
        raise _invalid(
            "parallelism.order", f"it must name each dimension in use once; try [{', '.join(complete)}]"
        )


def _check_elastic_sizes(spec: JobSpec) -> None:
    step = replica_gpus(spec)
    sizes = {"min_gpus": [spec.min_gpus] if spec.min_gpus else [], "sizes": list(spec.sizes or ())}
    for key, size in ((key, size) for key, own in sizes.items() for size in own):
        if size > spec.gpus:
            raise _invalid(key, f"{size} is more than the job's {spec.gpus} GPUs")
        if size % step:
            raise _invalid(
                key, f"{size} is not a whole number of data-parallel replicas, of {step} GPUs each"
            )
        if size % (spec.gpus_per_worker or 1):
            raise _invalid(
                key, f"{size} is not a whole number of workers, of {spec.gpus_per_worker} GPUs each"
            )
    if spec.sizes and spec.gpus not in spec.sizes:
        raise _invalid("sizes", f"they must include the job's full size, {spec.gpus}")


def _check_roles(spec: JobSpec) -> None:
    if not spec.roles:
        return
    if spec.template or any(override.template for override in spec.per_cluster.values()):
        raise _invalid("roles", "each role has its own template, so the job cannot have one")
    if [role.workers is None for role in spec.roles] != [False] * (len(spec.roles) - 1) + [True]:
        raise _invalid("roles", "each needs `workers`, except the last, which has the rest")
    each = spec.gpus_per_worker or (spec.gpus // spec.workers if spec.workers else 0)
    fewest = (spec.min_gpus or spec.gpus) // each if each else spec.workers or 1
    if fewest <= (counted := sum(role.workers or 0 for role in spec.roles)):
        raise _invalid("roles", f"they need more than {counted} workers: see `workers` or `gpus_per_worker`")
