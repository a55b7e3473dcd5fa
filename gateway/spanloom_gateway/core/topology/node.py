"""One node: what it has, what is booked on it, and the room that leaves."""

from __future__ import annotations

from functools import lru_cache
from itertools import groupby
from operator import attrgetter
from typing import Final

from spanloom_gateway.core.topology.bits import lowest, mask_of, members, toggle
from spanloom_schemas.log.observations import Restriction
from spanloom_schemas.spec.hardware import Health, NodeGroup, Profile
from spanloom_schemas.values import to_milli

OPEN: Final = 0
THROTTLED: Final = 1
CLOSED: Final = 2

# Whose work a node holds. For exclusive work, it is the tenant's path, which is none of these.
Use = str | None
IDLE: Final = None
SHARED: Final = ""
CONTESTED: Final = "/"  # by a gang that is leaving, and a claim that may not share with it

# CPUs, GiB of memory and Gb/s of RDMA, each in thousandths.
HostResources = tuple[int, int, int]
NO_HOST_RESOURCES: Final[HostResources] = (0, 0, 0)


class NodeType:
    """A profile prepared for arithmetic. Nodes that are alike share one, so it hashes by identity."""

    def __init__(self, profile: Profile, in_nvlink_domain: bool) -> None:
        wiring = profile.wiring
        self.profile = profile
        self.in_nvlink_domain = in_nvlink_domain
        self.gpus = wiring.gpus
        self.all_gpus = (1 << wiring.gpus) - 1
        self.has_islands = in_nvlink_domain or bool(wiring.islands)
        self.islands = self._partition_by_island()
        numa = wiring.numa or (0,) * wiring.gpus
        self.sockets = [
            mask_of(gpu for gpu in range(wiring.gpus) if numa[gpu] == socket) for socket in sorted(set(numa))
        ]
        # Neighbours in this order are as close as they can be, which is the order of a worker's ranks.
        self.gpu_order = [
            gpu for island in self.islands for gpu in sorted(members(island), key=numa.__getitem__)
        ]
        self.host: HostResources = (
            to_milli(profile.cpus),
            to_milli(profile.memory_gib),
            to_milli(profile.nic_gbps) * len(wiring.nics),
        )
        self.empty_availability: Availability = (self, self.all_gpus, *self.host, OPEN, IDLE)

    def _partition_by_island(self) -> list[int]:
        """The sets of GPUs that may share a tensor group: on hardware with no islands, the whole node."""
        if self.in_nvlink_domain or not self.has_islands:
            return [self.all_gpus]
        joined = [mask_of(island) for island in self.profile.wiring.islands or () if island]
        alone = [1 << gpu for gpu in members(self.all_gpus & ~sum(joined))]
        return sorted(joined + alone, key=lowest)


@lru_cache(maxsize=1024)
def node_type(profile: Profile, in_nvlink_domain: bool) -> NodeType:
    """Shared between clusters, and with it all that has been worked out about its wiring."""
    return NodeType(profile, in_nvlink_domain)


# A node's type, its free GPUs, its free host resources, its condition and its use. Nodes with equal rooms
# are interchangeable, so the index counts rooms and never visits nodes. A plain tuple is the quickest key.
Availability = tuple[NodeType, int, int, int, int, int, Use]


class Node:
    """Outlives its place in the inventory, so that a node which blips keeps its bookings."""

    __slots__ = (
        "availability",
        "closed",
        "cluster",
        "condition",
        "doubly_held",
        "drained",
        "excluded",
        "faulty",
        "foreign",
        "foreign_host",
        "health",
        "held",
        "host_used",
        "leaf",
        "name",
        "position",
        "sharers",
        "sole_tenants",
        "throttled",
        "type",
        "unknown",
    )

    def __init__(self, cluster: str, name: str, kind: NodeType) -> None:
        self.cluster = cluster
        self.name = name
        self.type = kind
        self.leaf: Leaf | None = None  # None while it is missing from the inventory
        self.position = 0  # in its leaf's nodes and masks
        self.held = 0
        self.doubly_held = 0  # by a gang that is leaving and by the claim that waits for it
        self.host_used = NO_HOST_RESOURCES
        self.sharers = 0  # workers that are not exclusive
        self.sole_tenants: tuple[str, ...] = ()  # of each that is
        self.health: Health = "healthy"
        self.faulty = 0
        self.throttled = 0
        self.foreign = 0  # GPUs that others than Spanloom use
        self.unknown = 0  # GPUs of runs that a restore has lost, which may lie inside a slice's
        self.foreign_host = NO_HOST_RESOURCES
        self.closed: str | None = None  # why its edge keeps new work off it
        self.drained = False
        self.excluded = False
        self.condition = OPEN
        self.availability = kind.empty_availability

    def take(self, gpus: int, host: HostResources, sole_tenant: str = SHARED) -> None:
        if sole_tenant:
            self.sole_tenants += (sole_tenant,)
        else:
            self.sharers += 1
        self.doubly_held |= self.held & gpus
        self.held |= gpus
        if host is not NO_HOST_RESOURCES:
            used = self.host_used
            self.host_used = (used[0] + host[0], used[1] + host[1], used[2] + host[2])
        self._refile()

    def release(self, gpus: int, host: HostResources, sole_tenant: str = SHARED) -> None:
        if sole_tenant:
            at = self.sole_tenants.index(sole_tenant)
            self.sole_tenants = self.sole_tenants[:at] + self.sole_tenants[at + 1 :]
        else:
            self.sharers -= 1
        self.held &= ~gpus | self.doubly_held
        self.doubly_held &= ~gpus
        if host is not NO_HOST_RESOURCES:
            used = self.host_used
            self.host_used = (used[0] - host[0], used[1] - host[1], used[2] - host[2])
        self._refile()

    def set_health(self, health: Health, gpu: int | None) -> None:
        if gpu is None:
            self.health, self.faulty, self.throttled = health, 0, 0
        elif gpu < self.type.gpus:
            bit = 1 << gpu
            self.faulty = self.faulty & ~bit | (bit if health in ("faulty", "down") else 0)
            self.throttled = self.throttled & ~bit | (bit if health == "throttled" else 0)
        self._assess()

    def restrict(self, restriction: Restriction) -> None:
        host = (to_milli(restriction.foreign_cpus), to_milli(restriction.foreign_memory_gib), 0)
        # Counted as used, so that booking a worker need not subtract it each time.
        before, used = self.foreign_host, self.host_used
        self.host_used = (used[0] + host[0] - before[0], used[1] + host[1] - before[1], used[2])
        self.closed, self.foreign, self.foreign_host = (
            restriction.closed,
            mask_of(restriction.foreign_gpus),
            host,
        )
        self._assess()

    def set_unknown(self, gpus: int) -> None:
        self.unknown = gpus
        self._refile()

    def set_drained(self, drained: bool) -> None:
        self.drained = drained
        self._assess()

    def set_excluded(self, shunned: bool) -> None:
        """Hide the node for the length of one search."""
        self.excluded = shunned
        self._assess()

    def compute_availability(self) -> Availability:
        kind, used = self.type, self.host_used
        cpus, memory, rdma = kind.host
        if used is not NO_HOST_RESOURCES:
            cpus, memory, rdma = cpus - used[0], memory - used[1], rdma - used[2]
        free = kind.all_gpus & ~(self.held | self.faulty | self.foreign | self.unknown)
        use = SHARED if self.sharers or self.foreign or self.unknown else IDLE
        if tenants := self.sole_tenants:
            use = tenants[0] if use is IDLE and tenants.count(tenants[0]) == len(tenants) else CONTESTED
        return (kind, free, cpus, memory, rdma, self.condition, use)

    def availability_if_idle(self) -> Availability:
        kind, foreign = self.type, self.foreign_host
        cpus, memory, rdma = kind.host
        free = kind.all_gpus & ~(self.faulty | self.foreign)
        return (
            kind,
            free,
            cpus - foreign[0],
            memory - foreign[1],
            rdma,
            self.condition,
            SHARED if self.foreign else IDLE,
        )

    @property
    def free_gpus(self) -> int:
        return self.availability[1]

    def is_throttled(self, gpus: int) -> bool:
        return self.health == "throttled" or bool(gpus & self.throttled)

    def can_run(self, gpus: int) -> bool:
        """Whether the node and these of its GPUs are there and working."""
        working = self.type.all_gpus & ~self.faulty
        return self.leaf is not None and self.health not in ("faulty", "down") and not gpus & ~working

    def is_overbooked(self, gpus: int, host: HostResources) -> bool:
        """Whether a worker with these needs must wait for another to leave."""
        short = (wanted and free < 0 for wanted, free in zip(host, self.availability[2:5], strict=True))
        return bool(gpus & self.doubly_held) or self.availability[6] == CONTESTED or any(short)

    def _assess(self) -> None:
        if self.excluded or self.drained or self.closed is not None or self.health in ("faulty", "down"):
            self.condition = CLOSED
        else:
            self.condition = THROTTLED if self.throttled or self.health == "throttled" else OPEN
        self._refile()

    def _refile(self) -> None:
        before, self.availability = self.availability, self.compute_availability()
        if self.leaf is not None:
            self.leaf.move(1 << self.position, before, self.availability)


class Leaf:
    """A lowest domain, such as a rack."""

    __slots__ = ("_touched", "index", "nodes", "nodes_by_availability", "nvlink_domain", "path")

    def __init__(self, index: int, groups: list[NodeGroup], touched: set[int]) -> None:
        self.index = index
        self.path = groups[0].path if groups else ()  # through the declared levels
        self.nvlink_domain = groups[0].nvlink_domain if groups else None
        self.nodes: list[Node] = []
        self.nodes_by_availability: dict[Availability, int] = {}  # masks of nodes
        self._touched = touched

    def add(self, nodes: list[Node]) -> None:
        for place, node in enumerate(nodes, len(self.nodes)):
            node.position = place
        for room, alike in groupby(nodes, attrgetter("availability")):
            first = len(self.nodes)
            self.nodes += alike
            toggle(self.nodes_by_availability, room, (1 << len(self.nodes)) - (1 << first))

    def move(self, bit: int, before: Availability, after: Availability) -> None:
        rooms = self.nodes_by_availability
        if rest := rooms[before] ^ bit:
            rooms[before] = rest
        else:
            del rooms[before]
        rooms[after] = rooms.get(after, 0) | bit
        self._touched.add(self.index)
