"""The free GPUs of one model in one cluster, or of a slice, node by node, as a forecast uses them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Set
from math import inf

from msgspec import Struct

from spanloom_gateway.core.topology.node import Node

Holding = list[tuple[Node, int]]  # nodes, each with a number of its GPUs
DomainOf = Callable[[Node], object]


class Reserved(Struct, frozen=True):
    """Nodes that are closed to jobs which cannot save and would still run at `until_s`."""

    nodes: Set[Node]
    until_s: float


class Pool:
    def __init__(self) -> None:
        self.free_gpus = 0
        self.endless_gpus = 0  # held by jobs that have no time limit
        self.timed_gpus = 0
        self.idle_from_s: dict[Node, float] = {}
        self._free: dict[Node, int] = {}
        self._by_free: dict[int, dict[Node, None]] = defaultdict(dict)

    @property
    def is_predictable(self) -> bool:
        """Whether time limits govern most of it. Otherwise room will probably come in another way."""
        return self.endless_gpus <= self.timed_gpus + self.free_gpus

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

    def outside_roomiest(self, worker_gpus: int, closed: Set[Node], domain_of: DomainOf) -> Set[Node]:
        """Returns the closed nodes, and all but those of the domain that has room for most workers."""
        domains = {node: domain_of(node) for node, free in self._free.items() if free and node not in closed}
        slots = Counter[object]()
        for node, domain in domains.items():
            slots[domain] += self._free[node] // worker_gpus
        best = max(slots, key=slots.__getitem__, default=None)
        return closed | {node for node, domain in domains.items() if domain != best}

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

    def release(self, holding: Holding, end_s: float, *, is_standing: bool) -> None:
        for node, gpus in holding:
            if end_s < inf:
                self.timed_gpus -= gpus
            elif not is_standing:
                self.endless_gpus -= gpus
            self.add(node, gpus)

    def reserve(
        self, workers: int, worker_gpus: int, closed: Set[Node], domain_of: DomainOf | None
    ) -> Reserved:
        """Returns the nodes of one domain that are the first to be idle, and together hold these workers."""
        nodes, slots = defaultdict[object, set[Node]](set), Counter[object]()
        for node in sorted(self.idle_from_s, key=self.idle_from_s.__getitem__):
            if node not in closed:
                domain = domain_of(node) if domain_of else None
                nodes[domain].add(node)
                slots[domain] += node.type.gpus // worker_gpus
                if slots[domain] >= workers:
                    return Reserved(nodes[domain], self.idle_from_s[node])
        return Reserved(set(self.idle_from_s), inf)
