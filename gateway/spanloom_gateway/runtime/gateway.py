"""One region's running gateway. It wires the runtime's loops together, and is what the API calls."""

import asyncio
from functools import partial
from typing import TypeVar

import msgspec
from opentelemetry import trace

from spanloom_gateway.core.commands import Command, Finalise, RefusedError
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.runtime.circuits import FabricReconciler, choose_driver
from spanloom_gateway.runtime.config.changes import LocalEdges, RegionChanges
from spanloom_gateway.runtime.config.region_file import RegionFile
from spanloom_gateway.runtime.config.upgrade import format_to_finalise, unchecked_edges
from spanloom_gateway.runtime.edges.assignments import AssignmentPublisher
from spanloom_gateway.runtime.edges.heartbeats import Heartbeats, Liveness
from spanloom_gateway.runtime.edges.monitors import MonitorPoller
from spanloom_gateway.runtime.edges.submissions import Submissions
from spanloom_gateway.runtime.history.compaction import Compactor
from spanloom_gateway.runtime.leader.decider import Decider
from spanloom_gateway.runtime.leader.election import Leadership
from spanloom_gateway.runtime.leader.peers import Peers
from spanloom_gateway.runtime.log.connection import TRANSIENT_ERRORS, Connection
from spanloom_gateway.runtime.log.live import Log, Retention
from spanloom_gateway.runtime.log.writer import Writer
from spanloom_gateway.runtime.process.errors import GatewayError, UnavailableError
from spanloom_gateway.runtime.process.tasks import run_until_first_done
from spanloom_gateway.runtime.process.watchdog import watch_event_loop
from spanloom_gateway.runtime.telemetry.jobs import JobTelemetry
from spanloom_gateway.runtime.telemetry.metrics import HealthCollector, Metrics
from spanloom_gateway.runtime.webhooks.notifier import Notifier
from spanloom_schemas.api.failover import EdgeView, Finalised, GatewayView, Processes
from spanloom_schemas.log.packing import FORMAT_VERSION
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.webhooks import Webhook
from spanloom_schemas.wire.assignments import LogReply, LogRequest
from spanloom_schemas.wire.fabric_driver import DriverAddress
from spanloom_schemas.wire.sessions import SessionReply, SessionRequest, SessionState
from spanloom_schemas.wire.subjects import Subjects

T = TypeVar("T")

_EDGE_TIMEOUT_S = 5.0
_NO_NATS = Reason("cannot_write", "the gateway cannot reach NATS, so what it shows may be out of date")


class Gateway:
    def __init__(
        self,
        file: RegionFile,
        retention: Retention,
        tracer: trace.Tracer,
        local_edges: LocalEdges | None,
        *,
        wait_for_edges: bool,
        fabric_driver: DriverAddress | None,
        webhooks: tuple[Webhook, ...],
    ) -> None:
        self.log = Log(Connection(), Subjects(file.config.name), retention)
        self.metrics = Metrics(self.log.fold)
        self.tracer = tracer
        self._file = file
        self._wait_for_edges = wait_for_edges
        writer = Writer(self.log)
        decider = Decider(self.log, writer, self.metrics)
        self._leadership = Leadership(self.log, writer, decider, tracer)
        self._peers = Peers(self.log, writer, file.written_s)
        self._publisher = AssignmentPublisher(self.log, writer)
        self._liveness = Liveness(self.log, decider)
        self._heartbeats = Heartbeats(self.log, writer, self._publisher, self._liveness)
        self._submissions = Submissions(self.log, decider)
        self._monitors = MonitorPoller(self.log)
        driver = choose_driver(fabric_driver, self.log.fold, is_local=local_edges is not None)
        self._fabric = FabricReconciler(self.log, decider, driver)
        self.metrics.registry.register(self._monitors)
        self.metrics.registry.register(HealthCollector(self.log, self.trouble))
        self.changes = RegionChanges(self.log, self._leadership, local_edges)
        self.metrics.leads.set_function(lambda: writer.leads)
        self.log.fold.watchers.append(JobTelemetry(self.log.fold, writer, self.metrics, tracer).observe)
        self._notifier = Notifier(webhooks, self.log, writer, self.metrics.registry)
        self._unavailable_reason: str | None = "the gateway is waiting for NATS"

    async def run(self, nats_url: str, replicas: int) -> None:
        """Runs until cancelled. Raises GatewayError if it cannot start or continue."""
        connection = self.log.connection
        try:
            await connection.open(nats_url, waits=True)
            last_sequence = await self.log.open(replicas)
            self._unavailable_reason = "the gateway is still reading the log"
            loops = (self.log.run(), self._peers.run(), self._participate(last_sequence), watch_event_loop())
            await run_until_first_done(*loops)
        finally:
            self._unavailable_reason = "the gateway is stopping"
            await connection.close()

    @property
    def state(self) -> RegionState:
        return self.log.fold.state

    def require_serving(self) -> None:
        """Raises UnavailableError while starting or stopping. Reads need only this, even with NATS down."""
        if self._unavailable_reason:
            trouble = self._leadership.trouble()  # such as a first record that cannot be written
            raise UnavailableError(trouble.message if trouble else self._unavailable_reason)

    def trouble(self) -> Reason | None:
        """Returns why the region cannot take or start jobs, as far as this gateway can tell."""
        return self._leadership.trouble() if self.log.connection.client.is_connected else _NO_NATS

    def require_ready(self, *, is_local: bool) -> None:
        """Raises UnavailableError unless the gateway is serving, connected, and has any awaited edges.

        Unless `is_local`, the region must also be free of trouble.
        """
        self.require_serving()
        self.log.connection.require()
        if not is_local and (trouble := self.trouble()):
            raise UnavailableError(trouble.message)
        if self._wait_for_edges and (unready := self._liveness.unready()):
            raise UnavailableError(f"waiting for the edge of {', '.join(unready)}")

    async def execute(self, command: Command) -> None:
        """Decides a command, and waits until it is applied. Raises RefusedError or UnavailableError."""
        self.require_serving()
        await self._leadership.execute(command)

    async def catch_up(self) -> None:
        """Applies all acknowledged writes, so that a client sees its own whichever gateway took them."""
        if not self._unavailable_reason:
            await self._leadership.catch_up()

    def processes(self) -> Processes:
        state, epoch = self.state, self.log.fold.epoch
        beacons = sorted((self._peers.own_beacon(), *self._peers.others()), key=lambda beacon: beacon.gateway)
        formats = self._heartbeats.formats
        return Processes(
            state.log.format,
            [GatewayView(beacon.gateway, beacon.epoch == epoch, beacon.format) for beacon in beacons],
            [EdgeView(name, name in state.silent, formats.get(name)) for name in state.config.clusters],
        )

    async def finalise(self, actor: str) -> Finalised:
        """Moves the log to the newest format that all support. Raises RefusedError or UnavailableError."""
        await self._peers.wait_until_all_heard()
        self.log.connection.require()
        before = self.processes()
        newest = format_to_finalise(before)
        if newest == before.format:
            return Finalised(newest, changed=False, warnings=[])
        await self.execute(Finalise(actor, newest))
        return Finalised(newest, changed=True, warnings=unchecked_edges(before))

    async def read_worker_log(self, cluster: str, request: LogRequest) -> LogReply:
        """Returns a worker's output from its edge. Raises RefusedError or UnavailableError."""
        reply = await self._ask_edge(cluster, self.log.subjects.worker_logs(cluster), request, LogReply)
        if reply.error:
            raise RefusedError("not_found", reply.error)
        return reply

    async def ask_session(self, cluster: str, request: SessionRequest) -> SessionState:
        """Passes a request to a session's edge. Raises RefusedError or UnavailableError."""
        reply = await self._ask_edge(cluster, self.log.subjects.sessions(cluster), request, SessionReply)
        if reply.state is None:
            raise RefusedError("conflict", reply.refusal)
        return reply.state

    async def _ask_edge(self, cluster: str, subject: str, request: object, reply_type: type[T]) -> T:
        self.log.connection.require()
        try:
            message = await self.log.connection.request(
                subject, msgspec.json.encode(request), _EDGE_TIMEOUT_S
            )
            return msgspec.json.decode(message.data, type=reply_type)
        except (*TRANSIENT_ERRORS, msgspec.DecodeError) as error:
            raise UnavailableError(f"the edge of cluster {cluster} gave no answer: {error}") from None

    async def _participate(self, last_sequence: int) -> None:
        await self.log.wait_for_sequence(last_sequence)
        await self._heartbeats.listen()
        await self._submissions.listen()
        compactor = Compactor(self.log, self._peers)
        loops = (
            self._publisher.run,
            self._liveness.run,
            self._heartbeats.answer,
            self._submissions.answer,
            self._monitors.run,
            self._fabric.run,
            self.log.reserve.run,
            self._notifier.run,
            compactor.run,
        )
        leadership = self._leadership.run(partial(self._file.first_decisions, self.log.fold), loops)
        await run_until_first_done(
            self._stop_when_too_old(), leadership, self._start_serving(), compactor.archive()
        )

    async def _start_serving(self) -> None:
        await self._leadership.wait_until_settled()
        await self._file.apply_if_newest(self.log, self._peers, self._leadership)
        self._notifier.warn_of_unknown_tenants()
        self._unavailable_reason = None
        await asyncio.Event().wait()

    async def _stop_when_too_old(self) -> None:
        """Raises GatewayError once the log's format is too new, before this gateway can write to it."""
        await self.log.wait_until(lambda: self.state.log.format > FORMAT_VERSION)
        raise GatewayError(
            f"the log has been finalised at format {self.state.log.format}, but this Spanloom knows only "
            f"{FORMAT_VERSION}; upgrade Spanloom"
        )
