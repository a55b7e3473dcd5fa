"""One cluster's nodes, filed by leaf and by room, and the indexes over them."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from itertools import islice

from spanloom_gateway.core.topology.bits import toggle
from spanloom_gateway.core.topology.capacity import CapacityIndex
from spanloom_gateway.core.topology.fabric import Fabric
from spanloom_gateway.core.topology.node import Availability, Leaf, Node, NodeType, node_type
from spanloom_gateway.core.topology.shape import WorkerShape
from spanloom_gateway.core.topology.tree import DomainTree, build_tree, with_whole_racks
from spanloom_schemas.spec.hardware import Health, Inventory

# An index that is dropped is built again from the leaves when it is next wanted.
_MAX_INDEXES = 64
_MAX_INDEXES_KEPT_FRESH = 8


class Cluster:
    """Built anew from each changed inventory. It takes over the nodes of the one before, bookings and all."""

    def __init__(self, name: str, inventory: Inventory, before: "Cluster | None" = None) -> None:
        self.name = name
        self.inventory = inventory
        self.tree = build_tree(inventory)
        self.nodes: dict[str, Node] = before.nodes if before else {}  # all that were ever reported
        self.degraded_nodes: set[Node] = before.degraded_nodes if before else set()
        self._touched: set[int] = set()
        self._indexes: dict[WorkerShape, CapacityIndex] = {}
        self._empty_indexes: dict[WorkerShape, CapacityIndex] = {}
        self.leaves = [Leaf(index, groups, self._touched) for index, groups in enumerate(self.tree.groups)]
        self.types = Counter[NodeType]()
        self._rooms = [leaf.nodes_by_availability for leaf in self.leaves]
        self._empty_rooms: list[dict[Availability, int]] = [{} for _ in self.leaves]
        self._file_nodes()

    @cached_property
    def rack_tree(self) -> DomainTree:
        """For jobs that are bound to a level which NVLink domains cross."""
        return with_whole_racks(self.inventory, self.tree)

    @cached_property
    def wires(self) -> Fabric:
        return Fabric(self.name, self.inventory)

    def _file_nodes(self) -> None:
        for known in self.nodes.values():
            known.leaf = None
        used = {(group.profile, group.nvlink_domain is not None) for group in self.inventory.groups}
        types = {key: node_type(self.inventory.profiles[key[0]], key[1]) for key in used}
        for leaf, groups in zip(self.leaves, self.tree.groups, strict=True):
            for group in groups:
                kind = types[group.profile, group.nvlink_domain is not None]
                if nodes := self._adopt(leaf, group.names, kind):
                    mask = ((1 << len(nodes)) - 1) << len(leaf.nodes)
                    toggle(self._empty_rooms[leaf.index], kind.empty_availability, mask)
                    self.types[kind] += len(nodes)
                    leaf.add(nodes)

    def _adopt(self, leaf: Leaf, names: Iterable[str], kind: NodeType) -> list[Node]:
        """A name that is reported twice counts once."""
        nodes = []
        for name in names:
            node = self.nodes.get(name) or self.nodes.setdefault(name, Node(self.name, name, kind))
            if node.leaf is None:
                if node.type is not kind:
                    node.type = kind
                    node.availability = node.compute_availability()
                node.leaf = leaf
                nodes.append(node)
        return nodes

    def set_health(self, node: Node, health: Health, gpu: int | None) -> None:
        node.set_health(health, gpu)
        if node.health != "healthy" or node.faulty or node.throttled:
            self.degraded_nodes.add(node)
        else:
            self.degraded_nodes.discard(node)

    def capacity(self, shape: WorkerShape) -> CapacityIndex:
        """What is free now."""
        if self._touched:
            self._mark_stale()
        counts = self._indexes.get(shape) or self._new_index(self._indexes, self._rooms, shape)
        if counts.stale:
            counts.refresh()
        return counts

    def refresh_indexes(self) -> None:
        """Count now what the next search would otherwise have to. For when there is nothing else to do."""
        if self._touched:
            self._mark_stale()
        for counts in islice(reversed(self._indexes.values()), _MAX_INDEXES_KEPT_FRESH):
            if counts.stale:
                counts.refresh()

    def _mark_stale(self) -> None:
        for counts in self._indexes.values():
            counts.stale |= self._touched
        self._touched.clear()

    def capacity_if_empty(self, shape: WorkerShape) -> CapacityIndex:
        """What would be free with nothing running and everything healthy."""
        return self._empty_indexes.get(shape) or self._new_index(
            self._empty_indexes, self._empty_rooms, shape
        )

    def _new_index(
        self, kept: dict[WorkerShape, CapacityIndex], rooms: list[dict[Availability, int]], shape: WorkerShape
    ) -> CapacityIndex:
        if len(kept) >= _MAX_INDEXES:
            del kept[next(iter(kept))]
        counts = kept[shape] = CapacityIndex(self.rack_tree if shape.whole_racks else self.tree, rooms, shape)
        counts.refresh()
        return counts
