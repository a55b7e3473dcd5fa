"""Events about a service and its replicas."""

from itertools import count

from msgspec.structs import replace

from spanloom_gateway.core.evolve import gangs, jobs
from spanloom_gateway.core.evolve.steps import Steps
from spanloom_gateway.core.state.job import Attempt, Membership
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.services import ServiceKind, as_service, has_been_ready, revision_of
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

_MAX_NAME_PREFIX = 232  # leaves room for any replica's number


def changed(state: RegionState, event: ServiceChanged) -> None:
    if service := _live(state, event.job):
        change = JobChange(replicas=event.replicas, schedule=event.schedule, rollout=event.rollout)
        _update(state, event.job, spec=apply_change(service.spec, change))


def updated(state: RegionState, event: ServiceUpdated) -> None:
    if not (service := _live(state, event.job)):
        return
    if event.back_to in service.revisions:  # an update earlier in the same record may have dropped it
        revision = event.back_to
        spec = replace(service.revisions[revision], **given_fields(service.spec, SETTING_KEYS))
    else:
        revision, spec = service.last_revision + 1, apply_change(service.spec, event.change)
        per_worker, accelerator = event.per_worker or spec.per_worker, event.accelerator or spec.accelerator
        spec = replace(spec, per_worker=per_worker, accelerator=accelerator)
        spec = replace(spec, worker_sets=event.worker_sets or spec.worker_sets)
    in_use = set(map(revision_of, state.jobs[event.job].kind.members))
    _update(
        state,
        event.job,
        spec=spec,
        revisions={number: old for number, old in service.revisions.items() if number in in_use}
        | {revision: spec},
        revision=revision,
        last_revision=max(revision, service.last_revision),
        halt=None,
    )
    jobs.measure(state, state.jobs[event.job])


def scheduled(state: RegionState, event: ServiceScheduled) -> None:
    _update(state, event.job, scheduled=event.replicas)


def halted(state: RegionState, event: RolloutHalted) -> None:
    _update(state, event.job, halt=event.halt)


def replicas_added(state: RegionState, event: ReplicasAdded) -> Steps:
    if not (service := _live(state, event.job)):
        return
    job = state.jobs[event.job]
    template = replace(
        service.revisions[event.revision], kind="job", replicas=None, schedule=None, rollout=None
    )
    state.jobs.forget_finished(state.attempts.values())
    taken = {member.membership.replica.index for member in job.kind.members if member.membership.replica}
    free_indices = (index for index in count() if index not in taken)
    for number in range(event.first, event.first + event.count):
        spec = replace(template, name=f"{job.spec.name[:_MAX_NAME_PREFIX]}-{number}", priority=job.priority)
        submission = JobSubmitted(
            event.at_s, job.submission.actor, f"{job.id}-{number}", spec, job.tenant, job.submission.vendor
        )
        membership = Membership(replica=Replica(job.id, job.spec.name, next(free_indices), event.revision))
        replica = jobs.admit(state, submission, membership)
        if job.suspended:
            replica.suspended = True
            state.reindex(replica)
        yield
    _update(state, job.id, made=event.first + event.count)


def replica_retired(state: RegionState, event: ReplicaRetired) -> None:
    job = state.jobs[event.job]
    if job.attempt is not None:
        # One that was never ready has no requests to finish. It may have become so since the decision.
        drain_by_s = event.drain_by_s if has_been_ready(job) else None
        stop = GangStopped(event.at_s, job.attempt.id, "cancelled", event.reason, drain_by_s)
        gangs.apply(state, stop, gangs.stopped)
    jobs.end(state, job, "cancelled", event.reason)


def readiness_changed(state: RegionState, attempt: Attempt, event: ReadinessChanged) -> None:
    membership = attempt.job.membership
    if membership.replica is not None and attempt.run is not None:
        ready_in = attempt.id if event.endpoint else membership.replica.ready_in
        membership.replica = replace(membership.replica, ready_in=ready_in, endpoint=event.endpoint)


def _live(state: RegionState, service_id: str) -> Service | None:
    """Returns the service, or None if it was cancelled earlier in the same record."""
    job = state.services.live.get(service_id)
    return as_service(job) if job else None


def _update(state: RegionState, service_id: str, **changes: object) -> None:
    if (job := state.services.live.get(service_id)) and isinstance(job.kind, ServiceKind):
        job.kind.service = replace(job.kind.service, **changes)
        state.reindex(job)
