"""Chooses the victims: the cheapest set whose removal lets the preemptor fit. The state is left as it was."""

from collections.abc import Callable, Iterable, Iterator
from heapq import merge
from itertools import chain
from operator import itemgetter

from msgspec import Struct

from spanloom_gateway.core.decide.booking import Booking
from spanloom_gateway.core.decide.preemption.candidates import Right
from spanloom_gateway.core.decide.preemption.fair_share import could_evict_back, stays_richer
from spanloom_gateway.core.decide.preemption.order import Scope, VictimOrder, orders_of
from spanloom_gateway.core.decide.preemption.price import (
    IDLE_S,
    LOWEST_TIER,
    NODE_GPUS,
    Action,
    Pricing,
    Tier,
    Victim,
    idle_gpus,
)
from spanloom_gateway.core.state.floors import is_within_floor
from spanloom_gateway.core.topology.footprint import release_all, take_all

_MAX_SETS_COMPARED = 8
# Once this many gangs are priced, another order is tried only if it promises to be this much cheaper.
_MANY_GANGS, _MUCH_CHEAPER = 512, 0.5

Book = Callable[[], Booking | None]  # places the preemptor on whatever is free now


class VictimSet(Struct, frozen=True):
    scope: Scope
    booking: Booking  # a place for the preemptor, once the victims have gone
    victims: list[Victim]
    taken_gpus: int  # how many of theirs it needs
    cost: tuple[Tier, int, float, int]  # the highest tier, the price, their tenants' poverty, and the jobs


def choose_victims(pricing: Pricing, scopes: list[Scope], book: Book) -> VictimSet | None:
    """Tries the scopes that have enough to evict, until no later one promises less than the best so far."""
    hopeful = [scope for scope in scopes if pricing.candidates.gpus_in(scope.holds) >= scope.min_shortfall]
    best, compared = None, 0
    for (tier, price), order in merge(*(orders_of(pricing, scope) for scope in hopeful), key=itemgetter(0)):
        margin = _MUCH_CHEAPER if len(pricing.priced) > _MANY_GANGS else 1
        if best and (compared >= _MAX_SETS_COMPARED or (tier, price) > (best.cost[0], best.cost[1] * margin)):
            break
        shortfall = order.shortfall
        # By price and, if that leaves GPUs idle, by size: one job of 32 is better than two of 24.
        for prefers_large in (False, True):
            order.shortfall, order.prefers_large = shortfall, prefers_large
            found = remove_until_it_fits(pricing, order, chain(order, _far_victims(pricing, order)), book)
            if found and (best is None or found.cost < best.cost):
                best = found
            compared += found is not None
            if not (found and found.victims[1:] and idle_gpus(found.victims, found.taken_gpus)):
                break
    return best


def _far_victims(pricing: Pricing, order: VictimOrder) -> Iterator[list[Victim]]:
    """Yields those that may free no node, but spine bandwidth, or room under a ceiling that the two share.

    For an unequal gang, any victim in its clusters may free room for its smaller workers.
    """
    beside = order.scope.sites if order.scope.other_gpus is not None else {}
    spans, account = len(order.scope.sites) > 1, pricing.candidates.preemptor.account
    capped = {branch for branch in account.lineage if branch.ceiling}
    found = [
        victim
        for key, gangs in (pricing.candidates.groups if spans or capped or beside else ())
        for gang in gangs
        if key.pool[0] in beside
        or (spans and gang.footprint.links.mbps)
        or not capped.isdisjoint(pricing.state.accounts[key.tenant].lineage)
        for victim in pricing.victims(gang)
    ]
    yield from ([victim] for victim in sorted(found, key=_expense))


def _expense(victim: Victim) -> tuple[Tier, float, int]:
    return (victim.tier, victim.price, -victim.attempt.job.number)


def remove_until_it_fits(
    pricing: Pricing, order: VictimOrder, bundles: Iterable[list[Victim]], book: Book
) -> VictimSet | None:
    """Removes victims until the preemptor fits, and then puts back those that can stay."""
    removal = _Removal(pricing)
    try:
        if (booking := removal.remove(order, bundles, book)) is None:
            return None
        booking, victims = removal.reprieve(order.scope, booking, book), list(removal.removed)
        if any(map(removal.could_evict_back, victims)):
            return None
    finally:
        removal.put_back(list(removal.removed))
    nodes = booking.footprint.all_nodes()
    needed = order.scope.gpus + (order.scope.other_gpus or 0)
    taken = max(needed - sum([node.free_gpus.bit_count() for node in nodes]), 0) or needed
    prices = {victim.attempt: victim.price for victim in victims}
    price = round(sum(prices.values()) + idle_gpus(victims, taken) * IDLE_S)
    share = sum([pricing.share(victim.account) * victim.gpus for victim in victims])
    tier = max([victim.tier for victim in victims], default=LOWEST_TIER)
    return VictimSet(order.scope, booking, victims, taken, (tier, price, -share, len(prices)))


class _Removal:
    def __init__(self, pricing: Pricing) -> None:
        self.removed: dict[Victim, int] = {}  # with the GPUs that each frees in the scope
        self._booked: dict[Victim, None] = {}  # those of them whose hardware need not be freed yet
        self._pricing = pricing
        self._tenancy = pricing.state.tenancy
        self._preemptor = pricing.candidates.preemptor
        # Accounts matter only to ceilings and fair share, and are the larger part of the work.
        self._updates_accounts = self._preemptor.account.has_ceiling or pricing.candidates.has_peers

    def remove(self, order: VictimOrder, bundles: Iterable[list[Victim]], book: Book) -> Booking | None:
        priced, sites, lacking = self._pricing.priced, order.scope.sites, order.scope.min_shortfall
        for bundle in bundles:
            before = len(self.removed)
            for victim in bundle:
                if victim not in self.removed and priced[victim.attempt] and self._is_fair(victim):
                    gain = victim.footprint.gpus_in(sites)
                    self._remove(victim, gain)
                    lacking -= gain
                    order.shortfall -= gain
            if lacking <= 0 and len(self.removed) > before:
                self._free_hardware()
                if booking := book():
                    return booking
        return None

    def _is_fair(self, victim: Victim) -> bool:
        """A branch gives only while it stays the richer. Of far smaller jobs, it need only have been so."""
        if victim.right is not Right.FAIR_SHARE:
            return True
        if self._is_comparable(victim):
            return stays_richer(self._tenancy, self._preemptor, victim.account)
        _, theirs = self._preemptor.account.competing_branches(victim.account)
        return not is_within_floor(theirs, self._preemptor.charge)

    def could_evict_back(self, victim: Victim) -> bool:
        """A gang that only shrinks cannot, since it evicts nobody in order to grow."""
        is_peer = (
            victim.right is Right.FAIR_SHARE and victim.action is Action.STOP and self._is_comparable(victim)
        )
        return is_peer and could_evict_back(self._tenancy, self._preemptor, victim.account, victim.charge)

    def _is_comparable(self, victim: Victim) -> bool:
        """Whether stopping the preemptor for the victim would pay within `unsaved_protection_s`."""
        cap_s = self._pricing.state.config.policy.unsaved_protection_s
        gpus = max(victim.attempt.gpus, NODE_GPUS)
        return (self._preemptor.gpus - gpus) * min(IDLE_S, cap_s) <= gpus * cap_s

    def reprieve(self, scope: Scope, booking: Booking, book: Book) -> Booking:
        """Puts back each victim that the preemptor can do without, the costliest first."""
        spare = sum(self.removed.values()) - scope.min_shortfall
        if spare and not self._preemptor.account.has_ceiling:  # or one that is far away may still be needed
            nodes, links = booking.footprint.all_nodes(), booking.footprint.links.mbps.keys()
            self.put_back([victim for victim in self.removed if not victim.footprint.touches(nodes, links)])
            spare = sum(self.removed.values()) - scope.min_shortfall
        small = [victim for victim, gain in self.removed.items() if gain <= spare]
        for victim in sorted(small, key=_expense, reverse=True):
            if (gain := self.removed[victim]) <= spare:
                self.put_back([victim])
                if without := book():
                    booking, spare = without, spare - gain
                else:
                    self._remove(victim, gain)
                    self._free_hardware()
        return booking

    def _remove(self, victim: Victim, gain: int) -> None:
        self.removed[victim] = gain
        self._booked[victim] = None
        if self._updates_accounts:
            _charge(victim, -1)

    def _free_hardware(self) -> None:
        release_all([victim.footprint for victim in self._booked])
        self._booked.clear()

    def put_back(self, victims: list[Victim]) -> None:
        take_all([victim.footprint for victim in victims if self._booked.pop(victim, True)])
        for victim in victims:
            del self.removed[victim]
            if self._updates_accounts:
                _charge(victim, 1)


def _charge(victim: Victim, times: int) -> None:
    victim.account.charge(victim.charge, times)
    victim.account.add_active(victim.charge, times)
