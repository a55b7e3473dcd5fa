"""Executes the reconciler's instructions with pods, through one controller for each part."""

import asyncio
import logging
import secrets
from collections import defaultdict
from collections.abc import Coroutine
from functools import partial
from typing import Any, assert_never

from spanloom_edge.backends.kubernetes.client.api import ApiError
from spanloom_edge.backends.kubernetes.controllers.context import Context
from spanloom_edge.backends.kubernetes.controllers.logs import LogCollector, Source, WorkerId
from spanloom_edge.backends.kubernetes.controllers.network import NetworkController
from spanloom_edge.backends.kubernetes.controllers.orphans import OrphanCollector
from spanloom_edge.backends.kubernetes.controllers.part import PartController
from spanloom_edge.backends.kubernetes.controllers.sessions import run_session
from spanloom_edge.backends.kubernetes.front_door.door import Door
from spanloom_edge.backends.kubernetes.front_door.store import Store
from spanloom_edge.backends.kubernetes.pods import admission, builder, identity, network, nvlink, shares
from spanloom_edge.backends.kubernetes.pods.admission import Refusal
from spanloom_edge.backends.kubernetes.pods.devices import Node
from spanloom_edge.backends.kubernetes.pods.inputs import BuildContext, devices_of
from spanloom_edge.backends.kubernetes.pods.rendezvous import host_rendezvous
from spanloom_edge.backends.kubernetes.withdrawal import remove_gated
from spanloom_edge.core.environment import template_of
from spanloom_edge.core.instructions import Adopt, Hold, Instruction, RequestCheckpoint, Start, Stop, Vet
from spanloom_edge.runtime.checkpoints import CheckpointServer
from spanloom_edge.runtime.logs.store import LogStore
from spanloom_edge.runtime.sessions import Host, Session, Sessions
from spanloom_schemas.errors import InputError
from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.spec.job import PerWorker
from spanloom_schemas.wire.assignments import LogReply, LogRequest, Part, Step

_log = logging.getLogger(__name__)

_COLLECT_EVERY_S = 1
_WITHDRAW_S = 20  # of the 30 that a pod has by default after SIGTERM
_UNKNOWN_BOOKING = PerWorker(cpus=10**9, memory_gib=10**9)  # until the assignments come, all counts as booked


class KubernetesBackend:
    """Runs parts as pods. Use it in `async with`, which on exit removes gated pods and leaves the others."""

    def __init__(self, context: Context, logs: LogStore, store: Store | None = None) -> None:
        """With a `store`, it also runs the parts whose pods other controllers create."""
        self._api, self._context, self._core, self._emit = context.api, context, context.core, context.emit
        self._cache = context.cache
        self._checkpoints = CheckpointServer(context.core, context.emit, context.config.advertise)
        self.door = Door(context, store, self._checkpoints) if store else None
        if self.door:
            self._cache.booking_of_other = partial(self.door.booking_of, unknown=_UNKNOWN_BOOKING)
        self._log_store, self._logs = logs, LogCollector(context, logs, self._worker_pods)
        self._orphans = OrphanCollector(context, self.door.orphans if self.door else list)
        self._network = NetworkController(context)
        self._parts: dict[AttemptId, PartController] = {}
        self._slices: set[AttemptId] = set()  # which have no pods
        self._tasks: set[asyncio.Task[None]] = set()
        self._crash: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._closing = False
        self.sessions = Sessions()
        self._cache.on_pod_set_changed = lambda pod_set: self._wake(pod_set.attempt)

    async def __aenter__(self) -> None:
        await self._log_store.__aenter__()
        try:
            await self._checkpoints.start()
        except OSError as error:
            raise InputError(
                f"cannot listen there ({error.strerror}); choose another `listen` address or `port`",
                place="advertise",
            ) from error
        self._spawn(self._collect_garbage())
        if self._context.config.mode != "observe":
            self._spawn(self._network.run())
        self._spawn(self._logs.run())
        if self.door:
            self._spawn(self.door.run())

    async def __aexit__(self, *_: object) -> None:
        self._closing = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._log_store.__aexit__()
        await self._checkpoints.close()
        try:
            async with asyncio.timeout(_WITHDRAW_S):
                await self._context.writer.wait_for_writes()
                await remove_gated(self._api, self._context.config, self._context.writer)
        except (ApiError, TimeoutError) as error:
            _log.warning(
                "cannot remove the pods that have yet to start, and leaves them to the next edge: %s",
                str(error) or "time ran out",
            )

    async def crashed(self) -> None:
        """Raises the error of the first background task to fail. The next edge process adopts the pods."""
        await self._crash

    def execute(self, instruction: Instruction) -> None:
        if self._closing:
            return  # the next edge process gets the same assignments
        match instruction:
            case _ if self.door and self.door.takes(instruction):
                self.door.execute(instruction)
            case Vet(part):
                self._vet(part)
            case Hold(part):
                self._hold(part)
            case Adopt(part) | Start(part) if part.gang.is_slice:
                self._start_slice(part)
            case RequestCheckpoint(Part(attempt)) | Stop(attempt) if attempt in self._slices:
                self._forget_slice(attempt)
                self._emit(self._core.ended(attempt, "stopped"))
            case Adopt(part):
                self._adopt(part)
            case Start() | RequestCheckpoint() | Stop():
                self._tell_controller(instruction)
            case _:
                assert_never(instruction)

    def _tell_controller(self, instruction: Start | RequestCheckpoint | Stop) -> None:
        match instruction:
            case Start(part) if controller := self._parts.get(part.attempt):
                controller.start()
            case RequestCheckpoint(part) if controller := self._parts.get(part.attempt):
                controller.request_checkpoint(part.seconds_left or 0, part.polls)
            case Stop(attempt, at_once) if controller := self._parts.get(attempt):
                controller.stop(at_once)

    def on_assigned(self) -> None:
        """Wakes the controllers, since a rendezvous or a slice's new peers come with no instruction."""
        if self._slices:
            self._network.wake()
        if self._core.position and not self._checkpoints.knows_every_run:
            self._checkpoints.knows_every_run = True
            self._cache.mark_stale(self._cache.nodes)  # the pods that were not adopted are now foreign
        for controller in self._parts.values():
            if controller.awaits_rendezvous:
                controller.wake()

    def booking_of(self, pod: identity.Identity) -> PerWorker | None:
        """Returns what the gateway books for a pod beside its GPUs, or None if nothing."""
        if self._core.position is None:
            return _UNKNOWN_BOOKING
        controller = self._parts.get(pod.pod_set.attempt)
        is_booked = controller and controller.pod_set == pod.pod_set
        return controller.part.gang.per_worker_of(pod.worker) if controller and is_booked else None

    def gpus_in_slices(self) -> dict[str, set[int]]:
        gpus = defaultdict[str, set[int]](set)
        for part in filter(None, map(self._core.part, self._slices)):
            for row, node in enumerate(part.gang.placed.nodes):
                gpus[node].update(devices_of(part.gang, row).gpus)
        return gpus

    async def read_log(self, request: LogRequest) -> LogReply:
        return await self._logs.read(request)

    def _worker_pods(self) -> dict[WorkerId, Source]:
        """Returns the pod of each worker that has been released. An observer may read none."""
        if self._context.config.mode == "observe":
            return {}
        found = dict(self.door.worker_pods()) if self.door else {}
        for pod_set, workers in self._cache.pod_sets.items():
            controller = self._parts.get(pod_set.attempt)
            if controller is None or controller.pod_set == pod_set:
                for index, worker in workers.items():
                    if not identity.is_gated(worker.pod):
                        found[pod_set.attempt, index] = worker.pod, worker.identity.container
        return found

    def _vet(self, part: Part) -> None:
        nodes = self._cache.nodes
        admitted = admission.admit(part.gang, self._context.config, nodes)

        async def answer() -> None:
            refusal = (
                admitted if isinstance(admitted, Refusal) else await self._dry_run(part, admitted, nodes)
            )
            if refusal is None or refusal.reason.code == "quota_exceeded":  # the victims may be using it
                self._emit(self._core.vetted(part))
            else:
                self._emit(
                    self._core.vetted(part, refusal.reason, refusal.nodes, refusal.lasting, refusal.role)
                )

        self._spawn(answer())

    async def _dry_run(self, part: Part, namespace: str, nodes: dict[str, Node]) -> Refusal | None:
        """Asks the API server whether it would create one pod of each template."""
        writer, placed = self._context.writer, part.gang.placed
        pod_set = self._new_pod_set(part, namespace, secret="")
        rows = {id(template_of(part.gang.program, worker)): row for row, worker in enumerate(placed.workers)}
        try:
            shared = await self._build_context(part, pod_set, "", nodes)
            for row in rows.values():
                async with writer.turn_to_create(namespace):
                    await writer.dry_run(pod_set, self._build(shared, row, nodes[placed.nodes[row]]))
        except ApiError as error:
            return admission.of_status(error.status)
        return None

    def _hold(self, part: Part) -> None:
        admitted = admission.admit(part.gang, self._context.config, self._cache.nodes)
        if isinstance(admitted, Refusal):
            self._refuse(part.attempt, admitted)
        elif part.gang.is_slice:
            self._slices.add(part.attempt)
            self._spawn(self._hold_slice(part, admitted))
        else:
            self._hold_pods(part, admitted)

    async def _hold_slice(self, part: Part, namespace: str) -> None:
        refusal = await self._network.ensure(part, namespace) if part.attempt in self._slices else None
        if refusal:
            self._forget_slice(part.attempt)
            self._refuse(part.attempt, refusal)
        else:
            self._emit(self._core.held(part.attempt))

    def _start_slice(self, part: Part) -> None:
        self._slices.add(part.attempt)
        if namespace := identity.namespace_of(part.gang.tenant, self._context.config.namespaces):
            self._network.track(part, namespace)
        self._emit(self._core.started(part.attempt))

    def _forget_slice(self, attempt: AttemptId) -> None:
        self._slices.discard(attempt)
        self._network.untrack(attempt)

    def _hold_pods(self, part: Part, namespace: str) -> None:
        """Starts the controller that creates the part's gated pods, and then runs them."""
        nodes, channel = self._cache.nodes, self._checkpoints.open(part.attempt)
        pod_set = self._new_pod_set(part, namespace, channel.secret)
        controller = self._parts[part.attempt] = PartController(self._context, part, pod_set, channel)

        async def hold_and_run() -> None:
            if refusal := await self._network.ensure(part, namespace) or await self._create(
                controller, nodes
            ):
                await controller.clear()
                self._forget(controller)
                self._refuse(part.attempt, refusal)
            else:
                await self._supervise(controller)

        self._spawn(hold_and_run())

    def _new_pod_set(self, part: Part, namespace: str, secret: str) -> identity.PodSet:
        config, position = self._context.config, self._core.position
        assert position is not None
        prefix = identity.name_prefix(part.gang.name, secrets.token_hex(4))
        origin = config.region, config.cluster, part.attempt, position
        return identity.PodSet(*origin, namespace, prefix, secret, part.gang.lost_after_s)

    async def _create(self, controller: PartController, nodes: dict[str, Node]) -> Refusal | None:
        part = controller.part
        # Looked up now, since a node may be deleted before its pod's turn.
        placed = [nodes[name] for name in part.gang.placed.nodes]
        try:
            shared = await self._build_context(part, controller.pod_set, controller.channel.url, nodes)
        except ApiError as error:
            return admission.of_status(error.status)
        rendezvous = host_rendezvous(shared, placed[0])
        return await controller.create(lambda row: self._build(shared, row, placed[row]), rendezvous)

    async def _build_context(
        self, part: Part, pod_set: identity.PodSet, checkpoint_url: str, nodes: dict[str, Node]
    ) -> BuildContext:
        namespace = await self._context.writer.namespace(pod_set.namespace)
        joined = nvlink.joined_nodes(part.gang, nodes)
        return BuildContext(part, pod_set, checkpoint_url, self._context.config, namespace, joined)

    def _build(self, shared: BuildContext, row: int, node: Node) -> builder.Manifests:
        gang = shared.part.gang
        built = network.with_networking(builder.build_pod(shared, row, node), gang, gang.placed.workers[row])
        return shares.with_share(built, self._cache.share_of(node, len(devices_of(gang, row).gpus)))

    def _adopt(self, part: Part) -> None:
        pod_set = self._best_pod_set(part.attempt)
        if pod_set is None:
            self._emit(self._core.ended(part.attempt, "lost", "its pods were gone when its edge came back"))
            return
        channel = self._checkpoints.open(part.attempt, pod_set.secret)
        # The workers may have seen the request already, and then a clean exit does not finish the job.
        channel.notified = part.step is Step.CHECKPOINT
        controller = self._parts[part.attempt] = PartController(self._context, part, pod_set, channel)
        self._network.track(part, pod_set.namespace)
        controller.start()
        self._spawn(self._supervise(controller))

    def _best_pod_set(self, attempt: AttemptId) -> identity.PodSet | None:
        """Returns the attempt's pod set with the most released pods, then the most pods, then the newest."""

        def rank(pod_set: identity.PodSet) -> tuple[int, int, str]:
            pods = [worker.pod for worker in self._cache.pod_sets[pod_set].values()]
            released = sum(not identity.is_gated(pod) for pod in pods)
            return released, len(pods), pods[0].metadata.creation_timestamp

        candidates = (pod_set for pod_set in self._cache.pod_sets if pod_set.attempt == attempt)
        return max(candidates, key=rank, default=None)

    async def _supervise(self, controller: PartController) -> None:
        def execute(session: Session) -> Coroutine[Any, Any, int]:
            worker = self._cache.pod_sets.get(controller.pod_set, {}).get(session.spec.worker)
            return run_session(self._api, worker, session)

        host = Host(controller.part, execute, lambda: controller.has_started, controller.finish)
        async with self.sessions.hosted_by(host):
            attempt, result = controller.pod_set.attempt, await controller.run()
        if result.outcome == "failed":
            self._emit(self._core.failed(attempt, result.worker, result.message))
        exit_codes = await controller.clear()
        result = controller.in_hindsight(result)
        self._forget(controller)
        self._emit(self._core.ended(attempt, result.outcome, result.message, exit_codes, result.worker))

    def _refuse(self, attempt: AttemptId, refusal: Refusal) -> None:
        self._emit(self._core.refused(attempt, refusal.reason, refusal.nodes, refusal.lasting, refusal.role))

    def _forget(self, controller: PartController) -> None:
        del self._parts[controller.pod_set.attempt]
        self._network.untrack(controller.pod_set.attempt)
        self._checkpoints.close_channel(controller.channel)
        self._cache.mark_stale(controller.part.gang.placed.nodes)

    def _wake(self, attempt: AttemptId) -> None:
        if controller := self._parts.get(attempt):
            controller.wake()

    async def _collect_garbage(self) -> None:
        while True:
            await asyncio.sleep(_COLLECT_EVERY_S)
            if self._context.config.mode != "observe":
                try:
                    await self._orphans.collect({controller.pod_set for controller in self._parts.values()})
                except ApiError as error:
                    _log.warning("cannot remove stray pods, and keeps trying: %s", error)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and not self._crash.done():
            self._crash.set_exception(error)
