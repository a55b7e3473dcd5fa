"""Prices a set of nodes for a gang, in the layout that suits them best."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from math import ceil, inf
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from spanloom_gateway.core import effort
from spanloom_gateway.core.cost.embedding import Embedding, SpineShare, embed
from spanloom_gateway.core.cost.flows import FlowCost
from spanloom_gateway.core.cost.model import Cost
from spanloom_gateway.core.cost.patterns import Pattern, pattern_of
from spanloom_gateway.core.cost.tiers import Mesh
from spanloom_gateway.core.cost.traffic import Flow
from spanloom_gateway.core.grid import Layout
from spanloom_gateway.core.placement.mapping import WorkerMap, devices_for, domains_in_order
from spanloom_gateway.core.placement.variants import Bounds, Variant
from spanloom_gateway.core.topology.bits import masks_of
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.node import Node
from spanloom_gateway.core.topology.routing import Route
from spanloom_gateway.core.topology.shape import WorkerShape
from spanloom_schemas.log.gang import Devices

MIN_GAIN: Final = 0.005  # a smaller gain in time is not worth more fragmentation
# A search allows one failure in a row for each such share of the best price that links and neighbours add.
_DELAY_PER_FAILURE = 0.08
PATIENCE_IF_UNKNOWN: Final = 4  # where the hosts' own share could change too
_PATIENCE_IF_SPANNING = 8  # with layouts, many of which a sample of the spine cannot tell apart
_WORKERS_PER_STEP = 64


class Priced(Struct, frozen=True):
    draft: "Draft"
    layout: Layout
    cost: Cost
    price_s: float

    @property
    def to_beat_s(self) -> float:
        """The price under which another placement wins."""
        return self.price_s / (1 + MIN_GAIN)

    def beats(self, other: "Priced") -> bool:
        return self.price_s < other.to_beat_s

    @property
    def patience(self) -> int:
        """How many other placements on like hosts may fail to beat it before a search gives up."""
        return self.patience_above(self.cost.unlimited_s()) if self.cost.uses_links else 0

    def patience_above(self, least_s: float) -> int:
        """The same, if none can cost less than this."""
        return ceil((1 - least_s / self.price_s) / _DELAY_PER_FAILURE) if least_s < self.to_beat_s else 0

    def mapping(self) -> WorkerMap:
        nodes, devices = self.draft.nodes, self.draft.devices
        if (reorder := self.layout.reorder) is None:
            return nodes, devices
        return reorder(nodes), devices if devices.count(devices[0]) == len(devices) else reorder(devices)


class Draft:
    """Workers' nodes and devices, before a layout gives them their ranks.

    Many layouts give a flow the same pattern, so what is known of its time is kept by pattern.
    """

    def __init__(
        self,
        variant: Variant,
        nodes: Sequence[Node],
        devices: Sequence[Devices],
        embedding: Embedding,
        bounds: Bounds | None = None,
    ) -> None:
        """`bounds` are to check, if the nodes were not chosen so as to meet them."""
        self.variant, self.nodes, self.devices, self.embedding = variant, nodes, devices, embedding
        self._bounds = bounds
        self._exact: dict[str, FlowCost] = {}
        self._least_s: dict[str, float] = {}
        self._floors_s = dict.fromkeys(variant.traffic.heaviest_first, 0.0)  # in any layout

    def allows(self, layout: Layout) -> bool:
        return not self._bounds or self._bounds.are_met_by(
            layout.reorder(self.nodes) if layout.reorder else self.nodes
        )

    def on_mesh(
        self, shares: Iterable[tuple[str, int]], kept: tuple[int, ...], route: Callable[[str, str], Route]
    ) -> "Draft":
        """Returns a draft of like hosts in domains with these shares, with only the links between those."""
        effort.spend(2)
        domains = domains_in_order(shares, kept)
        mesh = Mesh(masks_of(domains), domains.__getitem__, route)
        other = Draft(
            self.variant, (), (), replace(self.embedding, tiers=[], meshes=[mesh], tori=[], leaves=1)
        )
        other._floors_s = self._floors_s
        return other

    def in_layout(self, layout: Layout) -> Priced:
        traffic = self.variant.traffic
        cost = Cost(traffic, [self._cost_of(flow, pattern_of(flow, layout.axes)) for flow in traffic.flows])
        return Priced(self, layout, cost, cost.price_s())

    def under(self, layout: Layout, limit_s: float) -> Priced | None:
        """Prices a layout, but gives up as soon as its flows reach the limit, most often at the heaviest."""
        patterns = {flow: pattern_of(flow, layout.axes) for flow in self._floors_s}
        least = [self._least_s.get(own.key, self._floors_s[flow]) for flow, own in patterns.items()]
        total_s = sum(least)
        for (flow, pattern), least_s in zip(patterns.items(), least, strict=True):
            if total_s >= limit_s:
                return None
            total_s += self._cost_of(flow, pattern).seconds - least_s
        priced = self.in_layout(layout) if total_s < limit_s else None
        return priced if priced and priced.price_s < limit_s and self.allows(layout) else None

    def likeliest(self, layouts: Sequence[Layout], limit_s: float) -> list[Layout]:
        """Orders layouts by their time on a sample of the domains, less those that reach the limit."""
        likely = [
            (own_s, layout) for layout in layouts if (own_s := self._sampled_s(layout, limit_s)) < limit_s
        ]
        least_s = min([total_s for total_s, _ in likely], default=inf) * (1 + MIN_GAIN)
        return [layout for _, layout in sorted(likely, key=lambda each: max(each[0], least_s))]

    def in_likeliest_layout(self, layouts: Sequence[Layout]) -> Priced:
        """Prices in full only the layout that does best on the sample."""
        best, limit_s = layouts[0], inf
        for flow in self._floors_s:
            if not flow.leaves_workers:  # so it takes as long in every layout
                self._floors_s[flow] = self._cost_of(flow, pattern_of(flow, best.axes)).seconds
        for layout in layouts if len(layouts) > 1 else ():
            if (own_s := self._sampled_s(layout, limit_s)) < limit_s:
                best, limit_s = layout, own_s / (1 + MIN_GAIN)
        return self.in_layout(best)

    def in_best_layout(self, best: Priced, layouts: Sequence[Layout]) -> Priced:
        """Looks for a cheaper layout than `best`'s. Of those that cost about the same, the first wins."""
        # Where hosts are shared or the spine adds latency, layouts differ even if no link limits them.
        is_known = not (self.embedding.hosts.shared or self.embedding.on_spine)
        if_unknown = _PATIENCE_IF_SPANNING if self.embedding.on_spine else PATIENCE_IF_UNKNOWN
        if len(layouts) == 1 or not (patience := best.patience if is_known else if_unknown):
            return best
        for own in best.cost.flows:
            if not (self.embedding.hosts.shared and own.flow.leaves_workers):
                self._floors_s[own.flow] = own.unlimited_s()
        others = [layout for layout in layouts if layout is not best.layout]
        is_sampled = self.sample is not self.embedding
        for layout in self.likeliest(others, best.to_beat_s) if is_sampled else others:
            known = len(self._exact)
            if priced := self.under(layout, best.to_beat_s):
                best, patience = priced, priced.patience if is_known else patience
            elif is_sampled and len(self._exact) > known:  # it looked better than it proved
                patience -= 1
            if not patience:
                break
        return best

    @cached_property
    def sample(self) -> Embedding:
        return self.embedding.sample()

    def _sampled_s(self, layout: Layout, limit_s: float) -> float:
        """Adds up a layout's flows on the sample, but stops once they reach the limit."""
        total_s = sum(self._floors_s.values())
        for flow, floor_s in self._floors_s.items():
            if (pattern := pattern_of(flow, layout.axes)).key not in self._least_s:
                effort.spend(1)
                self._least_s[pattern.key] = FlowCost(flow, pattern, self.sample).seconds
            if (total_s := total_s + self._least_s[pattern.key] - floor_s) >= limit_s:
                break
        return total_s

    def _cost_of(self, flow: Flow, pattern: Pattern) -> FlowCost:
        if (cost := self._exact.get(pattern.key)) is None:
            if flow.leaves_workers:
                effort.spend(1 + len(self.embedding.tori) * 4 + self.embedding.leaves // 32)
            cost = self._exact[pattern.key] = FlowCost(flow, pattern, self.embedding)
            self._least_s[pattern.key] = cost.seconds
        return cost


def draft_of(
    federation: Federation,
    variant: Variant,
    shape: WorkerShape,
    nodes: Sequence[Node],
    spine: SpineShare | None,
    bounds: Bounds | None = None,
) -> Draft:
    effort.spend(4 + len(nodes) // _WORKERS_PER_STEP)
    devices = devices_for(variant, shape, nodes)
    return Draft(variant, nodes, devices, embed(federation, nodes, devices, spine), bounds)
