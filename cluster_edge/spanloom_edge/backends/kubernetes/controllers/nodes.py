"""Reports changes in the cluster's nodes: their hardware, their conditions, and what keeps work off them."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping

from spanloom_edge.backends.kubernetes.cache import ClusterCache
from spanloom_edge.backends.kubernetes.client.objects import Json
from spanloom_edge.backends.kubernetes.discovery import Discovered, Note
from spanloom_edge.backends.kubernetes.pods.identity import Identity
from spanloom_edge.runtime.edge import Edge
from spanloom_edge.waiting import wait_up_to
from spanloom_schemas.log.observations import NodesRestricted, Restriction
from spanloom_schemas.spec.edge import EdgeConfig
from spanloom_schemas.spec.job import PerWorker

_log = logging.getLogger(__name__)

_DEBOUNCE_S = 0.25
_GRACE_CHECK_S = 1
_MAX_RESTRICTIONS = 256  # in one observation


class NodeReporter:
    """Reports on the nodes, starting from `found`, which the edge has already reported."""

    def __init__(
        self,
        config: EdgeConfig,
        edge: Edge,
        cache: ClusterCache,
        found: Discovered,
        booking_of: Callable[[Identity], PerWorker | None],
        gpus_in_slices: Callable[[], Mapping[str, set[int]]],
    ) -> None:
        self._config, self._edge, self._cache = config, edge, cache
        self._booking_of, self._gpus_in_slices = booking_of, gpus_in_slices
        self._conditions: dict[str, list[Json]] = {}  # as the monitor has them
        self._grace_ends_s: dict[str, float] = {}  # by node
        self._inventory = found.inventory
        self._notes: set[Note] = set()
        self._reported: dict[str, Restriction] = {}
        self._log_changes = edge.core.log_changes
        self._apply_discovery(found)
        self._pass_on_conditions()
        self._report_restrictions()

    async def run(self) -> None:
        """Reports the current state whenever the outbox is empty, so that a NATS outage builds no backlog."""
        while True:
            await wait_up_to(_GRACE_CHECK_S if self._grace_ends_s else None, self._cache.changed.wait())
            await asyncio.sleep(_DEBOUNCE_S)
            await self._edge.outbox.emptied()
            self._cache.changed.clear()
            if self._cache.needs_discovery:
                self._apply_discovery(self._cache.rediscover())
            self._pass_on_conditions()
            self._report_restrictions()

    def on_assigned(self) -> None:
        if self._log_changes != self._edge.core.log_changes:
            self._log_changes = self._edge.core.log_changes
            self._report_all_again()

    def _apply_discovery(self, found: Discovered) -> None:
        if found.inventory != self._inventory:
            self._inventory = found.inventory
            self._edge.set_inventory(found.inventory)
            self._report_all_again()
        addresses = {node: self._cache.addresses(node) for node in self._cache.nodes}
        self._edge.monitor.note_identities(addresses, found.gpu_uuids)
        for note in sorted({*found.notes} - self._notes):
            where = f" Nodes: {len(note.nodes)}, such as {note.nodes[0]}." if note.nodes else ""
            _log.warning("%s%s To mend it, %s.", note.message, where, note.remedy)
        self._notes = {*found.notes}

    def _pass_on_conditions(self) -> None:
        """Gives the monitor each node's conditions. NotReady stops gangs, so it must last `not_ready_s`."""
        cache, now_s = self._cache, time.monotonic()
        before, self._conditions = self._conditions, {}
        self._grace_ends_s = {
            node: self._grace_ends_s.get(node, now_s + self._config.not_ready_s)
            for node in cache.nodes
            if not cache.is_alive(node)
        }
        for node in cache.nodes:
            if now_s >= self._grace_ends_s.get(node, now_s):
                self._conditions[node] = cache.conditions(node)
                if self._conditions[node] != before.get(node):
                    self._edge.monitor.note_conditions(node, self._conditions[node])

    def _report_all_again(self) -> None:
        self._reported.clear()
        self._cache.mark_stale(self._cache.nodes)

    def _report_restrictions(self) -> None:
        stale, self._cache.stale_nodes = self._cache.stale_nodes, set()
        in_slices = self._gpus_in_slices()
        current = (
            self._cache.restriction(node, self._booking_of, in_slices.get(node, ()))
            for node in sorted(stale & self._cache.nodes.keys())
        )
        changed = [item for item in current if item != self._reported.get(item.node)]
        self._reported |= {item.node: item for item in changed}
        chunks = (
            changed[start : start + _MAX_RESTRICTIONS] for start in range(0, len(changed), _MAX_RESTRICTIONS)
        )
        self._edge.emit([NodesRestricted(self._config.cluster, tuple(chunk)) for chunk in chunks])
