"""A cluster's network: the channels that traffic can saturate, and the load that gangs put on them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from math import prod
from typing import TYPE_CHECKING, Final

from msgspec import Struct, field

from spanloom_gateway.core.topology.tree import Path
from spanloom_schemas.spec.hardware import Inventory, Network, Profile

if TYPE_CHECKING:
    from spanloom_gateway.core.topology.torus import TorusLinks

# The load of a link that is busy all the time. Loads are integers, so the order of bookings never matters.
FULL: Final = 1_000_000
MIN_GBPS: Final = 0.001  # avoids a division by zero for a link with no bandwidth
_PLAIN_NETWORK_GBPS = 100  # assumed for a node with no RDMA NIC

# The load on a link above which one of a gang's flows slows, and the GPUs that the gang then loses to each
# further `FULL` of load, in millionths.
Exposure = tuple[int, int]


class Channel(Struct, eq=False):
    """A link or a bundle of links. A domain's uplinks stand for whichever direction is the busier."""

    name: str
    gbps: float
    level: str = ""
    parent: "Channel | None" = None  # the uplinks of the domain above
    rails: "tuple[Channel, ...]" = ()  # the parts of it that serve each GPU index, if it has rails
    bundle: "Channel | None" = None  # that it is one rail of
    load: int = 0  # the time that gangs need it for, summed; it passes `FULL` if they must queue
    users: dict[object, list[Exposure]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.gbps = max(self.gbps, MIN_GBPS)

    def add_load(self, load: int, times: int) -> None:
        self.load += load * times
        for rail in self.rails:
            rail.load += load * times
        if self.bundle:
            self.bundle.load += load // len(self.bundle.rails) * times


class Route(Struct, frozen=True):
    channels: Sequence[Channel]
    latency_s: float


def network_gbps(profile: Profile, nics: int) -> float:
    return profile.nic_gbps * nics or _PLAIN_NETWORK_GBPS


class Routing:
    """The channels of one cluster. Each is made when it is first wanted, and compares by identity."""

    def __init__(self, cluster: str, inventory: Inventory) -> None:
        self.network = network = inventory.network or Network()
        self.levels = inventory.levels
        own = [network.oversubscription.get(level, 1) for level in self.levels]
        self.ratios = [prod(own[depth:]) for depth in range(len(own))]  # of a domain's NICs to its uplinks
        self.uplinks: dict[Path, Channel] = {}
        self.global_links: dict[tuple[str, str], Channel] = {}  # by the groups that they go from and to
        self.nic_gbps = Counter[Path]()  # of each domain
        self.torus: TorusLinks | None = None
        self._cluster = cluster
        self._global_routes: dict[tuple[str, str], Route] = {}
        self._rails = max((profile.wiring.gpus for profile in inventory.profiles.values()), default=0)
        for group in inventory.groups:
            profile = inventory.profiles[group.profile]
            gbps = round(network_gbps(profile, len(profile.wiring.nics)) * len(group.names))
            for depth in range(len(group.path)):
                self.nic_gbps[group.path[: depth + 1]] += gbps
        pairs = network.dragonfly.pairs if network.dragonfly else ()
        self._link_counts = {
            ends: pair.links for pair in pairs for ends in (pair.between, pair.between[::-1])
        }
        if network.torus:
            from spanloom_gateway.core.topology import (
                torus,
            )  # only a torus needs NumPy, which is slow to load

            self.torus = torus.TorusLinks(cluster, network.torus, inventory)

    def _global_gbps(self, one: str, other: str) -> float:
        assert self.network.dragonfly is not None
        links = self._link_counts.get((one, other), self.network.dragonfly.links)
        return self.network.dragonfly.link_gbps * links

    def global_route(self, one: str, other: str) -> Route:
        """Returns the links from one group of a dragonfly to another."""
        if (route := self._global_routes.get((one, other))) is None:
            name = f"the global links from {one} to {other} in {self._cluster}"
            link = self.global_links[one, other] = Channel(
                name, self._global_gbps(one, other), self.levels[0]
            )
            route = self._global_routes[one, other] = Route((link,), 0)
        return route

    def spare_gbps(self, one: str, other: str) -> float:
        """Returns the bandwidth that a new gang would get from one group to another."""
        link = self.global_links.get((one, other))
        return link.gbps / (1 + link.load / FULL) if link else self._global_gbps(one, other)

    def best_joined(self, one: str, others: Iterable[str]) -> str:
        """Returns the first of these groups that has the most to spare from one."""
        spare = {}
        for other in others:
            spare[other] = self.spare_gbps(one, other)
            if not self._link_counts and spare[other] == self._global_gbps(one, other):
                return other
        return max(spare, key=spare.__getitem__)

    def uplink(self, path: Path) -> Channel:
        """Returns the uplinks of a domain of a declared level."""
        return self.uplinks.get(path) or self._make_uplink(path)

    def _make_uplink(self, path: Path) -> Channel:
        level, domain = self.levels[len(path) - 1], f"{'/'.join(path)} in {self._cluster}"
        ratio = self.ratios[len(path) - 1]
        parent = self.uplink(path[:-1]) if path[:-1] else None
        uplink = Channel(f"the uplinks of {level} {domain}", self.nic_gbps[path] / ratio, level, parent)
        if level == self.network.rails:
            uplink.rails = tuple(
                Channel(f"rail {rail} of {level} {domain}", uplink.gbps / self._rails, level, bundle=uplink)
                for rail in range(self._rails)
            )
        self.uplinks[path] = uplink
        return uplink
