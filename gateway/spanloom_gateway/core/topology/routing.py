"""A cluster's network: the channels that traffic can saturate, and the route between two nodes."""

from collections import Counter
from functools import cache
from itertools import pairwise, product
from math import prod
from typing import Final

from msgspec import Struct

from spanloom_gateway.core.topology.tree import Path
from spanloom_schemas.spec.hardware import Dragonfly, Inventory, Network, Profile, Torus

NIC_LATENCY_S: Final = 5e-6  # between two nodes under one switch
_LEVEL_LATENCY_S = 1e-6  # for each level that a message climbs, and each hop in a torus
_PLAIN_NETWORK_GBPS = 100  # assumed for a node with no RDMA NIC
_MIN_GBPS = 0.001  # avoids a division by zero for a link with no bandwidth

Position = tuple[int, ...]


class Channel(Struct, eq=False):
    """One direction of a link, or of a bundle of links."""

    name: str
    gbps: float

    def __post_init__(self) -> None:
        self.gbps = max(self.gbps, _MIN_GBPS)


class Route(Struct, frozen=True, eq=False):
    channels: tuple[Channel, ...]
    latency_s: float

    def then(self, onward: "Route") -> "Route":
        return Route(self.channels + onward.channels, self.latency_s + onward.latency_s)


def network_gbps(profile: Profile, nics: int) -> float:
    return profile.nic_gbps * nics or _PLAIN_NETWORK_GBPS


class Routing:
    """Finds routes in one cluster. They omit full-bandwidth uplinks, because the NICs saturate first."""

    def __init__(self, cluster: str, inventory: Inventory) -> None:
        self.network = network = inventory.network or Network()
        self._cluster, self._levels = cluster, inventory.levels
        self._nic_gbps = Counter[Path]()
        for group in inventory.groups:
            profile = inventory.profiles[group.profile]
            gbps = round(network_gbps(profile, len(profile.wiring.nics)) * len(group.names))
            self._nic_gbps.update({group.path[: depth + 1]: gbps for depth in range(len(group.path))})
        names = (name for group in inventory.groups for name in group.names)
        positions = product(*map(range, network.torus.shape)) if network.torus else ()
        self.positions: dict[str, Position] = dict(zip(names, positions, strict=False))
        pairs = network.dragonfly.pairs if network.dragonfly else ()
        self._global_links = {frozenset(pair.between): pair.links for pair in pairs}
        # Channels compare by identity, so each is made once, when a route first takes it.
        self._uplinks = cache(self._make_uplinks)
        self._global_channel = cache(self._make_global_channel)
        self._ring = cache(self._make_ring)

    def global_links(self, dragonfly: Dragonfly, one: str, other: str) -> int:
        return self._global_links.get(frozenset((one, other)), dragonfly.links)

    def oversubscription(self, level: str) -> float:
        """Returns a domain's NIC bandwidth over its bandwidth to a peer, or 1 for an undeclared level."""
        if level not in self._levels:
            return 1
        depth, dragonfly = self._levels.index(level), self.network.dragonfly
        if dragonfly and not depth:
            return max(self._nic_gbps.values()) / max(dragonfly.link_gbps * dragonfly.links, _MIN_GBPS)
        return prod(self.network.oversubscription.get(name, 1) for name in self._levels[depth:])

    def through_switches(self, source: Path, target: Path, same_rails: bool) -> Route:
        shared, levels = 0, len(source)
        while shared < levels and source[shared] == target[shared]:
            shared += 1
        if not same_rails and self.network.rails in self._levels:  # two rails meet only above their level
            shared = min(shared, self._levels.index(self.network.rails))
        latency_s = NIC_LATENCY_S + _LEVEL_LATENCY_S * (levels - shared)
        across: tuple[Channel, ...] = ()
        if self.network.dragonfly and source[:1] != target[:1]:
            across, shared = (self._global_channel(source[0], target[0]),), 1
        up, down = self._uplinks(source, shared, "out"), self._uplinks(target, shared, "in")
        return Route(up + across + down, latency_s)

    def to_spine(self, path: Path, direction: str) -> Route:
        """Returns the part of a route between a leaf and the top of its cluster, with the NIC's latency."""
        latency_s = (NIC_LATENCY_S + _LEVEL_LATENCY_S * len(self._levels)) / 2
        return Route(self._uplinks(path, 0, direction), latency_s)

    def through_torus(self, torus: Torus, source: Position, target: Position) -> Route:
        """Returns the dimension-ordered route, which takes the shorter way round each axis."""
        channels: tuple[Channel, ...] = ()
        for axis, side in enumerate(torus.shape):
            if ahead := target[axis] - source[axis]:
                if torus.wrap and 2 * abs(ahead) > side:
                    ahead -= side if ahead > 0 else -side
                step = 1 if ahead > 0 else -1
                first = source[axis] * step % side
                channels += self._ring(target[:axis], source[axis + 1 :], step)[first : first + abs(ahead)]
        return Route(channels, NIC_LATENCY_S + _LEVEL_LATENCY_S * (len(channels) - 1))

    def _make_uplinks(self, path: Path, shared: int, direction: str) -> tuple[Channel, ...]:
        """Returns the uplinks of the path's domains below the first `shared`, from the top."""
        depth = len(path) - 1
        if depth < shared:
            return ()
        if depth > shared:
            return self._uplinks(path[:-1], shared, direction) + self._uplinks(path, depth, direction)
        ratio = self.oversubscription(self._levels[depth])
        name = f"the uplinks of {self._levels[depth]} {'/'.join(path)} in {self._cluster}"
        return (Channel(name, max(1, self._nic_gbps[path]) / ratio),) if ratio > 1 else ()

    def _make_global_channel(self, one: str, other: str) -> Channel:
        dragonfly = self.network.dragonfly
        assert dragonfly is not None
        gbps = dragonfly.link_gbps * self.global_links(dragonfly, one, other)
        return Channel(f"the global links from {one} to {other} in {self._cluster}", gbps)

    def _make_ring(self, before: Position, after: Position, step: int) -> tuple[Channel, ...]:
        """Returns the channels along one axis, from 0 and twice round, so that a slice can wrap."""
        torus = self.network.torus
        assert torus is not None
        side = torus.shape[len(before)]
        stops = [str([*before, index * step % side, *after]) for index in range(side + 1)]
        names = (f"the torus link from {one} to {other} in {self._cluster}" for one, other in pairwise(stops))
        return 2 * tuple(Channel(name, torus.link_gbps) for name in names)
