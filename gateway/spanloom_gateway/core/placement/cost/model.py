"""How long a step's communication takes on a placement: latency, plus bytes over the fullest link."""

from collections.abc import Sequence
from math import ceil, inf, log2
from operator import attrgetter, truediv
from typing import Final

from msgspec import Struct

from spanloom_gateway.core.placement.cost.loads import LOCAL_LATENCY_S, Gang, Load, LoadModel
from spanloom_gateway.core.placement.cost.traffic import Flow
from spanloom_gateway.core.topology.fabric import Channel
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.node import Node
from spanloom_gateway.core.topology.spine import Link
from spanloom_schemas.log.gang import Devices

_LAUNCH_S = 20e-6  # of each call
# Payload per unit of line rate: NCCL gets 370 GB/s of NVLink's 450, and 46 to 48 of a NIC's 50.
_LOCAL_BYTES_PER_GBIT = 0.82 * 1e9 / 8
_NETWORK_BYTES_PER_GBIT = 0.95 * 1e9 / 8
_NO_WIRE = Channel("nothing", inf)
# Work is counted in the time that following one edge takes, and never read from a clock.
MAX_WORK: Final = 60_000  # in one search, for which every other decision waits
_WORK_PER_WORKER = 6
_WORK_PER_FLOW = 50


class Timing(Struct, frozen=True):
    """Of one flow, in one step."""

    seconds: float
    algorithm: str
    bottleneck: Channel
    spine_bytes: float  # on the spine link that carries most
    # Falls when any link is relieved, not just the fullest, and so shows a search which way to go.
    pressure: float


def least_work(flows: Sequence[Flow], workers: int) -> int:
    """Of timing one placement. Its routes add to this."""
    return _WORK_PER_WORKER * workers + sum([_WORK_PER_FLOW + flow.edges for flow in flows])


class CostModel:
    """Takes the fabric to be otherwise idle."""

    def __init__(self, federation: Federation, held_mbps: dict[Link, int]) -> None:
        self.federation, self.held_mbps = federation, held_mbps
        self._fabric = LoadModel(federation, held_mbps)
        self.work = 0  # so far
        self._last_work = 0

    @property
    def is_spent(self) -> bool:
        """Whether timing another placement like the last would take a search over its allowance."""
        return self.work + self._last_work > MAX_WORK

    def time(self, flows: Sequence[Flow], nodes: Sequence[Node], devices: Sequence[Devices]) -> list[Timing]:
        fabric = self._fabric
        gang = fabric.seat(nodes, devices)
        loads = [fabric.load(flow, gang) for flow in flows]
        self._last_work = least_work(flows, len(nodes)) + sum([load.hops for load in loads])
        self.work += self._last_work
        in_switches = not fabric.spine and self.federation.clusters[nodes[0].cluster].wires.network.sharp
        return [self._time(flow, gang, load, in_switches) for flow, load in zip(flows, loads, strict=True)]

    def _time(self, flow: Flow, gang: Gang, load: Load, in_switches: bool) -> Timing:
        fills = [*map(truediv, load.nics, 2 * gang.host_gbps)]
        fills += [sent / wire.gbps for wire, sent in load.wires.items()]
        most = max(fills, default=0)
        network_s = flow.bytes_per_call * most / _NETWORK_BYTES_PER_GBIT
        port = min(load.ports, key=attrgetter("gbps"), default=_NO_WIRE)
        local_s = flow.bytes_per_call * flow.sent / (port.gbps * _LOCAL_BYTES_PER_GBIT)
        seconds, algorithm, sent = min(
            [
                (latency_s + max(local_s, sent * network_s), algorithm, sent)
                for algorithm, latency_s, sent in _algorithms(flow, load, in_switches)
            ]
        )
        on_spine = max([load.wires.get(wire, 0) for wire in self._fabric.spine.values()], default=0)
        cubes = sum([fill * fill * fill for fill in fills]) / _NETWORK_BYTES_PER_GBIT**3
        cubes += sum([uses / (own.gbps * _LOCAL_BYTES_PER_GBIT) ** 3 for own, uses in load.ports.items()])
        return Timing(
            seconds=(_LAUNCH_S + seconds) * flow.calls,
            algorithm=algorithm,
            bottleneck=_wire_at(fills.index(most), gang, load) if sent * network_s > local_s else port,
            spine_bytes=flow.output_bytes * on_spine,
            pressure=flow.bytes_per_call * flow.calls * cubes ** (1 / 3),
        )


def _wire_at(at: int, gang: Gang, load: Load) -> Channel:
    """Counting the load's NICs, and then its wires."""
    if at >= len(load.nics):
        return list(load.wires)[at - len(load.nics)]
    host = at % len(gang.host_names)
    return Channel(f"the NICs of {gang.host_names[host]}", gang.host_gbps[host])


def _algorithms(flow: Flow, load: Load, in_switches: bool) -> list[tuple[str, float, float]]:
    """Each way to run the flow: its name, its latency, and the share of the buffer that leaves a host."""
    if flow.collective in ("send", "all-to-all"):
        return [("direct", load.hop_s or LOCAL_LATENCY_S, flow.sent)]
    # Every piece of the buffer goes round all but one of the ring's links, and for an all-reduce twice.
    ways = [("ring", flow.sent * load.ring_s, flow.sent)]
    if flow.collective == "all-reduce" and load.hosts > 1:
        inside_s = (flow.ranks / load.hosts - 1) * LOCAL_LATENCY_S
        ways.append(("tree", 2 * (inside_s + ceil(log2(load.hosts)) * load.hop_s), min(2, load.hosts - 1)))
        if in_switches:
            ways.append(("SHARP", 2 * inside_s + load.hop_s, 1))
    return ways
