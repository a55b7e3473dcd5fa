"""Parses a job's pod template, as far as the gateway and the edge rely on it."""

from fnmatch import fnmatchcase
from typing import Any

import msgspec
from msgspec import Struct, field

from spanloom_schemas.spec.job import PerWorker
from spanloom_schemas.spec.quantity import Amounts, amounts, effective_requests
from spanloom_schemas.values import from_milli, to_milli

Json = dict[str, Any]

# GPUs and their parts. The vendors' NICs are under the same domains, and any device class may hold GPUs.
_GPU_RESOURCES = (
    *("nvidia.com/gpu*", "nvidia.com/[pv]gpu", "nvidia.com/mig-*", "amd.com/gpu*", "amd.com/?px_nps*"),
    "deviceclass.resource.kubernetes.io/*",
)


class _Shape(Struct, frozen=True, rename="camel"):
    """The fields that are read here. The API server validates the rest."""


class Requirement(_Shape, frozen=True):
    key: str
    operator: str
    values: tuple[str, ...] = ()


class Term(_Shape, frozen=True):
    match_expressions: tuple[Requirement, ...] = ()
    match_fields: tuple[Requirement, ...] = ()


class _Terms(_Shape, frozen=True):
    node_selector_terms: tuple[Term, ...] = ()


class _NodeAffinity(_Shape, frozen=True):
    required: _Terms = field(default=_Terms(), name="requiredDuringSchedulingIgnoredDuringExecution")


class _Affinity(_Shape, frozen=True):
    node_affinity: _NodeAffinity = _NodeAffinity()


class _Capabilities(_Shape, frozen=True):
    add: tuple[str, ...] = ()


class _Context(_Shape, frozen=True):
    capabilities: _Capabilities = _Capabilities()
    seccomp_profile: Json = field(default_factory=dict)
    app_armor_profile: Json = field(default_factory=dict)


class _Resources(_Shape, frozen=True):
    requests: dict[str, str | float] = field(default_factory=dict)
    limits: dict[str, str | float] = field(default_factory=dict)
    claims: tuple[Json, ...] = ()

    @property
    def requested(self) -> Amounts:
        """The requests, with the limit standing in for each that is missing, as in Kubernetes."""
        return amounts(self.limits | self.requests)


class _Target(_Shape, frozen=True):
    host: str = ""


class _Handler(_Shape, frozen=True):
    http_get: _Target = _Target()
    tcp_socket: _Target = _Target()


class _Lifecycle(_Shape, frozen=True):
    post_start: _Handler = _Handler()
    pre_stop: _Handler = _Handler()


class _EnvSource(_Shape, frozen=True):
    prefix: str = ""


class Container(_Shape, frozen=True):
    name: str = ""
    restart_policy: str | None = None
    env: tuple[Json, ...] = ()
    env_from: tuple[_EnvSource, ...] = ()
    ports: tuple[Json, ...] = ()
    volume_mounts: tuple[Json, ...] = ()
    resources: _Resources = _Resources()
    startup_probe: _Handler = _Handler()
    readiness_probe: _Handler = _Handler()
    liveness_probe: _Handler = _Handler()
    lifecycle: _Lifecycle = _Lifecycle()
    security_context: _Context = _Context()


class _HostPath(_Shape, frozen=True):
    path: str


class _Claim(_Shape, frozen=True):
    resource_claim_template_name: str = ""


class _Volume(_Shape, frozen=True):
    host_path: _HostPath | None = None


class _Dns(_Shape, frozen=True):
    searches: tuple[str, ...] = ()


class Spec(_Shape, frozen=True):
    hostname: str = ""
    subdomain: str = ""
    dns_config: _Dns = _Dns()
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    volumes: tuple[_Volume, ...] = ()
    tolerations: tuple[Json, ...] = ()
    node_selector: dict[str, str] = field(default_factory=dict)
    affinity: _Affinity = _Affinity()
    security_context: _Context = _Context()
    resource_claims: tuple[_Claim, ...] = ()
    resources: _Resources = _Resources()
    overhead: dict[str, str | float] = field(default_factory=dict)

    @property
    def worker(self) -> Container:
        return self.containers[0] if self.containers else Container()

    def requested(self, by_worker: Amounts) -> Amounts:
        """Returns what the whole pod requests, given what its worker's container does."""
        running = (by_worker, *(container.resources.requested for container in self.containers[1:]))
        init = ((each.resources.requested, each.restart_policy) for each in self.init_containers)
        return effective_requests(running, init, self.resources.requested) + amounts(self.overhead)

    def requested_beside_worker(self) -> Amounts:
        """Returns what the pod's sidecars and its overhead take while the worker runs."""
        sidecars = (each for each in self.init_containers if each.restart_policy == "Always")
        requests = (container.resources.requested for container in (*self.containers[1:], *sidecars))
        return sum(requests, amounts(self.overhead))


class _Metadata(_Shape, frozen=True, forbid_unknown_fields=True):
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)


class _Template(_Shape, frozen=True, forbid_unknown_fields=True):
    metadata: _Metadata = _Metadata()
    spec: Spec = Spec()


class Template(Struct, frozen=True):
    labels: dict[str, str]
    annotations: dict[str, str]
    spec: Json
    shape: Spec  # `spec`, typed as far as it is read


def read_template(written: Json | None) -> Template:
    """Parses a template, or returns an empty one for None. Raises msgspec.ValidationError."""
    tree = without_nulls(written or {})
    checked = msgspec.convert(tree, _Template)
    return Template(checked.metadata.labels, checked.metadata.annotations, tree.get("spec", {}), checked.spec)


def as_requests(per_worker: PerWorker) -> Amounts:
    return Amounts(cpu=to_milli(per_worker.cpus), memory=to_milli(per_worker.memory_gib) * 2**30)


def as_per_worker(requests: Amounts) -> PerWorker:
    """Returns the CPUs and memory among a pod's requests, rounded up to what the gateway can book."""
    return PerWorker(from_milli(requests["cpu"]), from_milli(-(-requests["memory"] // 2**30)))


def is_gpu_resource(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in _GPU_RESOURCES)


def without_nulls(tree: Any) -> Any:
    """Returns the JSON tree without its null values, which Kubernetes treats as absent keys."""
    if isinstance(tree, dict):
        return {key: without_nulls(value) for key, value in tree.items() if value is not None}
    return [without_nulls(item) for item in tree] if isinstance(tree, list) else tree
