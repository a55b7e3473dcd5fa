"""A gang's communication in one step: what it takes, and what it costs the gangs that share its links."""

from functools import cached_property

from spanloom_gateway.core.cost.embedding import Embedding
from spanloom_gateway.core.cost.flows import FlowCost
from spanloom_gateway.core.cost.links import ChannelLoad, ChannelUse, Demands, harm_on
from spanloom_gateway.core.cost.patterns import pattern_of
from spanloom_gateway.core.cost.traffic import Traffic
from spanloom_gateway.core.grid import Axis
from spanloom_gateway.core.topology.load import LinkLoad
from spanloom_gateway.core.topology.routing import Channel


class Cost:
    def __init__(self, traffic: Traffic, flows: list[FlowCost]) -> None:
        self.traffic, self.flows = traffic, flows
        self.seconds = sum([flow.seconds for flow in flows])  # under the links' present load
        self.uses_links = any([flow.fill for flow in flows])  # noqa: C419 (a generator is slower)

    @cached_property
    def _idle(self) -> tuple[float, list[Demands]]:
        total_s, flows = 0.0, []
        for own in self.flows:
            seconds, fill_s, _ = own.fastest(fill := own.idle_fill())
            total_s += seconds
            flows.append((fill_s * own.flow.calls, max(fill, own.hosts.fill, own.local_s / fill_s)))
        return total_s, [Demands(busy_s / (self.traffic.step_s + total_s), limit) for busy_s, limit in flows]

    def idle_s(self) -> float:
        """Returns the seconds that it would take if no other gang used its links."""
        return self._idle[0]

    def unlimited_s(self) -> float:
        return sum([flow.unlimited_s() for flow in self.flows])

    def harm_gpus(self) -> float:
        """Returns the GPUs whose time it would cost the gangs that already use its links."""
        if not any(use.is_shared for flow in self.flows for use in flow.uses):
            return 0
        flows = zip(self.flows, self._idle[1], strict=True)
        on_tori = [use.harm(demands) for flow, demands in flows for use in flow.tori]
        return harm_on(self._on_channels()) + sum(on_tori)

    def price_s(self) -> float:
        """Returns its own seconds, and those of its step that waste as much GPU time as it costs others."""
        return self.seconds + self.harm_gpus() / self.traffic.gpus * (self.traffic.step_s + self.seconds)

    def loads(self) -> list[LinkLoad]:
        if not self.uses_links:
            return []
        flows, gpus = zip(self.flows, self._idle[1], strict=True), self.traffic.gpus
        on_tori = [use.load(demands, gpus) for flow, demands in flows for use in flow.tori]
        return [ChannelLoad(self._on_channels(), gpus), *on_tori]

    def _on_channels(self) -> list[tuple[ChannelUse, Demands]]:
        return [
            (use, own) for flow, own in zip(self.flows, self._idle[1], strict=True) for use in flow.channels
        ]

    def pressure(self) -> float:
        """Returns a measure that falls when any link is relieved, not only the busiest."""
        total = 0.0
        for flow, demands in zip(self.flows, self._idle[1], strict=True):
            hosts, busy_s = flow.hosts, demands.share * (self.traffic.step_s + self.idle_s())
            cubes = (
                sum([use.pressure() for use in flow.uses])
                + hosts.fill * hosts.fill * hosts.transfers / hosts.gbps
            )
            total += busy_s * busy_s * busy_s * cubes
        return total

    def bytes_on(self, channel: Channel) -> float:
        """Returns what a step sends over a global link or the spine."""
        return sum([own.flow.step_bytes * own.on_meshes.get(channel, 0) for own in self.flows])


def cost_in(traffic: Traffic, axes: tuple[Axis, ...], embedding: Embedding) -> Cost:
    """Returns the cost with the embedding's workers laid along these axes, the innermost first."""
    return Cost(traffic, [FlowCost(flow, pattern_of(flow, axes), embedding) for flow in traffic.flows])
