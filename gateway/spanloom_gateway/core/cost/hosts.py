"""How a gang's workers share hosts. A host is a node or an NVLink domain, and pools its NICs."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from math import inf

from msgspec import Struct
from msgspec.structs import replace

from spanloom_gateway.core.cost.patterns import Partition, Pattern
from spanloom_gateway.core.cost.traffic import Flow
from spanloom_gateway.core.topology.bits import mask_of
from spanloom_gateway.core.topology.node import Node, NodeType
from spanloom_gateway.core.topology.routing import MIN_GBPS, Channel, network_gbps
from spanloom_schemas.log.gang import Devices

_ISLAND_GBPS = 3600  # where the profile does not say
_PCIE = Channel("PCIe", 256)
_NO_PORT = Channel("nothing", inf)


class _Wiring(Struct, frozen=True, eq=False):
    """A worker's devices and connections inside its node."""

    gpus: int  # a mask
    nics: int  # a mask
    nic_gbps: float
    island: int  # equal for two workers of one host if an island holds them both
    island_ranks: int  # the fewest ranks that it has in one island
    port: Channel


# Consecutive workers that are wired alike on one node. A mask for each would take the square of their number.
_Run = tuple[Node, _Wiring, int, int]


class HostUse(Struct, frozen=True):
    """What one call of a flow asks of the hosts."""

    port: Channel  # the slowest that it uses inside a host
    fill: float  # transfers for each Gb/s, on the NICs where that is most
    busiest: int  # a mask of workers, the first of which is on that host
    gbps: float  # of that host
    transfers: float  # between hosts, in all


class Hosts(Struct, frozen=True):
    """Sets of workers are masks."""

    port: Channel  # the slowest that any worker has
    island_ranks: int  # the fewest that any worker has
    rails: dict[int, int]  # the workers whose hosts give the gang each mask of GPU indices
    alone: dict[float, int]  # the workers that have a host to themselves, by its Gb/s
    shared: Partition | None = None  # the workers of each other host
    shared_gbps: Sequence[float] = ()
    islands: Partition | None = None  # of those hosts, if some have several
    scale: float = 1  # how many shared hosts each of these stands for

    def use(self, flow: Flow, pattern: Pattern) -> HostUse:
        port = _NO_PORT if flow.reach == 1 else self.port if flow.reach <= self.island_ranks else _PCIE
        fill, busiest, at_gbps = 0.0, 0, inf
        if not pattern.total:
            return HostUse(port, fill, busiest, at_gbps, 0)
        for gbps, workers in self.alone.items():
            most, among = pattern.busiest(workers)
            if most / gbps > fill:
                fill, busiest, at_gbps = most / gbps, among, gbps
        if not self.shared:
            return HostUse(port, fill, busiest, at_gbps, pattern.total)
        shared = self.shared
        for count, workers, gbps in zip(pattern.leaving(shared), shared.sets, self.shared_gbps, strict=True):
            if count / gbps > fill:
                fill, busiest, at_gbps = count / gbps, workers, gbps
        inside = pattern.inside(shared)
        if inside and self.port.gbps < port.gbps:
            port = self.port
        if self.islands and inside > pattern.inside(self.islands) and _PCIE.gbps < port.gbps:
            port = _PCIE
        return HostUse(port, fill, busiest, at_gbps, max(pattern.total - inside * self.scale, 0))

    def sample(self, count: int) -> "Hosts":
        """Returns the same with only about this many of the shared hosts, evenly spaced."""
        if not self.shared or (step := len(self.shared.sets) // count) < 2:
            return self
        shared = Partition(self.shared.sets[step // 2 :: step])
        return replace(
            self,
            shared=shared,
            shared_gbps=self.shared_gbps[step // 2 :: step],
            islands=self.islands and Partition(own for own in self.islands.sets if own & shared.everyone),
            scale=len(self.shared.sets) / len(shared.sets),
        )


def hosts_of(nodes: Sequence[Node], devices: Sequence[Devices]) -> Hosts:
    kind, workers = nodes[0].type, len(nodes)
    first, everyone = _wiring(kind, devices[0]), (1 << workers) - 1
    fills_nodes = first.gpus == kind.all_gpus and not kind.in_nvlink_domain
    if fills_nodes and devices.count(devices[0]) == [node.type for node in nodes].count(kind) == workers:
        return Hosts(first.port, first.island_ranks, {first.gpus: everyone}, {first.nic_gbps: everyone})
    by_host: dict[object, list[_Run]] = defaultdict(list)
    start, wirings = 0, set()
    for (node, pinned), run in groupby(zip(nodes, devices, strict=True)):
        end, wiring = start + len([*run]), _wiring(node.type, pinned)
        domain = node.leaf and node.leaf.nvlink_domain
        by_host[(node.cluster, domain) if domain else node].append((node, wiring, start, end))
        wirings.add(wiring)
        start = end
    rails: dict[int, int] = defaultdict(int)
    alone: dict[float, int] = defaultdict(int)
    shared, shared_gbps, islands = [], [], []
    for runs in by_host.values():
        members, gpus, gbps, by_island = _pooled(runs)
        rails[gpus] |= members
        if members & (members - 1):
            shared.append(members)
            shared_gbps.append(gbps)
            islands += by_island
        else:
            alone[gbps] |= members
    port = min((wiring.port for wiring in wirings), key=lambda port: (port.gbps, port.name))
    island_ranks = min(wiring.island_ranks for wiring in wirings)
    split = Partition(islands) if len(islands) > len(shared) else None
    return Hosts(port, island_ranks, rails, alone, Partition(shared) if shared else None, shared_gbps, split)


def _pooled(runs: list[_Run]) -> tuple[int, int, float, list[int]]:
    """Returns a host's workers, their GPU indices, their NICs' Gb/s, and the workers of each island."""
    if len(runs) == 1:
        _, wiring, start, end = runs[0]
        members = (1 << end) - (1 << start)
        return members, wiring.gpus, wiring.nic_gbps, [members]
    gpus = 0
    nics: dict[Node, int] = {}
    islands: dict[int, int] = {}
    for node, wiring, start, end in runs:
        gpus |= wiring.gpus
        nics[node] = nics.get(node, 0) | wiring.nics
        islands[wiring.island] = islands.get(wiring.island, 0) | (1 << end - start) - 1 << start
    gbps = sum([network_gbps(node.type.profile, own.bit_count()) for node, own in nics.items()])
    return sum(islands.values()), gpus, max(gbps, MIN_GBPS), [*islands.values()]


@lru_cache(maxsize=4096)
def _wiring(kind: NodeType, devices: Devices) -> _Wiring:
    gpus, profile = mask_of(devices.gpus), kind.profile
    nics = mask_of(index for index, nic in enumerate(profile.wiring.nics) if nic.name in devices.nics)
    gbps = max(network_gbps(profile, nics.bit_count()), MIN_GBPS)
    if not kind.has_islands:
        return _Wiring(gpus, nics, gbps, gpus, 1, _PCIE)
    touched = [island for island in kind.islands if island & gpus]
    island = -1 if kind.in_nvlink_domain else touched[0] if len(touched) == 1 else gpus
    min_ranks = min(((mask & gpus).bit_count() for mask in touched), default=1)
    port = Channel("xGMI" if profile.vendor == "amd" else "NVLink", profile.island_gbps or _ISLAND_GBPS)
    return _Wiring(gpus, nics, gbps, island, min_ranks, port)
