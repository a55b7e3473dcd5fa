"""Where very many gangs could yield, picks the few racks whose gangs are worth pricing."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter

from spanloom_gateway.core.fairness.roster import Kind
from spanloom_gateway.core.job import Attempt
from spanloom_gateway.core.placement.variants import Site
from spanloom_gateway.core.preemption.eligibility import Debts, Yield
from spanloom_gateway.core.preemption.orders import Scope, domain_of
from spanloom_gateway.core.preemption.pricing import Pricing
from spanloom_gateway.core.state import RegionState
from spanloom_gateway.core.topology.node import CLOSED, Leaf, Node

ENOUGH_TO_PRICE = 512  # gangs; among fewer, a shortlist would save little
# Each cluster gives at least this many gangs, with this many times the GPUs that the job needs.
_FEWEST_GANGS = 64
_TIMES_NEEDED = 1.25

_Costs = dict[Kind, tuple[float, ...]]


def shortlist(state: RegionState, debts: Debts, scopes: list[Scope], pricing: Pricing) -> list[Yield]:
    """From the most promising clusters, until one would do alone and there are enough to choose from."""
    pools = _pools(state, debts, scopes, pricing)
    unstarted = [gang for gang in state.attempts.values() if gang.run is None and gang.is_kept]
    found: set[Attempt] = set()
    for scope, costs in pools:
        gangs, gpus = _with_neighbours(state, debts, _cheapest_first(state, costs, unstarted), scope)
        found.update(gangs)
        if len(found) >= ENOUGH_TO_PRICE and len(scope.sites) == 1 and gpus >= scope.gpus:
            break
    return debts.among(found)


def _pools(
    state: RegionState, debts: Debts, scopes: list[Scope], pricing: Pricing
) -> list[tuple[Scope, _Costs]]:
    """For each cluster and model that the job could use, what a GPU from each kind of gang would cost."""
    kinds: dict[tuple[str, str], list[Kind]] = defaultdict(list)
    for kind in state.tenancy.roster.by_kind:
        if debts.may_include(kind.tenant):
            kinds[kind.pool].append(kind)
    pools = []
    for (cluster, model), own in sorted(kinds.items()):
        usable = (each for each in scopes if cluster in each.sites and each.variant.model in (model, ""))
        if scope := next(usable, None):
            pools.append((scope, {kind: _cost(kind, scope, pricing) for kind in own}))
    return sorted(pools, key=lambda pool: _promise(*pool))


def _cost(kind: Kind, scope: Scope, pricing: Pricing) -> tuple[float, ...]:
    too_large = kind.gpus if kind.gpus > scope.least_short else 0
    return (not kind.can_shrink, too_large, *pricing.dearness(kind.tenant, kind.class_rank, kind.priority))


def _promise(scope: Scope, costs: _Costs) -> tuple[float, ...]:
    must_stop, *rest = min(costs.values())
    return (must_stop, scope.least_short, *rest)


def _cheapest_first(
    state: RegionState, costs: _Costs, unstarted: list[Attempt]
) -> Iterator[tuple[Attempt, Node]]:
    """Those with nothing to lose, and then by the cost of their kind and by the latest checkpoint."""
    cluster, _ = pool = next(iter(costs)).pool
    for gang in sorted(unstarted, key=attrgetter("gpus", "job.number")):
        if (holds := gang.footprint.nodes.get(cluster)) and holds.pool == pool:
            yield gang, holds.nodes[0]
    for _, alike in groupby(sorted(costs, key=costs.__getitem__), costs.__getitem__):
        homes: dict[Attempt, Node] = {}
        for kind in alike:
            homes |= state.tenancy.roster.by_kind[kind]
        for gang in sorted(homes, key=attrgetter("saved_s", "job.number"), reverse=True):
            yield gang, homes[gang]


def _with_neighbours(
    state: RegionState, debts: Debts, seeds: Iterator[tuple[Attempt, Node]], scope: Scope
) -> tuple[list[Attempt], int]:
    """Whole domains, and the GPUs that they owe: a small victim is of use only with its neighbours."""
    on_node = state.tenancy.roster.by_first_node
    seen: set[Node] = set()
    found, gpus = [], 0
    for seed, node in seeds:
        if node in seen or node.leaf is None or node.condition == CLOSED or not debts.of(seed):
            continue
        around = _domain_around(scope.sites[node.cluster], node.leaf)
        seen.update(around)
        for each in debts.among(gang for other in around for gang in on_node.get(other, ())):
            found.append(each.attempt)
            gpus += each.attempt.gpus - each.keeps_gpus
        if len(found) >= _FEWEST_GANGS and gpus >= _TIMES_NEEDED * scope.gpus:
            break
    return found, gpus


def _domain_around(site: Site, leaf: Leaf) -> list[Node]:
    if not site.min_depth:
        return leaf.nodes
    domain = domain_of(site, leaf)
    return [node for other in site.cluster.leaves if domain_of(site, other) == domain for node in other.nodes]
