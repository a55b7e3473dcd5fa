"""A region's configuration: its clusters, tenants, policy, storage, spine and switches."""

from typing import Annotated, Literal, get_args

from msgspec import Meta, field
from msgspec.structs import asdict

from spanloom_schemas.spec.hardware import ClusterHardware, Vendor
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

JobClass = Literal["batch", "inference", "critical"]
CLASSES: tuple[JobClass, ...] = get_args(JobClass)  # lowest first
DEFAULT_TENANT = "default"

# Keys of a floor or a ceiling. `gpus/MODEL` counts one model, and a ceiling may add `spine_gbps`.
RESOURCES = ("gpus", "gpu_cores", "hbm_gib", "rdma_gbps", "cpus", "memory_gib")


class Tenant(Document, frozen=True):
    name: Name
    weight: PositiveAmount = 1
    floor: dict[Name, Amount] = field(default_factory=dict)
    ceiling: dict[Name, Amount] = field(default_factory=dict)
    classes: tuple[JobClass, ...] | None = None  # None: its parent's, and `batch` at the top
    clusters: tuple[Token, ...] | None = None  # None: wherever its parent may run
    children: tuple["Tenant", ...] = ()
    most_grace_s: Amount | None = None  # lowers its parent's cap on `checkpoint_grace_s`
    # The clusters whose edges may submit its jobs, each with the clusters where those jobs may run.
    edges: dict[Token, tuple[Token, ...]] = field(default_factory=dict)


class Volume(Document, frozen=True):
    name: Name
    claims: dict[Token, Name]  # by cluster


STALLED_AFTER_S = 1800


class Policy(Document, frozen=True):
    min_run_s: Amount = 600
    unsaved_protection_s: Amount = 43_200  # how much of a run's unsaved work counts against an optional stop
    default_vendor: Vendor | None = None
    default_spine_gbps: PositiveAmount = 100  # for a spanning job that states no traffic
    hold_timeout_s: PositiveAmount = 30  # how long the edges have to accept their parts
    silent_after_s: PositiveAmount = 15  # time without a heartbeat before a cluster gets no new work
    most_grace_s: Amount = 900  # caps every job's `checkpoint_grace_s`
    half_life_s: PositiveAmount | None = None  # of recent use in shares; None: only present use counts
    grow_after_s: Amount = 900  # how long a shrunken job runs before it may grow
    defrag_gpus_per_hour: Count = 64  # the GPUs that may be moved to make room for a larger job
    throttled_for_s: Amount = 300  # how long a gang stays on a throttled node before it may move
    stalled_after_s: PositiveAmount = STALLED_AFTER_S  # without progress, or with idle GPUs, before a flag
    repair_in_place: bool = True  # a gang that loses nodes is placed again at once, keeping the rest
    most_waiting_jobs: PositiveCount = 200_000  # for each tenant
    offender_window_s: Amount = 2_419_200  # how long a failure counts against a node; 0: never
    wide_gpus: PositiveCount = 64  # jobs of this size or more keep off suspect nodes where they can
    most_closed_percent: Annotated[float, Meta(ge=0, le=100)] = 2  # of a cluster's nodes, for their failures


# InfiniBand's keys have 15 bits. Zero is invalid, and 0x7fff is the default partition.
PartitionKey = Annotated[int, Meta(ge=1, le=0x7FFE)]


class Switch(Document, frozen=True):
    """An optical circuit switch. A circuit joins one port of each of two clusters, or of two groups."""

    name: Token
    ports: Annotated[dict[Name, PositiveCount], Meta(min_length=2, max_length=64)]
    port_gbps: PositiveAmount
    reconfigure_s: Amount = 10  # the time until a new circuit carries traffic
    latency_us: Amount = 0
    cluster: Token | None = None  # given: `ports` names domains of this cluster's widest level

    @property
    def ports_by_end(self) -> dict[str, int]:
        cluster = self.cluster
        return {group_end(cluster, name) if cluster else name: count for name, count in self.ports.items()}


class KeyRange(Document, frozen=True):
    """The partition keys that Spanloom may hand out."""

    first: PartitionKey
    last: PartitionKey


class AppliedLink(Message, frozen=True):
    between: tuple[Token, Token]
    gbps: Amount
    latency_us: Amount = 0


class RegionConfig(Message, frozen=True):
    name: Token
    clusters: tuple[Token, ...]
    tenants: tuple[Tenant, ...] = (Tenant(DEFAULT_TENANT),)
    storage: tuple[Volume, ...] = ()
    policy: Policy = Policy()
    spine: tuple[AppliedLink, ...] | None = None  # the links as built; None: as the edges report them
    switches: tuple[Switch, ...] = ()
    partition_keys: KeyRange | None = None  # None: slices get no RDMA partition


class Region(Message, frozen=True):
    """A region file, with its host lists expanded and its dumps read."""

    config: RegionConfig
    hardware: dict[str, ClusterHardware]  # for every cluster; one that lists no nodes has no groups


class RegionChange(RegionConfig, frozen=True, forbid_unknown_fields=True):
    """The whole region as it is to be. An omitted key takes its default, so an unknown key is refused."""

    hardware: dict[Token, ClusterHardware] = field(default_factory=dict)  # for the edges of `spanloom up`

    @property
    def config(self) -> RegionConfig:
        return RegionConfig(**{name: getattr(self, name) for name in RegionConfig.__struct_fields__})


def as_region_change(region: Region) -> RegionChange:
    return RegionChange(**asdict(region.config), hardware=region.hardware)


def group_end(cluster: str, group: str) -> str:
    """Returns the name of a dragonfly group as one end of a link. No cluster's name has a slash."""
    return f"{cluster}/{group}"
