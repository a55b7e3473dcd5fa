"""From a demand to the nodes, GPUs and rank order of a whole gang. The index is read and never changed."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.placement.cost.model import CostModel
from spanloom_gateway.core.placement.mapping import (
    map_workers,
    seat_across,
    seat_in_groups,
    seat_where_joined,
)
from spanloom_gateway.core.placement.optimizer.candidates import FeasibleSite
from spanloom_gateway.core.placement.optimizer.compare import cheapest_across, cheapest_in_one_cluster, scaled
from spanloom_gateway.core.placement.options import Options, options_for
from spanloom_gateway.core.placement.selection.domains import lowest_depth_holding, rank_of, select
from spanloom_gateway.core.placement.selection.spanning import Span, choose_span
from spanloom_gateway.core.placement.selection.switched_groups import (
    group_links,
    group_of,
    has_switched_groups,
    slots_by_group,
)
from spanloom_gateway.core.placement.variants import Variant
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.node import THROTTLED, Node
from spanloom_gateway.core.topology.spine import Link
from spanloom_schemas.log.gang import Devices, PlacedPart, Placement, SpineHold
from spanloom_schemas.values import from_milli


class Choice(Struct, frozen=True):
    model: str
    nodes: Sequence[Node]  # of each worker, in rank order
    devices: Sequence[Devices]
    spine: dict[Link, int]  # Mb/s to reserve; empty unless it spans clusters or switched groups
    spine_mbps: int = 0  # between neighbouring parts
    sole_tenant: str = ""
    work: int = 0  # that weighing it took, of `cost.MAX_WORK`

    def as_placement(self) -> Placement:
        nodes, devices = self.nodes, self.devices
        numbers = {own: number for number, own in enumerate(dict.fromkeys(devices))}
        by_cluster: dict[str, list[int]] = defaultdict(list)
        for worker, node in enumerate(nodes):
            by_cluster[node.cluster].append(worker)
        parts = [
            PlacedPart(
                cluster,
                workers,
                [nodes[at].name for at in workers],
                [numbers[devices[at]] for at in workers] if len(numbers) > 1 else [0] * len(workers),
            )
            for cluster, workers in by_cluster.items()
        ]
        holds = tuple(SpineHold(link.between, from_milli(mbps)) for link, mbps in self.spine.items())
        return Placement(
            self.model,
            list(numbers),
            parts,
            holds,
            from_milli(self.spine_mbps),
            sole_tenant=self.sole_tenant,
        )


class Miss(Struct, frozen=True):
    cause: Literal["never_fits", "no_room", "spine_full"]


Search = Callable[[Federation, Demand], Choice | Miss]
_NEVER_FITS, _NO_ROOM, _SPINE_FULL = Miss("never_fits"), Miss("no_room"), Miss("spine_full")


def find_placement(federation: Federation, demand: Demand) -> Choice | Miss:
    return _find(federation, demand, weighing=True)


def find_any_placement(federation: Federation, demand: Demand) -> Choice | Miss:
    """Succeeds whenever `find_placement` would, without the milliseconds of weighing placements."""
    return _find(federation, demand, weighing=False)


def has_room(federation: Federation, demand: Demand) -> bool:
    return isinstance(find_any_placement(federation, demand), Choice)


def _find(federation: Federation, demand: Demand, weighing: bool) -> Choice | Miss:
    options = federation.cached(options_for, demand)
    if not options.could_fit:
        return _NEVER_FITS
    if not demand.excluded_nodes:
        return _search(federation, options, demand, weighing)
    known = ((federation.clusters[cluster].nodes.get(name)) for cluster, name in demand.excluded_nodes)
    shunned = [node for node in known if node is not None]
    for node in shunned:
        node.set_excluded(True)
    try:
        return _search(federation, options, demand, weighing)
    finally:
        for node in shunned:
            node.set_excluded(False)


def _search(federation: Federation, options: Options, demand: Demand, weighing: bool) -> Choice | Miss:
    weighed = demand if weighing else None
    across = _across_groups_or_clusters if federation.spine.switched_clusters else _across_clusters
    for throttled_too in (False, True):
        found = _in_one_cluster(federation, options, throttled_too, weighed) or across(
            federation, options, throttled_too, weighed
        )
        if isinstance(found, Choice) or not any(
            node.condition == THROTTLED
            for cluster in federation.clusters.values()
            for node in cluster.degraded_nodes
        ):
            break
    if demand.sole_tenant and isinstance(found, Choice):
        return replace(found, sole_tenant=demand.sole_tenant)
    return found


def _in_one_cluster(
    federation: Federation, options: Options, throttled_too: bool, weighed: Demand | None
) -> Choice | None:
    openings: list[FeasibleSite] = []
    least_height = inf
    for variant in options.local:
        for site in variant.sites:
            counts = site.capacity(throttled_too)
            if counts.total < variant.workers or site.cluster.name in federation.silent:
                continue
            depth = lowest_depth_holding(counts, variant.workers)
            if depth >= site.min_depth and (depth or not has_switched_groups(federation, site.cluster)):
                openings.append((variant, site, counts, depth))
                if counts.tree.heights[depth] < least_height:
                    least_height = counts.tree.heights[depth]
    if not openings:
        return None
    if least_height and weighed and openings[0][0].traffic:
        model = CostModel(federation, {})
        variant, seating = cheapest_in_one_cluster(model, weighed, openings)
        if not federation.spine.switched_clusters or len({group_of(federation, n) for n in seating[0]}) == 1:
            return Choice(variant.model, *seating, {}, work=model.work)
    # Only the sites whose smallest domain with room is the lowest of all are worth a closer look.
    selections = [
        (select(counts, variant.workers, depth, layout.units), site, variant, layout)
        for variant, site, counts, depth in openings
        if counts.tree.heights[depth] == least_height
        for layout in [variant.layout if weighed and weighed.model else variant.default_layout]
    ]
    if len(selections) > 1:
        selections.sort(key=lambda each: rank_of(each[0], each[2].workers))
    selection, site, variant, layout = selections[0]
    return Choice(variant.model, *map_workers(variant, layout, [(site, selection)]), {})


def _across_groups_or_clusters(
    federation: Federation, options: Options, throttled_too: bool, weighed: Demand | None
) -> Choice | Miss:
    in_groups = _across_groups(federation, options, throttled_too, weighed)
    if isinstance(in_groups, Choice):
        return in_groups
    found = _across_clusters(federation, options, throttled_too, weighed)
    return in_groups if found is _NO_ROOM else found


def _across_groups(
    federation: Federation, options: Options, throttled_too: bool, weighed: Demand | None
) -> Choice | Miss:
    """For the clusters that have room, but in no one of their switched groups."""
    miss, spans = _NO_ROOM, []
    for variant in options.local:
        for site in variant.sites:
            if site.min_depth or site.cluster.name in federation.silent:
                continue
            if (counts := site.capacity(throttled_too)).total < variant.workers:
                continue
            miss, slots = _SPINE_FULL, slots_by_group(site.cluster, counts)
            if span := choose_span(
                federation.spine, slots, variant.workers, variant.spine_mbps, as_built=False
            ):
                chain = [list(slots).index(offer.cluster) for offer in span.chain]
                spans.append((span, variant, partial(seat_in_groups, variant, site, counts, chain)))
    if not spans:
        return miss
    span, variant, seat_in = min(spans, key=_span_rank)
    if weighed and variant.traffic:
        model = CostModel(federation, span.mbps)
        seating, mbps = cheapest_across(model, weighed, variant, seat_in, [])
        return Choice(variant.model, *seating, scaled(span.mbps, variant, mbps), work=model.work)
    return Choice(variant.model, *seat_in(variant.layout), span.mbps)


def _across_clusters(
    federation: Federation, options: Options, throttled_too: bool, weighed: Demand | None
) -> Choice | Miss:
    miss, spans = _NO_ROOM, []
    for variant in options.spanning:
        sites, slots = {}, {}
        for site in variant.sites:
            if (name := site.cluster.name) not in federation.silent:
                counts = site.capacity(throttled_too)
                sites[name], slots[name] = (site, counts), counts.total
        if sum(slots.values()) < variant.workers:
            continue
        miss = _SPINE_FULL
        if span := choose_span(federation.spine, slots, variant.workers, variant.spine_mbps, as_built=False):
            spans.append((span, variant, [sites[offer.cluster] for offer in span.chain]))
    if not spans:
        return miss
    span, variant, chain = min(spans, key=_span_rank)
    if weighed and variant.traffic:
        model, seat_in = CostModel(federation, span.mbps), partial(seat_across, variant, chain=chain)
        seating, mbps = cheapest_across(model, weighed, variant, seat_in, chain)
        if (inside := group_links(federation, seating[0], mbps)) is not None:
            return Choice(
                variant.model, *seating, scaled(span.mbps, variant, mbps) | inside, mbps, work=model.work
            )
    seating, mbps = seat_across(variant, variant.layout, chain), variant.spine_mbps
    inside = group_links(federation, seating[0], mbps) if federation.spine.switched_clusters else {}
    if inside is None and (joined := seat_where_joined(federation, variant, chain)):
        seating, inside = joined, group_links(federation, joined[0], mbps)
    return _SPINE_FULL if inside is None else Choice(variant.model, *seating, span.mbps | inside, mbps)


def _span_rank(each: tuple[Span, Variant, object]) -> tuple[int, ...]:
    """Slots left over are comparable only between variants with as many workers."""
    *route, left_over = each[0].rank
    return (*route, each[1].workers, left_over)
