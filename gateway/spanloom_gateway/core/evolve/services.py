"""Events about a service and its replicas."""

from itertools import count

from msgspec.structs import replace

from spanloom_gateway.core.evolve import gangs, jobs
from spanloom_gateway.core.job import Attempt, Job
from spanloom_gateway.core.services.replicas import has_been_ready
from spanloom_gateway.core.state import RegionState
from spanloom_schemas.log.decisions import (
    GangStopped,
    JobSubmitted,
    ReplicaRetired,
    ReplicasAdded,
    RolloutHalted,
    ServiceChanged,
    ServiceScheduled,
    ServiceUpdated,
)
from spanloom_schemas.log.observations import ReadinessChanged
from spanloom_schemas.log.services import SETTING_KEYS, Replica, Service, apply_change, given_fields
from spanloom_schemas.spec.job import JobChange

_MAX_OF_A_NAME = 232  # leaves room for any replica's number


def changed(state: RegionState, event: ServiceChanged) -> None:
    if found := _live(state, event.job):
        job, service = found
        change = JobChange(replicas=event.replicas, schedule=event.schedule, rollout=event.rollout)
        _keep(state, job, replace(service, spec=apply_change(service.spec, change)))


def updated(state: RegionState, event: ServiceUpdated) -> None:
    if not (found := _live(state, event.job)):
        return
    job, service = found
    if event.back_to in service.revisions:  # an update earlier in the same record may have dropped it
        revision = event.back_to
        spec = replace(service.revisions[revision], **given_fields(service.spec, SETTING_KEYS))
    else:
        revision, spec = service.last_revision + 1, apply_change(service.spec, event.change)
    in_use = {each.as_replica.revision for each in job.replicas if each.as_replica}
    service = replace(
        service,
        spec=spec,
        revisions={at: own for at, own in service.revisions.items() if at in in_use} | {revision: spec},
        revision=revision,
        last_revision=max(revision, service.last_revision),
        halt=None,
    )
    _keep(state, job, service)


def scheduled(state: RegionState, event: ServiceScheduled) -> None:
    if found := _live(state, event.job):
        _keep(state, found[0], replace(found[1], scheduled=event.replicas))


def halted(state: RegionState, event: RolloutHalted) -> None:
    if found := _live(state, event.job):
        _keep(state, found[0], replace(found[1], halt=event.halt))


def replicas_added(state: RegionState, event: ReplicasAdded) -> None:
    if not (found := _live(state, event.job)):
        return
    job, service = found
    spec, name = (
        replace(service.revisions[event.revision], kind="job", replicas=None, schedule=None, rollout=None),
        job.spec.name,
    )
    state.forget_finished()
    taken = {each.as_replica.index for each in job.replicas if each.as_replica}
    free_indices = (index for index in count() if index not in taken)
    for number in range(event.first, event.first + event.count):
        own = replace(spec, name=f"{name[:_MAX_OF_A_NAME]}-{number}", priority=job.priority)
        submission = JobSubmitted(
            event.at_s, job.submission.actor, f"{job.id}-{number}", own, job.tenant, job.submission.vendor
        )
        replica = jobs.admit(state, submission)
        replica.as_replica = Replica(job.id, name, next(free_indices), event.revision)
        replica.suspended = job.suspended
        state.file(replica)
    _keep(state, job, replace(service, made=event.first + event.count))


def replica_retired(state: RegionState, event: ReplicaRetired) -> None:
    job = state.jobs[event.job]
    if job.attempt is not None:
        # One that was never ready has no requests to finish. It may have become so since the decision.
        drain_by_s = event.drain_by_s if has_been_ready(job) else None
        stop = GangStopped(event.at_s, job.attempt.id, "cancelled", event.reason, drain_by_s)
        gangs.apply(state, stop, gangs.stopped)
    jobs.end(state, job, "cancelled", event.reason)


def readiness_changed(state: RegionState, attempt: Attempt, event: ReadinessChanged) -> None:
    job = attempt.job
    if job.as_replica is not None and attempt.run is not None:
        ready_in = attempt.id if event.endpoint else job.as_replica.ready_in
        job.as_replica = replace(job.as_replica, ready_in=ready_in, endpoint=event.endpoint)


def _live(state: RegionState, service_id: str) -> tuple[Job, Service] | None:
    """None if it was cancelled earlier in the same record."""
    job = state.services.live.get(service_id)
    return (job, job.as_service) if job and job.as_service else None


def _keep(state: RegionState, job: Job, service: Service) -> None:
    job.as_service = service
    state.file(job)
