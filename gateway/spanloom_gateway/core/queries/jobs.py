"""Jobs, as the API gives them."""

from bisect import bisect_left
from collections import Counter
from itertools import islice
from operator import attrgetter

from msgspec.structs import replace

from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.core.queries.reasons import Reasons
from spanloom_gateway.core.queries.services import service_state, service_status
from spanloom_gateway.core.state.arrays import as_array
from spanloom_gateway.core.state.job import Job, Phase, Run
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.services import as_service
from spanloom_gateway.core.state.slices import as_slice
from spanloom_schemas.api.jobs import JobPage, JobRecord, JobState, RunRecord, Worker
from spanloom_schemas.errors import describe_unknown
from spanloom_schemas.log.gang import AttemptId, Placement
from spanloom_schemas.log.observations import ObservedWorker


def state_of(job: Job) -> JobState:
    attempt = job.attempt
    if (array := as_array(job)) and array.has_started:
        return "running"
    if as_service(job) is not None and not (job.outcome or job.suspended):
        return service_state(job)
    if attempt is None:
        return job.outcome or ("suspended" if job.suspended else "queued")
    if attempt.is_leaving:
        return "checkpointing" if attempt.phase is Phase.CHECKPOINTING else "stopping"
    return "running" if attempt.all_started else "starting"


def workers_of(placement: Placement, run: Run | None = None) -> list[Worker]:
    by_index = {}
    for part in placement.parts:
        for index, node, at in zip(part.workers, part.nodes, part.devices, strict=True):
            devices = placement.devices[at]
            by_index[index] = Worker(part.cluster, node, devices.gpus, devices.nics, devices.numa)
    if run is not None:
        for index in by_index.keys() & {*run.exit_codes, *run.seen}:
            seen = run.seen.get(index) or ObservedWorker(index)
            by_index[index] = replace(
                by_index[index],
                exit_code=run.exit_codes.get(index),
                gpu_uuids=seen.gpu_uuids or None,
                image_digest=seen.image_digest,
                advisory=seen.advisory,
            )
    return [by_index[index] for index in range(len(by_index))]


def by_node(workers: list[Worker]) -> list[Worker]:
    """A slice's workers, joined into one for each node."""
    together: dict[tuple[str, str], list[Worker]] = {}
    for worker in workers:
        together.setdefault((worker.cluster, worker.node), []).append(worker)
    return [
        Worker(
            *place,
            gpus=tuple(sorted(gpu for each in own for gpu in each.gpus)),
            nics=tuple(sorted({nic for each in own for nic in each.nics})),
            numa=tuple(sorted({socket for each in own for socket in each.numa})),
        )
        for place, own in together.items()
    ]


def job_record(state: RegionState, job_id: str, reasons: Reasons | None = None) -> JobRecord:
    return _record(state, state.job(job_id), reasons or Reasons(state))


def job_page(
    state: RegionState,
    *,
    name: str | None = None,
    tenant: str | None = None,
    job_state: str | None = None,
    array: str | None = None,
    slice: str | None = None,
    limit: int,
    cursor: str | None = None,
    most_scanned: int | None = None,
) -> JobPage:
    """Oldest first. A tenant includes those beneath it. With `most_scanned`, any page may be short."""
    if cursor is not None and not (cursor.isascii() and cursor.isdigit() and len(cursor) < 19):
        raise RefusedError("bad_cursor", "cursor: pass the `next` of the page before, unchanged")
    if tenant is not None and tenant not in state.accounts:
        raise RefusedError(
            "unknown_tenant", f"tenant: {describe_unknown('tenant', tenant, filter(None, state.accounts))}"
        )
    by_age = state.jobs.by_age
    first = bisect_left(by_age, int(cursor or 0), key=lambda job: job.number)
    end = len(by_age) if most_scanned is None else min(first + most_scanned, len(by_age))
    jobs = (by_age[at] for at in range(first, end))
    matching = (
        job
        for job in jobs
        if name in (None, job.spec.name)
        and (tenant is None or f"{job.tenant}/".startswith(f"{tenant}/"))
        and (array is None or job.array_id == array)
        and slice in (None, job.submission.slice)
        and (job_state is None or job_state == state_of(job))
    )
    found, reasons = list(islice(matching, limit + 1)), Reasons(state)
    left_out = found[limit:] or by_age[end : end + 1]
    records = [_record(state, job, reasons) for job in found[:limit]]
    return JobPage(records, str(left_out[0].number) if left_out else None)


def count_jobs(state: RegionState) -> dict[str, int]:
    """Visits no job that waits or simply runs, for there may be hundreds of thousands."""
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
    """The cluster that ran a worker, in the given attempt or else the latest run."""
    job = state.job(job_id)
    if as_array(job) or as_slice(job) or as_service(job):
        raise RefusedError("not_found", f"{job.spec.name} has no output of its own; ask for one of its jobs")
    runs = [run for run in job.runs if attempt_number in (None, run.attempt.number)]
    if not runs:
        which = "yet" if attempt_number is None else f"as attempt {attempt_number}"
        raise RefusedError("not_found", f"job {job.spec.name} has not run {which}")
    for part in runs[-1].placement.parts:
        if worker in part.workers:
            return part.cluster, runs[-1].attempt
    raise RefusedError("not_found", f"job {job.spec.name} has no worker {worker}")


def _record(state: RegionState, job: Job, reasons: Reasons) -> JobRecord:
    return JobRecord(
        id=job.id,
        name=job.spec.name,
        tenant=job.tenant,
        job_class=job.spec.job_class,
        priority=job.priority,
        gpus=job.spec.gpus,
        state=state_of(job),
        reason=reasons.of(job),
        submitted_s=job.submission.at_s,
        submitted_by=job.submission.actor,
        runs=[_run_record(job, run) for run in job.runs],
        service=job.membership.replica.service_name if job.membership.replica else None,
        replicas=service.replicas if (service := as_service(job)) else None,
        serving=service_status(state, job),
        kind=job.kind.name,
        slice=job.slice_name,
        array=job.array_id,
    )


def _run_record(job: Job, run: Run) -> RunRecord:
    workers = workers_of(run.placement, run)
    return RunRecord(
        attempt=run.attempt.number,
        start_s=run.start_s,
        end_s=run.end_s,
        ended_by=None if run.end_s is None else run.ended_by,
        reason=run.reason,
        preempted_by=run.preempted_by,
        model=run.placement.model,
        workers=by_node(workers) if as_slice(job) else workers,
        spine=run.placement.spine,
        failed_worker=run.failed_worker if run.ended_by == "failed" else None,
    )
