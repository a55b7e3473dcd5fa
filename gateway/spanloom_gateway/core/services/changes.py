"""Decides what a user asks of a service. A change that is refused leaves all of it as it was."""

from msgspec.structs import replace

from spanloom_gateway.core.admission import resolve
from spanloom_gateway.core.commands import Change, RefusedError
from spanloom_gateway.core.job import Job
from spanloom_gateway.core.services.timetable import scheduled_at
from spanloom_gateway.core.state import RegionState
from spanloom_schemas.log.decisions import Decision, ServiceChanged, ServiceScheduled, ServiceUpdated
from spanloom_schemas.log.services import PROGRAM_KEYS, SETTING_KEYS, Service, apply_change, given_fields
from spanloom_schemas.spec.job import JobChange, JobSpec


def check_new_service(state: RegionState, spec: JobSpec, tenant: str) -> None:
    """Its name must be free, because clients find a service by that, as does Kubernetes."""
    if spec.kind != "service":
        return
    for other in state.services.live.values():
        if (other.tenant, other.spec.name) == (tenant, spec.name):
            raise RefusedError(
                "conflict", f"name: {tenant} has a service {spec.name} already; update or scale {other.id}"
            )
    _check_count(state, spec, tenant)


def _check_count(state: RegionState, spec: JobSpec, tenant: str) -> None:
    """Every replica may come to wait, so together they are held to the limit on waiting jobs."""
    services = (own.as_service for own in state.services.live.values() if own.tenant == tenant)
    others = (own.spec for own in services if own and own.spec.name != spec.name)
    count, most = sum(map(_peak, (spec, *others))), state.config.policy.most_waiting_jobs
    if count > most:
        cause = f"{tenant}'s services would have {count:,} replicas, and the policy's limit is {most:,}"
        raise RefusedError("too_many_waiting", f"replicas: {cause}")


def _peak(spec: JobSpec) -> int:
    windows = spec.schedule.windows if spec.schedule else ()
    return max([1 if spec.replicas is None else spec.replicas, *(window.replicas for window in windows)])


def change_service(state: RegionState, job: Job, command: Change, now_s: float) -> list[Decision]:
    """The events for all of a change but `priority` and `suspended`, which any job has."""
    change, service = command.change, job.as_service
    if job.as_replica is not None:
        name, service_id = job.as_replica.service_name, job.as_replica.service
        raise RefusedError(
            "conflict", f"{job.spec.name} is a replica; change its service {name}, {service_id}"
        )
    settings, program = given_fields(change, SETTING_KEYS), given_fields(change, PROGRAM_KEYS)
    if not (settings or program):
        return []
    if service is None:
        key = next(iter(settings | program))
        raise RefusedError("not_a_service", f"{key}: {job.spec.name} is not a service")
    spec = apply_change(service.spec, change)
    if program or change.schedule:  # a count must go through, whatever else has changed in the region
        resolve(state, replace(spec, tenant=job.tenant))
    if _peak(spec) > _peak(service.spec):
        _check_count(state, spec, job.tenant)
    events: list[Decision] = []
    if settings:
        events.append(ServiceChanged(now_s, command.actor, job.id, **settings))
    if change.schedule is not None:  # the round would follow, but only after the answer
        events.append(ServiceScheduled(now_s, job.id, scheduled_at(change.schedule, now_s)[0]))
    if program:
        _check_image_applies(spec, change)
        update, back_to = JobChange(**program), _revision_of(service, spec)
        events.append(ServiceUpdated(now_s, command.actor, job.id, update, back_to))
    return events


def _check_image_applies(spec: JobSpec, change: JobChange) -> None:
    for cluster, override in spec.per_cluster.items():
        if change.image and override.image and change.per_cluster is None:
            raise RefusedError(
                "invalid_job", f"image: {cluster} has an image of its own, so give `per_cluster` as well"
            )


def _revision_of(service: Service, spec: JobSpec) -> int | None:
    """A revision with the same program, whose replicas can stay."""
    program = given_fields(spec, PROGRAM_KEYS)
    return next(
        (at for at, own in service.revisions.items() if given_fields(own, PROGRAM_KEYS) == program), None
    )
