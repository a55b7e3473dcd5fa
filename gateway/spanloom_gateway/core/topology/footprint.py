"""What a placement occupies, in the terms of the index."""

from collections import Counter
from collections.abc import Collection, Iterator, Set

from msgspec import Struct
from msgspec.structs import replace

from spanloom_gateway.core.topology.bits import mask_of
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.node import SHARED, HostResources, Node
from spanloom_gateway.core.topology.spine import Link
from spanloom_schemas.log.gang import Placement
from spanloom_schemas.values import to_milli


class NodeAllocation(Struct, frozen=True, eq=False):
    """What a gang holds in one cluster: a node and a mask of GPUs for each worker."""

    nodes: list[Node]
    gpus: list[int]
    host: HostResources
    gpu_count: int
    pool: tuple[str, str]  # the cluster and the model
    booked_gpus: Counter[tuple[str, str]]  # the federation's, by pool
    sole_tenant: str = SHARED

    def __iter__(self) -> Iterator[tuple[Node, int]]:
        return zip(self.nodes, self.gpus)  # noqa: B905 (a keyword doubles the cost of this, for every booking)

    def take(self) -> None:
        self.booked_gpus[self.pool] += self.gpu_count
        for node, gpus in self:
            node.take(gpus, self.host, self.sole_tenant)

    def release(self) -> None:
        self.booked_gpus[self.pool] -= self.gpu_count
        for node, gpus in self:
            node.release(gpus, self.host, self.sole_tenant)

    def broken_node(self) -> Node | None:
        for node, gpus in self:
            if not node.can_run(gpus):
                return node
        return None

    def overbooked_nodes(self) -> set[Node]:
        return {node for node, gpus in self if node.is_overbooked(gpus, self.host)}

    def only(self, workers: list[int]) -> "NodeAllocation":
        gpu_count = self.gpu_count // len(self.nodes) * len(workers)
        return replace(
            self,
            nodes=[self.nodes[at] for at in workers],
            gpus=[self.gpus[at] for at in workers],
            gpu_count=gpu_count,
        )


class LinkAllocation(Struct, frozen=True, eq=False):
    mbps: dict[Link, int]

    def take(self) -> None:
        for link, mbps in self.mbps.items():
            link.reserve(mbps)

    def release(self) -> None:
        for link, mbps in self.mbps.items():
            link.reserve(-mbps)

    def overbooked_links(self) -> set[Link]:
        """With those that draw on the same ports, since leaving any of them may make the room."""
        return {rival for link in self.mbps if link.free_mbps < 0 for rival in link.rivals()}


class Footprint(Struct, frozen=True):
    nodes: dict[str, NodeAllocation]  # by cluster
    links: LinkAllocation

    @property
    def gpus(self) -> int:
        return sum([holds.gpu_count for holds in self.nodes.values()])

    def gpus_in(self, clusters: Collection[str]) -> int:
        return sum([holds.gpu_count for cluster, holds in self.nodes.items() if cluster in clusters])

    def take(self) -> None:
        self.links.take()
        for holds in self.nodes.values():
            holds.take()

    def release(self) -> None:
        self.links.release()
        for holds in self.nodes.values():
            holds.release()

    def all_nodes(self) -> set[Node]:
        return {node for holds in self.nodes.values() for node in holds.nodes}

    def touches(self, nodes: Set[Node], links: Set[Link]) -> bool:
        on_nodes = any(not nodes.isdisjoint(holds.nodes) for holds in self.nodes.values())
        return on_nodes or any(not links.isdisjoint(link.rivals()) for link in self.links.mbps)

    def split(self, gpus: int) -> tuple["Footprint", "Footprint"]:
        """Neighbouring workers with at least this many GPUs, with the links; and the other workers."""
        first, rest = {}, {}
        for cluster, holds in sorted(self.nodes.items(), key=lambda part: -part[1].gpu_count):
            places = [(node.leaf.index if node.leaf else 0, node.position) for node in holds.nodes]
            workers = sorted(range(len(places)), key=places.__getitem__)
            count = max(-(-gpus * len(workers) // holds.gpu_count), 0)
            if workers[:count]:
                first[cluster] = holds.only(workers[:count])
            if workers[count:]:
                rest[cluster] = holds.only(workers[count:])
            gpus -= holds.gpu_count
        return Footprint(first, self.links), Footprint(rest, LinkAllocation({}))


def footprint_of(federation: Federation, placement: Placement, host: HostResources) -> Footprint:
    """Nodes and links are never forgotten, so whatever a decision named is still there to look up."""
    masks = [mask_of(devices.gpus) for devices in placement.devices]
    nodes = {}
    for part in placement.parts:
        known = federation.clusters[part.cluster].nodes
        nodes[part.cluster] = NodeAllocation(
            nodes=[known[name] for name in part.nodes],
            gpus=[masks[at] for at in part.devices],
            host=host,
            gpu_count=len(part.nodes) * masks[0].bit_count(),
            pool=(part.cluster, placement.model),
            booked_gpus=federation.booked_gpus,
            sole_tenant=placement.sole_tenant,
        )
    links = {federation.spine.links[hold.between]: to_milli(hold.gbps) for hold in placement.spine}
    return Footprint(nodes, LinkAllocation(links))
