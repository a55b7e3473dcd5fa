"""Chooses among placements by their price: what a gang would suffer there, and make others suffer."""

from collections.abc import Iterable, Iterator, Sequence

from spanloom_gateway.core.cost.embedding import SpineShare
from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.grid import Layout
from spanloom_gateway.core.placement.layouts import narrowest_first
from spanloom_gateway.core.placement.mapping import Chain, Select, WorkerMap, nodes_in_order
from spanloom_gateway.core.placement.optimizer import candidates
from spanloom_gateway.core.placement.optimizer.candidates import Candidate, Selected
from spanloom_gateway.core.placement.optimizer.local_search import improve
from spanloom_gateway.core.placement.optimizer.pricing import (
    Draft,
    Priced,
    draft_of,
    in_best_layout,
    in_layout,
)
from spanloom_gateway.core.placement.variants import Bounds, Site, Variant
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.spine import Link, have_ports

# A search gives up on clusters of one kind once candidates with this many leaves in all have brought no gain.
_PATIENCE_LEAVES = 12
_FEW_WORKERS = 16


def cheapest_in_one_cluster(
    federation: Federation, demand: Demand, preferred_first: Iterable[Selected]
) -> tuple[Variant, WorkerMap]:
    """Prices candidates in the order of preference. A later one must be cheaper by a margin."""
    federation.load.refresh()
    comparison = _Comparison(federation, demand)
    for candidate in comparison.candidates(preferred_first):
        comparison.consider(candidate)
    best = comparison.finish()
    return best.draft.variant, best.mapping()


class _Comparison:
    def __init__(self, federation: Federation, demand: Demand) -> None:
        self._federation, self._demand = federation, demand
        self._best: tuple[Priced, Candidate] | None = None
        self._has_all_layouts = False  # whether the best has been tried in them all
        # For each kind of site: the layout that suits it, and how many more leaves may be tried in vain.
        self._layouts: dict[object, Layout] = {}
        self._patience: dict[object, int] = {}

    def _is_open(self, kind: object) -> bool:
        return self._patience.get(kind, 1) > 0

    def candidates(self, preferred_first: Iterable[Selected]) -> Iterator[Candidate]:
        """Yields each site's first choices, and then its other domains, while they are worth a try."""
        tried = []
        for feasible, made in preferred_first:
            if self._is_open(kind := feasible[1].kind):
                tried.append((feasible, selection := made or candidates.plain_choice(feasible)))
                yield from self._while_open(
                    kind, candidates.first_choices(self._federation, feasible, selection)
                )
                if self._demand.model and not feasible[1].has_equal_nodes:
                    yield from candidates.on_whole_islands(feasible)
                if not (self._is_open(kind) and self._best):
                    continue
                if _is_typical(self._best[0], feasible[1]):
                    self._patience[kind] = 0
                    continue
                yield from self._while_open(kind, candidates.group_chains(feasible))
                if self._best[0].meets_neighbours:
                    yield from candidates.on_quiet_leaves(feasible, selection, anywhere=False)
                if self._best[0].cost.has_full_uplinks:
                    yield from candidates.on_quiet_leaves(feasible, selection, anywhere=True)
        for feasible, selection in tried:
            yield from self._while_open(feasible[1].kind, candidates.alternatives(feasible, selection))

    def _while_open(self, kind: object, each: Iterator[Candidate]) -> Iterator[Candidate]:
        while self._is_open(kind) and (candidate := next(each, None)):
            yield candidate

    def consider(self, candidate: Candidate) -> None:
        site, draft = candidate.feasible[1], self._draft(candidate)
        suited = self._layouts.get(site.kind)
        if (layout := next(filter(draft.allows, [suited] if suited else _layouts_for(draft)), None)) is None:
            return
        priced = in_layout(draft, layout)
        if not suited:
            priced = in_best_layout(priced, _layouts_for(draft))
            self._layouts[site.kind] = priced.layout
        if self._best is None or priced.beats(self._best[0]):
            self._best, self._has_all_layouts = (priced, candidate), not suited
            self._patience[site.kind] = _PATIENCE_LEAVES
        else:
            self._patience[site.kind] = (
                self._patience.get(site.kind, _PATIENCE_LEAVES) - draft.embedding.leaves
            )
        if site.has_equal_nodes and priced.is_unlimited and len(draft.embedding.hosts.alone) < 2:
            self._patience[site.kind] = 0

    def finish(self) -> Priced:
        assert self._best is not None, "the plain choice meets the bounds in every layout"
        best, candidate = self._best
        if not self._demand.model:
            return best
        _, site, capacity, _ = candidate.feasible
        if not self._has_all_layouts:
            best = in_best_layout(best, _layouts_for(best.draft))
        could_share_hosts = best.draft.embedding.hosts.shared or capacity.max_per_node() > 1
        if best.is_unlimited and site.has_equal_nodes and not could_share_hosts:
            return best
        return improve(self._federation, self._demand, [(site, capacity)], None, best)

    def _draft(self, candidate: Candidate) -> Draft:
        variant, _, capacity, _ = candidate.feasible
        if candidate.nodes:
            bounds = Bounds(self._federation, self._demand, variant)
            return draft_of(self._federation, variant, capacity.shape, candidate.nodes, None, bounds)
        nodes = nodes_in_order(variant, candidate.parts, variant.kept_units)
        return draft_of(self._federation, variant, candidate.parts[0][1].capacity.shape, nodes, None)


def _is_typical(priced: Priced, site: Site) -> bool:
    """Whether a gang would fare alike in any of the site's domains.

    That needs a large gang, equal links, no neighbours, and no delay from cuts through groups that other
    domains might hold whole.
    """
    network = site.cluster.routing.network
    if (
        priced.draft.variant.workers <= _FEW_WORKERS
        or network.torus
        or (network.dragonfly and network.dragonfly.pairs)
    ):
        return False
    slowest = max(priced.cost.flows, key=lambda own: own.seconds - own.unlimited_s()).flow
    return not (priced.meets_neighbours or priced.layout.axes[-1].dimensions.isdisjoint(slowest.dimensions))


def _layouts_for(draft: Draft) -> Sequence[Layout]:
    variant = draft.variant
    if draft.embedding.leaves == 1:
        return variant.layouts
    return narrowest_first(variant.traffic, variant.layouts, variant.workers // draft.embedding.leaves)


def cheapest_across(
    federation: Federation,
    demand: Demand,
    variant: Variant,
    held_mbps: dict[Link, int],
    select: Select,
    chain: Chain,
) -> tuple[WorkerMap, int]:
    """Returns the cheapest mapping onto a span, and the Mb/s to reserve between its neighbours."""
    federation.load.refresh()
    spine, layouts = SpineShare(federation, held_mbps), variant.spanning_layouts

    def priced_in(layout: Layout, kept: tuple[int, ...]) -> Priced:
        parts = select(layout.units)
        nodes = nodes_in_order(variant, parts, kept)
        return in_layout(draft_of(federation, variant, parts[0][1].capacity.shape, nodes, spine), layout)

    best = in_best_layout(priced_in(layouts[0], variant.kept_units), layouts)
    if best.layout is not layouts[0]:  # the parts were cut to suit another
        recut = priced_in(best.layout, best.layout.units)
        best = recut if recut.beats(best) else best
    if demand.model:
        best = improve(federation, demand, chain, spine, best)
    if demand.spine_mbps or not demand.model:
        return best.mapping(), variant.spine_mbps
    # The free slots may have forced a worse cut. Then the job reserves more, as far as any is free.
    spare_mbps = min(link.free_mbps // (mbps // variant.spine_mbps) for link, mbps in held_mbps.items())
    needed_mbps = variant.traffic.mbps_to_reserve(max(map(best.cost.bytes_on, spine.channels.values())))
    mbps = max(variant.spine_mbps, min(needed_mbps, spare_mbps))
    has_ports = have_ports(scaled(held_mbps, variant, mbps), as_built=False)
    return best.mapping(), mbps if has_ports else variant.spine_mbps


def scaled(held_mbps: dict[Link, int], variant: Variant, mbps: int) -> dict[Link, int]:
    """Returns the variant's reservations scaled to `mbps` between neighbours."""
    return {link: held // variant.spine_mbps * mbps for link, held in held_mbps.items()}
