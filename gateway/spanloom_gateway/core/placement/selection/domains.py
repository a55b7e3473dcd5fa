"""Chooses a gang's domains in one cluster: the fewest at each level from the top, and then the best fit."""

from bisect import bisect_left
from collections.abc import Collection, Iterator

from msgspec import Struct

from spanloom_gateway.core.placement.selection.packing import (
    Amounts,
    Bins,
    count_fewest,
    rounded_down,
    share_out,
    tighten,
)
from spanloom_gateway.core.topology.bits import lowest
from spanloom_gateway.core.topology.capacity import CapacityIndex
from spanloom_gateway.core.topology.shape import SLOTS, THROTTLED_FIT, Fit

_MAX_DOMAINS_COMPARED = 8


class Selection(Struct, frozen=True):
    counts: CapacityIndex
    depth: int  # of the domain that holds the workers
    spare_slots: int  # that this leaves in the domain
    leaves: Amounts  # the workers for each leaf
    only_node: int | None = None  # its place in its leaf, if one node holds them all
    fit: Fit = 0  # of that node


def lowest_depth_holding(counts: CapacityIndex, workers: int) -> int:
    """The depth of the smallest kind of domain with room for workers that the cluster has room for."""
    depth = len(counts.slots) - 1
    if workers == 1:
        return depth + 1
    if max(counts.domains_by_slots[depth]) >= workers:
        return depth + (counts.most_per_node() >= workers)
    depth -= 1
    while max(counts.domains_by_slots[depth]) < workers:
        depth -= 1
    return depth


def select(counts: CapacityIndex, workers: int, depth: int, units: tuple[int, ...]) -> Selection:
    """The best domain at this depth that holds the workers. `units` are group sizes to keep in one leaf."""
    if depth == len(counts.slots):
        return _select_node(counts, workers)
    holders = holders_of(counts.domains_by_slots[depth], workers)
    best = select_in(counts, depth, next(holders), workers, units)
    if not depth:
        return best
    largest = [*map(max, counts.domains_by_slots[depth + 1 :]), counts.most_per_node()]
    least_spread, best_spread = [-(-workers // size) for size in largest], _spread_to_nodes(best, workers)
    while best_spread != least_spread and (domain := next(holders, None)) is not None:
        selection = select_in(counts, depth, domain, workers, units)
        if (spread := _spread_to_nodes(selection, workers)) < best_spread:
            best, best_spread = selection, spread
    return best


def select_in(
    counts: CapacityIndex, depth: int, domain: int, workers: int, units: tuple[int, ...]
) -> Selection:
    leaves = _fill(counts, depth, [domain], workers, units)
    if counts.shape.whole_racks:  # only there are siblings not numbered side by side
        leaves.sort(key=lambda leaf: counts.tree.ancestors[leaf[0]])
    return Selection(counts, depth, counts.slots[depth][domain] - workers, leaves)


def rank_of(selection: Selection, workers: int) -> tuple[int, ...]:
    """Lower is better, between clusters and models too."""
    counts = selection.counts
    if selection.only_node is not None:
        return (0, selection.fit, counts.slots[-1][selection.leaves[0][0]], counts.total)
    height = counts.tree.heights[selection.depth]
    return (height, *_spread_to_nodes(selection, workers), selection.spare_slots)


def select_nodes(counts: CapacityIndex, leaf: int, workers: int) -> Amounts:
    """The fewest nodes of a leaf, with the workers for each. Throttled nodes make up only what is missing."""
    nodes_by_fit = counts.nodes_by_fit[leaf]
    if len(nodes_by_fit) == 1:
        ((fit, nodes),) = nodes_by_fit.items()
        return share_out([(fit & SLOTS, nodes)], [-(-workers // (fit & SLOTS))], workers)
    amounts: Amounts = []
    for throttled in (False, True):
        # Bins are taken from the end, so among equal sizes the best fit goes last.
        fits = sorted((fit for fit in nodes_by_fit if (fit >= THROTTLED_FIT) == throttled), reverse=True)
        bins = sorted(((fit & SLOTS, nodes_by_fit[fit]) for fit in fits), key=lambda one: one[0])
        here = min(workers, sum(size * nodes.bit_count() for size, nodes in bins))
        if here and (taken := count_fewest(bins, here)):
            amounts += share_out(bins, tighten(bins, taken, here), here)
            workers -= here
    return amounts


def _select_node(counts: CapacityIndex, workers: int) -> Selection:
    """The node that harms the fabric least, in the leaf that is most used."""
    fits = counts.leaves_by_fit
    fit = min(fits if workers == 1 else [fit for fit in fits if fit & SLOTS >= workers])
    leaves, by_slots = fits[fit], counts.domains_by_slots[-1]
    if leaves & (leaves - 1):
        for slots in sorted(by_slots):
            if fullest := by_slots[slots] & leaves:
                leaves = fullest
                break
    leaf = lowest(leaves)
    node = lowest(counts.nodes_by_fit[leaf][fit])
    return Selection(counts, len(counts.slots), (fit & SLOTS) - workers, [(leaf, workers)], node, fit)


def holders_of(domains_by_slots: dict[int, int], workers: int) -> Iterator[int]:
    """The tightest few domains that hold the workers, and the roomiest, which is the least broken up."""
    left, sizes = _MAX_DOMAINS_COMPARED, sorted(domains_by_slots)
    for slots in sizes[bisect_left(sizes, workers) :]:
        domains = domains_by_slots[slots]
        while domains:
            yield lowest(domains)
            domains, left = domains & (domains - 1), left - 1
            if not left:
                yield lowest(domains_by_slots[sizes[-1]])
                return


def _fill(
    counts: CapacityIndex, depth: int, domains: list[int], workers: int, units: tuple[int, ...]
) -> Amounts:
    """Spread the workers over the fewest leaves beneath these domains."""
    leaf_depth = len(counts.slots) - 1
    if depth == leaf_depth:
        return [(domains[0], workers)]
    children = sum(map(counts.tree.levels[depth].children.__getitem__, domains))
    bins = [
        (slots, own) for slots, mask in counts.domains_by_slots[depth + 1].items() if (own := mask & children)
    ]
    bins.sort()
    taken = count_fewest(bins, workers)
    assert taken is not None, "a domain's slots are at most the sum of its children's"
    if depth + 1 == leaf_depth:
        return _fill_leaves(bins, taken, workers, units)
    # The tightest fit is best unless its children are so broken up that the roomiest need fewer.
    roomiest = _fill_children(counts, depth + 1, share_out(bins, taken, workers), units)
    if taken[0] == bins[0][1].bit_count() or (tight := tighten(bins, taken, workers)) == taken:
        return roomiest
    tightest = _fill_children(counts, depth + 1, share_out(bins, tight, workers), units)
    return min(tightest, roomiest, key=lambda leaves: _spread(counts, depth, leaves))


def _fill_children(counts: CapacityIndex, depth: int, children: Amounts, units: tuple[int, ...]) -> Amounts:
    if counts.shape.multiples[depth] == 1:
        # No bound holds each child to its share, so the best leaves of them all compete.
        shares = dict(children)
        return _fill(counts, depth, list(shares), sum(shares.values()), units)
    return [leaf for child, share in children for leaf in _fill(counts, depth, [child], share, units)]


def _fill_leaves(bins: Bins, taken: list[int], workers: int, units: tuple[int, ...]) -> Amounts:
    """Each leaf gets whole groups, of the largest unit for which that takes no more leaves."""
    for unit in reversed(units):
        whole = rounded_down(bins, unit)
        if workers % unit == 0 and (aligned := count_fewest(whole, workers)) and sum(aligned) == sum(taken):
            bins, taken = whole, aligned
            break
    return share_out(bins, tighten(bins, taken, workers), workers)


def _spread_to_nodes(selection: Selection, workers: int) -> list[int]:
    counts, leaves = selection.counts, selection.leaves
    if counts.most_per_node() > 1:
        workers = sum(len(select_nodes(counts, *leaf)) for leaf in leaves)
    return [*_spread(counts, selection.depth, leaves), workers]


def _spread(counts: CapacityIndex, depth: int, leaves: Amounts) -> list[int]:
    """How many domains the leaves touch at each depth below this one."""
    touched: Collection[int] = dict(leaves)
    spread = []
    for level in counts.tree.levels[:depth:-1]:
        spread.append(len(touched))
        touched = set(map(level.parents.__getitem__, touched))
    return spread[::-1]
