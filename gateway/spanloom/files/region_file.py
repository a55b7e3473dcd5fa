"""The keys of a region file, as its author writes them."""

from typing import Annotated

from msgspec import Meta, field

from spanloom_schemas.spec.hardware import GpuCount, Machine, Network, NicEntry, Vendor
from spanloom_schemas.spec.region import KeyRange, Policy, Switch, Tenant, Volume
from spanloom_schemas.spec.telemetry import Telemetry
from spanloom_schemas.values import Amount, Count, Document, Name, Token

# Like a Name, with no limit on its length.
Line = Annotated[str, Meta(pattern=r"^[^\x00-\x1f\x7f-\x9f]+\Z")]
CpuList = Annotated[str, Meta(pattern=r"^[0-9]{1,6}(-[0-9]{1,6})?(,[0-9]{1,6}(-[0-9]{1,6})?)*\Z")]


class ProfileEntry(Document, frozen=True):
    vendor: Vendor | None = None
    model: Name | None = None
    matches: tuple[Name, ...] = ()  # the discovered product names that mean this profile
    gpus: GpuCount | None = None  # None: as many as the dump has
    gpu_cores: Count = 0
    hbm_gib: Amount = 0
    cpus: Amount = 0
    memory_gib: Amount = 0
    nic_gbps: Amount = 0
    island_gbps: Amount = 0
    machine: Machine = "bare_metal"
    wiring: Line | None = None
    islands: tuple[tuple[Count, ...], ...] | None = None
    numa: tuple[Count, ...] | None = None
    nics: tuple[NicEntry, ...] | None = None
    cpu_lists: tuple[CpuList, ...] | None = None


class NodesEntry(Document, frozen=True):
    names: Annotated[str, Meta(min_length=1)] | Annotated[tuple[Name, ...], Meta(min_length=1)]
    profile: Name | None = None  # None: the cluster's
    at: dict[Name, Name] = field(default_factory=dict)
    nvlink_domain: Name | None = None
    machine: Machine | None = None  # None: the cluster's


class ClusterEntry(Document, frozen=True):
    name: Token
    levels: tuple[Name, ...] = ()
    fabric: Line | None = None
    profile: Name | None = None
    machine: Machine | None = None  # None: each node's profile's
    nodes: tuple[NodesEntry, ...] = ()
    network: Network | None = None
    telemetry: Telemetry | None = None


class LinkEntry(Document, frozen=True):
    between: tuple[Token, Token]
    gbps: Amount
    latency_us: Amount = 0


class RegionFile(Document, frozen=True):
    region: Token
    clusters: Annotated[tuple[ClusterEntry, ...], Meta(min_length=1)]
    profiles: dict[Name, ProfileEntry] = field(default_factory=dict)
    spine: tuple[LinkEntry, ...] = ()
    switches: tuple[Switch, ...] = ()
    partition_keys: KeyRange | None = None
    storage: tuple[Volume, ...] = ()
    tenants: tuple[Tenant, ...] = ()
    policy: Policy = Policy()
