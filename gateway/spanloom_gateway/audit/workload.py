"""Turns a log into a scenario: its region as it ended, and each job with the work that it was seen to do."""

from collections.abc import Iterable
from statistics import fmean

from msgspec import Struct
from msgspec.structs import replace

from spanloom_gateway.core.queries.jobs import job_page
from spanloom_gateway.core.state.job import Job, Run
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.services import as_service
from spanloom_gateway.fold.fold import Event
from spanloom_gateway.fold.replay import Replay, read_whole_log
from spanloom_schemas.api.jobs import JobRecord
from spanloom_schemas.errors import InputError
from spanloom_schemas.log.decisions import JobCancelled, JobChanged, ServiceChanged, ServiceScheduled
from spanloom_schemas.log.observations import CheckpointPolled, CheckpointSaved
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
    saving: set[str] = set()
    for event in replay.applied():
        if isinstance(event, CheckpointPolled | CheckpointSaved):
            saving.add(event.attempt.job)
        elif change := _change_in(replay.state, event):
            changes.append(change)
    state = replay.state
    # An array's jobs and a service's replicas are made again by their parents.
    jobs = [job for job in state.jobs.by_age if not (job.membership.array or job.membership.replica)]
    if not jobs:
        raise InputError("it holds no submission to play")
    start_s = min(job.submission.at_s for job in jobs)
    entries = tuple(_entry(state, job, start_s, saving) for job in jobs)
    ends_by_itself = {entry.job.name for entry in entries if entry.runs_s is not None and not entry.job.array}
    events = tuple(
        replace(each, at_s=max(each.at_s, state.jobs[name].submission.at_s) - start_s)
        for each in changes
        if (name := each.cancel or each.scale or each.resize) and name not in ends_by_itself
    )
    scenario = Scenario(_region(state), max(state.now_s - start_s, 0), entries, events)
    return Workload(scenario, start_s, job_page(state, limit=len(state.jobs)).jobs)


def _change_in(state: RegionState, event: Event) -> ScenarioEvent | None:
    match event:
        case JobCancelled():
            return ScenarioEvent(event.at_s, cancel=event.job)
        case JobChanged(gpus=int()):
            return ScenarioEvent(event.at_s, resize=event.job, gpus=event.gpus)
        case ServiceChanged() | ServiceScheduled() if service := as_service(state.jobs[event.job]):
            return ScenarioEvent(event.at_s, scale=event.job, replicas=service.wanted)
    return None


def _entry(state: RegionState, job: Job, start_s: float, saving: set[str]) -> ScenarioJob:
    """An array's jobs each need the mean of those that ran their course. Slices and services never do."""
    submission = job.submission
    members = [state.jobs[f"{job.id}-{index}"] for index in range(submission.spec.array or 0)]
    saves = any(each.id in saving for each in (job, *members))
    measured = [each for each in members if each.outcome != "cancelled"] if members else [job]
    needs_s = [need_s for each in measured if (need_s := _need_s(each, saves)) is not None]
    return ScenarioJob(
        _playable(job),
        at_s=submission.at_s - start_s,
        runs_s=fmean(needs_s) if needs_s and submission.spec.kind == "job" else None,
        checkpoint_s=0 if saves else None,
    )


def _playable(job: Job) -> JobSpec:
    """A schedule is played as the scalings that it caused, since a scenario's clock has no time of day."""
    spec = job.submission.spec
    # A service with ports is refused unless it has a program, which a redacted log may not show.
    command = spec.command or (("redacted",) if spec.ports else None)
    return replace(
        spec, name=job.id, tenant=job.tenant, slice=job.submission.slice, schedule=None, command=command
    )


def _need_s(job: Job, saves: bool) -> float | None:
    """A job that does not checkpoint starts over, so its last run is all of its work."""
    counted = job.runs if saves else job.runs[-1:]
    has_ended = job.outcome is not None and bool(counted) and counted[-1].end_s is not None
    return sum(_work_s(job, run) for run in counted) if has_ended else None


def _work_s(job: Job, run: Run) -> float:
    """At the job's full size."""
    placement = run.placement
    gpus = len(placement.devices[0].gpus) * sum(len(part.workers) for part in placement.parts)
    return max((run.end_s or 0) - run.start_s, 0) * (gpus / job.spec.gpus if gpus else 1)


def _region(state: RegionState) -> Region:
    """Healthy, and with its links as built."""
    hardware = {}
    for name in state.config.clusters:
        reports = state.federation.spine.reports.get(name, {}).values()
        links = tuple(SpineLink(link.peer, link.gbps, link.latency_us) for link in reports)
        cluster = state.clusters.get(name)
        hardware[name] = ClusterHardware(cluster.inventory if cluster else Inventory((), {}, ()), links)
    return Region(state.config, hardware)
