"""Keeps a service's replicas apart, so that losing a rack or a cluster loses few of them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial

from msgspec.structs import replace

from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.placement.mapping import map_workers
from spanloom_gateway.core.placement.optimizer.candidates import FeasibleSite
from spanloom_gateway.core.placement.options import options_for
from spanloom_gateway.core.placement.search import Choice, Miss, Search
from spanloom_gateway.core.placement.selection.domains import Selection, lowest_depth_holding, select_in
from spanloom_gateway.core.topology.bits import lowest, members
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.footprint import Footprint
from spanloom_gateway.core.topology.shape import SLOTS, Fit
from spanloom_gateway.core.topology.tree import Path

_HARM_SHIFT = 32  # what is left of a fit: the harm to the fabric, and the islands that a worker touches

Rack = tuple[str, Path]  # a cluster, and the lowest domain in it


class Crowd:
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
        """Each worker's."""
        return [
            (cluster, self._federation.clusters[cluster].tree.levels[-1].paths[node.leaf.index])
            for cluster, holds in footprint.nodes.items()
            for node in holds.nodes
            if node.leaf
        ]

    def around(self, cluster: str, path: Path) -> tuple[int, int, int]:
        """The replicas in a domain, in its cluster, and at all levels together. Lower is better."""
        counts = [self._replicas.get(domain, 0) for domain in _domains_down_to(cluster, path)]
        return counts[-1], counts[0], sum(counts)

    def copy(self) -> "Crowd":
        other = Crowd(self._federation)
        other._replicas = self._replicas.copy()
        return other

    def spreading(self, search: Search) -> Search:
        """Finds a place whenever `search` does, and one that is as tight."""
        return partial(self._search, search)

    def _search(self, search: Search, federation: Federation, demand: Demand) -> Choice | Miss:
        found = search(federation, demand)
        if isinstance(found, Miss) or found.spine or demand.excluded_nodes or not self._replicas:
            return found
        openings = _tightest_openings(federation, demand)
        places = (
            (self._rank(opening, domain, fit), opening, domain, fit)
            for opening in openings
            for domain, fit in _places(opening)
        )
        if (best := min(places, key=lambda place: place[0], default=None)) is None:
            return found
        _, (variant, site, counts, depth), domain, fit = best
        if fit:
            node = lowest(counts.nodes_by_fit[domain][fit])
            selection = Selection(counts, depth, 0, [(domain, variant.workers)], node, fit)
        else:
            selection = select_in(counts, depth, domain, variant.workers, variant.layout.units)
        nodes, devices = map_workers(variant, variant.layout, [(site, selection)])
        return replace(found, model=variant.model, nodes=nodes, devices=devices)

    def _rank(self, opening: FeasibleSite, domain: int, fit: Fit) -> tuple[int, ...]:
        """Whole islands come before spread, and spread before the best fit."""
        _, site, counts, depth = opening
        depth = min(depth, len(counts.slots) - 1)
        around = self.around(site.cluster.name, counts.tree.levels[depth].paths[domain])
        breaks = _breaks_nvlink_domain(opening, depth, domain)
        return (breaks, fit >> _HARM_SHIFT, *around, fit, counts.slots[depth][domain])


@lru_cache(maxsize=1 << 14)
def _domains_down_to(cluster: str, path: Path) -> tuple[tuple[str, Path], ...]:
    return tuple((cluster, path[:depth]) for depth in range(len(path) + 1))


def _tightest_openings(federation: Federation, demand: Demand) -> list[FeasibleSite]:
    """Empty where the search knows better: above a rack, traffic and circuits decide."""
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
        or not (variant.traffic or site.cluster.name in federation.spine.switched_clusters)
    ]


def _places(opening: FeasibleSite) -> Iterator[tuple[int, Fit]]:
    """Each domain with room or, if one node is enough, each leaf with the fit of such a node."""
    variant, _, counts, depth = opening
    if depth == len(counts.slots):
        for fit, leaves in sorted(counts.leaves_by_fit.items()):
            yield from ((leaf, fit) for leaf in members(leaves) if fit & SLOTS >= variant.workers)
    else:
        yield from (
            (domain, 0) for domain, slots in enumerate(counts.slots[depth]) if slots >= variant.workers
        )


def _breaks_nvlink_domain(opening: FeasibleSite, depth: int, domain: int) -> bool:
    variant, site, counts, _ = opening
    island_depth = counts.tree.depth_of("island")
    if island_depth is None or island_depth > depth:
        return False
    for level in counts.tree.levels[depth:island_depth:-1]:
        domain = level.parents[domain]
    is_named = bool(counts.tree.levels[island_depth].paths[domain][-1])
    whole = site.cluster.capacity_if_empty(site.shape).slots[island_depth][domain]
    return is_named and variant.workers < counts.slots[island_depth][domain] == whole
