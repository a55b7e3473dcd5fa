"""What a service, and a change to one, must satisfy. Each check raises RefusedError."""

from msgspec.structs import replace

from spanloom_gateway.core.commands import Change, RefusedError
from spanloom_gateway.core.decide import limits
from spanloom_gateway.core.decide.admission import resolve
from spanloom_gateway.core.decide.completion import completed_again
from spanloom_gateway.core.decide.services.schedule import check_schedule, scheduled_at
from spanloom_gateway.core.decide.validation import invalid_job
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.services import as_service, peak_replicas
from spanloom_schemas.errors import describe_unknown
from spanloom_schemas.log.decisions import Decision, ServiceChanged, ServiceScheduled, ServiceUpdated
from spanloom_schemas.log.services import PROGRAM_KEYS, SETTING_KEYS, Service, apply_change, given_fields
from spanloom_schemas.spec.job import JobChange, JobSpec

_NEEDS = ("per_worker", "accelerator", "worker_sets")  # which a new template may change
_ONLY_FOR_SERVICES = ("replicas", "ports", "readiness", "schedule", "rollout")
_NOT_FOR_SERVICES = {
    "slice": "a service cannot have this",
    "array": "a service cannot have this",
    "after": "a service cannot have this",
    "min_gpus": "a service grows and shrinks by whole replicas",
    "sizes": "a service grows and shrinks by whole replicas",
}


def check_spec(spec: JobSpec) -> None:
    if spec.kind != "service":
        for key in _ONLY_FOR_SERVICES:
            if getattr(spec, key) not in (None, {}):
                raise invalid_job(key, "only a service has this; add `kind: service`")
        return
    for key, cause in _NOT_FOR_SERVICES.items():
        if getattr(spec, key) not in (None, ()):
            raise invalid_job(key, cause)
    _check_ports(spec)
    if spec.schedule is not None:
        check_schedule(spec.schedule)


def _check_ports(spec: JobSpec) -> None:
    names: dict[int, str] = {}
    for name, number in spec.ports.items():
        if names.setdefault(number, name) != name:
            raise invalid_job(f"ports.{name}", f"{number} is already the port {names[number]}")
    has_override = any(override.image or override.template for override in spec.per_cluster.values())
    if spec.ports and not (spec.command or spec.image or spec.template or spec.roles or has_override):
        raise invalid_job("ports", "nothing would listen; add an `image`, a `command` or a `template`")
    if spec.readiness is not None:
        if not spec.ports:
            raise invalid_job("readiness", "there is nothing to check; add `ports`, such as {http: 8000}")
        if (port := spec.readiness.port) is not None and port not in spec.ports:
            raise invalid_job("readiness.port", describe_unknown("port", port, spec.ports))


def check_new(state: RegionState, spec: JobSpec, tenant: str) -> None:
    """Checks a new service's count, and its name, by which clients and Kubernetes find it."""
    if spec.kind != "service":
        return
    for other in state.services.by_tenant.get(tenant, ()):
        if other.spec.name == spec.name:
            raise RefusedError(
                "conflict", f"name: {tenant} has a service {spec.name} already; update or scale {other.id}"
            )
    limits.check_copies(spec, "replicas", peak_replicas(spec))
    _check_count(state, spec, tenant)


def _check_count(state: RegionState, spec: JobSpec, tenant: str) -> None:
    """Holds all of a tenant's replicas to the limit on waiting jobs, since every one may come to wait."""
    services = map(as_service, state.services.by_tenant.get(tenant, ()))
    others = (service.spec for service in services if service and service.spec.name != spec.name)
    count, limit = sum(map(peak_replicas, (spec, *others))), state.config.policy.most_waiting_jobs
    if count > limit:
        cause = f"{tenant}'s services would have {count:,} replicas, and the policy's limit is {limit:,}"
        raise RefusedError("too_many_waiting", f"replicas: {cause}")


def change_service(state: RegionState, job: Job, command: Change, now_s: float) -> list[Decision]:
    """Returns the events for the keys of a change that only a service has."""
    change, service = command.change, as_service(job)
    if replica := job.membership.replica:
        raise RefusedError(
            "conflict",
            f"{job.spec.name} is a replica; change its service {replica.service_name}, {replica.service}",
        )
    settings, program = given_fields(change, SETTING_KEYS), given_fields(change, PROGRAM_KEYS)
    if not (settings or program):
        return []
    if service is None:
        key = next(iter(settings | program))
        raise RefusedError("not_a_service", f"{key}: {job.spec.name} is not a service")
    spec = completed_again(state, service.spec, apply_change(service.spec, change))
    if program or change.schedule:  # a count must go through, whatever else has changed in the region
        limits.check_numbers(spec)
        limits.check_memory(state, job.tenant)
        check_spec(spec)
        resolve(state, replace(spec, tenant=job.tenant))
    if peak_replicas(spec) > peak_replicas(service.spec):
        _check_count(state, spec, job.tenant)
    if program or peak_replicas(spec) > peak_replicas(service.spec):
        limits.check_copies(spec, "replicas", peak_replicas(spec))
    events: list[Decision] = []
    if settings:
        events.append(ServiceChanged(now_s, command.actor, job.id, **settings))
    if change.schedule is not None:  # the round would follow, but only after the answer
        events.append(ServiceScheduled(now_s, job.id, scheduled_at(change.schedule, now_s)[0]))
    if program:
        _check_image_applies(spec, change)
        update, back_to = JobChange(**program), _matching_revision(service, spec)
        needs = {key: new for key in _NEEDS if (new := getattr(spec, key)) != getattr(service.spec, key)}
        events.append(ServiceUpdated(now_s, command.actor, job.id, update, back_to, **needs))
    return events


def _check_image_applies(spec: JobSpec, change: JobChange) -> None:
    for cluster, override in spec.per_cluster.items():
        if change.image and override.image and change.per_cluster is None:
            raise invalid_job("image", f"{cluster} has an image of its own, so give `per_cluster` as well")


def _matching_revision(service: Service, spec: JobSpec) -> int | None:
    """Returns a revision with the same program, whose replicas can stay."""
    program = given_fields(spec, PROGRAM_KEYS)
    same = (number for number, old in service.revisions.items() if given_fields(old, PROGRAM_KEYS) == program)
    return next(same, None)
