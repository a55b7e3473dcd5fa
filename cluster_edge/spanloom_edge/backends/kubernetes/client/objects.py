"""The fields of pods, claims and namespaces that the edge reads. It caches every pod, so no others."""

from typing import Any

from msgspec import Struct, field

Json = dict[str, Any]
Key = tuple[str, str]  # namespace and name


class _Object(Struct, frozen=True, rename="camel", gc=False):
    pass


class Metadata(_Object, frozen=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    creation_timestamp: str = ""
    deletion_timestamp: str | None = None
    deletion_grace_period_seconds: int = 0
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)


class Namespace(_Object, frozen=True):
    metadata: Metadata = field(default_factory=Metadata)

    @property
    def forbids_capabilities(self) -> bool:
        """Whether its label has Pod Security refuse a pod that adds one, such as IPC_LOCK."""
        return self.metadata.labels.get("pod-security.kubernetes.io/enforce", "privileged") != "privileged"


class _Limits(_Object, frozen=True):
    storage: str | None = field(default=None, name="ephemeral-storage")


class Resources(_Object, frozen=True):
    requests: dict[str, str] = field(default_factory=dict)
    limits: _Limits = _Limits()


class _Port(_Object, frozen=True):
    host_port: int = 0  # on the host's network, the server sets it for every port
    protocol: str = "TCP"


class _EmptyDir(_Object, frozen=True):
    size_limit: str | None = None


class _Volume(_Object, frozen=True):
    empty_dir: _EmptyDir = _EmptyDir()


class Container(_Object, frozen=True):
    name: str = ""
    resources: Resources = Resources()
    ports: tuple[_Port, ...] = ()
    liveness_probe: _Object | None = None
    startup_probe: _Object | None = None
    restart_policy: str | None = None  # `Always` makes an init container a sidecar


class Named(_Object, frozen=True):
    name: str


class PodSpec(_Object, frozen=True):
    node_name: str | None = None
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    overhead: dict[str, str] | None = None
    resources: Resources | None = None
    scheduling_gates: tuple[Named, ...] = ()
    resource_claims: tuple[Named, ...] = ()
    volumes: tuple[_Volume, ...] = ()
    active_deadline_seconds: int | None = None


class Condition(_Object, frozen=True):
    type: str
    status: str = ""
    reason: str = ""
    message: str = ""


class Detail(_Object, frozen=True):
    reason: str = ""
    message: str = ""
    exit_code: int = 0
    finished_at: str | None = None


class ContainerState(_Object, frozen=True):
    waiting: Detail | None = None
    terminated: Detail | None = None


class ContainerStatus(_Object, frozen=True):
    name: str
    state: ContainerState = ContainerState()
    image_id: str = field(default="", name="imageID")


class PodStatus(_Object, frozen=True):
    phase: str = "Pending"
    reason: str = ""
    message: str = ""
    pod_ip: str | None = field(default=None, name="podIP")
    conditions: tuple[Condition, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()


class Pod(_Object, frozen=True):
    metadata: Metadata
    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()

    @property
    def has_ended(self) -> bool:
        """Whether the pod's processes are gone, so that it holds nothing on its node."""
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def is_ending(self) -> bool:
        """Whether all its containers have exited. Its phase follows once its sandbox is down."""
        statuses = self.status.container_statuses
        return self.has_ended or (bool(statuses) and all(each.state.terminated for each in statuses))

    def condition(self, kind: str, status: str) -> Condition | None:
        return next((c for c in self.status.conditions if (c.type, c.status) == (kind, status)), None)


class AllocatedDevice(_Object, frozen=True):
    driver: str
    pool: str
    device: str
    admin_access: bool = False  # for monitoring: it leaves the device free


class _AllocatedDevices(_Object, frozen=True):
    results: tuple[AllocatedDevice, ...] = ()


class _Allocation(_Object, frozen=True):
    devices: _AllocatedDevices = _AllocatedDevices()


class _ClaimStatus(_Object, frozen=True):
    allocation: _Allocation = _Allocation()


class Claim(_Object, frozen=True):
    metadata: Metadata
    status: _ClaimStatus = _ClaimStatus()

    @property
    def devices(self) -> set[tuple[str, str, str]]:
        """The allocated devices, each as its driver, pool and name."""
        results = self.status.allocation.devices.results
        return {(item.driver, item.pool, item.device) for item in results if not item.admin_access}
