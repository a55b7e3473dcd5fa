"""Previews and applies changes to a running region, for `spanloom apply`."""

import asyncio
import time
from collections.abc import Iterator
from typing import Protocol

from spanloom_gateway.core.commands import Configure, RefusedError
from spanloom_gateway.core.queries.gpu_time import kill_cost
from spanloom_gateway.core.queries.preview import preview
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.runtime.leader.election import Leadership
from spanloom_gateway.runtime.log.live import Log
from spanloom_gateway.runtime.process.forks import run_in_fork
from spanloom_schemas.api.region import ChangeReport, Displaced
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.hardware import Inventory
from spanloom_schemas.spec.region import RegionChange


class LocalEdges(Protocol):
    """The edges that `spanloom up` runs beside the gateway."""

    def restarted_by(self, change: RegionChange) -> list[str]:
        """Returns the clusters whose edges must restart to take the change."""

    def save_change(self, change: RegionChange) -> None:
        """Saves a change that is now in the log, for the edges and for the gateway's next start."""


class RegionChanges:
    def __init__(self, log: Log, leadership: Leadership, local_edges: LocalEdges | None) -> None:
        self._log = log
        self._leadership = leadership
        self._local_edges = local_edges
        self._apply_lock = asyncio.Lock()  # so that the local edges end on the same change as the log

    async def dry_run(self, change: RegionChange) -> ChangeReport:
        """Returns what the change would do, or raises RefusedError. It copies every job, so it forks."""

        def report_or_refusal() -> ChangeReport | Reason:
            try:
                return self._report(change)
            except RefusedError as error:
                return error.reason

        await self._log.wait_until_whole()
        answer = await run_in_fork(report_or_refusal)
        if isinstance(answer, Reason):
            raise RefusedError(answer.code, answer.message)
        return answer

    def _report(self, change: RegionChange) -> ChangeReport:
        state = self._log.fold.state
        report = preview(state, change.config, time.time())
        restarted = self._local_edges.restarted_by(change) if self._local_edges else []
        lost = (job for cluster in restarted for job in _lost_with_edge(state, cluster, change))
        evicted = {job.id: job for job in (*lost, *report.evicted)}
        warnings = [
            f"The hardware of cluster {cluster} changes, so its edge restarts." for cluster in restarted
        ]
        if not self._local_edges:
            warnings += [
                f"Cluster {cluster} keeps the nodes that its edge reports. Restart the edge to change them."
                for cluster, hardware in change.hardware.items()
                if _nodes_differ(state, cluster, hardware.inventory)
            ]
        return ChangeReport(
            report.changed or bool(restarted), [*evicted.values()], report.warnings + warnings
        )

    async def apply(self, actor: str, change: RegionChange) -> ChangeReport:
        """Records the change, and returns what it does. Raises RefusedError or UnavailableError."""
        async with self._apply_lock:
            report = await self.dry_run(change)
            await self._leadership.execute(Configure(actor, change.config))
            if self._local_edges:
                self._local_edges.save_change(change)
            return report


def _lost_with_edge(state: RegionState, cluster: str, change: RegionChange) -> Iterator[Displaced]:
    """Yields the jobs that a local edge's restart evicts: those with workers, or on nodes that leave."""
    nodes = _nodes(change.hardware[cluster].inventory)
    for attempt in state.attempts.values():
        job = attempt.job
        for part in attempt.placement.parts:
            if part.cluster != cluster or attempt.run is None:
                continue
            if gone := [node for node in part.nodes if node not in nodes]:
                code, message = "node_removed", f"node {gone[0]} leaves the region"
            elif job.spec.command:
                code, message = "edge_restarted", f"the edge of cluster {cluster} restarts"
            else:
                continue
            cost = kill_cost(state, attempt, time.time())
            yield Displaced(job.id, job.spec.name, job.tenant, message, code, cost)


def _nodes_differ(state: RegionState, cluster: str, listed: Inventory) -> bool:
    known = state.clusters.get(cluster)
    return known is not None and bool(listed.groups) and _nodes(listed) != _nodes(known.inventory)


def _nodes(inventory: Inventory) -> dict[str, object]:
    """Returns each node's hardware by name, so that inventories compare equal however they are grouped."""
    return {
        name: (inventory.profiles[group.profile], group.path, group.nvlink_domain)
        for group in inventory.groups
        for name in group.names
    }
