"""Reads a LeaderWorkerSet as a service, and gives its pods what its controller would."""

import re
from typing import Annotated, Literal

from msgspec import Meta

from spanloom.manifests.objects import Json, Model, Note, Object, PositiveSize, Size, decode, unread_keys
from spanloom.manifests.pod_sets import (
    FIRST_WORKER,
    JOB_ID,
    WORKER,
    PodSet,
    Workload,
    read_pod_set,
    with_identity,
    with_variables,
)
from spanloom_schemas.errors import InputError, errors_under, quote
from spanloom_schemas.spec.job import PortName, Readiness, ReplicaCount, Rollout

EXCLUSIVE = "leaderworkerset.sigs.k8s.io/exclusive-topology"

_PREFIX = "leaderworkerset.sigs.k8s.io/"
_GROUP = "spec.leaderWorkerTemplate"
_ROLLING = "spec.rolloutStrategy.rollingUpdateConfiguration"
_REPLICA = "$(SPANLOOM_REPLICA)"


class _Group(Model, frozen=True):
    worker_template: Json
    leader_template: Json | None = None
    size: PositiveSize = 1


class _RollingUpdate(Model, frozen=True):
    max_unavailable: Size | str = 1
    max_surge: Size | str = 0


class _Strategy(Model, frozen=True):
    rolling_update_configuration: _RollingUpdate | None = None


class _Network(Model, frozen=True):
    subdomain_policy: Literal["Shared", "UniquePerReplica"] = "Shared"


class _Spec(Model, frozen=True):
    leader_worker_template: _Group
    replicas: ReplicaCount = 1
    rollout_strategy: _Strategy = _Strategy()
    network_config: _Network = _Network()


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


class LeaderWorkerSet(Object, frozen=True):
    spec: _Spec

    def workload(self, name: str, notes: list[Note]) -> Workload:
        spec, group = self.spec, self.spec.leader_worker_template
        templates = {"leaderTemplate": group.leader_template, "workerTemplate": group.worker_template}
        key = "leaderTemplate" if group.leader_template else "workerTemplate"
        pod_sets = [read_pod_set("leader", 1, templates[key] or {}, f"{_GROUP}.{key}", notes)]
        if group.size > 1:
            place = f"{_GROUP}.workerTemplate"
            pod_sets.append(read_pod_set("worker", group.size - 1, group.worker_template, place, notes))
        settings = {"kind": "service", "replicas": spec.replicas, "rollout": _rollout(spec, notes)}
        return Workload(
            [_label_pods(pods, name, spec) for pods in pod_sets],
            None,  # each replica has a leader of its own
            settings | _serving(pod_sets[0], notes),
            at_once=spec.replicas,
            group_domain=self.metadata.annotations.get(EXCLUSIVE),
        )


def _label_pods(pods: PodSet, name: str, spec: _Spec) -> PodSet:
    leader, size = f"{name}-{_REPLICA}", str(spec.leader_worker_template.size)
    labels = {"name": name, "group-index": _REPLICA, "worker-index": WORKER, "group-key": JOB_ID}
    annotations = {"size": size} | ({} if pods.name == "leader" else {"leader-name": leader})
    pods = with_identity(
        pods,
        {f"{_PREFIX}{key}": value for key, value in labels.items()},
        {f"{_PREFIX}{key}": value for key, value in annotations.items()},
        hostname=leader if pods.name == "leader" else f"{leader}-{WORKER}",
        subdomain=name if spec.network_config.subdomain_policy == "Shared" else leader,
    )
    variables = {"LWS_LEADER_ADDRESS": FIRST_WORKER, "LWS_GROUP_SIZE": size, "LWS_WORKER_INDEX": WORKER}
    return with_variables(pods, variables, override=False)


def _serving(leader: PodSet, notes: list[Note]) -> Json:
    container = leader.template["spec"]["containers"][0]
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


def _rollout(spec: _Spec, notes: list[Note]) -> Rollout | None:
    rolling = spec.rollout_strategy.rolling_update_configuration
    if rolling is None:
        return None
    extra = -(-_hundredths(rolling.max_surge, spec.replicas, "maxSurge") // 100)
    if not extra:
        notes.append(Note(f"{_ROLLING}.maxSurge", "a rollout starts at least one extra replica"))
    return Rollout(extra or 1, _hundredths(rolling.max_unavailable, spec.replicas, "maxUnavailable") // 100)


def _hundredths(share: int | str, replicas: int, key: str) -> int:
    """Converts a count or a percentage of the replicas to hundredths of a replica."""
    if isinstance(share, int):
        return share * 100
    if not re.fullmatch(r"[0-9]{1,4}%", share):
        raise InputError(f"must be a number or a percentage, not {quote(share)}", place=f"{_ROLLING}.{key}")
    return int(share[:-1]) * replicas
