"""Keeps a job with `after` out of the queue until the jobs that it names have succeeded."""

from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_schemas.log.decisions import JobSubmitted
from spanloom_schemas.log.reasons import DEPENDENCY_FAILED, Reason
from spanloom_schemas.log.saved_state import Dependencies


def of_submission(state: RegionState, event: JobSubmitted) -> Dependencies:
    """Returns what a new job awaits. Any of those jobs may have ended earlier in the same record."""
    dependencies = Dependencies([], met_s=event.at_s)
    for job_id in event.after:
        job = state.jobs.get(job_id)
        if job is None or job.outcome != "succeeded":
            dependencies.awaited.append(job_id)
        if job is None:
            message = f"it depends on job {job_id}, which has ended and is no longer known"
            dependencies.failure = dependencies.failure or Reason(DEPENDENCY_FAILED, message)
        elif job.outcome in ("failed", "cancelled"):
            dependencies.failure = dependencies.failure or _failure_after(job)
    return dependencies


def attach(state: RegionState, job: Job, dependencies: Dependencies | None) -> None:
    """Gives a job its dependencies. An array's copy takes the array's, and only the array is indexed."""
    if array := job.membership.array:
        job.dependencies = array.dependencies
    elif dependencies:
        job.dependencies = dependencies
        for job_id in dependencies.awaited if job.outcome is None else ():
            state.jobs.dependants.setdefault(job_id, {})[job] = None


def ended(state: RegionState, job: Job) -> None:
    """Frees or dooms the job's dependants. A round fails the doomed, so a chain ends one link at a time."""
    index = state.jobs.dependants
    for job_id in job.dependencies.awaited if job.dependencies else ():
        if job in index.get(job_id, ()):
            del index[job_id][job]
            if not index[job_id]:
                del index[job_id]
    for dependant in index.pop(job.id, ()):
        dependencies = dependant.dependencies
        assert dependencies is not None
        if job.outcome == "succeeded":
            dependencies.awaited.remove(job.id)
            dependencies.met_s = state.now_s
        else:
            dependencies.failure = dependencies.failure or _failure_after(job)
        for affected in (dependant, *(() if dependencies.awaited else dependant.kind.members)):
            state.reindex(affected)


def _failure_after(job: Job) -> Reason:
    """Names the first job of a chain, so the words do not grow with its length."""
    if job.reason and job.reason.code == DEPENDENCY_FAILED:
        return job.reason
    outcome = "failed" if job.outcome == "failed" else "was cancelled"
    cause = f": {job.reason.message}" if job.reason else ""
    return Reason(DEPENDENCY_FAILED, f"it depends on {job.spec.name}, which {outcome}{cause}")
