"""Chooses among placements by what a step's communication would cost on each."""

from collections.abc import Callable
from operator import attrgetter

from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.placement.cost.model import MAX_WORK, CostModel
from spanloom_gateway.core.placement.grid import Layout, locations_of_groups
from spanloom_gateway.core.placement.mapping import Chain, WorkerMap
from spanloom_gateway.core.placement.optimizer.candidates import Candidate, FeasibleSite, candidates_in
from spanloom_gateway.core.placement.optimizer.local_search import Scored, improve, is_worth_improving, score
from spanloom_gateway.core.placement.variants import Bounds, Variant
from spanloom_gateway.core.topology.spine import Link, have_ports

# A smaller gain in time is not worth more fragmentation.
_MIN_GAIN = 0.005
_MAX_STARTS_IMPROVED = 2


def cheapest_in_one_cluster(
    model: CostModel, demand: Demand, feasible_sites: list[FeasibleSite]
) -> tuple[Variant, WorkerMap]:
    """Scores the sites' candidates, improves the best few, and returns the cheapest."""
    candidates = [candidate for feasible in feasible_sites for candidate in candidates_in(feasible)]
    scored = _score_candidates(model, demand, candidates)
    best, chosen = _best_candidate(scored)
    if demand.model:
        for start, candidate in sorted(scored, key=lambda entry: entry[0].seconds)[:_MAX_STARTS_IMPROVED]:
            variant, site, capacity, _ = candidate.feasible
            if is_worth_improving(variant, [site], start):
                improved = improve(model, demand, variant, [(site, capacity)], start)
                if improved.seconds * (1 + _MIN_GAIN) < best.seconds:
                    best, chosen = improved, candidate
    return chosen.feasible[0], best.mapping


def cheapest_across(
    model: CostModel, demand: Demand, variant: Variant, map_with: Callable[[Layout], WorkerMap], chain: Chain
) -> tuple[WorkerMap, int]:
    """Returns the cheapest mapping onto a span, and the Mb/s to reserve between its neighbours."""
    starts = [score(model, variant, map_with(layout)) for layout in variant.layouts if not model.is_exhausted]
    best = starts[_best_layout(variant, dict(enumerate(starts)))]
    if demand.model and chain and is_worth_improving(variant, [site for site, _ in chain], best):
        for start in sorted(starts, key=attrgetter("cost"))[:_MAX_STARTS_IMPROVED]:
            improved = improve(model, demand, variant, chain, start)
            if improved.seconds * (1 + _MIN_GAIN) < best.seconds:
                best = improved
    if demand.spine_mbps or not demand.model or variant.traffic is None:
        return best.mapping, variant.spine_mbps
    # The free slots may have forced a worse cut. Then the job reserves more, as far as any is free.
    held_mbps = model.held_mbps
    spare_mbps = min(link.free_mbps // (mbps // variant.spine_mbps) for link, mbps in held_mbps.items())
    needed_mbps = variant.traffic.mbps_to_reserve(best.spine_bytes)
    mbps = max(variant.spine_mbps, min(needed_mbps, spare_mbps))
    has_ports = have_ports(scaled(held_mbps, variant, mbps), as_built=False)
    return best.mapping, mbps if has_ports else variant.spine_mbps


def scaled(held_mbps: dict[Link, int], variant: Variant, mbps: int) -> dict[Link, int]:
    """Returns the variant's reservations scaled to `mbps` between neighbours."""
    return {link: held // variant.spine_mbps * mbps for link, held in held_mbps.items()}


def _best_candidate(scored: list[tuple[Scored, Candidate]]) -> tuple[Scored, Candidate]:
    """Picks, of the nearly cheapest, the fewest domains, then the narrowest groups, then the best fit."""
    limit_s = min(cost.seconds for cost, _ in scored) * (1 + _MIN_GAIN)
    close = [entry for entry in scored if entry[0].seconds <= limit_s]
    alike = [entry for entry in close if entry[1].rank[:-1] == close[0][1].rank[:-1]]
    if len(alike) == 1:
        return alike[0]
    return min(alike, key=lambda entry: _widest_spread(entry[1].feasible[0], entry[0]))


def _best_layout(variant: Variant, costs: dict[int, Scored]) -> int:
    """Picks, of the nearly cheapest, the layout whose groups touch the fewest leaves."""
    limit_s = min(scored.seconds for scored in costs.values()) * (1 + _MIN_GAIN)
    close = [number for number, scored in costs.items() if scored.seconds <= limit_s]
    if len(close) == 1:
        return close[0]
    return min(close, key=lambda number: (_widest_spread(variant, costs[number]), costs[number].cost))


def _widest_spread(variant: Variant, scored: Scored) -> int:
    """Returns the most leaves that one group touches."""
    leaves = [node.leaf for node in scored.mapping[0]]
    flows = variant.traffic.flows if variant.traffic else ()
    groups = [group for flow in flows for group in flow.groups]
    return max(map(len, locations_of_groups(groups, leaves)), default=1)


def _score_candidates(
    model: CostModel, demand: Demand, candidates: list[Candidate]
) -> list[tuple[Scored, Candidate]]:
    """Scores each candidate in its best layout, by rank. After half of `MAX_WORK`, tries one layout."""
    scored: list[tuple[Scored, Candidate]] = []
    best_layouts: dict[int, int] = {}  # by the number of workers, which decides what layouts there are
    for candidate in sorted(candidates, key=lambda c: (c.rank[:-2], not c.goes_first, c.rank)):
        variant, costs = candidate.feasible[0], {}
        bounds = None if candidate.meets_bounds else Bounds(model.federation, demand, variant)
        only_best = 2 * model.work > MAX_WORK and variant.workers in best_layouts
        for number in [best_layouts[variant.workers]] if only_best else range(len(variant.layouts)):
            if not model.is_exhausted:
                mapping = candidate.map_workers(variant.layouts[number])
                if bounds is None or bounds.are_met_by(mapping[0]):
                    costs[number] = score(model, variant, mapping)
        if costs:
            number = _best_layout(variant, costs)
            best_layouts.setdefault(variant.workers, number)
            scored.append((costs[number], candidate))
        if model.is_exhausted:
            break
    return sorted(scored, key=lambda entry: entry[1].rank)
