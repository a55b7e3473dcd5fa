"""Events about a job as a whole, and what each means for the slice, array or service around it."""

from collections.abc import Iterable
from itertools import islice

from msgspec.structs import replace

from spanloom_gateway.core.demand import Demand, demand_of
from spanloom_gateway.core.elasticity import sizes_of
from spanloom_gateway.core.evolve import dependencies, gangs
from spanloom_gateway.core.evolve.steps import Steps, take_all
from spanloom_gateway.core.state.arrays import Array, array_of, as_array
from spanloom_gateway.core.state.job import Job, JobOutcome, Membership
from spanloom_gateway.core.state.queue import Queue, age
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.services import ServiceKind, as_service
from spanloom_gateway.core.state.slices import Slice, as_gang, as_slice, resized_spec, slice_of
from spanloom_gateway.core.state.tables import memory_bytes
from spanloom_schemas.errors import count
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
    SliceJobsCancelled,
)
from spanloom_schemas.log.reasons import DEPENDENCY_FAILED, Reason
from spanloom_schemas.log.services import Service
from spanloom_schemas.spec.job import JobSpec

_BYTES_PER_JOB = 1500
_MAX_ENDED_WITH_SLICE = 1024  # part of what a stored event means, so it cannot change
_SERVICE_ENDED = Reason("service_ended", "its service has ended")
_SLICE_ENDED = Reason("slice_ended", "its slice has ended")


def submitted(state: RegionState, event: JobSubmitted) -> Steps | None:
    key = event.request_key
    first = None if key is None else state.jobs.request_keys.get((event.actor, key))
    # A job that has ended is no twin from the same record: the writer had forgotten it, and its key.
    if first is not None and state.jobs[first].outcome is None:
        return None
    state.jobs.forget_finished(state.attempts.values())
    job = admit(state, event, Membership())
    return _join(state, job, event) if event.spec.array or event.slice is not None else None


def _join(state: RegionState, job: Job, event: JobSubmitted) -> Steps:
    """Makes an array's copies, and has them or the job join their slice."""
    for index in range(event.spec.array or 0):
        spec = replace(event.spec, name=f"{event.spec.name}-{index}", array=None)
        copy = replace(event, job=f"{job.id}-{index}", spec=spec, request_key=None)
        admit(state, copy, Membership(array=job, array_index=index))
        yield
    if host := job.membership.slice:
        state.reindex(host)  # it is no longer idle
    if event.slice is not None and (host is None or host.outcome is not None):  # earlier in this record
        for orphan in (job, *job.kind.members):
            take_all(_cancel(state, orphan, _SLICE_ENDED))


def admit(state: RegionState, event: JobSubmitted, membership: Membership) -> Job:
    job = new_job(state, event, state.jobs.submissions, membership)
    state.jobs.submissions += 1
    if event.after:
        own = None if membership.array else dependencies.of_submission(state, event)
        dependencies.attach(state, job, own)
    if membership.slice or membership.array:
        join_parents(job)
    state.reindex(job)
    return job


def new_job(state: RegionState, submission: JobSubmitted, number: int, membership: Membership) -> Job:
    job = Job.submitted(submission, number, _demand(state, submission, submission.spec))
    if job.spec.kind == "slice":
        job.kind, job.sizes = Slice(job, state.federation), sizes_of(as_gang(job.spec))
    elif job.spec.kind == "service":
        job.kind = ServiceKind(Service(job.spec, {1: job.spec}))
    elif job.spec.array is not None:
        job.kind = Array()
    job.membership = membership
    if submission.slice is not None:
        membership.slice = state.jobs.get(submission.slice)
    state.jobs.add(job)
    measure(state, job)
    return job


def measure(state: RegionState, job: Job) -> None:
    """Counts the job's memory. Copies and replicas share their parent's spec, and a service has several."""
    specs = service.revisions.values() if (service := as_service(job)) else [job.spec]
    is_shared = job.membership.array or job.membership.replica
    state.jobs.set_size(job, _BYTES_PER_JOB + (0 if is_shared else sum(map(memory_bytes, specs))))


def join_parents(job: Job) -> None:
    """Lists the job among the members of its slice and its array, until it ends."""
    if slice_ := slice_of(job):
        slice_.members[job] = None
    if array := array_of(job):
        array.members[job] = None


def renew_demand(state: RegionState, job: Job) -> None:
    """Works out the job's demand again, after a change to the region, its size or its back-off."""
    demand = gangs.on_one_model(job, _demand(state, job.submission, job.spec))
    if ruled_out := state.vetting.ruled_out.get(job.id):
        demand = replace(demand, clusters=tuple(name for name in demand.clusters if name not in ruled_out))
    if back_off := job.retries.back_off:
        demand = replace(demand, excluded_clusters=back_off.clusters, excluded_nodes=back_off.nodes)
        sets = (
            replace(
                each, excluded_nodes=tuple(entry[1:] for entry in back_off.role_nodes if entry[0] == role)
            )
            for role, each in enumerate(demand.sets)
        )
        demand = replace(demand, sets=tuple(sets))
    job.demand = demand
    state.reindex(job)


def _demand(state: RegionState, submission: JobSubmitted, spec: JobSpec) -> Demand:
    # A job that has ended may have outlived its tenant.
    account = state.tenancy.accounts.get(submission.tenant)
    clusters = account.clusters if account else ()
    return demand_of(as_gang(spec), submission.vendor, clusters, state.config, submission.tenant)


def changed(state: RegionState, event: JobChanged) -> Steps:
    if job := state.jobs.get(event.job):  # or else it ended, and was forgotten, earlier in the same record
        # Copies and replicas follow their parent. The jobs in a slice have settings of their own.
        for affected in (job, *(() if as_slice(job) else job.kind.members)):
            _change(state, affected, event)
            yield


def _change(state: RegionState, job: Job, event: JobChanged) -> None:
    if event.gpus is not None:
        resize(job, event.gpus)
        renew_demand(state, job)
        state.tenancy.changes.add_all()
    if event.priority is not None:
        active = [attempt for attempt in (job.attempt, job.successor) if attempt and attempt.is_active]
        for attempt in active:  # the tenancy indexes gangs by their priority
            state.tenancy.remove_gang(attempt)
        job.priority = event.priority
        for attempt in active:
            state.tenancy.add_gang(attempt)
    if event.time_limit_s is not None:
        set_time_limit(job, event.time_limit_s)
    if event.suspended is not None:
        job.suspended = event.suspended
    state.reindex(job)


def set_time_limit(job: Job, limit_s: float) -> None:
    job.spec = replace(job.spec, time_limit_s=limit_s or None)


def resize(job: Job, gpus: int) -> None:
    job.spec = resized_spec(job, gpus)
    job.sizes = sizes_of(as_gang(job.spec))


def backed_off(state: RegionState, event: JobBackedOff) -> None:
    job = state.jobs[event.job]
    job.retries.failed_starts += not event.uses_retry
    job.retries.used += event.uses_retry
    job.retries.back_off = event
    renew_demand(state, job)


def back_off_ended(state: RegionState, event: BackOffEnded) -> None:
    job = state.jobs[event.job]
    job.retries.back_off = None
    renew_demand(state, job)


def reserved(state: RegionState, event: JobReserved) -> None:
    if (job := state.jobs[event.job]).is_waiting:
        state.reservations.make(job, event, state.attempts.placements)


def reservation_lapsed(state: RegionState, event: ReservationLapsed) -> None:
    state.reservations.drop(state.jobs[event.job])


def failed(state: RegionState, event: JobFailed) -> Steps:
    return _end(state, state.jobs[event.job], "failed", event.reason)


def succeeded(state: RegionState, event: JobSucceeded) -> Steps:
    return _end(state, state.jobs[event.job], "succeeded", event.reason)


def cancelled(state: RegionState, event: JobCancelled) -> Steps:
    if job := state.jobs.get(event.job):
        yield from _cancel(state, job, Reason("cancelled", f"cancelled by {event.actor}"))


def _cancel(state: RegionState, job: Job, reason: Reason) -> Steps:
    if job.outcome is None:
        if job.attempt is not None and job.attempt.run is not None:
            gangs.cancel(state, job.attempt, reason)
        yield from _end(state, job, "cancelled", reason)


def end(state: RegionState, job: Job, outcome: JobOutcome, reason: Reason | None) -> None:
    """Gives the job its outcome, ends its members, and abandons its attempts that have not run."""
    take_all(_end(state, job, outcome, reason))


def _end(state: RegionState, job: Job, outcome: JobOutcome, reason: Reason | None) -> Steps:
    if job.outcome is None:
        job.outcome, job.reason = outcome, reason
        state.jobs.finish(job)
        state.vetting.forget(job)
        if state.jobs.dependants:
            dependencies.ended(state, job)
        if job.kind.name != "job":
            yield from _end_members(state, job)
        if job.membership.slice or job.membership.array:
            _leave_parents(state, job)
    for attempt in (job.successor, job.attempt):
        if attempt is not None and attempt.run is None:
            gangs.abandon(state, attempt)
    state.reindex(job)


def _end_members(state: RegionState, job: Job) -> Steps:
    members: Iterable[Job] = job.kind.members
    if slice_ := as_slice(job):
        slice_.queue = Queue()
        if state.log.format > 1 and len(slice_.members) > _MAX_ENDED_WITH_SLICE:
            # The rest hold nothing, and wait for `slice_jobs_cancelled`.
            placed = [attempt.job for attempt in slice_.attempts]
            members = {*placed, *filter(None, (each.membership.array for each in placed))}
    return _end_each(state, job, sorted(members, key=age))


def slice_jobs_cancelled(state: RegionState, event: SliceJobsCancelled) -> Steps:
    state.jobs.forget_finished(state.attempts.values())  # or the next submission would forget them all
    if job := state.jobs.get(event.job):
        yield from _end_each(state, job, list(islice(job.kind.members, event.count)))


def _end_each(state: RegionState, job: Job, members: list[Job]) -> Steps:
    for member in members:
        yield
        match job.kind:
            case ServiceKind():
                yield from _cancel(state, member, _SERVICE_ENDED)
            case Array() if job.reason and job.reason.code == DEPENDENCY_FAILED:
                end(state, member, "failed", job.reason)
            case Array() if job.reason != _SLICE_ENDED:  # or else the slice ends each copy itself
                yield from _cancel(state, member, job.reason or _SLICE_ENDED)
            case Slice() if job.outcome == "cancelled":
                yield from _cancel(state, member, _SLICE_ENDED)
            case Slice():  # a run is left to be displaced, which lets it checkpoint
                end(state, member, "cancelled", _SLICE_ENDED)


def _leave_parents(state: RegionState, job: Job) -> None:
    if slice_ := slice_of(job):
        del slice_.members[job]
        slice_.idle_since_s = state.now_s
        state.reindex(slice_.job)
    if (whole := job.membership.array) and (array := as_array(whole)):
        del array.members[job]
        array.unsuccessful += job.outcome != "succeeded"
        if not array.members and array.unsuccessful:
            message = f"{array.unsuccessful} of its {count(whole.spec.array or 0, 'job')} did not succeed"
            end(state, whole, "failed", Reason("array_failed", message))
        elif not array.members:
            end(state, whole, "succeeded", None)
