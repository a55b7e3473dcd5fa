"""The order in which to try victims: by tier, then by the price of each GPU that a worker could use."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from heapq import heappop, heappush, merge, nsmallest
from itertools import count
from operator import attrgetter

from msgspec import Struct

from spanloom_gateway.core import effort
from spanloom_gateway.core.decide.preemption.price import LOWEST_TIER, Pricing, Tier, Victim
from spanloom_gateway.core.decide.spreading import Spread
from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.placement.options import options_for
from spanloom_gateway.core.placement.variants import Site, Variant
from spanloom_gateway.core.state.job import Attempt
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.node import CLOSED, Leaf, Node

_MAX_PARTLY_FREE = 64  # nodes, looked at for each order
_GANGS_SORTED_PER_STEP = 64
_LEAST_AT_RISK = attrgetter("unsaved_since_s", "job.number")

Bound = tuple[Tier, int]  # a tier, and the price of one GPU
_Key = tuple[Bound, float, tuple[int, ...], int, int]
_Bundle = list[tuple[Victim, int]]  # victims that together free a worker's room on a node, with their GPUs


class Scope(Struct, frozen=True):
    """Where the preemptor could run: one cluster or, if it may span, all of them; on one GPU model."""

    variant: Variant
    sites: dict[str, Site]
    gpus: int  # that the job needs
    min_shortfall: int  # of those, even if every free one could be used
    other_gpus: int | None = None  # of an unequal gang's other groups; the fields above are its first's

    @property
    def worker_gpus(self) -> int:
        return self.gpus // self.variant.workers

    def holds(self, pool: tuple[str, str]) -> bool:
        return pool[0] in self.sites and (self.variant.model in (pool[1], "") or not pool[1])


def scopes_of(federation: Federation, demand: Demand) -> list[Scope]:
    options = federation.cached(options_for, demand)
    places = [(variant, [site]) for variant in options.local for site in variant.sites]
    places += [(variant, variant.sites) for variant in options.spanning]
    scopes = []
    for variant, all_sites in places:
        sites = {site.cluster.name: site for site in all_sites if site.cluster.name not in federation.silent}
        if sites:
            gpus = variant.workers * all_sites[0].shape.gpus
            free = sum(federation.unbooked_gpus(cluster, variant.model) for cluster in sites)
            others = max(demand.gpus - gpus, 0) if len(options.groups) > 1 else None
            scopes.append(Scope(variant, sites, gpus, gpus - free, others))
    return scopes


def cheapest_gangs(pricing: Pricing, scope: Scope, wanted: int) -> Iterator[tuple[Bound, Victim]]:
    """Yields the scope's candidates, the cheapest first. It prices only as far as it is read."""

    def in_order(gangs: Collection[Attempt]) -> Iterator[tuple[Bound, Victim]]:
        effort.spend(len(gangs) // _GANGS_SORTED_PER_STEP)
        for gang in sorted(gangs, key=_LEAST_AT_RISK, reverse=True):
            for victim in pricing.victims(gang)[:1]:
                yield (victim.tier, round(victim.rate(wanted))), victim
            if gang in pricing.too_early and not pricing.priced[gang]:  # the rest have more to lose
                return

    groups = (in_order(gangs) for key, gangs in pricing.candidates.groups if scope.holds(key.pool))
    return merge(
        *groups, key=lambda seed: (seed[0], -pricing.share(seed[1].account), -seed[1].attempt.job.number)
    )


class VictimOrder:
    """Yields the victims of one scope, or of one domain of it.

    A small victim is of use only with its neighbours, so victims are bundled by node. Racks are opened in the
    order of their cheapest gangs, and only for as long as one of them might have a better bundle.
    """

    def __init__(
        self, pricing: Pricing, scope: Scope, domain: list[Leaf] | None = None, spread: Spread | None = None
    ) -> None:
        self.scope = scope
        self.prefers_large = False  # whether size goes before price, which can leave fewer GPUs idle
        self._pricing = pricing
        self._domain = domain
        self._spread = spread
        self._heap: list[tuple[_Key, int, _Bundle, Node, int]] = []
        self._opened: set[Node] = set()
        self._numbers = count()
        site = next(iter(scope.sites.values()))
        is_one_node = site.min_depth == len(site.capacity(True).slots)
        self._unit = scope.gpus if is_one_node else scope.worker_gpus
        if domain is None:
            usable = sum(site.capacity(True).total for site in scope.sites.values()) * scope.worker_gpus
        else:
            free = (
                node.free_gpus.bit_count() for leaf in domain for node in leaf.nodes if self._could_host(node)
            )
            usable = sum(gpus - gpus % (self._unit or 1) for gpus in free)
        self.shortfall = scope.gpus - usable * (not is_one_node)  # the caller counts it down

    @property
    def wanted(self) -> int:
        return max(self.shortfall, self._unit, 1)

    def __iter__(self) -> Iterator[list[Victim]]:
        self._heap, self._opened = [], set()
        if self._domain is None and not self._pricing.looks_ahead:
            self._open(self._partly_free_nodes())
            for bound, victim in cheapest_gangs(self._pricing, self.scope, self.wanted):
                # Replicas are spread over all the racks that cost the same.
                yield from self._pop_while(bound.__gt__ if self._spread else bound.__ge__)
                self._open(self._nodes_around(victim))
        else:
            everywhere = [leaf for site in self.scope.sites.values() for leaf in site.cluster.leaves]
            self._open(
                node for leaf in (everywhere if self._domain is None else self._domain) for node in leaf.nodes
            )
        yield from self._pop_while(lambda _: True)

    def _pop_while(self, is_cheap: Callable[[Bound], bool]) -> Iterator[list[Victim]]:
        heap = self._heap
        while heap and is_cheap(heap[0][0][0]):
            key, number, bundle, node, gain = heappop(heap)
            # Fewer GPUs may be wanted by now, or its rack may have more replicas.
            if (now := self._key(bundle, node, gain)) > key:
                heappush(heap, (now, number, bundle, node, gain))
            else:
                yield [victim for victim, _ in bundle]

    def _key(self, bundle: _Bundle, node: Node, gain: int) -> _Key:
        wanted, last = self.wanted, bundle[-1][0]
        rate = round(sum([victim.rate(wanted) * (gpus or 1) for victim, gpus in bundle]) / (gain or 1))
        size = -last.gpus if last.gpus <= wanted else last.gpus
        crowding = self._spread.crowding_at(node) if self._spread else ()
        bound = (last.tier, size if self.prefers_large else rate)
        return (bound, -self._pricing.share(last.account), crowding, size, rate)

    def _could_host(self, node: Node) -> bool:
        if node.condition == CLOSED or not self.scope.holds((node.cluster, node.type.profile.model)):
            return False
        return not self.scope.sites[node.cluster].cluster.is_hidden(node)

    def _partly_free_nodes(self) -> list[Node]:
        """Their free GPUs make their bundles cheaper than any of the gangs in them."""
        found = [
            (-free, node.cluster, node.name, node)
            for site in (self.scope.sites.values() if self._unit > 1 else ())
            for leaf in site.cluster.leaves
            for availability, nodes in leaf.nodes_by_availability.items()
            if (free := availability[1].bit_count() % self._unit)
            for node in leaf.nodes
            if nodes >> node.position & 1
        ]
        return [node for *_, node in nsmallest(_MAX_PARTLY_FREE, found)]

    def _nodes_around(self, victim: Victim) -> Iterator[Node]:
        """A gang of several workers takes a rack at a time, so that it ends up in few."""
        for allocation in victim.attempt.footprint.nodes.values():
            for node in allocation.nodes:
                if node not in self._opened and node.leaf is not None:
                    yield from node.leaf.nodes if self.scope.variant.workers > 1 else (node,)

    def _open(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node not in self._opened:
                self._opened.add(node)
                effort.spend(1)
                for bundle, gain in self._bundles(node) if self._could_host(node) else ():
                    heappush(
                        self._heap, (self._key(bundle, node, gain), next(self._numbers), bundle, node, gain)
                    )

    def _bundles(self, node: Node) -> Iterator[tuple[_Bundle, int]]:
        """Yields the node's victims, cut into bundles, each with the GPUs that it makes usable."""
        pricing, unit, wanted = self._pricing, self._unit or 1, self.wanted
        present = [
            (victim, gpus)
            for gang, held in pricing.state.tenancy.gang_index.by_node.get(node, {}).items()
            for victim in pricing.victims(gang)
            if (gpus := held if victim.footprint is gang.footprint else _gpus_on(victim, node)) or not held
        ]
        present.sort(key=lambda entry: (entry[0].tier, entry[0].rate(wanted), -entry[0].attempt.job.number))
        free, bundle = node.free_gpus.bit_count(), []
        has_room, free = free >= self._unit, free % unit
        for entry in present:
            bundle.append(entry)
            free += entry[1]
            if free >= self._unit:
                yield bundle, free - free % unit
                has_room, free, bundle = True, free % unit, []
        if bundle and has_room:  # these may hold the CPUs or the memory that a worker needs
            yield bundle, 0


def _gpus_on(victim: Victim, node: Node) -> int:
    allocation = victim.footprint.nodes.get(node.cluster)
    return allocation.nodes.count(node) * allocation.gpus[0].bit_count() if allocation else 0


def orders_of(pricing: Pricing, scope: Scope) -> Iterator[tuple[Bound, VictimOrder]]:
    """Yields the scope's one order or, under a hard bound, one for each domain; the most promising first."""
    whole, site = VictimOrder(pricing, scope), next(iter(scope.sites.values()))
    tree, seeds = site.capacity(True).tree, cheapest_gangs(pricing, scope, whole.wanted)
    if not 0 < site.min_depth < len(tree.levels):
        (tier, rate), _ = next(seeds, ((LOWEST_TIER, 0), None))
        yield (tier, rate * whole.wanted), whole
        return
    domains: dict[int, list[Leaf]] = defaultdict(list)
    for leaf in site.cluster.leaves:
        domains[tree.domain_at(site.min_depth, leaf.index)].append(leaf)
    for (tier, rate), victim in seeds:
        for node in victim.attempt.footprint.nodes[site.cluster.name].nodes:
            if node.leaf and (leaves := domains.pop(tree.domain_at(site.min_depth, node.leaf.index), None)):
                order = VictimOrder(pricing, scope, leaves)
                yield (tier, rate * order.wanted), order
    if pricing.candidates.preemptor.account.has_ceiling:  # it may need only room under that
        yield (LOWEST_TIER, 0), VictimOrder(pricing, scope, [])
