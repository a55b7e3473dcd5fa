"""Dynamic hierarchical DRF (Bhattacharya et al., 2013): which tenant goes next, in exact arithmetic."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from fractions import Fraction
from heapq import heapify, heappop, heapreplace
from math import gcd, lcm

from spanloom_gateway.core.state.accounts import Account, Usage
from spanloom_gateway.core.state.floors import OTHER_MODELS
from spanloom_gateway.core.state.resources import add
from spanloom_gateway.core.state.tenancy import Tenancy
from spanloom_gateway.core.topology.bits import lowest, members

_MAX_CACHED_USAGES = 8
# Recent use is read this often in each half-life, so that usages can be cached in between.
_READINGS_PER_HALF_LIFE = 16

# Whether a branch has all of its floor, its weighted share, and its place among its siblings.
_Key = tuple[bool, int | Fraction, int]


class DrfOrder:
    """Orders the leaves that are still competing, which are those with a job left to try in this round."""

    def __init__(self, tenancy: Tenancy, now_s: float, half_life_s: float | None) -> None:
        self._tenancy = tenancy
        self._half_life_s = half_life_s
        step_s = (half_life_s or 0) / _READINGS_PER_HALF_LIFE
        self._reading_s = now_s // step_s * step_s if step_s else 0
        self._saturated: frozenset[str] = frozenset()
        self._competing = 0
        self._heaps: dict[Account, list[_Key]] = {}

    def next(self, competing: int, find_saturated: Callable[[], frozenset[str]]) -> Account:
        """Returns the leaf reached by always taking the child with the least weighted dominant share.

        `competing` is a mask of leaves, and saturated resources count towards no share.
        Only the leaf last returned may have changed since then; after any other change, call `reset`.
        """
        if not competing & (competing - 1):
            return self._tenancy.leaves[lowest(competing)]
        if (saturated := find_saturated()) != self._saturated:
            self.reset()
        self._competing, self._saturated = competing, saturated
        account = self._tenancy.root
        while account.children:
            account = self._least_child(account)
        return account

    def reset(self) -> None:
        self._heaps.clear()

    def _least_child(self, parent: Account) -> Account:
        children, heap = parent.children, self._heaps.get(parent)
        if heap is None:
            heap = self._heaps[parent] = [
                self._key(children[at], at) for at in self._competing_children(parent)
            ]
            heapify(heap)
        elif children[at := heap[0][2]].leaves & self._competing:
            heapreplace(heap, self._key(children[at], at))
        else:
            heappop(heap)
        return children[heap[0][2]]

    def _competing_children(self, parent: Account) -> list[int]:
        competing = self._competing & parent.leaves
        if parent.leaves.bit_count() == len(
            parent.children
        ):  # each has one leaf, and their bits are adjacent
            return members(competing >> lowest(parent.leaves))
        return [at for at, child in enumerate(parent.children) if child.leaves & competing]

    def _key(self, account: Account, place: int) -> _Key:
        # A branch that is short of its floor goes first, which lends an idle floor to its nearest relatives.
        is_short = bool(account.children) and any(
            account.active.get(key, 0) < amount
            for key, amount in account.floor.items()
            if key != OTHER_MODELS
        )
        return (not is_short, self._share(account), place)

    def _share(self, account: Account) -> int | Fraction:
        if not (account.children or self._saturated or self._half_life_s):
            return self._tenancy.share(account)
        return self._usage(account).share

    def _usage(self, account: Account) -> Usage:
        competing = account.leaves & self._competing if account.children else 0
        key, cached = (competing, self._saturated, self._reading_s), account.cached_usage
        if (usage := cached.get(key)) is None:
            if len(cached) >= _MAX_CACHED_USAGES:
                cached.clear()
            amounts, over = self._rescaled_usage(account) if competing else (self._actual_usage(account), 1)
            largest = max(amounts.values(), default=0) * account.per_weight
            usage = cached[key] = Usage(amounts, over, largest if over == 1 else Fraction(largest, over))
        return usage

    def _actual_usage(self, account: Account) -> dict[str, int]:
        amounts = dict(account.active)
        if self._half_life_s:
            add(amounts, account.history.average(self._reading_s, self._half_life_s))
        units = self._tenancy.units
        return {
            key: amount * units[key]
            for key, amount in amounts.items()
            if key in units and key not in self._saturated
        }

    def _rescaled_usage(self, parent: Account) -> tuple[dict[str, int], int]:
        """Counts competing children as if each had only the least one's share, so none starves a sibling.

        Returns the amounts' numerators, and their denominator.
        """
        children = [(self._usage(child), child.leaves & self._competing) for child in parent.children]
        least = min([usage.share for usage, competes in children if competes])
        # Children that are scaled alike are summed first, which keeps the large numbers few.
        sums: dict[tuple[int, int], dict[str, int]] = defaultdict(dict)
        for usage, competes in children:
            times, over = 1, usage.denominator
            if competes and (share := usage.share):
                times, over = least.numerator * share.denominator, least.denominator * share.numerator * over
                common = gcd(times, over)
                times, over = times // common, over // common
            add(sums[times, over], usage.numerators)
        total: dict[str, int] = {}
        denominator = lcm(*[over for _, over in sums])
        for (times, over), amounts in sums.items():
            add(total, amounts, times * (denominator // over))
        return total, denominator


def poorest_leaves(tenancy: Tenancy, account: Account, leaves: int) -> Iterator[Account]:
    """Yields the leaves in the mask, from the branches with the least weighted share."""
    if not account.children:
        yield account
    for child in tenancy.children_by_share(account):
        if child.leaves & leaves:
            yield from poorest_leaves(tenancy, child, leaves)


def richest_leaves(tenancy: Tenancy, account: Account) -> Iterator[Account]:
    """Yields the leaves that run anything, from the branches with the most weighted share."""
    if account.gangs:
        yield account
    for child in reversed(tenancy.children_by_share(account)):
        if child.active:
            yield from richest_leaves(tenancy, child)
