"""The free GPUs of one model in one cluster, node by node, as a forecast takes and returns them."""

from collections import defaultdict
from collections.abc import Set
from math import inf

from msgspec import Struct

from spanloom_gateway.core.topology.node import Node

Holding = list[tuple[Node, int]]  # nodes, each with a number of its GPUs


class Reserved(Struct, frozen=True):
    """Nodes that are closed to jobs which cannot save and would still run at `until_s`."""

    nodes: Set[Node]
    until_s: float


class Pool:
    def __init__(self) -> None:
        self.free_gpus = 0
        self.endless_gpus = 0  # held by jobs that have no time limit
        self.timed_gpus = 0
        self.changes_s = inf  # when the calendar next takes or returns some of its nodes
        self.idle_from_s: dict[Node, float] = {}
        self._free: dict[Node, int] = {}
        self._by_free: dict[int, dict[Node, None]] = defaultdict(dict)

    def is_predictable(self, at_s: float) -> bool:
        """Whether time limits govern most of it then. Otherwise room will probably come in another way."""
        return at_s < self.changes_s and self.endless_gpus <= self.timed_gpus + self.free_gpus

    def add(self, node: Node, gpus: int) -> None:
        """Frees some of a node's GPUs or, if the number is negative, takes them."""
        before = self._free.get(node, 0)
        self._by_free[before].pop(node, None)
        if free := before + gpus:
            self._by_free[free][node] = None
        self._free[node] = free
        self.free_gpus += gpus
        self.idle_from_s.setdefault(node, 0)

    def slots(self, worker_gpus: int, closed: Set[Node]) -> int:
        return sum(
            free // worker_gpus * (len(nodes) - len(nodes.keys() & closed) if closed else len(nodes))
            for free, nodes in self._by_free.items()
            if free >= worker_gpus
        )

    def take(self, workers: int, worker_gpus: int, closed: Set[Node]) -> Holding:
        """Takes room for up to this many workers from the fullest nodes that hold one."""
        taken: Holding = []
        for free in sorted(free for free in self._by_free if free >= worker_gpus):
            for node in self._by_free[free]:
                if not workers:
                    break
                if node not in closed:
                    workers -= (here := min(free // worker_gpus, workers))
                    taken.append((node, here * worker_gpus))
        for node, gpus in taken:
            self.add(node, -gpus)
        return taken

    def hold(self, holding: Holding, end_s: float, *, is_standing: bool) -> None:
        """Notes when GPUs that are taken come free. Standing work counts as hardware that is not there."""
        for node, gpus in holding:
            self.idle_from_s[node] = max(self.idle_from_s.get(node, 0), end_s)
            if end_s < inf:
                self.timed_gpus += gpus
            elif not is_standing:
                self.endless_gpus += gpus

    def release(self, holding: Holding) -> None:
        for node, gpus in holding:
            self.timed_gpus -= gpus
            self.add(node, gpus)

    def reserve(self, workers: int, worker_gpus: int) -> Reserved:
        """Returns the nodes that are the first to be idle, and together hold these workers."""
        nodes: set[Node] = set()
        for node in sorted(self.idle_from_s, key=self.idle_from_s.__getitem__):
            nodes.add(node)
            if (workers := workers - node.type.gpus // worker_gpus) <= 0:
                return Reserved(nodes, self.idle_from_s[node])
        return Reserved(nodes, inf)
