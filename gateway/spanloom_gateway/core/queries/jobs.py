"""Jobs as the API shows them: their states, records, pages and counts."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from itertools import repeat
from operator import attrgetter
from typing import cast

from msgspec import Raw
from msgspec.json import Encoder
from msgspec.structs import replace

from spanloom_gateway.core import faults
from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.core.queries.reasons import Reasons
from spanloom_gateway.core.queries.services import service_state, service_status
from spanloom_gateway.core.queries.slices import merge_slice_workers, require_slice, slice_view
from spanloom_gateway.core.queries.visibility import AUDITOR, Reader, is_within, run_reason
from spanloom_gateway.core.state.arrays import as_array
from spanloom_gateway.core.state.job import Job, Phase, Run
from spanloom_gateway.core.state.queue import age
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.services import as_service
from spanloom_gateway.core.state.slices import Slice, as_slice
from spanloom_schemas.api.console import Parent
from spanloom_schemas.api.jobs import (
    Checkpoint,
    JobPage,
    JobRecord,
    JobState,
    RunRecord,
    SliceList,
    SliceView,
    Worker,
)
from spanloom_schemas.errors import describe_unknown
from spanloom_schemas.log.gang import AttemptId, Placement
from spanloom_schemas.log.observations import ObservedWorker

_encoder = Encoder()


def state_of(job: Job) -> JobState:
    try:
        return _state_of(job)
    except Exception as error:
        faults.report(job.id, error)
        return job.outcome or ("running" if job.attempt else "queued")


def _state_of(job: Job) -> JobState:
    if (array := as_array(job)) and array.has_started:
        return "running"
    if (service := as_service(job)) and (from_replicas := service_state(job, service)):
        return from_replicas
    attempt = job.attempt
    if attempt is None:
        return job.outcome or ("suspended" if job.suspended else "queued")
    if attempt.is_leaving:
        return "checkpointing" if attempt.phase is Phase.CHECKPOINTING else "stopping"
    return "running" if attempt.all_started else "starting"


def held_gpus(job: Job) -> int | None:
    """Returns the size of the job's gang, if it has one. That of an elastic job may be less than it asked."""
    return job.attempt.gpus if job.attempt else None


def parents_of(state: RegionState, job: Job) -> tuple[Parent, ...]:
    """Returns the array or service that made the job, and the slice that it runs in."""
    membership = job.membership
    service = state.jobs.get(membership.replica.service) if membership.replica else None
    parents = filter(None, (membership.array, service, membership.slice))
    return tuple(Parent(parent.id, parent.spec.name, parent.kind.name) for parent in parents)


def workers_of(placement: Placement, run: Run | None = None) -> list[Worker]:
    """Returns a placement's workers by index, with what the edges have reported of them in the run."""
    workers: list[Worker] = []
    pinned = [(each.gpus, each.nics, each.numa) for each in placement.devices]
    for part in placement.parts:
        # By columns, so that no Python runs for each worker.
        rows = map(pinned.__getitem__, part.devices)
        columns = map(repeat, pinned[0]) if len(pinned) == 1 else zip(*rows, strict=True)
        workers += map(Worker, repeat(part.cluster), part.nodes, *columns)
    if len(placement.parts) > 1:
        indices = [index for part in placement.parts for index in part.workers]
        workers = [workers[at] for at in sorted(range(len(indices)), key=indices.__getitem__)]
    if run is not None:
        for index in filter(range(len(workers)).__contains__, {*run.exit_codes, *run.seen}):
            seen = run.seen.get(index) or ObservedWorker(index)
            workers[index] = replace(
                workers[index],
                exit_code=run.exit_codes.get(index),
                gpu_uuids=seen.gpu_uuids or None,
                image_digest=seen.image_digest,
                advisory=seen.advisory,
            )
    return workers


def encoded_workers_of(placement: Placement) -> list[Worker]:
    """Returns a list that is good only for encoding, and then gives the same JSON as `workers_of`.

    Workers that differ only in their nodes are encoded once, which takes a sixth of the time.
    """
    if len(placement.parts) > 1 or len(placement.devices) > 1:
        return workers_of(placement)
    (part,), (devices,) = placement.parts, placement.devices
    pattern = Worker(part.cluster, cast(str, Raw(b"\n")), devices.gpus, devices.nics, devices.numa)
    before, after = _encoder.encode(pattern).split(b"\n")  # JSON escapes any other line break
    nodes = _encoder.encode_lines(part.nodes)[:-1].replace(b"\n", after + b"," + before)
    return [cast(Worker, Raw(b"".join((before, nodes, after))))]


def job_record(
    state: RegionState, job_id: str, reader: Reader = AUDITOR, reasons: Reasons | None = None
) -> JobRecord:
    """Returns the record of a job that the reader sees. Calls that share `reasons` share its searches."""
    return record_of(state, state.job(job_id), reader, reasons or Reasons(state))


def slice_record(state: RegionState, job: Job, reader: Reader) -> SliceView:
    slice_ = as_slice(job) or require_slice(state, job.id)
    return _slice_record(slice_, reader, Reasons(state))


def slice_list(state: RegionState, reader: Reader) -> SliceList:
    """Returns the reader's slices that have not ended, oldest first."""
    seen, reasons = (
        [slice_ for slice_ in state.slices.all() if reader.sees(slice_.job.tenant)],
        Reasons(state),
    )
    seen.sort(key=lambda slice_: age(slice_.job))
    return SliceList([_slice_record(slice_, reader, reasons) for slice_ in seen])


def _slice_record(slice_: Slice, reader: Reader, reasons: Reasons) -> SliceView:
    job = slice_.job
    try:
        return slice_view(slice_, state_of(job), reasons.of(job, reader))
    except Exception as error:
        faults.report(job.id, error)
        name, gpus = job.spec.name, job.spec.gpus
        return SliceView(job.id, name, job.tenant, state_of(job), faults.DEGRADED, gpus, 0, 0, 0, 0, 0, None)


def job_page(
    state: RegionState,
    reader: Reader = AUDITOR,
    *,
    name: str | None = None,
    tenant: str | None = None,
    submitted_by: str | None = None,
    job_state: str | None = None,
    array: str | None = None,
    slice: str | None = None,
    limit: int,
    cursor: str | None = None,
    should_pause: Callable[[], bool] = lambda: False,
) -> JobPage:
    """Returns a page of the reader's jobs that match, oldest first. A tenant includes those beneath it.

    A cursor is the number of the first job that was left out. A page ends early if `should_pause` says so.
    """
    if cursor is not None and not (cursor.isascii() and cursor.isdigit() and len(cursor) < 19):
        raise RefusedError("bad_cursor", "cursor: pass the `next` of the page before, unchanged")
    if tenant is not None:
        check_tenant(state, tenant, reader)
    by_age = state.jobs.by_age
    first = bisect_left(by_age, int(cursor or 0), key=age)
    records: list[JobRecord] = []
    reasons = Reasons(state)
    for at in range(first, len(by_age)):
        job = by_age[at]
        is_match = (
            name in (None, job.spec.name)
            and (tenant is None or is_within(job.tenant, tenant))
            and reader.sees(job.tenant)
            and submitted_by in (None, job.submission.actor)
            and (array is None or job.array_id == array)
            and slice in (None, job.submission.slice)
            and (job_state is None or job_state == state_of(job))
        )
        if (is_match and len(records) == limit) or (at > first and should_pause()):
            return JobPage(records, str(job.number))
        if is_match:
            records.append(record_of(state, job, reader, reasons))
    return JobPage(records, None)


def check_tenant(state: RegionState, tenant: str, reader: Reader) -> None:
    """Refuses a tenant that the region lacks, with a hint from the tenants that the reader sees."""
    is_above_own = any(is_within(subtree, tenant) for subtree in reader.subtrees or ())
    if tenant not in state.accounts and not is_above_own:
        known = (path for path in state.accounts if path and reader.sees(path))
        raise RefusedError("unknown_tenant", f"tenant: {describe_unknown('tenant', tenant, known)}")


def count_jobs(state: RegionState) -> dict[str, int]:
    """Counts jobs by state, without visiting the many that are queued or simply running."""
    others = [job for job, simply_runs in state.jobs.unqueued.items() if not simply_runs]
    counts = Counter[str](map(attrgetter("outcome"), state.jobs.finished))
    counts.subtract(job.outcome for job in others if job.outcome)
    counts.update(map(state_of, others))
    counts["running"] += len(state.jobs.unqueued) - len(others)
    counts["queued"] += len(state.jobs) - counts.total()
    return dict(+counts)


def find_worker(
    state: RegionState, job_id: str, worker: int, attempt_number: int | None = None
) -> tuple[str, AttemptId]:
    """Returns the cluster and the attempt that ran a worker: the given attempt, or else the latest run."""
    job = state.job(job_id)
    if job.kind.name != "job":
        raise RefusedError("not_found", f"{job.spec.name} has no output of its own; ask for one of its jobs")
    runs = [run for run in job.runs if attempt_number in (None, run.attempt.number)]
    if not runs:
        which = "yet" if attempt_number is None else f"as attempt {attempt_number}"
        raise RefusedError("not_found", f"job {job.spec.name} has not run {which}")
    for part in runs[-1].placement.parts:
        if worker in part.workers:
            return part.cluster, runs[-1].attempt
    raise RefusedError("not_found", f"job {job.spec.name} has no worker {worker}")


def record_of(state: RegionState, job: Job, reader: Reader, reasons: Reasons) -> JobRecord:
    try:
        reason, runs = reasons.of(job, reader), [_run_record(state, job, run, reader) for run in job.runs]
        service = as_service(job)
        serving = service_status(state, job, service) if service else None
    except Exception as error:
        faults.report(job.id, error)
        reason, runs, service, serving = faults.DEGRADED, [], None, None
    return JobRecord(
        id=job.id,
        name=job.spec.name,
        tenant=job.tenant,
        job_class=job.spec.job_class,
        priority=job.priority,
        gpus=job.spec.gpus,
        state=state_of(job),
        reason=reason,
        submitted_s=job.submission.at_s,
        submitted_by=job.submission.actor,
        runs=runs,
        service=job.membership.replica.service_name if job.membership.replica else None,
        replicas=service.replicas if service else None,
        serving=serving,
        kind=job.kind.name,
        slice=job.slice_name,
        array=job.array_id,
        time_limit_s=job.spec.time_limit_s,
    )


def _run_record(state: RegionState, job: Job, run: Run, reader: Reader) -> RunRecord:
    return RunRecord(
        attempt=run.attempt.number,
        start_s=run.start_s,
        end_s=run.end_s,
        ended_by=None if run.end_s is None else run.ended_by,
        reason=run_reason(state, job, run, reader),
        preempted_by=run.preempted_by and reader.job_id(state, run.preempted_by),
        model=run.placement.model,
        workers=merge_slice_workers(job.kind.name, workers_of(run.placement, run)),
        spine=run.placement.spine,
        failed_worker=run.failed_worker if run.ended_by == "failed" else None,
        last_step=run.last_step,
        last_checkpoint=last_checkpoint(run),
    )


def last_checkpoint(run: Run) -> Checkpoint | None:
    has_saved = run.saved_path is not None or run.saved_step is not None
    return Checkpoint(run.saved_path, run.saved_step) if has_saved else None
