"""Chooses among placements by what a step's communication would cost on each."""

from collections.abc import Callable, Iterable
from operator import attrgetter

from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.placement.cost.model import MAX_WORK, CostModel
from spanloom_gateway.core.placement.grid import Layout, touched_by
from spanloom_gateway.core.placement.mapping import WorkerMap
from spanloom_gateway.core.placement.optimizer.bounds import Bounds
from spanloom_gateway.core.placement.optimizer.candidates import Candidate, FeasibleSite, candidates_in
from spanloom_gateway.core.placement.optimizer.local_search import Weighed, is_worth_polishing, polish, weigh
from spanloom_gateway.core.placement.variants import Site, Variant
from spanloom_gateway.core.topology.capacity import CapacityIndex
from spanloom_gateway.core.topology.spine import Link, have_ports

# A smaller gain is not worth breaking up more of the fabric.
_LEAST_GAIN = 0.005
_MAX_STARTS_POLISHED = 2


def cheapest_in_one_cluster(
    model: CostModel, demand: Demand, openings: list[FeasibleSite]
) -> tuple[Variant, WorkerMap]:
    weighed = _weigh_candidates(model, demand, [each for own in openings for each in candidates_in(own)])
    best, chosen = _best_candidate(weighed)
    if demand.model:
        for start, candidate in sorted(weighed, key=_seconds)[:_MAX_STARTS_POLISHED]:
            variant, site, counts, _ = candidate.opening
            if is_worth_polishing(variant, [site], start):
                polished = polish(model, demand, variant, [(site, counts)], start)
                if polished.seconds * (1 + _LEAST_GAIN) < best.seconds:
                    best, chosen = polished, candidate
    return chosen.opening[0], best.seating


def cheapest_across(
    model: CostModel,
    demand: Demand,
    variant: Variant,
    seat: Callable[[Layout], WorkerMap],
    chain: list[tuple[Site, CapacityIndex]],
) -> tuple[WorkerMap, int]:
    """Also gives the bandwidth to hold between neighbours. Polishing moves workers about in `chain`."""
    starts = [weigh(model, variant, seat(layout)) for layout in variant.layouts if not model.is_spent]
    best = starts[_best_layout(variant, dict(enumerate(starts)))]
    if demand.model and chain and is_worth_polishing(variant, [site for site, _ in chain], best):
        for start in sorted(starts, key=attrgetter("cost"))[:_MAX_STARTS_POLISHED]:
            polished = polish(model, demand, variant, chain, start)
            if polished.seconds * (1 + _LEAST_GAIN) < best.seconds:
                best = polished
    if demand.spine_mbps or not demand.model or variant.traffic is None:
        return best.seating, variant.spine_mbps
    # The room may not have allowed the cheapest cut. Then the job holds more, as far as there is any.
    held_mbps = model.held_mbps
    spare_mbps = min(link.free_mbps // (mbps // variant.spine_mbps) for link, mbps in held_mbps.items())
    needed_mbps = variant.traffic.mbps_to_reserve(best.spine_bytes)
    mbps = max(variant.spine_mbps, min(needed_mbps, spare_mbps))
    has_room = have_ports(scaled(held_mbps, variant, mbps), as_built=False)
    return best.seating, mbps if has_room else variant.spine_mbps


def scaled(held_mbps: dict[Link, int], variant: Variant, mbps: int) -> dict[Link, int]:
    """The same routes, at another rate than the variant's."""
    return {link: own // variant.spine_mbps * mbps for link, own in held_mbps.items()}


def _seconds(each: tuple[Weighed, Candidate]) -> float:
    return each[0].seconds


def _best_candidate(weighed: list[tuple[Weighed, Candidate]]) -> tuple[Weighed, Candidate]:
    """Of those that cost about the least: the fewest domains, the narrowest groups, then the best fit."""
    enough_s = min(map(_seconds, weighed)) * (1 + _LEAST_GAIN)
    close = [each for each in weighed if _seconds(each) <= enough_s]
    alike = [each for each in close if each[1].rank[:-1] == close[0][1].rank[:-1]]
    if len(alike) == 1:
        return alike[0]
    return min(alike, key=lambda each: _widest_spread(each[1].opening[0], each[0]))


def _best_layout(variant: Variant, costs: dict[int, Weighed]) -> int:
    """Of those that cost about the least, the one whose groups are least exposed to other jobs' traffic."""
    enough_s = min(own.seconds for own in costs.values()) * (1 + _LEAST_GAIN)
    close = [number for number, own in costs.items() if own.seconds <= enough_s]
    if len(close) == 1:
        return close[0]
    return min(close, key=lambda number: (_widest_spread(variant, costs[number]), costs[number].cost))


def _widest_spread(variant: Variant, weighed: Weighed) -> int:
    """The most leaves that one group touches."""
    leaves = [node.leaf for node in weighed.seating[0]]
    flows = variant.traffic.flows if variant.traffic else ()
    return max(map(len, touched_by([own for flow in flows for own in flow.groups], leaves)), default=1)


def _weigh_candidates(
    model: CostModel, demand: Demand, candidates: list[Candidate]
) -> list[tuple[Weighed, Candidate]]:
    """By rank, each in its best layout. When half the work allowed is done, only one layout is tried."""
    weighed: list[tuple[Weighed, Candidate]] = []
    best_layouts: dict[int, int] = {}  # by the number of workers, which decides what layouts there are
    for candidate in sorted(candidates, key=lambda each: (each.rank[:-2], not each.goes_first, each.rank)):
        variant = candidate.opening[0]
        numbers: Iterable[int] = range(len(variant.layouts))
        if 2 * model.work > MAX_WORK and variant.workers in best_layouts:
            numbers = [best_layouts[variant.workers]]
        seatings = ((at, candidate.map_workers(variant.layouts[at])) for at in numbers if not model.is_spent)
        if not candidate.keeps_bounds:
            bounds = Bounds(model.federation, demand, variant)
            seatings = ((at, own) for at, own in seatings if bounds.kept_by(own[0]))
        if costs := {number: weigh(model, variant, own) for number, own in seatings}:
            number = _best_layout(variant, costs)
            best_layouts.setdefault(variant.workers, number)
            weighed.append((costs[number], candidate))
        if model.is_spent:
            break
    return sorted(weighed, key=lambda each: each[1].rank)
