"""Tells a user where a job runs or would run, and why there."""

from spanloom_gateway.core.admission import resolve, why_never_admitted
from spanloom_gateway.core.elasticity import resized
from spanloom_gateway.core.forecast import latest_start_s, place_in_line
from spanloom_gateway.core.job import Job
from spanloom_gateway.core.placement.diagnosis.analysis import analyse_placement
from spanloom_gateway.core.placement.diagnosis.misses import analyse_miss
from spanloom_gateway.core.placement.diagnosis.wording import describe_analysis, describe_placement
from spanloom_gateway.core.placement.search import find_placement
from spanloom_gateway.core.reasons import Reasons
from spanloom_gateway.core.scheduling.board import Board, Start
from spanloom_gateway.core.scheduling.starting import (
    by_defragmenting,
    by_evicting,
    floor_claim,
    in_free_room,
    is_only_fragmented,
)
from spanloom_gateway.core.slices.book import Slice, as_gang
from spanloom_gateway.core.slices.filling import ways_to_start
from spanloom_gateway.core.slices.waits import wait_in
from spanloom_gateway.core.state import RegionState
from spanloom_gateway.core.trial import Trial
from spanloom_gateway.core.views import job_record, workers_of
from spanloom_gateway.core.views.jobs import by_node
from spanloom_schemas.api.jobs import Analysis, Plan, Why
from spanloom_schemas.log.decisions import JobSubmitted
from spanloom_schemas.log.gang import Placement
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.job import JobSpec


def plan(state: RegionState, spec: JobSpec, now_s: float) -> Plan:
    """What a submission would get now, were no other job waiting."""
    applicant = resolve(state, spec)
    submission = JobSubmitted(now_s, "", "", as_gang(spec), applicant.account.path, applicant.vendor)
    job = Job.submitted(submission, state.submissions, applicant.demand)
    reason = why_never_admitted(state, applicant, spec)
    if applicant.slice is not None:
        return _plan_in(state, applicant.slice, job, reason)
    start = None if reason else _start_of(state, job, now_s)
    if start is None:
        explanation, analysis = _why_not(state, job)
        return Plan(False, [], (), [], reason or Reasons(state).of(job), explanation, analysis)
    placement = start.booking.placement
    explanation, analysis = _why_there(state, job, placement)
    explanation += [
        f"{each.attempt.job.spec.name} would be {each.reason.message}." for each in start.oustings
    ]
    victims = [each.attempt.job.id for each in start.oustings]
    workers = by_node(workers_of(placement)) if spec.kind == "slice" else workers_of(placement)
    return Plan(True, workers, placement.spine, victims, None, explanation, analysis)


def _plan_in(state: RegionState, own: Slice, job: Job, never: Reason | None) -> Plan:
    choice = next(ways_to_start(own, job, find_placement), None) if own.is_open and not never else None
    if choice is None:
        return Plan(False, [], (), [], never or wait_in(own, job), [])
    placement = choice.as_placement()
    return Plan(True, workers_of(placement), placement.spine, [], None, *_why_there(state, job, placement))


def why(state: RegionState, job_id: str) -> Why:
    job = state.job(job_id)
    last = job.attempt or (job.runs[-1] if job.outcome and job.runs else None)
    if last:
        explanation, analysis = _why_there(state, job, last.placement)
    elif job.outcome or job.suspended or job.in_slice or job.as_array or job.as_service:
        explanation, analysis = [], Analysis()
    else:
        explanation, analysis = _why_not(state, job)
    if state.reservations.of(job):
        explanation.append(
            "It holds a reservation: jobs that started after it took that will make way for it."
        )
    record = job_record(state, job_id)
    return Why(record, explanation, place_in_line(state, job), latest_start_s(state, job), analysis)


def _start_of(state: RegionState, job: Job, now_s: float) -> Start | None:
    account = state.accounts[job.tenant]
    claim = floor_claim(state, account, job)
    with Trial() as trial:
        board = Board(state, now_s, find_placement, trial, set())
        for way in [*([claim] if claim else []), *([None] if job.spec.preemptible else [])]:
            found = in_free_room(board, account, job, way)
            start = found if isinstance(found, Start) else by_evicting(board, job, way)
            if start is not None:
                return start
        if job.spec.preemptible and is_only_fragmented(board, job):
            return by_defragmenting(board, job)
    return None


def _why_there(state: RegionState, job: Job, placement: Placement) -> tuple[list[str], Analysis]:
    gpus = sum(len(part.workers) for part in placement.parts) * len(placement.devices[0].gpus)
    demand = resized(job.demand, gpus)
    analysis = analyse_placement(state.federation, demand, placement)
    return [*describe_placement(state.federation, demand, placement), *describe_analysis(analysis)], analysis


def _why_not(state: RegionState, job: Job) -> tuple[list[str], Analysis]:
    analysis = analyse_miss(state.federation, resized(job.demand, job.sizes[0]))
    return describe_analysis(analysis), analysis
