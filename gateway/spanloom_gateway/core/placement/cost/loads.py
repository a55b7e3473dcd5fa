"""The load that one call of a collective puts on each NIC and channel, for a gang on given nodes."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Final

from msgspec import Struct

from spanloom_gateway.core.placement.cost.traffic import Flow
from spanloom_gateway.core.placement.selection.switched_groups import group_of
from spanloom_gateway.core.topology.bits import mask_of
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.node import Node, NodeType
from spanloom_gateway.core.topology.routing import Channel, Route, network_gbps
from spanloom_gateway.core.topology.spine import Link
from spanloom_schemas.log.gang import Devices

LOCAL_LATENCY_S: Final = 1e-6  # between two GPUs of one node or NVLink domain
_ISLAND_GBPS = 3600  # where the profile does not say
_PCIE = Channel("PCIe", 256)


class _WorkerPorts(Struct, frozen=True, eq=False):
    """A worker's devices and connections inside its node."""

    gpus: int  # a mask
    nics: int  # a mask
    island: int  # equal for two workers of one host if an island holds them both
    island_ranks: int  # the fewest ranks that it has in one island
    port: Channel


class _Endpoint(Struct, frozen=True, eq=False):
    """Hosts that have the same routes: those of a leaf on the same rails, or one node of a torus."""

    node: Node  # any of them
    rails: int
    routes: dict["_Endpoint", Route]


class Attachment(Struct, frozen=True):
    """How a gang attaches to the network. A host is a node or an NVLink domain, and pools its NICs."""

    workers: list[_WorkerPorts]  # in rank order, as are the next two
    hosts: list[int]
    endpoints: list[_Endpoint]
    host_names: list[str]
    host_gbps: list[float]


class Load(Struct, frozen=True):
    """The bytes on each NIC, channel and port, for each byte that a rank sends."""

    nics: list[float]  # what each host sends, and then what each receives; empty if nothing leaves a worker
    channels: dict[Channel, float]
    ports: dict[Channel, int]  # inside hosts, with the number of their uses
    ring_s: float  # the greatest latency round one group
    hop_s: float  # the greatest latency between two hosts
    hosts: int  # the most that one group visits
    hops: int  # along all the routes that were followed


class LoadModel:
    """Computes loads, and caches routes between placements. A spine link has only the job's share."""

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
        self._endpoints: dict[tuple[object, int], _Endpoint] = {}

    def locate(self, nodes: Sequence[Node], devices: Sequence[Devices]) -> Attachment:
        """Groups the workers into hosts, and finds each host's NIC bandwidth and endpoint."""
        workers = [*map(_ports_of, [node.type for node in nodes], devices)]
        nics = dict.fromkeys(nodes, 0)
        gpus = nics.copy()
        for node, worker in zip(nodes, workers, strict=True):
            nics[node] |= worker.nics
            gpus[node] |= worker.gpus
        gang, host_of = Attachment(workers, [], [], [], []), {}
        numbers: dict[object, int] = {}
        rails: list[int] = []
        for node, nic_mask in nics.items():
            domain = node.leaf and node.leaf.nvlink_domain
            host = host_of[node] = numbers.setdefault((node.cluster, domain) if domain else node, len(rails))
            if host == len(rails):
                gang.host_names.append(domain or node.name)
                gang.host_gbps.append(network_gbps(node.type.profile, nic_mask.bit_count()))
                rails.append(gpus[node])
            else:
                gang.host_gbps[host] += network_gbps(node.type.profile, nic_mask.bit_count())
                rails[host] |= gpus[node]
        gang.hosts.extend(map(host_of.__getitem__, nodes))
        known = self._endpoints
        for node, host in zip(nodes, gang.hosts, strict=True):
            key = (node if node.cluster in self._tori else node.leaf, rails[host])
            gang.endpoints.append(known.get(key) or known.setdefault(key, _Endpoint(node, key[1], {})))
        return gang

    def load(self, flow: Flow, gang: Attachment) -> Load:
        """Returns one flow's load. It is one flat loop because a search spends most of its time here."""
        workers, hosts, ends = gang.workers, gang.hosts, gang.endpoints
        ports: dict[Channel, int] = defaultdict(int)
        for worker, uses in Counter(workers).items() if flow.reach > 1 else ():
            ports[worker.port if flow.reach <= worker.island_ranks else _PCIE] += uses
        sent = [0.0] * len(gang.host_gbps) if flow.groups else []
        received = sent.copy()
        routes: dict[Route, float] = defaultdict(float)
        longest_s, max_crossings = 0.0, 1
        for groups, edges in flow.groups.items():
            for start in groups.starts:
                ring_s, crossings = 0.0, 0
                for one, other, weight in edges:
                    one, other = start + one, start + other
                    if hosts[one] == hosts[other]:
                        sender = workers[one]
                        ports[sender.port if sender.island == workers[other].island else _PCIE] += 1
                        continue
                    sent[hosts[one]] += weight
                    received[hosts[other]] += weight
                    route = ends[one].routes.get(ends[other]) or self._route(ends[one], ends[other])
                    routes[route] += weight
                    ring_s += route.latency_s
                    crossings += 1
                longest_s = max(longest_s, ring_s - crossings * LOCAL_LATENCY_S)
                max_crossings = max(max_crossings, crossings)
        channels: dict[Channel, float] = defaultdict(float)
        hop_s, hops = 0.0, 0
        for route, weight in routes.items():
            for channel in route.channels:
                channels[channel] += weight
            hops += len(route.channels) + 1
            if route.latency_s > hop_s:
                hop_s = route.latency_s
        ring_s = longest_s + flow.ranks * LOCAL_LATENCY_S
        return Load(sent + received, channels, ports, ring_s, hop_s, max_crossings, hops)

    def _route(self, source: _Endpoint, target: _Endpoint) -> Route:
        one, other, clusters = source.node, target.node, self._federation.clusters
        assert one.leaf is not None
        assert other.leaf is not None
        routing = clusters[one.cluster].routing
        if one.cluster != other.cluster:
            route = routing.to_spine(one.leaf.path, "out").then(self._across(one.cluster, other.cluster))
            route = route.then(clusters[other.cluster].routing.to_spine(other.leaf.path, "in"))
        elif (
            (torus := routing.network.torus)
            and one.name in routing.positions
            and other.name in routing.positions
        ):
            route = routing.through_torus(torus, routing.positions[one.name], routing.positions[other.name])
        else:
            same_rails = source.rails & target.rails in (source.rails, target.rails)
            route = routing.through_switches(one.leaf.path, other.leaf.path, same_rails)
        if self.spine and one.cluster == other.cluster:
            source_group, target_group = group_of(self._federation, one), group_of(self._federation, other)
            if source_group and target_group and source_group != target_group:
                route = route.then(self._across(source_group, target_group))
        source.routes[target] = route
        return route

    def _across(self, source: str, target: str) -> Route:
        if (source, target) not in self._spine_routes:
            links = self._federation.spine.route(source, target, self._held_mbps.__contains__) or []
            channels, end = [], source
            for link in links:
                channels.append(self.spine[link, end])
                end = link.between[link.between[0] == end]
            latency_s = sum(link.latency_us for link in links) / 1e6
            self._spine_routes[source, target] = Route(tuple(channels), latency_s)
        return self._spine_routes[source, target]


@lru_cache(maxsize=4096)
def _ports_of(kind: NodeType, devices: Devices) -> _WorkerPorts:
    gpus, profile = mask_of(devices.gpus), kind.profile
    nics = mask_of(index for index, nic in enumerate(profile.wiring.nics) if nic.name in devices.nics)
    if not kind.has_islands:
        return _WorkerPorts(gpus, nics, gpus, 1, _PCIE)
    touched = [island for island in kind.islands if island & gpus]
    island = -1 if kind.in_nvlink_domain else touched[0] if len(touched) == 1 else gpus
    min_ranks = min(((mask & gpus).bit_count() for mask in touched), default=1)
    port = Channel("xGMI" if profile.vendor == "amd" else "NVLink", profile.island_gbps or _ISLAND_GBPS)
    return _WorkerPorts(gpus, nics, island, min_ranks, port)
