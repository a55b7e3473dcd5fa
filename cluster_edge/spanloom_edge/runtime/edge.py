"""The live edge: it joins the core to NATS, to the clock and to a backend."""

import asyncio
import contextlib
import logging
import time
import uuid
import zlib
from collections import deque
from collections.abc import Callable, Iterable

import msgspec
from msgspec.structs import replace
from nats.aio.client import Client
from nats.aio.msg import Msg

from spanloom_edge.core.instructions import Instruction
from spanloom_edge.core.inventory import report_hardware
from spanloom_edge.core.reconcile.reconciler import Reconciler
from spanloom_edge.monitor import Monitor
from spanloom_edge.runtime.backend import Backend
from spanloom_edge.runtime.connection import stay_connected
from spanloom_edge.runtime.heartbeats import Heartbeats
from spanloom_edge.runtime.outbox import Outbox
from spanloom_edge.runtime.tracing import PartSpans
from spanloom_edge.waiting import at_most
from spanloom_schemas.log import packing
from spanloom_schemas.log.observations import Observation
from spanloom_schemas.spec.hardware import ClusterHardware, Inventory
from spanloom_schemas.values import Message
from spanloom_schemas.wire.assignments import Assignments, LogReply, LogRequest
from spanloom_schemas.wire.subjects import Subjects

_log = logging.getLogger(__name__)

_TICK_S = 1  # leases run for a minute or more
_LAST_WORDS_S = 1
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
        self._effects: deque[Observation | Instruction] = deque()
        self._failures: asyncio.Queue[Exception] = asyncio.Queue()  # from callbacks, which NATS only logs
        session = uuid.uuid4().hex
        self.core = Reconciler(cluster, hardware.inventory, session[:12])
        self._heartbeats = Heartbeats(
            subjects.heartbeats(cluster), session, self.core, self._failures.put_nowait
        )
        self.outbox = Outbox(subjects.observations(cluster), session, self._heartbeats.note_stored)
        self.monitor = Monitor(subjects, cluster, lambda: self._hardware, self.emit)
        self._spans = PartSpans(cluster)
        self._report_hardware()

    async def serve(self, nats_url: str, backend: Backend) -> None:
        """Runs until cancelled."""
        self._backend = backend
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(self._spans.exported())
            # The tasks outlive the backend, so that the log hears how its workers ended.
            tasks: list[asyncio.Task[None]] = []
            stack.push_async_callback(_cancel, tasks)
            stack.push_async_callback(self._say_last_words)
            await stack.enter_async_context(backend)
            duties = (
                self._take_assignments,
                self._serve_logs,
                self.outbox.deliver,
                self._heartbeats.send,
                self.monitor.serve,
            )
            connected = stay_connected(nats_url, f"edge {self._cluster}", duties)
            tasks += map(
                asyncio.create_task,
                (connected, self._keep_time(), self.monitor.run(), self._end_on_failure()),
            )
            crashed, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            crashed.pop().result()

    def change_inventory(self, inventory: Inventory) -> None:
        self._hardware = replace(self._hardware, inventory=inventory)
        self.core.install(inventory)
        self._report_hardware()

    def emit(self, effects: Iterable[Observation | Instruction]) -> None:
        """An effect stays at the head while it is carried out, so that a nested call only queues."""
        waiting = self._effects
        nested = bool(waiting)
        waiting.extend(effects)
        while waiting and not nested:
            effect = waiting[0]
            if isinstance(effect, Message):
                self.outbox.add(self._spans.stamp(effect))
            else:
                self._spans.note_instruction(effect)
                self._backend.carry_out(effect)
            waiting.popleft()

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            self.emit(self.core.tick(time.monotonic()))

    async def _end_on_failure(self) -> None:
        raise await self._failures.get()

    async def _take_assignments(self, client: Client) -> None:
        # With a callback, since the client's iterator starts a task for every message.
        await client.subscribe(self._subjects.assignments(self._cluster), cb=self._take_message)

    async def _take_message(self, message: Msg) -> None:
        try:
            assignments = _decode_assignments(message.data)
        except _MALFORMED as error:
            _log.warning("edge %s skips a malformed assignment: %s", self._cluster, error)
            return
        try:
            self._assign(assignments)
        except Exception as error:
            self._failures.put_nowait(error)

    async def _serve_logs(self, client: Client) -> None:
        subscription = await client.subscribe(self._subjects.worker_logs(self._cluster))
        turns = asyncio.Semaphore(_MAX_LOG_READS)
        async with asyncio.TaskGroup() as reads:
            async for message in subscription.messages:
                await turns.acquire()
                reads.create_task(self._serve_log(client, message)).add_done_callback(
                    lambda _: turns.release()
                )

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

    async def _say_last_words(self) -> None:
        """What is left unsaid is safe: the edge's next life reports those parts lost."""
        if self._heartbeats.reported is not None:
            await at_most(_LAST_WORDS_S, self.outbox.emptied())

    def _assign(self, assignments: Assignments) -> None:
        core = self.core
        version, doubt, log_changes = core.version, core.doubt, core.log_changes
        effects = core.assign(assignments, time.monotonic())
        if core.log_changes != log_changes:
            _log.info("edge %s follows the gateway to another or a restored log", self._cluster)
            self._report_hardware()
        if core.doubt not in (None, doubt):
            _log.warning(
                "edge %s stops nothing and takes no work until its parts end or it is restarted, because %s",
                self._cluster,
                core.doubt,
            )
        if core.version is None and version is not None:
            self._heartbeats.hasten()
        self.emit(effects)
        for notice in self.on_assigned:
            notice()

    def _report_hardware(self) -> None:
        hardware = replace(self._hardware, links=self.monitor.links())
        for observation in report_hardware(self._cluster, hardware):
            self.outbox.add(observation)


def _decode_assignments(message: bytes) -> Assignments:
    assignments = msgspec.json.decode(packing.unpack(message), type=Assignments)
    if not 0 <= assignments.page < assignments.pages:
        raise ValueError(f"there is no page {assignments.page} among {assignments.pages}")
    for part in assignments.parts:
        placed = part.gang.placed
        if not 0 < len(placed.workers) == len(placed.nodes) == len(placed.devices):
            raise ValueError(f"the columns of job {part.attempt.job} are empty or differ in length")
        if min(placed.devices) < 0 or max(placed.devices) >= len(part.gang.devices):
            raise ValueError(f"job {part.attempt.job} refers to devices that it does not list")
    return assignments
