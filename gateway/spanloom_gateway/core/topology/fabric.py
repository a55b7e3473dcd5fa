"""The links inside a cluster that traffic can fill, and the route between two of its nodes."""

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
_LEAST_GBPS = 0.001  # so that a link with none is slow, and not a division by zero

Position = tuple[int, ...]


class Channel(Struct, eq=False):
    """One direction of a link, or of a bundle of them."""

    name: str
    gbps: float

    def __post_init__(self) -> None:
        self.gbps = max(self.gbps, _LEAST_GBPS)


class Route(Struct, frozen=True, eq=False):
    wires: tuple[Channel, ...]
    latency_s: float

    def then(self, onward: "Route") -> "Route":
        return Route(self.wires + onward.wires, self.latency_s + onward.latency_s)


def network_gbps(profile: Profile, nics: int) -> float:
    return profile.nic_gbps * nics or _PLAIN_NETWORK_GBPS


class Fabric:
    """Uplinks with full bandwidth are left out of routes, because the NICs beneath them fill first."""

    def __init__(self, cluster: str, inventory: Inventory) -> None:
        self.network = network = inventory.network or Network()
        self._cluster, self._levels = cluster, inventory.levels
        self._nic_gbps = Counter[Path]()
        for group in inventory.groups:
            profile = inventory.profiles[group.profile]
            gbps = round(network_gbps(profile, len(profile.wiring.nics)) * len(group.names))
            self._nic_gbps.update({group.path[: at + 1]: gbps for at in range(len(group.path))})
        names = (name for group in inventory.groups for name in group.names)
        places = product(*map(range, network.torus.shape)) if network.torus else ()
        self.positions: dict[str, Position] = dict(zip(names, places, strict=False))
        pairs = network.dragonfly.pairs if network.dragonfly else ()
        self._global_links = {frozenset(pair.between): pair.links for pair in pairs}
        # A wire is known by its identity, so each is made once, when a route first takes it.
        self._uplinks = cache(self._make_uplinks)
        self._global_wire = cache(self._make_global_wire)
        self._ring = cache(self._make_ring)

    def global_links(self, dragonfly: Dragonfly, one: str, other: str) -> int:
        return self._global_links.get(frozenset((one, other)), dragonfly.links)

    def oversubscription(self, level: str) -> float:
        """What a domain's NICs can send, over what can leave it for one other. 1 for no declared level."""
        if level not in self._levels:
            return 1
        at, dragonfly = self._levels.index(level), self.network.dragonfly
        if dragonfly and not at:
            return max(self._nic_gbps.values()) / max(dragonfly.link_gbps * dragonfly.links, _LEAST_GBPS)
        return prod(self.network.oversubscription.get(own, 1) for own in self._levels[at:])

    def through_switches(self, here: Path, there: Path, same_rails: bool) -> Route:
        shared, levels = 0, len(here)
        while shared < levels and here[shared] == there[shared]:
            shared += 1
        if not same_rails and self.network.rails in self._levels:  # two rails meet only above their level
            shared = min(shared, self._levels.index(self.network.rails))
        latency_s = NIC_LATENCY_S + _LEVEL_LATENCY_S * (levels - shared)
        across: tuple[Channel, ...] = ()
        if self.network.dragonfly and here[:1] != there[:1]:
            across, shared = (self._global_wire(here[0], there[0]),), 1
        up, down = self._uplinks(here, shared, "out"), self._uplinks(there, shared, "in")
        return Route(up + across + down, latency_s)

    def to_spine(self, path: Path, direction: str) -> Route:
        """The part of a route that lies between a leaf and the top of its cluster, with that end's NIC."""
        latency_s = (NIC_LATENCY_S + _LEVEL_LATENCY_S * len(self._levels)) / 2
        return Route(self._uplinks(path, 0, direction), latency_s)

    def through_torus(self, torus: Torus, here: Position, there: Position) -> Route:
        """One axis after another, each the shorter way round."""
        wires: tuple[Channel, ...] = ()
        for axis, side in enumerate(torus.shape):
            if ahead := there[axis] - here[axis]:
                if torus.wrap and 2 * abs(ahead) > side:
                    ahead -= side if ahead > 0 else -side
                step = 1 if ahead > 0 else -1
                first = here[axis] * step % side
                wires += self._ring(there[:axis], here[axis + 1 :], step)[first : first + abs(ahead)]
        return Route(wires, NIC_LATENCY_S + _LEVEL_LATENCY_S * (len(wires) - 1))

    def _make_uplinks(self, path: Path, shared: int, direction: str) -> tuple[Channel, ...]:
        """Of the path's domains below the first `shared`, from the top."""
        at = len(path) - 1
        if at < shared:
            return ()
        if at > shared:
            return self._uplinks(path[:-1], shared, direction) + self._uplinks(path, at, direction)
        ratio = self.oversubscription(self._levels[at])
        name = f"the uplinks of {self._levels[at]} {'/'.join(path)} in {self._cluster}"
        return (Channel(name, max(1, self._nic_gbps[path]) / ratio),) if ratio > 1 else ()

    def _make_global_wire(self, one: str, other: str) -> Channel:
        dragonfly = self.network.dragonfly
        assert dragonfly is not None
        gbps = dragonfly.link_gbps * self.global_links(dragonfly, one, other)
        return Channel(f"the global links from {one} to {other} in {self._cluster}", gbps)

    def _make_ring(self, before: Position, after: Position, step: int) -> tuple[Channel, ...]:
        """The links along the axis between these coordinates, from 0 and twice round."""
        torus = self.network.torus
        assert torus is not None
        side = torus.shape[len(before)]
        places = [str([*before, at * step % side, *after]) for at in range(side + 1)]
        names = (
            f"the torus link from {one} to {other} in {self._cluster}" for one, other in pairwise(places)
        )
        return 2 * tuple(Channel(name, torus.link_gbps) for name in names)
