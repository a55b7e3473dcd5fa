"""The Services and NetworkPolicies that parts need, and what their pods carry so that those select them."""

import ipaddress
import re
import zlib
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from spanloom_edge.backends.kubernetes import env
from spanloom_edge.backends.kubernetes.client.objects import Json
from spanloom_edge.backends.kubernetes.pods.builder import Manifests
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


class Place(Struct, frozen=True):
    kind: str  # one of the two paths above
    namespace: str
    name: str

    @property
    def collection(self) -> str:
        return self.kind.format(self.namespace)


def places_of(gang: Gang, namespace: str) -> list[Place]:
    places = [Place(POLICIES, namespace, f"slice-{gang.slice}")] if gang.slice else []
    if gang.serving and gang.serving.ports:
        places.append(Place(SERVICES, namespace, service_name(gang.serving)))
    return places


def wanted_specs(parts: Iterable[tuple[Part, str]]) -> dict[Place, Json]:
    """For parts with their namespaces, oldest first."""
    wanters: dict[Place, list[Part]] = {}
    for part, namespace in parts:
        for place in places_of(part.gang, namespace):
            wanters.setdefault(place, []).append(part)
    build = {SERVICES: _service, POLICIES: _policy}
    return {place: build[place.kind](theirs) for place, theirs in wanters.items()}


def selector_of(spec: Json) -> dict[str, str]:
    return dict(spec.get("selector") or spec.get("podSelector", {}).get("matchLabels", {}))


def service_name(serving: Serving) -> str:
    return f"{_slug(serving.name)}-serve"


def connect(manifests: Manifests, gang: Gang, worker: int) -> Manifests:
    """Adds a worker's labels and, for a replica, its ports and its probe."""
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
    ours = {name: env.source(value) for name, value in port_variables(ports).items()}
    ours[ADDRESS_VARIABLE] = env.field("status.podIP")
    return container | {"env": env.merged(ours, container["env"])}


def _container_ports(container: Json, ports: dict[str, int]) -> list[Json]:
    theirs = (
        port
        for port in container.get("ports", ())
        if str(port.get("name")) not in ports and port.get("containerPort") not in ports.values()
    )
    return [*({"name": name, "containerPort": number} for name, number in ports.items()), *theirs]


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
    """The name itself where DNS allows it, and otherwise a form that no other name is likely to share."""
    slug = re.sub(r"[^a-z0-9]+", "-", name.lower()).lstrip("-0123456789")[:_MAX_SLUG].rstrip("-")
    return name if slug == name else f"{slug or 'service'}-{zlib.crc32(name.encode()):08x}"
