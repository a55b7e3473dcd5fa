"""Drives one part's pods: creates them gated, releases them, watches them and deletes them.

Each pass compares the desired state with the cache, so a lost response or a restart needs no special case.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Mapping
from functools import partial
from itertools import takewhile

from spanloom_edge.backends.kubernetes.cache import WorkerPod
from spanloom_edge.backends.kubernetes.client.api import ApiError
from spanloom_edge.backends.kubernetes.controllers import kills, status
from spanloom_edge.backends.kubernetes.controllers.context import STOP_GRACE_S, Context
from spanloom_edge.backends.kubernetes.controllers.deletion import Deletion
from spanloom_edge.backends.kubernetes.controllers.eviction import Eviction
from spanloom_edge.backends.kubernetes.controllers.room import make_room
from spanloom_edge.backends.kubernetes.controllers.status import PartStatus, WorkerStatus
from spanloom_edge.backends.kubernetes.pods import admission, builder
from spanloom_edge.backends.kubernetes.pods.admission import Refusal
from spanloom_edge.backends.kubernetes.pods.devices import is_advisory, observed_uuids
from spanloom_edge.backends.kubernetes.pods.identity import SERVING_LABEL, PodSet, is_gated
from spanloom_edge.backends.kubernetes.pods.inputs import devices_of
from spanloom_edge.backends.kubernetes.pods.rendezvous import needs_rendezvous, rendezvous_port
from spanloom_edge.backends.kubernetes.writer import for_each
from spanloom_edge.core.environment import ending_workers, ports_of
from spanloom_edge.runtime.backend import PartResult
from spanloom_edge.runtime.checkpoints import Channel
from spanloom_edge.waiting import wait_up_to
from spanloom_schemas.log.gang import Rendezvous
from spanloom_schemas.log.observations import Endpoint, ObservedWorker
from spanloom_schemas.wire.assignments import Part

_log = logging.getLogger(__name__)

_TICK_S = 1
_DEBOUNCE_S = 0.02  # a pass reads every pod, so changes are batched


class PartController:
    def __init__(self, context: Context, part: Part, pod_set: PodSet, channel: Channel) -> None:
        self._context, self._cache = context, context.cache
        self._core, self._emit = context.core, context.emit
        self.part, self.pod_set, self.channel = part, pod_set, channel
        self._ports = ports_of(part.gang)
        self._status = PartStatus(
            context.config,
            part.gang.placed.workers,
            part.gang.start_timeout_s,
            is_probed=bool(self._ports),
            ending_workers=ending_workers(part.gang),
        )
        self._deletion, self._eviction = (
            Deletion(context, pod_set),
            Eviction(context, pod_set, part.gang.placed),
        )
        self._kills: dict[int, str] = {}  # of the workers that exited with 0, once their events are read
        self._leave_by_s = math.inf  # for an eviction that the gateway does not answer
        self._has_compute_domain = False
        self._wake = asyncio.Event()
        self._committed = False
        self._stopped = False
        self._is_finished = False
        self._released: set[int] = set()
        self._rendezvous: Rendezvous | None = None  # as this part has reported it
        self._started = False
        self._fit_checked_s = -math.inf
        self._last_error = ""
        self._node_loss: PartResult | None = None

    @property
    def awaits_rendezvous(self) -> bool:
        return self._committed and not self._started and not self._released

    @property
    def has_started(self) -> bool:
        return self._started

    def wake(self) -> None:
        self._wake.set()

    def start(self) -> None:
        self._committed, self._fit_checked_s = True, -math.inf
        self.wake()

    def request_checkpoint(self, seconds_left: float, polled_elsewhere: bool) -> None:
        self.channel.request(seconds_left)
        if not (self._ports or polled_elsewhere or self.channel.polled):
            self._deletion.ask(seconds_left)  # deleting a pod is the only way to signal it
        self.wake()

    def stop(self, at_once: bool) -> None:
        self._stopped = True
        self._deletion.ask(0 if at_once else STOP_GRACE_S)
        self.wake()

    def finish(self) -> None:
        """Stops the workers, and counts the part as a success unless it was being stopped anyway."""
        self._is_finished = not self._stopped
        self.stop(at_once=False)

    async def create(
        self, build: Callable[[int], builder.Manifests], rendezvous: Rendezvous | None
    ) -> Refusal | None:
        """Creates the gated pods and reports the hold. `rendezvous` is worker 0's address, if known.

        Each row's pod is built only in its turn, since a large gang's would together hold up the edge.
        """
        writer, rows = self._context.writer, range(len(self.part.gang.placed.workers))

        async def create_pod(row: int) -> None:
            async with writer.turn_to_create(self.pod_set.namespace):
                if not self._stopped:
                    manifests = build(row)
                    self._has_compute_domain |= manifests.compute_domain is not None
                    await writer.create(self.pod_set, manifests)

        try:
            await for_each(takewhile(lambda _: not self._stopped, rows), create_pod)
        except ApiError as error:
            return admission.of_status(error.status)
        while len(self._workers) < len(rows) and not self._stopped:
            await self._pause()
        # Only now are the pods' requests known, with what admission has added.
        if refusal := await make_room(self._context, self.part.gang.placed, self._workers):
            return refusal
        self._rendezvous = rendezvous
        self._emit(self._core.held(self.pod_set.attempt, rendezvous))
        return None

    async def run(self) -> PartResult:
        """Releases, drains or deletes the pods as instructed, until the part's result is known."""
        while not self._stopped:
            async with self._retrying():
                await self._look_for_kills()
            # Checked first, or the job would be blamed for a pod that others have crowded out.
            if crowded_out := await self._check_room():
                return crowded_out
            self._read_pods()
            self._report()
            self._report_network()
            self._follow_eviction()
            if result := self._result():
                return result
            async with self._retrying():
                if self.channel.requested:
                    await self._drain()
                    await self._deletion.carry_out(self._workers)
                elif self._committed:
                    await self._release()
                    if self._polls:
                        await self._eviction.hold_off(self._workers)
            await self._pause()
        return PartResult("finished" if self._is_finished else "stopped")

    async def clear(self) -> tuple[tuple[int, int], ...]:
        """Deletes the live pods and their objects, and returns the exit codes. Ended pods keep their logs."""
        self._deletion.ask(STOP_GRACE_S)
        while True:
            self._read_pods()
            self._node_loss = self._node_loss or self._worker_on_dead_node()
            async with self._retrying():
                await self._deletion.carry_out(self._workers)
                if self._deletion.is_done(self._workers, self.part.gang.placed.nodes):
                    await self._delete_attachments()
                    self._read_pods()
                    return tuple(sorted(self._status.exit_codes.items()))
            await self._pause()

    def in_hindsight(self, result: PartResult) -> PartResult:
        """Revises the result after `clear`. Peers crash long before Kubernetes notices that a node died."""
        if self._node_loss and result.outcome in ("failed", "stopped"):
            return self._node_loss
        return self._status.naming_first(result)

    def _worker_on_dead_node(self) -> PartResult | None:
        placed = self.part.gang.placed
        for index, node in zip(placed.workers, placed.nodes, strict=True):
            worker = self._workers.get(index)
            was_bound = worker is None or worker.pod.spec.node_name
            if was_bound and index not in self._status.exit_codes and not self._cache.is_alive(node):
                return PartResult("lost", f"worker {index} was lost with its node, {node}", index)
        return None

    @property
    def _workers(self) -> Mapping[int, WorkerPod]:
        return self._cache.pod_sets.get(self.pod_set, {})

    @property
    def _latest_part(self) -> Part:
        return self._core.part(self.pod_set.attempt) or self.part

    @property
    def _polls(self) -> bool:
        """Whether some worker, in any cluster, reads its checkpoint URL."""
        return self.channel.polled or self._latest_part.polls

    def _read_pods(self) -> None:
        present = {index: self._status_of(worker) for index, worker in self._workers.items()}
        statuses = {index: present.get(index, status.DELETED) for index in self._status.statuses}
        self._status.update(statuses, time.monotonic())

    def _status_of(self, worker: WorkerPod) -> WorkerStatus:
        found = status.worker_status(worker.pod, worker.identity.container)
        if found.state != "finished" or not any(kills.reasons_to_look_for(worker.pod)):
            return found
        if (cause := self._kills.get(worker.identity.worker)) is None:
            return WorkerStatus("unconfirmed", exit_code=0)
        return status.killed(cause, 0) if cause else found

    async def _look_for_kills(self) -> None:
        statuses = self._status.statuses
        if exited := [
            w for i, w in self._workers.items() if i in statuses and statuses[i].state == "unconfirmed"
        ]:
            self._kills |= await kills.find_kills(self._context.api, self.pod_set.namespace, exited)

    async def _check_room(self) -> PartResult | None:
        if self._started or self.channel.requested or time.monotonic() < self._fit_checked_s + _TICK_S:
            return None
        self._fit_checked_s = time.monotonic()
        refusal = await make_room(self._context, self.part.gang.placed, self._workers)
        return PartResult("lost", refusal.reason.message) if refusal else None

    def _follow_eviction(self) -> None:
        if self._started and not self.channel.requested:
            self._eviction.observe(self._status.statuses, self._polls)
            if self._eviction.is_unanswered:
                grace_s = self._latest_part.gang.grace_s
                self._leave_by_s = time.monotonic() + grace_s
                self.request_checkpoint(grace_s, self._polls)

    def _result(self) -> PartResult | None:
        now_s = time.monotonic()
        if now_s >= self._leave_by_s:
            return PartResult("lost", f"it was evicted from node {self._eviction.node}")
        if self.channel.requested:
            return self._status.result_while_saving(self.channel.notified or self._deletion.has_signalled)
        # An evicted worker's peers are owed their grace, which the gateway is about to give.
        return None if self._eviction.node else self._status.result(now_s)

    def _report(self) -> None:
        first = self._workers.get(0)
        address = first.pod.status.pod_ip if first else None
        if address and needs_rendezvous(self.part) and not self._known_rendezvous():
            port = rendezvous_port(self.part, self._context.config.rendezvous_port)
            self._rendezvous = Rendezvous(address, port)
            self._emit(self._core.rendezvous_found(self.pod_set.attempt, self._rendezvous))
        if self._status.all_started and not self._started and not self._claims_lag():
            self._started = True
            rows = range(len(self.part.gang.placed.workers))
            self._emit(
                self._core.started(self.pod_set.attempt, tuple(filter(None, map(self._observe_worker, rows))))
            )

    def _report_network(self) -> None:
        attempt, workers = self.pod_set.attempt, self._workers
        if self._ports and self._started and (first := workers.get(0)):
            address = self._status.statuses[0].state == "ready" and first.pod.status.pod_ip
            self._emit(self._core.ready(attempt, Endpoint(address, self._ports) if address else None))
        # An ended pod's address may be reused. Waiting for the rest makes one report of many.
        live = [worker.pod.status.pod_ip for worker in workers.values() if not worker.pod.has_ended]
        if self.part.gang.slice and live and all(live):
            self._emit(self._core.addresses_found(attempt, tuple(sorted(set(filter(None, live))))))

    def _claims_lag(self) -> bool:
        """Returns whether the cache has yet to see the allocation of a running pod's claim."""
        running = (
            index
            for index, w in self._workers.items()
            if any(claim.name == builder.DEVICE_CLAIM for claim in w.pod.spec.resource_claims)
            and not w.pod.has_ended
        )
        return not all(
            (claim := self._cache.claim(self.pod_set, index)) and claim.devices for index in running
        )

    def _known_rendezvous(self) -> Rendezvous | None:
        return self._rendezvous or self._latest_part.rendezvous

    def _observe_worker(self, row: int) -> ObservedWorker | None:
        """Returns what the worker in `row` was really given: its GPUs' UUIDs and its image's digest."""
        placed, devices = self.part.gang.placed, devices_of(self.part.gang, row)
        index = placed.workers[row]
        worker, node = self._workers.get(index), self._cache.nodes.get(placed.nodes[row])
        if worker is None or node is None:
            return None
        uuids = observed_uuids(node, devices, self._cache.claim(self.pod_set, index))
        digest = status.image_digest(worker.pod, worker.identity.container)
        return ObservedWorker(index, uuids, digest, is_advisory(node, devices))

    async def _release(self) -> None:
        """Lifts the gates: worker 0's first, and the others' once its address is known."""
        rendezvous = self._known_rendezvous()
        all_may_go = rendezvous is not None or not needs_rendezvous(self.part)
        gated = [index for index, worker in self._workers.items() if is_gated(worker.pod)]

        async def release(index: int) -> None:
            await self._context.writer.release(self.pod_set, index, rendezvous)
            self._released.add(index)

        due = (index for index in gated if index not in self._released and (all_may_go or index == 0))
        await for_each(takewhile(lambda _: not self._stopped, due), release)

    async def _drain(self) -> None:
        first = self._workers.get(0)
        if first and first.pod.metadata.labels.get(SERVING_LABEL) == "true":
            await self._context.writer.drain(self.pod_set)

    async def _delete_attachments(self) -> None:
        writer = self._context.writer
        claimed = [w for w in self.part.gang.placed.workers if self._cache.claim(self.pod_set, w)]
        await for_each(claimed, partial(writer.delete_claim, self.pod_set))
        await self._eviction.clear()
        if self._has_compute_domain:
            await writer.delete_compute_domain(self.pod_set)

    @contextlib.asynccontextmanager
    async def _retrying(self) -> AsyncIterator[None]:
        try:
            yield
        except ApiError as error:
            if str(error) != self._last_error:
                self._last_error = str(error)
                job = self.pod_set.attempt.job
                _log.warning("cannot change the pods of job %s, and keeps trying: %s", job, error)
            await asyncio.sleep(_TICK_S)

    async def _pause(self) -> None:
        await wait_up_to(_TICK_S, self._wake.wait())
        await asyncio.sleep(_DEBOUNCE_S)
        self._wake.clear()
