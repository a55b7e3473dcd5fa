"""The front door's loop: it submits what is applied, keeps it suspended while it waits, and says why."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from http import HTTPStatus

from spanloom_edge.backends.kubernetes.client.api import ApiError
from spanloom_edge.backends.kubernetes.client.objects import Json, Pod
from spanloom_edge.backends.kubernetes.controllers.context import Context
from spanloom_edge.backends.kubernetes.controllers.logs import Source, WorkerId
from spanloom_edge.backends.kubernetes.front_door import spanloom_jobs, writes
from spanloom_edge.backends.kubernetes.front_door.objects import KEY, SUSPENDED, Watched, WatchedPod
from spanloom_edge.backends.kubernetes.front_door.part import WorkloadPart, refusal_of
from spanloom_edge.backends.kubernetes.front_door.plans import Plan
from spanloom_edge.backends.kubernetes.front_door.store import Store
from spanloom_edge.backends.kubernetes.front_door.submitter import Submitter
from spanloom_edge.backends.kubernetes.front_door.workloads import Workload, key_prefix
from spanloom_edge.backends.kubernetes.pods.admission import Refusal
from spanloom_edge.backends.kubernetes.writer import for_each
from spanloom_edge.core.instructions import Adopt, Hold, Instruction, RequestCheckpoint, Start, Stop, Vet
from spanloom_edge.core.reconcile.orphans import Disposition, Orphan
from spanloom_edge.runtime.checkpoints import CheckpointServer
from spanloom_edge.waiting import wait_up_to
from spanloom_schemas.errors import InputError
from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.job import PerWorker
from spanloom_schemas.wire.assignments import Part
from spanloom_schemas.wire.subjects import Subjects
from spanloom_schemas.wire.submissions import JobStatus

_log = logging.getLogger(__name__)

_TICK_S = 1
_DEBOUNCE_S = 0.05
_SUSPEND_AFTER_S = 2  # a job that starts at once keeps its pods
_OUTCOME_S = 60  # for a part's end to reach the log, before its job may be cancelled as unwanted
_MAX_NAME = 253
_OPERATORS_SECRET = "operator."  # tells `spanloom_job` to hold every rank until the final answer


class Door:
    def __init__(self, context: Context, store: Store, checkpoints: CheckpointServer) -> None:
        self._context, self._core, self._writer = context, context.core, context.writer
        self._store, self._checkpoints = store, checkpoints
        self._tenants = context.config.front_door.namespaces
        subject = Subjects(context.config.region).submissions(context.config.cluster)
        self.submitter = Submitter(subject, store.changed.set)
        self._events = writes.Events(context.writer)
        self._parts: dict[AttemptId, WorkloadPart] = {}
        self._to_vet: dict[str, Part] = {}
        self._ended_s: dict[str, float] = {}  # by key
        self._waiting_since_s: dict[str, float] = {}
        self._busy: dict[object, asyncio.Task[None]] = {}  # one task for each part or object
        self._last_error = ""

    def takes(self, instruction: Instruction) -> bool:
        if isinstance(instruction, Stop):
            return instruction.attempt in self._parts
        return instruction.part.gang.workload is not None

    def execute(self, instruction: Instruction) -> None:
        match instruction:
            case Vet(part):
                self._to_vet[part.attempt.job] = part
            case Hold(part) | Adopt(part):
                secret = next((pod.seat.secret for pod in self._store.seated(part.attempt) if pod.seat), None)
                secret = secret or _OPERATORS_SECRET + secrets.token_urlsafe(24)
                channel = self._checkpoints.open(part.attempt, secret)
                self._parts[part.attempt] = WorkloadPart(self._context, self._store, part, channel)
            case Start(part) if live := self._parts.get(part.attempt):
                live.start()
            case RequestCheckpoint(part) if live := self._parts.get(part.attempt):
                live.request_checkpoint(part.seconds_left or 0, part.polls)
            case Stop(attempt):
                self._parts[attempt].stop()
        self._store.changed.set()

    def booking_of(self, pod: Pod, unknown: PerWorker) -> tuple[PerWorker, tuple[int, ...]] | None:
        """Returns what the gateway books for a released pod, with its GPUs. None if nothing."""
        watched = self._store.pod(pod.metadata.namespace, pod.metadata.uid)
        if not (watched and (seat := watched.seat)) or seat.worker is None:
            return None
        if self._core.position is None:
            return unknown, seat.gpus
        live = self._parts.get(seat.attempt)
        return (live.part.gang.per_worker_of(seat.worker), seat.gpus) if live else None

    def worker_pods(self) -> Iterator[tuple[WorkerId, Source]]:
        """Yields the workers' pods, with a pod that replaces another after it."""
        for attempt in self._store.attempts():
            for pod in sorted(self._store.seated(attempt), key=lambda pod: pod.age):
                if pod.seat and pod.seat.worker is not None:
                    yield (attempt, pod.seat.worker), (pod.pod, pod.pod.spec.containers[0].name)

    def orphans(self) -> Iterator[Orphan]:
        """Yields the released pods that still run and that no part claims."""
        for attempt in self._store.attempts():
            pods = [] if attempt in self._parts else list(filter(self._may_run, self._store.seated(attempt)))
            gpus: dict[str, int] = {}
            for pod in pods:
                if pod.seat and (node := pod.pod.spec.node_name):
                    gpus[node] = gpus.get(node, 0) | sum(1 << gpu for gpu in pod.seat.gpus)
            if pods and (seat := pods[0].seat):
                yield Orphan(attempt, seat.position, gpus)

    async def run(self) -> None:
        """Runs until cancelled. It acts only once it has seen every object and its assignments."""
        async with asyncio.TaskGroup() as group:
            while True:
                await wait_up_to(_TICK_S, self._store.changed.wait())
                self._store.changed.clear()
                began_s = time.monotonic()
                if self._store.is_synced and self._core.position:
                    self._store.refresh()
                    for name, work in self._due():
                        if name not in self._busy:
                            self._busy[name] = group.create_task(self._attempt(name, work))
                await asyncio.sleep(_DEBOUNCE_S + 4 * (time.monotonic() - began_s))

    def _due(self) -> Iterator[tuple[object, Callable[[], Awaitable[None]]]]:
        self._vet()
        for attempt, live in list(self._parts.items()):
            yield attempt, partial(self._step, live)
        if self._core.version is None:  # it may not know of every part
            return
        stray = {orphan.attempt: orphan for orphan in self.orphans()}
        for attempt, orphan in stray.items():
            if self._core.disposition_of(orphan) is Disposition.STALE:
                yield attempt, partial(self._stop_stale, attempt)
        held = {live.key for live in self._parts.values()}
        unclaimed = {pod.seat.key for attempt in stray for pod in self._store.seated(attempt) if pod.seat}
        workloads = list(self._store.workloads())
        resources = list(filter(None, self._store.spanloom_jobs.items.values()))
        self._declare(workloads, resources, held, unclaimed)
        yield "objects", partial(self._tend_all, workloads, resources, unclaimed)

    def _declare(
        self, workloads: list[Workload], resources: list[Watched], held: set[str], unclaimed: set[str]
    ) -> None:
        """Tells the submitter which jobs there should be, oldest first."""
        now_s = time.monotonic()
        self._ended_s = {key: at_s for key, at_s in self._ended_s.items() if now_s < at_s + _OUTCOME_S}
        jobs: list[tuple[tuple[str, str], str, Json | None]] = [
            (("", ""), key, None) for key in self._ended_s
        ]
        for each in workloads:
            if each.key and (each.key in held or each.key in unclaimed):
                if each.wants_to_run or each.outcome:
                    jobs.append((each.top.age, each.key, None))
            elif each.key and each.wants_to_run and (file := self._file_of(each)):
                jobs.append((each.top.age, each.key, file))
        for resource in resources:
            if not (resource.is_deleted or spanloom_jobs.has_ended(resource)):
                with contextlib.suppress(InputError):
                    file = spanloom_jobs.file_of(resource, self._tenants[resource.namespace])
                    jobs.append((resource.age, spanloom_jobs.key_of(resource), file))
        keys = {each.key for each in workloads if each.key}
        self.submitter.want({key: file for _, key, file in sorted(jobs, key=lambda job: job[0])}, keys)
        self._waiting_since_s = {key: self._waiting_since_s.get(key, now_s) for key in keys - held}
        self._events.keep_only({each.subject.uid for each in workloads})

    def _file_of(self, workload: Workload) -> Json | None:
        """Returns the job file, unless the workload is refused, incomplete or in need of a new key."""
        top, plan = workload.top, workload.plan
        if workload.problem or not isinstance(plan, Plan) or self._needs_key(workload):
            return None
        if workload.owner is None and workload.missing_pods():
            return None
        return plan.job | {"name": top.name[:_MAX_NAME], "tenant": self._tenants[top.namespace]}

    def _needs_key(self, workload: Workload) -> bool:
        """A workload that has changed while it waited, or that was withdrawn and is back, is a new job."""
        key, prefix = workload.key or "", key_prefix(workload.top) + workload.digest
        return workload.owner is not None and (not key.startswith(prefix) or key in self.submitter.withdrawn)

    def _vet(self) -> None:
        while self._to_vet:
            _, part = self._to_vet.popitem()
            refusal = refusal_of(self._context, part.gang, self._store.workload(part.gang.workload or ""))
            verdict = (refusal.reason, refusal.nodes, refusal.lasting, refusal.role) if refusal else ()
            self._context.emit(self._core.vetted(part, *verdict))

    async def _step(self, live: WorkloadPart) -> None:
        if (end := await live.step()) is None:
            return
        attempt = live.part.attempt
        del self._parts[attempt]
        self._checkpoints.close_channel(live.channel)
        self._context.cache.mark_stale(live.part.gang.placed.nodes)
        if isinstance(end, Refusal):
            self._context.emit(self._core.refused(attempt, end.reason, end.nodes, end.lasting, end.role))
            return
        if end.outcome in ("finished", "failed"):
            self._ended_s[live.key] = time.monotonic()
        self._context.emit(self._core.ended(attempt, end.outcome, end.message))

    async def _stop_stale(self, attempt: AttemptId) -> None:
        """Stops the pods of an attempt that the log has given up, as when its cluster was declared lost."""
        pods = [pod for pod in self._store.seated(attempt) if pod.is_live]
        workload = self._store.workload(pods[0].seat.key) if pods and pods[0].seat else None
        if workload and workload.owner and not workload.outcome:
            await writes.suspend(self._writer, workload.owner)
        else:
            await for_each(pods, partial(writes.evict, self._writer))

    async def _tend_all(
        self, workloads: list[Workload], resources: list[Watched], unclaimed: set[str]
    ) -> None:
        work = [partial(self._tend, each) for each in workloads if each.key not in unclaimed]
        work += (partial(self._show, each) for each in resources)
        await for_each(work, self._tolerantly)

    async def _tend(self, workload: Workload) -> None:
        key, owner, say = workload.key or "", workload.owner, partial(self._events.say, workload.subject)
        job = self.submitter.statuses.get(key)
        if job and job.last_stop and workload.outcome is None:
            await say("Stopped", job.last_stop, topic="stop")
        if key not in self._waiting_since_s and key:  # a part has it
            if job and job.state == "running" and workload.wants_to_run:
                await say("Running", f"job {job.id} runs on {job.nodes}")
        elif workload.wants_to_run:
            await self._tend_waiting(workload, job)
        elif owner and key and workload.is_suspended_by_others:
            await writes.annotate(self._writer, owner, {KEY: None})

    async def _tend_waiting(self, workload: Workload, job: JobStatus | None) -> None:
        owner, say = workload.owner, partial(self._events.say, workload.subject)
        if workload.problem:
            await say("Refused", workload.problem)
        elif owner and self._needs_key(workload):
            new_key = f"{key_prefix(owner)}{workload.digest}/{secrets.token_hex(4)}"
            await writes.annotate(self._writer, owner, {KEY: new_key})
        elif owner is None and (missing := workload.missing_pods()):
            await say("Incomplete", missing)
        elif job:
            await self._follow(workload, workload.key or "", job)
        elif trouble := self.submitter.trouble:
            await say("NotSubmitted", trouble)

    async def _follow(self, workload: Workload, key: str, job: JobStatus) -> None:
        """Acts on the status of a workload's job that has no part here."""
        owner, say = workload.owner, partial(self._events.say, workload.subject)
        why = job.reason.message if job.reason else job.state
        if job.state == "rejected":
            await say("Refused", why)
        elif job.has_ended:
            again = "resume it" if owner else "create its pods anew"
            await say(job.state.title(), f"job {job.id} has ended: {why}. To queue it again, {again}")
            if owner:  # as if its user had suspended it
                await writes.annotate(self._writer, owner, {KEY: None, SUSPENDED: None}, suspend=True)
        elif time.monotonic() > self._waiting_since_s.get(key, float("inf")) + _SUSPEND_AFTER_S:
            await say("Queued", f"job {job.id} waits: {why}")
            if owner and key not in {live.key for live in self._parts.values()}:
                await writes.suspend(self._writer, owner)

    async def _show(self, resource: Watched) -> None:
        """Writes a SpanloomJob's status."""
        try:
            spanloom_jobs.file_of(resource, self._tenants[resource.namespace])
            job = self.submitter.statuses.get(spanloom_jobs.key_of(resource))
        except InputError as error:
            job = JobStatus("rejected", reason=Reason("forbidden", str(error)))
        if job and not spanloom_jobs.has_ended(resource):
            status = spanloom_jobs.status_of(resource, job)
            if status != resource.at("status"):
                await self._writer.merge(
                    f"{resource.path}/status", {"metadata": {"uid": resource.uid}, "status": status}
                )

    def _may_run(self, pod: WatchedPod) -> bool:
        is_on_dead_node = not self._context.cache.is_alive(pod.pod.spec.node_name or "")
        return not (pod.pod.has_ended or (pod.is_deleted and is_on_dead_node))

    async def _attempt(self, name: object, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await self._tolerantly(work)
        finally:
            del self._busy[name]

    async def _tolerantly(self, work: Callable[[], Awaitable[None]]) -> None:
        """The next pass tries again. A conflict means only that the store is about to change."""
        try:
            await work()
        except ApiError as error:
            is_stale = error.status.code in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND)
            if not is_stale and str(error) != self._last_error:
                self._last_error = str(error)
                _log.warning("cannot change a workload, and keeps trying: %s", error)
