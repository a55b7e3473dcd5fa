"""How long a step's communication takes on a placement: latency, plus bytes over the busiest link."""

from collections.abc import Sequence
from math import ceil, inf, log2
from operator import attrgetter, truediv
from typing import Final

from msgspec import Struct

from spanloom_gateway.core.placement.cost.loads import LOCAL_LATENCY_S, Attachment, Load, LoadModel
from spanloom_gateway.core.placement.cost.traffic import Flow
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.node import Node
from spanloom_gateway.core.topology.routing import Channel
from spanloom_gateway.core.topology.spine import Link
from spanloom_schemas.log.gang import Devices

_LAUNCH_S = 20e-6  # of each call
# Payload per unit of line rate: NCCL gets 370 GB/s of NVLink's 450, and 46 to 48 of a NIC's 50.
_LOCAL_BYTES_PER_GBIT = 0.82 * 1e9 / 8
_NETWORK_BYTES_PER_GBIT = 0.95 * 1e9 / 8
_NO_CHANNEL = Channel("nothing", inf)
# A unit of work is one edge followed. It is counted, not timed, so that decisions repeat exactly.
MAX_WORK: Final = 60_000  # for one search, which blocks every other decision
_WORK_PER_WORKER = 6
_WORK_PER_FLOW = 50


class Timing(Struct, frozen=True):
    """The cost of one flow in one step."""

    seconds: float
    algorithm: str
    bottleneck: Channel
    spine_bytes: float  # on the busiest spine link
    # Falls when any link is relieved, not only the busiest, and so guides the local search.
    pressure: float


def min_work(flows: Sequence[Flow], workers: int) -> int:
    """Returns the work of timing one placement, not counting the hops of its routes."""
    return _WORK_PER_WORKER * workers + sum([_WORK_PER_FLOW + flow.edges for flow in flows])


class CostModel:
    """Times placements on an otherwise idle fabric, and counts the work that this takes."""

    def __init__(self, federation: Federation, held_mbps: dict[Link, int]) -> None:
        self.federation, self.held_mbps = federation, held_mbps
        self._load_model = LoadModel(federation, held_mbps)
        self.work = 0  # so far
        self._last_work = 0

    @property
    def is_exhausted(self) -> bool:
        """Whether timing another placement like the last would exceed `MAX_WORK`."""
        return self.work + self._last_work > MAX_WORK

    def time(self, flows: Sequence[Flow], nodes: Sequence[Node], devices: Sequence[Devices]) -> list[Timing]:
        """Returns the timing of each flow, for workers on these nodes and devices in rank order."""
        gang = self._load_model.locate(nodes, devices)
        loads = [self._load_model.load(flow, gang) for flow in flows]
        self._last_work = min_work(flows, len(nodes)) + sum([load.hops for load in loads])
        self.work += self._last_work
        has_sharp = not self.held_mbps and self.federation.clusters[nodes[0].cluster].routing.network.sharp
        return [self._time(flow, gang, load, has_sharp) for flow, load in zip(flows, loads, strict=True)]

    def _time(self, flow: Flow, gang: Attachment, load: Load, has_sharp: bool) -> Timing:
        fills = [*map(truediv, load.nics, 2 * gang.host_gbps)]
        fills += [sent / channel.gbps for channel, sent in load.channels.items()]
        peak = max(fills, default=0)
        network_s = flow.bytes_per_call * peak / _NETWORK_BYTES_PER_GBIT
        port = min(load.ports, key=attrgetter("gbps"), default=_NO_CHANNEL)
        local_s = flow.bytes_per_call * flow.sent / (port.gbps * _LOCAL_BYTES_PER_GBIT)
        seconds, algorithm, sent = min(
            [
                (latency_s + max(local_s, sent * network_s), algorithm, sent)
                for algorithm, latency_s, sent in _algorithms(flow, load, has_sharp)
            ]
        )
        on_spine = max([load.channels.get(link, 0) for link in self._load_model.spine.values()], default=0)
        cubes = sum([fill * fill * fill for fill in fills]) / _NETWORK_BYTES_PER_GBIT**3
        cubes += sum([uses / (used.gbps * _LOCAL_BYTES_PER_GBIT) ** 3 for used, uses in load.ports.items()])
        return Timing(
            seconds=(_LAUNCH_S + seconds) * flow.calls,
            algorithm=algorithm,
            bottleneck=_channel_at(fills.index(peak), gang, load) if sent * network_s > local_s else port,
            spine_bytes=flow.output_bytes * on_spine,
            pressure=flow.bytes_per_call * flow.calls * cubes ** (1 / 3),
        )


def _channel_at(index: int, gang: Attachment, load: Load) -> Channel:
    """Returns the channel at an index into the load's NICs followed by its channels."""
    if index >= len(load.nics):
        return list(load.channels)[index - len(load.nics)]
    host = index % len(gang.host_names)
    return Channel(f"the NICs of {gang.host_names[host]}", gang.host_gbps[host])


def _algorithms(flow: Flow, load: Load, has_sharp: bool) -> list[tuple[str, float, float]]:
    """Returns each algorithm's name, its latency, and the share of the buffer that leaves a host."""
    if flow.collective in ("send", "all-to-all"):
        return [("direct", load.hop_s or LOCAL_LATENCY_S, flow.sent)]
    # Every piece of the buffer goes round all but one of the ring's links, and for an all-reduce twice.
    algorithms = [("ring", flow.sent * load.ring_s, flow.sent)]
    if flow.collective == "all-reduce" and load.hosts > 1:
        inside_s = (flow.ranks / load.hosts - 1) * LOCAL_LATENCY_S
        tree_s = 2 * (inside_s + ceil(log2(load.hosts)) * load.hop_s)
        algorithms.append(("tree", tree_s, min(2, load.hosts - 1)))
        if has_sharp:
            algorithms.append(("SHARP", 2 * inside_s + load.hop_s, 1))
    return algorithms
