"""Dragonfly groups that only circuits join. A gang spans them much as it would span clusters."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.placement.selection.spanning import choose_span, route_chain
from spanloom_gateway.core.topology.capacity import CapacityIndex
from spanloom_gateway.core.topology.cluster import Cluster
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.node import Node
from spanloom_gateway.core.topology.spine import Link, have_ports
from spanloom_schemas.log.gang import Placement, SpineHold
from spanloom_schemas.spec.region import group_end
from spanloom_schemas.values import from_milli, to_milli


def has_switched_groups(federation: Federation, cluster: Cluster) -> bool:
    """NVLink domains that cross the widest level leave it no groups to speak of."""
    if cluster.name not in federation.spine.switched_clusters:
        return False
    return any(cluster.tree.depth_of(widest) == 1 for widest in cluster.inventory.levels[:1])


def group_of(federation: Federation, node: Node) -> str | None:
    """As links name it. None unless its cluster's groups are switched."""
    cluster = federation.clusters[node.cluster]
    if node.leaf is None or not has_switched_groups(federation, cluster):
        return None
    return group_end(cluster.name, node.leaf.path[0])


def slots_by_group(cluster: Cluster, counts: CapacityIndex) -> dict[str, int]:
    """In the order of the tree's domains."""
    paths = counts.tree.levels[1].paths
    return {
        group_end(cluster.name, path[0]): slots for path, slots in zip(paths, counts.slots[1], strict=True)
    }


def most_joined(
    federation: Federation, cluster: Cluster, counts: CapacityIndex, mbps: int, *, as_built: bool
) -> int:
    """The most workers that the cluster has room for, in groups that its ports can join."""
    if not has_switched_groups(federation, cluster):
        return counts.total
    slots = slots_by_group(cluster, counts)
    in_one = max(slots.values())

    def is_too_many(workers: int) -> bool:
        return choose_span(federation.spine, slots, workers, mbps, as_built=as_built) is None

    return in_one + bisect_left(range(in_one + 1, counts.total + 1), True, key=is_too_many)


def group_links(federation: Federation, nodes: Iterable[Node], mbps: int) -> dict[Link, int] | None:
    """What to reserve so that each group of these nodes reaches the next. None if the ports are lacking."""
    held: dict[Link, int] = {}
    for chain in (chain for chain in _groups_by_cluster(federation, nodes).values() if len(chain) > 1):
        if (own := route_chain(federation.spine, chain, mbps)) is None:
            return None
        held |= own
    return held


def spine_after_resize(
    federation: Federation, demand: Demand, before: Placement, nodes: Sequence[Node]
) -> tuple[SpineHold, ...] | None:
    """For a slice that now has these nodes, in no new cluster. None if a new group cannot be joined.

    It keeps the links that it had, since its jobs go on using them.
    """
    spine = federation.spine
    by_cluster: dict[str | None, list[SpineHold]] = defaultdict(list)
    for hold in before.spine:
        switch = spine.links[hold.between].switch
        by_cluster[switch.cluster if switch else None].append(hold)
    clusters = list({node.cluster for node in nodes})
    holds = _without_dead_ends(by_cluster[None], clusters) if len(clusters) > 1 else []
    mbps = to_milli(before.spine_gbps) or demand.spine_mbps or demand.default_spine_mbps
    added: dict[Link, int] = {}
    for cluster, groups in _groups_by_cluster(federation, nodes).items():
        holds += (kept := _without_dead_ends(by_cluster[cluster], groups))
        joined = [*dict.fromkeys(end for hold in kept for end in hold.between)] or groups[:1]
        for group in (group for group in groups if group not in joined):
            links = filter(None, (spine.link(group, other) for other in joined))
            link = next((link for link in links if have_ports(added | {link: mbps}, as_built=False)), None)
            if link is None:
                return None
            added[link] = mbps
            joined.append(group)
    return (*holds, *(SpineHold(link.between, from_milli(mbps)) for link in added))


def _groups_by_cluster(federation: Federation, nodes: Iterable[Node]) -> dict[str, list[str]]:
    """In the order of their first nodes."""
    groups: dict[str, dict[str, None]] = defaultdict(dict)
    for node in nodes if federation.spine.switched_clusters else ():
        if group := group_of(federation, node):
            groups[node.cluster][group] = None
    return {cluster: list(own) for cluster, own in groups.items()}


def _without_dead_ends(holds: list[SpineHold], groups: list[str]) -> list[SpineHold]:
    """A cluster or group that the slice has left stays on the route if it lies between two that remain."""
    while True:
        links_at = Counter(end for hold in holds for end in hold.between)
        kept = [hold for hold in holds if all(end in groups or links_at[end] > 1 for end in hold.between)]
        if kept == holds:
            return kept
        holds = kept
