"""The facts about a placement: why it was chosen, what it uses, and what its communication costs."""

from operator import attrgetter
from typing import Literal

from spanloom_gateway.core.cost.flows import FlowCost
from spanloom_gateway.core.cost.gangs import PlacedCost, can_contend, cost_of, worker_map_of
from spanloom_gateway.core.cost.links import Bottleneck
from spanloom_gateway.core.cost.model import Cost
from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.placement.diagnosis.spread import spread_of
from spanloom_gateway.core.placement.options import options_for
from spanloom_gateway.core.topology.bits import lowest
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.load import Sender
from spanloom_schemas.api.jobs import Analysis, Contention, Estimate, TrafficView
from spanloom_schemas.log.gang import Placement

Basis = Literal["least_cost", "smallest_domain", "fewest_groups", "no_cluster_free", "no_cluster_big_enough"]


def analyse_placement(
    federation: Federation, demand: Demand, placement: Placement, own: Sender | None = None
) -> Analysis:
    """Returns a placement's spread and cost. It is empty if the hardware can no longer run it.

    `own` is the traffic that is booked for this placement, which is no neighbour of its own.
    """
    mapping = worker_map_of(federation, placement)
    if mapping is None or len({each.gpus for each in demand.sets} - {0}) > 1:  # then it has no dimensions
        return Analysis()
    if demand.sets and demand.gpus:
        ranks = [(node, devices) for node, devices in zip(*mapping, strict=True) if devices.gpus]
        mapping = [node for node, _ in ranks], [devices for _, devices in ranks]
    spread = spread_of(federation, demand, placement, mapping)
    if not (demand.gpus and (demand.model or can_contend(federation, placement))):
        return Analysis(spread)
    with federation.load.without(own):
        placed = cost_of(federation, demand, placement)
        assert placed is not None
        return Analysis(
            spread, estimate_of(placed) if demand.model else None, contention=_contention(placed.cost)
        )


def basis_of(federation: Federation, demand: Demand, placement: Placement) -> Basis:
    """Returns the rule by which the search chose this placement."""
    local = federation.cached(options_for, demand).local
    if not placement.spine:
        compared = any(variant.is_priced for variant in local) and len(set(placement.parts[0].nodes)) > 1
        return "least_cost" if compared else "smallest_domain"
    if len(placement.parts) == 1:
        return "fewest_groups"
    return "no_cluster_free" if local else "no_cluster_big_enough"


def estimate_of(placed: PlacedCost) -> Estimate:
    views = []
    for own in placed.cost.flows:
        flow, hosts, fill = own.flow, own.hosts, own.idle_fill()
        seconds, fill_s, algorithm = own.fastest(fill)
        limit = Bottleneck(0, hosts.port.name, hosts.port.gbps)
        if fill_s * max(fill, hosts.fill) > own.local_s:
            node = placed.nodes[lowest(hosts.busiest)]
            name = (node.leaf and node.leaf.nvlink_domain) or node.name
            nics = Bottleneck(hosts.fill, f"the NICs of {name}", hosts.gbps)
            limit = max([nics, *_bottlenecks(own, shared=False)], key=attrgetter("fill"))
        views.append(
            TrafficView(
                dimension=flow.dimensions[0],
                collective=flow.collective,
                algorithm=algorithm,
                bytes_per_call=round(flow.bytes_per_call),
                calls=round(flow.calls, 2),
                seconds=seconds,
                bottleneck=limit.name,
                bottleneck_gbps=round(limit.gbps, 3),
            )
        )
    return Estimate(sum(view.seconds for view in views), placed.cost.traffic.bubble, views)


def _contention(cost: Cost) -> Contention | None:
    """Names the shared link that delays the gang most or, if none does, that it keeps busiest."""
    shared = [
        (
            own.fastest(link.fill)[0] - own.fastest(min(own.idle_fill(), link.fill))[0],
            link.fill * own.flow.step_bytes,
            link,
        )
        for own in cost.flows
        for link in _bottlenecks(own, shared=True)
    ]
    if not shared:
        return None
    link, idle_s = max(shared, key=lambda each: each[:2])[2], cost.idle_s()
    delay_s = cost.seconds - idle_s
    slowdown = delay_s / (cost.traffic.step_s + idle_s)
    return Contention(
        link.name, round(link.gbps, 3), link.load, delay_s, slowdown, round(cost.harm_gpus(), 3)
    )


def _bottlenecks(flow: FlowCost, *, shared: bool) -> list[Bottleneck]:
    return [link for use in flow.uses if (link := use.bottleneck(shared=shared))]
