"""Chooses among placements by their price: what a gang would suffer there, and make others suffer."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from spanloom_gateway.core.cost.embedding import SpineShare
from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.grid import Layout
from spanloom_gateway.core.placement.layouts import narrowest_first
from spanloom_gateway.core.placement.mapping import Chain, Select, WorkerMap, nodes_in_order
from spanloom_gateway.core.placement.optimizer import candidates
from spanloom_gateway.core.placement.optimizer.candidates import Candidate, Ground, Selected, ground_of
from spanloom_gateway.core.placement.optimizer.chains import in_group_chains
from spanloom_gateway.core.placement.optimizer.local_search import improve
from spanloom_gateway.core.placement.optimizer.pricing import PATIENCE_IF_UNKNOWN, Draft, Priced, draft_of
from spanloom_gateway.core.placement.selection.domains import divide
from spanloom_gateway.core.placement.variants import Bounds, Variant
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.spine import Link, have_ports

_Source = Callable[[Ground], Iterator[Candidate]]
_SOURCES: tuple[_Source, ...] = (
    candidates.in_boxes,
    candidates.on_rails,
    candidates.plain_choice,
    candidates.on_whole_islands,
    in_group_chains,
    candidates.on_quiet_leaves_nearby,
    candidates.on_quiet_leaves_anywhere,
    candidates.in_other_domains,
)


def cheapest_in_one_cluster(
    federation: Federation, demand: Demand, preferred_first: Iterable[Selected]
) -> tuple[Variant, WorkerMap]:
    """Prices candidates in the order of preference. A later one must be cheaper by a margin."""
    federation.load.refresh()
    by_kind: dict[object, _Comparison] = defaultdict(_Comparison)
    winner: tuple[Priced, Ground] | None = None
    for feasible, plain in preferred_first:
        if not (comparison := by_kind[feasible[1].kind]).is_settled:
            best = comparison.best_with(ground := ground_of(federation, feasible, plain))
            if winner is None or best.beats(winner[0]):
                winner = best, ground
    assert winner is not None, "some site holds the gang"
    best, ground = winner
    could_share_hosts = best.draft.embedding.hosts.shared or ground.capacity.max_per_node() > 1
    if demand.model:
        patience = (
            best.patience if ground.site.has_equal_nodes and not could_share_hosts else PATIENCE_IF_UNKNOWN
        )
        best = improve(federation, demand, [(ground.site, ground.capacity)], None, best, patience)
    return best.draft.variant, best.mapping()


class _Comparison:
    """Compares candidates in sites of one kind, until the best is limited only by its own hosts.

    Each source is drawn on until one of its candidates fails to win, and then while patience lasts.
    """

    def __init__(self) -> None:
        self.is_settled = False
        self._best: Priced | None = None
        self._failed: set[_Source] = set()
        self._patience = 1  # failures that are still allowed

    def best_with(self, ground: Ground) -> Priced:
        """Returns the cheapest in this site and the earlier ones."""
        for source in _SOURCES:
            ground.best = self._best
            offered = source(ground)
            while (self._patience > 0 or source not in self._failed) and (candidate := next(offered, None)):
                draft = _draft(ground, candidate)
                if not (won := self._challenge(draft, candidate.layout)):
                    self._failed.add(source)
                    self._patience -= 1
                    continue
                self._best, self._patience = won, _patience_after(won, ground, source)
                if not self._patience:
                    self.is_settled = True
                    return won
        self.is_settled = self._patience <= 0 and candidates.plain_choice in self._failed
        assert self._best is not None, "the plain choice meets the bounds in every layout"
        return self._best

    def _challenge(self, draft: Draft, made_for: Layout | None) -> Priced | None:
        """Tries a draft in its own layout, or the best one's and the first. A winner tries the rest."""
        first = made_for or _layouts_for(draft)[0]
        if self._best is None:
            won = draft.in_layout(first) if draft.allows(first) else None
        else:
            limit_s, layouts = self._best.to_beat_s, [*dict.fromkeys([made_for or self._best.layout, first])]
            if not (made_for or draft.sample is draft.embedding):
                layouts = draft.likeliest(layouts, limit_s)
            won = next(filter(None, (draft.under(layout, limit_s) for layout in layouts)), None)
        return draft.in_best_layout(won, _layouts_for(draft)) if won and not made_for else won


def _patience_after(won: Priced, ground: Ground, source: _Source) -> int:
    if not ground.site.has_equal_nodes or len(won.draft.embedding.hosts.alone) > 1:
        return PATIENCE_IF_UNKNOWN
    if (patience := won.patience) and source is candidates.plain_choice and ground.is_plain_ideal():
        return won.patience_above(won.cost.idle_s())
    return patience


def _draft(ground: Ground, candidate: Candidate) -> Draft:
    federation, variant = ground.federation, ground.variant
    if candidate.parts:
        nodes = candidate.nodes or nodes_in_order(variant, candidate.parts, variant.kept_units)
        return draft_of(federation, variant, candidate.parts[0][1].capacity.shape, nodes, None)
    bounds = Bounds(federation, variant.demand, variant)
    return draft_of(federation, variant, ground.capacity.shape, candidate.nodes, None, bounds)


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

    def cut_for(layout: Layout, kept: tuple[int, ...]) -> Draft:
        parts = select(layout.units)
        nodes = nodes_in_order(variant, parts, kept)
        return draft_of(federation, variant, parts[0][1].capacity.shape, nodes, spine)

    draft = cut_for(layouts[0], variant.kept_units)
    best = draft.in_best_layout(draft.in_likeliest_layout(layouts), layouts)
    if best.layout is not layouts[0] and _may_gain_by_own_cuts(best, chain, spine):
        best = cut_for(best.layout, best.layout.units).under(best.layout, best.to_beat_s) or best
    if demand.model:
        best = improve(federation, demand, chain, spine, best, PATIENCE_IF_UNKNOWN)
    if demand.spine_mbps or not demand.model:
        return best.mapping(), variant.spine_mbps
    # The free slots may have forced a worse cut. Then the job reserves more, as far as any is free.
    spare_mbps = min(link.free_mbps // (mbps // variant.spine_mbps) for link, mbps in held_mbps.items())
    needed_mbps = variant.traffic.mbps_to_reserve(max(map(best.cost.bytes_on, spine.channels.values())))
    mbps = max(variant.spine_mbps, min(needed_mbps, spare_mbps))
    has_ports = have_ports(scaled(held_mbps, variant, mbps), as_built=False)
    return best.mapping(), mbps if has_ports else variant.spine_mbps


def _may_gain_by_own_cuts(best: Priced, chain: Chain, spine: SpineShare) -> bool:
    """Whether parts that were cut to suit another layout are worth cutting again.

    The clusters' shares alone give what would cross the spine, which most often rules that out.
    """
    draft, units = best.draft, best.layout.units
    if not any(mesh.cuts(max(units, default=1)) for mesh in draft.embedding.on_spine):
        return False
    if not chain or draft.embedding.hosts.shared or len(draft.embedding.hosts.alone) > 1:
        return True
    shares = divide({site.cluster.name: own.total for site, own in chain}, draft.variant.workers, units)
    return draft.on_mesh(shares.items(), units, spine.route).under(best.layout, best.to_beat_s) is not None


def scaled(held_mbps: dict[Link, int], variant: Variant, mbps: int) -> dict[Link, int]:
    """Returns the variant's reservations scaled to `mbps` between neighbours."""
    return {link: held // variant.spine_mbps * mbps for link, held in held_mbps.items()}
