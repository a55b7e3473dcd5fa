"""Keeps the sessions in this edge's workers, and ends each when its run ends or its client goes."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from msgspec import Struct, field
from msgspec.structs import replace

from spanloom_edge.waiting import wait_up_to
from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.wire.assignments import Part
from spanloom_schemas.wire.sessions import (
    ABANDONED_AFTER_S,
    MAX_WAIT_S,
    SessionInput,
    SessionReply,
    SessionRequest,
    SessionSpec,
    SessionState,
    Terminal,
)

STDOUT, STDERR = 1, 2
SHELL = ("sh", "-c", "command -v bash >/dev/null && exec bash; exec sh")
FIRST_SESSION_S = 60  # for which an interactive job waits for its shell
_MAX_OF_RUN, _MAX_OF_TENANT = 16, 64
_BATCH_BYTES = 128 * 1024  # a command that has printed more waits for its client
_QUEUED_INPUTS = 4
_TICK_S = 0.5


class SessionError(Exception):
    """The command could not be run, or was lost."""


class Session:
    """A command's streams, between a backend and the client's requests."""

    def __init__(self, session_id: str, spec: SessionSpec, tenant: str) -> None:
        self.id, self.spec, self.tenant = session_id, spec, tenant
        self.heard_s = time.monotonic()
        self.input = asyncio.Queue[bytes | None](_QUEUED_INPUTS)  # None ends it
        self.sizes = asyncio.Queue[Terminal](1)
        self._state = SessionState(session_id)  # with the batch that was given last
        self._output = {STDOUT: bytearray(), STDERR: bytearray()}
        self._ending: tuple[int | None, str | None] | None = None
        self._has_news, self._has_room, self._writing = asyncio.Event(), asyncio.Event(), asyncio.Lock()
        self._has_room.set()

    async def print(self, stream: int, data: bytes) -> None:
        await self._has_room.wait()
        self._output[stream] += data
        self._has_news.set()
        if sum(map(len, self._output.values())) >= _BATCH_BYTES:
            self._has_room.clear()

    def end(self, exit_code: int | None, error: str | None = None) -> None:
        self._ending = self._ending or (exit_code, error)
        self._has_news.set()

    async def write(self, given: SessionInput) -> SessionState:
        if given.terminal:
            if self.sizes.full():
                self.sizes.get_nowait()
            self.sizes.put_nowait(given.terminal)
        if given.data or given.is_last:
            await wait_up_to(MAX_WAIT_S, self._take(given))
        is_closed = self._state.is_input_closed or self._ending is not None
        return SessionState(self.id, self._state.input_offset, is_closed)

    async def _take(self, given: SessionInput) -> None:
        async with self._writing:
            known = self._state.input_offset - given.offset
            if known < 0 or self._state.is_input_closed or self._ending:
                return
            if data := given.data[known:]:
                await self.input.put(data)
                self._state = replace(self._state, input_offset=given.offset + len(given.data))
            if given.is_last:
                await self.input.put(None)
                self._state = replace(self._state, is_input_closed=True)

    async def read(self, batch: int) -> SessionState:
        if batch == self._state.next_batch:
            await wait_up_to(MAX_WAIT_S, self._has_news.wait())
        if batch == self._state.next_batch:  # or else the last one is asked for again
            stdout, stderr = map(bytes, self._output.values())
            exit_code, error = self._ending or (None, None)
            self._state = replace(
                self._state,
                next_batch=batch + 1,
                stdout=stdout,
                stderr=stderr,
                exit_code=exit_code,
                error=error,
            )
            self._output = {STDOUT: bytearray(), STDERR: bytearray()}
            self._has_room.set()
            if not self._ending:
                self._has_news.clear()
        return self._state


class Host(Struct):
    """What a backend offers for one part."""

    part: Part
    execute: Callable[[Session], Awaitable[int]]  # returns the exit code; cancelled, it kills the command
    has_started: Callable[[], bool]
    finish: Callable[[], None]  # ends the part as a success
    tasks: dict[str, asyncio.Task[None]] = field(default_factory=dict)  # by session
    has_had_session: bool = False


class Sessions:
    def __init__(self) -> None:
        self._hosts: dict[AttemptId, Host] = {}
        self._sessions: dict[tuple[AttemptId, str], Session] = {}  # also ended ones, until their clients go

    @contextlib.asynccontextmanager
    async def hosted_by(self, host: Host) -> AsyncIterator[None]:
        """Allows sessions in a part. On exit, they have ended."""
        attempt = host.part.attempt
        self._hosts[attempt] = host
        waiting = asyncio.create_task(_finish_if_unused(host)) if host.part.gang.interactive else None
        try:
            yield
        finally:
            del self._hosts[attempt]
            if waiting:
                waiting.cancel()
            if tasks := list(host.tasks.values()):
                for session_id in list(host.tasks):
                    self._stop(host, session_id, "the run has ended")
                await asyncio.wait(tasks)

    async def answer(self, request: SessionRequest) -> SessionReply:
        key, host = (request.attempt, request.id), self._hosts.get(request.attempt)
        if request.open and key not in self._sessions:
            if (
                host is None
                or not host.has_started()
                or request.open.worker not in host.part.gang.placed.workers
            ):
                return SessionReply(
                    refusal="the worker is not running, only holds GPUs, "
                    "or is another controller's pod, which takes `kubectl exec`"
                )
            if refusal := self._why_too_many(host):
                return SessionReply(refusal=refusal)
            self._open(host, Session(request.id, request.open, host.part.gang.tenant))
        if (session := self._sessions.get(key)) is None:
            return SessionReply(refusal="the session is over: it was closed or left, or its edge restarted")
        session.heard_s = time.monotonic()
        if request.write:
            return SessionReply(await session.write(request.write))
        if request.read is not None:
            return SessionReply(await session.read(request.read))
        if not request.open:
            self._drop(key, "it was closed")
        return SessionReply(SessionState(request.id))

    async def run(self) -> None:
        """Drops the sessions whose clients have gone. A revoked token's requests no longer get here."""
        while True:
            await asyncio.sleep(_TICK_S)
            for key, session in list(self._sessions.items()):
                if time.monotonic() > session.heard_s + ABANDONED_AFTER_S:
                    self._drop(key, "its client has gone")

    def _why_too_many(self, host: Host) -> str | None:
        if len(host.tasks) >= _MAX_OF_RUN:
            return f"a run may have {_MAX_OF_RUN} sessions in a cluster at most; end one first"
        if sum(each.tenant == host.part.gang.tenant for each in self._sessions.values()) >= _MAX_OF_TENANT:
            return f"a tenant may have {_MAX_OF_TENANT} sessions in a cluster at most; end one first"
        return None

    def _open(self, host: Host, session: Session) -> None:
        async def execute() -> None:
            try:
                session.end(await host.execute(session))
            except (SessionError, OSError) as error:
                session.end(None, str(error))

        def on_done(_: object) -> None:
            del host.tasks[session.id]
            session.end(None, "the edge failed to run it; its log has the cause")
            if is_shell and host.part.attempt in self._hosts:
                host.finish()

        is_shell, host.has_had_session = host.part.gang.interactive and not host.has_had_session, True
        self._sessions[host.part.attempt, session.id] = session
        host.tasks[session.id] = asyncio.create_task(execute())
        host.tasks[session.id].add_done_callback(on_done)

    def _drop(self, key: tuple[AttemptId, str], why: str) -> None:
        if host := self._hosts.get(key[0]):
            self._stop(host, key[1], why)
        del self._sessions[key]

    def _stop(self, host: Host, session_id: str, why: str) -> None:
        # Only once, since a second cancellation would cut short the killing of its command.
        if (task := host.tasks.get(session_id)) and not task.cancelling():
            self._sessions[host.part.attempt, session_id].end(None, why)
            task.cancel()


async def _finish_if_unused(host: Host) -> None:
    while not host.has_started():  # noqa: ASYNC110
        await asyncio.sleep(_TICK_S)
    await asyncio.sleep(FIRST_SESSION_S)
    if not host.has_had_session:
        host.finish()
