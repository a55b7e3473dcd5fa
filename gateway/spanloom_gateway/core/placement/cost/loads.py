"""What one call of a collective puts on each NIC and link, for a gang on given nodes."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Final

from msgspec import Struct

from spanloom_gateway.core.placement.cost.traffic import Flow
from spanloom_gateway.core.placement.selection.switched_groups import group_of
from spanloom_gateway.core.topology.bits import mask_of
from spanloom_gateway.core.topology.fabric import Channel, Route, network_gbps
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.node import Node, NodeType
from spanloom_gateway.core.topology.spine import Link
from spanloom_schemas.log.gang import Devices

LOCAL_LATENCY_S: Final = 1e-6  # between two GPUs of one node or NVLink domain
_ISLAND_GBPS = 3600  # where the profile does not say
_PCIE = Channel("PCIe", 256)


class _Seat(Struct, frozen=True, eq=False):
    """What a worker has inside its node."""

    gpus: int  # a mask
    nics: int  # likewise
    island: int  # equal for two workers of one host if an island holds them both
    island_ranks: int  # the fewest that it has in one island
    port: Channel


class _Place(Struct, frozen=True, eq=False):
    """Hosts that have the same routes: those of a leaf that use the same rails, or one node of a torus."""

    node: Node  # any of them
    rails: int
    routes: dict["_Place", Route]


class Gang(Struct, frozen=True):
    """A host is a node or an NVLink domain. What leaves it is spread over all the job's NICs there."""

    seats: list[_Seat]  # by worker, as are the next two
    hosts: list[int]
    places: list[_Place]
    host_names: list[str]
    host_gbps: list[float]


class Load(Struct, frozen=True):
    """For each byte that a rank sends."""

    nics: list[float]  # what each host sends, and then what each receives; empty if nothing leaves a worker
    wires: dict[Channel, float]
    ports: dict[Channel, int]  # inside hosts, with the number of their uses
    ring_s: float  # the longest way round one group
    hop_s: float  # the longest between two hosts
    hosts: int  # the most that one group visits
    hops: int  # along all the routes that were followed


class LoadModel:
    """Remembers routes from one placement to the next. The spine gives only what is held on it."""

    def __init__(self, federation: Federation, held_mbps: dict[Link, int]) -> None:
        self._federation, self._held_mbps = federation, held_mbps
        self.spine = {
            (link, end): Channel(f"the job's share of the spine link {' - '.join(link.between)}", mbps / 1000)
            for link, mbps in held_mbps.items()
            for end in link.between
        }
        networks = ((name, cluster.inventory.network) for name, cluster in federation.clusters.items())
        self._tori = {name for name, network in networks if network and network.torus}
        self._spine_routes: dict[tuple[str, str], Route] = {}
        self._places: dict[tuple[object, int], _Place] = {}

    def seat(self, nodes: Sequence[Node], devices: Sequence[Devices]) -> Gang:
        seats = [*map(_seat_of, [node.type for node in nodes], devices)]
        nics = dict.fromkeys(nodes, 0)
        gpus = nics.copy()
        for node, seat in zip(nodes, seats, strict=True):
            nics[node] |= seat.nics
            gpus[node] |= seat.gpus
        gang, host_of = Gang(seats, [], [], [], []), {}
        numbers: dict[object, int] = {}
        rails: list[int] = []
        for node, own in nics.items():
            domain = node.leaf and node.leaf.nvlink_domain
            host = host_of[node] = numbers.setdefault((node.cluster, domain) if domain else node, len(rails))
            if host == len(rails):
                gang.host_names.append(domain or node.name)
                gang.host_gbps.append(network_gbps(node.type.profile, own.bit_count()))
                rails.append(gpus[node])
            else:
                gang.host_gbps[host] += network_gbps(node.type.profile, own.bit_count())
                rails[host] |= gpus[node]
        gang.hosts.extend(map(host_of.__getitem__, nodes))
        for node, host in zip(nodes, gang.hosts, strict=True):
            key = (node if node.cluster in self._tori else node.leaf, rails[host])
            gang.places.append(
                self._places.get(key) or self._places.setdefault(key, _Place(node, key[1], {}))
            )
        return gang

    def load(self, flow: Flow, gang: Gang) -> Load:
        """A search spends its time here, so this is one flat loop."""
        seats, hosts, places = gang.seats, gang.hosts, gang.places
        ports: dict[Channel, int] = defaultdict(int)
        for seat, uses in Counter(seats).items() if flow.reach > 1 else ():
            ports[seat.port if flow.reach <= seat.island_ranks else _PCIE] += uses
        sent = [0.0] * len(gang.host_gbps) if flow.groups else []
        received = sent.copy()
        routes: dict[Route, float] = defaultdict(float)
        longest_s, most_crossings = 0.0, 1
        for groups, edges in flow.groups.items():
            for start in groups.starts:
                ring_s, crossings = 0.0, 0
                for one, other, weight in edges:
                    one, other = start + one, start + other
                    if hosts[one] == hosts[other]:
                        ports[seats[one].port if seats[one].island == seats[other].island else _PCIE] += 1
                        continue
                    sent[hosts[one]] += weight
                    received[hosts[other]] += weight
                    route = places[one].routes.get(places[other]) or self._join(places[one], places[other])
                    routes[route] += weight
                    ring_s += route.latency_s
                    crossings += 1
                longest_s = max(longest_s, ring_s - crossings * LOCAL_LATENCY_S)
                most_crossings = max(most_crossings, crossings)
        wires: dict[Channel, float] = defaultdict(float)
        hop_s, hops = 0.0, 0
        for route, weight in routes.items():
            for wire in route.wires:
                wires[wire] += weight
            hops += len(route.wires) + 1
            if route.latency_s > hop_s:
                hop_s = route.latency_s
        ring_s = longest_s + flow.ranks * LOCAL_LATENCY_S
        return Load(sent + received, wires, ports, ring_s, hop_s, most_crossings, hops)

    def _join(self, here: _Place, there: _Place) -> Route:
        one, other, clusters = here.node, there.node, self._federation.clusters
        assert one.leaf is not None
        assert other.leaf is not None
        wires = clusters[one.cluster].wires
        if one.cluster != other.cluster:
            route = wires.to_spine(one.leaf.path, "out").then(self._across(one.cluster, other.cluster))
            route = route.then(clusters[other.cluster].wires.to_spine(other.leaf.path, "in"))
        elif wires.network.torus and one.name in wires.positions and other.name in wires.positions:
            route = wires.through_torus(
                wires.network.torus, wires.positions[one.name], wires.positions[other.name]
            )
        else:
            same_rails = here.rails & there.rails in (here.rails, there.rails)
            route = wires.through_switches(one.leaf.path, other.leaf.path, same_rails)
        if self.spine and one.cluster == other.cluster:
            source, target = group_of(self._federation, one), group_of(self._federation, other)
            if source and target and source != target:
                route = route.then(self._across(source, target))
        here.routes[there] = route
        return route

    def _across(self, source: str, target: str) -> Route:
        if (source, target) not in self._spine_routes:
            links = self._federation.spine.route(source, target, self._held_mbps.__contains__) or []
            wires, at = [], source
            for link in links:
                wires.append(self.spine[link, at])
                at = link.between[link.between[0] == at]
            latency_s = sum(link.latency_us for link in links) / 1e6
            self._spine_routes[source, target] = Route(tuple(wires), latency_s)
        return self._spine_routes[source, target]


@lru_cache(maxsize=4096)
def _seat_of(kind: NodeType, devices: Devices) -> _Seat:
    gpus, profile = mask_of(devices.gpus), kind.profile
    nics = mask_of(at for at, nic in enumerate(profile.wiring.nics) if nic.name in devices.nics)
    if not kind.has_islands:
        return _Seat(gpus, nics, gpus, 1, _PCIE)
    touched = [island for island in kind.islands if island & gpus]
    island = -1 if kind.in_nvlink_domain else touched[0] if len(touched) == 1 else gpus
    fewest = min(((own & gpus).bit_count() for own in touched), default=1)
    port = Channel("xGMI" if profile.vendor == "amd" else "NVLink", profile.island_gbps or _ISLAND_GBPS)
    return _Seat(gpus, nics, island, fewest, port)
