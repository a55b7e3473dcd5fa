"""One part's pods, from the hold until nothing of them runs.

Each turn compares what is wanted with what the mirror shows, so a lost answer or a restart needs no case of
its own.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from itertools import takewhile

from msgspec import Struct

from spanloom_edge.backends.kubernetes import status
from spanloom_edge.backends.kubernetes.client.api import ApiError
from spanloom_edge.backends.kubernetes.cluster import Cluster, Worker
from spanloom_edge.backends.kubernetes.judge import Judge
from spanloom_edge.backends.kubernetes.pods import admission, builder, usage
from spanloom_edge.backends.kubernetes.pods.admission import Refusal
from spanloom_edge.backends.kubernetes.pods.devices import is_advisory, observed_uuids
from spanloom_edge.backends.kubernetes.pods.identity import SERVING_LABEL, PodSet, is_gated
from spanloom_edge.backends.kubernetes.writer import Writer, for_each
from spanloom_edge.core.environment import ports_of
from spanloom_edge.core.reconcile.reconciler import Reconciler
from spanloom_edge.runtime.backend import Emit, Ending
from spanloom_edge.runtime.checkpoints import Channel
from spanloom_edge.waiting import at_most
from spanloom_schemas.log.gang import Rendezvous
from spanloom_schemas.log.observations import Endpoint, ObservedWorker
from spanloom_schemas.spec.edge import EdgeConfig
from spanloom_schemas.wire.assignments import Part

_log = logging.getLogger(__name__)

STOP_GRACE_S = 5
_TICK_S = 1
_GATHER_S = 0.02  # a turn reads every pod, so it waits for more changes than one


class Surroundings(Struct, frozen=True):
    config: EdgeConfig
    cluster: Cluster
    writer: Writer
    core: Reconciler
    emit: Emit


class PodPart:
    def __init__(self, around: Surroundings, part: Part, hold: PodSet, channel: Channel) -> None:
        self._around, self._cluster, self._core, self._emit = around, around.cluster, around.core, around.emit
        self.part, self.hold, self.channel = part, hold, channel
        self._ports = ports_of(part.gang)
        self._judge = Judge(around.config, part.gang.placed.workers, is_probed=bool(self._ports))
        self._wake = asyncio.Event()
        self._committed = False
        self._stopped = False
        self._grace_s: int | None = None  # set once the pods are to be deleted
        self._released: set[int] = set()
        self._deleted: dict[int, tuple[int, float]] = {}  # the grace given to each, and when it ends
        self._rendezvous: Rendezvous | None = None  # as this part has reported it
        self._started = False
        self._room_checked_s = -math.inf
        self._last_error = ""

    @property
    def awaits_rendezvous(self) -> bool:
        return self._committed and not self._started and not self._released

    def wake(self) -> None:
        self._wake.set()

    def start(self) -> None:
        self._committed, self._room_checked_s = True, -math.inf
        self.wake()

    def request_checkpoint(self, seconds_left: float, polled_elsewhere: bool) -> None:
        self.channel.request(seconds_left)
        if not (self._ports or polled_elsewhere or self.channel.polled):
            self._shorten_grace(math.ceil(seconds_left))  # deleting a pod is the only way to signal it
        self.wake()

    def stop(self, at_once: bool) -> None:
        self._stopped = True
        self._shorten_grace(0 if at_once else STOP_GRACE_S)
        self.wake()

    async def create(
        self, manifests: list[builder.Manifests], rendezvous: Rendezvous | None
    ) -> Refusal | None:
        """`rendezvous` is worker 0's, where it is known before the pod has an address."""
        try:
            wanted = takewhile(lambda _: not self._stopped, manifests)
            await for_each(wanted, lambda each: self._around.writer.create(self.hold, each))
        except ApiError as error:
            return admission.of_status(error.status)
        while len(self._workers) < len(manifests) and not self._stopped:
            await self._pause()
        # Only now are the pods' requests known, with what admission has added.
        if obstacles := self._obstacles():
            return admission.of_nodes("node_unavailable", obstacles)
        self._rendezvous = rendezvous
        self._emit(self._core.held(self.hold.attempt, rendezvous))
        return None

    async def run(self) -> Ending:
        while not self._stopped:
            self._read_pods()
            self._report()
            self._report_network()
            if ending := self._verdict():
                return ending
            async with self._retried():
                if self.channel.requested:
                    await self._drain()
                    await self._delete()
                elif self._committed:
                    await self._release()
            await self._pause()
        return Ending("stopped")

    async def clear(self) -> tuple[tuple[int, int], ...]:
        """Gives the exit codes. A pod that ended by itself stays, for its log."""
        self._shorten_grace(STOP_GRACE_S)
        while True:
            self._read_pods()
            async with self._retried():
                await self._delete()
                if not any(map(self._holds_up, self._workers.values())):
                    claimed = [w for w in self.part.gang.placed.workers if self._cluster.claim(self.hold, w)]
                    await for_each(
                        claimed, lambda worker: self._around.writer.delete_claim(self.hold, worker)
                    )
                    self._read_pods()
                    return tuple(sorted(self._judge.exit_codes.items()))
            await self._pause()

    @property
    def _workers(self) -> Mapping[int, Worker]:
        return self._cluster.holds.get(self.hold, {})

    def _read_pods(self) -> None:
        present = {index: status.read(w.pod, w.identity.container) for index, w in self._workers.items()}
        readings = {index: present.get(index, status.DELETED) for index in self._judge.readings}
        self._judge.note(readings, time.monotonic())

    def _verdict(self) -> Ending | None:
        now_s = time.monotonic()
        if self.channel.requested:
            return self._judge.verdict_while_saving(was_told=self.channel.told or bool(self._deleted))
        # Before the judge, who would blame the job for a pod that someone else has crowded out.
        if not self._started and now_s >= self._room_checked_s + _TICK_S:
            self._room_checked_s = now_s
            if obstacles := self._obstacles():
                return Ending("lost", admission.of_nodes("node_unavailable", obstacles).reason.message)
        return self._judge.verdict(now_s)

    def _obstacles(self) -> dict[str, str]:
        placed = self.part.gang.placed
        unbound: defaultdict[str, list[Worker]] = defaultdict(list)
        for index, node in zip(placed.workers, placed.nodes, strict=True):
            if (worker := self._workers.get(index)) and not worker.pod.spec.node_name:
                unbound[node].append(worker)
        found = {
            node: self._cluster.obstacle(
                node, usage.total(w.pod for w in workers), {gpu for w in workers for gpu in w.identity.gpus}
            )
            for node, workers in unbound.items()
        }
        return {node: obstacle for node, obstacle in found.items() if obstacle}

    def _report(self) -> None:
        first = self._workers.get(0)
        if first and first.pod.status.pod_ip and builder.has_to_meet(self.part) and not self._meeting_place():
            port = builder.rendezvous_port(self.part, self._around.config.rendezvous_port)
            self._rendezvous = Rendezvous(first.pod.status.pod_ip, port)
            self._emit(self._core.found(self.hold.attempt, self._rendezvous))
        if self._judge.all_started and not self._started and not self._claims_lag():
            self._started = True
            rows = range(len(self.part.gang.placed.workers))
            self._emit(self._core.started(self.hold.attempt, tuple(filter(None, map(self._seen, rows)))))

    def _report_network(self) -> None:
        attempt, workers = self.hold.attempt, self._workers
        if self._ports and self._started and (first := workers.get(0)):
            address = self._judge.readings[0].state == "ready" and first.pod.status.pod_ip
            self._emit(self._core.ready(attempt, Endpoint(address, self._ports) if address else None))
        # An ended pod's address may go to a stranger. Waiting for the rest makes one report of many.
        live = [worker.pod.status.pod_ip for worker in workers.values() if not worker.pod.has_ended]
        if self.part.gang.slice and live and all(live):
            self._emit(self._core.addressed(attempt, tuple(sorted(set(filter(None, live))))))

    def _claims_lag(self) -> bool:
        """Claims come by another watch than pods, and a running pod's has surely been allocated."""
        running = (
            index for index, w in self._workers.items() if w.pod.spec.resource_claims and not w.pod.has_ended
        )
        return not all(
            (claim := self._cluster.claim(self.hold, index)) and claim.devices for index in running
        )

    def _meeting_place(self) -> Rendezvous | None:
        return self._rendezvous or (self._core.part(self.hold.attempt) or self.part).rendezvous

    def _seen(self, row: int) -> ObservedWorker | None:
        placed, devices = self.part.gang.placed, builder.devices_of(self.part.gang, row)
        index = placed.workers[row]
        worker, node = self._workers.get(index), self._cluster.nodes.get(placed.nodes[row])
        if worker is None or node is None:
            return None
        uuids = observed_uuids(node, devices, self._cluster.claim(self.hold, index))
        digest = status.image_digest(worker.pod, worker.identity.container)
        return ObservedWorker(index, uuids, digest, is_advisory(node, devices))

    async def _release(self) -> None:
        """Worker 0 goes first, and the others once they can be told its address."""
        rendezvous = self._meeting_place()
        all_may_go = rendezvous is not None or not builder.has_to_meet(self.part)
        gated = [index for index, worker in self._workers.items() if is_gated(worker.pod)]

        async def release(index: int) -> None:
            await self._around.writer.release(self.hold, index, rendezvous)
            self._released.add(index)

        due = (index for index in gated if index not in self._released and (all_may_go or index == 0))
        await for_each(takewhile(lambda _: not self._stopped, due), release)

    async def _drain(self) -> None:
        first = self._workers.get(0)
        if first and first.pod.metadata.labels.get(SERVING_LABEL) == "true":
            await self._around.writer.drain(self.hold)

    async def _delete(self) -> None:
        if (grace_s := self._grace_s) is None:
            return

        async def delete(index: int) -> None:
            await self._around.writer.delete_pod(self.hold, index, grace_s)
            self._deleted[index] = grace_s, time.monotonic() + grace_s

        live = [index for index, worker in self._workers.items() if not worker.pod.has_ended]
        await for_each([i for i in live if i not in self._deleted or self._deleted[i][0] > grace_s], delete)

    def _holds_up(self, worker: Worker) -> bool:
        """No kubelet will ever confirm the end of a pod on a dead node."""
        _, grace_ends_s = self._deleted.get(worker.identity.worker, (0, math.inf))
        is_overdue = time.monotonic() > grace_ends_s + self._around.config.abandon_after_s
        is_abandoned = is_overdue and not self._cluster.is_alive(worker.pod.spec.node_name or "")
        return not (worker.pod.has_ended or is_abandoned)

    def _shorten_grace(self, grace_s: int) -> None:
        self._grace_s = grace_s if self._grace_s is None else min(grace_s, self._grace_s)

    @contextlib.asynccontextmanager
    async def _retried(self) -> AsyncIterator[None]:
        try:
            yield
        except ApiError as error:
            if str(error) != self._last_error:
                self._last_error = str(error)
                _log.warning(
                    "cannot change the pods of job %s, and keeps trying: %s", self.hold.attempt.job, error
                )
            await asyncio.sleep(_TICK_S)

    async def _pause(self) -> None:
        await at_most(_TICK_S, self._wake.wait())
        await asyncio.sleep(_GATHER_S)
        self._wake.clear()
