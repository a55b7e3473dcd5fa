"""A demand with one GPU model and one size of worker: its layouts, its sites and its locality bounds."""

from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import compress, count
from math import prod

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from spanloom_gateway.core.cost.traffic import Traffic, traffic_of
from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.grid import Layout, axes_of, lay_out, locations_of_groups, worker_groups
from spanloom_gateway.core.placement.layouts import bytes_across, layouts_like, thinnest_cut_first
from spanloom_gateway.core.placement.selection.devices import whole_node_devices
from spanloom_gateway.core.placement.selection.domains import lowest_depth_holding
from spanloom_gateway.core.topology.capacity import CapacityIndex
from spanloom_gateway.core.topology.cluster import Cluster
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.node import Node
from spanloom_gateway.core.topology.shape import WorkerShape, accepts
from spanloom_schemas.log.gang import Devices
from spanloom_schemas.spec.hardware import MAX_GPUS_PER_NODE
from spanloom_schemas.spec.job import MAX_WORKERS, Dimension

ANY_NODE = range(MAX_GPUS_PER_NODE + 1)  # by its GPUs

# With nothing known of the traffic, pipelines stay in racks and data-parallel replicas spread.
_INNERMOST_FIRST: tuple[Dimension, ...] = ("tensor", "context", "expert", "pipeline", "data")


class Site(Struct, frozen=True):
    """A cluster that has nodes for a variant."""

    cluster: Cluster
    shape: WorkerShape
    shape_with_throttled: WorkerShape
    min_depth: int  # of a domain that may hold the whole job
    slots_if_empty: int
    holds_all_if_empty: bool
    kind: object  # equal for two sites if a gang would fare alike on both, were they idle
    has_equal_nodes: bool  # of those that the variant accepts

    def capacity(self, throttled_too: bool) -> CapacityIndex:
        return self.cluster.capacity(self.shape_with_throttled if throttled_too else self.shape)


class Variant(Struct, frozen=True, dict=True):
    model: str  # empty for a job with no GPUs
    workers: int
    layout: Layout  # with nothing known of the traffic
    sites: list[Site]
    whole_node: Devices | None  # what every worker gets, where there is nothing to choose
    bounds: list[tuple[Dimension, str]]  # on groups, tightest first
    slots_if_empty: int  # in all the clusters that have nodes for it
    demand: Demand
    is_priced: bool  # whether its placements are compared by cost

    # These are lazy, because a check for feasibility seldom needs them.

    @cached_property
    def traffic(self) -> Traffic:
        return traffic_of(self.demand.model, self.demand.sizes, self.sites[0].shape.gpus)

    @cached_property
    def kept_units(self) -> tuple[int, ...]:
        """The units whose groups domains keep whole before a layout is chosen.

        Bounds need that. Expert groups gain most by it, since every cut through one is crossed by many ranks.
        """
        if len(self.layouts) == 1:
            return self.layout.units
        kept = (
            max(self.layout.units[: self._bound_axes()], default=1),
            self.layout.workers_joined_by("expert"),
        )
        return tuple(unit for unit in self.layout.units if unit <= max(kept))

    @cached_property
    def layouts(self) -> tuple[Layout, ...]:
        """Those to compare."""
        has_choice = self.is_priced and self.demand.model
        return layouts_like(self.layout, self._bound_axes()) if has_choice else (self.layout,)

    @cached_property
    def spanning_layouts(self) -> Sequence[Layout]:
        """The same, starting with the one that sends least across the spine."""
        return thinnest_cut_first(self.traffic, self.layouts) if len(self.layouts) > 1 else self.layouts

    @cached_property
    def spine_mbps(self) -> int:
        """What it reserves between neighbouring parts, if it spans."""
        mbps = self.demand.spine_mbps
        if not mbps and self.is_priced and self.demand.model:
            across = bytes_across(self.traffic, self.spanning_layouts[0].axes[-1])
            mbps = self.traffic.mbps_to_reserve(sum(across))
        return mbps or self.demand.default_spine_mbps

    def _bound_axes(self) -> int:
        """Returns how many of the innermost axes must stay where they are."""
        bound = [dimension for dimension, _ in self.bounds]
        is_bound = (not axis.dimensions.isdisjoint(bound) for axis in self.layout.axes)
        return max(compress(count(1), is_bound), default=0)


def variant_of(
    clusters: list[Cluster], demand: Demand, model: str, gpus: int, node_gpus: range
) -> Variant | None:
    """Returns the variant with `gpus` GPUs a worker, or None if it has too many workers or no nodes."""
    workers = demand.workers or demand.gpus // gpus
    if workers > MAX_WORKERS:
        return None
    bounds = _bounds(clusters, demand)
    bound = [dimension for dimension, _ in bounds]
    layout = lay_out(axes_of(demand.sizes, gpus or 1), [*bound, *_INNERMOST_FIRST])
    joined = (_gpus_joined(demand, layout, gpus, name) for name, level in bounds if level == "island")
    shape = WorkerShape(
        model=model if gpus else None,
        gpus=gpus,
        host=demand.host,
        min_hbm_gib=demand.min_hbm_gib,
        node_gpus=node_gpus,
        island_gpus=max(joined, default=1),
        multiples=(),
        local_nics=demand.local_nics,
        machine=demand.machine,
        sole_tenant=demand.sole_tenant,
        avoids_suspects=demand.avoids_suspects,
    )
    multiples = [(level, layout.workers_joined_by(dimension)) for dimension, level in bounds]
    found = (_site(cluster, shape, multiples, demand.within, workers) for cluster in clusters)
    if not (sites := [site for site in found if site]):
        return None
    has_network = any(cluster.inventory.network for cluster in clusters)
    slots_if_empty = sum(site.slots_if_empty for site in sites)
    is_priced = bool(gpus and 1 < workers <= slots_if_empty and (demand.model or has_network))
    whole_node = whole_node_devices([site.cluster for site in sites], sites[0].shape)
    return Variant(model, workers, layout, sites, whole_node, bounds, slots_if_empty, demand, is_priced)


def _bounds(clusters: list[Cluster], demand: Demand) -> list[tuple[Dimension, str]]:
    """Returns the level that each bound dimension's groups must stay within, tightest first."""
    trees = [cluster.tree for cluster in clusters]
    heights = {level.name: tree.heights[depth] for tree in trees for depth, level in enumerate(tree.levels)}
    heights |= {"island": -1, "node": 0}
    bounds = [bound for bound in demand.groups_within if bound[1] != "region"]
    if not demand.gpus:
        bounds = [(dimension, "node" if level == "island" else level) for dimension, level in bounds]
    elif demand.within == "island":
        bounds += [(dimension, "island") for dimension, _ in demand.sizes]
    else:
        bounds.append(("tensor", "island"))
    return sorted(bounds, key=lambda bound: heights.get(bound[1], 0))


def _gpus_joined(demand: Demand, layout: Layout, gpus_per_worker: int, dimension: Dimension) -> int:
    """Returns how many GPUs must share an island for each group of this dimension to lie in one."""
    if (workers := layout.workers_joined_by(dimension)) > 1:
        return workers * gpus_per_worker
    index = [name for name, _ in demand.sizes].index(dimension)
    return prod(size for _, size in demand.sizes[: index + 1]) if demand.sizes[index][1] > 1 else 1


def _site(
    cluster: Cluster, shape: WorkerShape, bounds: list[tuple[str, int]], within: str | None, workers: int
) -> Site | None:
    levels = {within, *(level for level, multiple in bounds if multiple > 1)}
    whole_racks = not levels.isdisjoint(cluster.tree.levels_cut_by_islands())
    tree = cluster.rack_tree if whole_racks else cluster.tree
    multiples = [1] * (len(tree.levels) + 1)
    for level, multiple in bounds:
        depth = tree.depth_of(level)
        if depth is not None:
            multiples[depth] = max(multiples[depth], multiple)
        elif level != "island":  # `island_gpus` enforces an island inside a node
            return None
    if within == "island" and not shape.gpus:
        within = "node"
    min_depth = 0 if within in (None, "region", "island") else tree.depth_of(within or "")
    shape = replace(shape, multiples=tuple(multiples), whole_racks=whole_racks)
    empty = cluster.capacity_if_empty(shape)
    if min_depth is None or not empty.total:
        return None
    holds_all = empty.total >= workers and lowest_depth_holding(empty, workers) >= min_depth
    types = frozenset(kind for kind in cluster.types if accepts(shape, kind))
    kind = (types, shape.gpus, cluster.inventory.levels, msgspec.json.encode(cluster.inventory.network))
    with_throttled = replace(shape, throttled_too=True)
    return Site(cluster, shape, with_throttled, min_depth, empty.total, holds_all, kind, len(types) == 1)


def domain_of(federation: Federation, level: str, node: Node) -> object:
    """Returns a key for the node's domain at a level. An island counts as at least a whole node."""
    if level == "node":
        return node
    assert node.leaf is not None, "a placement lies on nodes of the inventory"
    if level == "island":
        return node.cluster, node.leaf.nvlink_domain or node
    levels = federation.clusters[node.cluster].inventory.levels
    return node.cluster, node.leaf.path[: levels.index(level) + 1] if level in levels else ()


def workers_are_independent(site: Site) -> bool:
    """Returns whether a node may take any number of workers: no group of them must share its islands."""
    kinds = (kind for kind in site.cluster.types if accepts(site.shape, kind))
    return all(site.shape.gpus % site.shape.island_gpus_on(kind) == 0 for kind in kinds)


class Bounds:
    """Checks locality bounds on independent workers that were not placed through the index."""

    def __init__(self, federation: Federation, demand: Demand, variant: Variant) -> None:
        self._federation = federation
        gpus, workers = demand.gpus // variant.workers, range(variant.workers)
        self._groups: list[tuple[str, Collection[int]]] = [
            (level, group)
            for dimension, level in variant.bounds
            for group in locations_of_groups(worker_groups(demand.sizes, (dimension,), gpus), workers)
        ]
        if demand.within not in (None, "region"):
            self._groups.append((demand.within or "", workers))

    def __bool__(self) -> bool:
        return bool(self._groups)

    def are_met_by(self, nodes: Sequence[Node]) -> bool:
        return all(
            len({domain_of(self._federation, level, nodes[worker]) for worker in workers}) == 1
            for level, workers in self._groups
        )
