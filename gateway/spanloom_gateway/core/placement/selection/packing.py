"""Covers a need with the fewest bins, and shares it out among them."""

from itertools import repeat
from operator import itemgetter, mul
from typing import TypeVar

from spanloom_gateway.core.topology.bits import members

_Key = TypeVar("_Key")
Bins = list[tuple[int, int]]  # (size, mask of the bins of that size), in ascending order of size
Amounts = list[tuple[int, int]]  # (bin, amount), in the order of the bins


def count_fewest(bins: Bins, need: int) -> list[int] | None:
    """How many bins of each size to take, largest first, or None if they are not enough."""
    at = len(bins)
    taken = [0] * at
    while at:
        at -= 1
        size, mask = bins[at]
        count = mask.bit_count()
        if count * size >= need:
            taken[at] = -(-need // size)
            return taken
        taken[at] = count
        need -= count * size
    return None


def tighten(bins: Bins, taken: list[int], need: int) -> list[int]:
    """Swap taken bins for smaller ones while the need is still covered, to leave the large ones whole."""
    slack = sum(map(mul, taken, map(itemgetter(0), bins))) - need
    if not slack:
        return taken
    taken = taken.copy()
    untaken: list[int] = []  # the smaller sizes that have bins left
    for at, (size, mask) in enumerate(bins):
        for smaller in untaken if taken[at] else ():
            saved = size - bins[smaller][0]
            if 0 < saved <= slack:
                swaps = min(taken[at], bins[smaller][1].bit_count() - taken[smaller], slack // saved)
                taken[at] -= swaps
                taken[smaller] += swaps
                slack -= swaps * saved
        if taken[at] < mask.bit_count():
            untaken.append(at)
    return taken


def share_out(bins: Bins, taken: list[int], need: int) -> Amounts:
    """Fill the taken bins. Only the largest may be left part empty, where the remainder is of most use."""
    amounts: Amounts = []
    for at, count in enumerate(taken):
        if count:
            size, mask = bins[at]
            amounts += zip(members(mask, count), repeat(size))
            need -= size * count
    if need:
        amounts[-1] = (amounts[-1][0], size + need)
    amounts.sort()
    return amounts


def rounded_down(bins: Bins, unit: int) -> Bins:
    """The bins as they count when only whole units may go in them. Of equals, the tightest is taken first."""
    whole = [(size - size % unit, mask) for size, mask in reversed(bins) if size >= unit]
    whole.sort(key=itemgetter(0))
    return whole


def divide(slots: dict[_Key, int], need: int, units: tuple[int, ...]) -> dict[_Key, int]:
    """Each bin's share, in whole groups if possible, so that only the outer axis is cut between them."""
    for unit in (*reversed(units), 1):
        shares = {key: size - size % unit for key, size in slots.items()}
        if (excess := sum(shares.values()) - need) >= 0:
            break
    # Every bin is needed, so the excess is less than any share. The roomiest keeps it.
    shares[max(shares, key=shares.__getitem__)] -= excess
    return shares
