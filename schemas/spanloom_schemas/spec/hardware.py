"""A cluster's hardware, as its edge reports it: nodes, their wiring, the network and the spine links."""

from enum import IntEnum
from typing import Annotated, Literal

from msgspec import Meta, field

from spanloom_schemas.errors import count
from spanloom_schemas.spec.telemetry import Telemetry
from spanloom_schemas.values import (
    Amount,
    Count,
    Document,
    Message,
    Name,
    PositiveAmount,
    PositiveCount,
    Token,
)

MAX_GPUS_PER_NODE = 64
IMPLIED_LEVELS = ("island", "node", "cluster", "region")

Vendor = Literal["nvidia", "amd"]
Machine = Literal["bare_metal", "virtual"]
Standing = Literal["trusted", "suspect", "closed"]  # what a node's history of failures has earned it
Health = Literal["healthy", "throttled", "faulty", "down"]
GpuCount = Annotated[int, Meta(ge=0, le=MAX_GPUS_PER_NODE)]


class Distance(IntEnum):
    """The farthest thing that a PCIe path crosses. `nvidia-smi` says PIX, PXB, PHB, NODE and SYS."""

    SWITCH = 0
    SWITCHES = 1
    HOST_BRIDGE = 2
    NUMA_NODE = 3
    SOCKETS = 4


class Nic(Message, frozen=True):
    """An RDMA NIC."""

    name: Name
    gpus: tuple[Count, ...] = ()  # the GPUs that have no nearer NIC
    distances: tuple[Distance, ...] | None = None  # to each GPU


class NicEntry(Document, frozen=True):
    name: Name
    gpus: tuple[Count, ...] = ()


class Wiring(Message, frozen=True):
    """How one node's GPUs are connected. None means unknown, which is not the same as none."""

    gpus: GpuCount
    islands: tuple[tuple[Count, ...], ...] | None = None  # NVLink or xGMI groups of two or more
    numa: tuple[Count, ...] | None = None  # of each GPU
    cpu_lists: tuple[str, ...] | None = None  # the CPUs beside each GPU, such as `0-55,112-167`
    nics: tuple[Nic, ...] = ()
    fast_links: tuple[tuple[Count, ...], ...] | None = None  # NVLinks or xGMI links between two GPUs
    distances: tuple[tuple[Distance, ...], ...] | None = None  # over PCIe, between two GPUs

    def __post_init__(self) -> None:
        joined = [gpu for island in self.islands or () for gpu in island]
        if len(set(joined)) < len(joined):
            raise ValueError("`islands` names a GPU twice; each is in one island at most")
        for gpu in (*joined, *(gpu for nic in self.nics for gpu in nic.gpus)):
            if gpu >= self.gpus:
                raise ValueError(
                    f"GPU {gpu} is named, but the node has {count(self.gpus, 'GPU')}, numbered from 0"
                )
        if len({nic.name for nic in self.nics}) < len(self.nics):
            raise ValueError("`nics` names a NIC twice")
        per_gpu = {
            "numa": [self.numa],
            "cpu_lists": [self.cpu_lists],
            "nics": [nic.distances for nic in self.nics],
            "fast_links": [self.fast_links, *(self.fast_links or ())],
            "distances": [self.distances, *(self.distances or ())],
        }
        for key, rows in per_gpu.items():
            if any(row is not None and len(row) != self.gpus for row in rows):  # type: ignore[attr-defined]
                raise ValueError(f"`{key}` needs one entry for each GPU, and the node has {self.gpus}")

    def near_nics(self, gpu: int) -> list[Nic]:
        """Returns the GPU's nearest NICs, and those that are only more hops away at the same distance."""
        best = {nic.distances[gpu] for nic in self.nics if gpu in nic.gpus and nic.distances}
        return [nic for nic in self.nics if gpu in nic.gpus or (nic.distances and nic.distances[gpu] in best)]


class Profile(Message, frozen=True):
    """A node type. A CPU node has no GPUs, vendor or model."""

    wiring: Wiring
    vendor: Vendor | None = None
    model: str = ""
    gpu_cores: Count = 0  # SMs or CUs, per GPU
    hbm_gib: Amount = 0  # per GPU
    cpus: Amount = 0
    memory_gib: Amount = 0
    nic_gbps: Amount = 0  # per NIC
    island_gbps: Amount = 0  # NVLink or xGMI, per GPU and direction; 0: unknown
    machine: Machine = "bare_metal"


class NodeGroup(Message, frozen=True):
    """Nodes of one type in one place."""

    names: tuple[Name, ...]
    profile: Name
    path: tuple[Name, ...] = ()  # a domain for each of the cluster's levels
    nvlink_domain: Name | None = None


class GlobalLinks(Document, frozen=True):
    between: tuple[Name, Name]
    links: PositiveCount


class Dragonfly(Document, frozen=True):
    """A network whose groups are the domains of the widest level, with every two joined directly."""

    link_gbps: PositiveAmount
    links: PositiveCount = 1  # between two groups, unless `pairs` says otherwise
    pairs: tuple[GlobalLinks, ...] = ()


class Torus(Document, frozen=True):
    """A network whose positions the nodes take in the order of the inventory, last axis fastest."""

    shape: Annotated[tuple[PositiveCount, ...], Meta(min_length=1)]
    link_gbps: PositiveAmount
    wrap: bool = True


class Network(Document, frozen=True):
    """How a cluster's fabric differs from a tree with full bandwidth at every level."""

    # By level: the bandwidth that enters one of its domains from below, over that of its uplinks.
    oversubscription: dict[Name, Annotated[float, Meta(ge=1, le=10**6)]] = field(default_factory=dict)
    rails: Name | None = None  # the level whose domains have a switch for each GPU index
    dragonfly: Dragonfly | None = None
    torus: Torus | None = None
    sharp: bool = False  # its switches can reduce


class Inventory(Message, frozen=True):
    levels: tuple[Name, ...]  # widest first
    profiles: dict[Name, Profile]
    groups: tuple[NodeGroup, ...]
    network: Network | None = None

    def __post_init__(self) -> None:
        if len({*self.levels, *IMPLIED_LEVELS}) < len(self.levels) + len(IMPLIED_LEVELS):
            raise ValueError(f"levels must differ from each other and from {', '.join(IMPLIED_LEVELS)}")
        for group in self.groups:
            if group.profile not in self.profiles:
                raise ValueError(f"profile {group.profile!r} is not defined")
            if len(group.path) != len(self.levels):
                raise ValueError(f"path {group.path} needs one domain for each of {self.levels}")


class SpineLink(Message, frozen=True):
    """One end's view of a link to another cluster. Rates are for each direction."""

    peer: Token
    gbps: Amount  # as built
    latency_us: Amount = 0
    working_gbps: Amount | None = None  # now, where that differs
    outside_gbps: Amount = 0  # traffic that is not our jobs'
    stale: bool = False  # its readings have stopped, so it takes no new reservations
    loss: Amount = 0  # the fraction of packets or probes
    congested: bool = False  # by ECN or PFC marks


class ClusterHardware(Message, frozen=True):
    """The hardware that one edge reports."""

    inventory: Inventory
    links: tuple[SpineLink, ...] = ()
    telemetry: Telemetry | None = None
