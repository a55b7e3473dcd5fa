"""Chooses the layouts of a job to compare, when the bound on work does not cover them all."""

from collections.abc import Collection
from functools import cache
from itertools import permutations
from math import prod

from spanloom_gateway.core.placement.cost.model import MAX_WORK, min_work
from spanloom_gateway.core.placement.cost.traffic import Flow, Traffic
from spanloom_gateway.core.placement.grid import Axis, Layout, layout_of
from spanloom_gateway.core.topology.cluster import Cluster
from spanloom_gateway.core.topology.shape import WorkerShape
from spanloom_schemas.spec.job import Dimension

_Order = tuple[Axis, ...]
_TILE_SIDES = (2, 3, 4, 8, 16)


def candidate_layouts(
    traffic: Traffic, default: Layout, bound: Collection[Dimension], cluster: Cluster, shape: WorkerShape
) -> tuple[list[Layout], float]:
    """Returns the layouts to compare, and the bytes per step across the cheapest cut for the spine."""
    orders, workers = [default.axes, *_other_orders(default, bound)], prod(axis.size for axis in default.axes)
    bytes_across = cache(traffic.bytes_across)
    limit = max(1, MAX_WORK // min_work(traffic.flows, workers))
    if len(orders) > limit:
        empty, oversubscription = cluster.capacity_if_empty(shape), cluster.routing.oversubscription
        levels = [
            (empty.total / sum(map(int.bit_count, domains.values())), oversubscription(level.name))
            for level, domains in zip(empty.tree.levels[1:], empty.domains_by_slots[1:], strict=True)
        ]
        if empty.tree.depth_of("island") is None:  # with NVLink domains, only what leaves one takes the NICs
            levels.append((1, 1))
        orders.sort(key=lambda order: _guess_cost(traffic, order, levels))
        # Keep the best layout for crossing the spine. It goes first if the gang must cross.
        narrowest_cut = min(orders, key=lambda order: bytes_across(order[-1]))
        index = 0 if workers > empty.total else min(orders.index(narrowest_cut), max(1, limit - 1))
        orders.remove(narrowest_cut)
        orders.insert(index, narrowest_cut)
        del orders[limit:]
    layouts = [default if order == default.axes else layout_of(order) for order in orders]
    return layouts, min(bytes_across(order[-1]) for order in orders)


def _guess_cost(traffic: Traffic, order: _Order, levels: list[tuple[float, float]]) -> tuple[float, float]:
    """Estimates the flows' peak link loads, and then how much of their traffic leaves domains.

    Each level is given as the workers in one of its domains, and its oversubscription.
    """
    peak = exposed = 0.0
    for flow in traffic.flows:
        sent = flow.output_bytes * flow.outputs
        shares = [(_share_leaving(flow, order, workers), ratio) for workers, ratio in levels]
        peak += sent * max([share * ratio for share, ratio in shares])
        exposed += sent * sum([share**2 for share, _ in shares])
    return peak, exposed


def _share_leaving(flow: Flow, order: _Order, domain_workers: float) -> float:
    """Returns the share of a flow's edges that leave a domain of this many consecutive workers."""
    steps, apart = [], 1
    for axis in order:
        if not axis.dimensions.isdisjoint(flow.dimensions):
            is_kept = apart * axis.size <= domain_workers
            steps.append((axis.stride, axis.size, 0 if is_kept else min(1, apart / domain_workers)))
        apart *= axis.size
    if flow.collective == "all-to-all":
        return 1 - prod(1 / (1 + leaving * (size - 1)) for _, size, leaving in steps)
    share, laps = 0.0, 1  # a ring steps along an axis after each lap of those before it in rank order
    for _, size, leaving in sorted(steps):
        share += leaving / laps
        laps *= size
    return min(share, 1)


def _other_orders(layout: Layout, bound: Collection[Dimension]) -> list[tuple[Axis, ...]]:
    """Returns the other orders of the unbound axes, and then tilings of the longest two.

    A tiling puts part of one axis before the other and the rest after it. A rack then holds a
    rectangle of the grid, so neither axis sends all its traffic through the uplinks.
    """
    fixed = max(
        (index + 1 for index, axis in enumerate(layout.axes) if axis.dimensions & set(bound)), default=0
    )
    inner, free = layout.axes[:fixed], layout.axes[fixed:]
    orders = list(permutations(free))[1:]
    for cut, whole in permutations(sorted(free, key=lambda axis: axis.size)[-2:], 2):
        others = [axis for axis in free if axis not in (cut, whole)]
        for size in (size for size in _TILE_SIDES if size < cut.size and cut.size % size == 0):
            rest = Axis(cut.dimensions, cut.size // size, cut.stride * size)
            orders.append((*others, Axis(cut.dimensions, size, cut.stride), whole, rest))
    return [(*inner, *order) for order in orders]
