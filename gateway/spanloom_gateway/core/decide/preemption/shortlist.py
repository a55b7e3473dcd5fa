"""Where there are very many candidates, picks the few racks whose gangs are worth pricing."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter

from spanloom_gateway.core.decide.preemption.candidates import Candidate, Candidates
from spanloom_gateway.core.decide.preemption.cost import Cost, Pricing
from spanloom_gateway.core.decide.preemption.victims import Scope, domain_of
from spanloom_gateway.core.placement.variants import Site
from spanloom_gateway.core.state.job import Attempt
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.tenancy import GangKey
from spanloom_gateway.core.topology.node import CLOSED, Leaf, Node

SHORTLIST_ABOVE = 512  # candidates; among fewer, a shortlist would save little
# Each cluster gives at least this many gangs, with this many times the GPUs that the job needs.
_MIN_GANGS = 64
_TIMES_NEEDED = 1.25

_Costs = dict[GangKey, Cost]


def shortlist(
    state: RegionState, candidates: Candidates, scopes: list[Scope], pricing: Pricing
) -> list[Candidate]:
    """Takes from the most promising clusters, until one would do alone and there is enough choice."""
    unstarted = [gang for gang in state.attempts.values() if gang.run is None and gang.is_active]
    found: set[Attempt] = set()
    for scope, costs in _pools(state, candidates, scopes, pricing):
        gangs, gpus = _with_neighbours(state, candidates, _cheapest_first(state, costs, unstarted), scope)
        found.update(gangs)
        if len(found) >= SHORTLIST_ABOVE and len(scope.sites) == 1 and gpus >= scope.gpus:
            break
    return candidates.among(found)


def _pools(
    state: RegionState, candidates: Candidates, scopes: list[Scope], pricing: Pricing
) -> list[tuple[Scope, _Costs]]:
    """Returns what a GPU of each sort of gang costs, for each cluster and model that the job could use."""
    by_pool: dict[tuple[str, str], list[GangKey]] = defaultdict(list)
    for key in state.tenancy.gang_index.by_key:
        if candidates.may_include(key.tenant):
            by_pool[key.pool].append(key)
    pools = []
    for (cluster, model), keys in sorted(by_pool.items()):
        usable = (scope for scope in scopes if cluster in scope.sites and scope.variant.model in (model, ""))
        if scope := next(usable, None):
            pools.append((scope, {key: _cost(key, scope, pricing) for key in keys}))
    return sorted(pools, key=lambda pool: _best_case(*pool))


def _cost(key: GangKey, scope: Scope, pricing: Pricing) -> Cost:
    too_large = key.gpus if key.gpus > scope.min_shortfall else 0
    return (not key.can_shrink, too_large, *pricing.per_gpu(key.tenant, key.class_rank, key.priority))


def _best_case(scope: Scope, costs: _Costs) -> Cost:
    must_stop, *rest = min(costs.values())
    return (must_stop, scope.min_shortfall, *rest)


def _cheapest_first(
    state: RegionState, costs: _Costs, unstarted: list[Attempt]
) -> Iterator[tuple[Attempt, Node]]:
    """Yields the gangs with nothing to lose, and then the rest by cost and by the latest checkpoint."""
    cluster, _ = pool = next(iter(costs)).pool
    for gang in sorted(unstarted, key=attrgetter("gpus", "job.number")):
        if (allocation := gang.footprint.nodes.get(cluster)) and allocation.pool == pool:
            yield gang, allocation.nodes[0]
    for _, keys in groupby(sorted(costs, key=costs.__getitem__), costs.__getitem__):
        first_nodes: dict[Attempt, Node] = {}
        for key in keys:
            first_nodes |= state.tenancy.gang_index.by_key[key]
        for gang in sorted(first_nodes, key=attrgetter("saved_s", "job.number"), reverse=True):
            yield gang, first_nodes[gang]


def _with_neighbours(
    state: RegionState, candidates: Candidates, seeds: Iterator[tuple[Attempt, Node]], scope: Scope
) -> tuple[list[Attempt], int]:
    """Returns whole domains of candidates and their GPUs: a small victim helps only with its neighbours."""
    on_node = state.tenancy.gang_index.by_first_node
    seen: set[Node] = set()
    found, gpus = [], 0
    for seed, node in seeds:
        if node in seen or node.leaf is None or node.condition == CLOSED or not candidates.of(seed):
            continue
        around = _domain_around(scope.sites[node.cluster], node.leaf)
        seen.update(around)
        for candidate in candidates.among(gang for other in around for gang in on_node.get(other, ())):
            found.append(candidate.attempt)
            gpus += candidate.attempt.gpus - candidate.protected_gpus
        if len(found) >= _MIN_GANGS and gpus >= _TIMES_NEEDED * scope.gpus:
            break
    return found, gpus


def _domain_around(site: Site, leaf: Leaf) -> list[Node]:
    if not site.min_depth:
        return leaf.nodes
    domain = domain_of(site, leaf)
    return [node for other in site.cluster.leaves if domain_of(site, other) == domain for node in other.nodes]
