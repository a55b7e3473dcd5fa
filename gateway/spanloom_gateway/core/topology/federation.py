"""The whole region's hardware, put together from what the edges report."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from msgspec.structs import replace

from spanloom_gateway.core.topology.cluster import Cluster
from spanloom_gateway.core.topology.node import NodeType
from spanloom_gateway.core.topology.spine import Spine
from spanloom_schemas.log.observations import InventoryReported
from spanloom_schemas.spec.hardware import Inventory, SpineLink
from spanloom_schemas.spec.region import AppliedLink, Switch

_MAX_DERIVED = 4096
_Key = TypeVar("_Key", bound=Hashable)
_Value = TypeVar("_Value")


class Federation:
    def __init__(self) -> None:
        self.clusters: dict[str, Cluster] = {}  # in order of name, whichever reported first
        self.members: tuple[str, ...] = ()  # as configured; one that has left stays in `clusters`
        self.spine = Spine()
        self.silent: set[str] = set()
        self.booked_gpus = Counter[tuple[str, str]]()  # by cluster and model
        self.built_gpus = 0
        self.health_changes = 0  # part of the key of anything derived from health or silence
        self._built_gpus = Counter[tuple[str, str]]()
        self.chunks: dict[str, list[Inventory]] = {}
        self._derived: dict[Hashable, Any] = {}

    def add_inventory_chunk(self, report: InventoryReported) -> bool:
        """Whether this chunk completed an inventory that differs from the last."""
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
        before = self.clusters.get(report.cluster)
        if before is not None and before.inventory == inventory:
            return False
        self.clusters[report.cluster] = Cluster(report.cluster, inventory, before)
        self.clusters = dict(sorted(self.clusters.items()))
        self._hardware_changed()
        return True

    def configure(
        self, members: tuple[str, ...], links: Iterable[AppliedLink] | None, switches: Iterable[Switch] = ()
    ) -> None:
        self.members = members
        self.spine.apply(links, switches)
        self._hardware_changed()

    def _hardware_changed(self) -> None:
        self._derived.clear()
        self._built_gpus.clear()
        for name in self.clusters.keys() & self.members:
            for kind, count in self.clusters[name].types.items():
                self._built_gpus[name, kind.profile.model] += kind.gpus * count
        self.built_gpus = self._built_gpus.total()

    def unbooked_gpus(self, cluster: str, model: str) -> int:
        """Faulty ones too, so no more than this many are free."""
        return self._built_gpus[cluster, model] - self.booked_gpus[cluster, model]

    def all_unbooked_gpus(self) -> int:
        return self.built_gpus - self.booked_gpus.total()

    def report_links(self, cluster: str, links: Iterable[SpineLink]) -> None:
        self.spine.report(cluster, links)
        self._derived.clear()

    def refresh_indexes(self) -> None:
        for cluster in self.clusters.values():
            cluster.refresh_indexes()

    def cached(self, work_out: Callable[["Federation", _Key], _Value], key: _Key) -> _Value:
        """Remember a result that depends only on the hardware as built, until that changes."""
        value: _Value | None = self._derived.get((work_out, key))
        if value is None:
            if len(self._derived) >= _MAX_DERIVED:
                self._derived.clear()
            value = self._derived[work_out, key] = work_out(self, key)
        return value

    def node_types(self) -> Counter[NodeType]:
        """How many nodes of each type the region's members have."""
        return sum((self.clusters[name].types for name in self.members if name in self.clusters), Counter())

    def gpus_by_model(self) -> Counter[str]:
        totals = Counter[str]()
        for kind, count in self.node_types().items():
            totals[kind.profile.model] += kind.gpus * count
        return +totals
