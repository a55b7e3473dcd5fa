"""The facts about a placement: why it was chosen, what it uses, and what its communication costs."""

from typing import Literal

from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.placement.cost.model import CostModel
from spanloom_gateway.core.placement.cost.traffic import traffic_of
from spanloom_gateway.core.placement.diagnosis.spread import spread_of, worker_map_of
from spanloom_gateway.core.placement.mapping import WorkerMap
from spanloom_gateway.core.placement.options import options_for
from spanloom_gateway.core.topology.federation import Federation
from spanloom_schemas.api.jobs import Analysis, Estimate, TrafficView
from spanloom_schemas.log.gang import Placement
from spanloom_schemas.values import to_milli

Basis = Literal["least_cost", "smallest_domain", "fewest_groups", "no_cluster_free", "no_cluster_big_enough"]


def analyse_placement(federation: Federation, demand: Demand, placement: Placement) -> Analysis:
    """Returns a placement's spread and cost. It is empty if the hardware can no longer run it."""
    mapping = worker_map_of(federation, placement)
    if mapping is None or len({each.gpus for each in demand.sets} - {0}) > 1:  # then it has no dimensions
        return Analysis()
    if demand.sets and demand.gpus:
        ranks = [(node, devices) for node, devices in zip(*mapping, strict=True) if devices.gpus]
        mapping = [node for node, _ in ranks], [devices for _, devices in ranks]
    estimate = _estimate(federation, demand, placement, mapping) if demand.model and demand.gpus else None
    return Analysis(spread_of(federation, demand, placement, mapping), estimate)


def basis_of(federation: Federation, demand: Demand, placement: Placement) -> Basis:
    """Returns the rule by which the search chose this placement."""
    local = federation.cached(options_for, demand).local
    if not placement.spine:
        compared = any(variant.traffic for variant in local) and len(set(placement.parts[0].nodes)) > 1
        return "least_cost" if compared else "smallest_domain"
    if len(placement.parts) == 1:
        return "fewest_groups"
    return "no_cluster_free" if local else "no_cluster_big_enough"


def _estimate(federation: Federation, demand: Demand, placement: Placement, mapping: WorkerMap) -> Estimate:
    traffic = traffic_of(demand.model, demand.sizes, len(mapping[1][0].gpus))
    held = {federation.spine.links[hold.between]: to_milli(hold.gbps) for hold in placement.spine}
    timings = CostModel(federation, held).time(traffic.flows, *mapping)
    views = [
        TrafficView(
            dimension=flow.dimensions[0],
            collective=flow.collective,
            algorithm=timing.algorithm,
            bytes_per_call=round(flow.bytes_per_call),
            calls=round(flow.calls, 2),
            seconds=timing.seconds,
            bottleneck=timing.bottleneck.name,
            bottleneck_gbps=round(timing.bottleneck.gbps, 3),
        )
        for flow, timing in zip(traffic.flows, timings, strict=True)
    ]
    return Estimate(sum(view.seconds for view in views), traffic.bubble, views)
