"""Chooses the clusters of a job that spans, their order, and the links that its traffic crosses."""

from bisect import bisect_left
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import accumulate, combinations, islice, pairwise, permutations
from math import perm

from msgspec import Struct

from spanloom_gateway.core.topology.spine import Link, Spine, have_ports

_MAX_DIRECT_CHAINS = 200
_MAX_SETS_PER_SIZE = 256
_MAX_SETS_ROUTED = 24
_MAX_CLUSTERS_PERMUTED = 4


class Member(Struct, frozen=True, gc=False):
    """A cluster or switched group that could take part in a span, with its free slots."""

    cluster: str
    slots: int


class Span(Struct, frozen=True):
    """A chain whose neighbours exchange traffic. Links are duplex, so a ring closes on the way back."""

    chain: tuple[Member, ...]
    mbps: dict[Link, int]
    # Clusters, links crossed, circuits to set up, the least spare bandwidth negated, and slots left over.
    rank: tuple[int, int, int, int, int]

    def positions_in(self, slots: dict[str, int]) -> list[int]:
        return [list(slots).index(member.cluster) for member in self.chain]


def choose_span(
    spine: Spine, slots: dict[str, int], workers: int, mbps: int, *, as_built: bool
) -> Span | None:
    """Picks the fewest clusters, two or more, whose slots hold the workers and that the spine can join."""
    fewest = 1 + bisect_left([*accumulate(sorted(slots.values(), reverse=True))], workers)
    if len(slots) < max(fewest, 2):
        return None
    spare = {link: link.built_mbps if as_built else link.free_mbps for link in spine.links.values()}
    # Links that share ports cannot be judged one at a time.
    direct = None if spine.ports else _direct_span(spare, slots, fewest, workers, mbps)
    return direct or _routed_span(_Router(spine, spare, mbps, workers, as_built), slots)


def route_chain(spine: Spine, ends: list[str], mbps: int) -> dict[Link, int] | None:
    """Returns the Mb/s to reserve on each link to join a given chain, or None if too little is free."""
    router = _Router(spine, {link: link.free_mbps for link in spine.links.values()}, mbps, 0, as_built=False)
    span = router.reserve(tuple(Member(end, 0) for end in ends))
    return span.mbps if span else None


def _direct_span(
    spare: dict[Link, int], slots: dict[str, int], size: int, workers: int, mbps: int
) -> Span | None:
    """Picks the best chain of `size` directly linked clusters. That is optimal, and the usual case."""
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
    chain = tuple([Member(cluster, slots[cluster]) for cluster in clusters])
    return Span(chain, dict.fromkeys(links, mbps), (size, size - 1, 0, narrowest, left_over))


@lru_cache(maxsize=256)
def _direct_chains(
    links: tuple[Link, ...], clusters: tuple[str, ...], size: int
) -> list[tuple[tuple[str, ...], tuple[Link, ...]]]:
    """Returns each chain of `size` clusters with its links, or none if they are too many to compare."""
    if size < 2 or perm(len(clusters), size) > 2 * _MAX_DIRECT_CHAINS:
        return []
    by_ends = {ends: link for link in links for ends in (link.between, link.between[::-1])}
    return [
        (chain, tuple(by_ends[ends] for ends in pairwise(chain)))
        for chain in permutations(clusters, size)
        if chain[0] < chain[-1] and all(ends in by_ends for ends in pairwise(chain))
    ]


def _routed_span(router: "_Router", slots: dict[str, int]) -> Span | None:
    members = (Member(cluster, count) for cluster, count in slots.items() if count)
    largest_first = sorted(members, key=lambda member: -member.slots)
    groups, walks = [largest_first], []
    if len(largest_first) > _MAX_CLUSTERS_PERMUTED:  # too many to try every set, so drop unconnected ones
        connected = router.spine.connected_groups(lambda link: router.spare[link] >= router.mbps)
        groups = [[member for member in largest_first if member.cluster in group] for group in connected]
        # The first few sets may all lie far apart, so also try chains of direct neighbours.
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
        # No route is shorter than a direct link, so search for routes only if direct links fail.
        spans = [span for chain in filter(router.is_direct, chains) if (span := router.reserve(chain))]
        if spans := spans or [span for chain in chains if (span := router.reserve(chain))]:
            return min(spans, key=lambda span: span.rank)
    return None


def _sets_that_hold(largest_first: list[Member], size: int, workers: int) -> Iterator[tuple[Member, ...]]:
    """Yields sets of `size` members that hold the workers, and would not with one member fewer."""
    if sum(member.slots for member in largest_first[:size]) < workers:
        return
    for chosen in islice(combinations(largest_first, size), _MAX_SETS_PER_SIZE):
        total = sum(member.slots for member in chosen)
        if total >= workers > total - chosen[-1].slots:
            yield chosen


class _Router(Struct, frozen=True):
    spine: Spine
    spare: dict[Link, int]
    mbps: int
    workers: int
    as_built: bool

    def chains(self, chosen: tuple[Member, ...]) -> Iterator[tuple[Member, ...]]:
        """Yields orders of the members: all of a few, or else by nearest neighbour from each."""
        if len(chosen) <= _MAX_CLUSTERS_PERMUTED:
            # A chain and its reverse cross the same links.
            yield from (chain for chain in permutations(chosen) if chain[0].cluster < chain[-1].cluster)
            return
        for first in chosen:
            chain, rest = [first], [member for member in chosen if member is not first]
            while rest:
                chain.append(min(rest, key=partial(self._hops, chain[-1])))
                rest.remove(chain[-1])
            yield tuple(chain)

    def walk(self, first: Member, largest_first: list[Member]) -> tuple[Member, ...] | None:
        """Builds a chain by stepping to the largest direct neighbour. None unless it needs every member."""
        chain, rest = [first], [member for member in largest_first if member is not first]
        excess = first.slots - self.workers
        while excess < 0:
            neighbour = next((member for member in rest if self.is_direct((chain[-1], member))), None)
            if neighbour is None:
                return None
            chain.append(neighbour)
            rest.remove(neighbour)
            excess += neighbour.slots
        return tuple(chain) if all(member.slots > excess for member in chain) else None

    def _hops(self, here: Member, there: Member) -> int:
        route = self.spine.route(here.cluster, there.cluster, lambda link: self.spare[link] >= self.mbps)
        return len(route or self.spare)  # without a route, as many as there are links

    def is_direct(self, chain: tuple[Member, ...]) -> bool:
        for here, there in pairwise(chain):
            link = self.spine.link(here.cluster, there.cluster)
            if link is None or self.spare[link] < self.mbps:
                return False
        return True

    def reserve(self, chain: tuple[Member, ...]) -> Span | None:
        """Routes between a chain's neighbours and returns the span, if it fits. It books nothing."""
        held: dict[Link, int] = {}

        def is_usable(link: Link) -> bool:
            return self.spare[link] - held.get(link, 0) >= self.mbps

        for here, there in pairwise(chain):
            route = self.spine.route(here.cluster, there.cluster, is_usable)
            if route is None:
                return None
            for link in route:
                held[link] = held.get(link, 0) + self.mbps
        if self.spine.ports and not have_ports(held, as_built=self.as_built):
            return None
        circuits = sum(link.circuits_added_by(mbps) for link, mbps in held.items())
        narrowest = min(self.spare[link] - mbps for link, mbps in held.items())
        left_over = sum(member.slots for member in chain) - self.workers
        crossings = sum(held.values()) // self.mbps
        return Span(chain, held, (len(chain), crossings, circuits, -narrowest, left_over))
