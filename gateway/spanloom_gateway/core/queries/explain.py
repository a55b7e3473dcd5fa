"""Tells a user where a job runs or would run, and why there."""

from spanloom_gateway.core.decide.handlers.jobs import check_submission, why_never_admitted
from spanloom_gateway.core.decide.scheduler.nomination import (
    dry_run,
)
from spanloom_gateway.core.decide.slices.jobs import find_room_in
from spanloom_gateway.core.elasticity import resized
from spanloom_gateway.core.placement.diagnosis.analysis import analyse_placement
from spanloom_gateway.core.placement.diagnosis.misses import analyse_miss
from spanloom_gateway.core.placement.diagnosis.wording import describe_analysis, describe_placement
from spanloom_gateway.core.placement.search import find_placement
from spanloom_gateway.core.queries.forecast import latest_start_s, place_in_line
from spanloom_gateway.core.queries.jobs import by_node, job_record, workers_of
from spanloom_gateway.core.queries.reasons import Reasons
from spanloom_gateway.core.queries.slice_waits import wait_in
from spanloom_gateway.core.state.arrays import as_array
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.services import as_service
from spanloom_gateway.core.state.slices import Slice, as_gang, slice_of
from spanloom_schemas.api.jobs import Analysis, Plan, Why
from spanloom_schemas.log.decisions import JobSubmitted
from spanloom_schemas.log.gang import Placement
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.job import JobSpec


def plan(state: RegionState, spec: JobSpec, now_s: float) -> Plan:
    """What a submission would get now, were no other job waiting."""
    applicant, slice_ = check_submission(state, spec)
    submission = JobSubmitted(now_s, "", "", as_gang(spec), applicant.account.path, applicant.vendor)
    job = Job.submitted(submission, state.jobs.submissions, applicant.demand)
    reason = why_never_admitted(state, spec, applicant, slice_)
    if slice_ is not None:
        return _plan_in(state, slice_, job, reason)
    start = None if reason else dry_run(state, job, now_s)
    if start is None:
        explanation, analysis = _why_not(state, job)
        return Plan(False, [], (), [], reason or Reasons(state).of(job), explanation, analysis)
    placement = start.booking.placement
    explanation, analysis = _why_there(state, job, placement)
    explanation += [f"{each.attempt.job.spec.name} would be {each.reason.message}." for each in start.victims]
    victims = [each.attempt.job.id for each in start.victims]
    workers = by_node(workers_of(placement)) if spec.kind == "slice" else workers_of(placement)
    return Plan(True, workers, placement.spine, victims, None, explanation, analysis)


def _plan_in(state: RegionState, own: Slice, job: Job, never: Reason | None) -> Plan:
    choice = find_room_in(own, job, find_placement) if own.is_open and not never else None
    if choice is None:
        return Plan(False, [], (), [], never or wait_in(own, job), [])
    placement = choice.as_placement()
    return Plan(True, workers_of(placement), placement.spine, [], None, *_why_there(state, job, placement))


def why(state: RegionState, job_id: str) -> Why:
    job = state.job(job_id)
    last = job.attempt or (job.runs[-1] if job.outcome and job.runs else None)
    if last:
        explanation, analysis = _why_there(state, job, last.placement)
    elif job.outcome or job.suspended or slice_of(job) or as_array(job) or as_service(job):
        explanation, analysis = [], Analysis()
    else:
        explanation, analysis = _why_not(state, job)
    if state.reservations.of(job):
        explanation.append(
            "It holds a reservation: jobs that started after it took that will make way for it."
        )
    record = job_record(state, job_id)
    return Why(record, explanation, place_in_line(state, job), latest_start_s(state, job), analysis)


def _why_there(state: RegionState, job: Job, placement: Placement) -> tuple[list[str], Analysis]:
    gpus = sum(len(part.workers) for part in placement.parts) * len(placement.devices[0].gpus)
    demand = resized(job.demand, gpus)
    analysis = analyse_placement(state.federation, demand, placement)
    return [*describe_placement(state.federation, demand, placement), *describe_analysis(analysis)], analysis


def _why_not(state: RegionState, job: Job) -> tuple[list[str], Analysis]:
    analysis = analyse_miss(state.federation, resized(job.demand, job.sizes[0]))
    return describe_analysis(analysis), analysis
