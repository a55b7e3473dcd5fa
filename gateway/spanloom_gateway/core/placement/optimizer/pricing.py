"""Prices a set of nodes for a gang, in the layout that suits them best."""

from collections.abc import Sequence
from math import inf
from typing import Final

from msgspec import Struct

from spanloom_gateway.core import effort
from spanloom_gateway.core.cost.embedding import Embedding, SpineShare, embed
from spanloom_gateway.core.cost.flows import FlowCost
from spanloom_gateway.core.cost.model import Cost, cost_in
from spanloom_gateway.core.cost.patterns import pattern_of
from spanloom_gateway.core.grid import Layout
from spanloom_gateway.core.placement.mapping import WorkerMap, devices_for
from spanloom_gateway.core.placement.variants import Bounds, Variant
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.node import Node
from spanloom_gateway.core.topology.shape import WorkerShape
from spanloom_schemas.log.gang import Devices

MIN_GAIN: Final = 0.005  # a smaller gain in time is not worth more fragmentation
_MAX_FRUITLESS_LAYOUTS = 4  # that looked better on a sample than they proved in full
_WORKERS_PER_STEP = 64


class Draft(Struct, frozen=True):
    """Workers' nodes and devices, before a layout gives them their ranks."""

    variant: Variant
    nodes: Sequence[Node]
    devices: Sequence[Devices]
    embedding: Embedding
    bounds: Bounds | None  # to check, if the nodes were not chosen so as to meet them

    def allows(self, layout: Layout) -> bool:
        return not self.bounds or self.bounds.are_met_by(
            layout.reorder(self.nodes) if layout.reorder else self.nodes
        )


class Priced(Struct, frozen=True):
    draft: Draft
    layout: Layout
    cost: Cost
    price_s: float

    def beats(self, other: "Priced") -> bool:
        return self.price_s * (1 + MIN_GAIN) < other.price_s

    @property
    def is_unlimited(self) -> bool:
        """Whether only its hosts limit it, and it slows nobody, so that other links would gain nothing."""
        return not self.cost.uses_links or self.price_s <= self.cost.unlimited_s() * (1 + MIN_GAIN)

    @property
    def meets_neighbours(self) -> bool:
        return self.price_s > self.cost.idle_s() * (1 + MIN_GAIN)

    def mapping(self) -> WorkerMap:
        nodes, devices = self.draft.nodes, self.draft.devices
        if (reorder := self.layout.reorder) is None:
            return nodes, devices
        return reorder(nodes), devices if devices.count(devices[0]) == len(devices) else reorder(devices)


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


def in_layout(draft: Draft, layout: Layout) -> Priced:
    cost = cost_in(draft.variant.traffic, layout.axes, draft.embedding)
    return Priced(draft, layout, cost, cost.price_s())


def in_best_layout(first: Priced, layouts: Sequence[Layout]) -> Priced:
    """Returns the cheapest layout of the same nodes. Of those that cost about the same, the first wins."""
    draft, embedding, best = first.draft, first.draft.embedding, first
    # Where hosts are shared or the spine adds latency, layouts differ even if no link limits them.
    can_settle = not (embedding.hosts.shared or embedding.on_spine)
    if len(layouts) == 1 or (can_settle and first.is_unlimited):
        return first
    bounds, others = _FlowBounds(first), [layout for layout in layouts if layout is not first.layout]
    is_sampled = (sample := embedding.sample()) is not embedding
    if is_sampled:
        others = bounds.most_promising_first(others, sample)
    fruitless = 0
    for layout in others:
        known = len(bounds.exact)
        cost = bounds.cost_under(layout, best.price_s / (1 + MIN_GAIN))
        if (
            cost
            and (priced := Priced(draft, layout, cost, cost.price_s())).beats(best)
            and draft.allows(layout)
        ):
            best = priced
        elif is_sampled and len(bounds.exact) > known:
            fruitless += 1
        if fruitless == _MAX_FRUITLESS_LAYOUTS or (cost and can_settle and best.is_unlimited):
            break
    return best


class _FlowBounds:
    """The least that each flow can take on one embedding, by its pattern, which many layouts share.

    A layout is dropped as soon as these add up to too much, most often after its heaviest flow.
    """

    def __init__(self, first: Priced) -> None:
        self._traffic, self._embedding = first.cost.traffic, first.draft.embedding
        self._limit_s = first.price_s / (1 + MIN_GAIN)
        known = first.cost.flows
        self.exact = {pattern_of(own.flow, first.layout.axes).key: own for own in known}
        self._least_s = {key: own.seconds for key, own in self.exact.items()}
        has_same_hosts = not self._embedding.hosts.shared
        self._fixed = {own.flow: own for own in known if not own.flow.leaves_workers}  # alike in every layout
        self._fixed_s = sum([own.seconds for own in self._fixed.values()])
        self._floors = [
            (own.flow, own.unlimited_s() if has_same_hosts else 0)
            for own in sorted(known, key=lambda own: -own.flow.step_bytes * own.flow.ranks)
            if own.flow.leaves_workers
        ]
        self._floor_s = self._fixed_s + sum([floor_s for _, floor_s in self._floors])

    def most_promising_first(self, layouts: list[Layout], sample: Embedding) -> list[Layout]:
        """Orders layouts by their cost on a sample of the domains, and leaves out those that cannot win."""
        promising = []
        for layout in layouts:
            total_s = self._floor_s
            for flow, floor_s in self._floors:
                if (pattern := pattern_of(flow, layout.axes)).key not in self._least_s:
                    effort.spend(1)
                    self._least_s[pattern.key] = FlowCost(flow, pattern, sample).seconds
                total_s += self._least_s[pattern.key] - floor_s
                if total_s >= self._limit_s:
                    break
            else:
                promising.append((total_s, layout))
        least_s = min([total_s for total_s, _ in promising], default=inf) * (1 + MIN_GAIN)
        return [layout for _, layout in sorted(promising, key=lambda each: max(each[0], least_s))]

    def cost_under(self, layout: Layout, limit_s: float) -> Cost | None:
        """Returns the layout's cost, or None as soon as it is known to reach the limit."""
        patterns = [pattern_of(flow, layout.axes) for flow, _ in self._floors]
        least = [
            self._least_s.get(own.key, floor_s)
            for own, (_, floor_s) in zip(patterns, self._floors, strict=True)
        ]
        total_s = self._fixed_s + sum(least)
        for pattern, (flow, _), least_s in zip(patterns, self._floors, least, strict=True):
            if total_s >= limit_s:
                return None
            if (key := pattern.key) not in self.exact:
                effort.spend(1 + len(self._embedding.tori) * 8 + self._embedding.leaves // 16)
                self.exact[key] = FlowCost(flow, pattern, self._embedding)
                self._least_s[key] = self.exact[key].seconds
            total_s += self._least_s[key] - least_s
        if total_s >= limit_s:
            return None
        flows = [
            self._fixed.get(flow) or self.exact[pattern_of(flow, layout.axes).key]
            for flow in self._traffic.flows
        ]
        return Cost(self._traffic, flows)
