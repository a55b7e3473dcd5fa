"""The limits on one job's numbers, and on what one tenant may keep in the gateway. docs/limits.md lists them.

They are checked at admission and not by the schema, because a stored job must always decode.
"""

from operator import attrgetter

from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.core.decide.validation import invalid_job
from spanloom_gateway.core.state.accounts import Account
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.tables import memory_bytes
from spanloom_schemas.errors import count
from spanloom_schemas.spec.job import JobSpec

_MAX_GPUS = 2**22
_MAX_MODEL_SIZES = {
    "layers": 2**16,
    "hidden": 2**24,
    "sequence": 2**30,
    "global_batch": 2**24,
    "micro_batch": 2**24,
    "experts_per_token": 2**16,
}
_MAX_VARIABLES = 2048
_MAX_LENGTHS = {
    **dict.fromkeys(("sizes", "clusters", "storage", "roles", "per_cluster", "worker_sets"), 1024),
    "accelerator.models": 1024,
    "after": 256,
    "command": 16_384,
    "env": _MAX_VARIABLES,
}
_lists_of = attrgetter(*_MAX_LENGTHS)
_MAX_COPIES_MIB = 64  # each copy's program is sent to its edge
_MAX_TENANT_MIB = 512
_MAX_BUCKETS = 10_000  # each round sorts them
_MAX_OF_A_KIND = 4096  # slices, or services. Each of their tenant's submissions looks at them all.


def check_numbers(spec: JobSpec) -> None:
    """Raises RefusedError for a number or a list that is too large. Run it before any other check."""
    _check_number("gpus", spec.gpus, _MAX_GPUS)
    for key, limit in _MAX_MODEL_SIZES.items() if spec.model else ():
        _check_number(f"model.{key}", getattr(spec.model, key) or 0, limit)
    for key, entries in zip(_MAX_LENGTHS, _lists_of(spec), strict=True):
        if entries:
            _check_length(key, len(entries), _MAX_LENGTHS[key])
    for cluster, override in spec.per_cluster.items():
        _check_length(f"per_cluster.{cluster}.env", len(override.env), _MAX_VARIABLES)


def _check_number(key: str, number: int, limit: int) -> None:
    if number > limit:
        raise invalid_job(key, f"{number:,} is more than the limit of {limit:,}")


def _check_length(key: str, length: int, limit: int) -> None:
    if length > limit:
        raise invalid_job(key, f"its {length:,} entries are more than the limit of {limit:,}")


def check_copies(spec: JobSpec, key: str, copies: int) -> None:
    """Refuses an array or a service whose copies of its spec are together too large."""
    if copies > 1 and (size_mib := copies * memory_bytes(spec) >> 20) > _MAX_COPIES_MIB:
        raise invalid_job(
            key,
            f"{copies:,} copies of this job take {size_mib:,} MiB, and the limit is {_MAX_COPIES_MIB}; "
            "move long values from `env`, `command` and `template` to a file or a secret",
        )


def check_tenant_has_room(state: RegionState, account: Account, spec: JobSpec) -> None:
    """Refuses one more job for a tenant that has too many, or too large ones, already."""
    tenant, limit = account.path, state.config.policy.most_waiting_jobs
    if (idle := state.count_not_started(account)) + (spec.array or 1) > limit:
        raise RefusedError(
            "too_many_waiting",
            f"{tenant} has {count(idle, 'job')} waiting or suspended, and the policy's limit is {limit:,}",
        )
    check_memory(state, tenant)
    check_buckets(state, account)
    others = (state.slices if spec.kind == "slice" else state.services).by_tenant.get(tenant, ())
    if spec.kind != "job" and len(others) >= _MAX_OF_A_KIND:
        raise RefusedError(
            "too_many_waiting",
            f"{tenant} has {_MAX_OF_A_KIND:,} {spec.kind}s, which is the limit; cancel some",
        )


def check_memory(state: RegionState, tenant: str) -> None:
    if state.jobs.unfinished_bytes[tenant] >> 20 >= _MAX_TENANT_MIB:
        raise RefusedError(
            "too_many_waiting",
            f"{tenant}'s unfinished jobs take {_MAX_TENANT_MIB} MiB in the gateway, which is the limit; "
            "cancel some, or wait until some end",
        )


def check_buckets(state: RegionState, account: Account) -> None:
    """Refuses what may add a shape. Dormant jobs count, so that their return needs no check."""
    buckets = len(state.queue.by_leaf.get(account, ()))
    buckets += len(state.dormant.buckets_by_tenant.get(account.path, ()))
    for slice_ in state.slices.by_tenant.get(account.path, ()):
        buckets += len(slice_.queue.by_leaf.get(account, ()))
    if buckets >= _MAX_BUCKETS:
        raise RefusedError(
            "too_many_waiting",
            f"{account.path}'s waiting and suspended jobs have {_MAX_BUCKETS:,} different shapes and "
            "priorities, which is the limit; cancel some, or wait until some start",
        )
