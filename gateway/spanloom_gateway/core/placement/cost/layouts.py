"""Which layouts of a job are worth weighing, when the work allowed does not cover them all."""

from collections.abc import Collection
from functools import cache
from math import prod

from spanloom_gateway.core.placement.cost.model import MAX_WORK, least_work
from spanloom_gateway.core.placement.cost.traffic import Flow, Traffic
from spanloom_gateway.core.placement.grid import Axis, Layout, layout_of, other_orders
from spanloom_gateway.core.topology.cluster import Cluster
from spanloom_gateway.core.topology.shape import WorkerShape
from spanloom_schemas.spec.job import Dimension

_Order = tuple[Axis, ...]


def layouts_to_weigh(
    traffic: Traffic, default: Layout, bound: Collection[Dimension], cluster: Cluster, shape: WorkerShape
) -> tuple[list[Layout], float]:
    """Also gives the bytes that cross the spine in a step, if it cuts the axis that carries least."""
    orders, workers = [default.axes, *other_orders(default, bound)], prod(axis.size for axis in default.axes)
    bytes_across = cache(traffic.bytes_across)
    most = max(1, MAX_WORK // least_work(traffic.flows, workers))
    if len(orders) > most:
        empty = cluster.capacity_if_empty(shape)
        levels = [
            (
                empty.total / sum(map(int.bit_count, domains.values())),
                cluster.wires.oversubscription(level.name),
            )
            for level, domains in zip(empty.tree.levels[1:], empty.domains_by_slots[1:], strict=True)
        ]
        if empty.tree.depth_of("island") is None:  # or else only what leaves an island takes the NICs
            levels.append((1, 1))
        orders.sort(key=lambda order: _guess_cost(traffic, order, levels))
        # One is for the spine, which the gang may have to cross. It goes first if the gang must.
        narrowest_cut = min(orders, key=lambda order: bytes_across(order[-1]))
        at = 0 if workers > empty.total else min(orders.index(narrowest_cut), max(1, most - 1))
        orders.remove(narrowest_cut)
        orders.insert(at, narrowest_cut)
        del orders[most:]
    layouts = [default if order == default.axes else layout_of(order) for order in orders]
    return layouts, min(bytes_across(order[-1]) for order in orders)


def _guess_cost(traffic: Traffic, order: _Order, levels: list[tuple[float, float]]) -> tuple[float, float]:
    """The flows' loads on their fullest links, and then how much of them leaves domains at all.

    Each level is given by the workers in one of its domains, and its oversubscription.
    """
    fullest = exposed = 0.0
    for flow in traffic.flows:
        sent = flow.output_bytes * flow.outputs
        shares = [(_share_leaving(flow, order, workers), ratio) for workers, ratio in levels]
        fullest += sent * max([share * ratio for share, ratio in shares])
        exposed += sent * sum([share**2 for share, _ in shares])
    return fullest, exposed


def _share_leaving(flow: Flow, order: _Order, domain_workers: float) -> float:
    """Of the flow's edges, if each domain held this many consecutive places of the layout."""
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
