"""Answers questions about the past. Replay runs in a process of its own, and cannot stall the gateway."""

import asyncio
import contextlib
import pickle
import sys
import time
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncGenerator, Callable
from typing import TypeVar, cast

from spanloom_gateway.audit.seekable_replay import SeekableReplay
from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.runtime.history.replay_worker import (
    LENGTH,
    Errand,
    Fault,
    OutOfTime,
    Refusal,
    Wanted,
    frame,
    serve,
)
from spanloom_gateway.runtime.log.live import Log
from spanloom_gateway.runtime.process.errors import GatewayError, UnavailableError
from spanloom_schemas.log.records import Entry

T = TypeVar("T")

_TURN_S = 3.0  # of replay for one question, so that a long one keeps nobody else waiting
_MAX_WAITING = 64
_PROGRAM = f"from {serve.__module__} import serve; serve({{}})"


class Replayer:
    """Its process starts with the first question."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._process: Process | None = None
        self._turn = asyncio.Lock()
        self._waiting = 0
        self._errand: asyncio.Task[object] | None = None

    async def ask(
        self, question: Callable[[SeekableReplay], T], through: int, time_s: float | None = None
    ) -> T:
        """As of a sequence, or of a time before it. The question must pickle.

        Raises RefusedError, or UnavailableError, after which asking again goes on from where this got to.
        """
        await self._wait_for_turn()
        # A caller who leaves must not cut the exchange short.
        self._errand = asyncio.create_task(self._exchange(Errand(question, through, time_s)))
        self._errand.add_done_callback(self._end_turn)
        match answer := await asyncio.shield(self._errand):
            case Refusal(reason):
                raise RefusedError(reason.code, reason.message)
            case Fault(traceback):
                raise RuntimeError(f"in the process that replays the log:\n{traceback}")
            case OutOfTime(reached):
                raise UnavailableError(f"replay has reached record {reached:,} of {through:,}; ask again")
        return cast(T, answer)

    async def close(self) -> None:
        if self._errand:
            self._errand.cancel()
            await asyncio.wait([self._errand])
        await self._end_process()

    async def _wait_for_turn(self) -> None:
        if self._waiting >= _MAX_WAITING:
            raise UnavailableError(f"{_MAX_WAITING} questions about the past are waiting; try again shortly")
        self._waiting += 1
        try:
            await self._turn.acquire()
        finally:
            self._waiting -= 1

    def _end_turn(self, errand: asyncio.Task[object]) -> None:
        self._turn.release()
        if not errand.cancelled():
            errand.exception()  # or asyncio would log that nobody saw it

    async def _exchange(self, errand: Errand) -> object:
        try:
            answer = await self._begin(errand)
            if isinstance(answer, Wanted):
                async with contextlib.aclosing(self._batches(answer.after)) as batches:
                    while isinstance(answer, Wanted):
                        answer = await self._say(await anext(batches, []))
            return answer
        except (GatewayError, UnavailableError, RefusedError):
            await self._say([])
            raise
        except (EOFError, OSError) as error:
            await self._end_process()
            raise UnavailableError(f"the process that replays the log has ended: {error}") from None

    async def _begin(self, errand: Errand) -> object:
        if self._process is not None:
            with contextlib.suppress(EOFError, OSError):
                return await self._say(errand)
            await self._end_process()  # it died while idle, which is no reason to fail this question
        return await self._say(errand)

    async def _batches(self, after: int) -> AsyncGenerator[list[Entry], None]:
        """For one turn."""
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

    async def _say(self, message: object) -> object:
        if self._process is None:
            program = _PROGRAM.format(self._log.retention.max_finished_jobs)
            # -P keeps the working folder off the import path.
            self._process = await asyncio.create_subprocess_exec(
                sys.executable, "-P", "-c", program, stdin=PIPE, stdout=PIPE
            )
        writer, reader = self._process.stdin, self._process.stdout
        assert writer is not None
        assert reader is not None
        writer.write(frame(message))
        await writer.drain()
        return pickle.loads(await reader.readexactly(*LENGTH.unpack(await reader.readexactly(LENGTH.size))))

    async def _end_process(self) -> None:
        if process := self._process:
            self._process = None
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.communicate()
