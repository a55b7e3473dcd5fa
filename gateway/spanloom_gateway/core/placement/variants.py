"""A demand with one GPU model and one size of worker: its layouts, its sites and its locality bounds."""

from collections.abc import Callable, Sequence
from functools import cache
from math import prod

from msgspec import Struct
from msgspec.structs import replace

from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.placement.cost.layouts import candidate_layouts
from spanloom_gateway.core.placement.cost.model import MAX_WORK, min_work
from spanloom_gateway.core.placement.cost.traffic import Traffic, traffic_of
from spanloom_gateway.core.placement.grid import Layout, axes_of, lay_out, locations_of_groups, worker_groups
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

    def capacity(self, throttled_too: bool) -> CapacityIndex:
        return self.cluster.capacity(self.shape_with_throttled if throttled_too else self.shape)


class _CostInputs(Struct, frozen=True):
    traffic: Traffic | None  # None if placements are not compared by cost
    layouts: list[Layout]  # those to compare, the most promising first
    spine_mbps: int


class Variant(Struct, frozen=True):
    model: str  # empty for a job with no GPUs
    workers: int
    default_layout: Layout
    sites: list[Site]
    whole_node: Devices | None  # what every worker gets, where there is nothing to choose
    bounds: list[tuple[Dimension, str]]  # on groups, tightest first
    # Lazy, because it takes milliseconds and a check for feasibility seldom needs it.
    cost_inputs: Callable[[], _CostInputs]
    slots_if_empty: int  # in all the clusters that have nodes for it

    @property
    def traffic(self) -> Traffic | None:
        return self.cost_inputs().traffic

    @property
    def layouts(self) -> list[Layout]:
        return self.cost_inputs().layouts

    @property
    def layout(self) -> Layout:
        return self.cost_inputs().layouts[0]

    @property
    def spine_mbps(self) -> int:
        return self.cost_inputs().spine_mbps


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
    )
    multiples = [(level, layout.workers_joined_by(dimension)) for dimension, level in bounds]
    found = (_site(cluster, shape, multiples, demand.within, workers) for cluster in clusters)
    if not (sites := [site for site in found if site]):
        return None
    has_network = any(cluster.inventory.network for cluster in clusters)
    slots_if_empty = sum(site.slots_if_empty for site in sites)

    @cache
    def cost_inputs() -> _CostInputs:
        traffic, layouts, spine_mbps = None, [layout], demand.spine_mbps
        if gpus and 1 < workers <= slots_if_empty and (demand.model or has_network):
            traffic = traffic_of(demand.model, demand.sizes, gpus)
            if demand.model:
                largest = max(sites, key=lambda site: site.slots_if_empty)
                layouts, cut_bytes = candidate_layouts(traffic, layout, bound, largest.cluster, largest.shape)
                spine_mbps = spine_mbps or traffic.mbps_to_reserve(cut_bytes)
            if 2 * min_work(traffic.flows, workers) > MAX_WORK:  # no time to compare two placements
                traffic = None
        return _CostInputs(traffic, layouts, spine_mbps or demand.default_spine_mbps)

    whole_node = whole_node_devices([site.cluster for site in sites], sites[0].shape)
    return Variant(model, workers, layout, sites, whole_node, bounds, cost_inputs, slots_if_empty)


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
    return Site(cluster, shape, replace(shape, throttled_too=True), min_depth, empty.total, holds_all)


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
        gpus = demand.gpus // variant.workers
        workers = range(variant.workers)
        groups = {(demand.within or "region", frozenset(workers))} | {
            (level, frozenset(group))
            for dimension, level in variant.bounds
            for group in locations_of_groups(worker_groups(demand.sizes, (dimension,), gpus), workers)
        }
        self._groups = [(level, group) for level, group in groups if level != "region" and len(group) > 1]

    def are_met_by(self, nodes: Sequence[Node]) -> bool:
        return all(
            len({domain_of(self._federation, level, nodes[worker]) for worker in workers}) == 1
            for level, workers in self._groups
        )
