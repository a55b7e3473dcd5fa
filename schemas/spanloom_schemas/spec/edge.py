"""The file that `spanloom edge --kubernetes` reads, and the report that the node probe leaves for it."""

from typing import Annotated, Literal

from msgspec import Meta, field

from spanloom_schemas.spec.hardware import IMPLIED_LEVELS, Machine, Network, Nic, NicEntry, Vendor, Wiring
from spanloom_schemas.spec.telemetry import Telemetry
from spanloom_schemas.spec.workload_kinds import WorkloadKind
from spanloom_schemas.values import Amount, Count, Document, Message, Name, PositiveAmount, Token

PROBE_ANNOTATION = "spanloom.io/probe"  # on a Node: its NodeReport, as JSON

Preset = Literal["topograph", "gke", "eks", "oci"]
# observe: reports, and touches no pod. paused: maintains what runs, and starts nothing.
Mode = Literal["observe", "active", "paused"]
Port = Annotated[int, Meta(gt=0, le=65535)]
ObjectName = Annotated[str, Meta(pattern=r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?\Z", max_length=253)]


class Toleration(Document, frozen=True):
    """A Kubernetes toleration, which the workers' pods carry unchanged."""

    key: str = ""  # empty, with `Exists`: every taint
    operator: Literal["Equal", "Exists"] = "Equal"
    value: str = ""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None  # None: any

    def __post_init__(self) -> None:
        if self.operator == "Equal" and not self.key:
            raise ValueError("a toleration needs a `key`, or `operator: Exists` to match every taint")
        if self.operator == "Exists" and self.value:
            raise ValueError("`operator: Exists` takes no `value`")


_GPU_TOLERATIONS = tuple(
    Toleration(key, "Exists", effect="NoSchedule") for key in ("nvidia.com/gpu", "amd.com/gpu")
)


class Level(Document, frozen=True):
    name: Name
    label: Name  # the node label whose value names the domain


class MatchedProfile(Document, frozen=True):
    """The operator's description of a node type. A key that is given overrides what was discovered."""

    matches: tuple[Name, ...]  # patterns for product names, or for `node.kubernetes.io/instance-type`
    gpus: Count | None = None  # given: it matches only nodes with this many
    vendor: Vendor | None = None
    model: Name | None = None
    machine: Machine | None = None
    gpu_cores: Count | None = None
    hbm_gib: Amount | None = None
    cpus: Amount | None = None  # this and `memory_gib` are capped at what is allocatable
    memory_gib: Amount | None = None
    nic_gbps: Amount | None = None
    island_gbps: Amount | None = None
    islands: tuple[tuple[Count, ...], ...] | None = None
    numa: tuple[Count, ...] | None = None
    nics: tuple[NicEntry, ...] | None = None

    def __post_init__(self) -> None:
        if not self.matches:
            raise ValueError("`matches` needs a pattern, such as 'NVIDIA*H100*'")
        if self.gpus is not None:
            nics = tuple(Nic(nic.name, nic.gpus) for nic in self.nics or ())
            Wiring(self.gpus, self.islands, self.numa, nics=nics)  # raises if they disagree
        elif (self.islands, self.numa, self.nics) != (None, None, None):
            raise ValueError("`islands`, `numa` and `nics` need `gpus` beside them")


class Discovery(Document, frozen=True):
    node_selector: dict[Name, str] = field(default_factory=dict)  # labels that a node must all have
    tolerations: tuple[Toleration, ...] = ()  # besides the GPU vendors' own taints
    topology: Literal["auto", "none"] | Preset | tuple[Level, ...] = "auto"  # a list is widest first
    rdma_resources: tuple[Name, ...] = (
        *("rdma/*", "vpc.amazonaws.com/efa", "amd.com/nic", "amd.com/vnic"),
        *("nvidia.com/hostdev", "nvidia.com/mlnxnics"),
    )
    device_classes: dict[Name, ObjectName] = field(default_factory=dict)  # by DRA driver; default: its name
    profiles: dict[Name, MatchedProfile] = field(default_factory=dict)  # tried in the order of their names
    network: Network | None = None
    machine: Machine = "bare_metal"  # for a node whose kind cannot be discovered

    def __post_init__(self) -> None:
        if self.network and self.network.torus:
            raise ValueError("`network` cannot be a torus, because no label gives a node's place in one")
        if isinstance(self.topology, tuple):
            names = [*(level.name for level in self.topology), *IMPLIED_LEVELS]
            if len(set(names)) < len(names):
                implied = ", ".join(IMPLIED_LEVELS)
                raise ValueError(f"the levels of `topology` must differ from each other and from {implied}")

    @property
    def tolerated(self) -> tuple[Toleration, ...]:
        """What workers tolerate. A node with any other hard taint takes no new work."""
        return (*self.tolerations, *_GPU_TOLERATIONS)


class Link(Document, frozen=True):
    """A spine link from this cluster, as built."""

    peer: Token
    gbps: Amount
    latency_us: Amount = 0


class TemplatePolicy(Document, frozen=True):
    """What a job's pod template may ask for beyond an ordinary pod."""

    privileged: bool = False  # also the host's processes, every capability and the loss of confinement
    host_network: bool = False  # also host ports, and probes and hooks that name a host
    capabilities: tuple[Name, ...] = ("IPC_LOCK",)  # while that one is listed, workers with RDMA get it
    host_paths: tuple[Name, ...] = ()  # exactly these; a mount's `subPath` reaches what is below them
    service_accounts: tuple[Name, ...] = ()  # besides the namespace's `default`
    claim_templates: tuple[Name, ...] = ()  # ResourceClaimTemplates, for devices other than the GPUs
    env_from: bool = False  # where it could name other workers' GPUs; safe once NVIDIA's runtime ignores that


class Advertise(Document, frozen=True):
    """Where pods reach the edge's checkpoint URLs. It must outlive the edge's own pod, as a Service does."""

    address: Name
    port: Port = 7421
    listen: Name = "127.0.0.1"  # the address to bind; in a pod, 0.0.0.0


class Lease(Document, frozen=True):
    """The Lease that an edge holds while it acts."""

    namespace: ObjectName = "spanloom"
    name: ObjectName = "spanloom-edge"
    duration_s: Annotated[int, Meta(ge=2, le=3600)] = 15


class FrontDoor(Document, frozen=True):
    """Where the edge takes workloads and SpanloomJobs that people apply. By default, nowhere."""

    namespaces: dict[ObjectName, Name] = field(default_factory=dict)  # the tenant of each
    kinds: tuple[WorkloadKind, ...] = ()  # more rows for the table of kinds


class EdgeConfig(Document, frozen=True):
    region: Token
    cluster: Token
    advertise: Advertise
    mode: Mode = "observe"
    discovery: Discovery = field(default_factory=Discovery)
    links: tuple[Link, ...] = ()
    telemetry: Telemetry | None = None
    # By tenant. A tenant with no entry takes its nearest ancestor's, and then that of `*`.
    namespaces: dict[Name, ObjectName] = field(default_factory=dict)
    front_door: FrontDoor = field(default_factory=FrontDoor)
    templates: TemplatePolicy = TemplatePolicy()
    lease: Lease = Lease()
    rendezvous_port: Annotated[int, Meta(gt=0, le=64000)] = 29500  # the first of 1,024 rendezvous ports
    cluster_domain: ObjectName = "cluster.local"  # the DNS suffix of Services
    holder_image: Name = "busybox:1.37"  # for a job that only holds GPUs; it needs `sleep`
    bind_timeout_s: PositiveAmount = 60  # how long kube-scheduler may find no room for a pod
    pull_timeout_s: PositiveAmount = 60  # how long an image or a secret may be missing, or a login refused
    start_timeout_s: PositiveAmount | None = None  # caps the time that a job gives its pods to start
    ready_timeout_s: PositiveAmount = 600  # how long a pod may run without becoming ready
    not_ready_s: Amount = 60  # how long a node may be NotReady before that counts as its health
    abandon_after_s: PositiveAmount = 60  # the wait for a pod on a dead node, after its grace
    keep_ended_s: Amount = 3600  # how long a pod that ended by itself stays
    keep_logs_gib: PositiveAmount = 4  # of workers' output
    keep_service_s: Amount = 300  # how long a Service keeps its address after its last replica


class NodeReport(Message, frozen=True):
    """What the node probe found. Addresses and UUIDs are in GPU order, and empty if unknown."""

    wiring: Wiring
    vendor: Vendor | None = None
    product: str = ""
    hbm_mib: Count = 0
    pci_addresses: tuple[str, ...] = ()
    uuids: tuple[str, ...] = ()
    partitioned: tuple[Count, ...] = ()  # the GPUs, by index, that MIG or AMD's partitioning has split
    nic_gbps: Amount = 0  # of the slowest NIC that is nearest to some GPU
    machine: Machine | None = None

    def __post_init__(self) -> None:
        if {len(self.pci_addresses), len(self.uuids)} - {0, self.wiring.gpus}:
            raise ValueError("`pci_addresses` and `uuids` need one entry for each GPU")
