"""Carries out the core's instructions with pods."""

import asyncio
import logging
import secrets
from collections.abc import Coroutine
from typing import Any, assert_never

from spanloom_edge.backends.kubernetes import network
from spanloom_edge.backends.kubernetes.client.api import Api, ApiError
from spanloom_edge.backends.kubernetes.logs import Logs
from spanloom_edge.backends.kubernetes.part import PodPart, Surroundings
from spanloom_edge.backends.kubernetes.pods import admission, builder, identity
from spanloom_edge.backends.kubernetes.pods.admission import Refusal
from spanloom_edge.backends.kubernetes.strays import Sweeper
from spanloom_edge.backends.kubernetes.upkeep import Upkeep
from spanloom_edge.backends.kubernetes.withdrawal import remove_gated
from spanloom_edge.core.instructions import Adopt, Hold, Instruction, RequestCheckpoint, Start, Stop
from spanloom_edge.runtime.checkpoints import CheckpointServer
from spanloom_schemas.errors import InputError
from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.wire.assignments import LogReply, LogRequest, Part, Step

_log = logging.getLogger(__name__)

_SWEEP_EVERY_S = 1
_WITHDRAW_S = 20  # of the 30 that a pod has by default after SIGTERM


class KubernetesBackend:
    """Use it in `async with`, which on leaving removes the gated pods and lets the others run."""

    def __init__(self, api: Api, around: Surroundings) -> None:
        self._api, self._around, self._core, self._emit = api, around, around.core, around.emit
        self._cluster = around.cluster
        self._checkpoints = CheckpointServer(around.core, around.emit, around.config.advertise)
        self._logs, self._sweeper, self._upkeep = Logs(api), Sweeper(around), Upkeep(api, around)
        self._parts: dict[AttemptId, PodPart] = {}
        self._slices: set[AttemptId] = set()  # which have no pods
        self._tasks: set[asyncio.Task[None]] = set()
        self._crash: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._closing = False
        self._cluster.on_hold_changed = lambda hold: self._wake(hold.attempt)

    async def __aenter__(self) -> None:
        try:
            await self._checkpoints.start()
        except OSError as error:
            raise InputError(f"cannot listen there: {error.strerror}", place="advertise") from error
        self._spawn(self._keep_house())
        if self._around.config.mode != "observe":
            self._spawn(self._upkeep.run())

    async def __aexit__(self, *_: object) -> None:
        self._closing = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._logs.close()
        await self._checkpoints.close()
        try:
            async with asyncio.timeout(_WITHDRAW_S):
                await self._around.writer.settled()
                await remove_gated(self._api, self._around.config, self._around.writer)
        except (ApiError, TimeoutError) as error:
            _log.warning("may leave gated pods for the next edge to remove: %s", str(error) or "time ran out")

    async def crashed(self) -> None:
        """Raises what a task of the backend's has raised. The next life of the edge adopts the pods."""
        await self._crash

    def carry_out(self, instruction: Instruction) -> None:
        if self._closing:
            return  # the next life of this edge is given the same assignments
        match instruction:
            case Hold(part):
                self._hold(part)
            case Adopt(part) | Start(part) if part.gang.is_slice:
                self._start_slice(part)
            case RequestCheckpoint(Part(attempt)) | Stop(attempt) if attempt in self._slices:
                self._forget_slice(attempt)
                self._emit(self._core.ended(attempt, "stopped"))
            case Adopt(part):
                self._adopt(part)
            case Start(part) if live := self._parts.get(part.attempt):
                live.start()
            case RequestCheckpoint(part) if live := self._parts.get(part.attempt):
                live.request_checkpoint(part.seconds_left or 0, part.polls)
            case Stop(attempt, at_once) if live := self._parts.get(attempt):
                live.stop(at_once)
            case Start() | RequestCheckpoint() | Stop():
                pass
            case _:
                assert_never(instruction)

    def notice_assignments(self) -> None:
        """A rendezvous, or a change in a slice's peers, comes with no instruction."""
        if self._slices:
            self._upkeep.wake()
        if self._core.position and not self._checkpoints.knows_every_run:
            self._checkpoints.knows_every_run = True
            self._cluster.mark_stale(self._cluster.nodes)  # the pods that were not adopted are now foreign
        for live in self._parts.values():
            if live.awaits_rendezvous:
                live.wake()

    def is_booked(self, hold: identity.PodSet) -> bool:
        """By the gateway, as far as the edge knows."""
        live = self._parts.get(hold.attempt)
        return self._core.position is None or (live is not None and live.hold == hold)

    async def read_log(self, request: LogRequest) -> LogReply:
        live = self._parts.get(request.attempt)
        hold = live.hold if live else self._best_hold(request.attempt)
        return await self._logs.read(
            request, self._cluster.holds.get(hold, {}).get(request.worker) if hold else None
        )

    def _hold(self, part: Part) -> None:
        admitted = admission.admit(part.gang, self._around.config, self._cluster.nodes)
        if isinstance(admitted, Refusal):
            self._refuse(part.attempt, admitted)
        elif part.gang.is_slice:
            self._slices.add(part.attempt)
            self._spawn(self._hold_slice(part, admitted))
        else:
            self._hold_pods(part, admitted)

    async def _hold_slice(self, part: Part, namespace: str) -> None:
        refusal = await self._upkeep.provide(part, namespace) if part.attempt in self._slices else None
        if refusal:
            self._forget_slice(part.attempt)
            self._refuse(part.attempt, refusal)
        else:
            self._emit(self._core.held(part.attempt))

    def _start_slice(self, part: Part) -> None:
        self._slices.add(part.attempt)
        if namespace := identity.namespace_of(part.gang.tenant, self._around.config.namespaces):
            self._upkeep.keep(part, namespace)
        self._emit(self._core.started(part.attempt))

    def _forget_slice(self, attempt: AttemptId) -> None:
        self._slices.discard(attempt)
        self._upkeep.drop(attempt)

    def _hold_pods(self, part: Part, namespace: str) -> None:
        config, nodes, position = self._around.config, self._cluster.nodes, self._core.position
        assert position is not None
        channel = self._checkpoints.open(part.attempt)
        stem = identity.stem(part.gang.name, secrets.token_hex(4))
        hold = identity.PodSet(
            config.region,
            config.cluster,
            part.attempt,
            position,
            namespace,
            stem,
            channel.secret,
            part.gang.lost_after_s,
        )
        blueprint = builder.BuildContext(part, hold, channel.url, config)
        manifests = [
            network.connect(
                builder.build_pod(blueprint, row, nodes[node]), part.gang, part.gang.placed.workers[row]
            )
            for row, node in enumerate(part.gang.placed.nodes)
        ]
        rendezvous = builder.host_rendezvous(blueprint, nodes[part.gang.placed.nodes[0]])
        live = self._parts[part.attempt] = PodPart(self._around, part, hold, channel)

        async def hold_and_run() -> None:
            if refusal := await self._upkeep.provide(part, namespace) or await live.create(
                manifests, rendezvous
            ):
                await live.clear()
                self._forget(live)
                self._refuse(part.attempt, refusal)
            else:
                await self._see_through(live)

        self._spawn(hold_and_run())

    def _adopt(self, part: Part) -> None:
        hold = self._best_hold(part.attempt)
        if hold is None:
            self._emit(self._core.ended(part.attempt, "lost", "its pods were gone when its edge came back"))
            return
        channel = self._checkpoints.open(part.attempt, hold.secret)
        channel.told = part.step is Step.CHECKPOINT  # perhaps, and then a clean exit is not the job's end
        live = self._parts[part.attempt] = PodPart(self._around, part, hold, channel)
        self._upkeep.keep(part, hold.namespace)
        live.start()
        self._spawn(self._see_through(live))

    def _best_hold(self, attempt: AttemptId) -> identity.PodSet | None:
        """Of several sets of pods, the one that was released, or else the one that is not being removed."""

        def standing(hold: identity.PodSet) -> tuple[int, int, str]:
            theirs = [worker.pod for worker in self._cluster.holds[hold].values()]
            released = sum(not identity.is_gated(pod) for pod in theirs)
            return released, len(theirs), theirs[0].metadata.creation_timestamp

        return max(
            (hold for hold in self._cluster.holds if hold.attempt == attempt), key=standing, default=None
        )

    async def _see_through(self, live: PodPart) -> None:
        ending = await live.run()
        exit_codes = await live.clear()
        self._forget(live)
        self._emit(
            self._core.ended(live.hold.attempt, ending.outcome, ending.message, exit_codes, ending.worker)
        )

    def _refuse(self, attempt: AttemptId, refusal: Refusal) -> None:
        self._emit(self._core.refused(attempt, refusal.reason, refusal.nodes, refusal.lasting))

    def _forget(self, live: PodPart) -> None:
        del self._parts[live.hold.attempt]
        self._upkeep.drop(live.hold.attempt)
        self._checkpoints.retire(live.channel)
        self._cluster.mark_stale(live.part.gang.placed.nodes)

    def _wake(self, attempt: AttemptId) -> None:
        if live := self._parts.get(attempt):
            live.wake()

    async def _keep_house(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_EVERY_S)
            self._logs.close_idle()
            if self._around.config.mode != "observe":
                try:
                    await self._sweeper.sweep({live.hold for live in self._parts.values()})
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
