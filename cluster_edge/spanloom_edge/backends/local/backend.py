"""Executes the reconciler's instructions with processes on this machine."""

import asyncio
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import assert_never

from spanloom_edge.backends.local import containers
from spanloom_edge.backends.local.network import Ports, probe_readiness
from spanloom_edge.backends.local.run import ForkServer, Launch, Run
from spanloom_edge.backends.local.sessions import run_session
from spanloom_edge.core.environment import (
    ADDRESS_VARIABLE,
    DEFAULT_VARIABLES,
    ending_workers,
    inheritable,
    port_variables,
    ports_of,
    worker_variables,
)
from spanloom_edge.core.instructions import Adopt, Hold, Instruction, RequestCheckpoint, Start, Stop, Vet
from spanloom_edge.core.reconcile.reconciler import Reconciler
from spanloom_edge.runtime.backend import Emit, PartResult
from spanloom_edge.runtime.checkpoints import LOOPBACK, Channel, CheckpointServer
from spanloom_edge.runtime.logs.store import LogStore
from spanloom_edge.runtime.sessions import Host, Session, Sessions
from spanloom_schemas.errors import count
from spanloom_schemas.log.gang import AttemptId, Rendezvous
from spanloom_schemas.log.observations import Endpoint
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.hardware import Inventory
from spanloom_schemas.spec.job import SecretRef
from spanloom_schemas.wire.assignments import Gang, LogReply, LogRequest, Part

_LIMIT_PER_SPARE = 8
_MAX_LAUNCHING = 4  # workers of one tenant, so that another's wait behind no more than these


class LocalBackend:
    """Runs parts as local processes. Use it in `async with`, which stops every worker on exit."""

    def __init__(
        self, core: Reconciler, emit: Emit, inventory: Inventory, data: Path, max_processes: int
    ) -> None:
        self._core, self._emit, self._max_processes = core, emit, max_processes
        self._logs = LogStore(data / "logs", core.progressed)
        self._vendors = {
            node: inventory.profiles[group.profile].vendor
            for group in inventory.groups
            for node in group.names
        }
        self._checkpoints = CheckpointServer(core, emit)
        self._ports, self._fork_server = Ports(), ForkServer()
        # For each held or running part with a program: each worker's serving ports.
        self._workers: dict[AttemptId, dict[int, dict[str, int]]] = {}
        self._tenants: dict[AttemptId, str] = {}  # of those parts
        self._in_use = Counter[str]()  # their workers, by tenant
        self._launching = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(_MAX_LAUNCHING))
        self._runs: dict[AttemptId, Run] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._closing = False
        self.sessions = Sessions()

    async def __aenter__(self) -> None:
        await self._logs.__aenter__()
        await self._checkpoints.start()

    async def __aexit__(self, *_: object) -> None:
        self._closing = True
        for run in self._runs.values():
            run.stop("lost", "its edge was shut down")
        await asyncio.gather(*self._tasks)
        await self._fork_server.close()
        for attempt in self._workers:
            self._ports.release(attempt)
        await self._checkpoints.close()
        await self._logs.__aexit__()

    def execute(self, instruction: Instruction) -> None:
        if self._closing:
            return  # the next edge process gets the same assignments
        match instruction:
            case Vet(part):
                reason = _permanent_refusal(part.gang, self._max_processes)
                self._emit(self._core.vetted(part, reason, lasting=reason is not None))
            case Hold(part):
                self._hold(part)
            case Start(part) | Adopt(part) if part.gang.program is None:
                self._emit(self._core.started(part.attempt))
            case Start(part):
                self._start(part)
            case Adopt(part):
                self._end(
                    part.attempt, PartResult("lost", "its edge restarted, and workers die with their edge")
                )
            case RequestCheckpoint(part) if run := self._runs.get(part.attempt):
                run.request_checkpoint(part.seconds_left or 0, part.polls or bool(ports_of(part.gang)))
            case Stop(attempt, at_once) if run := self._runs.get(attempt):
                run.stop("stopped", at_once=at_once)
            case RequestCheckpoint(Part(attempt)) | Stop(attempt):
                self._end(attempt, PartResult("stopped"))
            case _:
                assert_never(instruction)

    async def read_log(self, request: LogRequest) -> LogReply:
        return await self._logs.read(request)

    def _hold(self, part: Part) -> None:
        attempt = part.attempt
        if part.gang.program is None:
            self._emit(self._core.held(attempt))
        elif reason := _permanent_refusal(part.gang, self._max_processes):
            self._emit(self._core.refused(attempt, reason, lasting=True))
        elif reason := self._capacity_refusal(part):
            self._emit(self._core.refused(attempt, reason))
        else:
            self._reserve(part)

    def _capacity_refusal(self, part: Part) -> Reason | None:
        """Returns why the processes do not fit now, if so. Spare ones go only to tenants that have few."""
        processes, limit = len(part.gang.placed.workers), self._max_processes
        in_use, spare = self._in_use.total(), limit // _LIMIT_PER_SPARE
        has_few = self._in_use[part.gang.tenant] + processes <= spare
        if processes + in_use <= limit + (spare if has_few else 0):
            return None
        return Reason(
            "processes_busy",
            f"the job needs {count(processes, 'worker')} in this cluster, "
            f"and other jobs have {in_use} of the "
            f"{limit} that `--most-processes` allows",
        )

    def _reserve(self, part: Part) -> None:
        attempt, workers = part.attempt, part.gang.placed.workers
        reserve = partial(self._ports.reserve, attempt)
        try:
            rendezvous = Rendezvous(LOOPBACK, reserve()) if 0 in workers else None
            # Every worker of a replica runs the same program, so each may listen.
            ports = {worker: {name: reserve() for name in ports_of(part.gang)} for worker in workers}
        except OSError as error:
            self._ports.release(attempt)
            self._emit(
                self._core.refused(attempt, Reason("no_port", f"the edge found no free port: {error}"))
            )
        else:
            self._workers[attempt], self._tenants[attempt] = ports, part.gang.tenant
            self._in_use[part.gang.tenant] += len(ports)
            self._emit(self._core.held(attempt, rendezvous))

    def _start(self, part: Part) -> None:
        attempt = part.attempt
        channel = self._checkpoints.open(attempt)
        self._ports.hand_over(attempt)
        launches, workers = self._launches(part, channel.url), len(part.gang.placed.workers)
        run = Run(
            self._fork_server,
            self._launching[part.gang.tenant],
            launches,
            workers,
            channel,
            lambda worker, message: self._emit(self._core.failed(attempt, worker, message)),
            ending_workers(part.gang),
        )
        self._runs[attempt] = run
        task = asyncio.create_task(self._supervise(part, run, channel))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _launches(self, part: Part, checkpoint_url: str) -> Iterator[Launch]:
        program, placed = part.gang.program, part.gang.placed
        assert program is not None
        shared = DEFAULT_VARIABLES | inheritable(os.environ)
        shared |= {name: str(value) for name, value in program.env.items()}
        for row, (worker, node) in enumerate(zip(placed.workers, placed.nodes, strict=True)):
            base_env = shared | worker_variables(part, row, self._vendors[node], checkpoint_url)
            if ports := self._workers[part.attempt][worker]:
                base_env |= port_variables(ports) | {ADDRESS_VARIABLE: LOOPBACK}
            command, environment = containers.command_and_environment(part, worker, base_env)
            yield Launch(worker, command, environment, partial(self._logs.copy, part.attempt, worker))

    async def _supervise(self, part: Part, run: Run, channel: Channel) -> None:
        attempt, checks = part.attempt, asyncio.create_task(self._check_readiness(part))
        execute = partial(self._run_session, part, channel.url)
        async with self.sessions.hosted_by(
            Host(part, execute, lambda: run.has_started, partial(run.stop, "finished"))
        ):
            result = await run.wait(on_started=lambda: self._emit(self._core.started(attempt)))
        checks.cancel()
        self._checkpoints.close_channel(channel)
        self._end(attempt, result)

    async def _run_session(self, part: Part, checkpoint_url: str, session: Session) -> int:
        launch = next(
            each for each in self._launches(part, checkpoint_url) if each.worker == session.spec.worker
        )
        return await run_session(self._fork_server, launch.environment, session)

    async def _check_readiness(self, part: Part) -> None:
        serving = part.gang.serving
        if serving and serving.readiness and (ports := self._workers[part.attempt].get(0)):
            await probe_readiness(
                Endpoint(LOOPBACK, ports),
                serving.readiness,
                lambda endpoint: self._emit(self._core.ready(part.attempt, endpoint)),
            )

    def _end(self, attempt: AttemptId, result: PartResult) -> None:
        self._runs.pop(attempt, None)
        if workers := self._workers.pop(attempt, None):
            self._in_use[self._tenants.pop(attempt)] -= len(workers)
            self._ports.release(attempt)
        self._emit(
            self._core.ended(attempt, result.outcome, result.message, result.exit_codes, result.worker)
        )


def _permanent_refusal(gang: Gang, max_processes: int) -> Reason | None:
    """Returns why this backend can never run the gang's program, if so."""
    program, processes = gang.program, len(gang.placed.workers)
    if program is None:
        return None
    if message := containers.why_roles_unsupported(program):
        return Reason("unsupported", message)
    if program.command is None and not program.roles:
        message = "the local backend cannot run an image or a pod template: give the job a `command`"
        return Reason("unsupported", message)
    if any(isinstance(value, SecretRef) for value in program.env.values()):
        # The variable goes unnamed: `env` is private, and a reason cannot be redacted.
        return Reason("unsupported", "the local backend cannot read secrets: give `env` only plain values")
    if processes > max_processes:
        return Reason(
            "too_many_processes",
            f"the job needs {count(processes, 'worker')} in this cluster, and its local backend runs at most "
            f"{max_processes}: raise `--most-processes`, or leave `command` out to only hold the GPUs",
        )
    return None
