"""Dragonfly groups that only optical circuits join. A gang spans them much as it spans clusters."""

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
    """Returns whether circuits join the cluster's groups, and no NVLink domain crosses a group."""
    if cluster.name not in federation.spine.switched_clusters:
        return False
    return any(cluster.tree.depth_of(widest) == 1 for widest in cluster.inventory.levels[:1])


def group_of(federation: Federation, node: Node) -> str | None:
    """Returns the node's group as links name it, or None if its cluster's groups are not switched."""
    cluster = federation.clusters[node.cluster]
    if node.leaf is None or not has_switched_groups(federation, cluster):
        return None
    return group_end(cluster.name, node.leaf.path[0])


def slots_by_group(cluster: Cluster, capacity: CapacityIndex) -> dict[str, int]:
    """Returns each group's free slots, in the order of the tree's domains."""
    ends = (group_end(cluster.name, path[0]) for path in capacity.tree.levels[1].paths)
    return dict(zip(ends, capacity.slots[1], strict=True))


def max_joinable(
    federation: Federation, cluster: Cluster, capacity: CapacityIndex, mbps: int, *, as_built: bool
) -> int:
    """Returns the most workers that the cluster can hold in groups that its ports can join."""
    if not has_switched_groups(federation, cluster):
        return capacity.total
    slots = slots_by_group(cluster, capacity)
    in_one = max(slots.values())

    def is_too_many(workers: int) -> bool:
        return choose_span(federation.spine, slots, workers, mbps, as_built=as_built) is None

    return in_one + bisect_left(range(in_one + 1, capacity.total + 1), True, key=is_too_many)


def group_links(federation: Federation, nodes: Iterable[Node], mbps: int) -> dict[Link, int] | None:
    """Returns the Mb/s to reserve to chain these nodes' groups, or None if there are too few ports."""
    held: dict[Link, int] = {}
    for chain in (chain for chain in _groups_by_cluster(federation, nodes).values() if len(chain) > 1):
        if (links := route_chain(federation.spine, chain, mbps)) is None:
            return None
        held |= links
    return held


def spine_after_resize(
    federation: Federation, demand: Demand, previous: Placement, nodes: Sequence[Node]
) -> tuple[SpineHold, ...] | None:
    """Returns a resized slice's spine reservations, or None if a new group cannot be joined.

    The nodes must be in no new cluster. The slice keeps its links, since its jobs go on using them.
    """
    spine = federation.spine
    by_cluster: dict[str | None, list[SpineHold]] = defaultdict(list)
    for hold in previous.spine:
        switch = spine.links[hold.between].switch
        by_cluster[switch.cluster if switch else None].append(hold)
    clusters = list({node.cluster for node in nodes})
    holds = _without_dead_ends(by_cluster[None], clusters) if len(clusters) > 1 else []
    mbps = to_milli(previous.spine_gbps) or demand.spine_mbps or demand.default_spine_mbps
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
    """Returns the nodes' switched groups by cluster, in the order of their first nodes."""
    groups: dict[str, dict[str, None]] = defaultdict(dict)
    for node in nodes if federation.spine.switched_clusters else ():
        if group := group_of(federation, node):
            groups[node.cluster][group] = None
    return {cluster: list(names) for cluster, names in groups.items()}


def _without_dead_ends(holds: list[SpineHold], groups: list[str]) -> list[SpineHold]:
    """Drops the links to ends that the slice has left, unless they lie between ends that remain."""
    while True:
        links_at = Counter(end for hold in holds for end in hold.between)
        kept = [hold for hold in holds if all(end in groups or links_at[end] > 1 for end in hold.between)]
        if kept == holds:
            return kept
        holds = kept
