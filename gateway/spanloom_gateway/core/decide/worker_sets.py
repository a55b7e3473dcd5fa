"""Works out how many workers each role has and how large they are, in a job whose workers differ."""

from spanloom_gateway.core.decide.validation import invalid_job
from spanloom_schemas.spec.job import JobSpec, WorkerSet


def worker_sets_of(spec: JobSpec) -> tuple[WorkerSet, ...]:
    """Returns a set for each role, or none unless some role has its own size. Raises RefusedError."""
    if not any(role.has_own_size for role in spec.roles):
        return ()
    sizes = [
        spec.gpus_per_worker if role.gpus_per_worker is None else role.gpus_per_worker for role in spec.roles
    ]
    counts = [role.workers or 0 for role in spec.roles]
    if not all(counts[:-1]):
        raise invalid_job("roles", "each needs `workers`, except the last, which has the rest")
    counts[-1] = counts[-1] or _workers_left(spec, counts, sizes)
    share = _equal_share(spec, counts, sizes)
    return tuple(
        WorkerSet(count, share if size is None else size, role.per_worker or spec.per_worker)
        for role, count, size in zip(spec.roles, counts, sizes, strict=True)
    )


def _gpus_left(spec: JobSpec, counts: list[int], sizes: list[int | None]) -> int:
    return spec.gpus - sum(count * (size or 0) for count, size in zip(counts, sizes, strict=True))


def _workers_left(spec: JobSpec, counts: list[int], sizes: list[int | None]) -> int:
    if spec.workers:
        left, key = spec.workers - sum(counts), "workers"
    elif sizes[-1] and None not in sizes:
        left, key = _gpus_left(spec, counts, sizes) // sizes[-1], "gpus"
    else:
        raise invalid_job("roles", "the last role's workers cannot be counted from `gpus`; give it `workers`")
    if left < 1:
        raise invalid_job(key, "the other roles leave too few for the last; this is the total of all roles")
    return left


def _equal_share(spec: JobSpec, counts: list[int], sizes: list[int | None]) -> int:
    """Returns the GPUs of each worker whose size is stated nowhere. Validation checks that they add up."""
    unsized = sum(count for count, size in zip(counts, sizes, strict=True) if size is None)
    return max(_gpus_left(spec, counts, sizes), 0) // (unsized or 1)
