"""How long one flow takes on a placement: latency, plus bytes over the busiest link."""

from math import ceil
from operator import mul
from typing import TYPE_CHECKING

from spanloom_gateway.core.cost.embedding import Embedding
from spanloom_gateway.core.cost.links import ChannelUse, slowness_of
from spanloom_gateway.core.cost.patterns import Pattern
from spanloom_gateway.core.cost.traffic import Flow
from spanloom_gateway.core.topology.routing import Channel

if TYPE_CHECKING:
    from spanloom_gateway.core.cost.torus import TorusUse

_LAUNCH_S = 20e-6  # of each call
_LOCAL_LATENCY_S = 1e-6  # between two GPUs of one host
_NIC_LATENCY_S = 5e-6  # between two nodes under one switch
_LEVEL_LATENCY_S = 1e-6  # for each level that a message climbs, and each further hop in a torus
# Payload per unit of line rate: NCCL gets 370 GB/s of NVLink's 450, and 46 to 48 of a NIC's 50.
_LOCAL_BYTES_PER_GBIT = 0.82 * 1e9 / 8
_NETWORK_BYTES_PER_GBIT = 0.95 * 1e9 / 8

_Algorithm = tuple[float, float, str]  # a call's latency, its seconds for a fill of 1, and the name


class FlowCost:
    """A flow's time in one step, under the links' present load."""

    __slots__ = (
        "_algorithms",
        "_least_fill",
        "channels",
        "fill",
        "flow",
        "hosts",
        "local_s",
        "on_meshes",
        "seconds",
        "tori",
    )

    def __init__(self, flow: Flow, pattern: Pattern, embedding: Embedding) -> None:
        self.flow = flow
        self.hosts = hosts = embedding.hosts.use(flow, pattern)
        self.local_s = (
            flow.bytes_per_call * flow.sent / (hosts.port.gbps * _LOCAL_BYTES_PER_GBIT)
        )  # of a call
        self.channels: list[ChannelUse] = []
        self.tori: list[TorusUse] = []
        self.on_meshes: dict[Channel, int] = {}
        self.fill = self._least_fill = 0.0
        ring_s, hop_s = self._use_links(pattern, embedding) if hosts.transfers else (0, 0)
        self._algorithms = _algorithms(flow, hosts.transfers, ring_s, hop_s, embedding.has_sharp)
        self.seconds = self.fastest(self.fill)[0]

    def _use_links(self, pattern: Pattern, embedding: Embedding) -> tuple[float, float]:
        """Returns the latency that links add to a group's ring, and to the longest transfer."""
        fill, climbs, top, groups = 0.0, 0.0, 0, self.flow.groups
        for tier in embedding.tiers:
            total, counts = tier.transfers(pattern)
            if total > 0:
                climbs, top = climbs + total, max(top, tier.height)
                if counts:
                    self.channels.append(
                        use := ChannelUse(tier.uplinks, counts, max(map(mul, counts, tier.slowness)))
                    )
                    fill = max(fill, use.fill)
        for torus in embedding.tori:
            self._least_fill = torus.least_fill(pattern)
            if embedding.is_sample:
                fill = max(fill, self._least_fill, torus.mean_fill(pattern))
            elif routed := torus.use(pattern):
                self.tori.append(routed)
                fill, climbs, top = (
                    max(fill, routed.fill),
                    climbs + routed.further_hops,
                    max(top, routed.longest),
                )
        ring_s, hop_s = _LEVEL_LATENCY_S * climbs / groups, _LEVEL_LATENCY_S * top
        for mesh in embedding.meshes:
            total_s, longest_s = mesh.add_transfers(pattern, self.on_meshes)
            if longest_s:
                ring_s += max(total_s / groups, 2 * longest_s)  # a ring that goes out must come back
                hop_s += longest_s
        if self.on_meshes:
            channels, counts = [*self.on_meshes], [*self.on_meshes.values()]
            self.channels.append(
                use := ChannelUse(channels, counts, max(map(mul, counts, slowness_of(channels))))
            )
            fill = max(fill, use.fill)
        self.fill = fill
        return ring_s, hop_s

    def fastest(self, fill: float) -> _Algorithm:
        """Given the greatest fill of a link, returns a step's seconds in place of a call's latency."""
        fill, local_s, best = max(fill, self.hosts.fill), self.local_s, self._algorithms[0]
        seconds = best[0] + max(local_s, best[1] * fill)
        for other in self._algorithms[1:]:
            if (other_s := other[0] + max(local_s, other[1] * fill)) < seconds:
                seconds, best = other_s, other
        return (_LAUNCH_S + seconds) * self.flow.calls, best[1], best[2]

    @property
    def uses(self) -> "list[ChannelUse | TorusUse]":
        return [*self.channels, *self.tori]

    def idle_fill(self) -> float:
        return max([use.idle_fill() for use in self.uses], default=0)

    def unlimited_s(self) -> float:
        """Returns the seconds if only the hosts, and on a torus their own links, limited it."""
        return self.fastest(self._least_fill)[0] if self.fill > self.hosts.fill else self.seconds


def _algorithms(
    flow: Flow, transfers: float, ring_s: float, hop_s: float, has_sharp: bool
) -> list[_Algorithm]:
    """`transfers` are those between hosts, and the two latencies are what links add."""
    buffer_s = flow.transfer_bytes / _NETWORK_BYTES_PER_GBIT
    hop_s += _NIC_LATENCY_S if transfers else _LOCAL_LATENCY_S
    if flow.collective in ("send", "all-to-all"):
        return [(hop_s, flow.sent * buffer_s, "direct")]
    hosts = max(ceil(transfers / flow.groups), 2) if transfers else 0  # that a ring visits
    ring_s += flow.ranks * _LOCAL_LATENCY_S + hosts * (_NIC_LATENCY_S - _LOCAL_LATENCY_S)
    # Every piece of the buffer goes round all but one of the ring's links, and for an all-reduce twice.
    algorithms = [(flow.sent * ring_s, flow.sent * buffer_s, "ring")]
    if hosts and flow.collective == "all-reduce":
        inside_s = (flow.ranks / hosts - 1) * _LOCAL_LATENCY_S
        algorithms.append(
            (2 * (inside_s + (hosts - 1).bit_length() * hop_s), min(2, hosts - 1) * buffer_s, "tree")
        )
        if has_sharp:
            algorithms.append((2 * inside_s + hop_s, buffer_s, "SHARP"))
    return algorithms
