"""The reference for the cost model. It follows every transfer between two ranks, link by link.

It takes each flow's size and calls from the product, and shares no other code with the cost model.
"""

from collections import Counter, defaultdict
from itertools import pairwise, permutations, product
from math import ceil, log2, prod

from spanloom_schemas.spec.hardware import Network

_LOCAL_S, _NIC_S, _LEVEL_S, _LAUNCH_S = 1e-6, 5e-6, 1e-6, 20e-6
_LOCAL_BYTES, _NETWORK_BYTES = 0.82e9 / 8, 0.95e9 / 8  # for each Gb/s
_PCIE_GBPS = 256


def groups_of(sizes, dimensions):
    """Returns the ranks of each group that differs only in these dimensions."""
    groups = defaultdict(list)
    for rank, at in enumerate(product(*(range(size) for _, size in reversed(sizes)))):
        named = zip(reversed(sizes), at, strict=True)
        groups[tuple(index for (name, _), index in named if name not in dimensions)].append(rank)
    return list(groups.values())


class Reference:
    """Times gangs on an idle fabric. One that spans clusters has `spine_gbps` between any two."""

    def __init__(self, federation, sizes, flows, spine_gbps=0):
        self._federation, self._spine_gbps = federation, spine_gbps
        self._flows = [(flow, *self._transfers(flow, groups_of(sizes, flow.dimensions))) for flow in flows]
        self._nic_gbps, self._positions = Counter(), {}
        for name, cluster in federation.clusters.items():
            inventory, torus = cluster.inventory, _network(cluster).torus
            for group in inventory.groups:
                profile = inventory.profiles[group.profile]
                gbps = (profile.nic_gbps * len(profile.wiring.nics) or 100) * len(group.names)
                self._nic_gbps.update({(name, group.path[: at + 1]): gbps for at in range(len(group.path))})
            nodes = (cluster.nodes[node] for group in inventory.groups for node in group.names)
            self._positions |= zip(nodes, product(*map(range, torus.shape)) if torus else (), strict=False)

    @staticmethod
    def _transfers(flow, groups):
        if flow.collective == "all-to-all":
            return [[*permutations(group, 2)] for group in groups], 1 / (flow.ranks - 1)
        return [[*pairwise(group + group[:1] * (flow.collective != "send"))] for group in groups], 1

    def seconds(self, nodes, devices):
        """Returns each flow's time in a step, for workers on these nodes and devices in rank order."""
        ranks = [(node, gpu) for node, own in zip(nodes, devices, strict=True) for gpu in own.gpus]
        nics, rails = defaultdict(set), defaultdict(set)
        for node, own in zip(nodes, devices, strict=True):
            nics[node].update(own.nics)
            for place in (_host(node), *((node.cluster, node.leaf.path[:at]) for at in range(4))):
                rails[place].update(own.gpus)
        host_gbps = Counter()
        for node, own in nics.items():
            host_gbps[_host(node)] += node.type.profile.nic_gbps * len(own) or 100
        clusters = {node.cluster for node in nodes}
        has_sharp = len(clusters) == 1 and _network(self._federation.clusters[nodes[0].cluster]).sharp
        routes = {}

        def route(one, other):
            if (one, other) not in routes:
                links, latency_s = self._route(one, other, rails)
                ends = [
                    (("from", _host(one)), host_gbps[_host(one)]),
                    (("to", _host(other)), host_gbps[_host(other)]),
                ]
                routes[one, other] = links + ends, latency_s
            return routes[one, other]

        return [_time(flow, groups, share, ranks, route, has_sharp) for flow, groups, share in self._flows]

    def _route(self, one, other, rails):
        """Returns the links between two hosts, each as a name and its Gb/s, and their latency."""
        source, target = (self._federation.clusters[node.cluster] for node in (one, other))
        if source is not target:
            link = self._federation.spine.link(source.name, target.name)
            links = [*self._uplinks(one, 0, "up", rails), *self._uplinks(other, 0, "down", rails)]
            climbed = (len(source.inventory.levels) + len(target.inventory.levels)) / 2
            latency_s = _NIC_S + _LEVEL_S * climbed + link.latency_us / 1e6
            return [*links, ((source.name, target.name), self._spine_gbps)], latency_s
        network, levels = _network(source), source.inventory.levels
        if network.torus:
            links = [*_through_torus(network.torus, self._positions[one], self._positions[other])]
            return links, _NIC_S + _LEVEL_S * (len(links) - 1)
        here, there = one.leaf.path, other.leaf.path
        shared = next((at for at in range(len(levels)) if here[at] != there[at]), len(levels))
        ours, theirs = rails[_host(one)], rails[_host(other)]
        if network.rails and not (ours <= theirs or theirs <= ours):
            shared = min(shared, levels.index(network.rails))
        links = [*self._uplinks(one, shared, "up", rails), *self._uplinks(other, shared, "down", rails)]
        if (dragonfly := network.dragonfly) and here[0] != there[0]:
            counts = (pair.links for pair in dragonfly.pairs if set(pair.between) == {here[0], there[0]})
            links.append(((here[0], there[0]), dragonfly.link_gbps * next(counts, dragonfly.links)))
        return links, _NIC_S + _LEVEL_S * (len(levels) - shared)

    def _uplinks(self, node, shared, direction, rails):
        cluster = self._federation.clusters[node.cluster]
        network, levels = _network(cluster), cluster.inventory.levels
        for at in range(max(shared, bool(network.dragonfly)), len(levels)):
            domain = node.cluster, node.leaf.path[: at + 1]
            gbps = self._nic_gbps[domain] / prod(
                network.oversubscription.get(name, 1) for name in levels[at:]
            )
            if levels[at] == network.rails:
                gbps *= len(rails[domain]) / max(kind.gpus for kind in cluster.types)
            yield (direction, domain), gbps


def _network(cluster):
    return cluster.inventory.network or Network()


def _host(node):
    return (node.cluster, node.leaf.nvlink_domain) if node.leaf.nvlink_domain else node


def _through_torus(torus, source, target):
    here = list(source)
    for axis, side in enumerate(torus.shape):
        ahead = target[axis] - source[axis]
        step = (1 if ahead > 0 else -1) * (-1 if torus.wrap and 2 * abs(ahead) > side else 1)
        while here[axis] != target[axis]:
            yield (*here, axis, step), torus.link_gbps
            here[axis] = (here[axis] + step) % side


def _local_gbps(one, other):
    (node, gpu), kind = one, one[0].type
    is_linked = node.leaf.nvlink_domain or any(mask >> gpu & mask >> other[1] & 1 for mask in kind.islands)
    return kind.profile.island_gbps or 3600 if is_linked and kind.has_islands else _PCIE_GBPS


def _time(flow, groups, share, ranks, route, has_sharp):
    loads, local_gbps = Counter(), float("inf")
    ring_s, hop_s, hosts = 0, _LOCAL_S, 1
    for transfers in groups:
        latencies_s = []
        for source, target in transfers:
            one, other = ranks[source], ranks[target]
            if _host(one[0]) == _host(other[0]):
                local_gbps = min(local_gbps, _local_gbps(one, other))
                continue
            links, latency_s = route(one[0], other[0])
            loads.update(links)
            latencies_s.append(latency_s)
        ring_s = max(ring_s, sum(latencies_s) + (flow.ranks - len(latencies_s)) * _LOCAL_S)
        hop_s, hosts = max([hop_s, *latencies_s]), max(hosts, len(latencies_s))
    fill = max((count / gbps for (_, gbps), count in loads.items()), default=0)
    network_s = flow.bytes_per_call * share * fill / _NETWORK_BYTES
    local_s = flow.bytes_per_call * flow.sent / (local_gbps * _LOCAL_BYTES)
    algorithms = [(hop_s if flow.collective in ("send", "all-to-all") else flow.sent * ring_s, flow.sent)]
    if flow.collective == "all-reduce" and hosts > 1:
        inside_s = (flow.ranks / hosts - 1) * _LOCAL_S
        algorithms.append((2 * (inside_s + ceil(log2(hosts)) * hop_s), min(2, hosts - 1)))
        algorithms += [(2 * inside_s + hop_s, 1)] * has_sharp
    return flow.calls * (_LAUNCH_S + min(wait + max(local_s, sent * network_s) for wait, sent in algorithms))
