"""Jobs in brief, for lists."""

from typing import Literal

from spanloom_gateway.core.queries.forecast import place_in_line
from spanloom_gateway.core.queries.jobs import state_of
from spanloom_gateway.core.queries.reasons import Reasons
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_schemas.api.console import JobSummary

Stage = Literal["waiting", "placed", "ended"]


def stage_of(job: Job) -> Stage:
    if job.outcome and job.attempt is None:
        return "ended"
    return "waiting" if state_of(job) in ("queued", "suspended") else "placed"


def belongs_to(job: Job, parent: Job) -> bool:
    """Whether it runs in that slice, or is a member of that array or a replica of that service."""
    return (
        job.membership.slice is parent
        or job.membership.array is parent
        or (job.membership.replica is not None and job.membership.replica.service == parent.id)
    )


def summary_of(state: RegionState, job: Job, reasons: Reasons) -> JobSummary:
    run = job.runs[-1] if job.runs else None
    return JobSummary(
        id=job.id,
        name=job.spec.name,
        kind=job.kind.name,
        slice=job.slice_name,
        array=job.array_id,
        tenant=job.tenant,
        job_class=job.spec.job_class,
        priority=job.priority,
        gpus=job.spec.gpus,
        state=state_of(job),
        reason=reasons.of(job),
        place_in_line=place_in_line(state, job),
        submitted_s=job.submission.at_s,
        submitted_by=job.submission.actor,
        start_s=run.start_s if run else None,
        end_s=run.end_s if run else None,
        clusters=[part.cluster for part in run.placement.parts] if run else [],
    )
