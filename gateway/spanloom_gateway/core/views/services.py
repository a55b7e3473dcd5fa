"""Services, as the API gives them."""

from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.core.job import Job
from spanloom_gateway.core.services.replicas import is_ready, is_running, revision_of
from spanloom_gateway.core.state import RegionState
from spanloom_schemas.api.jobs import Endpoints, JobState, ReadyEndpoint, ServiceStatus


def service_state(job: Job) -> JobState:
    """For one that is neither suspended nor ended. With no replicas to run, it has nothing to wait for."""
    if any(map(is_running, job.replicas)) or not (job.as_service and job.as_service.wanted):
        return "running"
    return "starting" if any(each.attempt and each.attempt.is_kept for each in job.replicas) else "queued"


def service_status(state: RegionState, job: Job) -> ServiceStatus | None:
    if (service := job.as_service) is None:
        return None
    ready = [each for each in job.replicas if is_ready(state, each)]
    return ServiceStatus(
        wanted=0 if job.outcome else service.wanted,
        running=sum(map(is_running, job.replicas)),
        ready=len(ready),
        updated=sum(revision_of(each) == service.revision for each in ready),
        revision=service.revision,
        image=service.spec.image,
        schedule=service.spec.schedule,
    )


def endpoints(state: RegionState, job_id: str) -> Endpoints:
    job = state.job(job_id)
    if job.as_service is None:
        raise RefusedError("not_a_service", f"only a service has endpoints, and {job.spec.name} is none")
    found = []
    for each in sorted(job.replicas, key=lambda own: own.number):
        if (
            each.attempt
            and each.as_replica
            and (endpoint := each.as_replica.endpoint)
            and is_ready(state, each)
        ):
            cluster = next(part.cluster for part in each.attempt.placement.parts if 0 in part.workers)
            found.append(ReadyEndpoint(each.id, revision_of(each), cluster, endpoint.address, endpoint.ports))
    return Endpoints(found)
