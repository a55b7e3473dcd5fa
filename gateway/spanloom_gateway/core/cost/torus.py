"""What a gang's flows put on the links of a torus. Each node is a domain there, so arrays do the work."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import repeat

import numpy as np
from msgspec import Struct

from spanloom_gateway.core.cost.links import Bottleneck, Demands
from spanloom_gateway.core.cost.patterns import Pattern
from spanloom_gateway.core.topology.routing import FULL
from spanloom_gateway.core.topology.torus import OFF_TORUS, Floats, Integers, TorusLinks

_NEARLY = 0.9  # a link this near to being a flow's slowest counts as limiting it
_WORKERS_SAMPLED = 97
_MAX_ROUTES = 2**17  # of one flow; only a wide all-to-all has more


class OnTorus:
    """The workers of a gang that lie on one torus."""

    def __init__(self, links: TorusLinks, nodes: Sequence[str]) -> None:
        """`nodes` has each worker's node, or no name if that is in another cluster."""
        self.links = links
        self._positions = np.fromiter(map(links.positions.get, nodes, repeat(-1)), np.int64, len(nodes))
        here = int(np.count_nonzero(self._positions >= 0))
        self._workers, self._is_whole = max(here, 1), here == len(nodes)
        self._mean_hops: dict[int, list[float]] = {}

    def use(self, pattern: Pattern) -> "TorusUse | None":
        sources, targets, counts = _transfers(pattern)
        sources, targets = self._positions[sources], self._positions[targets]
        if not self._is_whole:
            here = (sources >= 0) & (targets >= 0)
            sources, targets, counts = sources[here], targets[here], counts[here]
        return TorusUse(self.links, sources, targets, counts) if (sources != targets).any() else None

    def least_fill(self, pattern: Pattern) -> float:
        """Returns the flow's fill if no two pairs of workers shared a link."""
        return max([count for _, count, _ in pattern.shifts]) / self.links.torus.link_gbps

    def mean_fill(self, pattern: Pattern) -> float:
        """Returns the flow's fill on its busiest axis, if all the nodes' links along it shared equally."""
        hops = [
            [count * sources.bit_count() * along for along in self._hops_between(abs(distance))]
            for distance, count, sources in pattern.shifts
        ]
        return max(map(sum, zip(*hops, strict=True))) / (2 * self._workers) / self.links.torus.link_gbps

    def _hops_between(self, distance: int) -> list[float]:
        """Returns the mean hops along each axis between workers whose numbers are this far apart."""
        if distance not in self._mean_hops:
            step = (len(self._positions) - distance) // _WORKERS_SAMPLED | 1
            hops = self.links.hops(
                self._coordinates[:, distance::step] - self._coordinates[:, :-distance:step]
            )
            pairs = hops.shape[1]
            self._mean_hops[distance] = [total / pairs for total in hops.sum(axis=1).tolist()]
        return self._mean_hops[distance]

    @cached_property
    def _coordinates(self) -> Integers:
        coordinates = self.links.coordinates.take(self._positions, axis=1)
        return coordinates if self._is_whole else np.where(self._positions < 0, OFF_TORUS, coordinates)


class TorusUse:
    """The links that one flow crosses, and their fills. It reads as a `ChannelUse` does."""

    def __init__(self, links: TorusLinks, sources: Integers, targets: Integers, counts: Integers) -> None:
        self._all = links
        self._links, transfers, hops = links.routes(sources, targets, counts)
        self._fills: Floats = transfers / links.torus.link_gbps
        self._loads = links.loads[self._links]
        self.is_shared = bool(self._loads.any())
        self._stretched: Floats = self._fills * (1 + self._loads / FULL) if self.is_shared else self._fills
        self.fill = float(self._stretched.max())
        further = np.maximum(hops - 1, 0)  # past each transfer's first
        self.further_hops, self.longest = int(further @ counts), int(further.max())

    def idle_fill(self) -> float:
        return float(self._fills.max())

    def bottleneck(self, *, shared: bool) -> Bottleneck | None:
        fills = self._stretched * (self._loads > 0) if shared else self._fills
        hop, gbps = fills.argmax(), self._all.torus.link_gbps
        if not fills[hop]:
            return None
        return Bottleneck(
            float(fills[hop]), self._all.name(int(self._links[hop])), gbps, int(self._loads[hop]) / FULL
        )

    def pressure(self) -> float:
        by_link: dict[int, float] = dict(zip(self._links.tolist(), self._stretched.tolist(), strict=True))
        return sum([fill * fill * fill for fill in by_link.values()])

    def harm(self, demands: Demands) -> float:
        """Counts only the link where it is worst, and there only the gangs that the link already limits."""
        if not self.is_shared:
            return 0
        return demands.share * float((self._fills * self._all.exposures[self._links]).max()) / FULL

    def load(self, demands: Demands, gpus: int) -> "TorusLoad":
        links, first = np.unique(self._links, return_index=True)
        fills = self._fills[first]
        loads = np.rint(fills * (demands.share * FULL)).astype(np.int64)
        return TorusLoad(self._all, links, loads, loads * gpus * (fills >= _NEARLY * demands.limit))


class TorusLoad(Struct, frozen=True, eq=False):
    torus: TorusLinks
    links: Integers
    loads: Integers
    exposures: Integers

    def add(self, times: int) -> None:
        self.torus.loads[self.links] += self.loads * times
        self.torus.exposures[self.links] += self.exposures * times


@lru_cache(maxsize=64)
def _transfers(pattern: Pattern) -> tuple[Integers, Integers, Integers]:
    """Lists each pair of workers between which the flow has transfers, and how many.

    If there are too many pairs, evenly spaced ones stand for the rest.
    """
    distances, counts, masks = zip(*pattern.shifts, strict=True)
    step = -(-sum(map(int.bit_count, masks)) // _MAX_ROUTES) | 1
    by_shift = [_members(mask)[index % step :: step].copy() for index, mask in enumerate(masks)]
    sources, sizes = np.concatenate(by_shift), [*map(len, by_shift)]
    return sources, sources + np.repeat(distances, sizes), np.repeat(counts, sizes) * step


def _members(mask: int) -> Integers:
    packed = np.frombuffer(mask.to_bytes(mask.bit_length() // 8 + 1, "little"), np.uint8)
    return np.unpackbits(packed, bitorder="little").view(np.bool_).nonzero()[0]
