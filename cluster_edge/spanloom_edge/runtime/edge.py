"""The running edge, which connects the reconciler to NATS, the clock and a backend."""

import asyncio
import contextlib
import logging
import resource
import time
import uuid
import zlib
from collections import deque
from collections.abc import Callable, Iterable

import msgspec
from msgspec.structs import replace
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from spanloom_edge.core.instructions import Instruction
from spanloom_edge.core.inventory import report_hardware
from spanloom_edge.core.reconcile.reconciler import Reconciler
from spanloom_edge.monitor.monitor import Monitor
from spanloom_edge.runtime.backend import Backend
from spanloom_edge.runtime.connection import ClientTask, stay_connected
from spanloom_edge.runtime.heartbeats import Heartbeats
from spanloom_edge.runtime.outbox import Outbox
from spanloom_edge.runtime.tracing import PartSpans
from spanloom_edge.waiting import wait_up_to
from spanloom_schemas.log.observations import Observation
from spanloom_schemas.spec.hardware import ClusterHardware, Inventory
from spanloom_schemas.values import Message
from spanloom_schemas.wire.assignments import Assignments, LogReply, LogRequest
from spanloom_schemas.wire.pages import decode_page
from spanloom_schemas.wire.sessions import SessionReply, SessionRequest
from spanloom_schemas.wire.subjects import Subjects, monitor_subject

_log = logging.getLogger(__name__)

_TICK_S = 1  # leases run for a minute or more
_FLUSH_TIMEOUT_S = 1
_OPEN_FILES = 65536
_MAX_LOG_READS = 16  # at once, so that one slow node does not hold up every reader
_MALFORMED = (ValueError, RecursionError, zlib.error)


async def _cancel(tasks: list[asyncio.Task[None]]) -> None:
    # More than once if need be: the NATS client swallows a cancellation that arrives at a bad moment.
    while pending := [task for task in tasks if task.cancel()]:
        await asyncio.wait(pending, timeout=1)


class Edge:
    _backend: Backend

    def __init__(self, subjects: Subjects, cluster: str, hardware: ClusterHardware) -> None:
        self._subjects, self._cluster, self._hardware = subjects, cluster, hardware
        self.on_assigned: list[Callable[[], None]] = []  # called once the instructions have been given
        self.client_tasks: list[ClientTask] = []  # run on each connection to NATS
        self._effects: deque[Observation | Instruction] = deque()
        self._failures: asyncio.Queue[Exception] = asyncio.Queue()  # from callbacks, which NATS only logs
        session = uuid.uuid4().hex
        self.monitor = Monitor(cluster, lambda: self._hardware, self.emit)
        self.core = Reconciler(
            cluster, hardware.inventory, session[:12], self.monitor.examine, self.monitor.is_idle
        )
        self._heartbeats = Heartbeats(
            subjects.heartbeats(cluster), session, self.core, self._failures.put_nowait
        )
        self.outbox = Outbox(subjects.observations(cluster), session, self._heartbeats.note_stored)
        self._spans = PartSpans(cluster)
        self._report_hardware()

    async def serve(self, nats_url: str, backend: Backend) -> None:
        """Runs the edge with this backend until cancelled."""
        self._backend = backend
        # Each worker's output takes a pipe or a connection.
        with contextlib.suppress(ValueError):
            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(self._spans.exported())
            # The tasks outlive the backend, so that the log hears how its workers ended.
            tasks: list[asyncio.Task[None]] = []
            stack.push_async_callback(_cancel, tasks)
            stack.push_async_callback(self._flush_outbox)
            await stack.enter_async_context(backend)
            publishers = (self.outbox.deliver, self._heartbeats.send, *self.client_tasks)
            connected = stay_connected(nats_url, f"edge {self._cluster}", publishers, self._subscribe)
            loops = (
                connected,
                self._tick(),
                self.monitor.run(),
                backend.sessions.run(),
                self._end_on_failure(),
            )
            tasks += map(asyncio.create_task, loops)
            crashed, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            crashed.pop().result()

    def set_inventory(self, inventory: Inventory) -> None:
        self._hardware = replace(self._hardware, inventory=inventory)
        self.core.set_inventory(inventory)
        self._report_hardware()

    def emit(self, effects: Iterable[Observation | Instruction]) -> None:
        """Publishes observations and executes instructions in order. A nested call only queues them."""
        waiting = self._effects
        nested = bool(waiting)
        waiting.extend(effects)
        while waiting and not nested:
            effect = waiting[0]
            if isinstance(effect, Message):
                self.outbox.add(self._spans.stamp(effect))
            else:
                self._spans.note_instruction(effect)
                self._backend.execute(effect)
            waiting.popleft()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            self.emit(self.core.tick(time.monotonic()))

    async def _end_on_failure(self) -> None:
        raise await self._failures.get()

    async def _subscribe(self, client: Client, group: asyncio.TaskGroup) -> None:
        """Subscribes to all that the gateway sends, which it may do as soon as the edge publishes."""
        # With a callback, since the client's iterator starts a task for every message.
        await client.subscribe(self._subjects.assignments(self._cluster), cb=self._on_assignments)
        log_requests = await client.subscribe(self._subjects.worker_logs(self._cluster))
        health_requests = await client.subscribe(monitor_subject(self._subjects, self._cluster))
        session_requests = await client.subscribe(self._subjects.sessions(self._cluster))
        group.create_task(self._serve_sessions(client, session_requests))
        group.create_task(self._serve_logs(client, log_requests))
        group.create_task(self.monitor.serve(client, health_requests))

    async def _on_assignments(self, message: Msg) -> None:
        try:
            assignments = _decode_assignments(message.data)
        except _MALFORMED as error:
            _log.warning("edge %s skips a malformed assignment: %s", self._cluster, error)
            return
        try:
            self._assign(assignments)
        except Exception as error:
            self._failures.put_nowait(error)

    async def _serve_logs(self, client: Client, requests: Subscription) -> None:
        slots = asyncio.Semaphore(_MAX_LOG_READS)
        async with asyncio.TaskGroup() as reads:
            async for message in requests.messages:
                await slots.acquire()
                read = reads.create_task(self._serve_log(client, message))
                read.add_done_callback(lambda _: slots.release())

    async def _serve_log(self, client: Client, message: Msg) -> None:
        try:
            request = msgspec.json.decode(message.data, type=LogRequest)
        except _MALFORMED as error:
            _log.warning("edge %s skips a malformed log request: %s", self._cluster, error)
            reply = LogReply(error=f"malformed request: {error}")
        else:
            reply = await self._backend.read_log(request)
        if message.reply:
            await client.publish(message.reply, msgspec.json.encode(reply))

    async def _serve_sessions(self, client: Client, requests: Subscription) -> None:
        async with asyncio.TaskGroup() as answers:  # the gateway limits how many each tenant has open
            async for message in requests.messages:
                answers.create_task(self._serve_session(client, message))

    async def _serve_session(self, client: Client, message: Msg) -> None:
        try:
            request = msgspec.json.decode(message.data, type=SessionRequest)
        except _MALFORMED as error:
            reply = SessionReply(refusal=f"malformed request: {error}")
        else:
            reply = await self._backend.sessions.answer(request)
        if message.reply:
            await client.publish(message.reply, msgspec.json.encode(reply))

    async def _flush_outbox(self) -> None:
        """Briefly waits for the outbox. Anything unsent is safe: the next edge reports those parts lost."""
        if self._heartbeats.reported is not None:
            await wait_up_to(_FLUSH_TIMEOUT_S, self.outbox.emptied())

    def _assign(self, assignments: Assignments) -> None:
        core = self.core
        version, divergence, log_changes = core.version, core.divergence, core.log_changes
        effects = core.assign(assignments, time.monotonic())
        if core.log_changes != log_changes:
            _log.info("edge %s follows the gateway to another or a restored log", self._cluster)
            self._report_hardware()
        if core.divergence not in (None, divergence):
            _log.warning(
                "edge %s stops nothing and takes no work until "
                "its workers end or it is restarted, because %s",
                self._cluster,
                core.divergence,
            )
        if core.version is None and version is not None:
            self._heartbeats.send_now()
        self.emit(effects)
        for callback in self.on_assigned:
            callback()

    def _report_hardware(self) -> None:
        hardware = replace(self._hardware, links=self.monitor.links())
        for observation in report_hardware(self._cluster, hardware):
            self.outbox.add(observation)


def _decode_assignments(message: bytes) -> Assignments:
    assignments = decode_page(message)
    if not 0 <= assignments.page < assignments.pages:
        raise ValueError(f"there is no page {assignments.page} among {assignments.pages}")
    for part in (*assignments.parts, *assignments.to_vet):
        placed = part.gang.placed
        if not 0 < len(placed.workers) == len(placed.nodes) == len(placed.devices):
            raise ValueError(f"the columns of job {part.attempt.job} are empty or differ in length")
        if min(placed.devices) < 0 or max(placed.devices) >= len(part.gang.devices):
            raise ValueError(f"job {part.attempt.job} refers to devices that it does not list")
    return assignments
