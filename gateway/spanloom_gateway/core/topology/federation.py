"""The whole region's hardware, assembled from what the edges report."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from msgspec.structs import replace

from spanloom_gateway.core.topology.cluster import Cluster
from spanloom_gateway.core.topology.load import NetworkLoad
from spanloom_gateway.core.topology.node import THROTTLED, NodeType
from spanloom_gateway.core.topology.spine import Spine
from spanloom_schemas.log.observations import InventoryReported
from spanloom_schemas.spec.hardware import Inventory, SpineLink
from spanloom_schemas.spec.region import AppliedLink, Switch

_MAX_CACHED = 4096
_MAX_GANGS_REFRESHED = 32  # in one idle moment
_Key = TypeVar("_Key", bound=Hashable)
_Value = TypeVar("_Value")


class Federation:
    def __init__(self) -> None:
        self.clusters: dict[str, Cluster] = {}  # sorted by name, so that the order of reports never matters
        self.members: tuple[str, ...] = ()  # the configured clusters; a removed one stays in `clusters`
        self.spine = Spine()
        self.load = NetworkLoad()
        self.silent: set[str] = set()
        self.wide_gpus: int | None = None  # the size from which jobs avoid suspect nodes, while there are any
        self.booked_gpus = Counter[tuple[str, str]]()  # by cluster and model
        self.built_gpus = self.built_nodes = 0
        self.health_changes = 0  # a version, for caches that depend on health or silence
        self._built_gpus = Counter[tuple[str, str]]()
        self.chunks: dict[str, list[Inventory]] = {}
        self._cache: dict[Hashable, Any] = {}

    def add_inventory_chunk(self, report: InventoryReported) -> bool:
        """Stores a chunk. Returns whether it completed an inventory that differs from the last."""
        chunks = self.chunks.pop(report.cluster, [])
        if report.chunk == 0:
            chunks = []
        if report.chunk != len(chunks) or (chunks and chunks[0].levels != report.inventory.levels):
            return False
        chunks.append(report.inventory)
        if len(chunks) < report.chunks:
            self.chunks[report.cluster] = chunks
            return False
        inventory = replace(
            chunks[0],
            profiles={name: profile for chunk in chunks for name, profile in chunk.profiles.items()},
            groups=tuple(group for chunk in chunks for group in chunk.groups),
        )
        previous = self.clusters.get(report.cluster)
        if previous is not None and previous.inventory == inventory:
            return False
        self.clusters[report.cluster] = Cluster(report.cluster, inventory, previous)
        self.clusters = dict(sorted(self.clusters.items()))
        self.load.forget(sender for sender in self.load.senders if report.cluster in sender.clusters)
        self._hardware_changed()
        return True

    def configure(
        self, members: tuple[str, ...], links: Iterable[AppliedLink] | None, switches: Iterable[Switch] = ()
    ) -> None:
        self.members = members
        self.spine.apply(links, switches)
        self.load.forget(self.load.spanning)
        self._hardware_changed()

    def _hardware_changed(self) -> None:
        self._cache.clear()
        self._built_gpus.clear()
        for name in self.clusters.keys() & self.members:
            for kind, count in self.clusters[name].types.items():
                self._built_gpus[name, kind.profile.model] += kind.gpus * count
        self.built_gpus, self.built_nodes = self._built_gpus.total(), self.node_types().total()

    def unbooked_gpus(self, cluster: str, model: str) -> int:
        """Returns an upper bound on the free GPUs of a model: it includes faulty ones."""
        return self._built_gpus[cluster, model] - self.booked_gpus[cluster, model]

    def all_unbooked_gpus(self) -> int:
        return self.built_gpus - self.booked_gpus.total()

    def has_throttled_nodes(self) -> bool:
        clusters = self.clusters.values()
        return any(node.condition == THROTTLED for cluster in clusters for node in cluster.degraded_nodes)

    def report_links(self, cluster: str, links: Iterable[SpineLink]) -> None:
        self.spine.report(cluster, links)
        self.load.forget(self.load.spanning)
        self._cache.clear()

    def refresh_indexes(self) -> None:
        for cluster in self.clusters.values():
            cluster.refresh_indexes()
        if self.load.changed:
            self.load.refresh(_MAX_GANGS_REFRESHED)

    def cached(self, compute: Callable[["Federation", _Key], _Value], key: _Key) -> _Value:
        """Returns `compute(self, key)`, cached until an inventory, a link or the configuration changes."""
        value: _Value | None = self._cache.get((compute, key))
        if value is None:
            if len(self._cache) >= _MAX_CACHED:
                self._cache.clear()
            value = self._cache[compute, key] = compute(self, key)
        return value

    def node_types(self) -> Counter[NodeType]:
        """Counts the nodes of each type in the configured clusters."""
        return sum((self.clusters[name].types for name in self.members if name in self.clusters), Counter())

    def gpus_by_model(self) -> Counter[str]:
        totals = Counter[str]()
        for kind, count in self.node_types().items():
            totals[kind.profile.model] += kind.gpus * count
        return +totals
