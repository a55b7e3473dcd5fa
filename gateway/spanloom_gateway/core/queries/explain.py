"""The answers to `plan` and `why`: where a job runs or would run and why, or how long it must wait."""

from bisect import bisect_left
from collections.abc import Callable

from msgspec.structs import replace

from spanloom_gateway.core import effort, faults
from spanloom_gateway.core.decide.booking import floor_claim
from spanloom_gateway.core.decide.calendar.jobs import try_own_nodes
from spanloom_gateway.core.decide.claims import blockers
from spanloom_gateway.core.decide.handlers.jobs import check_submission, why_never_admitted
from spanloom_gateway.core.decide.preemption.candidates import Candidates, Right, preemptor_of
from spanloom_gateway.core.decide.scheduler.nomination import dry_run
from spanloom_gateway.core.decide.slices.jobs import find_room_in
from spanloom_gateway.core.decide.transaction import Nomination, Transaction
from spanloom_gateway.core.demand import parallel_sizes
from spanloom_gateway.core.elasticity import resized
from spanloom_gateway.core.placement.diagnosis.analysis import analyse_placement
from spanloom_gateway.core.placement.diagnosis.misses import analyse_miss
from spanloom_gateway.core.placement.diagnosis.wording import describe_analysis, describe_placement
from spanloom_gateway.core.placement.search import find_any_placement, find_placement
from spanloom_gateway.core.queries.closures import describe_closed
from spanloom_gateway.core.queries.gpu_time import gpu_time, stop_cost
from spanloom_gateway.core.queries.jobs import held_gpus, job_record, parents_of, workers_of
from spanloom_gateway.core.queries.outlook import outlook
from spanloom_gateway.core.queries.reasons import Reasons
from spanloom_gateway.core.queries.slices import merge_slice_workers, why_waiting_in
from spanloom_gateway.core.queries.visibility import AUDITOR, Reader, job_ref
from spanloom_gateway.core.state.arrays import as_array
from spanloom_gateway.core.state.job import Job, Phase
from spanloom_gateway.core.state.queue import age
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.services import as_service
from spanloom_gateway.core.state.slices import Slice, as_gang, as_slice, slice_of
from spanloom_schemas.api.console import JobDetail
from spanloom_schemas.api.jobs import HIDDEN_ID, Analysis, Plan, Why, Worker
from spanloom_schemas.log.decisions import JobSubmitted
from spanloom_schemas.log.gang import Placement
from spanloom_schemas.log.reasons import JobRef, Reason
from spanloom_schemas.spec.job import JobSpec


def plan(
    state: RegionState,
    spec: JobSpec,
    now_s: float,
    reader: Reader = AUDITOR,
    list_workers: Callable[[Placement], list[Worker]] = workers_of,
) -> Plan:
    """Returns what a submission would get now if no other job were waiting. Changes nothing."""
    resolved, slice_ = check_submission(state, spec)
    spec = resolved.spec
    effort.spend(spec.gpus // effort.GPUS_PER_STEP)
    submission = JobSubmitted(now_s, "", "", as_gang(spec), resolved.account.path, resolved.vendor)
    job = Job.submitted(submission, state.jobs.submissions, resolved.demand)
    refusal = why_never_admitted(state, spec, resolved, slice_)
    if slice_ is not None:
        return _plan_in_slice(state, slice_, job, refusal)
    start = None if refusal else try_own_nodes(state, job, now_s) or dry_run(state, job, now_s)
    if not isinstance(start, Nomination):
        reason = refusal or Reasons(state, is_thorough=True).of(job, reader)
        return Plan(False, [], (), [], reason, *_why_not(state, job))
    placement = start.booking.placement
    explanation, analysis = _why_there(state, job, placement)
    victims = [(reader.job_ref(job_ref(state, stop.attempt.job.id)), stop.reason) for stop in start.victims]
    ids = [victim.id if victim else HIDDEN_ID for victim, _ in victims]
    workers = (
        merge_slice_workers("slice", workers_of(placement))
        if spec.kind == "slice"
        else list_workers(placement)
    )
    gangs = (stop.attempt for stop in start.victims if reader.sees(stop.attempt.job.tenant))
    costs = {gang.job.id: stop_cost(state, gang, now_s) for gang in gangs}
    explanation += _describe_victims(victims)
    return Plan(True, workers, placement.spine, ids, None, explanation, analysis, costs)


def _describe_victims(victims: list[tuple[JobRef | None, Reason]]) -> list[str]:
    """Words a plan's victims. Each reason names only the planned job. None is a victim that goes unnamed."""
    sentences = [f"{victim.name} would be {reason.message}." for victim, reason in victims if victim]
    if others := len(victims) - len(sentences):
        jobs = "A job of another tenant" if others == 1 else f"{others:,} jobs of other tenants"
        sentences.append(f"{jobs} would make room for it.")
    return sentences


def _plan_in_slice(state: RegionState, slice_: Slice, job: Job, refusal: Reason | None) -> Plan:
    choice = find_room_in(slice_, job, find_placement) if slice_.is_open and not refusal else None
    if choice is None:
        return Plan(False, [], (), [], refusal or why_waiting_in(slice_, job), [])
    placement = choice.as_placement()
    return Plan(True, workers_of(placement), placement.spine, [], None, *_why_there(state, job, placement))


def why(state: RegionState, job_id: str, reader: Reader = AUDITOR, now_s: float = 0) -> Why:
    """Explains a job's placement, or why it waits. `now_s` matters only if it is past the log's time."""
    job = state.job(job_id)
    effort.spend(job.spec.gpus // effort.GPUS_PER_STEP)
    try:
        return _why(state, job, reader, max(now_s, state.now_s))
    except Exception as error:
        faults.report(job.id, error)
        return Why(
            replace(job_record(state, job.id, reader), reason=faults.DEGRADED), [], None, None, Analysis()
        )


def _why(state: RegionState, job: Job, reader: Reader, now_s: float) -> Why:
    last = job.attempt or (job.runs[-1] if job.outcome and job.runs else None)
    slice_ = as_slice(job)
    is_dependant = slice_.stands_aside if slice_ else job.dependencies and job.dependencies.awaited
    if last:
        explanation, analysis = _why_there(state, job, last.placement)
    elif job.outcome or job.suspended or is_dependant or slice_of(job) or as_array(job) or as_service(job):
        explanation, analysis = [], Analysis()
    else:
        explanation, analysis = _why_not(state, job)
    if state.reservations.of(job):
        explanation.append("It holds a reservation: later jobs keep out of its way, or will make way for it.")
    prospects, stop_s = outlook(state, job, now_s)
    record = job_record(state, job.id, reader, Reasons(state, is_thorough=True))
    return Why(
        record,
        explanation + prospects,
        place_in_line(state, job),
        latest_start_s(state, job),
        analysis,
        stop_s,
        gpu_time(state.ledger, [job.gpu_time], now_s),
    )


def job_detail(state: RegionState, job_id: str, reader: Reader = AUDITOR, now_s: float = 0) -> JobDetail:
    """Returns what `why` does, with the parallel sizes of the job's latest run and the jobs to link to."""
    answer, job = why(state, job_id, reader, now_s), state.job(job_id)
    spec, runs = job.spec, answer.job.runs
    gpus = sum(len(worker.gpus) for worker in runs[-1].workers) if runs else spec.gpus
    evictors = (state.jobs.get(run.preempted_by or "") for run in runs)  # the record hides others' ids
    return JobDetail(
        answer,
        list(parallel_sizes(spec, gpus)),
        held_gpus(job),
        parents_of(state, job),
        {evictor.id: evictor.spec.name for evictor in evictors if evictor},
    )


def _why_there(state: RegionState, job: Job, placement: Placement) -> tuple[list[str], Analysis]:
    demand = resized(job.demand, placement.gpus)
    gang = (job.membership.slice or job).attempt  # a slice's traffic stands for that of its jobs
    analysis = analyse_placement(
        state.federation, demand, placement, gang.footprint.links.sender if gang else None
    )
    if job.outcome:  # today's neighbours were not its own
        analysis = replace(analysis, contention=None)
    where = describe_placement(state.federation, demand, placement)
    kept = _describe_kept_model(job) if len(placement.parts) > 1 else []
    return where + kept + describe_analysis(analysis), analysis


def _why_not(state: RegionState, job: Job) -> tuple[list[str], Analysis]:
    # Other shapes of the job are tried, and each counts its room in every rack.
    effort.spend(sum(len(cluster.leaves) for cluster in state.clusters.values()))
    analysis = analyse_miss(state.federation, resized(job.demand, job.sizes[0]))
    closed = describe_closed(state, job.demand.clusters) if analysis.ruled_out else []
    return describe_analysis(analysis) + closed + _describe_kept_model(job), analysis


def _describe_kept_model(job: Job) -> list[str]:
    """Says why a job that allows several GPU models waits or spans while others are free."""
    usable, asked = job.demand.models or (), job.spec.accelerator.models or ()
    if not job.runs or len(usable) != 1 or len(asked) == 1:
        return []
    cause = "a slice never changes its model" if as_slice(job) else "what it saved may not suit another model"
    return [f"It can use only {usable[0]} GPUs, on which it has run: {cause}."]


def place_in_line(state: RegionState, job: Job) -> int | None:
    """Returns a job's place, from 1, in its slice's or its tenant's queue. Tenants have no fixed order."""
    queue = slice_.queue if (slice_ := slice_of(job)) else state.queue
    bucket = queue.bucket_of.get(job)
    if bucket is None:
        return None
    ahead = 0
    for other in queue.by_leaf[bucket.account]:
        other_rank, rank = (other.class_rank, other.priority), (bucket.class_rank, bucket.priority)
        if other_rank >= rank:
            ahead += len(other.jobs) if other_rank > rank else bisect_left(other.jobs, job.number, key=age)
    return ahead + 1


def latest_start_s(state: RegionState, job: Job) -> float | None:
    """Returns the latest start of a claim, or of a reservation that time limits will satisfy, else None."""
    if job.attempt is not None and job.attempt.phase is Phase.CLAIMED:
        return max(
            (gang.deadline_s or state.now_s for gang in blockers(state, job.attempt) or ()), default=None
        )
    return _reservation_start_s(state, job) if state.reservations.of(job) else None


def _reservation_start_s(state: RegionState, job: Job) -> float | None:
    account, demand = state.accounts[job.tenant], resized(job.demand, job.sizes[0])
    preemptor = preemptor_of(state, job, demand, floor_claim(state, account, job) is not None, state.now_s)
    if preemptor is None:
        return None
    effort.spend(len(state.attempts))
    candidates = Candidates(state, preemptor, state.now_s, ())
    rights = ((gang, candidates.of(gang)) for _, gangs in candidates.groups for gang in gangs)
    evictable = [gang for gang, found in rights if found in ((Right.OWED, 0), (Right.BACKFILL, 0))]
    ends_s = {
        gang: gang.run.start_s + gang.job.spec.time_limit_s + state.grace_s(gang.job)
        for gang in state.attempts.values()
        if gang.is_active
        and gang.run
        and gang.job.spec.time_limit_s
        and state.silent.isdisjoint(gang.clusters)
    }
    ends_s |= dict.fromkeys(
        evictable, max([state.now_s, *(gang.deadline_s or 0 for gang in state.attempts.leaving)])
    )
    with (
        Transaction(state, state.now_s, find_any_placement) as tx,
        tx.minding_calendar(job),
        tx.once_vacated() as trial,
    ):
        for gang in sorted(ends_s, key=ends_s.__getitem__):
            trial.vacate(gang)
            if tx.try_book(account, demand):
                # A job may yet be backfilled onto the reservation, and is then owed its grace.
                return ends_s[gang] + state.tenancy.root.max_grace_s
    return None
