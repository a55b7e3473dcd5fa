"""The spec with which a job that has ended is submitted again."""

from collections.abc import Iterator

from msgspec.structs import replace

from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.core.queries.visibility import Reader
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.services import as_service
from spanloom_schemas.api.jobs import Resubmission
from spanloom_schemas.spec.job import JobSpec


def spec_to_resubmit(
    state: RegionState, job: Job, asked: Resubmission, actor: str, reader: Reader
) -> JobSpec:
    """Returns the job's spec as it last was, with what is asked for. Raises RefusedError."""
    service, name = as_service(job), job.spec.name
    spec = service.spec if service else job.spec
    if replica := job.membership.replica:
        raise RefusedError("conflict", f"{name} is a replica; resubmit its service, {replica.service}")
    if job.array_id:  # alone, it would run without its index
        raise RefusedError("conflict", f"{name} is part of an array; resubmit that, {job.array_id}")
    if job.outcome is None or job.attempt is not None:
        raise RefusedError("conflict", f"job {name} has not ended; wait for it, or cancel it first")
    # A service's values may since have been set by someone else.
    is_own = actor == job.submission.actor and spec.private_values == job.submission.spec.private_values
    if any(spec.private_values) and not (is_own or reader.sees_all):
        who = "an admin" if actor == job.submission.actor else f"{job.submission.actor} or an admin"
        raise RefusedError("forbidden", f"the program of {name} is private, so only {who} may resubmit it")
    return replace(
        spec,
        tenant=job.tenant,
        after=tuple(_after_again(state, job, actor)),
        priority=job.priority if asked.priority is None else asked.priority,
        time_limit_s=spec.time_limit_s if asked.time_limit_s is None else asked.time_limit_s or None,
    )


def _after_again(state: RegionState, job: Job, actor: str) -> Iterator[str]:
    """Names a job that did not succeed, to find its resubmission. Drops a forgotten success."""
    were_met = not (job.dependencies and job.dependencies.awaited)
    for reference in job.spec.after:
        if (named := state.jobs.get(reference)) and named.tenant == job.tenant:
            has_failed = named.outcome in ("failed", "cancelled")
            yield _latest(state, job, named.spec.name, actor) if has_failed else reference
        elif state.jobs.newest_named(job.tenant, reference, actor):
            yield _latest(state, job, reference, actor)
        elif not were_met:
            yield reference


def _latest(state: RegionState, job: Job, name: str, actor: str) -> str:
    """Returns the name or, if to this actor it means a job older than the one that was meant, an id."""
    own, owners = (state.jobs.newest_named(job.tenant, name, each) for each in (actor, job.submission.actor))
    awaited = filter(None, map(state.jobs.get, job.submission.after))
    meant = filter(None, (own, owners, *(each for each in awaited if each.spec.name == name)))
    latest = max(meant, key=lambda each: each.number)
    return name if latest is own else latest.id
