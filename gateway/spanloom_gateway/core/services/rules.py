"""What makes a service wrong in itself."""

from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.core.services.timetable import check_schedule
from spanloom_schemas.errors import describe_unknown
from spanloom_schemas.spec.job import JobSpec

_ONLY_FOR_SERVICES = ("replicas", "ports", "readiness", "schedule", "rollout")
_NOT_FOR_SERVICES = {
    "min_gpus": "a service grows and shrinks by whole replicas",
    "sizes": "a service grows and shrinks by whole replicas",
    "array": "its copies are its `replicas`",
    "slice": "a service runs in the pool, and not in a slice",
}


def check_service(spec: JobSpec) -> None:
    if spec.kind != "service":
        for key in _ONLY_FOR_SERVICES:
            if getattr(spec, key) not in (None, {}):
                raise _invalid(key, "only a service has this; add `kind: service`")
        return
    for key, cause in _NOT_FOR_SERVICES.items():
        if getattr(spec, key) is not None:
            raise _invalid(key, cause)
    _check_ports(spec)
    if spec.schedule is not None:
        check_schedule(spec.schedule)


def _check_ports(spec: JobSpec) -> None:
    names: dict[int, str] = {}
    for name, number in spec.ports.items():
        if names.setdefault(number, name) != name:
            raise _invalid(f"ports.{name}", f"{number} is already the port {names[number]}")
    overrides = spec.per_cluster.values()
    has_program = any(
        (
            spec.command,
            spec.image,
            spec.template,
            spec.roles,
            *(own.image or own.template for own in overrides),
        )
    )
    if spec.ports and not has_program:
        raise _invalid("ports", "nothing would listen; add an `image`, a `command` or a `template`")
    if spec.readiness is not None:
        if not spec.ports:
            raise _invalid("readiness", "there is nothing to check; add `ports`, such as {http: 8000}")
        if (port := spec.readiness.port) is not None and port not in spec.ports:
            raise _invalid("readiness.port", describe_unknown("port", port, spec.ports))


def _invalid(key: str, message: str) -> RefusedError:
    return RefusedError("invalid_job", f"{key}: {message}")
