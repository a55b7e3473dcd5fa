"""Why a service has fewer replicas running, or updated, than it should."""

from collections.abc import Callable

from spanloom_gateway.core.job import Job
from spanloom_gateway.core.services.replicas import has_faltered, is_running, revision_of
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.log.services import Service

_UNTENDED = Reason("about_to_start", "the next round adds or retires its replicas")


def shortfall(job: Job, service: Service, reason_of: Callable[[Job], Reason | None]) -> Reason | None:
    if service.halt is not None:
        return service.halt.reason
    is_rolling = any(revision_of(each) != service.revision for each in job.replicas)
    if len(job.replicas) != service.wanted and not is_rolling:
        return _UNTENDED
    behind = [each for each in job.replicas if not is_running(each)]
    first = min(behind, key=lambda each: (each.attempt is not None, each.number), default=None)
    if first is None:
        return _faltering(job)
    if (cause := reason_of(first)) is None:
        return None
    running = len(job.replicas) - len(behind)
    message = f"{running:,} of {service.wanted:,} replicas run, and {first.spec.name} waits: {cause.message}"
    if is_rolling and first.is_waiting:
        message += "; the rollout needs that room, or a larger `rollout.unavailable`"
    return Reason(cause.code, message)


def _faltering(job: Job) -> Reason | None:
    first = min(filter(has_faltered, job.replicas), key=lambda each: each.number, default=None)
    if first is None:
        return None
    return Reason("unready", f"{first.spec.name} no longer passes its check; cancel it to have it replaced")
