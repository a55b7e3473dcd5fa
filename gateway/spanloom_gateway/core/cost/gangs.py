"""The cost of a gang that has its placement, and the load that it keeps on the network."""

from collections.abc import Sequence
from functools import partial
from math import prod
from operator import itemgetter

from msgspec import Struct

from spanloom_gateway.core import effort
from spanloom_gateway.core.cost.embedding import SpineShare, embed
from spanloom_gateway.core.cost.model import Cost, cost_in
from spanloom_gateway.core.cost.traffic import traffic_of
from spanloom_gateway.core.demand import Demand, Sizes
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.footprint import Footprint, footprint_of
from spanloom_gateway.core.topology.load import LinkLoad, Sender
from spanloom_gateway.core.topology.node import Node
from spanloom_gateway.core.topology.spine import Link
from spanloom_schemas.log.gang import Devices, Placement
from spanloom_schemas.values import to_milli

_WORKERS_PER_STEP = 16


class PlacedCost(Struct, frozen=True):
    cost: Cost
    nodes: Sequence[Node]  # of the workers that have ranks, in their order
    spine: SpineShare | None


class _SpineLoad(Struct, frozen=True):
    mbps: dict[tuple[Link, str], int]  # from each end

    def add(self, times: int) -> None:
        for (link, end), mbps in self.mbps.items():
            link.load_mbps[end] += mbps * times


def gang_footprint(federation: Federation, demand: Demand, placement: Placement) -> Footprint:
    """Returns what a gang occupies, with its traffic if it can have any between nodes."""
    parts, sender = placement.parts, None
    if demand.gpus and (len(parts) > 1 or len(parts[0].nodes) > 1):
        measure = partial(_loads, federation, demand, placement)
        sender = Sender(federation.load, [part.cluster for part in parts], bool(placement.spine), measure)
    return footprint_of(
        federation, placement, demand.host, demand.host_of_each() if demand.sets else (), sender
    )


def can_contend(federation: Federation, placement: Placement) -> bool:
    """Whether the gang may share a link. On a tree with full bandwidth, its NICs fill first."""
    return bool(placement.spine or federation.clusters[placement.parts[0].cluster].inventory.network)


def _loads(federation: Federation, demand: Demand, placement: Placement) -> list[LinkLoad]:
    if not can_contend(federation, placement):
        return []
    effort.spend(sum([len(part.nodes) for part in placement.parts]) // _WORKERS_PER_STEP + 4)
    if (placed := cost_of(federation, demand, placement)) is None:
        return []
    cost = placed.cost
    if placed.spine is None:
        return cost.loads()
    step_s, ends = cost.traffic.step_s + cost.idle_s(), placed.spine.channels
    mbps = {end: round(cost.bytes_on(channel) * 8 / 1e6 / step_s) for end, channel in ends.items()}
    return [*cost.loads(), _SpineLoad(mbps)]


def cost_of(federation: Federation, demand: Demand, placement: Placement) -> PlacedCost | None:
    """Prices a gang with GPUs under the links' present load. None: the hardware can no longer run it."""
    if (workers := worker_map_of(federation, placement)) is None:
        return None
    nodes, devices = workers
    if demand.sets:
        ranks = [(node, own) for node, own in zip(nodes, devices, strict=True) if own.gpus]
        nodes, devices = [node for node, _ in ranks], [own for _, own in ranks]
    gpus_per_worker = min(len(own.gpus) for own in placement.devices if own.gpus)
    traffic = traffic_of(demand.model, _sizes_at(demand, len(nodes) * gpus_per_worker), gpus_per_worker)
    held = {federation.spine.links[hold.between]: to_milli(hold.gbps) for hold in placement.spine}
    spine = SpineShare(federation, held) if held else None
    return PlacedCost(cost_in(traffic, traffic.axes, embed(federation, nodes, devices, spine)), nodes, spine)


def _sizes_at(demand: Demand, ranks: int) -> Sizes:
    """Returns the job's dimensions on this many ranks. Unequal workers count as equal to their smallest."""
    replica = prod([size for name, size in demand.sizes if name != "data"])
    if ranks % replica:
        return tuple([(name, ranks if name == "data" else 1) for name, _ in demand.sizes])
    return tuple([(name, ranks // replica if name == "data" else size) for name, size in demand.sizes])


def worker_map_of(
    federation: Federation, placement: Placement
) -> tuple[Sequence[Node], Sequence[Devices]] | None:
    """Returns each worker's node and devices, or None if the hardware can no longer run the placement."""
    nodes: list[Node] = []
    numbers: list[int] = []
    devices = placement.devices
    highest = [max(each.gpus, default=-1) for each in devices]
    for part in placement.parts:
        cluster = federation.clusters[part.cluster]
        own = [*map(cluster.nodes.__getitem__, part.nodes)]
        is_whole = len(cluster.nodes) == cluster.types.total()  # no node has left the inventory
        if not is_whole or max(highest) >= min(kind.gpus for kind in cluster.types):
            for node, number in zip(own, part.devices, strict=True):
                if node.leaf is None or highest[number] >= node.type.gpus:
                    return None
        nodes += own
        numbers += part.devices
    if len(placement.parts) > 1:
        workers = [worker for part in placement.parts for worker in part.workers]
        in_rank_order = itemgetter(*sorted(range(len(workers)), key=workers.__getitem__))
        nodes, numbers = in_rank_order(nodes), in_rank_order(numbers)
    return nodes, [devices[number] for number in numbers] if len(devices) > 1 else [devices[0]] * len(nodes)
