"""Services, as the API gives them."""

from collections.abc import Callable

from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.services import as_service, became_unready, is_ready, is_running, revision_of
from spanloom_schemas.api.jobs import Endpoints, JobState, ReadyEndpoint, ServiceStatus
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.log.services import Service


def service_state(job: Job) -> JobState:
    """For one that is neither suspended nor ended. With no replicas to run, it has nothing to wait for."""
    if any(map(is_running, job.kind.members)) or not ((service := as_service(job)) and service.wanted):
        return "running"
    return (
        "starting" if any(each.attempt and each.attempt.is_active for each in job.kind.members) else "queued"
    )


def service_status(state: RegionState, job: Job) -> ServiceStatus | None:
    if (service := as_service(job)) is None:
        return None
    ready = [each for each in job.kind.members if is_ready(each, state.silent)]
    return ServiceStatus(
        wanted=0 if job.outcome else service.wanted,
        running=sum(map(is_running, job.kind.members)),
        ready=len(ready),
        updated=sum(revision_of(each) == service.revision for each in ready),
        revision=service.revision,
        image=service.spec.image,
        schedule=service.spec.schedule,
    )


def endpoints(state: RegionState, job_id: str) -> Endpoints:
    job = state.job(job_id)
    if as_service(job) is None:
        raise RefusedError("not_a_service", f"only a service has endpoints, and {job.spec.name} is none")
    found = []
    for each in sorted(job.kind.members, key=lambda own: own.number):
        if (
            each.attempt
            and each.membership.replica
            and (endpoint := each.membership.replica.endpoint)
            and is_ready(each, state.silent)
        ):
            cluster = next(part.cluster for part in each.attempt.placement.parts if 0 in part.workers)
            found.append(ReadyEndpoint(each.id, revision_of(each), cluster, endpoint.address, endpoint.ports))
    return Endpoints(found)


_UNTENDED = Reason("about_to_start", "the next round adds or retires its replicas")


def shortfall(job: Job, service: Service, reason_of: Callable[[Job], Reason | None]) -> Reason | None:
    if service.halt is not None:
        return service.halt.reason
    is_rolling = any(revision_of(each) != service.revision for each in job.kind.members)
    if len(job.kind.members) != service.wanted and not is_rolling:
        return _UNTENDED
    behind = [each for each in job.kind.members if not is_running(each)]
    first = min(behind, key=lambda each: (each.attempt is not None, each.number), default=None)
    if first is None:
        return _faltering(job)
    if (cause := reason_of(first)) is None:
        return None
    running = len(job.kind.members) - len(behind)
    message = f"{running:,} of {service.wanted:,} replicas run, and {first.spec.name} waits: {cause.message}"
    if is_rolling and first.is_waiting:
        message += "; the rollout needs that room, or a larger `rollout.unavailable`"
    return Reason(cause.code, message)


def _faltering(job: Job) -> Reason | None:
    first = min(filter(became_unready, job.kind.members), key=lambda each: each.number, default=None)
    if first is None:
        return None
    return Reason("unready", f"{first.spec.name} no longer passes its check; cancel it to have it replaced")
