"""Turns a log into a scenario for the simulator: the final region, and each job with its observed work."""

from collections.abc import Iterable
from statistics import fmean

from msgspec import Struct
from msgspec.structs import replace

from spanloom_gateway.core.queries.jobs import job_page
from spanloom_gateway.core.state.job import Job, Run
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.saving import may_have_saved, save_interval_s, saves_on_request
from spanloom_gateway.core.state.services import as_service
from spanloom_gateway.fold.fold import Event
from spanloom_gateway.fold.replay import Replay, read_whole_log
from spanloom_schemas.api.jobs import JobRecord
from spanloom_schemas.errors import InputError
from spanloom_schemas.log.decisions import JobCancelled, JobChanged, ServiceChanged, ServiceScheduled
from spanloom_schemas.spec.hardware import ClusterHardware, Inventory, SpineLink
from spanloom_schemas.spec.job import JobSpec
from spanloom_schemas.spec.region import Region
from spanloom_schemas.spec.scenario import Scenario, ScenarioEvent, ScenarioJob


class Workload(Struct, frozen=True):
    scenario: Scenario  # its time begins at the first submission, and a job's name is its id
    start_s: float
    recorded: list[JobRecord]


def workload_of(lines: Iterable[bytes]) -> Workload:
    replay = Replay(read_whole_log(lines), None)
    changes: list[ScenarioEvent] = []  # by the log's clock
    for event in replay.applied():
        if change := _scenario_event(replay.state, event):
            changes.append(change)
    state = replay.state
    # An array's jobs and a service's replicas are made again by their parents.
    jobs = [job for job in state.jobs.by_age if not (job.membership.array or job.membership.replica)]
    # These never ran, and the failure that ended them is not played.
    jobs = [job for job in jobs if not (job.dependencies and job.dependencies.failure)]
    if not jobs:
        raise InputError("it holds no submission to play")
    start_s = min(job.submission.at_s for job in jobs)
    entries = tuple(_scenario_job(state, job, start_s) for job in jobs)
    ends_by_itself = {entry.job.name for entry in entries if entry.runs_s is not None and not entry.job.array}
    events = tuple(
        replace(change, at_s=max(change.at_s, state.jobs[name].submission.at_s) - start_s)
        for change in changes
        if (name := change.cancel or change.scale or change.resize) and name not in ends_by_itself
    )
    scenario = Scenario(_region(state), max(state.now_s - start_s, 0), entries, events)
    return Workload(scenario, start_s, job_page(state, limit=len(state.jobs)).jobs)


def _scenario_event(state: RegionState, event: Event) -> ScenarioEvent | None:
    match event:
        case JobCancelled():
            return ScenarioEvent(event.at_s, cancel=event.job)
        case JobChanged(gpus=int()):
            return ScenarioEvent(event.at_s, resize=event.job, gpus=event.gpus)
        case ServiceChanged() | ServiceScheduled() if service := as_service(state.jobs[event.job]):
            return ScenarioEvent(event.at_s, scale=event.job, replicas=service.wanted)
    return None


def _scenario_job(state: RegionState, job: Job, start_s: float) -> ScenarioJob:
    """Returns the job as a scenario entry. An array runs for the mean time of its uncancelled jobs."""
    submission = job.submission
    members = [state.jobs[f"{job.id}-{index}"] for index in range(submission.spec.array or 0)]
    measured = [member for member in members if member.outcome != "cancelled"] if members else [job]
    works_s = [work_s for member in measured if (work_s := _total_work_s(member)) is not None]
    savers = list(filter(saves_on_request, (job, *members)))
    return ScenarioJob(
        _playable_spec(job),
        at_s=submission.at_s - start_s,
        runs_s=fmean(works_s) if works_s and submission.spec.kind == "job" else None,
        checkpoint_s=_mean([each.saving.save_s for each in savers]) if savers else None,
        checkpoint_every_s=_mean([save_interval_s(each) for each in (job, *members)]) or None,
        restart_s=_mean([each.saving.restart_s for each in (job, *members)]),
    )


def _mean(measurements: list[float | None]) -> float:
    """Returns the mean of those that were taken, or 0."""
    return fmean([max(each, 0) for each in measurements if each is not None] or [0])


def _playable_spec(job: Job) -> JobSpec:
    """Returns the job's spec without its schedule, whose scalings are replayed as events instead."""
    spec = job.submission.spec
    # A service with ports is refused unless it has a program, which a redacted log may not show.
    command = spec.command or (("redacted",) if spec.ports else None)
    return replace(
        spec,
        name=job.id,
        tenant=job.tenant,
        slice=job.submission.slice,
        after=job.submission.after,
        schedule=None,
        command=command,
    )


def _total_work_s(job: Job) -> float | None:
    """Returns a finished job's work. Without checkpoints it starts over, so only its last run counts."""
    if job.outcome is None or not job.runs or job.runs[-1].end_s is None:
        return None
    if not may_have_saved(job):
        return _run_work_s(job, job.runs[-1])
    # A job's own failures are not played, so the time that they cost stays part of its work.
    redone = (gpu_s for cause, gpu_s in job.gpu_time.redone.items() if cause not in ("failure", "time_limit"))
    lost_s = (sum(redone) + sum(job.gpu_time.overhead.values())) / (job.spec.gpus or 1)
    return max(sum(_run_work_s(job, run) for run in job.runs) - lost_s, 0)


def _run_work_s(job: Job, run: Run) -> float:
    """Returns how long the run's work would take at the job's full size."""
    placement = run.placement
    gpus = placement.gpus
    return max((run.end_s or 0) - run.start_s, 0) * (gpus / job.spec.gpus if gpus else 1)


def _region(state: RegionState) -> Region:
    """Returns the region's last hardware, with every node healthy and every link at full capacity."""
    hardware = {}
    for name in state.config.clusters:
        reports = state.federation.spine.reports.get(name, {}).values()
        links = tuple(SpineLink(link.peer, link.gbps, link.latency_us) for link in reports)
        cluster = state.clusters.get(name)
        hardware[name] = ClusterHardware(cluster.inventory if cluster else Inventory((), {}, ()), links)
    return Region(state.config, hardware)
