"""Answers queries about past states. Replay runs in a worker process, so it cannot stall the gateway."""

import asyncio
import contextlib
import multiprocessing
import sys
import time
from asyncio.subprocess import Process
from collections.abc import AsyncGenerator, Callable
from multiprocessing.connection import Connection
from typing import TypeVar, cast

from spanloom_gateway.audit.seekable_replay import SeekableReplay
from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.runtime.history.replay_worker import NeedEntries, Query, Refusal, serve
from spanloom_gateway.runtime.log.live import Log
from spanloom_gateway.runtime.process.errors import GatewayError, UnavailableError
from spanloom_schemas.log.records import Entry

T = TypeVar("T")

_TURN_S = 3.0  # of replay for one query, so that a long one does not hold up the rest
_MAX_WAITING = 64
_PROGRAM = f"from {serve.__module__} import serve; serve({{}})"


class Replayer:
    """Runs one query at a time on a worker process, which starts with the first query."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._worker: tuple[Process, Connection] | None = None
        self._turn = asyncio.Lock()
        self._waiting = 0
        self._task: asyncio.Task[object] | None = None

    async def ask(
        self, question: Callable[[SeekableReplay], T], through: int, time_s: float | None = None
    ) -> T:
        """Returns `question`'s answer as of a sequence, or of a time before it. `question` must pickle.

        Raises RefusedError or UnavailableError. After the latter, asking again resumes the replay.
        """
        await self._wait_for_turn()
        # Shielded, because a cancelled caller must not leave the worker in the middle of a query.
        self._task = asyncio.create_task(self._run_query(Query(question, through, time_s)))
        self._task.add_done_callback(self._end_turn)
        match answer := await asyncio.shield(self._task):
            case Refusal(reason):
                raise RefusedError(reason.code, reason.message)
            case Exception():
                raise answer
        return cast(T, answer)

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        await self._stop_worker()

    async def _wait_for_turn(self) -> None:
        if self._waiting >= _MAX_WAITING:
            raise UnavailableError(f"{_MAX_WAITING} questions about the past are waiting; try again shortly")
        self._waiting += 1
        try:
            await self._turn.acquire()
        finally:
            self._waiting -= 1

    def _end_turn(self, task: asyncio.Task[object]) -> None:
        self._turn.release()
        if not task.cancelled():
            task.exception()  # or asyncio would log that nobody saw it

    async def _run_query(self, query: Query) -> object:
        try:
            answer = await self._send_query(query)
            if isinstance(answer, NeedEntries):
                async with contextlib.aclosing(self._batches(answer.after)) as batches:
                    while isinstance(answer, NeedEntries):
                        answer = await self._send(await anext(batches, []))
            return answer
        except (GatewayError, UnavailableError, RefusedError):
            await self._send([])
            raise
        except (EOFError, OSError) as error:
            await self._stop_worker()
            raise UnavailableError(f"the process that replays the log has ended: {error}") from None

    async def _send_query(self, query: Query) -> object:
        if self._worker is not None:
            with contextlib.suppress(EOFError, OSError):
                return await self._send(query)
            await self._stop_worker()  # it died while idle, which is no reason to fail this question
        return await self._send(query)

    async def _batches(self, after: int) -> AsyncGenerator[list[Entry], None]:
        """Yields batches of entries after a sequence, until the query's time is up."""
        if after < (earliest := await self._log.earliest_readable()):
            cause = f"records up to {earliest} are purged, and this gateway has no archive that holds them"
            raise RefusedError("archived", cause)
        deadline_s = time.monotonic() + _TURN_S
        async with contextlib.aclosing(self._log.read_after(after)) as batches:
            async for entries in batches:
                if entries:
                    yield entries
                if time.monotonic() > deadline_s:
                    return

    async def _send(self, message: object) -> object:
        """Sends the worker one message and returns its reply, starting the worker if there is none."""
        if self._worker is None:
            program = _PROGRAM.format(self._log.retention.max_finished_jobs)
            connection, worker_end = multiprocessing.Pipe()
            with worker_end:  # -P keeps the working folder off the import path
                process = await asyncio.create_subprocess_exec(
                    sys.executable, "-P", "-c", program, stdin=worker_end.fileno()
                )
            self._worker = process, connection
        return await asyncio.to_thread(_round_trip, self._worker[1], message)

    async def _stop_worker(self) -> None:
        if self._worker:
            (process, _), self._worker = self._worker, None
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()


def _round_trip(connection: Connection, message: object) -> object:
    connection.send(message)
    return connection.recv()
