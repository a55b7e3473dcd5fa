"""Chooses the clusters of a job that spans, their order, and the links that its traffic crosses."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import accumulate, combinations, islice, pairwise, permutations
from math import perm

from msgspec import Struct

from spanloom_gateway.core.topology.spine import Link, Spine, have_ports

_MAX_DIRECT_CHAINS = 200
_MAX_SETS_PER_SIZE = 256
_MAX_SETS_ROUTED = 24
_MAX_CLUSTERS_PERMUTED = 4


class Offer(Struct, frozen=True, gc=False):
    cluster: str
    slots: int


class Span(Struct, frozen=True):
    """Neighbours in the chain exchange traffic. Links are duplex, so a ring closes on the way back."""

    chain: tuple[Offer, ...]
    mbps: dict[Link, int]
    # Clusters, links crossed, circuits to set up, the least spare bandwidth negated, and slots left over.
    rank: tuple[int, int, int, int, int]


def choose_span(
    spine: Spine, slots: dict[str, int], workers: int, mbps: int, *, as_built: bool
) -> Span | None:
    """The fewest clusters, two at least, whose slots hold the workers and that the spine can join."""
    fewest = 1 + bisect_left([*accumulate(sorted(slots.values(), reverse=True))], workers)
    if len(slots) < max(fewest, 2):
        return None
    spare = {link: link.built_mbps if as_built else link.free_mbps for link in spine.links.values()}
    # Links that share ports cannot be judged one at a time.
    direct = None if spine.ports else _neighbours(spare, slots, fewest, workers, mbps)
    return direct or _chain(_Router(spine, spare, mbps, workers, as_built), slots)


def route_chain(spine: Spine, ends: list[str], mbps: int) -> dict[Link, int] | None:
    """What to reserve between the neighbours of a chain that is already chosen, if there is room."""
    router = _Router(spine, {link: link.free_mbps for link in spine.links.values()}, mbps, 0, as_built=False)
    span = router.reserve(tuple(Offer(end, 0) for end in ends))
    return span.mbps if span else None


def _neighbours(
    spare: dict[Link, int], slots: dict[str, int], size: int, workers: int, mbps: int
) -> Span | None:
    """Nothing beats the fewest clusters joined by direct links, and that is what most jobs get."""
    best = None
    for clusters, links in _direct_chains(tuple(spare), tuple(slots), size):
        left_over = sum(map(slots.__getitem__, clusters)) - workers
        if left_over >= 0 and (narrowest := min(map(spare.__getitem__, links)) - mbps) >= 0:
            candidate = (-narrowest, left_over, clusters, links)
            if best is None or candidate < best:
                best = candidate
    if best is None:
        return None
    narrowest, left_over, clusters, links = best
    chain = tuple([Offer(cluster, slots[cluster]) for cluster in clusters])
    return Span(chain, dict.fromkeys(links, mbps), (size, size - 1, 0, narrowest, left_over))


@lru_cache(maxsize=256)
def _direct_chains(
    links: tuple[Link, ...], clusters: tuple[str, ...], size: int
) -> list[tuple[tuple[str, ...], tuple[Link, ...]]]:
    """Each chain of this many clusters with its links, or none if there are too many to compare."""
    if size < 2 or perm(len(clusters), size) > 2 * _MAX_DIRECT_CHAINS:
        return []
    by_ends = {ends: link for link in links for ends in (link.between, link.between[::-1])}
    return [
        (chain, tuple(by_ends[ends] for ends in pairwise(chain)))
        for chain in permutations(clusters, size)
        if chain[0] < chain[-1] and all(ends in by_ends for ends in pairwise(chain))
    ]


def _chain(router: "_Router", slots: dict[str, int]) -> Span | None:
    offers = (Offer(cluster, count) for cluster, count in slots.items() if count)
    largest_first = sorted(offers, key=lambda offer: -offer.slots)
    groups, walks = [largest_first], []
    if len(largest_first) > _MAX_CLUSTERS_PERMUTED:  # too many to try every set, so leave out the hopeless
        connected = router.spine.connected_groups(lambda link: router.spare[link] >= router.mbps)
        groups = [[offer for offer in largest_first if offer.cluster in group] for group in connected]
        # The first few sets may all lie far apart, so neighbours get their chance too.
        walks = [walk for first in largest_first if (walk := router.walk(first, largest_first))]
    for size in range(2, len(largest_first) + 1):
        chains = [walk for walk in walks if len(walk) == size]
        if not chains or size <= _MAX_CLUSTERS_PERMUTED:  # ordering a larger set takes milliseconds
            chains += [
                chain
                for group in groups
                for chosen in islice(_sets_that_hold(group, size, router.workers), _MAX_SETS_ROUTED)
                for chain in router.chains(chosen)
            ]
        # Direct links are the fewest there can be, so where they serve, no route need be searched for.
        spans = [span for chain in filter(router.is_direct, chains) if (span := router.reserve(chain))]
        if spans := spans or [span for chain in chains if (span := router.reserve(chain))]:
            return min(spans, key=lambda span: span.rank)
    return None


def _sets_that_hold(largest_first: list[Offer], size: int, workers: int) -> Iterator[tuple[Offer, ...]]:
    """Those that need every member: traffic may pass through a cluster that runs no worker."""
    if sum(offer.slots for offer in largest_first[:size]) < workers:
        return
    for chosen in islice(combinations(largest_first, size), _MAX_SETS_PER_SIZE):
        total = sum(offer.slots for offer in chosen)
        if total >= workers > total - chosen[-1].slots:
            yield chosen


class _Router(Struct, frozen=True):
    spine: Spine
    spare: dict[Link, int]
    mbps: int
    workers: int
    as_built: bool

    def chains(self, chosen: tuple[Offer, ...]) -> Iterator[tuple[Offer, ...]]:
        if len(chosen) <= _MAX_CLUSTERS_PERMUTED:
            # A chain and its reverse cross the same links.
            yield from (chain for chain in permutations(chosen) if chain[0].cluster < chain[-1].cluster)
            return
        for first in chosen:
            chain, rest = [first], [offer for offer in chosen if offer is not first]
            while rest:
                chain.append(min(rest, key=self._hops_from(chain[-1])))
                rest.remove(chain[-1])
            yield tuple(chain)

    def walk(self, first: Offer, largest_first: list[Offer]) -> tuple[Offer, ...] | None:
        """From each cluster to its roomiest neighbour, if that makes a chain that needs every member."""
        chain, rest = [first], [offer for offer in largest_first if offer is not first]
        excess = first.slots - self.workers
        while excess < 0:
            neighbour = next((offer for offer in rest if self.is_direct((chain[-1], offer))), None)
            if neighbour is None:
                return None
            chain.append(neighbour)
            rest.remove(neighbour)
            excess += neighbour.slots
        return tuple(chain) if all(offer.slots > excess for offer in chain) else None

    def _hops_from(self, here: Offer) -> Callable[[Offer], int]:
        def hops(there: Offer) -> int:
            route = self.spine.route(here.cluster, there.cluster, lambda link: self.spare[link] >= self.mbps)
            return len(route or self.spare)

        return hops

    def is_direct(self, chain: tuple[Offer, ...]) -> bool:
        for here, there in pairwise(chain):
            link = self.spine.link(here.cluster, there.cluster)
            if link is None or self.spare[link] < self.mbps:
                return False
        return True

    def reserve(self, chain: tuple[Offer, ...]) -> Span | None:
        held: dict[Link, int] = {}

        def has_room(link: Link) -> bool:
            return self.spare[link] - held.get(link, 0) >= self.mbps

        for here, there in pairwise(chain):
            route = self.spine.route(here.cluster, there.cluster, has_room)
            if route is None:
                return None
            for link in route:
                held[link] = held.get(link, 0) + self.mbps
        if self.spine.ports and not have_ports(held, as_built=self.as_built):
            return None
        circuits = sum(link.circuits_added_by(mbps) for link, mbps in held.items())
        narrowest = min(self.spare[link] - mbps for link, mbps in held.items())
        left_over = sum(offer.slots for offer in chain) - self.workers
        return Span(
            chain, held, (len(chain), sum(held.values()) // self.mbps, circuits, -narrowest, left_over)
        )
