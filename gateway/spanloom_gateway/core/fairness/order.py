"""Dynamic hierarchical DRF (Bhattacharya et al., 2013): whose turn it is, in exact arithmetic."""

from collections.abc import Iterator
from fractions import Fraction
from heapq import heapify, heappop, heapreplace

from spanloom_gateway.core.fairness.accounts import Account, Standing
from spanloom_gateway.core.fairness.floors import OTHER_MODELS
from spanloom_gateway.core.fairness.resources import add
from spanloom_gateway.core.fairness.tenancy import Tenancy
from spanloom_gateway.core.topology.bits import lowest

_MAX_STANDINGS_KEPT = 8
# Recent use is read this often in each half-life, so that standings can be kept in between.
_READINGS_PER_HALF_LIFE = 16

# Not short of its floor, its weighted share, and its place among its siblings.
_Key = tuple[bool, int | Fraction, int]


class Turns:
    """The order among the *active* leaves: those that still have a job to try in this round."""

    def __init__(self, tenancy: Tenancy, now_s: float, half_life_s: float | None) -> None:
        self._tenancy = tenancy
        self._half_life_s = half_life_s
        step_s = (half_life_s or 0) / _READINGS_PER_HALF_LIFE
        self._reading_s = now_s // step_s * step_s if step_s else 0
        self._left_out: frozenset[str] = frozenset()
        self._active = 0
        self._heaps: dict[Account, list[_Key]] = {}

    def next(self, active: int, left_out: frozenset[str]) -> Account:
        """The leaf reached by always taking the active child with the least weighted dominant share.

        Only the leaf last returned may have changed since then; after any other change, call `reset`.
        """
        if not active & (active - 1):
            return self._tenancy.leaves[lowest(active)]
        if left_out != self._left_out:
            self.reset()
        self._active, self._left_out = active, left_out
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
                self._key(child, at) for at, child in enumerate(children) if child.leaves & self._active
            ]
            heapify(heap)
        elif children[at := heap[0][2]].leaves & self._active:
            heapreplace(heap, self._key(children[at], at))
        else:
            heappop(heap)
        return children[heap[0][2]]

    def _key(self, account: Account, place: int) -> _Key:
        # A branch that is short of its floor goes first, which lends an idle floor to its nearest relatives.
        kept = account.kept
        short = bool(account.children) and any(
            kept.get(key, 0) < amount for key, amount in account.floor.items() if key != OTHER_MODELS
        )
        return (not short, self._share(account), place)

    def _share(self, account: Account) -> int | Fraction:
        if not (account.children or self._left_out or self._half_life_s):
            return self._tenancy.share(account)
        return max(self._standing(account).values(), default=0) * account.per_weight

    def _standing(self, account: Account) -> Standing:
        active = account.leaves & self._active if account.children else 0
        key = (active, self._left_out, self._reading_s)
        standing = account.standings.get(key)
        if standing is None:
            if len(account.standings) >= _MAX_STANDINGS_KEPT:
                account.standings.clear()
            standing = account.standings[key] = self._rescaled(account) if active else self._as_it_is(account)
        return standing

    def _as_it_is(self, account: Account) -> Standing:
        amounts = dict(account.kept)
        if self._half_life_s:
            add(amounts, account.history.average(self._reading_s, self._half_life_s))
        units = self._tenancy.units
        return {
            key: amount * units[key]
            for key, amount in amounts.items()
            if key in units and key not in self._left_out
        }

    def _rescaled(self, parent: Account) -> Standing:
        """Active children count as if each had only the least one's share, so that none starves a sibling."""
        shares = [self._share(child) if child.leaves & self._active else None for child in parent.children]
        least = min(share for share in shares if share is not None)
        # Children of equal share are summed first: integers are far quicker than fractions.
        sums: dict[int | Fraction, Standing] = {}
        for child, share in zip(parent.children, shares, strict=True):
            own = sums.setdefault(least if share is None else share, {})
            for resource, amount in self._standing(child).items():
                own[resource] = own.get(resource, 0) + amount
        total = sums.pop(least)
        for share, own in sums.items():
            scale = Fraction(least, share)
            for resource, amount in own.items():
                total[resource] = total.get(resource, 0) + amount * scale
        return total


def neediest(tenancy: Tenancy, account: Account, leaves: int) -> Iterator[Account]:
    """These leaves, from the branches with the least weighted share."""
    if not account.children:
        yield account
    for child in tenancy.poorest_first(account):
        if child.leaves & leaves:
            yield from neediest(tenancy, child, leaves)


def richest(tenancy: Tenancy, account: Account) -> Iterator[Account]:
    """The leaves that keep anything, from the branches with the most weighted share."""
    if account.gangs:
        yield account
    for child in reversed(tenancy.poorest_first(account)):
        if child.kept:
            yield from richest(tenancy, child)
