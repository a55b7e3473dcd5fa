"""Converts a pod's ports and readiness probe, and a rolling update, to the keys of a service."""

import re
from typing import Annotated

from msgspec import Meta

from spanloom.manifests.objects import Json, Model, Note, PositiveSize, Size, decode, unread_keys
from spanloom.manifests.pod_sets import PodSet, worker_of
from spanloom_schemas.errors import InputError, errors_under, quote
from spanloom_schemas.spec.job import PortName, Readiness, Rollout


class RollingUpdate(Model, frozen=True):
    max_unavailable: Size | str = 1
    max_surge: Size | str = 0


class _Port(Model, frozen=True):
    container_port: Annotated[int, Meta(ge=1, le=65535)]
    name: PortName | None = None
    protocol: str = "TCP"


class _ProbeTarget(Model, frozen=True):
    port: int | str
    path: str = "/"


class _Probe(Model, frozen=True):
    http_get: _ProbeTarget | None = None
    tcp_socket: _ProbeTarget | None = None
    period_seconds: PositiveSize = 10
    timeout_seconds: PositiveSize = 1
    failure_threshold: PositiveSize = 3


class _Server(Model, frozen=True):
    ports: tuple[_Port, ...] = ()
    readiness_probe: _Probe = _Probe()


def serving_of(leader: PodSet, notes: list[Note]) -> Json:
    container = worker_of(leader)
    with errors_under(leader.worker_place):
        server = decode(container, _Server)
    listening = (port for port in server.ports if port.protocol == "TCP")
    ports = {port.name or f"port-{port.container_port}": port.container_port for port in listening}
    probe = server.readiness_probe
    target = probe.http_get or probe.tcp_socket
    port = next((name for name, number in ports.items() if target and target.port in (name, number)), None)
    if not ports:  # the template's probe, if it has one, decides on Kubernetes
        return {}
    place = f"{leader.worker_place}.readinessProbe"
    if port is None:
        if "readinessProbe" in container:
            notes.append(Note(place, "a replica is ready once its first port accepts a connection"))
        return {"ports": ports}
    notes.extend(unread_keys(container["readinessProbe"], probe, place))
    path = f"/{probe.http_get.path.removeprefix('/')}" if probe.http_get else None
    readiness = Readiness(path, port, probe.period_seconds, probe.timeout_seconds, probe.failure_threshold)
    return {"ports": ports, "readiness": readiness}


def rollout_of(rolling: RollingUpdate | None, replicas: int, place: str, notes: list[Note]) -> Rollout | None:
    if rolling is None:
        return None
    extra = -(-_hundredths(rolling.max_surge, replicas, f"{place}.maxSurge") // 100)
    if not extra:
        notes.append(Note(f"{place}.maxSurge", "a rollout starts at least one extra replica"))
    return Rollout(
        extra or 1, _hundredths(rolling.max_unavailable, replicas, f"{place}.maxUnavailable") // 100
    )


def _hundredths(share: int | str, replicas: int, place: str) -> int:
    """Converts a count or a percentage of the replicas to hundredths of a replica."""
    if isinstance(share, int):
        return share * 100
    if not re.fullmatch(r"[0-9]{1,4}%", share):
        raise InputError(f"must be a number or a percentage, not {quote(share)}", place=place)
    return int(share[:-1]) * replicas
