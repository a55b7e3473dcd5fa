"""A demand with one model and one size of worker: its layout, and the clusters that have nodes for it."""

from collections.abc import Callable
from functools import cache
from math import prod

from msgspec import Struct
from msgspec.structs import replace

from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.placement.cost.layouts import layouts_to_weigh
from spanloom_gateway.core.placement.cost.model import MAX_WORK, least_work
from spanloom_gateway.core.placement.cost.traffic import Traffic, traffic_of
from spanloom_gateway.core.placement.grid import Layout, axes_of, lay_out
from spanloom_gateway.core.placement.seats import whole_node_devices
from spanloom_gateway.core.placement.selection.domains import lowest_depth_holding
from spanloom_gateway.core.topology.capacity import CapacityIndex
from spanloom_gateway.core.topology.cluster import Cluster
from spanloom_gateway.core.topology.shape import WorkerShape
from spanloom_schemas.log.gang import Devices
from spanloom_schemas.spec.job import MAX_WORKERS, Dimension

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


class _Weighing(Struct, frozen=True):
    traffic: Traffic | None  # None: placements are not weighed
    layouts: list[Layout]  # those worth weighing, the likeliest first
    spine_mbps: int


class Variant(Struct, frozen=True):
    model: str  # empty for a job with no GPUs
    workers: int
    default_layout: Layout
    sites: list[Site]
    whole_node: Devices | None  # what every worker gets, where there is nothing to choose
    bounds: list[tuple[Dimension, str]]  # on groups, tightest first
    # Worked out when first wanted. It takes milliseconds, and asking whether there is room seldom needs it.
    weighing: Callable[[], _Weighing]

    @property
    def traffic(self) -> Traffic | None:
        return self.weighing().traffic

    @property
    def layouts(self) -> list[Layout]:
        return self.weighing().layouts

    @property
    def layout(self) -> Layout:
        return self.weighing().layouts[0]

    @property
    def spine_mbps(self) -> int:
        return self.weighing().spine_mbps


def variant_of(
    clusters: list[Cluster], demand: Demand, model: str, gpus: int, node_gpus: range
) -> Variant | None:
    """The variant with workers of this size, unless it has too many of them or no nodes."""
    workers = demand.workers or demand.gpus // gpus
    if workers > MAX_WORKERS:
        return None
    bounds = _bounds(clusters, demand)
    layout = lay_out(
        axes_of(demand.sizes, gpus or 1), [*(dimension for dimension, _ in bounds), *_INNERMOST_FIRST]
    )
    shape = WorkerShape(
        model=model if gpus else None,
        gpus=gpus,
        host=demand.host,
        min_hbm_gib=demand.min_hbm_gib,
        node_gpus=node_gpus,
        island_gpus=max(
            (_gpus_joined(demand, layout, gpus, dim) for dim, at in bounds if at == "island"), default=1
        ),
        multiples=(),
        local_nics=demand.local_nics,
        machine=demand.machine,
        sole_tenant=demand.sole_tenant,
    )
    multiples = [(level, layout.workers_joined_by(dimension)) for dimension, level in bounds]
    sites = [
        site for cluster in clusters if (site := _site(cluster, shape, multiples, demand.within, workers))
    ]
    if not sites:
        return None
    has_network = any(cluster.inventory.network for cluster in clusters)
    has_choices = gpus > 0 and 1 < workers <= sum(site.slots_if_empty for site in sites)

    @cache
    def weighing() -> _Weighing:
        traffic, layouts, spine_mbps = None, [layout], demand.spine_mbps
        if has_choices and (demand.model or has_network):
            traffic = traffic_of(demand.model, demand.sizes, gpus)
            if demand.model:
                largest = max(sites, key=lambda site: site.slots_if_empty)
                bound = [dimension for dimension, _ in bounds]
                layouts, cut_bytes = layouts_to_weigh(traffic, layout, bound, largest.cluster, largest.shape)
                spine_mbps = spine_mbps or traffic.mbps_to_reserve(cut_bytes)
            if 2 * least_work(traffic.flows, workers) > MAX_WORK:  # no time to compare two placements
                traffic = None
        return _Weighing(traffic, layouts, spine_mbps or demand.default_spine_mbps)

    whole_node = whole_node_devices([site.cluster for site in sites], sites[0].shape)
    return Variant(model, workers, layout, sites, whole_node, bounds, weighing)


def _bounds(clusters: list[Cluster], demand: Demand) -> list[tuple[Dimension, str]]:
    """The hard bounds on groups, tightest first."""
    trees = [cluster.tree for cluster in clusters]
    heights = {level.name: tree.heights[at] for tree in trees for at, level in enumerate(tree.levels)}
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
    """How many GPUs must share an island for each group of this dimension to lie in one."""
    if (workers := layout.workers_joined_by(dimension)) > 1:
        return workers * gpus_per_worker
    at = [name for name, _ in demand.sizes].index(dimension)
    return prod(size for _, size in demand.sizes[: at + 1]) if demand.sizes[at][1] > 1 else 1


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
        elif level != "island":  # an island inside a node is kept by `island_gpus`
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
