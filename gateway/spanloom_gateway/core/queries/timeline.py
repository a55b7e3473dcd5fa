"""The answer to `show`: a job's runs, with why each ended and what that cost."""

from spanloom_gateway.core import effort
from spanloom_gateway.core.queries.console import summary_of
from spanloom_gateway.core.queries.gpu_time import gpu_time
from spanloom_gateway.core.queries.jobs import last_checkpoint
from spanloom_gateway.core.queries.reasons import Reasons
from spanloom_gateway.core.queries.visibility import AUDITOR, Reader, job_ref, run_reason
from spanloom_gateway.core.state.job import Job, Run
from spanloom_gateway.core.state.region import RegionState
from spanloom_schemas.api.jobs import HIDDEN_ID
from spanloom_schemas.api.timeline import FailedWorker, Loss, RunSummary, Timeline, ending_of
from spanloom_schemas.log.reasons import JobRef

_HIDDEN = JobRef(HIDDEN_ID)
_WORKERS_PER_STEP = 512


def timeline(state: RegionState, job_id: str, reader: Reader = AUDITOR, now_s: float = 0) -> Timeline:
    """Returns the timeline of a job that the reader sees. `now_s` matters only if it is past the log's."""
    job, now_s = state.job(job_id), max(now_s, state.now_s)
    return Timeline(
        job=summary_of(state, job, reader, Reasons(state)),
        runs=[_run_summary(state, job, run, reader) for run in job.runs],
        time_limit_s=job.spec.time_limit_s,
        retries=job.spec.retries,
        retries_used=job.retries.used,
        resume_from=job.resume_from,
        gpu_time=gpu_time(state.ledger, [job.gpu_time], now_s),
        as_of_s=now_s,
    )


def _run_summary(state: RegionState, job: Job, run: Run, reader: Reader) -> RunSummary:
    parts = run.placement.parts
    effort.spend(1 + sum(len(part.workers) for part in parts) // _WORKERS_PER_STEP)
    gpus, evictor = run.placement.gpus, run.preempted_by
    return RunSummary(
        attempt=run.attempt.number,
        start_s=run.start_s,
        end_s=run.end_s,
        gpus=gpus,
        model=run.placement.model,
        clusters=[part.cluster for part in parts],
        ending=ending_of(run.ended_by, run.reason) if run.ended_by else None,
        reason=run_reason(state, job, run, reader),
        evicted_by=(reader.job_ref(job_ref(state, evictor)) or _HIDDEN) if evictor else None,
        failed_worker=_failed_worker(run),
        last_step=run.last_step,
        checkpoint=last_checkpoint(run),
        lost=_loss(run, gpus),
    )


def _failed_worker(run: Run) -> FailedWorker | None:
    if run.ended_by == "failed" and (index := run.failed_worker) is not None:
        for part in run.placement.parts:
            if index in part.workers:
                node = part.nodes[part.workers.index(index)]
                return FailedWorker(index, part.cluster, node, run.exit_codes.get(index))
    return None


def _loss(run: Run, gpus: int) -> Loss | None:
    if run.end_s is None or run.redone_s is None:
        return None
    gpu_hours = round(gpus * (run.redone_s + run.overhead_s) / 3600, 6)
    return Loss(run.redone_s, run.overhead_s, gpu_hours, run.is_unreported)
