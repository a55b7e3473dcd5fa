"""Keeps a service's replicas apart, so that losing a rack or a cluster loses few of them.

A replica that spans clusters is placed as any job is, and so is one larger than a rack that has a `model` or
needs circuits.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import compress, repeat
from operator import eq, itemgetter

from msgspec.structs import replace

from spanloom_gateway.core import effort
from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.placement.mapping import map_workers
from spanloom_gateway.core.placement.optimizer.candidates import FeasibleSite
from spanloom_gateway.core.placement.options import options_for
from spanloom_gateway.core.placement.search import Choice, Miss, Search, with_other_groups
from spanloom_gateway.core.placement.selection.domains import Selection, lowest_depth_holding, select_in
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.services import revision_of
from spanloom_gateway.core.topology.bits import lowest, members
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.footprint import Footprint
from spanloom_gateway.core.topology.node import Node
from spanloom_gateway.core.topology.shape import SLOTS, Fit
from spanloom_gateway.core.topology.tree import Path
from spanloom_schemas.log.services import Replica

_FRAGMENTATION_SHIFT = 32  # leaves, of a fit, the harm to the fabric, and the islands that a worker touches
_DOMAINS_PER_STEP = 32
_REPLICAS_PER_STEP = 8

_Rank = tuple[int, ...]
Rack = tuple[str, Path]  # a cluster, and the lowest domain in it


class Spread:
    """How many of one service's replicas are in each cluster, and in each domain of it."""

    def __init__(self, federation: Federation, footprints: Iterable[Footprint] = ()) -> None:
        self._federation = federation
        self._replicas = Counter[tuple[str, Path]]()
        for footprint in footprints:
            self.add(footprint)

    def add(self, footprint: Footprint) -> None:
        racks = self.racks_of(footprint)
        self._replicas.update({domain for rack in racks for domain in _domains_down_to(*rack)})

    def racks_of(self, footprint: Footprint) -> list[Rack]:
        """Returns the rack of each worker."""
        return [
            (cluster, self._federation.clusters[cluster].tree.levels[-1].paths[node.leaf.index])
            for cluster, allocation in footprint.nodes.items()
            for node in allocation.nodes
            if node.leaf
        ]

    def crowding(self, cluster: str, path: Path) -> tuple[int, int, int]:
        """Counts the replicas in a domain, in its cluster, and at all levels together. Lower is better."""
        counts = [self._replicas.get(domain, 0) for domain in _domains_down_to(cluster, path)]
        return counts[-1], counts[0], sum(counts)

    def crowding_at(self, node: Node) -> tuple[int, int]:
        """Counts the replicas in a node's rack. Among equals, the clusters' racks take turns."""
        assert node.leaf is not None
        path = self._federation.clusters[node.cluster].tree.levels[-1].paths[node.leaf.index]
        return self._replicas.get((node.cluster, path), 0), node.leaf.index

    def copy(self) -> "Spread":
        other = Spread(self._federation)
        other._replicas = self._replicas.copy()
        return other

    def search(self, search: Search, federation: Federation, demand: Demand) -> Choice | Miss:
        """Returns the least crowded of the places that lie in as small a domain as `search` finds."""
        found = search(federation, demand)
        if isinstance(found, Miss) or found.spine or demand.excluded_nodes or not self._replicas:
            return found
        if any(each.excluded_nodes for each in demand.sets):
            return found
        places = (
            (*self._best_place(feasible, fit, domains), fit, feasible)
            for feasible in _tightest_sites(federation, demand)
            for fit, domains in _places(feasible)
        )
        if (best := min(places, key=itemgetter(0), default=None)) is None:
            return found
        _, domain, fit, (variant, site, counts, depth) = best
        if fit:
            node = lowest(counts.nodes_by_fit[domain][fit])
            selection = Selection(counts, depth, 0, [(domain, variant.workers)], node, fit)
        else:
            selection = select_in(counts, depth, domain, variant.workers, variant.layout.units)
        nodes, devices = map_workers(variant, variant.layout, [(site, selection)])
        spread = replace(found, model=variant.model, nodes=nodes, devices=devices)
        if demand.sets:
            return with_other_groups(federation.cached(options_for, demand), spread) or found
        return spread

    def _best_place(self, feasible: FeasibleSite, fit: Fit, domains: list[int]) -> tuple[_Rank, int]:
        """Chooses a domain: keeping islands whole comes first, then spread, and then the best fit.

        It narrows them down by one measure after another, since a large cluster has hundreds.
        """
        _, site, counts, depth = feasible
        depth, cluster = min(depth, len(counts.slots) - 1), site.cluster.name
        level, slots, replicas = counts.tree.levels[depth], counts.slots[depth], self._replicas.get
        effort.spend(len(domains) // _DOMAINS_PER_STEP)
        if counts.tree.depth_of("island") is not None:
            domains = _least(domains, [_breaks_nvlink_domain(feasible, depth, each) for each in domains])
        paths = level.paths
        domains = _least(domains, [replicas((cluster, paths[each]), 0) for each in domains])
        parents = [level.parents[each] for each in domains]
        siblings = dict(zip(parents, domains, strict=True))  # which are equally crowded by now
        above = {parent: self.crowding(cluster, paths[each])[-1] for parent, each in siblings.items()}
        best = min(_least(domains, [above[parent] for parent in parents]), key=slots.__getitem__)
        breaks, crowding = _breaks_nvlink_domain(feasible, depth, best), self.crowding(cluster, paths[best])
        return (breaks, fit >> _FRAGMENTATION_SHIFT, *crowding, fit, slots[best]), best


def _least(domains: list[int], measures: list[int]) -> list[int]:
    return list(compress(domains, map(eq, measures, repeat(min(measures)))))


def sibling_footprints(state: RegionState, replica: Replica) -> Iterator[Footprint]:
    """Yields what the replicas of the same revision occupy. Those of other revisions are to go."""
    replicas = state.services.live[replica.service].kind.members
    effort.spend(len(replicas) // _REPLICAS_PER_STEP)
    for job in replicas:
        gang = job.successor or job.attempt
        if gang and gang.is_active and revision_of(job) == replica.revision:
            yield gang.footprint


@lru_cache(maxsize=1 << 14)
def _domains_down_to(cluster: str, path: Path) -> tuple[tuple[str, Path], ...]:
    return tuple((cluster, path[:depth]) for depth in range(len(path) + 1))


def _tightest_sites(federation: Federation, demand: Demand) -> list[FeasibleSite]:
    """Returns the sites that hold the job at the lowest level, unless traffic or circuits must decide."""
    by_height: dict[int, list[FeasibleSite]] = {}
    for variant in federation.cached(options_for, demand).local:
        for site in variant.sites:
            counts = site.capacity(False)
            if counts.total >= variant.workers and site.cluster.name not in federation.silent:
                depth = lowest_depth_holding(counts, variant.workers)
                if depth >= site.min_depth:
                    by_height.setdefault(counts.tree.heights[depth], []).append(
                        (variant, site, counts, depth)
                    )
    return [
        (variant, site, counts, depth)
        for variant, site, counts, depth in by_height.get(min(by_height, default=0), ())
        if depth >= len(counts.slots) - 1
        or not (variant.is_priced or site.cluster.name in federation.spine.switched_clusters)
    ]


def _places(feasible: FeasibleSite) -> Iterator[tuple[Fit, list[int]]]:
    """Yields the domains with room or, if one node is enough, the leaves with each fit of such a node."""
    variant, _, counts, depth = feasible
    if depth == len(counts.slots):
        for fit, leaves in sorted(counts.leaves_by_fit.items()):
            if fit & SLOTS >= variant.workers:
                yield fit, members(leaves)
    else:
        yield 0, [domain for domain, slots in enumerate(counts.slots[depth]) if slots >= variant.workers]


def _breaks_nvlink_domain(feasible: FeasibleSite, depth: int, domain: int) -> bool:
    variant, site, counts, _ = feasible
    island_depth = counts.tree.depth_of("island")
    if island_depth is None or island_depth > depth:
        return False
    for level in counts.tree.levels[depth:island_depth:-1]:
        domain = level.parents[domain]
    is_named = bool(counts.tree.levels[island_depth].paths[domain][-1])
    whole = site.cluster.capacity_if_empty(site.shape).slots[island_depth][domain]
    return is_named and variant.workers < counts.slots[island_depth][domain] == whole
