"""One cluster's nodes, filed by leaf and by room, and the indexes over them."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from itertools import groupby, islice
from operator import attrgetter

from spanloom_gateway.core.topology.bits import toggle
from spanloom_gateway.core.topology.counts import Counts
from spanloom_gateway.core.topology.node import Node, NodeType, Room, node_type
from spanloom_gateway.core.topology.shape import WorkerShape
from spanloom_gateway.core.topology.tree import DomainTree, build_tree, with_whole_racks
from spanloom_gateway.core.topology.wires import Wires
from spanloom_schemas.hardware import Health, Inventory, NodeGroup

# An index that is dropped is built again from the leaves when it is next wanted.
_MAX_INDEXES = 64
_MAX_INDEXES_KEPT_FRESH = 8


class Leaf:
    """A lowest domain, such as a rack."""

    __slots__ = ("_touched", "index", "nodes", "nvlink_domain", "path", "rooms")

    def __init__(self, index: int, groups: list[NodeGroup], touched: set[int]) -> None:
        self.index = index
        self.path = groups[0].path if groups else ()  # through the declared levels
        self.nvlink_domain = groups[0].nvlink_domain if groups else None
        self.nodes: list[Node] = []
        self.rooms: dict[Room, int] = {}  # masks of nodes
        self._touched = touched

    def add(self, nodes: list[Node]) -> None:
        for place, node in enumerate(nodes, len(self.nodes)):
            node.place = place
        for room, alike in groupby(nodes, attrgetter("room")):
            first = len(self.nodes)
            self.nodes += alike
            toggle(self.rooms, room, (1 << len(self.nodes)) - (1 << first))

    def move(self, bit: int, before: Room, after: Room) -> None:
        rooms = self.rooms
        if rest := rooms[before] ^ bit:
            rooms[before] = rest
        else:
            del rooms[before]
        rooms[after] = rooms.get(after, 0) | bit
        self._touched.add(self.index)


class Cluster:
    """Built anew from each changed inventory. It takes over the nodes of the one before, bookings and all."""

    def __init__(self, name: str, inventory: Inventory, before: "Cluster | None" = None) -> None:
        self.name = name
        self.inventory = inventory
        self.tree = build_tree(inventory)
        self.nodes: dict[str, Node] = before.nodes if before else {}  # all that were ever reported
        self.unwell: set[Node] = before.unwell if before else set()
        self._touched: set[int] = set()
        self._indexes: dict[WorkerShape, Counts] = {}
        self._empty_indexes: dict[WorkerShape, Counts] = {}
        self.leaves = [Leaf(index, groups, self._touched) for index, groups in enumerate(self.tree.groups)]
        self.types = Counter[NodeType]()
        self._rooms = [leaf.rooms for leaf in self.leaves]
        self._empty_rooms: list[dict[Room, int]] = [{} for _ in self.leaves]
        self._file_nodes()

    @cached_property
    def rack_tree(self) -> DomainTree:
        """For jobs that are bound to a level which NVLink domains cross."""
        return with_whole_racks(self.inventory, self.tree)

    @cached_property
    def wires(self) -> Wires:
        return Wires(self.name, self.inventory)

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
                    toggle(self._empty_rooms[leaf.index], kind.empty_room, mask)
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
                    node.room = node.measure_room()
                node.leaf = leaf
                nodes.append(node)
        return nodes

    def set_health(self, node: Node, health: Health, gpu: int | None) -> None:
        node.set_health(health, gpu)
        if node.health != "healthy" or node.faulty or node.throttled:
            self.unwell.add(node)
        else:
            self.unwell.discard(node)

    def counts(self, shape: WorkerShape) -> Counts:
        """What is free now."""
        if self._touched:
            self._mark_stale()
        counts = self._indexes.get(shape) or self._new_index(self._indexes, self._rooms, shape)
        if counts.stale:
            counts.refresh()
        return counts

    def catch_up(self) -> None:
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

    def counts_if_empty(self, shape: WorkerShape) -> Counts:
        """What would be free with nothing running and everything healthy."""
        return self._empty_indexes.get(shape) or self._new_index(
            self._empty_indexes, self._empty_rooms, shape
        )

    def _new_index(
        self, kept: dict[WorkerShape, Counts], rooms: list[dict[Room, int]], shape: WorkerShape
    ) -> Counts:
        if len(kept) >= _MAX_INDEXES:
            del kept[next(iter(kept))]
        counts = kept[shape] = Counts(self.rack_tree if shape.whole_racks else self.tree, rooms, shape)
        counts.refresh()
        return counts
