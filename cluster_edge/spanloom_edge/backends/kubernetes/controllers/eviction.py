"""Turns the drain of a node into a request that the gateway checkpoint and move the part on it.

An eviction sends SIGTERM with the job's grace, which is how a run that never polls is asked to save. So such
a run stays through a mere cordon. A run that polls has a PodDisruptionBudget, which holds the eviction off.
A refused eviction leaves no trace, so this run leaves as soon as its node is cordoned.
"""

import math
import time
from collections.abc import Mapping

from spanloom_edge.backends.kubernetes.cache import WorkerPod
from spanloom_edge.backends.kubernetes.controllers.context import Context
from spanloom_edge.backends.kubernetes.controllers.status import WorkerStatus
from spanloom_edge.backends.kubernetes.pods.identity import PodSet
from spanloom_schemas.log.gang import PlacedPart

_ANSWER_S = 10  # after this the edge acts alone, so that a drain ends even while the gateway is away


class Eviction:
    def __init__(self, context: Context, pod_set: PodSet, placed: PlacedPart) -> None:
        self._context, self._cache, self._pod_set = context, context.cache, pod_set
        self._nodes = dict(zip(placed.workers, placed.nodes, strict=True))
        self.node: str | None = None  # that the part must leave
        self._answer_by_s = math.inf
        self._has_budget = False

    @property
    def is_unanswered(self) -> bool:
        return time.monotonic() >= self._answer_by_s

    def observe(self, statuses: Mapping[int, WorkerStatus], polls: bool) -> None:
        """Notes the first node that the part must leave, and tells the gateway."""
        if self.node is None:
            wanted = (node for i, node in self._nodes.items() if self._must_leave(node, statuses[i], polls))
            self.node = next(wanted, None)
            self._answer_by_s = time.monotonic() + _ANSWER_S if self.node else math.inf
        if self.node and (self._is_reported(self.node) or self.is_unanswered):
            self._context.emit(self._context.core.evicted(self._pod_set.attempt, self.node))

    async def hold_off(self, workers: Mapping[int, WorkerPod]) -> None:
        if workers and not self._has_budget:
            owner = workers[min(workers)].pod.metadata
            await self._context.writer.create_budget(self._pod_set, len(self._nodes), owner)
            self._has_budget = True

    async def clear(self) -> None:
        if self._has_budget:
            await self._context.writer.delete_budget(self._pod_set)
            self._has_budget = False

    def _must_leave(self, node: str, status: WorkerStatus, polls: bool) -> bool:
        cache = self._cache
        if status.state == "lost":
            is_wanted = status.is_evicted or cache.is_cordoned(node)
        else:
            is_wanted = status.may_run and (
                cache.is_being_removed(node) or (polls and cache.is_cordoned(node))
            )
        return is_wanted and cache.is_alive(node)

    def _is_reported(self, name: str) -> bool:
        """The gateway must hear of the cordon first, or it would place the job on the same node."""
        node = self._cache.nodes.get(name)
        is_closing = self._cache.is_cordoned(name) or self._cache.is_being_removed(name)
        return node is None or bool(node.closed) or not is_closing
