"""The domains that a gang touches at each level of the network, and the transfers that leave them."""

from collections.abc import Callable, Mapping, Sequence
from itertools import permutations

from msgspec import Struct
from msgspec.structs import replace

from spanloom_gateway.core.cost.links import slowness_of
from spanloom_gateway.core.cost.patterns import Partition, Pattern
from spanloom_gateway.core.topology.bits import members
from spanloom_gateway.core.topology.routing import Channel, Route


class Tier(Struct, frozen=True):
    """Domains of one level, whose traffic to any other takes their uplinks."""

    height: int  # above the hosts, from 1
    domains: Partition
    uplinks: list[Channel]  # of each domain; empty if they can never limit a gang
    slowness: list[float]  # of each of those
    # Pairs of sets of workers on different rails, whose traffic takes the uplinks even inside a domain.
    detours: Sequence[tuple[int, int]] = ()
    # If only some rails are used, `uplinks` lists those, and this gives each one's domain and share of it.
    lanes: Sequence[tuple[int, float]] = ()
    scale: float = 1  # how many domains each of these stands for
    # By domain, the workers of each NVLink domain that reaches out of it. Their traffic takes no uplink.
    bypasses: Mapping[int, list[int]] | None = None

    def transfers(self, pattern: Pattern) -> tuple[float, Sequence[float]]:
        """Returns the transfers that leave domains in all, and those on each of `uplinks`."""
        if not (self.uplinks or self.bypasses or self.detours):
            return pattern.crossing(self.domains), ()
        counts = pattern.leaving(self.domains)
        if self.bypasses:
            counts = [
                _leaving_on_nics(pattern, mask, hosts) if (hosts := self.bypasses.get(mask)) else count
                for count, mask in zip(counts, self.domains.sets, strict=True)
            ]
        for one, other in self.detours:
            counts = [
                count + pattern.between(mask & one, mask & other)
                for count, mask in zip(counts, self.domains.sets, strict=True)
            ]
        total = sum(counts) * self.scale
        if self.lanes:
            return total, [counts[domain] * share for domain, share in self.lanes]
        return total, counts if self.uplinks else ()

    def sample(self, count: int) -> "Tier":
        """Returns the tier with only the domains that have the most workers for their bandwidth."""
        if len(sets := self.domains.sets) <= 2 * count or not self.uplinks:
            return self
        lanes = self.lanes or [(domain, 1) for domain in range(len(self.uplinks))]
        strains = [
            sets[domain].bit_count() * share * slowness
            for (domain, share), slowness in zip(lanes, self.slowness, strict=True)
        ]
        middle = len(lanes) // 2  # the ends of a pipeline send less
        order = [*range(middle, len(lanes)), *range(middle)]
        kept = sorted(order, key=strains.__getitem__, reverse=True)[:count]
        domains = [sets[lanes[at][0]] for at in kept]
        return replace(
            self,
            domains=Partition(domains),
            uplinks=[self.uplinks[at] for at in kept],
            slowness=[self.slowness[at] for at in kept],
            lanes=[(domain, lanes[at][1]) for domain, at in enumerate(kept) if self.lanes],
            scale=len(sets) / len(domains),
        )


def _leaving_on_nics(pattern: Pattern, domain: int, hosts: list[int]) -> int:
    """Returns the transfers out of a domain or into it, whichever is more, that none of these hosts holds."""
    ends = [(domain & ~sum(hosts), ~domain), *[(domain & host, ~(domain | host)) for host in hosts]]
    out = sum([pattern.between(inside, outside) for inside, outside in ends])
    return max(out, sum([pattern.between(outside, inside) for inside, outside in ends]))


def tier_of(height: int, domains: dict[Channel, int], can_limit: bool, rails: dict[int, int] | None) -> Tier:
    """`rails` gives the workers on each mask of rails, if rails meet only above this level."""
    masks, uplinks = Partition(domains.values()), [*domains] if can_limit else []
    if not rails:
        return Tier(height, masks, uplinks, slowness_of(uplinks))
    apart = [
        (rails[one], rails[other]) for one, other in permutations(rails, 2) if one & other not in (one, other)
    ]
    if not uplinks or all(own.bit_count() >= len(uplinks[0].rails) for own in rails):
        return Tier(height, masks, uplinks, slowness_of(uplinks), apart)
    uplinks, lanes = [], []
    for domain, (uplink, mask) in enumerate(domains.items()):
        indices = {index for own, workers in rails.items() if workers & mask for index in members(own)}
        used = (
            [uplink.rails[index] for index in sorted(indices)]
            if len(indices) < len(uplink.rails)
            else [uplink]
        )
        uplinks += used
        lanes += [(domain, 1 / len(used))] * len(used)
    return Tier(height, masks, uplinks, slowness_of(uplinks), apart, lanes)


class Mesh:
    """Domains of which each pair has a route of its own: clusters, or the groups of a dragonfly."""

    def __init__(
        self,
        domains: dict[str, int],
        domain_of: Callable[[int], str],
        route: Callable[[str, str], Route],
        senders: Sequence[int] = (),
    ) -> None:
        """`domain_of` takes a worker. Given some domains' workers as `senders`, it follows only theirs."""
        self._domains, self._domain_of, self._route = domains, domain_of, route
        self._senders = Partition(senders or domains.values())
        self._everyone = sum(domains.values()) if senders else self._senders.everyone

    def add_transfers(self, pattern: Pattern, counts: dict[Channel, int]) -> tuple[float, float]:
        """Adds to each channel's count. Returns the transfers' total latency, and the greatest."""
        domains, domain_of, senders = self._domains, self._domain_of, self._senders
        pairs: dict[tuple[str, str], int] = {}
        for distance, count, sources in pattern.shifts:
            if not (crossing := sources & (senders.everyone ^ senders.together(distance))):
                continue
            up, down = (distance, 0) if distance > 0 else (0, -distance)  # as `moved`, less its call
            targets = crossing << up >> down & self._everyone
            while targets:
                last = targets.bit_length() - 1
                sender, receiver = pair = domain_of(last - distance), domain_of(last)
                reached = targets & domains[receiver] & domains[sender] << up >> down
                pairs[pair] = pairs.get(pair, 0) + count * reached.bit_count()
                targets ^= reached
        total_s = longest_s = 0.0
        for (sender, receiver), count in pairs.items():
            route = self._route(sender, receiver)
            for channel in route.channels:
                counts[channel] = counts.get(channel, 0) + count
            if latency_s := route.latency_s:
                total_s += count * latency_s
                if latency_s > longest_s:
                    longest_s = latency_s
        return total_s * len(domains) / len(self._senders.sets), longest_s

    def cuts(self, unit: int) -> bool:
        """Whether some domain's workers are not a whole number of units."""
        return any(own.bit_count() % unit for own in self._domains.values())

    def sample(self, count: int) -> "Mesh":
        """Returns the mesh with only the traffic from a few domains, spread evenly over their sizes."""
        if len(self._domains) <= count:
            return self
        largest_first = sorted(self._domains.values(), key=int.bit_count, reverse=True)
        return Mesh(
            self._domains, self._domain_of, self._route, largest_first[:: -(-len(largest_first) // count)]
        )
