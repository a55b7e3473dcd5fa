"""Events about a job as a whole."""

from typing import Literal

from msgspec.structs import replace

from spanloom_gateway.core.demand import Demand, demand_of
from spanloom_gateway.core.elasticity import sizes_of
from spanloom_gateway.core.evolve import gangs
from spanloom_gateway.core.job import Array, Job
from spanloom_gateway.core.slices.book import Slice, as_gang, resized_spec
from spanloom_gateway.core.slices.pool import Pool
from spanloom_gateway.core.state import RegionState
from spanloom_schemas.log.decisions import (
    BackOffEnded,
    JobBackedOff,
    JobCancelled,
    JobChanged,
    JobFailed,
    JobReserved,
    JobSubmitted,
    JobSucceeded,
    ReservationLapsed,
)
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.log.services import Service
from spanloom_schemas.spec.job import JobSpec

_SERVICE_ENDED = Reason("service_ended", "its service has ended")
_SLICE_ENDED = Reason("slice_ended", "its slice has ended")


def renew_demand(state: RegionState, job: Job) -> None:
    """After a change to the region's configuration, or to the job's back-off."""
    demand = _demand(state, job.submission, job.spec)
    if job.runs and job.spec.gpus:
        demand = gangs.on_one_model(demand, job.runs[0].placement.model)
    if job.back_off is not None:
        demand = replace(demand, excluded_clusters=job.back_off.clusters, excluded_nodes=job.back_off.nodes)
    job.demand = demand
    state.file(job)


def _demand(state: RegionState, submission: JobSubmitted, spec: JobSpec) -> Demand:
    account = state.accounts.get(submission.tenant)  # a job that has ended may have outlived its tenant
    clusters = account.clusters if account else ()
    return demand_of(as_gang(spec), submission.vendor, clusters, state.config, submission.tenant)


def new_job(state: RegionState, submission: JobSubmitted, number: int) -> Job:
    job = Job.submitted(submission, number, _demand(state, submission, submission.spec))
    if job.spec.kind == "slice":
        job.as_slice, job.sizes = Slice(job, Pool(state.federation)), sizes_of(as_gang(job.spec))
    if job.spec.kind == "service":
        job.as_service = Service(job.spec, {1: job.spec})
    if job.spec.array is not None:
        job.as_array = Array(job)
    if submission.slice is not None and submission.slice in state.jobs:
        job.in_slice = state.jobs[submission.slice].as_slice
    state.add(job)
    return job


def enrol(job: Job) -> None:
    """In its slice and its array, until it ends."""
    if job.in_slice is not None:
        job.in_slice.members[job] = None
    if job.in_array is not None:
        job.in_array[0].unfinished[job] = None


def resize(job: Job, gpus: int) -> None:
    job.spec = resized_spec(job, gpus)
    job.sizes = sizes_of(as_gang(job.spec))


def submitted(state: RegionState, event: JobSubmitted) -> None:
    first = None if event.request_key is None else state.request_keys.get((event.actor, event.request_key))
    # A job that has ended is no twin from the same record: the writer had forgotten it, and its key.
    if first is not None and state.jobs[first].outcome is None:
        return
    state.forget_finished()
    job = admit(state, event)
    if (array := job.as_array) is not None:
        for index in range(event.spec.array or 0):
            spec = replace(event.spec, name=f"{event.spec.name}-{index}", array=None)
            admit(state, replace(event, job=f"{job.id}-{index}", spec=spec, request_key=None), (array, index))
    if (own := job.in_slice) is not None:
        state.file(own.job)  # it is no longer idle
    if event.slice is not None and (own is None or own.job.outcome is not None):  # earlier in this record
        for each in (job, *(array.unfinished if array else ())):
            _cancel(state, each, _SLICE_ENDED)


def admit(state: RegionState, event: JobSubmitted, in_array: tuple[Array, int] | None = None) -> Job:
    job = new_job(state, event, state.submissions)
    state.submissions += 1
    job.in_array = in_array
    enrol(job)
    state.file(job)
    return job


def changed(state: RegionState, event: JobChanged) -> None:
    if job := state.jobs.get(event.job):  # or else it ended, and was forgotten, earlier in the same record
        for each in (job, *(job.as_array.unfinished if job.as_array else job.replicas)):
            _change(state, each, event)


def _change(state: RegionState, job: Job, event: JobChanged) -> None:
    if event.gpus is not None:
        resize(job, event.gpus)
        renew_demand(state, job)
        state.tenancy.unsettle_all()
    if event.priority is not None:
        kept = [attempt for attempt in (job.attempt, job.successor) if attempt and attempt.is_kept]
        for attempt in kept:  # the tenancy files gangs by their priority
            state.tenancy.leave(attempt)
        job.priority = event.priority
        for attempt in kept:
            state.tenancy.join(attempt)
    if event.suspended is not None:
        job.suspended = event.suspended
    state.file(job)


def cancelled(state: RegionState, event: JobCancelled) -> None:
    if job := state.jobs.get(event.job):
        _cancel(state, job, Reason("cancelled", f"cancelled by {event.actor}"))


def _cancel(state: RegionState, job: Job, reason: Reason) -> None:
    if job.outcome is None:
        if job.attempt is not None and job.attempt.run is not None:
            gangs.cancel(state, job.attempt, reason)
        end(state, job, "cancelled", reason)


def failed(state: RegionState, event: JobFailed) -> None:
    end(state, state.jobs[event.job], "failed", event.reason)


def succeeded(state: RegionState, event: JobSucceeded) -> None:
    end(state, state.jobs[event.job], "succeeded", event.reason)


def backed_off(state: RegionState, event: JobBackedOff) -> None:
    job = state.jobs[event.job]
    job.setbacks += not event.uses_retry
    job.retries_used += event.uses_retry
    _set_back_off(state, job, event)


def back_off_ended(state: RegionState, event: BackOffEnded) -> None:
    _set_back_off(state, state.jobs[event.job], None)


def reserved(state: RegionState, event: JobReserved) -> None:
    if (job := state.jobs[event.job]).is_waiting:
        state.reservations.make(job, event, state.placements)


def reservation_lapsed(state: RegionState, event: ReservationLapsed) -> None:
    state.reservations.drop(state.jobs[event.job])


def _set_back_off(state: RegionState, job: Job, back_off: JobBackedOff | None) -> None:
    job.back_off = back_off
    renew_demand(state, job)


def end(
    state: RegionState, job: Job, outcome: Literal["succeeded", "failed", "cancelled"], reason: Reason | None
) -> None:
    if job.outcome is None:
        job.outcome, job.reason = outcome, reason
        state.finished[job] = None
        _end_members(state, job)
        _leave_groups(state, job)
    for attempt in (job.successor, job.attempt):
        if attempt is not None and attempt.run is None:
            gangs.abandon(state, attempt)
    state.file(job)


def _end_members(state: RegionState, job: Job) -> None:
    for replica in sorted(job.replicas, key=lambda each: each.number):
        _cancel(state, replica, _SERVICE_ENDED)
    for member in list(job.as_array.unfinished) if job.as_array and job.reason != _SLICE_ENDED else ():
        _cancel(state, member, job.reason or _SLICE_ENDED)
    for member in list(job.as_slice.members) if job.as_slice else ():
        if job.outcome == "cancelled":
            _cancel(state, member, _SLICE_ENDED)
        else:  # a run is left to be displaced, which lets it checkpoint
            end(state, member, "cancelled", _SLICE_ENDED)


def _leave_groups(state: RegionState, job: Job) -> None:
    if (own := job.in_slice) is not None:
        del own.members[job]
        own.idle_since_s = state.now_s
        state.file(own.job)
    if job.in_array is not None:
        array = job.in_array[0]
        del array.unfinished[job]
        array.unsuccessful += job.outcome != "succeeded"
        if not array.unfinished and array.unsuccessful:
            message = f"{array.unsuccessful} of its {array.job.spec.array} jobs did not succeed"
            end(state, array.job, "failed", Reason("array_failed", message))
        elif not array.unfinished:
            end(state, array.job, "succeeded", None)
