"""Reports the edge's pods that no part claims to the reconciler, and deletes those that must go."""

import logging
import time
from collections.abc import Callable, Container, Iterable

from spanloom_edge.backends.kubernetes.cache import WorkerPod
from spanloom_edge.backends.kubernetes.controllers.context import STOP_GRACE_S, Context
from spanloom_edge.backends.kubernetes.pods.identity import Identity, PodSet, is_gated
from spanloom_edge.backends.kubernetes.writer import for_each
from spanloom_edge.core.reconcile.orphans import Disposition, Orphan

_log = logging.getLogger(__name__)

_WHY_KEPT = {
    Disposition.FOREIGN: "they come from another region's log, or an earlier install's",
    Disposition.UNKNOWN: "they started after the end of the archive that the log was restored from",
}


class OrphanCollector:
    def __init__(self, context: Context, others: Callable[[], Iterable[Orphan]]) -> None:
        """`others` gives the orphans among the pods that the edge did not create, which it only reports."""
        self._context, self._others = context, others
        self._unwanted_since_s: dict[PodSet, float] = {}
        self._kept: set[PodSet] = set()  # left running, and already warned of
        self._report(wanted=())

    async def collect(self, wanted: Container[PodSet]) -> None:
        """Reports the pod sets that are not `wanted`, and deletes their stale, gated and expired pods."""
        core, now_s = self._context.core, time.monotonic()
        to_delete: list[tuple[Identity, int]] = []  # each with its grace
        for pod_set, orphan in self._report(wanted).items():
            disposition = core.disposition_of(orphan)
            if orphan.is_running and disposition in _WHY_KEPT and pod_set not in self._kept:
                self._kept.add(pod_set)
                why = _WHY_KEPT[disposition]
                _log.warning(
                    "leaves the pods %s/%s-* to run, because %s. Delete them if they are not wanted.",
                    pod_set.namespace,
                    pod_set.prefix,
                    why,
                )
            is_expired = now_s >= self._unwanted_since_s[pod_set] + self._context.config.keep_ended_s
            for worker in self._context.cache.pod_sets[pod_set].values():
                pod = worker.pod
                if pod.has_ended or is_gated(pod):
                    is_due = core.version is not None and (is_expired or not pod.has_ended)
                else:
                    is_due = disposition in (Disposition.STALE, Disposition.CUT_OFF)
                if is_due and not pod.metadata.deletion_timestamp:
                    grace_s = 0 if disposition is Disposition.CUT_OFF else STOP_GRACE_S
                    to_delete.append((worker.identity, grace_s))
        await for_each(to_delete, lambda pair: self._remove(*pair))

    def _report(self, wanted: Container[PodSet]) -> dict[PodSet, Orphan]:
        now_s = time.monotonic()
        unwanted = (pod_set for pod_set in self._context.cache.pod_sets if pod_set not in wanted)
        found = {pod_set: self._orphan(pod_set) for pod_set in unwanted}
        self._unwanted_since_s = {pod_set: self._unwanted_since_s.get(pod_set, now_s) for pod_set in found}
        self._kept &= found.keys()
        self._context.emit(self._context.core.set_orphans([*found.values(), *self._others()]))
        return found

    def _orphan(self, pod_set: PodSet) -> Orphan:
        running = list(filter(self._may_run, self._context.cache.pod_sets[pod_set].values()))
        gpus: dict[str, int] = {}
        for worker in running:
            if node := worker.pod.spec.node_name:
                gpus[node] = gpus.get(node, 0) | sum(1 << gpu for gpu in worker.identity.gpus)
        return Orphan(pod_set.attempt, pod_set.position, gpus, bool(running), pod_set.lost_after_s)

    def _may_run(self, worker: WorkerPod) -> bool:
        """Returns whether a pod may still be running. One deleted on a dead node counts as gone."""
        pod = worker.pod
        is_on_dead_node = not self._context.cache.is_alive(pod.spec.node_name or "")
        return not (pod.has_ended or is_gated(pod) or (pod.metadata.deletion_timestamp and is_on_dead_node))

    async def _remove(self, identity: Identity, grace_s: int) -> None:
        pod_set, worker = identity.pod_set, identity.worker
        await self._context.writer.delete_pod(pod_set, worker, grace_s)
        if self._context.cache.claim(pod_set, worker):
            await self._context.writer.delete_claim(pod_set, worker)
