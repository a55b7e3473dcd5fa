"""A node: what it has, what is booked on it, and what that leaves available."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby
from operator import attrgetter
from typing import Final

from msgspec.structs import replace

from spanloom_gateway.core.topology.bits import lowest, mask_of, members, toggle
from spanloom_schemas.log.observations import Restriction
from spanloom_schemas.spec.hardware import Distance, Health, Nic, NodeGroup, Profile, Standing
from spanloom_schemas.values import to_milli

# A node's condition: whether it takes new work.
OPEN: Final = 0
THROTTLED: Final = 1
CLOSED: Final = 2
SUSPECT: Final = 3  # open, except to a wide job that fits elsewhere

# Whose work a node holds: one of these, or the tenant's path if the work is exclusive.
Occupancy = str | None
IDLE: Final = None
SHARED: Final = ""
CONTESTED: Final = "/"  # by a gang that is stopping and a claim that may not share the node with it

# CPUs, GiB of memory and Gb/s of RDMA, each in thousandths.
HostResources = tuple[int, int, int]
NO_HOST_RESOURCES: Final[HostResources] = (0, 0, 0)


class NodeType:
    """A profile with its masks and totals precomputed. Equal nodes share one, so it hashes by identity."""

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
        # The order of a worker's ranks, in which adjacent GPUs are as close as they can be.
        self.gpu_order = [
            gpu for island in self.islands for gpu in sorted(members(island), key=numa.__getitem__)
        ]
        rdma_mbps = to_milli(profile.nic_gbps) * len(wiring.nics)
        self.host: HostResources = (to_milli(profile.cpus), to_milli(profile.memory_gib), rdma_mbps)
        self.empty_availability: Availability = (self, self.all_gpus, *self.host, OPEN, IDLE)

    def nics_needed(self, rdma_mbps: int) -> int:
        return -(-rdma_mbps // max(1, to_milli(self.profile.nic_gbps)))

    def local_gpus(self, nic: Nic) -> int:
        """Returns the GPUs on the NIC's socket: without distances, that of its first nearest GPU."""
        if nic.distances is not None:
            return mask_of(gpu for gpu, distance in enumerate(nic.distances) if distance < Distance.SOCKETS)
        if not nic.gpus:
            return self.all_gpus if len(self.sockets) == 1 else 0
        return next(socket for socket in self.sockets if socket >> nic.gpus[0] & 1)

    def _partition_by_island(self) -> list[int]:
        """Returns the sets of GPUs that may share a tensor group. Without islands, that is the node."""
        if self.in_nvlink_domain or not self.has_islands:
            return [self.all_gpus]
        linked = [mask_of(island) for island in self.profile.wiring.islands or () if island]
        alone = [1 << gpu for gpu in members(self.all_gpus & ~sum(linked))]
        return sorted(linked + alone, key=lowest)


@lru_cache(maxsize=1024)
def node_type(profile: Profile, in_nvlink_domain: bool) -> NodeType:
    """Returns the one `NodeType` for a profile, so that clusters share every cache keyed by it."""
    return NodeType(profile, in_nvlink_domain)


@lru_cache(maxsize=1024)
def without_nics(kind: NodeType, dead: frozenset[str]) -> NodeType:
    """Returns the type less its dead NICs. A GPU that loses its nearest takes others at that distance."""
    wiring = kind.profile.wiring
    working = [nic for nic in wiring.nics if nic.name not in dead]
    cut_off = [gpu for gpu in range(wiring.gpus) if not any(gpu in nic.gpus for nic in working)]
    nics = tuple(
        replace(nic, gpus=(*nic.gpus, *(gpu for gpu in cut_off if nic in wiring.near_nics(gpu))))
        for nic in working
    )
    return node_type(replace(kind.profile, wiring=replace(wiring, nics=nics)), kind.in_nvlink_domain)


# (working type, free GPUs, free CPUs, free memory, free RDMA, condition, occupancy). Nodes with equal
# values are interchangeable, so the index counts these and never visits nodes. A plain tuple hashes fastest.
Availability = tuple[NodeType, int, int, int, int, int, Occupancy]


@dataclass(slots=True, eq=False, repr=False)
class Node:
    """A node's bookings and health. It outlives its inventory entry, so a brief absence loses neither."""

    cluster: str
    name: str
    type: NodeType
    leaf: Leaf | None = None  # None while it is missing from the inventory
    position: int = 0  # in its leaf's nodes and masks
    held: int = 0  # a mask of GPUs, as are `faulty`, `throttled`, `foreign` and `unknown`
    doubly_held: int = 0  # by a gang that is stopping and by the claim that waits for it
    host_used: HostResources = NO_HOST_RESOURCES
    shared_workers: int = 0  # how many workers are not exclusive
    sole_tenants: tuple[str, ...] = ()  # the tenant of each exclusive worker
    health: Health = "healthy"
    faulty: int = 0
    throttled: int = 0
    dead_nics: frozenset[str] = frozenset()
    foreign: int = 0  # used outside Spanloom
    unknown: int = 0  # used by runs that a restore has lost; may overlap a slice's GPUs
    foreign_host: HostResources = NO_HOST_RESOURCES
    missing: int = 0  # how many GPUs its device plugin has withdrawn
    closed: str | None = None  # why its edge keeps new work off it
    drained: bool = False
    standing: Standing = "trusted"
    in_maintenance: bool = False
    excluded: bool = False
    condition: int = OPEN
    availability: Availability = field(init=False)

    def __post_init__(self) -> None:
        self.availability = self.type.empty_availability

    def take(self, gpus: int, host: HostResources, sole_tenant: str = SHARED) -> None:
        self.book(gpus, host, sole_tenant)
        self.update_availability()

    def release(self, gpus: int, host: HostResources, sole_tenant: str = SHARED) -> None:
        self.unbook(gpus, host, sole_tenant)
        self.update_availability()

    def book(self, gpus: int, host: HostResources, sole_tenant: str) -> None:
        """Books one worker, whose GPUs a stopping gang may still hold. Call `update_availability` next."""
        if sole_tenant:
            self.sole_tenants += (sole_tenant,)
        else:
            self.shared_workers += 1
        self.doubly_held |= self.held & gpus
        self.held |= gpus
        if host is not NO_HOST_RESOURCES:
            used = self.host_used
            self.host_used = (used[0] + host[0], used[1] + host[1], used[2] + host[2])

    def unbook(self, gpus: int, host: HostResources, sole_tenant: str) -> None:
        if sole_tenant:
            index = self.sole_tenants.index(sole_tenant)
            self.sole_tenants = self.sole_tenants[:index] + self.sole_tenants[index + 1 :]
        else:
            self.shared_workers -= 1
        self.held &= ~gpus | self.doubly_held
        self.doubly_held &= ~gpus
        if host is not NO_HOST_RESOURCES:
            used = self.host_used
            self.host_used = (used[0] - host[0], used[1] - host[1], used[2] - host[2])

    def set_health(self, health: Health, gpu: int | None) -> None:
        if gpu is None:
            self.health, self.faulty, self.throttled = health, 0, 0
        elif gpu < self.type.gpus:
            bit = 1 << gpu
            self.faulty = self.faulty & ~bit | (bit if health in ("faulty", "down") else 0)
            self.throttled = self.throttled & ~bit | (bit if health == "throttled" else 0)
        self._update_condition()

    def restrict(self, restriction: Restriction) -> None:
        """Applies the edge's report of why the node is closed, and of what is used outside Spanloom."""
        host = (to_milli(restriction.foreign_cpus), to_milli(restriction.foreign_memory_gib), 0)
        # Counted as used, so that booking a worker need not subtract it each time.
        before, used = self.foreign_host, self.host_used
        self.host_used = (used[0] + host[0] - before[0], used[1] + host[1] - before[1], used[2])
        self.closed, self.missing = restriction.closed, restriction.missing_gpus
        self.foreign, self.foreign_host = mask_of(restriction.foreign_gpus), host
        self._update_condition()

    def set_dead_nics(self, names: frozenset[str]) -> None:
        self.dead_nics = names
        self.update_availability()

    def set_unknown(self, gpus: int) -> None:
        self.unknown = gpus
        self.update_availability()

    def set_drained(self, drained: bool) -> None:
        self.drained = drained
        self._update_condition()

    def set_standing(self, standing: Standing) -> None:
        self.standing = standing
        self._update_condition()

    def set_in_maintenance(self, in_maintenance: bool) -> None:
        self.in_maintenance = in_maintenance
        self._update_condition()

    def set_excluded(self, excluded: bool) -> None:
        """Hides the node from searches, or shows it again. The caller must undo this."""
        self.excluded = excluded
        self._update_condition()

    def compute_availability(self) -> Availability:
        kind = without_nics(self.type, self.dead_nics) if self.dead_nics else self.type
        used = self.host_used
        cpus, memory, rdma = kind.host
        if used is not NO_HOST_RESOURCES:
            cpus, memory, rdma = cpus - used[0], memory - used[1], rdma - used[2]
        free = kind.all_gpus & ~(self.held | self.faulty | self.foreign | self.unknown)
        if self.missing:
            free = self._less_missing(free)
        occupancy = SHARED if self.shared_workers or self.foreign or self.unknown else IDLE
        if tenants := self.sole_tenants:
            alone = occupancy is IDLE and tenants.count(tenants[0]) == len(tenants)
            occupancy = tenants[0] if alone else CONTESTED
        return (kind, free, cpus, memory, rdma, self.condition, occupancy)

    def availability_if_idle(self) -> Availability:
        """Returns the availability that the node would have with none of Spanloom's work on it."""
        kind, foreign = self.availability[0], self.foreign_host
        cpus, memory, rdma = kind.host
        free = self._less_missing(kind.all_gpus & ~(self.faulty | self.foreign))
        occupancy = SHARED if self.foreign else IDLE
        return (kind, free, cpus - foreign[0], memory - foreign[1], rdma, self.condition, occupancy)

    @property
    def free_gpus(self) -> int:
        return self.availability[1]

    @property
    def is_closed(self) -> bool:
        """Whether it takes no new work, for a better reason than that one search excludes it."""
        is_barred = self.drained or self.closed is not None or self.standing == "closed"
        return is_barred or self.in_maintenance or self.health in ("faulty", "down")

    def is_throttled(self, gpus: int) -> bool:
        return self.health == "throttled" or bool(gpus & self.throttled)

    def can_run(self, gpus: int) -> bool:
        """Returns whether the node is in the inventory, and it and these GPUs are working."""
        working = self.type.all_gpus & ~self.faulty
        return self.leaf is not None and self.health not in ("faulty", "down") and not gpus & ~working

    def is_overbooked(self, gpus: int, host: HostResources) -> bool:
        """Returns whether a worker booked with these resources must wait for another to leave."""
        short = (wanted and free < 0 for wanted, free in zip(host, self.availability[2:5], strict=True))
        return bool(gpus & self.doubly_held) or self.availability[6] == CONTESTED or any(short)

    def _less_missing(self, free: int) -> int:
        """Takes the withdrawn GPUs to be the faulty ones, and then the last free ones."""
        for _ in range(self.missing - self.faulty.bit_count()):
            free &= ~(1 << free.bit_length() >> 1)
        return free

    def _update_condition(self) -> None:
        if self.excluded or self.is_closed:
            self.condition = CLOSED
        elif self.throttled or self.health == "throttled":
            self.condition = THROTTLED
        else:
            self.condition = SUSPECT if self.standing == "suspect" else OPEN
        self.update_availability()

    def update_availability(self) -> None:
        before, self.availability = self.availability, self.compute_availability()
        if self.leaf is not None:
            self.leaf.move(1 << self.position, before, self.availability)


def update_nodes(nodes: Collection[Node]) -> None:
    """Updates their availability. Neighbours that change alike move together, and share one tuple."""
    if len(nodes) == 1:
        for node in nodes:
            node.update_availability()
        return
    for (leaf, before, after), alike in groupby(nodes, _change_of):
        mask = 0
        for node in alike:
            node.availability = after
            mask |= 1 << node.position
        if leaf is not None:
            leaf.move(mask, before, after)


def _change_of(node: Node) -> tuple[Leaf | None, Availability, Availability]:
    return node.leaf, node.availability, node.compute_availability()


class Leaf:
    """A domain of the lowest level, such as a rack, with its nodes grouped by availability."""

    __slots__ = ("_changed_leaves", "index", "nodes", "nodes_by_availability", "nvlink_domain", "path")

    def __init__(self, index: int, groups: list[NodeGroup], changed_leaves: set[int]) -> None:
        self.index = index
        self.path = groups[0].path if groups else ()  # through the declared levels
        self.nvlink_domain = groups[0].nvlink_domain if groups else None
        self.nodes: list[Node] = []
        self.nodes_by_availability: dict[Availability, int] = {}  # masks of nodes
        self._changed_leaves = changed_leaves

    def add(self, nodes: list[Node]) -> None:
        for position, node in enumerate(nodes, len(self.nodes)):
            node.position = position
        for availability, alike in groupby(nodes, attrgetter("availability")):
            first = len(self.nodes)
            self.nodes += alike
            toggle(self.nodes_by_availability, availability, (1 << len(self.nodes)) - (1 << first))

    def move(self, nodes: int, before: Availability, after: Availability) -> None:
        """Moves these nodes to the group for their new availability, and marks the leaf for recounting."""
        masks = self.nodes_by_availability
        if rest := masks[before] ^ nodes:
            masks[before] = rest
        else:
            del masks[before]
        masks[after] = masks.get(after, 0) | nodes
        self._changed_leaves.add(self.index)
