"""The orders in which victims are worth trying, for each place where the claimant could run."""

from collections import defaultdict
from collections.abc import Iterator
from functools import reduce
from operator import or_

from msgspec import Struct

from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.fairness.accounts import Account
from spanloom_gateway.core.placement.options import options_for
from spanloom_gateway.core.placement.variants import Site, Variant
from spanloom_gateway.core.preemption.victims import Fate, Loss, Victim, total_loss
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.node import CLOSED, Leaf, Node


class Scope(Struct, frozen=True):
    """One cluster or, for a job that may span, all of them; on one model."""

    variant: Variant
    sites: dict[str, Site]
    gpus: int  # that the job needs
    least_short: int  # of those, even if every free one could be used

    @property
    def worker_gpus(self) -> int:
        return self.gpus // self.variant.workers


class Order(Struct, frozen=True):
    scope: Scope
    victims: list[Victim]
    gains: dict[Victim, int]  # the GPUs that each frees in the scope
    estimate: Loss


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


def orders_for(scope: Scope, victims: list[Victim], claimant: Account) -> Iterator[Order]:
    """Every victim that could matter is in each order, so that an order fails only if no set would do."""
    homes = _homes(scope, victims)
    gains = {
        victim: victim.gpus if len(victim.footprint.nodes) == 1 else victim.footprint.gpus_in(scope.sites)
        for victim in homes
    }
    if sum(gains.values()) < scope.least_short:
        return
    each = scope.worker_gpus
    usable = sum(site.cluster.capacity(site.shape_with_throttled).total for site in scope.sites.values())
    short = max(scope.gpus - usable * each, 1)
    domains = {
        victim: (node.cluster, domain_of(scope.sites[node.cluster], node.leaf))
        for victim, node in homes.items()
        if node.leaf
    }
    rank = _rank_domains(domains, gains, short)

    def cost(victim: Victim) -> tuple[object, ...]:
        node = homes[victim]
        # A small victim is of use only with its neighbours, if the worker needs their GPUs too.
        gpus = max(victim.attempt.gpus, each - node.free_gpus.bit_count() % (each or 1))
        if gpus > victim.gpus:
            return (victim.fate, gpus, rank[domains[victim]], (), node.name, victim.loss)
        return (victim.fate, gpus, rank[domains[victim]], victim.loss, node.name, ())

    smallest_first = sorted(homes, key=cost)
    bystanders = sorted(_bystanders(scope, victims, homes, claimant), key=lambda victim: victim.loss)
    largest_first = _largest_that_fit_first(smallest_first, gains, short)
    for order in [smallest_first] if largest_first == smallest_first else [smallest_first, largest_first]:
        yield Order(scope, order + bystanders, gains, _estimate(order, gains, short))


def _homes(scope: Scope, victims: list[Victim]) -> dict[Victim, Node]:
    """For each victim that is on a node where a worker could then run, the first such node."""
    model, freeable = scope.variant.model, defaultdict[Node, int](int)
    present = [
        (victim, victim.footprint.nodes[cluster])
        for cluster in scope.sites
        for victim in victims
        if cluster in victim.footprint.nodes
    ]
    for _, holds in present:
        for node, gpus in zip(holds.nodes, holds.gpus, strict=True):
            freeable[node] |= gpus
    each = scope.worker_gpus
    hopeful = {
        node
        for node, gpus in freeable.items()
        if (gpus | node.free_gpus).bit_count() >= each
        and node.condition != CLOSED
        and node.leaf is not None
        and (not model or node.type.profile.model == model)
    }
    homes: dict[Victim, Node] = {}
    for victim, holds in present:
        for node in holds.nodes:
            if node in hopeful:
                homes.setdefault(victim, node)
                break
    return homes


def domain_of(site: Site, leaf: Leaf) -> int:
    """The domain that victims should be gathered in: that of a hard bound, or else the leaf."""
    domain = leaf.index
    for level in site.capacity(False).tree.levels[: site.min_depth : -1] if site.min_depth else ():
        domain = level.parents[domain]
    return domain


def _rank_domains(
    domains: dict[Victim, tuple[str, int]], gains: dict[Victim, int], short: int
) -> dict[tuple[str, int], int]:
    """Those that can free the most of what is short come first, and then those that lose least by it."""
    members: dict[tuple[str, int], list[Victim]] = defaultdict(list)
    for victim in sorted(domains, key=lambda victim: victim.loss):
        members[domains[victim]].append(victim)
    keys = {
        domain: (-min(sum(gains[victim] for victim in own), short), _estimate(own, gains, short), domain)
        for domain, own in members.items()
    }
    return {domain: at for at, domain in enumerate(sorted(keys, key=keys.__getitem__))}


def _largest_that_fit_first(order: list[Victim], gains: dict[Victim, int], short: int) -> list[Victim]:
    """Fewer and larger victims that overshoot less: 32 GPUs are better had from one job than two of 24."""
    chosen: dict[Victim, None] = {}
    for victim in sorted(order, key=lambda victim: (victim.fate, -gains[victim])):
        if (victim.fate <= Fate.SHRINK and short > 0) or 0 < gains[victim] <= short:
            chosen[victim] = None
            short -= gains[victim]
    return [*chosen, *(victim for victim in order if victim not in chosen)]


def _estimate(order: list[Victim], gains: dict[Victim, int], short: int) -> Loss:
    for count, victim in enumerate(order, 1):
        short -= gains[victim]
        if short <= 0:
            return total_loss(order[:count])
    return total_loss(order)


def _bystanders(
    scope: Scope, victims: list[Victim], homes: dict[Victim, Node], claimant: Account
) -> list[Victim]:
    """Those that free no node for it, but spine bandwidth, or room under a ceiling that the two share."""
    spans = len(scope.sites) > 1
    under_ceiling = reduce(or_, (branch.leaves for branch in claimant.lineage if branch.ceiling), 0)
    return [
        victim
        for victim in (victims if spans or under_ceiling else ())
        if victim not in homes
        and ((spans and victim.footprint.links.mbps) or victim.account.leaves & under_ceiling)
    ]
