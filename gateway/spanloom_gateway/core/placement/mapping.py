"""Maps each worker to a node and devices in the selected domains, so that groups stay close together."""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby, islice
from typing import TypeVar

from msgspec.structs import replace

from spanloom_gateway.core.grid import Layout
from spanloom_gateway.core.placement.selection import domains, switched_groups
from spanloom_gateway.core.placement.selection.devices import assign_devices
from spanloom_gateway.core.placement.selection.domains import Selection, divide, lowest_depth_holding
from spanloom_gateway.core.placement.selection.spanning import choose_span
from spanloom_gateway.core.placement.variants import Site, Variant
from spanloom_gateway.core.topology.bits import pick
from spanloom_gateway.core.topology.capacity import CapacityIndex
from spanloom_gateway.core.topology.cluster import Cluster
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.node import Node
from spanloom_gateway.core.topology.shape import SLOTS, WorkerShape
from spanloom_gateway.core.topology.tree import DomainTree
from spanloom_schemas.log.gang import Devices

WorkerMap = tuple[Sequence[Node], Sequence[Devices]]  # of each worker, in rank order
Chain = list[tuple[Site, CapacityIndex]]  # the clusters of a span, in order
Parts = list[tuple[Site, Selection]]  # what is selected in each cluster
Select = Callable[[tuple[int, ...]], Parts]  # given the units whose groups should be whole in each domain
_NodesByLeaf = dict[int, Sequence[Node]]  # a node is listed once for each of its workers, adjacently
# Workers that make no whole group of the largest unit yet: first the loose ones, then groups of each unit.
_Tiers = list[list[Node]]
_Ancestors = tuple[int, ...]
_Place = TypeVar("_Place")


def map_workers(variant: Variant, layout: Layout, parts: Parts) -> WorkerMap:
    """Returns each worker's node and devices."""
    nodes, shape = nodes_in_order(variant, parts, layout.units), parts[0][1].capacity.shape
    if layout.reorder is None:
        return nodes, devices_for(variant, shape, nodes)
    ranked = layout.reorder(nodes)
    if variant.whole_node:
        return ranked, devices_for(variant, shape, ranked)
    return ranked, layout.reorder(assign_devices(nodes, shape))


def nodes_in_order(variant: Variant, parts: Parts, units: tuple[int, ...]) -> list[Node]:
    """Lists each worker's node, in an order in which domains hold whole groups of these units."""
    by_leaf = [(chosen.capacity.tree, _nodes_by_leaf(site.cluster, chosen)) for site, chosen in parts]
    return _in_layout_order(by_leaf, units, share_nodes=variant.whole_node is None)


def domains_in_order(shares: Iterable[tuple[_Place, int]], units: tuple[int, ...]) -> list[_Place]:
    """Lists each worker's domain of the widest level, as `nodes_in_order` would given these shares."""
    ordered: list[_Place] = []
    tiers: list[list[_Place]] = [[] for _ in units]
    for domain, share in shares:
        _add_workers(tiers, [domain] * share, units, ordered)
    return ordered


def select_across_clusters(variant: Variant, chain: Chain, units: tuple[int, ...]) -> Parts:
    shares = divide({capacity: capacity.total for _, capacity in chain}, variant.workers, units)
    return [
        (site, domains.select(capacity, share, lowest_depth_holding(capacity, share), units))
        for (site, capacity), share in zip(chain, shares.values(), strict=True)
    ]


def select_in_groups(
    variant: Variant, site: Site, capacity: CapacityIndex, chain: list[int], units: tuple[int, ...]
) -> Parts:
    """Selects in a chain of dragonfly groups, given as domains of the widest level."""
    return [(site, _in_groups(capacity, chain, variant.workers, units))]


def map_in_joinable_groups(federation: Federation, variant: Variant, chain: Chain) -> WorkerMap | None:
    """Maps a gang across clusters, using only the groups in each that free ports can join."""
    layout, mbps = variant.spanning_layouts[0], variant.spine_mbps
    joinable = {
        capacity: switched_groups.max_joinable(federation, site.cluster, capacity, mbps, as_built=False)
        for site, capacity in chain
    }
    if sum(joinable.values()) < variant.workers:
        return None
    shares, parts = divide(joinable, variant.workers, layout.units), []
    for site, capacity in chain:
        share, depth = shares[capacity], lowest_depth_holding(capacity, shares[capacity])
        if depth or not switched_groups.has_switched_groups(federation, site.cluster):
            parts.append((site, domains.select(capacity, share, depth, layout.units)))
            continue
        slots = switched_groups.slots_by_group(site.cluster, capacity)
        if (span := choose_span(federation.spine, slots, share, mbps, as_built=False)) is None:
            return None
        parts.append((site, _in_groups(capacity, span.positions_in(slots), share, layout.units)))
    return map_workers(variant, layout, parts)


def _in_groups(capacity: CapacityIndex, chain: list[int], workers: int, units: tuple[int, ...]) -> Selection:
    shares = divide({group: capacity.slots[1][group] for group in chain}, workers, units)
    parts = [domains.select_in(capacity, 1, group, share, units) for group, share in shares.items()]
    return replace(parts[0], leaves=[leaf for part in parts for leaf in part.leaves])


def devices_for(variant: Variant, shape: WorkerShape, nodes: Sequence[Node]) -> list[Devices]:
    if (whole := variant.whole_node) is None:
        return assign_devices(nodes, shape)
    for site in variant.sites:
        if (impaired := site.cluster.nodes_with_dead_nics) and not impaired.isdisjoint(nodes):
            return [assign_devices([node], shape)[0] if node.dead_nics else whole for node in nodes]
    return [whole] * len(nodes)


def _nodes_by_leaf(cluster: Cluster, selection: Selection) -> _NodesByLeaf:
    capacity = selection.capacity
    if selection.only_node is not None:
        ((leaf, workers),) = selection.leaves
        return {leaf: [cluster.leaves[leaf].nodes[selection.only_node]] * workers}
    by_leaf: _NodesByLeaf = {}
    leaves, nodes_by_fit = cluster.leaves, capacity.nodes_by_fit
    # Large gangs take whole nodes that are all alike, and then there is nothing to choose between.
    fit = min(capacity.leaves_by_fit)
    all_alike = len(capacity.leaves_by_fit) == 1 and fit & SLOTS == 1
    for leaf, workers in selection.leaves:
        nodes = leaves[leaf].nodes
        if not all_alike:
            amounts = domains.select_nodes(capacity, leaf, workers)
            by_leaf[leaf] = [nodes[position] for position, count in amounts for _ in range(count)]
        elif workers == len(nodes):
            by_leaf[leaf] = nodes
        else:
            by_leaf[leaf] = [*islice(pick(nodes, nodes_by_fit[leaf][fit]), workers)]
    return by_leaf


def _in_layout_order(
    parts: list[tuple[DomainTree, _NodesByLeaf]], units: tuple[int, ...], share_nodes: bool
) -> list[Node]:
    """Orders workers so that each domain keeps its whole groups and passes the rest to its parent."""
    ordered: list[Node] = []
    largest = units[-1] if units else 1
    in_region: _Tiers = [[] for _ in units]
    for tree, leaves in parts:
        # The leftover workers of each domain on the path to the last leaf that had any.
        pending: list[_Tiers] = [in_region]
        path: _Ancestors = ()
        for leaf, nodes in leaves.items():
            if not (len(nodes) % largest or (share_nodes and units)):
                ordered += nodes
                continue
            ancestors = tree.ancestors[leaf]
            if ancestors != path:
                _change_path(pending, path, ancestors, units, ordered)
                path = ancestors
            if share_nodes:
                in_leaf: _Tiers = [[] for _ in units]
                for _, on_node in groupby(nodes):
                    _add_workers(in_leaf, list(on_node), units, ordered)
                _pass_up(in_leaf, pending[-1], units, ordered)
            else:
                _add_workers(pending[-1], nodes, units, ordered)
        if path:
            _change_path(pending, path, (), units, ordered)
    return ordered


def _change_path(
    pending: list[_Tiers], before: _Ancestors, after: _Ancestors, units: tuple[int, ...], ordered: list[Node]
) -> None:
    """Passes up the leftovers of the domains on one path, and starts those of the next."""
    depth = len(before)
    while depth and before[:depth] != after[:depth]:
        _pass_up(pending.pop(), pending[-1], units, ordered)
        depth -= 1
    for _ in after[depth:]:
        pending.append([[] for _ in units])


def _add_workers(
    tiers: list[list[_Place]], nodes: Sequence[_Place], units: tuple[int, ...], ordered: list[_Place]
) -> None:
    """Adds workers that share a node or leaf. They form their own groups, the largest first."""
    start, size, above = 0, len(nodes), ordered
    for tier in range(len(units) - 1, -1, -1):
        end = size - size % units[tier]
        above += nodes[start:end]
        start, above = end, tiers[tier]
    above += nodes[start:]
    _promote(tiers, units, ordered)


def _pass_up(child: _Tiers, parent: _Tiers, units: tuple[int, ...], ordered: list[Node]) -> None:
    if any(child):
        for tier, nodes in enumerate(child):
            parent[tier] += nodes
        _promote(parent, units, ordered)


def _promote(tiers: list[list[_Place]], units: tuple[int, ...], ordered: list[_Place]) -> None:
    """Moves each tier's complete groups to the next tier, and from the last tier to `ordered`."""
    for tier, unit in enumerate(units):
        nodes = tiers[tier]
        if whole := len(nodes) - len(nodes) % unit:
            (tiers[tier + 1] if tier + 1 < len(units) else ordered).extend(nodes[:whole])
            del nodes[:whole]
