"""The GPUs, host resources and spine bandwidth that a placement occupies."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence, Set
from functools import lru_cache
from itertools import repeat
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from spanloom_gateway.core.topology.bits import mask_of
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.load import Sender
from spanloom_gateway.core.topology.node import SHARED, HostResources, Node, update_nodes
from spanloom_gateway.core.topology.spine import Link
from spanloom_schemas.log.gang import Placement
from spanloom_schemas.values import to_milli

_GPU_COUNT = attrgetter("gpu_count")


class NodeAllocation(Struct, frozen=True, eq=False):
    """A gang's part in one cluster: a node and a mask of GPUs for each worker."""

    nodes: list[Node]
    gpus: list[int]
    host: HostResources
    gpu_count: int
    pool: tuple[str, str]  # the cluster and the model
    booked_gpus: Counter[tuple[str, str]]  # the federation's, by pool
    sole_tenant: str = SHARED
    hosts: Sequence[HostResources] = ()  # each worker's, in place of `host`, if the workers differ

    def __iter__(self) -> Iterator[tuple[Node, int]]:
        return zip(self.nodes, self.gpus)  # noqa: B905 (a keyword doubles the cost of this, for every booking)

    def workers(self) -> Iterator[tuple[Node, int, HostResources]]:
        return zip(self.nodes, self.gpus, self.hosts or repeat(self.host))  # noqa: B905

    def take(self) -> None:
        self.book()
        update_nodes(self.nodes)

    def release(self) -> None:
        self.unbook()
        update_nodes(self.nodes)

    def book(self) -> None:
        """Leaves the nodes' availability for the caller to update, as `unbook` does."""
        self.booked_gpus[self.pool] += self.gpu_count
        for node, gpus, host in self.workers():
            node.book(gpus, host, self.sole_tenant)

    def unbook(self) -> None:
        self.booked_gpus[self.pool] -= self.gpu_count
        for node, gpus, host in self.workers():
            node.unbook(gpus, host, self.sole_tenant)

    def broken_node(self) -> Node | None:
        """Returns the first node that can no longer run its worker, if any."""
        for node, gpus in self:
            if not node.can_run(gpus):
                return node
        return None

    def overbooked_nodes(self) -> set[Node]:
        return {node for node, gpus, host in self.workers() if node.is_overbooked(gpus, host)}

    def only(self, workers: list[int]) -> "NodeAllocation":
        """Returns the allocation of just these workers, of a gang whose workers are equal."""
        nodes, gpus = [self.nodes[worker] for worker in workers], [self.gpus[worker] for worker in workers]
        return replace(self, nodes=nodes, gpus=gpus, gpu_count=self.gpu_count // len(self.nodes) * len(nodes))


class LinkAllocation(Struct, eq=False):
    """What a gang reserves on the spine, and the traffic that it puts on every link."""

    mbps: dict[Link, int]
    sender: Sender | None = None

    def take(self) -> None:
        for link, mbps in self.mbps.items():
            link.reserve(mbps)
        if self.sender:
            self.sender.book(1)

    def release(self) -> None:
        for link, mbps in self.mbps.items():
            link.reserve(-mbps)
        if self.sender:
            self.sender.book(-1)

    def clear(self) -> None:
        self.mbps, self.sender = {}, None

    def overbooked_links(self) -> set[Link]:
        """Returns the overbooked links and those that share their ports, since any may free a port."""
        return {other for link in self.mbps if link.free_mbps < 0 for other in link.competing_links()}


class Footprint(Struct, frozen=True):
    nodes: dict[str, NodeAllocation]  # by cluster
    links: LinkAllocation

    @property
    def gpus(self) -> int:
        return sum(map(_GPU_COUNT, self.nodes.values()))

    def gpus_in(self, clusters: Collection[str]) -> int:
        return sum([held.gpu_count for cluster, held in self.nodes.items() if cluster in clusters])

    def take(self) -> None:
        self.links.take()
        for allocation in self.nodes.values():
            allocation.take()

    def release(self) -> None:
        self.links.release()
        for allocation in self.nodes.values():
            allocation.release()

    def all_nodes(self) -> set[Node]:
        return {node for allocation in self.nodes.values() for node in allocation.nodes}

    def touches(self, nodes: Set[Node], links: Set[Link]) -> bool:
        on_nodes = any(not nodes.isdisjoint(allocation.nodes) for allocation in self.nodes.values())
        return on_nodes or any(not links.isdisjoint(link.competing_links()) for link in self.links.mbps)

    def split(self, gpus: int) -> tuple["Footprint", "Footprint"]:
        """Splits off adjacent workers with at least `gpus` GPUs, which keep the links, from the rest."""
        first, rest = {}, {}
        for cluster, allocation in sorted(self.nodes.items(), key=lambda part: -part[1].gpu_count):
            positions = [(node.leaf.index if node.leaf else 0, node.position) for node in allocation.nodes]
            workers = sorted(range(len(positions)), key=positions.__getitem__)
            count = max(-(-gpus * len(workers) // allocation.gpu_count), 0)
            if workers[:count]:
                first[cluster] = allocation.only(workers[:count])
            if workers[count:]:
                rest[cluster] = allocation.only(workers[count:])
            gpus -= allocation.gpu_count
        return Footprint(first, self.links), Footprint(rest, LinkAllocation({}))


def take_all(footprints: Iterable[Footprint]) -> None:
    """Takes many footprints, and updates each of the nodes that they share only once."""
    nodes: list[Node] = []
    for footprint in footprints:
        footprint.links.take()
        for allocation in footprint.nodes.values():
            allocation.book()
            nodes += allocation.nodes
    update_nodes(dict.fromkeys(nodes))


def release_all(footprints: Iterable[Footprint]) -> None:
    nodes: list[Node] = []
    for footprint in footprints:
        footprint.links.release()
        for allocation in footprint.nodes.values():
            allocation.unbook()
            nodes += allocation.nodes
    update_nodes(dict.fromkeys(nodes))


_mask_of = lru_cache(maxsize=4096)(mask_of)


def footprint_of(
    federation: Federation,
    placement: Placement,
    host: HostResources,
    hosts: Sequence[HostResources] = (),
    sender: Sender | None = None,
) -> Footprint:
    """Resolves a placement's names. Nodes and links are never deleted, so this cannot fail.

    `hosts` has each worker's host resources, if the workers differ.
    """
    masks = [_mask_of(devices.gpus) for devices in placement.devices]
    nodes = {}
    for part in placement.parts:
        by_name = federation.clusters[part.cluster].nodes
        gpus = [*map(masks.__getitem__, part.devices)]
        nodes[part.cluster] = NodeAllocation(
            nodes=[*map(by_name.__getitem__, part.nodes)],
            gpus=gpus,
            host=host,
            gpu_count=sum(map(int.bit_count, gpus)) if hosts else len(gpus) * masks[0].bit_count(),
            pool=(part.cluster, placement.model),
            booked_gpus=federation.booked_gpus,
            sole_tenant=placement.sole_tenant,
            hosts=[hosts[worker] for worker in part.workers] if hosts else (),
        )
    links = {federation.spine.links[hold.between]: to_milli(hold.gbps) for hold in placement.spine}
    return Footprint(nodes, LinkAllocation(links, sender))
