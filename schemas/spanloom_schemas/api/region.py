"""The API's views of the hardware, the tenants and drains, and its report on a change to the region."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

from msgspec import Meta, Struct

from spanloom_schemas.api.gpu_time import StopCost
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.values import Document, Message, Name


class CircuitView(Struct, frozen=True):
    between: tuple[str, str]
    ports: tuple[int, int]
    confirmed: bool


class SwitchView(Struct, frozen=True):
    name: str
    port_gbps: float
    ports: dict[str, int]  # by end
    free_ports: dict[str, int]
    circuits: list[CircuitView]


class FabricView(Struct, frozen=True):
    version: int
    confirmed: int
    failure: str | None  # the driver's last, until it confirms that version or a later one
    switches: list[SwitchView]
    partition_keys: int  # how many are in use


class PoolView(Struct, frozen=True):
    """One cluster's nodes of one GPU model."""

    model: str
    vendor: str | None
    nodes: int
    gpus: int
    free_gpus: int
    unhealthy_gpus: int
    islands: int
    whole_islands: int  # with every GPU free and healthy
    largest_job: dict[str, int]  # the GPUs that could start now inside one domain, by level
    closed_gpus: int = 0  # healthy, on nodes that take no new work


class ClosedNodes(Struct, frozen=True):
    """Nodes that take no new work for one reason. `status`, `why` and `doctor` all use these words."""

    reason: str
    count: int
    first: tuple[str, ...]  # a few of their names

    @classmethod
    def of(cls, reason: str, nodes: Sequence[str]) -> Self:
        return cls(reason, len(nodes), tuple(sorted(nodes)[:3]))

    def sentence(self) -> str:
        others = f" and {self.count - len(self.first):,} more" if self.count > len(self.first) else ""
        return f"{', '.join(self.first)}{others}: Takes no new work: {self.reason}."


LinkKind = Literal["uplink", "rail", "global", "torus"]


class LevelLoad(Struct, frozen=True):
    """The modelled load on one level's links. At 1 a link is always busy, and above that gangs queue."""

    kind: LinkKind
    level: str
    links: int
    max_load: float
    mean_load: float


class LoadedLink(Struct, frozen=True):
    """A domain's uplinks, or the global links from one group of a dragonfly to another."""

    kind: LinkKind
    level: str
    path: tuple[str, ...]  # of the domain, from the widest level
    to: tuple[str, ...] | None  # of the group that global links lead to
    gbps: float
    load: float


class NetworkView(Struct, frozen=True):
    levels: list[LevelLoad]  # those whose links can fill before the NICs do
    loaded: list[LoadedLink]


class ClusterView(Struct, frozen=True):
    name: str
    state: Literal["ready", "silent", "unreported"]
    levels: tuple[str, ...]
    pools: list[PoolView]
    closed: tuple[ClosedNodes, ...] = ()
    network: NetworkView | None = None  # None: it declares none


class LinkView(Struct, frozen=True):
    between: tuple[str, str]
    gbps: float
    reserved_gbps: float
    latency_us: float
    load_gbps: tuple[float, float] = (0, 0)  # what gangs are modelled to send from each end, on average
    outside_gbps: float = 0  # reported traffic from outside Spanloom, which `gbps` leaves out
    lost_gbps: float = 0  # of what was built, what does not work now


class RegionView(Struct, frozen=True):
    region: str
    clusters: list[ClusterView]
    spine: list[LinkView]
    jobs: dict[str, int]  # counts, by state
    fabric: FabricView | None = None  # None: no switches and no partition keys
    trouble: Reason | None = None  # why the region cannot take or start jobs now


class TenantView(Struct, frozen=True):
    path: str
    weight: float
    floor: dict[str, float]  # in force: with its part of its parent's, and scaled to the healthy hardware
    ceiling: dict[str, float]
    used: dict[str, float]
    borrowed: dict[str, float]  # used above the floor; all of its GPUs if it has no floor on them
    dominant_resource: str | None
    share: float  # of the region's dominant resource
    waiting_jobs: int
    children: list["TenantView"]


class TenantTree(Struct, frozen=True):
    tenants: list[TenantView]
    warnings: list[str]


class Displaced(Struct, frozen=True):
    id: str
    name: str
    tenant: str
    message: str
    code: str
    cost: StopCost


class ChangeReport(Struct, frozen=True):
    changed: bool
    evicted: list[Displaced]  # stopped, shrunk or moved by the first round under the new configuration
    warnings: list[str]


class DrainChange(Document, frozen=True):
    """Drains or undrains nodes. With neither `domain` nor `nodes`, it covers all that the cluster has now."""

    drained: bool
    # Not empty, so that a script whose list came out empty does not drain the whole cluster.
    domain: Annotated[tuple[Name, ...], Meta(min_length=1)] | None = None  # a path from the widest level
    nodes: Annotated[tuple[Name, ...], Meta(min_length=1)] | None = None


class JobOnDrained(Message, frozen=True):
    id: str
    name: str
    preemptible: bool  # or else it stays until it ends or is cancelled


class DrainView(Message, frozen=True):
    cluster: str
    nodes: tuple[str, ...]  # all that are drained
    jobs: tuple[JobOnDrained, ...]  # that still hold some of them
