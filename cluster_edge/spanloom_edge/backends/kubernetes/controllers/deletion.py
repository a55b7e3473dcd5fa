"""Deletes one part's pods, and decides how long to wait for them to end."""

import math
import time
from collections.abc import Mapping

from spanloom_edge.backends.kubernetes.cache import WorkerPod
from spanloom_edge.backends.kubernetes.client.objects import Pod
from spanloom_edge.backends.kubernetes.controllers.context import Context
from spanloom_edge.backends.kubernetes.pods.identity import PodSet
from spanloom_edge.backends.kubernetes.writer import for_each


class Deletion:
    """A kubelet keeps to the grace of a pod's first delete, so each pod is deleted once."""

    def __init__(self, context: Context, pod_set: PodSet) -> None:
        self._context, self._cache, self._pod_set = context, context.cache, pod_set
        self._grace_s = math.inf  # finite once the pods are to go
        self._grace_ends_s: dict[int, float] = {}  # of each worker that has been signalled

    @property
    def has_signalled(self) -> bool:
        return bool(self._grace_ends_s)

    def ask(self, grace_s: float) -> None:
        self._grace_s = min(grace_s, self._grace_s)

    async def carry_out(self, workers: Mapping[int, WorkerPod]) -> None:
        if self._grace_s == math.inf:
            return
        # Past its cut-off the job may start elsewhere, and by then nothing could shorten the grace.
        until_cut_off_s = self._context.core.cut_off_s(self._pod_set.lost_after_s) - time.monotonic()
        grace_s = math.ceil(max(min(self._grace_s, until_cut_off_s), 0))

        async def delete(worker: WorkerPod) -> None:
            metadata, index = worker.pod.metadata, worker.identity.worker
            if not metadata.deletion_timestamp:
                await self._context.writer.delete_pod(self._pod_set, index, grace_s)
            given_s = metadata.deletion_grace_period_seconds if metadata.deletion_timestamp else grace_s
            self._grace_ends_s[index] = time.monotonic() + given_s

        # A pod that ends by itself stays, for its log.
        due = [w for index, w in workers.items() if not w.pod.is_ending and index not in self._grace_ends_s]
        await for_each(due, delete)

    def is_done(self, workers: Mapping[int, WorkerPod], nodes: list[str]) -> bool:
        """Returns whether the pods have ended or may be given up. No kubelet confirms that on a dead node."""
        cache = self._cache
        awaited = [w for w in workers.values() if not self._is_gone(w.pod)]
        # Of a gang that has lost a peer, the rest can do no harm. One that is only cut off whole works on.
        is_cut_off_whole = not any(cache.is_alive(node) or cache.is_off(node) for node in nodes)
        if is_cut_off_whole and self._context.core.needs_proof(self._pod_set.attempt):
            return not awaited
        return all(map(self._is_abandoned, awaited))

    def _is_gone(self, pod: Pod) -> bool:
        if pod.has_ended or (node := pod.spec.node_name) is None:
            return pod.has_ended
        return self._cache.is_off(node) or (pod.is_ending and not self._cache.is_alive(node))

    def _is_abandoned(self, worker: WorkerPod) -> bool:
        grace_ends_s = self._grace_ends_s.get(worker.identity.worker, math.inf)
        is_overdue = time.monotonic() > grace_ends_s + self._context.config.abandon_after_s
        return is_overdue and not self._cache.is_alive(worker.pod.spec.node_name or "")
