"""Decides what users ask of jobs: submit, change and cancel. A refusal changes nothing."""

from spanloom_gateway.core.commands import Cancel, Change, Fail, RefusedError, Submit
from spanloom_gateway.core.decide import limits
from spanloom_gateway.core.decide.admission import ResolvedJob, resolve, why_never
from spanloom_gateway.core.decide.completion import completed
from spanloom_gateway.core.decide.containment import failure
from spanloom_gateway.core.decide.dependencies import awaited_ids
from spanloom_gateway.core.decide.handlers.time_limits import check_time_limit
from spanloom_gateway.core.decide.services import rules as service_rules
from spanloom_gateway.core.decide.slices import rules as slice_rules
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.slices import Slice
from spanloom_schemas.log.decisions import Decision, JobCancelled, JobChanged, JobSubmitted
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.job import JobSpec


def check_submission(state: RegionState, spec: JobSpec) -> tuple[ResolvedJob, Slice | None]:
    """Returns the job as the region reads it, and the slice that it names. Raises RefusedError."""
    limits.check_numbers(spec)
    limits.check_copies(spec, "array", spec.array or 1)
    slice_rules.check_spec(spec)
    service_rules.check_spec(spec)
    resolved = resolve(state, completed(state, spec))
    return resolved, slice_rules.find_slice(state, resolved.account.path, spec.slice) if spec.slice else None


def why_never_admitted(
    state: RegionState, spec: JobSpec, resolved: ResolvedJob, slice_: Slice | None
) -> Reason | None:
    workers, limit = resolved.demand.workers or 0, state.max_gpuless_workers(slice_)
    if workers > limit and state.clusters.keys() >= set(state.config.clusters):
        message = f"workers: {workers:,} with no GPUs are more than the {limit:,} that a tenant may run here"
        return Reason("too_many_workers", message)
    if slice_ is not None:
        return slice_rules.why_never_in(slice_, spec, resolved.demand)
    return why_never(state, resolved.account, spec, resolved.demand)


def submit(state: RegionState, command: Submit, now_s: float) -> list[Decision]:
    key = command.request_key
    if key is not None and (command.actor, key) in state.jobs.request_keys:
        return []
    if command.job in state.jobs:
        raise RefusedError("conflict", f"the id {command.job!r} is taken")
    resolved, slice_ = check_submission(state, command.spec)
    spec, tenant = resolved.spec, resolved.account.path
    service_rules.check_new(state, spec, tenant)
    limits.check_tenant_has_room(state, resolved.account, spec)
    slice_rules.check_name_is_free(state, spec, tenant)
    if reason := why_never_admitted(state, spec, resolved, slice_):
        raise RefusedError(reason.code, reason.message)
    slice_id = slice_.job.id if slice_ else None
    after = awaited_ids(state, spec, tenant, command.actor) if spec.after else ()
    return [
        JobSubmitted(
            now_s, command.actor, command.job, spec, tenant, resolved.vendor, key, slice=slice_id, after=after
        )
    ]


def change(state: RegionState, command: Change, now_s: float) -> list[Decision]:
    job, asked = state.job(command.job), command.change
    if job.outcome is not None:
        raise RefusedError("conflict", f"job {job.spec.name} has already ended: {job.outcome}")
    if asked.gpus is not None:
        slice_rules.check_resize(state, job, asked.gpus)
    if asked.time_limit_s is not None:
        check_time_limit(state, job, asked.time_limit_s, now_s)
    is_reshaped = job.attempt is None and (asked.time_limit_s, asked.gpus) != (None, None)
    if is_reshaped or asked.priority not in (None, job.priority):
        limits.check_buckets(state, state.accounts[job.tenant])
    events = service_rules.change_service(state, job, command, now_s)
    settings = (asked.priority, asked.suspended, asked.gpus, asked.time_limit_s)
    if all(setting is None for setting in settings):
        return events
    # Recorded even if it changes nothing now: an earlier command of the same record may have.
    return [*events, JobChanged(now_s, command.actor, job.id, *settings)]


def cancel(state: RegionState, command: Cancel, now_s: float) -> list[Decision]:
    job = state.job(command.job)
    if job.outcome in ("succeeded", "failed"):
        raise RefusedError("conflict", f"job {job.spec.name} has already ended: {job.outcome}")
    return [] if job.outcome else [JobCancelled(now_s, command.actor, job.id)]


def fail(state: RegionState, command: Fail, now_s: float) -> list[Decision]:
    job = state.job(command.job)
    return [] if job.outcome else failure(state, job, now_s)
