"""Chooses the victims: the cheapest set whose removal lets the preemptor fit. The state is left as it was."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from operator import or_

from msgspec import Struct

from spanloom_gateway.core.decide.booking import Booking
from spanloom_gateway.core.decide.preemption.candidates import Preemptor, could_evict_back, stays_richer
from spanloom_gateway.core.decide.preemption.cost import Action, Cost, Victim, total_cost
from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.placement.options import options_for
from spanloom_gateway.core.placement.variants import Site, Variant
from spanloom_gateway.core.state.accounts import Account
from spanloom_gateway.core.state.tenancy import Tenancy
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.node import CLOSED, Leaf, Node

_MAX_SETS_COMPARED = 3

Book = Callable[[], Booking | None]  # places the preemptor on whatever is free now


class Scope(Struct, frozen=True):
    """Where the preemptor could run: one cluster or, if it may span, all of them; on one GPU model."""

    variant: Variant
    sites: dict[str, Site]
    gpus: int  # that the job needs
    min_shortfall: int  # of those, even if every free one could be used

    @property
    def worker_gpus(self) -> int:
        return self.gpus // self.variant.workers


class VictimSet(Struct, frozen=True):
    booking: Booking  # a place for the preemptor, once the victims have gone
    victims: list[Victim]
    cost: Cost


class _Order(Struct, frozen=True):
    """One order in which to remove victims from a scope."""

    scope: Scope
    victims: list[Victim]
    gains: dict[Victim, int]  # the GPUs that each frees in the scope
    estimate: Cost


def choose_victims(
    tenancy: Tenancy, preemptor: Preemptor, scopes: list[Scope], victims: list[Victim], book: Book
) -> VictimSet | None:
    """Tries orders by their estimated cost, until no later one promises less than the best so far."""
    orders = [order for scope in scopes for order in _orders(scope, victims, preemptor.account)]
    best, compared = None, 0
    hopeless: list[Scope] = []
    for order in sorted(orders, key=lambda order: order.estimate):
        if best is not None and (best.cost <= order.estimate or compared == _MAX_SETS_COMPARED):
            break
        if any(scope is order.scope for scope in hopeless):
            continue
        if (found := _Removal(tenancy, preemptor, order, book).run()) is not None:
            compared += 1
            best = found if best is None or found.cost < best.cost else best
        elif not any(victim.for_fair_share for victim in order.victims):
            hopeless.append(order.scope)  # they were all removed, so their order was not the trouble
    return best


class _Removal:
    """Removes victims in one order until the preemptor fits, and then puts back those that can stay."""

    def __init__(self, tenancy: Tenancy, preemptor: Preemptor, order: _Order, book: Book) -> None:
        self._tenancy = tenancy
        self._preemptor = preemptor
        self._order = order
        self._book = book
        self._removed: dict[Victim, None] = {}
        # Accounts matter only to ceilings and fair share, and are the larger part of the work.
        self._updates_accounts = preemptor.account.has_ceiling or any(
            victim.for_fair_share for victim in order.victims
        )

    def run(self) -> VictimSet | None:
        try:
            if (booking := self._remove_until_it_fits()) is None:
                return None
            booking = self._reprieve(booking)
            if any(map(self._could_evict_back, self._removed)):
                return None
            return VictimSet(booking, list(self._removed), total_cost(self._removed))
        finally:
            self._put_back(list(self._removed))

    def _remove_until_it_fits(self) -> Booking | None:
        order, freed = self._order, 0
        for victim in order.victims:
            if victim.for_fair_share and not stays_richer(self._tenancy, self._preemptor, victim.account):
                continue
            self._remove(victim)
            freed += order.gains.get(victim, 0)
            if freed >= order.scope.min_shortfall and (booking := self._book()):
                return booking
        return None

    def _reprieve(self, booking: Booking) -> Booking:
        """Puts back each victim that the preemptor can do without, the costliest first."""
        gains = self._order.gains
        if not self._preemptor.account.has_ceiling:  # or one that is far away may still be needed
            nodes, links = booking.footprint.all_nodes(), booking.footprint.links.mbps.keys()
            self._put_back([victim for victim in self._removed if not victim.footprint.touches(nodes, links)])
        spare = sum(gains.get(victim, 0) for victim in self._removed) - self._order.scope.min_shortfall
        for victim in sorted(self._removed, key=lambda victim: victim.cost, reverse=True):
            if (gain := gains.get(victim, 0)) <= spare:
                self._put_back([victim])
                if without := self._book():
                    booking, spare = without, spare - gain
                else:
                    self._remove(victim)
        return booking

    def _could_evict_back(self, victim: Victim) -> bool:
        return (
            victim.for_fair_share
            and victim.action is Action.STOP  # a gang that only shrinks evicts nobody in order to grow
            and could_evict_back(self._tenancy, self._preemptor, victim.account, victim.charge)
        )

    def _remove(self, victim: Victim) -> None:
        self._removed[victim] = None
        victim.footprint.release()
        self._charge(victim, -1)

    def _put_back(self, victims: Iterable[Victim]) -> None:
        for victim in victims:
            del self._removed[victim]
            victim.footprint.take()
            self._charge(victim, 1)

    def _charge(self, victim: Victim, times: int) -> None:
        if self._updates_accounts:
            victim.account.charge(victim.charge, times)
            victim.account.add_active(victim.charge, times)


def scopes_of(federation: Federation, demand: Demand) -> list[Scope]:
    options = federation.cached(options_for, demand)
    places = [(variant, [site]) for variant in options.local for site in variant.sites]
    places += [(variant, variant.sites) for variant in options.spanning]
    scopes = []
    for variant, all_sites in places:
        if sites := {
            site.cluster.name: site for site in all_sites if site.cluster.name not in federation.silent
        }:
            gpus = variant.workers * all_sites[0].shape.gpus
            free = sum(federation.unbooked_gpus(cluster, variant.model) for cluster in sites)
            scopes.append(Scope(variant, sites, gpus, gpus - free))
    return scopes


def _orders(scope: Scope, victims: list[Victim], account: Account) -> Iterator[_Order]:
    """Yields the orders worth trying. Each has every victim that could help, so it fails only if all do."""
    useful = _useful_nodes(scope, victims)
    gains = {
        victim: victim.gpus if len(victim.footprint.nodes) == 1 else victim.footprint.gpus_in(scope.sites)
        for victim in useful
    }
    if sum(gains.values()) < scope.min_shortfall:
        return
    worker_gpus = scope.worker_gpus
    usable = sum(site.cluster.capacity(site.shape_with_throttled).total for site in scope.sites.values())
    shortfall = max(scope.gpus - usable * worker_gpus, 1)
    domains = {
        victim: (node.cluster, domain_of(scope.sites[node.cluster], node.leaf))
        for victim, node in useful.items()
        if node.leaf
    }
    rank = _rank_domains(domains, gains, shortfall)

    def size_then_cost(victim: Victim) -> tuple[object, ...]:
        node = useful[victim]
        # A small victim is of use only with its neighbours, if the worker needs their GPUs too.
        gpus = max(victim.attempt.gpus, worker_gpus - node.free_gpus.bit_count() % (worker_gpus or 1))
        if gpus > victim.gpus:
            return (victim.action, gpus, rank[domains[victim]], (), node.name, victim.cost)
        return (victim.action, gpus, rank[domains[victim]], victim.cost, node.name, ())

    smallest_first = sorted(useful, key=size_then_cost)
    indirect = sorted(_indirect_victims(scope, victims, useful, account), key=lambda victim: victim.cost)
    largest_first = _largest_that_fit_first(smallest_first, gains, shortfall)
    for order in [smallest_first] if largest_first == smallest_first else [smallest_first, largest_first]:
        yield _Order(scope, order + indirect, gains, _estimate(order, gains, shortfall))


def _useful_nodes(scope: Scope, victims: list[Victim]) -> dict[Victim, Node]:
    """Returns, for each victim on a node where a worker could then run, the first such node."""
    model, freeable = scope.variant.model, defaultdict[Node, int](int)
    present = [
        (victim, victim.footprint.nodes[cluster])
        for cluster in scope.sites
        for victim in victims
        if cluster in victim.footprint.nodes
    ]
    for _, allocation in present:
        for node, gpus in zip(allocation.nodes, allocation.gpus, strict=True):
            freeable[node] |= gpus
    worker_gpus = scope.worker_gpus
    feasible = {
        node
        for node, gpus in freeable.items()
        if (gpus | node.free_gpus).bit_count() >= worker_gpus
        and node.condition != CLOSED
        and node.leaf is not None
        and (not model or node.type.profile.model == model)
    }
    useful: dict[Victim, Node] = {}
    for victim, allocation in present:
        for node in allocation.nodes:
            if node in feasible:
                useful.setdefault(victim, node)
                break
    return useful


def domain_of(site: Site, leaf: Leaf) -> int:
    """Returns the domain that victims should be gathered in: that of a hard bound, or else the leaf."""
    domain = leaf.index
    for level in site.capacity(False).tree.levels[: site.min_depth : -1] if site.min_depth else ():
        domain = level.parents[domain]
    return domain


def _rank_domains(
    domains: dict[Victim, tuple[str, int]], gains: dict[Victim, int], shortfall: int
) -> dict[tuple[str, int], int]:
    """Ranks domains by how much of the shortfall they can free, and then by what that costs."""
    by_domain: dict[tuple[str, int], list[Victim]] = defaultdict(list)
    for victim in sorted(domains, key=lambda victim: victim.cost):
        by_domain[domains[victim]].append(victim)
    keys = {
        domain: (
            -min(sum(map(gains.__getitem__, victims)), shortfall),
            _estimate(victims, gains, shortfall),
            domain,
        )
        for domain, victims in by_domain.items()
    }
    return {domain: at for at, domain in enumerate(sorted(keys, key=keys.__getitem__))}


def _largest_that_fit_first(order: list[Victim], gains: dict[Victim, int], shortfall: int) -> list[Victim]:
    """Prefers fewer, larger victims that overshoot less: one job of 32 GPUs, and not two of 24."""
    chosen: dict[Victim, None] = {}
    for victim in sorted(order, key=lambda victim: (victim.action, -gains[victim])):
        if (victim.action <= Action.SHRINK and shortfall > 0) or 0 < gains[victim] <= shortfall:
            chosen[victim] = None
            shortfall -= gains[victim]
    return [*chosen, *(victim for victim in order if victim not in chosen)]


def _estimate(order: list[Victim], gains: dict[Victim, int], shortfall: int) -> Cost:
    """Returns the cost of the first victims that together free the shortfall."""
    for count, victim in enumerate(order, 1):
        shortfall -= gains[victim]
        if shortfall <= 0:
            return total_cost(order[:count])
    return total_cost(order)


def _indirect_victims(
    scope: Scope, victims: list[Victim], useful: dict[Victim, Node], account: Account
) -> list[Victim]:
    """Returns those that free no node, but spine bandwidth, or room under a ceiling that the two share."""
    spans = len(scope.sites) > 1
    under_ceiling = reduce(or_, (branch.leaves for branch in account.lineage if branch.ceiling), 0)
    return [
        victim
        for victim in (victims if spans or under_ceiling else ())
        if victim not in useful
        and ((spans and victim.footprint.links.mbps) or victim.account.leaves & under_ceiling)
    ]
