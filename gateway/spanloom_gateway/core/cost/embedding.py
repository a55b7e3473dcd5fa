"""How a gang lies on the network: its hosts, and the domains that it touches at each level."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from spanloom_gateway.core.cost.hosts import Hosts, hosts_of
from spanloom_gateway.core.cost.tiers import Mesh, Tier, tier_of
from spanloom_gateway.core.topology.bits import masks_of
from spanloom_gateway.core.topology.cluster import Cluster
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.node import Leaf, Node
from spanloom_gateway.core.topology.routing import FULL, Channel, Route, Routing
from spanloom_gateway.core.topology.spine import Link
from spanloom_schemas.log.gang import Devices
from spanloom_schemas.spec.region import group_end

if TYPE_CHECKING:
    from spanloom_gateway.core.cost.torus import OnTorus
    from spanloom_gateway.core.topology.torus import TorusLinks

_DOMAINS_SAMPLED = 2  # of each level
_FEW_DOMAINS = 16  # for which a sample would save nothing


class Embedding(Struct, frozen=True):
    """It does not depend on the layout, so one serves to compare them all."""

    hosts: Hosts
    tiers: list[Tier]
    meshes: list[Mesh]
    tori: "list[OnTorus]"
    on_spine: list[Mesh]  # those of `meshes` that join clusters or switched groups
    has_sharp: bool
    leaves: int
    is_sample: bool = False

    def sample(self) -> "Embedding":
        """Returns the part that is likeliest to hold a flow's bottleneck, or this itself if it is small."""
        if self.on_spine:
            return replace(
                self,
                hosts=self.hosts.sample(2 * _DOMAINS_SAMPLED),
                tiers=[],
                meshes=self.on_spine,
                tori=[],
                is_sample=True,
            )
        if self.leaves + len(self.hosts.shared_gbps) <= _FEW_DOMAINS and not self.tori:
            return self
        return replace(
            self,
            hosts=self.hosts.sample(2 * _DOMAINS_SAMPLED),
            tiers=[tier.sample(_DOMAINS_SAMPLED) for tier in self.tiers],
            meshes=[mesh.sample(_DOMAINS_SAMPLED) for mesh in self.meshes],
            is_sample=True,
        )


class SpineShare:
    """The bandwidth that one gang holds on the spine. It has all of that, unless a link has shrunk."""

    def __init__(self, federation: Federation, held_mbps: dict[Link, int]) -> None:
        self.held_mbps = held_mbps
        self.channels = {
            (link, end): Channel(
                f"the job's share of the spine link {' - '.join(link.between)}",
                mbps / 1000,
                load=max(FULL * link.reserved_mbps // max(link.working_mbps, 1) - FULL, 0),
            )
            for link, mbps in held_mbps.items()
            for end in link.between
        }
        self._spine = federation.spine
        self._routes: dict[tuple[str, str], Route] = {}

    def route(self, source: str, target: str) -> Route:
        if (route := self._routes.get((source, target))) is None:
            links = self._spine.route(source, target, self.held_mbps.__contains__) or []
            channels, end = [], source
            for link in links:
                channels.append(self.channels[link, end])
                end = link.between[link.between[0] == end]
            latency_s = sum([link.latency_us for link in links]) / 1e6
            route = self._routes[source, target] = Route(channels, latency_s)
        return route

    def between_groups(self, cluster: str, source: str, target: str) -> Route:
        return self.route(group_end(cluster, source), group_end(cluster, target))


def embed(
    federation: Federation, nodes: Sequence[Node], devices: Sequence[Devices], spine: SpineShare | None
) -> Embedding:
    """Workers are numbered as they are listed."""
    first, leaves = federation.clusters[nodes[0].cluster].routing, [node.leaf for node in nodes]
    has_sharp = spine is None and first.network.sharp
    if first.torus and spine is None:  # its leaves do not matter, and a box has very many
        tori = [_on_torus(first.torus, [node.name for node in nodes])]
        return Embedding(hosts_of(nodes, devices), [], [], tori, [], has_sharp, len(set(leaves)))
    by_cluster: dict[str, dict[Leaf, int]] = {}
    for leaf, workers in masks_of(leaves).items():
        assert leaf is not None, "a placement lies on nodes of the inventory"
        by_cluster.setdefault(leaf.nodes[0].cluster, {})[leaf] = workers
    found = Embedding(hosts_of(nodes, devices), [], [], [], [], has_sharp, sum(map(len, by_cluster.values())))
    for name, own in by_cluster.items():
        cluster = federation.clusters[name]
        _add_cluster(found, cluster, own, nodes, is_alone=len(by_cluster) == 1)
        if spine and name in federation.spine.switched_clusters and cluster.inventory.levels:
            found.on_spine.append(_mesh_of_groups(own, nodes, partial(spine.between_groups, name)))
    if spine and len(by_cluster) > 1:
        clusters = {name: sum(own.values()) for name, own in by_cluster.items()}
        found.on_spine.append(Mesh(clusters, lambda at: nodes[at].cluster, spine.route))
    found.meshes.extend(found.on_spine)
    return found


def _on_torus(links: "TorusLinks", nodes: list[str]) -> "OnTorus":
    from spanloom_gateway.core.cost.torus import OnTorus  # only a torus needs NumPy

    return OnTorus(links, nodes)


def _add_cluster(
    found: Embedding, cluster: Cluster, leaves: dict[Leaf, int], nodes: Sequence[Node], *, is_alone: bool
) -> None:
    routing = cluster.routing
    network, levels = routing.network, routing.levels
    if routing.torus:
        names = [node.name if node.cluster == cluster.name else "" for node in nodes]
        found.tori.append(_on_torus(routing.torus, names))
        return
    rails_depth = levels.index(network.rails) if network.rails in levels else len(levels)
    domains: dict[Channel, int] = {}
    for leaf, workers in leaves.items() if levels else ():
        uplink = routing.uplink(leaf.path)
        domains[uplink] = domains.get(uplink, 0) | workers
    wide_hosts = _across_leaves(leaves) if found.hosts.shared else []
    for depth in range(len(levels) - 1, -1, -1):
        rails = found.hosts.rails if depth >= rails_depth else None
        if is_alone and len(domains) == 1 and not (rails and len(rails) > 1):
            return
        has_global_links = bool(network.dragonfly and not depth)
        can_limit = routing.ratios[depth] > 1 and not has_global_links
        tier = tier_of(len(levels) - depth, domains, can_limit, rails)
        found.tiers.append(
            replace(tier, bypasses=_bypasses(wide_hosts, domains, routing, depth)) if wide_hosts else tier
        )
        if has_global_links and len(domains) > 1:
            found.meshes.append(_mesh_of_groups(leaves, nodes, routing.global_route))
        below, domains = domains, {}
        for uplink, workers in below.items():
            if uplink.parent:
                domains[uplink.parent] = domains.get(uplink.parent, 0) | workers


def _across_leaves(leaves: dict[Leaf, int]) -> list[dict[Leaf, int]]:
    """Returns the workers by leaf of each NVLink domain in which the gang has several leaves."""
    by_host: dict[str, dict[Leaf, int]] = {}
    for leaf, workers in leaves.items():
        if leaf.nvlink_domain:
            by_host.setdefault(leaf.nvlink_domain, {})[leaf] = workers
    return [own for own in by_host.values() if len(own) > 1]


def _bypasses(
    hosts: list[dict[Leaf, int]], domains: dict[Channel, int], routing: Routing, depth: int
) -> dict[int, list[int]]:
    """Returns the hosts that reach out of each domain at this depth. Both are given by their workers."""
    found: dict[int, list[int]] = {}
    for leaves in hosts:
        paths, workers = dict.fromkeys([leaf.path[: depth + 1] for leaf in leaves]), sum(leaves.values())
        for path in paths if len(paths) > 1 else ():
            found.setdefault(domains[routing.uplink(path)], []).append(workers)
    return found


def _mesh_of_groups(
    leaves: dict[Leaf, int], nodes: Sequence[Node], route: Callable[[str, str], Route]
) -> Mesh:
    """Returns the mesh of the domains of the widest level."""
    groups: dict[str, int] = {}
    for leaf, workers in leaves.items():
        groups[leaf.path[0]] = groups.get(leaf.path[0], 0) | workers

    def group_at(worker: int) -> str:
        leaf = nodes[worker].leaf
        assert leaf is not None
        return leaf.path[0]

    return Mesh(groups, group_at, route)
