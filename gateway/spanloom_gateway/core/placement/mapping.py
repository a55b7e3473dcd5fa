"""From chosen domains to a node and devices for each worker, in rank order."""

from collections.abc import Sequence

from msgspec.structs import replace

from spanloom_gateway.core.placement.grid import Layout
from spanloom_gateway.core.placement.ranks import in_layout_order
from spanloom_gateway.core.placement.seats import deal_devices, seat_workers
from spanloom_gateway.core.placement.selection.domains import (
    Selection,
    lowest_depth_holding,
    select,
    select_in,
)
from spanloom_gateway.core.placement.selection.packing import divide
from spanloom_gateway.core.placement.selection.spanning import choose_span
from spanloom_gateway.core.placement.selection.switched_groups import (
    has_switched_groups,
    most_joined,
    slots_by_group,
)
from spanloom_gateway.core.placement.variants import Site, Variant
from spanloom_gateway.core.topology.capacity import CapacityIndex
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.node import Node
from spanloom_gateway.core.topology.shape import WorkerShape
from spanloom_schemas.log.gang import Devices

WorkerMap = tuple[Sequence[Node], Sequence[Devices]]


def map_workers(variant: Variant, layout: Layout, parts: list[tuple[Site, Selection]]) -> WorkerMap:
    seated = [(selection.counts.tree, seat_workers(site.cluster, selection)) for site, selection in parts]
    nodes = in_layout_order(seated, layout.units, share_nodes=variant.whole_node is None)
    return in_rank_order(variant, layout, parts[0][1].counts.shape, nodes)


def seat_across(variant: Variant, layout: Layout, chain: list[tuple[Site, CapacityIndex]]) -> WorkerMap:
    shares = divide({counts: counts.total for _, counts in chain}, variant.workers, layout.units)
    parts = [
        (site, select(counts, shares[counts], lowest_depth_holding(counts, shares[counts]), layout.units))
        for site, counts in chain
    ]
    return map_workers(variant, layout, parts)


def seat_in_groups(
    variant: Variant, site: Site, counts: CapacityIndex, chain: list[int], layout: Layout
) -> WorkerMap:
    """The chain is of domains of the widest level."""
    return map_workers(variant, layout, [(site, _select_in_groups(counts, chain, variant.workers, layout))])


def seat_where_joined(
    federation: Federation, variant: Variant, chain: list[tuple[Site, CapacityIndex]]
) -> WorkerMap | None:
    """Across clusters, and in each only in groups that the free ports can join."""
    layout, mbps = variant.layout, variant.spine_mbps
    most = {
        counts: most_joined(federation, site.cluster, counts, mbps, as_built=False) for site, counts in chain
    }
    if sum(most.values()) < variant.workers:
        return None
    shares, parts = divide(most, variant.workers, layout.units), []
    for site, counts in chain:
        share, depth = shares[counts], lowest_depth_holding(counts, shares[counts])
        if depth or not has_switched_groups(federation, site.cluster):
            parts.append((site, select(counts, share, depth, layout.units)))
            continue
        slots = slots_by_group(site.cluster, counts)
        if (span := choose_span(federation.spine, slots, share, mbps, as_built=False)) is None:
            return None
        groups = [list(slots).index(offer.cluster) for offer in span.chain]
        parts.append((site, _select_in_groups(counts, groups, share, layout)))
    return map_workers(variant, layout, parts)


def _select_in_groups(counts: CapacityIndex, chain: list[int], workers: int, layout: Layout) -> Selection:
    shares = divide({group: counts.slots[1][group] for group in chain}, workers, layout.units)
    parts = [select_in(counts, 1, group, share, layout.units) for group, share in shares.items()]
    return replace(parts[0], leaves=[leaf for part in parts for leaf in part.leaves])


def in_rank_order(variant: Variant, layout: Layout, shape: WorkerShape, nodes: Sequence[Node]) -> WorkerMap:
    """Gives devices to workers that are in the layout's order."""
    devices = devices_for(variant, shape, nodes)
    if layout.reorder is None:
        return nodes, devices
    return layout.reorder(nodes), devices if variant.whole_node else layout.reorder(devices)


def devices_for(variant: Variant, shape: WorkerShape, nodes: Sequence[Node]) -> list[Devices]:
    return [variant.whole_node] * len(nodes) if variant.whole_node else deal_devices(nodes, shape)
