"""What a service shows: its state, its replica counts, its endpoints, and why it is short of replicas."""

from collections.abc import Callable, Iterable

from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.core.queries.visibility import Reader, StoredReason, visible_reason
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.queue import age
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.services import as_service, became_unready, is_ready, is_running, revision_of
from spanloom_schemas.api.jobs import Endpoints, JobState, ReadyEndpoint, ServiceStatus
from spanloom_schemas.errors import count
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.log.services import Service


def service_state(job: Job, service: Service) -> JobState | None:
    """Returns the state that the replicas give a service, or None if it is suspended or has ended."""
    if job.outcome or job.suspended:
        return None
    replicas = job.kind.members
    if not service.wanted or any(map(is_running, replicas)):
        return "running"
    return (
        "starting" if any(replica.attempt and replica.attempt.is_active for replica in replicas) else "queued"
    )


def service_status(state: RegionState, job: Job, service: Service) -> ServiceStatus:
    ready = [replica for replica in job.kind.members if is_ready(replica, state.silent)]
    return ServiceStatus(
        wanted=0 if job.outcome else service.wanted,
        running=sum(map(is_running, job.kind.members)),
        ready=len(ready),
        updated=sum(revision_of(replica) == service.revision for replica in ready),
        revision=service.revision,
        image=service.spec.image,
        schedule=service.spec.schedule,
    )


def endpoints(state: RegionState, job_id: str) -> Endpoints:
    """Returns the address of each of a service's ready replicas, oldest first."""
    service_job = state.job(job_id)
    if as_service(service_job) is None:
        name = service_job.spec.name
        raise RefusedError("not_a_service", f"only a service has endpoints, and {name} is not one")
    ready = []
    for job in sorted(service_job.kind.members, key=age):
        replica = job.membership.replica
        if job.attempt and replica and (endpoint := replica.endpoint) and is_ready(job, state.silent):
            cluster = next(part.cluster for part in job.attempt.placement.parts if 0 in part.workers)
            ready.append(ReadyEndpoint(job.id, replica.revision, cluster, endpoint.address, endpoint.ports))
    return Endpoints(ready)


def service_reason(
    state: RegionState, job: Job, service: Service, reader: Reader, reason_of: Callable[[Job], Reason | None]
) -> Reason | None:
    """Returns why fewer replicas are running, ready or updated than should be, if that is so."""
    if halt := service.halt:
        return visible_reason(state, job, StoredReason(halt.reason, back_to=halt.back_to), reader)
    replicas = job.kind.members
    is_rolling = any(revision_of(replica) != service.revision for replica in replicas)
    if len(replicas) != service.wanted and not is_rolling:
        return Reason("about_to_start", "the next round adds or retires its replicas")
    pending = [replica for replica in replicas if not is_running(replica)]
    if not pending:
        return _why_unready(replicas)
    first = min(pending, key=lambda replica: (replica.attempt is not None, replica.number))
    if (cause := reason_of(first)) is None:
        return None
    running = len(replicas) - len(pending)
    message = (
        f"{running:,} of {count(service.wanted, 'replica')} run, and {first.spec.name} waits: {cause.message}"
    )
    if is_rolling and first.is_waiting:
        message += "; the rollout needs that room, or a larger `rollout.unavailable`"
    return Reason(cause.code, message)


def _why_unready(replicas: Iterable[Job]) -> Reason | None:
    if (first := min(filter(became_unready, replicas), key=age, default=None)) is None:
        return None
    return Reason("unready", f"{first.spec.name} no longer passes its check; cancel it to have it replaced")
