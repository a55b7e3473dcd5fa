"""Checks a job's keys against each other, whatever the region holds."""

from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.core.demand import DIMENSIONS, parallel_sizes, replica_gpus, worker_gpus
from spanloom_gateway.core.elasticity import divisors, sizes_of
from spanloom_schemas.errors import count
from spanloom_schemas.spec.job import MAX_WORKERS, JobSpec, Parallelism

_MAX_WORKER_SIZES = 16  # each takes an index and a search of its own
_DATA_PARALLEL = Parallelism()  # which suits any size


def check_job(spec: JobSpec) -> None:
    """Raises RefusedError if the job's keys contradict each other."""
    if spec.worker_sets:
        _check_worker_sets(spec)
    else:
        _check_workers(spec)
    if spec.parallelism != _DATA_PARALLEL:
        _check_parallelism(spec)
        _check_order(spec)
    if spec.min_gpus or spec.sizes:
        _check_elastic_sizes(spec)
    _check_roles(spec)
    _check_interactive(spec)
    if spec.model and spec.model.expert_parameters > spec.model.parameters:
        raise invalid_job(
            "model.expert_parameters", f"they are part of its {spec.model.parameters} `parameters`"
        )
    if spec.progress_timeout_s is not None and spec.kind != "job":
        raise invalid_job("progress_timeout_s", f"a {spec.kind} makes no progress of its own")
    if spec.local_nics and not spec.gpus:
        raise invalid_job("local_nics", "a job with no GPUs has no path from a GPU to a NIC")


def invalid_job(key: str, message: str) -> RefusedError:
    return RefusedError("invalid_job", f"{key}: {message}")


def _nearest_divisors(number: int, wanted: int) -> str:
    found = divisors(number)
    below, above = [n for n in found if n < wanted], [n for n in found if n > wanted]
    return " or ".join(map(str, below[-1:] + above[:1]))


def _check_workers(spec: JobSpec) -> None:
    gpus, size, workers = spec.gpus, spec.gpus_per_worker, spec.workers
    if not gpus and size:
        raise invalid_job("gpus_per_worker", "a job with no GPUs is sized by `workers`")
    for key, factor in (("gpus_per_worker", size), ("workers", workers)):
        if gpus and factor and gpus % factor:
            raise invalid_job(
                key,
                f"{factor} does not divide {count(gpus, 'GPU')} evenly; "
                f"try {_nearest_divisors(gpus, factor)}",
            )
    if size and workers and size * workers != gpus:
        raise invalid_job(
            "workers",
            f"{count(workers, 'worker')} of {count(size, 'GPU')} "
            f"would have {size * workers:,}, but `gpus` is {gpus:,}",
        )
    if (total := workers or (gpus // size if size else 1)) > MAX_WORKERS:
        raise invalid_job("workers", f"{total} workers are more than the limit of {MAX_WORKERS}")


def _check_worker_sets(spec: JobSpec) -> None:
    sets = spec.worker_sets
    gpus, workers = (
        sum(each.workers * each.gpus_per_worker for each in sets),
        sum(each.workers for each in sets),
    )
    for key, stated, total in (("gpus", spec.gpus, gpus), ("workers", spec.workers, workers)):
        if stated != total:
            raise invalid_job(key, f"its roles have {total} in all, not {stated}")
    if workers > MAX_WORKERS:
        raise invalid_job("workers", f"{workers} workers are more than the limit of {MAX_WORKERS}")
    if (sizes := len({(each.gpus_per_worker, each.per_worker) for each in sets})) > _MAX_WORKER_SIZES:
        raise invalid_job("roles", f"{sizes} sizes of worker are more than the limit of {_MAX_WORKER_SIZES}")
    if spec.min_gpus or spec.sizes:
        key = "min_gpus" if spec.min_gpus else "sizes"
        raise invalid_job(key, "a job whose roles have their own sizes cannot be elastic")
    if spec.slice or spec.kind == "slice":
        raise invalid_job("slice", "a slice's workers, and those of the jobs in it, must be equal")
    if len({each.gpus_per_worker for each in sets} - {0}) > 1:
        for key, default in (("parallelism", _DATA_PARALLEL), ("model", None), ("groups_within", {})):
            if getattr(spec, key) != default:
                raise invalid_job(key, "it needs the same `gpus_per_worker` in every role that has GPUs")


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
        raise invalid_job(
            "parallelism",
            f"{written} = {replica} does not divide {ranks} {unit}; try {counts} {unit}{others}",
        )
    if shape.data is not None and replica * shape.data != ranks:
        product = replica * shape.data
        raise invalid_job(
            "parallelism",
            f"{written} x data {shape.data} = {product}, not {ranks} {unit}; "
            f"try data {ranks // replica}, or {product} {unit}",
        )


def _check_order(spec: JobSpec) -> None:
    order = spec.parallelism.order
    complete = [name for name, size in parallel_sizes(spec, spec.gpus) if size > 1 or name in order]
    if order and list(order) != complete:
        raise invalid_job(
            "parallelism.order", f"it must name each dimension in use once; try [{', '.join(complete)}]"
        )


def _check_elastic_sizes(spec: JobSpec) -> None:
    step = replica_gpus(spec)
    sizes = {"min_gpus": [spec.min_gpus] if spec.min_gpus else [], "sizes": list(spec.sizes or ())}
    for key, size in ((key, size) for key, listed in sizes.items() for size in listed):
        if size > spec.gpus:
            raise invalid_job(key, f"{size} is more than the job's {count(spec.gpus, 'GPU')}")
        if size % step:
            raise invalid_job(
                key, f"{size} is not a whole number of data-parallel replicas, of {step} GPUs each"
            )
        if size % (spec.gpus_per_worker or 1):
            raise invalid_job(
                key, f"{size} is not a whole number of workers, of {spec.gpus_per_worker} GPUs each"
            )
    if spec.sizes and spec.gpus not in spec.sizes:
        raise invalid_job("sizes", f"they must include the job's full size, {spec.gpus}")


def _check_interactive(spec: JobSpec) -> None:
    if spec.interactive and (spec.kind != "job" or spec.array):
        raise invalid_job("interactive", "a service, a slice or an array cannot have one shell")
    if spec.interactive and spec.within == "region":
        raise invalid_job("within", "an interactive job runs in one cluster")


def _check_roles(spec: JobSpec) -> None:
    if not spec.roles:
        return
    if spec.template or any(override.template for override in spec.per_cluster.values()):
        raise invalid_job("roles", "each role has its own template, so the job cannot have one")
    if any(role.ends_job for role in spec.roles):
        if spec.kind == "service":
            raise invalid_job("roles", "a service runs until it is cancelled, so no role has `ends_job`")
        if spec.within == "region":
            raise invalid_job("within", "a job in which a role has `ends_job` runs in one cluster")
    if spec.worker_sets:
        return
    if [role.workers is None for role in spec.roles] != [False] * (len(spec.roles) - 1) + [True]:
        raise invalid_job("roles", "each needs `workers`, except the last, which has the rest")
    size = worker_gpus(spec)
    if size and spec.min_gpus and any(gpus % size for gpus in spec.sizes or ()):
        raise invalid_job(
            "sizes", f"with `roles`, each must be a whole number of workers, of {size} GPUs each"
        )
    fewest = sizes_of(spec)[0] // size if size else spec.workers or 1
    if fewest <= (counted := sum(role.workers or 0 for role in spec.roles)):
        raise invalid_job(
            "roles", f"they need more than {count(counted, 'worker')}: see `workers` or `gpus_per_worker`"
        )
