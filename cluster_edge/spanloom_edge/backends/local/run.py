"""Launches one part's worker processes under their supervisors, signals them, and collects the result."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import sys
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, Self

from msgspec import Struct
from msgspec.structs import replace

from spanloom_edge.backends.local import supervisor
from spanloom_edge.runtime.backend import PartResult
from spanloom_edge.runtime.checkpoints import Channel
from spanloom_edge.runtime.logs.files import Piece
from spanloom_edge.runtime.logs.store import READ_BYTES
from spanloom_edge.waiting import wait_up_to
from spanloom_schemas.log.observations import PartOutcome

_DRAIN_S = 5  # a process that got away from its supervisor may hold the pipe open

KeepOutput = Callable[[AsyncIterable[Sequence[Piece]]], Coroutine[Any, Any, None]]


class StartError(Exception):
    """The command cannot be run."""


class SupervisorLostError(Exception):
    """Something other than the edge killed the worker's supervisor."""


class ForkServer:
    """The process that forks supervisors. It starts when first needed, and again if it has died."""

    def __init__(self) -> None:
        self._process: asyncio.subprocess.Process | None = None
        self._socket: socket.socket | None = None
        self._starting = asyncio.Lock()

    async def fork_supervisor(self, *streams: BinaryIO) -> None:
        files = [stream.fileno() for stream in streams]
        server = await self._socket_other_than(None)
        try:
            await asyncio.to_thread(socket.send_fds, server, [b"."], files)
        except OSError:
            await asyncio.to_thread(socket.send_fds, await self._socket_other_than(server), [b"."], files)

    async def close(self) -> None:
        if self._socket:
            self._socket.close()
        if self._process:
            await self._process.wait()

    async def _socket_other_than(self, broken: socket.socket | None) -> socket.socket:
        async with self._starting:
            if self._socket is None or self._socket is broken:
                await self.close()
                self._socket, child_end = socket.socketpair()
                with child_end:
                    self._process = await asyncio.create_subprocess_exec(
                        *(sys.executable, "-I", "-S", supervisor.__file__),
                        stdin=child_end.fileno(),
                        stdout=asyncio.subprocess.DEVNULL,
                        start_new_session=True,
                    )
            return self._socket


class Worker:
    """The edge's handle on one worker, through the pipes to its supervisor."""

    def __init__(
        self, requests: asyncio.WriteTransport, answers: asyncio.StreamReader, copying: asyncio.Task[None]
    ) -> None:
        self._requests, self._answers, self.copying = requests, answers, copying
        self._group: int | None = None

    @classmethod
    async def launch(
        cls,
        fork_server: ForkServer,
        command: Sequence[str],
        environment: Mapping[str, str],
        keep: KeepOutput,
        streams: Sequence[BinaryIO] = (),
    ) -> Self:
        """With `streams`, its own input and output, `keep` gets only the command's standard error."""
        with contextlib.ExitStack() as child_end, contextlib.ExitStack() as parent_end:
            stdin, stdin_writer = _pipe(reader_in=child_end, writer_in=parent_end)
            stdout_reader, stdout = _pipe(reader_in=parent_end, writer_in=child_end)
            log_reader, log = _pipe(reader_in=parent_end, writer_in=child_end)
            await fork_server.fork_supervisor(stdin, stdout, log, *streams)
            parent_end.pop_all()
        loop, answers = asyncio.get_running_loop(), asyncio.StreamReader()
        await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(answers), stdout_reader)
        requests, _ = await loop.connect_write_pipe(asyncio.Protocol, stdin_writer)
        # Unlike msgspec, json carries the surrogates that stand for undecodable bytes in an environment.
        requests.write(json.dumps([command, environment]).encode() + b"\n")
        return cls(requests, answers, asyncio.create_task(keep(read_pipe(log_reader))))

    async def running(self) -> None:
        answer = await self._next_answer()
        if "error" in answer:
            await self._close_supervisor()
            raise StartError(answer["error"])
        self._group = answer["pid"]

    async def exit_code(self) -> int:
        """Returns the exit code, negative for a signal, once the worker and its descendants are gone."""
        answer = await self._next_answer()
        await self._close_supervisor()
        return int(answer["code"])

    async def drain(self) -> None:
        """Waits until its last output is stored."""
        await wait_up_to(_DRAIN_S, self.copying)

    def terminate(self) -> None:
        if not self._requests.is_closing():
            self._requests.write(b"\n")

    def kill(self) -> None:
        self._requests.close()

    async def _next_answer(self) -> dict[str, Any]:
        if line := await self._answers.readline():
            return dict(json.loads(line))
        if self._group is not None:
            supervisor.signal_group(self._group, signal.SIGKILL)
        await self._close_supervisor()
        raise SupervisorLostError

    async def _close_supervisor(self) -> None:
        self._requests.close()
        await self._answers.read()  # which ends when the supervisor exits


async def read_pipe(pipe: BinaryIO) -> AsyncIterator[list[Piece]]:
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()
    transport, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), pipe)
    with contextlib.closing(transport):
        while data := await reader.read(READ_BYTES):
            yield [(time.time_ns(), data)]


def _pipe(*, reader_in: contextlib.ExitStack, writer_in: contextlib.ExitStack) -> tuple[BinaryIO, BinaryIO]:
    reader, writer = os.pipe()
    return reader_in.enter_context(os.fdopen(reader, "rb")), writer_in.enter_context(os.fdopen(writer, "wb"))


_KILL_AFTER_S = 5


class Launch(Struct, frozen=True):
    worker: int
    command: tuple[str, ...]
    environment: dict[str, str]
    keep: KeepOutput


class Run:
    """One part's workers. Each holds one of the `turns` from before its launch is made until it runs."""

    def __init__(
        self,
        fork_server: ForkServer,
        turns: asyncio.Semaphore,
        launches: Iterator[Launch],
        count: int,
        channel: Channel,
        on_failed: Callable[[int, str], None],
        ending_workers: frozenset[int] = frozenset(),
    ) -> None:
        self._fork_server, self._turns, self._channel = fork_server, turns, channel
        self._launches, self._count = launches, count
        self._on_failed = on_failed
        self._yet_to_end = set(ending_workers)
        self._workers: list[Worker] = []
        self._running = 0
        self._exit_codes: dict[int, int] = {}
        self._result: PartResult | None = None  # the first cause wins, since later ones follow from it
        self._signal: signal.Signals | None = None  # the strongest sent so far
        self._kill_timer: asyncio.TimerHandle | None = None

    @property
    def has_started(self) -> bool:
        return self._running == self._count

    async def wait(self, on_started: Callable[[], None]) -> PartResult:
        async with asyncio.TaskGroup() as watchers:
            for _ in range(self._count):
                await self._turns.acquire()
                if self._signal is not None or not (launched := await self._launch_next()):
                    self._turns.release()
                    break
                watchers.create_task(self._watch(*launched, on_started))
        if self._kill_timer:
            self._kill_timer.cancel()
        result = self._result or PartResult("finished" if self._finished_normally() else "stopped")
        return replace(result, exit_codes=tuple(sorted(self._exit_codes.items())))

    def request_checkpoint(self, seconds_left: float, needs_no_signal: bool) -> None:
        self._channel.request(seconds_left)
        if not (needs_no_signal or self._channel.polled):
            self._send(signal.SIGTERM)

    def stop(self, outcome: PartOutcome, message: str = "", *, at_once: bool = False) -> None:
        self._result = self._result or PartResult(outcome, message)
        self._send(signal.SIGKILL if at_once else signal.SIGTERM)
        if self._kill_timer is None:
            loop = asyncio.get_running_loop()
            self._kill_timer = loop.call_later(_KILL_AFTER_S, self._send, signal.SIGKILL)

    def _fail(self, worker: int, cause: str) -> None:
        if self._result is None:
            self._result = PartResult("failed", f"worker {worker} {cause}", worker)
            self._on_failed(worker, self._result.message)
        self.stop("failed")

    async def _launch_next(self) -> tuple[int, Worker] | None:
        try:
            launch = next(self._launches)
            worker = await Worker.launch(self._fork_server, launch.command, launch.environment, launch.keep)
        except OSError as error:
            self.stop("failed", f"the edge could not launch a worker: {error}")
            return None
        self._workers.append(worker)
        self._pass_signal_to(worker)  # one may have been sent meanwhile
        return launch.worker, worker

    async def _watch(self, index: int, worker: Worker, on_started: Callable[[], None]) -> None:
        try:
            try:
                await worker.running()
            finally:
                self._turns.release()
            self._running += 1
            if self._running == self._count:
                on_started()
            code = self._exit_codes[index] = await worker.exit_code()
            await worker.drain()
        except StartError as error:
            await worker.drain()
            # A command is private and this message cannot be redacted, so only the worker's log names it.
            self._fail(index, f"could not start its command: {error}")
        except SupervisorLostError:
            await worker.drain()
            self.stop("lost", f"the process that watched over worker {index} was killed")
        else:
            # During a checkpoint the others may still be saving, and torchrun exits with 1 even on success.
            if code != 0 and not self._channel.requested:
                self._fail(index, _describe_exit(code))
            elif code == 0 and index in self._yet_to_end:
                self._yet_to_end.remove(index)
                if not self._yet_to_end and self._finished_normally():
                    self.stop("finished")

    def _finished_normally(self) -> bool:
        return self._signal is None and not self._channel.notified and not any(self._exit_codes.values())

    def _send(self, number: signal.Signals) -> None:
        if self._signal not in (number, signal.SIGKILL):
            self._signal = number
            for worker in self._workers:
                self._pass_signal_to(worker)

    def _pass_signal_to(self, worker: Worker) -> None:
        if self._signal is signal.SIGTERM:
            worker.terminate()
        elif self._signal is signal.SIGKILL:
            worker.kill()


def _describe_exit(code: int) -> str:
    if code > 0:
        return f"exited with code {code}"
    return f"was ended by signal {-code} ({signal.strsignal(-code)})"
