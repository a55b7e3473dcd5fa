"""Finds the nodes, GPUs and rank order for a whole gang. A search books nothing."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import inf
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.placement import mapping
from spanloom_gateway.core.placement.groups import hiding_from, place_groups
from spanloom_gateway.core.placement.optimizer.candidates import FeasibleSite, Selected
from spanloom_gateway.core.placement.optimizer.compare import cheapest_across, cheapest_in_one_cluster, scaled
from spanloom_gateway.core.placement.options import Options, options_for
from spanloom_gateway.core.placement.selection import switched_groups
from spanloom_gateway.core.placement.selection.domains import Selection, lowest_depth_holding, rank_of, select
from spanloom_gateway.core.placement.selection.spanning import Span, choose_span
from spanloom_gateway.core.placement.selection.switched_groups import group_links, has_switched_groups
from spanloom_gateway.core.placement.variants import Site, Variant
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.node import Node
from spanloom_gateway.core.topology.spine import Link
from spanloom_schemas.log.gang import Devices, PlacedPart, Placement, SpineHold
from spanloom_schemas.values import from_milli


class Choice(Struct, frozen=True):
    """A placement that a search found, with live nodes and links in place of their names."""

    model: str
    nodes: Sequence[Node]  # of each worker, in rank order
    devices: Sequence[Devices]
    spine: dict[Link, int]  # Mb/s to reserve; empty unless it spans clusters or switched groups
    spine_mbps: int = 0  # between neighbouring parts
    sole_tenant: str = ""

    def as_placement(self) -> Placement:
        nodes, devices = self.nodes, self.devices
        distinct = devices[:1] if devices.count(devices[0]) == len(devices) else dict.fromkeys(devices)
        numbers = {pinned: number for number, pinned in enumerate(distinct)}
        names = [node.name for node in nodes]
        pins = [numbers[pinned] for pinned in devices] if len(numbers) > 1 else [0] * len(nodes)
        if self.spine:
            by_cluster: dict[str, list[int]] = defaultdict(list)
            for worker, node in enumerate(nodes):
                by_cluster[node.cluster].append(worker)
            parts = [
                PlacedPart(cluster, workers, [names[at] for at in workers], [pins[at] for at in workers])
                for cluster, workers in by_cluster.items()
            ]
        else:
            parts = [PlacedPart(nodes[0].cluster, [*range(len(nodes))], names, pins)]
        holds = tuple(SpineHold(link.between, from_milli(mbps)) for link, mbps in self.spine.items())
        gbps = from_milli(self.spine_mbps)
        return Placement(self.model, list(numbers), parts, holds, gbps, sole_tenant=self.sole_tenant)


class Miss(Struct, frozen=True):
    cause: Literal["never_fits", "no_room", "spine_full"]


Search = Callable[[Federation, Demand], Choice | Miss]
_NEVER_FITS, _NO_ROOM, _SPINE_FULL = Miss("never_fits"), Miss("no_room"), Miss("spine_full")


def find_placement(federation: Federation, demand: Demand) -> Choice | Miss:
    """Returns the best placement for the demand on what is free now, or the cause of there being none.

    A wide job gets suspect nodes only if it has no room without them.
    """
    if federation.wide_gpus and demand.gpus >= federation.wide_gpus:
        found = _find(federation, replace(demand, avoids_suspects=True), optimize=True)
        if isinstance(found, Choice):
            return found
    return _find(federation, demand, optimize=True)


def find_any_placement(federation: Federation, demand: Demand) -> Choice | Miss:
    """Succeeds whenever `find_placement` would, but compares no costs."""
    return _find(federation, demand, optimize=False)


def has_room(federation: Federation, demand: Demand) -> bool:
    return isinstance(find_any_placement(federation, demand), Choice)


def _find(federation: Federation, demand: Demand, optimize: bool) -> Choice | Miss:
    options = federation.cached(options_for, demand)
    if not options.could_fit:
        return _NEVER_FITS
    search = _search_unequal if demand.sets else _search
    if not demand.excluded_nodes:
        return search(federation, options, demand, optimize)
    named = (federation.clusters[cluster].nodes.get(name) for cluster, name in demand.excluded_nodes)
    excluded = [node for node in named if node is not None and not node.excluded]
    for node in excluded:
        node.set_excluded(True)
    try:
        return search(federation, options, demand, optimize)
    finally:
        for node in excluded:
            node.set_excluded(False)


def _search_unequal(
    federation: Federation, options: Options, demand: Demand, optimize: bool
) -> Choice | Miss:
    """Searches for the first group. If the others find no room beside it, it tries each cluster in turn."""
    with hiding_from(options.groups[0], federation.clusters.values()):
        first = _search(federation, options, options.groups[0].demand, optimize)
    if isinstance(first, Miss):
        return first
    if whole := with_other_groups(options, first):
        return whole
    for variant in options.local:
        for name in (site.cluster.name for site in variant.sites):
            if name in federation.silent or name in federation.spine.switched_clusters:
                continue
            if mapped := place_groups(options.groups, {name: options.group_variants[variant.model][name]}):
                return Choice(variant.model, *mapped, {}, sole_tenant=demand.sole_tenant)
    return _NO_ROOM


def with_other_groups(options: Options, first: Choice) -> Choice | None:
    """Extends the place of an unequal gang's first group to all its workers, in the same clusters."""
    by_cluster = options.group_variants[first.model]
    variants = {node.cluster: by_cluster[node.cluster] for node in first.nodes}
    mapped = place_groups(options.groups, variants, (first.nodes, first.devices))
    return replace(first, nodes=mapped[0], devices=mapped[1]) if mapped else None


class _Query(Struct, frozen=True):
    federation: Federation
    options: Options
    demand: Demand
    optimize: bool  # whether to compare placements by cost
    throttled_too: bool


def _search(federation: Federation, options: Options, demand: Demand, optimize: bool) -> Choice | Miss:
    """Tries one cluster and then a span, first on healthy nodes and then with the throttled ones too."""
    for throttled_too in (False, True):
        query = _Query(federation, options, demand, optimize, throttled_too)
        found = _in_one_cluster(query) or _spanning(query)
        if isinstance(found, Choice) or not federation.has_throttled_nodes():
            break
    if demand.sole_tenant and isinstance(found, Choice):
        return replace(found, sole_tenant=demand.sole_tenant)
    return found


def _feasible_sites(query: _Query) -> tuple[list[FeasibleSite], float]:
    """Returns the sites that hold the gang now, and the lowest level at which one does."""
    federation, min_height = query.federation, inf
    feasible_sites: list[FeasibleSite] = []
    for variant in query.options.local:
        for site in variant.sites:
            capacity = site.capacity(query.throttled_too)
            if capacity.total < variant.workers or site.cluster.name in federation.silent:
                continue
            depth = lowest_depth_holding(capacity, variant.workers)
            if depth >= site.min_depth and (depth or not has_switched_groups(federation, site.cluster)):
                feasible_sites.append((variant, site, capacity, depth))
                if capacity.tree.heights[depth] < min_height:
                    min_height = capacity.tree.heights[depth]
    return feasible_sites, min_height


def _in_one_cluster(query: _Query) -> Choice | None:
    federation, demand = query.federation, query.demand
    feasible_sites, min_height = _feasible_sites(query)
    if not feasible_sites:
        return None
    if (demand.host[0] or demand.host[1]) and (sparing := _sparing_gpus(query, feasible_sites, min_height)):
        feasible_sites = sparing
        min_height = min(capacity.tree.heights[depth] for _, _, capacity, depth in sparing)
    # Without costs, only the sites that hold the gang at the lowest level can win.
    selections = [
        (select(capacity, variant.workers, depth, variant.layout.units), site, variant)
        for variant, site, capacity, depth in feasible_sites
        if capacity.tree.heights[depth] == min_height
    ]
    if len(selections) > 1:
        selections.sort(key=lambda entry: _rank(demand, *entry))
    selection, site, variant = selections[0]
    if min_height and query.optimize and variant.is_priced:
        chosen, mapped = cheapest_in_one_cluster(
            federation, demand, _preferred_first(selections, feasible_sites)
        )
        if not _needs_circuits(federation, mapped[0]):
            return Choice(chosen.model, *mapped, {})
    return Choice(variant.model, *mapping.map_workers(variant, variant.layout, [(site, selection)]), {})


def _rank(demand: Demand, selection: Selection, site: Site, variant: Variant) -> tuple[int, ...]:
    """Jobs that cannot save gather in small clusters, so that the large ones can be cleared for wide jobs."""
    rank = rank_of(selection, variant.workers)
    if not demand.cannot_save:
        return rank
    best_fit = -1 if selection.only_node is None else -2
    return (*rank[:best_fit], site.slots_if_empty, *rank[best_fit:])


def _preferred_first(
    selections: list[tuple[Selection, Site, Variant]], feasible_sites: list[FeasibleSite]
) -> Iterator[Selected]:
    """Yields the sites that have a selection, and then those that need a wider domain."""
    for selection, site, variant in selections:
        yield (variant, site, selection.capacity, selection.depth), selection
    lowest = selections[0][0].capacity.tree.heights[selections[0][0].depth]
    for feasible in sorted(feasible_sites, key=lambda each: each[2].tree.heights[each[3]]):
        if feasible[2].tree.heights[feasible[3]] > lowest:
            yield feasible, None


def _needs_circuits(federation: Federation, nodes: Sequence[Node]) -> bool:
    if not federation.spine.switched_clusters:
        return False
    return len({switched_groups.group_of(federation, node) for node in nodes}) > 1


def _sparing_gpus(query: _Query, feasible_sites: list[FeasibleSite], min_height: float) -> list[FeasibleSite]:
    """Returns the sites that hold the gang without taking the CPUs or memory that free GPUs will need.

    A gang with GPUs gives up no locality for that. A lone worker's `Fit` has counted them already.
    """
    is_settled = all(variant.workers == 1 or variant.whole_node for variant, *_ in feasible_sites)
    if is_settled or query.throttled_too or not query.optimize:
        return []
    sparing: list[FeasibleSite] = []
    for variant, site, _, _ in feasible_sites:
        capacity = site.cluster.capacity(replace(site.shape, spares_gpus=True))
        if capacity.total < variant.workers:
            continue
        depth = lowest_depth_holding(capacity, variant.workers)
        is_allowed = depth >= site.min_depth and (
            depth or not has_switched_groups(query.federation, site.cluster)
        )
        if is_allowed and (capacity.tree.heights[depth] <= min_height or not query.demand.gpus):
            sparing.append((variant, site, capacity, depth))
    return sparing


def _spanning(query: _Query) -> Choice | Miss:
    in_groups = _across_groups(query) if query.federation.spine.switched_clusters else _NO_ROOM
    found = in_groups if isinstance(in_groups, Choice) else _across_clusters(query)
    return in_groups if found is _NO_ROOM else found


def _across_groups(query: _Query) -> Choice | Miss:
    """Spans the switched groups of a cluster that holds the gang, but in no single group."""
    federation, miss, spans = query.federation, _NO_ROOM, []
    for variant in query.options.local:
        for site in variant.sites:
            if site.min_depth or site.cluster.name in federation.silent:
                continue
            if (capacity := site.capacity(query.throttled_too)).total < variant.workers:
                continue
            miss, slots = _SPINE_FULL, switched_groups.slots_by_group(site.cluster, capacity)
            span = choose_span(federation.spine, slots, variant.workers, variant.spine_mbps, as_built=False)
            if span:
                chain = span.positions_in(slots)
                spans.append(
                    (span, variant, partial(mapping.select_in_groups, variant, site, capacity, chain))
                )
    if not spans:
        return miss
    span, variant, select_parts = min(spans, key=_span_rank)
    if query.optimize and variant.is_priced:
        mapped, mbps = cheapest_across(federation, query.demand, variant, span.mbps, select_parts, [])
        return Choice(variant.model, *mapped, scaled(span.mbps, variant, mbps))
    return Choice(variant.model, *_in_spanning_layout(variant, select_parts), span.mbps)


def _in_spanning_layout(variant: Variant, select_parts: mapping.Select) -> mapping.WorkerMap:
    layout = variant.spanning_layouts[0]
    return mapping.map_workers(variant, layout, select_parts(layout.units))


def _across_clusters(query: _Query) -> Choice | Miss:
    federation, miss, spans = query.federation, _NO_ROOM, []
    for variant in query.options.spanning:
        sites, slots = {}, {}
        for site in variant.sites:
            if (name := site.cluster.name) not in federation.silent:
                capacity = site.capacity(query.throttled_too)
                sites[name], slots[name] = (site, capacity), capacity.total
        if sum(slots.values()) < variant.workers:
            continue
        miss = _SPINE_FULL
        if span := choose_span(federation.spine, slots, variant.workers, variant.spine_mbps, as_built=False):
            spans.append((span, variant, [sites[member.cluster] for member in span.chain]))
    if not spans:
        return miss
    span, variant, chain = min(spans, key=_span_rank)
    select_parts = partial(mapping.select_across_clusters, variant, chain)
    if query.optimize and variant.is_priced:
        mapped, mbps = cheapest_across(federation, query.demand, variant, span.mbps, select_parts, chain)
        if (in_groups := group_links(federation, mapped[0], mbps)) is not None:
            return Choice(variant.model, *mapped, scaled(span.mbps, variant, mbps) | in_groups, mbps)
    mapped, mbps = _in_spanning_layout(variant, select_parts), variant.spine_mbps
    in_groups = group_links(federation, mapped[0], mbps)
    if in_groups is None and (joined := mapping.map_in_joinable_groups(federation, variant, chain)):
        mapped, in_groups = joined, group_links(federation, joined[0], mbps)
    return _SPINE_FULL if in_groups is None else Choice(variant.model, *mapped, span.mbps | in_groups, mbps)


def _span_rank(entry: tuple[Span, Variant, object]) -> tuple[int, ...]:
    """Returns a span's sort key. Slots left over compare only between variants with as many workers."""
    *route, left_over = entry[0].rank
    return (*route, entry[1].workers, left_over)
