"""Finds a placement and the victims that make room for it. The state is left as it was."""

from collections.abc import Callable, Iterable

from msgspec import Struct

from spanloom_gateway.core.booking import Booking
from spanloom_gateway.core.fairness.tenancy import Tenancy
from spanloom_gateway.core.preemption.claimant import Claimant
from spanloom_gateway.core.preemption.fair_share import could_evict_back, leaves_it_richer
from spanloom_gateway.core.preemption.orders import Order, Scope, orders_for
from spanloom_gateway.core.preemption.victims import Fate, Loss, Victim, total_loss

_MAX_CLEARINGS_COMPARED = 3

Book = Callable[[], Booking | None]  # places the claimant on whatever is free just now


class Clearing(Struct, frozen=True):
    booking: Booking
    victims: list[Victim]
    loss: Loss


def find_clearing(
    tenancy: Tenancy, claimant: Claimant, scopes: list[Scope], victims: list[Victim], book: Book
) -> Clearing | None:
    """Tries orders by their estimated loss, until no later one promises less than the best so far."""
    orders = [order for scope in scopes for order in orders_for(scope, victims, claimant.account)]
    best, compared = None, 0
    hopeless: list[Scope] = []
    for order in sorted(orders, key=lambda order: order.estimate):
        if best is not None and (best.loss <= order.estimate or compared == _MAX_CLEARINGS_COMPARED):
            break
        if any(scope is order.scope for scope in hopeless):
            continue
        with _Absence(tenancy, claimant) as absence:
            clearing = absence.clear(order, book)
        if clearing is not None:
            compared += 1
            best = clearing if best is None or clearing.loss < best.loss else best
        elif not any(victim.for_fair_share for victim in order.victims):
            hopeless.append(order.scope)  # they were all taken, so their order was not the trouble
    return best


class _Absence:
    """The victims that are, for the moment, taken off the books."""

    def __init__(self, tenancy: Tenancy, claimant: Claimant) -> None:
        self._tenancy = tenancy
        self._claimant = claimant
        self._gone: dict[Victim, None] = {}
        self._counts_tenants = False

    def __enter__(self) -> "_Absence":
        return self

    def __exit__(self, *_: object) -> None:
        self._restore(list(self._gone))

    def clear(self, order: Order, book: Book) -> Clearing | None:
        # Accounts matter only to ceilings and fair share, and are the larger part of the work.
        self._counts_tenants = self._claimant.account.has_ceiling or any(
            each.for_fair_share for each in order.victims
        )
        booking = self._take_until_it_fits(order, book)
        if booking is None:
            return None
        if not self._claimant.account.has_ceiling:  # or one that is far away may still be needed
            nodes, links = booking.footprint.all_nodes(), booking.footprint.links.mbps.keys()
            self._restore([victim for victim in self._gone if not victim.footprint.touches(nodes, links)])
        spare = sum(order.gains.get(victim, 0) for victim in self._gone) - order.scope.least_short
        for victim in sorted(self._gone, key=lambda victim: victim.loss, reverse=True):
            if (gain := order.gains.get(victim, 0)) <= spare:
                self._restore([victim])
                if without := book():
                    booking, spare = without, spare - gain
                else:
                    self._remove(victim)
        if any(self._could_evict_back(victim) for victim in self._gone):
            return None
        return Clearing(booking, list(self._gone), total_loss(self._gone))

    def _take_until_it_fits(self, order: Order, book: Book) -> Booking | None:
        freed = 0
        for victim in order.victims:
            if victim.for_fair_share and not leaves_it_richer(self._tenancy, self._claimant, victim.account):
                continue
            self._remove(victim)
            freed += order.gains.get(victim, 0)
            if freed >= order.scope.least_short and (booking := book()):
                return booking
        return None

    def _could_evict_back(self, victim: Victim) -> bool:
        """A gang that only shrinks evicts nobody in order to grow."""
        return (
            victim.for_fair_share
            and victim.fate is Fate.STOP
            and could_evict_back(self._tenancy, self._claimant, victim.account, victim.charge)
        )

    def _remove(self, victim: Victim) -> None:
        self._gone[victim] = None
        victim.footprint.release()
        self._count(victim, -1)

    def _restore(self, victims: Iterable[Victim]) -> None:
        for victim in victims:
            del self._gone[victim]
            victim.footprint.take()
            self._count(victim, 1)

    def _count(self, victim: Victim, times: int) -> None:
        if self._counts_tenants:
            victim.account.charge(victim.charge, times)
            victim.account.keep(victim.charge, times)
