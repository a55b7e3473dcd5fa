"""Holds, releases and stops the pods that a workload's own controller creates, for one attempt."""

import asyncio
import contextlib
import math
import time

import msgspec
from msgspec.structs import replace

from spanloom_edge.backends.kubernetes.client.api import ApiError
from spanloom_edge.backends.kubernetes.controllers import status
from spanloom_edge.backends.kubernetes.controllers.context import Context
from spanloom_edge.backends.kubernetes.front_door import writes
from spanloom_edge.backends.kubernetes.front_door.objects import (
    CHECKPOINT_URL,
    RESUME_FROM,
    SEAT,
    Seat,
    WatchedPod,
)
from spanloom_edge.backends.kubernetes.front_door.plans import DEFAULT_GRACE_S, Plan, grace_of
from spanloom_edge.backends.kubernetes.front_door.store import Store
from spanloom_edge.backends.kubernetes.front_door.workloads import Workload, gpus_of, is_releasable
from spanloom_edge.backends.kubernetes.pods import admission
from spanloom_edge.backends.kubernetes.pods.admission import Refusal
from spanloom_edge.backends.kubernetes.pods.devices import Node, is_advisory, observed_uuids
from spanloom_edge.backends.kubernetes.pods.identity import JOB_LABEL
from spanloom_edge.backends.kubernetes.pods.inputs import devices_of
from spanloom_edge.backends.kubernetes.writer import for_each
from spanloom_edge.runtime.backend import PartResult
from spanloom_edge.runtime.checkpoints import Channel
from spanloom_schemas.log.observations import ObservedWorker
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.pod_template import read_template
from spanloom_schemas.spec.quantity import amounts
from spanloom_schemas.spec.workload_pods import PodSetSpec
from spanloom_schemas.wire.assignments import Gang, Part, Step

_HOLD_SHARE = 0.8  # of the gateway's patience, so that the job's reason has the edge's words
_OPERATOR_PATIENCE_S = 30  # for a suspended owner's pods to be deleted


def refusal_of(context: Context, gang: Gang, workload: Workload | None) -> Refusal | None:
    """Returns why the workload cannot have the gang's nodes, if so."""
    if context.config.mode != "active":
        return Refusal(Reason("edge_not_active", f"its edge is in {context.config.mode} mode"))
    if workload is None or not workload.wants_to_run:
        return Refusal(Reason("workload_gone", "its object has been deleted or suspended, or has ended"))
    plan, nodes = workload.plan, context.cache.nodes
    if workload.problem or isinstance(plan, str) or plan.size != gang.workers:
        return Refusal(Reason("workload_changed", workload.problem or "its size has changed"))
    node_of = dict(zip(gang.placed.workers, gang.placed.nodes, strict=True))
    for role, pods in enumerate(each for each in plan.pod_sets if each.name in plan.workers):
        if grace_of(pods.template) > (grace_s := max(gang.grace_s, DEFAULT_GRACE_S)):
            message = f"lower terminationGracePeriodSeconds to {grace_s:g}, the most that its tenant may have"
            return Refusal(Reason("invalid_pod", message), lasting=True)
        placed = {node_of[worker] for worker in plan.workers[pods.name]}
        unsuited = {name: why for name, node in nodes.items() if (why := _why_not(node, pods))}
        if blamed := {name: unsuited[name] for name in sorted(placed & unsuited.keys())}:
            refusal = admission.of_nodes("node_not_selected", blamed | unsuited)  # so one retry is enough
            return replace(refusal, role=role if gang.worker_sets else None)
    return None


def _why_not(node: Node, pods: PodSetSpec) -> str | None:
    shape = read_template({"spec": pods.template.get("spec")}).shape
    if node.closed:
        return f"takes no new work: {node.closed}"
    if lacking := +shape.requested(shape.worker.resources.requested) - amounts(node.allocatable):
        return f"offers too little {min(lacking)}"
    return None if admission.selects(shape, node) else "does not match the pods' node selector or affinity"


class WorkloadPart:
    """Each step compares what is wanted with what the store shows, so a restart needs no special case."""

    def __init__(self, context: Context, store: Store, part: Part, channel: Channel) -> None:
        assert part.gang.workload is not None
        assert context.core.position is not None
        self._context, self._store, self._core = context, store, context.core
        self.part, self.key, self.channel = part, part.gang.workload, channel
        self._position = context.core.position
        self._rows = {worker: row for row, worker in enumerate(part.gang.placed.workers)}
        self._hold_by_s = time.monotonic() + _HOLD_SHARE * (part.seconds_left or math.inf)
        self._is_held = self._is_committed = part.step is not Step.HOLD
        self._has_started = False
        self._given: dict[tuple[str, str], int | None] = {}  # by namespace and UID, even if no answer came
        self._unbound_since_s: dict[str, float] = {}
        self._result: PartResult | None = None  # set once the pods are to go
        self._leaving_since_s = math.inf
        self._deleted_s: dict[str, float] = {}
        self._all_deleted = asyncio.Event()
        channel.before_final_answer = self._leave

    @property
    def workload(self) -> Workload | None:
        return self._store.workload(self.key)

    def start(self) -> None:
        self._is_committed = True

    def request_checkpoint(self, seconds_left: float, has_polled: bool) -> None:
        self.channel.request(seconds_left)
        if not (has_polled or self.channel.polled):
            self.stop()  # deleting a pod is the only way to signal it

    def stop(self) -> None:
        self._result = self._result or PartResult("stopped")
        self._store.changed.set()

    async def step(self) -> PartResult | Refusal | None:
        """Does what is due, and returns how the part has ended once it has. Raises ApiError."""
        workload = self.workload
        end = await self._advance(workload)
        if workload and workload.owner and not workload.owner.is_deleted and self.channel.saved_path:
            with self._unless_overdue():
                await writes.keep_path(self._context.writer, workload.owner, self.channel.saved_path)
        return end

    def _unless_overdue(self) -> contextlib.AbstractContextManager[None]:
        """An owner that refuses every write, as when its webhook is down, must not keep the GPUs."""
        return contextlib.suppress(ApiError) if self._is_overdue else contextlib.nullcontext()

    @property
    def _is_overdue(self) -> bool:
        return time.monotonic() > self._leaving_since_s + _OPERATOR_PATIENCE_S

    async def _advance(self, workload: Workload | None) -> PartResult | Refusal | None:
        if self._is_committed and workload and workload.outcome:
            self._result = PartResult(workload.outcome, _ending_of(workload))
        self._result = self._result or self._loss()
        if self._result:
            return self._result if await self._clear(workload) else None
        if not self._is_held:
            return await self._hold(workload)
        if self._is_committed and workload and workload.wants_to_run and not self.channel.requested:
            if workload.owner:
                await writes.resume(self._context.writer, workload.owner)
            await self._release(workload)
        self._report_start()
        return None

    async def _hold(self, workload: Workload | None) -> Refusal | None:
        if refusal := refusal_of(self._context, self.part.gang, workload):
            return refusal
        assert workload is not None
        missing = "it is suspended" if workload.top.is_suspended else workload.missing_pods()
        if missing and time.monotonic() > self._hold_by_s:
            return Refusal(Reason("pods_missing", f"{missing}; see its controller's events"))
        if not missing:
            self._is_held = True
            self._context.emit(self._core.held(self.part.attempt))
        if workload.owner:
            await writes.resume(self._context.writer, workload.owner)
        return None

    def _pods(self) -> list[tuple[WatchedPod, int | None]]:
        """Returns the pods that are or may be released, with their workers."""
        seated = [(pod, pod.seat.worker) for pod in self._store.seated(self.part.attempt) if pod.seat]
        given = ((self._store.pod(*name), worker) for name, worker in self._given.items())
        pending = [(pod, worker) for pod, worker in given if pod and pod.is_gated]
        self._given = {(pod.namespace, pod.uid): worker for pod, worker in pending}
        return seated + pending

    async def _release(self, workload: Workload) -> None:
        pods = self._pods()
        if not isinstance(workload.plan, Plan) or not (
            pods or self._has_started or not workload.missing_pods()
        ):
            return
        taken = {worker: pod for pod, worker in pods if worker is not None and not pod.pod.has_ended}
        new = [
            pod for pod in workload.pods if is_releasable(pod) and (pod.namespace, pod.uid) not in self._given
        ]
        for pod in sorted(filter(workload.fits, new), key=lambda pod: workload.place_of(pod)[1] is None):
            workers, own = workload.place_of(pod)
            if own is not None and own in taken and workload.place_of(taken[own])[1] == own:
                continue  # it replaces a pod that has yet to go
            choices = workers if own is None or own in taken else (own,)
            worker = next((each for each in choices if each not in taken and self._suits(pod, each)), None)
            if worker is not None:
                taken[worker] = pod
            if worker is not None or not workers:
                self._given[pod.namespace, pod.uid] = worker
        resume_from = self.part.gang.resume_from or workload.top.saved_path
        due = [(pod, worker) for pod, worker in self._pods() if pod.waits]
        await for_each(due, lambda pair: self._release_pod(*pair, resume_from))

    def _suits(self, pod: WatchedPod, worker: int) -> bool:
        """Returns whether the worker was booked for such a pod, since its owner's spec may have changed."""
        row = self._rows.get(worker)
        return row is not None and len(devices_of(self.part.gang, row).gpus) == gpus_of(pod)

    async def _release_pod(self, pod: WatchedPod, worker: int | None, resume_from: str | None) -> None:
        gang, attempt = self.part.gang, self.part.attempt
        row = None if worker is None else self._rows[worker]
        gpus = () if row is None else devices_of(gang, row).gpus
        seat = Seat(pod.uid, self.key, attempt, self._position, self.channel.secret, worker, gpus)
        annotations = {
            SEAT: msgspec.json.encode(seat).decode(),
            JOB_LABEL: attempt.job,
            CHECKPOINT_URL: self.channel.url,
            RESUME_FROM: resume_from,
        }
        node, tolerated = (
            None if row is None else gang.placed.nodes[row],
            self._context.config.discovery.tolerated,
        )
        await writes.release(self._context.writer, pod, node, tolerated, annotations)

    def _report_start(self) -> None:
        pods = [(pod, worker) for pod, worker in self._pods() if pod.is_live or pod.has_succeeded]
        booked = [(pod, worker) for pod, worker in pods if worker is not None] or pods
        if not self._has_started and booked and all(pod.pod.status.phase != "Pending" for pod, _ in booked):
            self._has_started = True
            seen = (self._observe(pod, worker) for pod, worker in booked if worker is not None)
            self._context.emit(self._core.started(self.part.attempt, tuple(filter(None, seen))))

    def _observe(self, pod: WatchedPod, worker: int) -> ObservedWorker | None:
        gang, row = self.part.gang, self._rows.get(worker)
        if row is None or (node := self._context.cache.nodes.get(gang.placed.nodes[row])) is None:
            return None
        devices, digest = devices_of(gang, row), status.image_digest(pod.pod, pod.pod.spec.containers[0].name)
        return ObservedWorker(worker, observed_uuids(node, devices, None), digest, is_advisory(node, devices))

    def _loss(self) -> PartResult | None:
        """Returns what has broken the gang through no fault of its own. Its operator sees to the rest."""
        pods, now_s = [pod for pod, _ in self._pods()], time.monotonic()
        has_failure = any(pod.pod.status.phase == "Failed" and not pod.is_deleted for pod in pods)
        for pod in pods:
            node, unbound = pod.pod.spec.node_name, pod.pod.condition("PodScheduled", "False")
            if disruption := pod.pod.condition("DisruptionTarget", "True"):
                return PartResult("lost", f"pod {pod.name} was evicted: {disruption.reason}")
            if node and has_failure and pod.is_live and not self._context.cache.is_alive(node):
                return PartResult("lost", f"pod {pod.name} was lost with its node, {node}")
            if unbound and pod.is_live:  # or still gated, if its release is refused
                since_s = self._unbound_since_s.setdefault(pod.uid, now_s)
                if now_s > since_s + self._context.config.bind_timeout_s:
                    why = unbound.message[: admission.MAX_MESSAGE]
                    return PartResult("lost", f"pod {pod.name} cannot be bound to its node: {why}")
        return None

    async def _leave(self) -> None:
        """Returns once the pods are being deleted. A worker that exited before that would count as done."""
        self.stop()
        await self._all_deleted.wait()

    async def _clear(self, workload: Workload | None) -> bool:
        """Has the pods deleted, and returns whether they are gone."""
        now_s, pods = time.monotonic(), [pod for pod, _ in self._pods() if not pod.pod.has_ended]
        self._leaving_since_s = min(self._leaving_since_s, now_s)
        owner = workload.owner if workload and not workload.outcome else None
        staying = [pod for pod in pods if not pod.is_deleted]
        if owner and pods and not owner.is_deleted:
            with self._unless_overdue():
                await writes.suspend(self._context.writer, owner)
        if not owner or self._is_overdue:
            await for_each(staying, lambda pod: writes.evict(self._context.writer, pod))
        if not staying:
            self._all_deleted.set()
        self._deleted_s = {pod.uid: self._deleted_s.get(pod.uid, now_s) for pod in pods if pod.is_deleted}
        return all(self._is_given_up(pod, now_s) for pod in pods)

    def _is_given_up(self, pod: WatchedPod, now_s: float) -> bool:
        """No kubelet confirms a deletion on a dead node. The rules are those for the edge's own pods."""
        cache, node = self._context.cache, pod.pod.spec.node_name
        if not (pod.is_deleted and node):
            return False
        grace_ends_s = self._deleted_s[pod.uid] + pod.pod.metadata.deletion_grace_period_seconds
        if cache.is_off(node) or cache.is_alive(node):
            return cache.is_off(node)
        is_cut_off_whole = not any(cache.is_alive(n) or cache.is_off(n) for n in self.part.gang.placed.nodes)
        if is_cut_off_whole and self._core.needs_proof(self.part.attempt):
            return False
        return now_s > grace_ends_s + self._context.config.abandon_after_s


def _ending_of(workload: Workload) -> str:
    return f"{workload.top.kind.kind} {workload.top.name} has failed" if workload.outcome == "failed" else ""
