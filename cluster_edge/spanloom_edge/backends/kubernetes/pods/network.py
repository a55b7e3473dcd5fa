"""Builds the Services and NetworkPolicies that parts need, and adds the matching labels and ports to pods."""

import ipaddress
import re
import zlib
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from spanloom_edge.backends.kubernetes.client.objects import Json
from spanloom_edge.backends.kubernetes.pods.builder import Manifests
from spanloom_edge.backends.kubernetes.pods.env import env_field_ref, env_value, merge_env
from spanloom_edge.backends.kubernetes.pods.identity import (
    REVISION_LABEL,
    SERVICE_LABEL,
    SERVING_LABEL,
    SLICE_LABEL,
)
from spanloom_edge.core.environment import ADDRESS_VARIABLE, port_variables
from spanloom_schemas.spec.job import Readiness
from spanloom_schemas.wire.assignments import Gang, Part, Serving

SERVICES = "/api/v1/namespaces/{}/services"
POLICIES = "/apis/networking.k8s.io/v1/namespaces/{}/networkpolicies"

_MAX_SLUG = 48  # with a checksum and `-serve`, a DNS label


class ObjectRef(Struct, frozen=True):
    kind: str  # one of the two paths above
    namespace: str
    name: str

    @property
    def collection(self) -> str:
        return self.kind.format(self.namespace)


def required_objects(gang: Gang, namespace: str) -> list[ObjectRef]:
    refs = [ObjectRef(POLICIES, namespace, f"slice-{gang.slice}")] if gang.slice else []
    if gang.serving and gang.serving.ports:
        refs.append(ObjectRef(SERVICES, namespace, service_name(gang.serving)))
    return refs


def desired_specs(parts: Iterable[tuple[Part, str]]) -> dict[ObjectRef, Json]:
    """Returns the spec of each object that the parts need. They come with their namespaces, oldest first."""
    users: dict[ObjectRef, list[Part]] = {}
    for part, namespace in parts:
        for ref in required_objects(part.gang, namespace):
            users.setdefault(ref, []).append(part)
    build = {SERVICES: _service, POLICIES: _policy}
    return {ref: build[ref.kind](members) for ref, members in users.items()}


def selector_of(spec: Json) -> dict[str, str]:
    return dict(spec.get("selector") or spec.get("podSelector", {}).get("matchLabels", {}))


def service_name(serving: Serving) -> str:
    return f"{_slug(serving.name)}-serve"


def with_networking(manifests: Manifests, gang: Gang, worker: int) -> Manifests:
    """Returns the manifests with the worker's labels and, for a replica, its ports and readiness probe."""
    metadata, spec = manifests.pod["metadata"], manifests.pod["spec"]
    labels = {SLICE_LABEL: gang.slice} if gang.slice else {}
    if serving := gang.serving:
        labels |= {SERVICE_LABEL: _slug(serving.name), REVISION_LABEL: str(serving.revision)}
    if serving and serving.readiness:
        main, *sidecars = spec["containers"]
        main = _with_variables(main, serving.ports)
        if worker == 0:
            labels[SERVING_LABEL] = "true"
            probe = _probe(serving.readiness, serving.ports)
            main |= {"ports": _container_ports(main, serving.ports), "readinessProbe": probe}
        spec = spec | {"containers": [main, *sidecars]}
    metadata = metadata | {"labels": metadata["labels"] | labels}
    return replace(manifests, pod=manifests.pod | {"metadata": metadata, "spec": spec})


def _with_variables(container: Json, ports: dict[str, int]) -> Json:
    overrides = {name: env_value(value) for name, value in port_variables(ports).items()}
    overrides[ADDRESS_VARIABLE] = env_field_ref("status.podIP")
    return container | {"env": merge_env(overrides, container["env"])}


def _container_ports(container: Json, ports: dict[str, int]) -> list[Json]:
    kept = (
        port
        for port in container.get("ports", ())
        if str(port.get("name")) not in ports and port.get("containerPort") not in ports.values()
    )
    return [*({"name": name, "containerPort": number} for name, number in ports.items()), *kept]


def _probe(check: Readiness, ports: dict[str, int]) -> Json:
    assert check.port is not None
    target = {"port": ports[check.port]}
    return ({"httpGet": target | {"path": check.path}} if check.path else {"tcpSocket": target}) | {
        "periodSeconds": max(round(check.period_s), 1),
        "timeoutSeconds": max(round(check.timeout_s), 1),
        "failureThreshold": check.failures,
    }


def _service(parts: list[Part]) -> Json:
    serving = parts[-1].gang.serving
    assert serving is not None
    ports = [{"name": name, "port": number, "targetPort": name} for name, number in serving.ports.items()]
    return {"selector": {SERVICE_LABEL: _slug(serving.name), SERVING_LABEL: "true"}, "ports": ports}


def _policy(parts: list[Part]) -> Json:
    members = {"podSelector": {"matchLabels": {SLICE_LABEL: parts[0].gang.slice}}}
    peers = sorted({address for part in parts for address in part.peers})
    blocks = ({"ipBlock": {"cidr": str(ipaddress.ip_network(address))}} for address in peers)
    return members | {"policyTypes": ["Ingress"], "ingress": [{"from": [members, *blocks]}]}


def _slug(name: str) -> str:
    """Returns the name if it is a valid DNS label, or else a cleaned form with a checksum."""
    slug = re.sub(r"[^a-z0-9]+", "-", name.lower()).lstrip("-0123456789")[:_MAX_SLUG].rstrip("-")
    return name if slug == name else f"{slug or 'service'}-{zlib.crc32(name.encode()):08x}"
