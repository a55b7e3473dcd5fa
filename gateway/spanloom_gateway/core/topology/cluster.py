"""One cluster: its nodes, its tree of domains, and a capacity index for each worker shape."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from itertools import islice

from spanloom_gateway.core.topology.bits import toggle
from spanloom_gateway.core.topology.capacity import CapacityIndex
from spanloom_gateway.core.topology.node import Availability, Leaf, Node, NodeType, node_type
from spanloom_gateway.core.topology.routing import Routing
from spanloom_gateway.core.topology.shape import WorkerShape
from spanloom_gateway.core.topology.tree import DomainTree, build_tree, with_whole_racks
from spanloom_schemas.spec.hardware import Health, Inventory

# An evicted index is rebuilt from the leaves when it is next needed.
_MAX_INDEXES = 64
_MAX_INDEXES_KEPT_FRESH = 8


class _View:
    """The indexes that count the same nodes: all of a cluster's, or all but some."""

    def __init__(self, leaves: int) -> None:
        self.indexes: dict[WorkerShape, CapacityIndex] = {}
        self.hidden_names: tuple[str, ...] = ()
        self.hidden = [0] * leaves  # masks of those nodes
        self.is_stale = False  # whether one of the newest indexes may be

    def mark_stale(self, leaves: set[int]) -> None:
        for capacity in self.indexes.values():
            capacity.stale |= leaves
            self.is_stale = True

    def refresh_newest(self) -> None:
        for capacity in islice(reversed(self.indexes.values()), _MAX_INDEXES_KEPT_FRESH):
            if capacity.stale:
                capacity.refresh()
        self.is_stale = False


class Cluster:
    """One version of a cluster's inventory. It takes over the previous version's nodes and bookings."""

    def __init__(self, name: str, inventory: Inventory, previous: "Cluster | None" = None) -> None:
        self.name = name
        self.inventory = inventory
        self.tree = build_tree(inventory)
        self.routing = Routing(name, inventory)
        self.nodes: dict[str, Node] = previous.nodes if previous else {}  # all that were ever reported
        self.degraded_nodes: set[Node] = previous.degraded_nodes if previous else set()  # unhealthy or closed
        self.nodes_with_dead_nics: set[Node] = previous.nodes_with_dead_nics if previous else set()
        self._changed: set[int] = set()  # leaves, since the indexes were last marked stale
        self.leaves = [Leaf(index, groups, self._changed) for index, groups in enumerate(self.tree.groups)]
        self._whole, self._partial, self._empty = (_View(len(self.leaves)) for _ in range(3))
        self._view = self._whole  # that searches see
        self._has_hidden = False  # since the indexes were last refreshed
        self.types = Counter[NodeType]()
        self._availability = [leaf.nodes_by_availability for leaf in self.leaves]
        self._empty_availability: list[dict[Availability, int]] = [{} for _ in self.leaves]
        self._attach_nodes()

    @cached_property
    def rack_tree(self) -> DomainTree:
        """The tree with racks kept whole, for jobs bound to a level that NVLink domains cross."""
        return with_whole_racks(self.inventory, self.tree)

    def _attach_nodes(self) -> None:
        for node in self.nodes.values():
            node.leaf = None
        used = {(group.profile, group.nvlink_domain is not None) for group in self.inventory.groups}
        types = {key: node_type(self.inventory.profiles[key[0]], key[1]) for key in used}
        for leaf, groups in zip(self.leaves, self.tree.groups, strict=True):
            for group in groups:
                group_type = types[group.profile, group.nvlink_domain is not None]
                if nodes := self._adopt(leaf, group.names, group_type):
                    mask = ((1 << len(nodes)) - 1) << len(leaf.nodes)
                    toggle(self._empty_availability[leaf.index], group_type.empty_availability, mask)
                    self.types[group_type] += len(nodes)
                    leaf.add(nodes)

    def _adopt(self, leaf: Leaf, names: Iterable[str], kind: NodeType) -> list[Node]:
        """Attaches the named nodes to a leaf and returns them. A name reported twice counts once."""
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

    def set_dead_nics(self, node: Node, names: frozenset[str]) -> None:
        node.set_dead_nics(names)
        if names:
            self.nodes_with_dead_nics.add(node)
        else:
            self.nodes_with_dead_nics.discard(node)

    def hide(self, names: tuple[str, ...]) -> None:
        """Hides just these nodes from searches, until the caller undoes that with an empty tuple.

        Such searches have indexes of their own, so hiding the same nodes again costs nothing.
        """
        view = self._view = self._partial if names else self._whole
        self._has_hidden |= bool(names)
        if names != view.hidden_names:
            masks = [0] * len(self.leaves)
            for node in map(self.nodes.__getitem__, names):
                if node.leaf is not None:
                    masks[node.leaf.index] |= 1 << node.position
            view.mark_stale({leaf for leaf, mask in enumerate(masks) if mask != view.hidden[leaf]})
            view.hidden_names, view.hidden[:] = names, masks

    def is_hidden(self, node: Node) -> bool:
        return node.leaf is not None and bool(self._view.hidden[node.leaf.index] >> node.position & 1)

    def capacity(self, shape: WorkerShape) -> CapacityIndex:
        """Returns the index of what is free now for workers of this shape."""
        if self._changed:
            self._mark_stale()
        capacity = self._view.indexes.get(shape) or self._new_index(self._view, self._availability, shape)
        if capacity.stale:
            capacity.refresh()
        return capacity

    def refresh_indexes(self) -> None:
        """Updates the newest indexes while the gateway is idle, so the next search need not."""
        if self._changed:
            self._mark_stale()
        if self._whole.is_stale:
            self._whole.refresh_newest()
        if self._has_hidden:
            self._partial.refresh_newest()
            self._has_hidden = False

    def _mark_stale(self) -> None:
        self._whole.mark_stale(self._changed)
        self._partial.mark_stale(self._changed)
        self._changed.clear()

    def capacity_if_empty(self, shape: WorkerShape) -> CapacityIndex:
        """Returns the index of what would be free with nothing running and everything healthy."""
        return self._empty.indexes.get(shape) or self._new_index(self._empty, self._empty_availability, shape)

    def _new_index(
        self, view: _View, by_leaf: list[dict[Availability, int]], shape: WorkerShape
    ) -> CapacityIndex:
        if len(view.indexes) >= _MAX_INDEXES:
            del view.indexes[next(iter(view.indexes))]
        tree = self.rack_tree if shape.whole_racks else self.tree
        view.indexes[shape] = CapacityIndex(tree, by_leaf, shape, view.hidden)
        return view.indexes[shape]
