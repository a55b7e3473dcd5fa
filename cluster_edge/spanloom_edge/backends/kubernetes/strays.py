"""Tells the core of the edge's own pods that no part has, and removes those that must go."""

import logging
import time
from collections.abc import Container

from spanloom_edge.backends.kubernetes.cluster import Worker
from spanloom_edge.backends.kubernetes.part import STOP_GRACE_S, Surroundings
from spanloom_edge.backends.kubernetes.pods.identity import Identity, PodSet, is_gated
from spanloom_edge.backends.kubernetes.writer import for_each
from spanloom_edge.core.reconcile.orphans import Disposition, Orphan

_log = logging.getLogger(__name__)

_LEFT_BECAUSE = {
    Disposition.FOREIGN: "they come from another log",
    Disposition.UNKNOWN: "the restored log has lost them",
}


class Sweeper:
    def __init__(self, around: Surroundings) -> None:
        self._around = around
        self._unwanted_since_s: dict[PodSet, float] = {}
        self._left: set[PodSet] = set()  # to run, with a warning
        self._count(wanted=())

    async def sweep(self, wanted: Container[PodSet]) -> None:
        core, now_s = self._around.core, time.monotonic()
        doomed: list[tuple[Identity, int]] = []  # each with its grace
        for hold, survivor in self._count(wanted).items():
            fate = core.disposition_of(survivor)
            if survivor.is_running and fate in _LEFT_BECAUSE and hold not in self._left:
                self._left.add(hold)
                why = _LEFT_BECAUSE[fate]
                _log.warning("leaves the pods %s/%s-* to run: %s", hold.namespace, hold.stem, why)
            is_expired = now_s >= self._unwanted_since_s[hold] + self._around.config.keep_ended_s
            for worker in self._around.cluster.holds[hold].values():
                pod = worker.pod
                if pod.has_ended or is_gated(pod):
                    is_due = core.version is not None and (is_expired or not pod.has_ended)
                else:
                    is_due = fate in (Disposition.STALE, Disposition.CUT_OFF)
                if is_due and not pod.metadata.deletion_timestamp:
                    doomed.append((worker.identity, 0 if fate is Disposition.CUT_OFF else STOP_GRACE_S))
        await for_each(doomed, lambda each: self._remove(*each))

    def _count(self, wanted: Container[PodSet]) -> dict[PodSet, Orphan]:
        now_s = time.monotonic()
        found = {hold: self._survivor(hold) for hold in self._around.cluster.holds if hold not in wanted}
        self._unwanted_since_s = {hold: self._unwanted_since_s.get(hold, now_s) for hold in found}
        self._left &= found.keys()
        self._around.emit(self._around.core.set_orphans(found.values()))
        return found

    def _survivor(self, hold: PodSet) -> Orphan:
        running = list(filter(self._may_run, self._around.cluster.holds[hold].values()))
        gpus: dict[str, int] = {}
        for worker in running:
            if node := worker.pod.spec.node_name:
                gpus[node] = gpus.get(node, 0) | sum(1 << gpu for gpu in worker.identity.gpus)
        return Orphan(hold.attempt, hold.position, gpus, bool(running), hold.lost_after_s)

    def _may_run(self, worker: Worker) -> bool:
        """No kubelet will ever confirm the end of a pod on a dead node."""
        pod = worker.pod
        is_on_dead_node = not self._around.cluster.is_alive(pod.spec.node_name or "")
        return not (pod.has_ended or is_gated(pod) or (pod.metadata.deletion_timestamp and is_on_dead_node))

    async def _remove(self, identity: Identity, grace_s: int) -> None:
        hold, worker = identity.hold, identity.worker
        await self._around.writer.delete_pod(hold, worker, grace_s)
        if self._around.cluster.claim(hold, worker):
            await self._around.writer.delete_claim(hold, worker)
