"""Chooses a gang's domains in one cluster: the fewest at each level from the top, and then the best fit."""

from bisect import bisect_left
from collections.abc import Collection, Iterator
from itertools import repeat
from operator import itemgetter, mul
from typing import TypeVar

from msgspec import Struct

from spanloom_gateway.core.topology.bits import lowest, members
from spanloom_gateway.core.topology.capacity import CapacityIndex
from spanloom_gateway.core.topology.shape import SLOTS, THROTTLED_FIT, Fit

_MAX_DOMAINS_COMPARED = 8

_Key = TypeVar("_Key")
# A bin is a domain or a node, and its size is its free slots.
Bins = list[tuple[int, int]]  # (size, mask of the bins of that size), in ascending order of size
Amounts = list[tuple[int, int]]  # (bin, workers), in the order of the bins


class Selection(Struct, frozen=True):
    capacity: CapacityIndex
    depth: int  # of the domain that holds the workers
    spare_slots: int  # left free in that domain
    leaves: Amounts  # the workers for each leaf
    only_node: int | None = None  # the node's position in its leaf, if one node holds them all
    fit: Fit = 0  # of that node


def lowest_depth_holding(capacity: CapacityIndex, workers: int) -> int:
    """Returns the greatest depth at which one domain holds the workers. The cluster must hold them."""
    depth = len(capacity.slots) - 1
    if workers == 1:
        return depth + 1
    if max(capacity.domains_by_slots[depth]) >= workers:
        return depth + (capacity.max_per_node() >= workers)
    depth -= 1
    while max(capacity.domains_by_slots[depth]) < workers:
        depth -= 1
    return depth


def select(capacity: CapacityIndex, workers: int, depth: int, units: tuple[int, ...]) -> Selection:
    """Picks the best domain at this depth, and leaves in it. `units` are group sizes to keep in a leaf."""
    if depth == len(capacity.slots):
        return _select_node(capacity, workers)
    domains = holders_of(capacity.domains_by_slots[depth], workers)
    best = select_in(capacity, depth, next(domains), workers, units)
    if not depth:
        return best
    largest = [*map(max, capacity.domains_by_slots[depth + 1 :]), capacity.max_per_node()]
    min_spread, best_spread = [-(-workers // size) for size in largest], _spread_to_nodes(best, workers)
    while best_spread != min_spread and (domain := next(domains, None)) is not None:
        if [_fewest_children(capacity, depth, domain, workers), *min_spread[1:]] >= best_spread:
            continue  # it could at best tie, and counting its children is far cheaper than filling them
        selection = select_in(capacity, depth, domain, workers, units)
        if (spread := _spread_to_nodes(selection, workers)) < best_spread:
            best, best_spread = selection, spread
    return best


def select_in(
    capacity: CapacityIndex, depth: int, domain: int, workers: int, units: tuple[int, ...]
) -> Selection:
    """Picks the fewest leaves for the workers inside one given domain."""
    leaves = _fill(capacity, depth, [domain], workers, units)
    if capacity.shape.whole_racks:  # in that tree, siblings are not numbered side by side
        leaves.sort(key=lambda leaf: capacity.tree.ancestors[leaf[0]])
    return Selection(capacity, depth, capacity.slots[depth][domain] - workers, leaves)


def rank_of(selection: Selection, workers: int) -> tuple[int, ...]:
    """Returns a sort key, lowest best, that also compares between clusters and models."""
    capacity = selection.capacity
    if selection.only_node is not None:
        return (0, selection.fit, capacity.slots[-1][selection.leaves[0][0]], capacity.total)
    height = capacity.tree.heights[selection.depth]
    return (height, *_spread_to_nodes(selection, workers), selection.spare_slots)


def select_nodes(capacity: CapacityIndex, leaf: int, workers: int) -> Amounts:
    """Picks the fewest nodes of a leaf, with the workers for each. Throttled nodes are used last."""
    nodes_by_fit = capacity.nodes_by_fit[leaf]
    if len(nodes_by_fit) == 1:
        ((fit, nodes),) = nodes_by_fit.items()
        return _fill_bins([(fit & SLOTS, nodes)], [-(-workers // (fit & SLOTS))], workers)
    amounts: Amounts = []
    for throttled in (False, True):
        # Bins are taken from the end, so among equal sizes the best fit goes last.
        fits = sorted((fit for fit in nodes_by_fit if (fit >= THROTTLED_FIT) == throttled), reverse=True)
        bins = sorted(((fit & SLOTS, nodes_by_fit[fit]) for fit in fits), key=itemgetter(0))
        count = min(workers, sum(size * nodes.bit_count() for size, nodes in bins))
        if count and (taken := _fewest_bins(bins, count)):
            amounts += _fill_bins(bins, _tighten(bins, taken, count), count)
            workers -= count
    return amounts


def _select_node(capacity: CapacityIndex, workers: int) -> Selection:
    """Picks the node with the best fit, in the leaf that has the fewest slots free."""
    fits = capacity.leaves_by_fit
    fit = min(fits if workers == 1 else [fit for fit in fits if fit & SLOTS >= workers])
    leaves, by_slots = fits[fit], capacity.domains_by_slots[-1]
    if leaves & (leaves - 1):
        for slots in sorted(by_slots):
            if most_used := by_slots[slots] & leaves:
                leaves = most_used
                break
    leaf = lowest(leaves)
    node = lowest(capacity.nodes_by_fit[leaf][fit])
    return Selection(capacity, len(capacity.slots), (fit & SLOTS) - workers, [(leaf, workers)], node, fit)


def holders_of(domains_by_slots: dict[int, int], workers: int) -> Iterator[int]:
    """Yields the tightest few domains that hold the workers, and then the one with the most slots."""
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
    capacity: CapacityIndex, depth: int, domains: list[int], workers: int, units: tuple[int, ...]
) -> Amounts:
    """Spreads the workers over the fewest leaves beneath these domains."""
    leaf_depth = len(capacity.slots) - 1
    if depth == leaf_depth:
        return [(domains[0], workers)]
    bins = _bins(capacity, depth + 1, sum(map(capacity.tree.levels[depth].children.__getitem__, domains)))
    taken = _fewest_bins(bins, workers)
    assert taken is not None, "a domain's slots are at most the sum of its children's"
    if depth + 1 == leaf_depth:
        return _fill_leaves(bins, taken, workers, units)
    # The tightest domains are best, unless they are so fragmented that the largest need fewer children.
    in_largest = _fill_children(capacity, depth + 1, _fill_bins(bins, taken, workers), units)
    if taken[0] == bins[0][1].bit_count() or (tight := _tighten(bins, taken, workers)) == taken:
        return in_largest
    in_tightest = _fill_children(capacity, depth + 1, _fill_bins(bins, tight, workers), units)
    return min(in_tightest, in_largest, key=lambda leaves: _spread(capacity, depth, leaves))


def _bins(capacity: CapacityIndex, depth: int, domains: int) -> Bins:
    """Groups a mask of domains by their free slots."""
    by_slots = capacity.domains_by_slots[depth]
    return sorted([(slots, own) for slots, mask in by_slots.items() if (own := mask & domains)])


def _fewest_children(capacity: CapacityIndex, depth: int, domain: int, workers: int) -> int:
    """Returns a lower bound on the children of a domain that the workers take. It is 0 for a leaf."""
    if depth + 1 == len(capacity.slots):
        return 0
    bins = _bins(capacity, depth + 1, capacity.tree.levels[depth].children[domain])
    return sum(_fewest_bins(bins, workers) or ())


def _fill_children(capacity: CapacityIndex, depth: int, children: Amounts, units: tuple[int, ...]) -> Amounts:
    if capacity.shape.multiples[depth] == 1:
        # No bound fixes each child's share, so the leaves of all the children compete.
        shares = dict(children)
        return _fill(capacity, depth, list(shares), sum(shares.values()), units)
    return [leaf for child, share in children for leaf in _fill(capacity, depth, [child], share, units)]


def _fill_leaves(bins: Bins, taken: list[int], workers: int, units: tuple[int, ...]) -> Amounts:
    """Gives each leaf whole groups of the largest unit for which that takes no more leaves."""
    for unit in reversed(units):
        whole = _rounded_down(bins, unit)
        if workers % unit == 0 and (aligned := _fewest_bins(whole, workers)) and sum(aligned) == sum(taken):
            bins, taken = whole, aligned
            break
    return _fill_bins(bins, _tighten(bins, taken, workers), workers)


def _spread_to_nodes(selection: Selection, workers: int) -> list[int]:
    capacity, leaves = selection.capacity, selection.leaves
    if capacity.max_per_node() > 1:
        workers = sum(len(select_nodes(capacity, *leaf)) for leaf in leaves)
    return [*_spread(capacity, selection.depth, leaves), workers]


def _spread(capacity: CapacityIndex, depth: int, leaves: Amounts) -> list[int]:
    """Counts the domains that the leaves touch at each depth below this one."""
    touched: Collection[int] = dict(leaves)
    spread = []
    for level in capacity.tree.levels[:depth:-1]:
        spread.append(len(touched))
        touched = set(map(level.parents.__getitem__, touched))
    return spread[::-1]


def _fewest_bins(bins: Bins, need: int) -> list[int] | None:
    """Returns how many bins of each size to take, preferring the largest. None if they are too few."""
    index = len(bins)
    taken = [0] * index
    while index:
        index -= 1
        size, mask = bins[index]
        count = mask.bit_count()
        if count * size >= need:
            taken[index] = -(-need // size)
            return taken
        taken[index] = count
        need -= count * size
    return None


def _tighten(bins: Bins, taken: list[int], need: int) -> list[int]:
    """Swaps taken bins for smaller ones while the need is still covered, to leave large ones whole."""
    slack = sum(map(mul, taken, map(itemgetter(0), bins))) - need
    if not slack:
        return taken
    taken = taken.copy()
    untaken: list[int] = []  # the smaller sizes that have bins left
    for index, (size, mask) in enumerate(bins):
        may_swap = taken[index] and untaken and size - bins[untaken[-1]][0] <= slack
        for smaller in untaken if may_swap else ():
            saved = size - bins[smaller][0]
            if 0 < saved <= slack:
                swaps = min(taken[index], bins[smaller][1].bit_count() - taken[smaller], slack // saved)
                taken[index] -= swaps
                taken[smaller] += swaps
                slack -= swaps * saved
                if not slack:
                    return taken
        if taken[index] < mask.bit_count():
            untaken.append(index)
    return taken


def _fill_bins(bins: Bins, taken: list[int], need: int) -> Amounts:
    """Fills the taken bins. Only a largest one is left part empty, where the remainder is of most use."""
    amounts: Amounts = []
    for index, count in enumerate(taken):
        if count:
            size, mask = bins[index]
            if count == 1:  # as in most fragmented domains
                amounts.append((lowest(mask), size))
            else:
                amounts += zip(members(mask, count), repeat(size))
            need -= size * count
    if need:
        amounts[-1] = (amounts[-1][0], size + need)
    amounts.sort()
    return amounts


def _rounded_down(bins: Bins, unit: int) -> Bins:
    """Rounds the bins' sizes down to whole units. Of equal ones, the tightest will be taken first."""
    whole = [(size - size % unit, mask) for size, mask in reversed(bins) if size >= unit]
    return sorted(whole, key=itemgetter(0))


def divide(slots: dict[_Key, int], need: int, units: tuple[int, ...]) -> dict[_Key, int]:
    """Returns each bin's share, in whole groups if possible, so that only the outer axis is cut."""
    for unit in (*reversed(units), 1):
        shares = {key: size - size % unit for key, size in slots.items()}
        if (excess := sum(shares.values()) - need) >= 0:
            break
    # Every bin is needed, so the excess is less than any share. It comes off the largest.
    shares[max(shares, key=shares.__getitem__)] -= excess
    return shares
