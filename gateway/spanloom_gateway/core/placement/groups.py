"""Places a gang whose workers differ as groups of equal workers, each next to the first.

The first group has the largest workers, and is searched for as any job is.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate

from msgspec import Struct
from msgspec.structs import replace

from spanloom_gateway.core.demand import DIMENSIONS, Demand, SetDemand, largest_host
from spanloom_gateway.core.placement.mapping import WorkerMap, map_workers
from spanloom_gateway.core.placement.selection.devices import best_gpus, pin_workers
from spanloom_gateway.core.placement.selection.domains import (
    Selection,
    lowest_depth_holding,
    select,
    select_in,
)
from spanloom_gateway.core.placement.variants import ANY_NODE, Variant, variant_of
from spanloom_gateway.core.topology.bits import mask_of
from spanloom_gateway.core.topology.capacity import CapacityIndex
from spanloom_gateway.core.topology.cluster import Cluster
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.node import Node
from spanloom_schemas.log.gang import Devices

Variants = Mapping[str, Sequence[Variant | None]]  # by cluster, for each group; None if it has no nodes there


class Group(Struct, frozen=True):
    """Workers that are placed as equals of the largest among them. Each then keeps only its own share."""

    demand: Demand
    members: list[tuple[range, SetDemand]]  # with their indices in the gang
    excluded_nodes: frozenset[tuple[str, str]]


def groups_of(demand: Demand, *, merge_ranks: bool) -> list[Group]:
    """Groups a gang's workers by size, the largest first. The ranks, if merged, are one group."""
    by_size: dict[object, list[tuple[range, SetDemand]]] = {}
    for end, each in zip(accumulate(each.workers for each in demand.sets), demand.sets, strict=True):
        is_merged = merge_ranks and demand.has_ranks_in(each)
        key = None if is_merged else (each.gpus, each.host, each.excluded_nodes)
        by_size.setdefault(key, []).append((range(end - each.workers, end), each))
    groups = (_group(demand, members) for members in by_size.values())
    return sorted(groups, key=_size, reverse=True)


def _size(group: Group) -> tuple[object, ...]:
    return group.demand.gpus_per_worker or 0, group.demand.gpus, group.demand.host


def _group(gang: Demand, members: list[tuple[range, SetDemand]]) -> Group:
    sets = [each for _, each in members]
    workers, gpus = sum(each.workers for each in sets), max(each.gpus for each in sets)
    demand = replace(
        gang,
        gpus=workers * gpus,
        workers=None if gpus else workers,
        gpus_per_worker=gpus or None,
        host=largest_host(sets),
        local_nics=gang.local_nics and gpus > 0,
        sets=(),
        excluded_clusters=(),
        excluded_nodes=(),
        excluded_variants=(),
    )
    if not gang.has_ranks_in(sets[0]):
        demand = replace(demand, within=None)
    if (demand.gpus, demand.workers) != (gang.gpus, None if gang.gpus else gang.workers):
        sizes = tuple((name, (demand.gpus or workers) if name == "data" else 1) for name in DIMENSIONS)
        demand = replace(demand, sizes=sizes, groups_within=(), model=None)
    return Group(demand, members, frozenset(node for each in sets for node in each.excluded_nodes))


def variants_in(cluster: Cluster, groups: list[Group], model: str) -> list[Variant | None]:
    return [
        variant_of([cluster], demand, model if demand.gpus else "", demand.gpus_per_worker or 0, ANY_NODE)
        for demand in (group.demand for group in groups)
    ]


def could_hold_groups(federation: Federation, cluster: str, groups: list[Group], model: str) -> bool:
    """Whether the groups would fit the cluster if it were empty. They share nodes, so it places them."""
    empty = federation.cached(_empty_copy, cluster)
    groups = [replace(group, excluded_nodes=frozenset()) for group in groups]
    return place_groups(groups, {cluster: variants_in(empty, groups, model)}) is not None


def _empty_copy(federation: Federation, cluster: str) -> Cluster:
    return Cluster(cluster, federation.clusters[cluster].inventory)


def place_groups(groups: list[Group], variants: Variants, first: WorkerMap | None = None) -> WorkerMap | None:
    """Returns the whole gang's nodes and devices, given the first group's if they are chosen already."""
    placed: dict[int, tuple[Node, Devices]] = {}
    with ExitStack() as bookings:
        for index, group in enumerate(groups):
            choices = (variant for each in variants.values() if (variant := each[index]))
            near = [node for node, _ in placed.values()] if group.demand.gpus else []
            mapped = first if first and not index else _place(group, choices, near)
            if mapped is None:
                return None
            members = ((worker, each) for workers, each in group.members for worker in workers)
            for (worker, each), node, devices in zip(members, *mapped, strict=True):
                placed[worker] = node, _own_share(group.demand, each, node, devices)
                if index + 1 < len(groups):
                    booked = mask_of(placed[worker][1].gpus), each.host, group.demand.sole_tenant
                    node.take(*booked)
                    bookings.callback(node.release, *booked)
    in_order = [placed[worker] for worker in range(len(placed))]
    return [node for node, _ in in_order], [devices for _, devices in in_order]


@contextmanager
def hiding_from(group: Group, clusters: Iterable[Cluster]) -> Iterator[None]:
    """Hides the nodes that an edge has refused for one of the group's roles."""
    by_name = {cluster.name: cluster.nodes for cluster in clusters}
    named = (by_name.get(cluster, {}).get(name) for cluster, name in group.excluded_nodes)
    hidden = [node for node in named if node and not node.excluded]
    for node in hidden:
        node.set_excluded(True)
    try:
        yield
    finally:
        for node in hidden:
            node.set_excluded(False)


def _place(group: Group, variants: Iterable[Variant], near: list[Node]) -> WorkerMap | None:
    for variant in variants:
        (site,) = variant.sites
        leaves = dict.fromkeys(
            node.leaf.index for node in near if node.leaf and node.cluster == site.cluster.name
        )
        sparing = [] if site.shape.gpus else [replace(site.shape, spares_gpus=True)]
        with hiding_from(group, [site.cluster]):
            for capacity in map(site.cluster.capacity, (*sparing, site.shape, site.shape_with_throttled)):
                if selection := _select(capacity, variant, list(leaves)):
                    return map_workers(variant, variant.layout, [(site, selection)])
    return None


def _select(capacity: CapacityIndex, variant: Variant, near: list[int]) -> Selection | None:
    """Picks the lowest domain with room around any of these leaves, or else the best in the cluster."""
    workers, units = variant.workers, variant.layout.units
    if capacity.total < workers:
        return None
    for depth in range(len(capacity.slots) - 1, 0, -1):
        for domain in (capacity.tree.domain_at(depth, leaf) for leaf in near):
            if capacity.slots[depth][domain] >= workers:
                return select_in(capacity, depth, domain, workers, units)
    depth = lowest_depth_holding(capacity, workers)
    return select(capacity, workers, depth, units) if depth >= variant.sites[0].min_depth else None


def _own_share(group: Demand, own: SetDemand, node: Node, devices: Devices) -> Devices:
    if own.gpus == len(devices.gpus):
        return devices
    kind = node.availability[0]
    gpus = best_gpus(kind, mask_of(devices.gpus), own.gpus, 1)
    return pin_workers(kind, gpus, 1, own.host[2], group.local_nics)[0]
