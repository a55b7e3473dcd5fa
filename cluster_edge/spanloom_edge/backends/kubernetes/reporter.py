"""Tells the log what changes in the cluster: its hardware, and what keeps new work off its nodes."""

import asyncio
import logging
import time
from collections.abc import Callable

from spanloom_edge.backends.kubernetes.client.objects import Json
from spanloom_edge.backends.kubernetes.cluster import Cluster
from spanloom_edge.backends.kubernetes.discovery import Discovered, Note
from spanloom_edge.backends.kubernetes.pods.identity import PodSet
from spanloom_edge.runtime.edge import Edge
from spanloom_edge.waiting import at_most
from spanloom_schemas.log.observations import NodesRestricted, Restriction
from spanloom_schemas.spec.edge import EdgeConfig

_log = logging.getLogger(__name__)

_GATHER_S = 0.25
_BLIP_CHECK_S = 1
_MAX_RESTRICTIONS = 256  # in one observation


class Reporter:
    """`found` is what the edge has reported already."""

    def __init__(
        self,
        config: EdgeConfig,
        edge: Edge,
        cluster: Cluster,
        found: Discovered,
        is_booked: Callable[[PodSet], bool],
    ) -> None:
        self._config, self._edge, self._cluster, self._is_booked = config, edge, cluster, is_booked
        self._conditions: dict[str, list[Json]] = {}  # as the monitor has them
        self._blips_end_s: dict[str, float] = {}  # by node
        self._inventory = found.inventory
        self._notes: set[Note] = set()
        self._told: dict[str, Restriction] = {}
        self._log_changes = edge.core.log_changes
        self._take(found)
        self._pass_on_conditions()
        self._report_restrictions()

    async def run(self) -> None:
        """Reports states, not changes, and only to an empty outbox: an outage of NATS builds no backlog."""
        while True:
            await at_most(_BLIP_CHECK_S if self._blips_end_s else None, self._cluster.changed.wait())
            await asyncio.sleep(_GATHER_S)
            await self._edge.outbox.emptied()
            self._cluster.changed.clear()
            if self._cluster.needs_survey:
                self._take(self._cluster.survey())
            self._pass_on_conditions()
            self._report_restrictions()

    def notice_assignments(self) -> None:
        if self._log_changes != self._edge.core.log_changes:
            self._log_changes = self._edge.core.log_changes
            self._tell_all_again()

    def _take(self, found: Discovered) -> None:
        if found.inventory != self._inventory:
            self._inventory = found.inventory
            self._edge.change_inventory(found.inventory)
            self._tell_all_again()
        for note in sorted({*found.notes} - self._notes):
            where = f" Nodes: {len(note.nodes)}, such as {note.nodes[0]}." if note.nodes else ""
            _log.warning("%s%s To mend it, %s.", note.message, where, note.remedy)
        self._notes = {*found.notes}

    def _pass_on_conditions(self) -> None:
        """The monitor takes NotReady for down, which stops gangs, so it hears nothing of a blip."""
        cluster, now_s = self._cluster, time.monotonic()
        before, self._conditions = self._conditions, {}
        self._blips_end_s = {
            node: self._blips_end_s.get(node, now_s + self._config.not_ready_s)
            for node in cluster.nodes
            if not cluster.is_alive(node)
        }
        for node in cluster.nodes:
            if now_s >= self._blips_end_s.get(node, now_s):
                self._conditions[node] = cluster.conditions(node)
                if self._conditions[node] != before.get(node):
                    self._edge.monitor.note_conditions(node, self._conditions[node])

    def _tell_all_again(self) -> None:
        self._told.clear()
        self._cluster.mark_stale(self._cluster.nodes)

    def _report_restrictions(self) -> None:
        stale, self._cluster.stale_nodes = self._cluster.stale_nodes, set()
        current = (
            self._cluster.restriction(n, self._is_booked) for n in sorted(stale & self._cluster.nodes.keys())
        )
        news = [each for each in current if each != self._told.get(each.node)]
        self._told |= {each.node: each for each in news}
        chunks = (news[start : start + _MAX_RESTRICTIONS] for start in range(0, len(news), _MAX_RESTRICTIONS))
        self._edge.emit([NodesRestricted(self._config.cluster, tuple(chunk)) for chunk in chunks])
