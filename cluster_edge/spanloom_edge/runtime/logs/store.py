"""The edge's store of workers' output. It keeps the disk off the event loop, and paces each job."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar, TypeVarTuple

from spanloom_edge.runtime.logs.files import LogFiles, Piece
from spanloom_schemas.errors import InputError
from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.wire.assignments import LogReply, LogRequest

_log = logging.getLogger(__name__)

READ_BYTES = 64 * 1024  # that a backend takes from a worker at once
DEFAULT_MAX_BYTES = 4 * 2**30
_JOB_BYTES_PER_S = 16 * 2**20  # so that no flood keeps the edge from its heartbeats
_PIECE_BYTES = 256  # what handling a piece is counted as
_EXPIRE_EVERY_S = 60

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


class LogStore:
    """Use it in `async with`."""

    def __init__(
        self, folder: Path, on_output: Callable[[AttemptId], None], max_bytes: int = DEFAULT_MAX_BYTES
    ) -> None:
        self._folder, self._on_output, self._max_bytes = folder, on_output, max_bytes
        self._thread = ThreadPoolExecutor(1, "logs")
        self._copying = Counter[str]()  # workers, by job
        self._turns: dict[str, asyncio.Lock] = {}
        self._last_error = ""

    async def __aenter__(self) -> None:
        try:
            self._files = await self._in_thread(LogFiles, self._folder, self._max_bytes)
        except OSError as error:
            raise InputError(
                f"cannot keep logs here: {error.strerror}; name another folder with --data",
                source=str(self._folder),
            ) from error
        self._expiring = asyncio.create_task(self._expire())

    async def __aexit__(self, *_: object) -> None:
        self._expiring.cancel()
        await asyncio.to_thread(self._thread.shutdown)

    async def copy(self, attempt: AttemptId, worker: int, output: AsyncIterable[Sequence[Piece]]) -> None:
        """Appends a worker's output until it ends. What the disk refuses is lost, and the worker goes on."""
        job = attempt.job
        self._copying[job] += 1
        turn = self._turns.setdefault(job, asyncio.Lock())
        try:
            await self._write(self._files.touch, attempt, worker, time.time())
            async for pieces in output:
                self._on_output(attempt)
                async with turn:
                    await self._write(self._files.append, attempt, worker, pieces, time.time())
                    cost = sum(len(data) + _PIECE_BYTES for _, data in pieces)
                    if cost >= READ_BYTES // 4:  # a timer cannot measure less
                        await asyncio.sleep(cost / _JOB_BYTES_PER_S)
            await self._write(self._files.touch, attempt, worker, time.time())
        finally:
            self._copying[job] -= 1
            if not self._copying[job]:
                del self._copying[job], self._turns[job]

    async def last_moment(self, attempt: AttemptId, worker: int) -> tuple[int, int]:
        """See `LogFiles.last_moment`. Raises OSError."""
        return await self._in_thread(self._files.last_moment, attempt, worker)

    async def read(self, request: LogRequest) -> LogReply:
        worker = request.worker
        if min(request.offset, request.tail or 0) < 0:
            return LogReply(error=f"cannot read worker {worker}'s log at byte {request.offset}")
        try:
            reply = await self._in_thread(self._files.read, request)
        except OSError as error:
            return LogReply(error=f"cannot read worker {worker}'s log: {error.strerror}")
        causes = "it has not started, runs no command, or ended so long ago that its log was deleted"
        return reply or LogReply(error=f"worker {worker} has no log: {causes}")

    async def _expire(self) -> None:
        while True:
            await asyncio.sleep(_EXPIRE_EVERY_S)  # first, so that adopted workers count as running
            await self._write(self._files.expire, set(self._copying), time.time())

    async def _write(self, change: Callable[[*Ts], None], *arguments: *Ts) -> None:
        try:
            await self._in_thread(change, *arguments)
        except OSError as error:
            if (cause := str(error.strerror)) != self._last_error:
                self._last_error = cause
                _log.warning("loses workers' output, which it cannot write to %s: %s", self._folder, cause)

    async def _in_thread(self, work: Callable[[*Ts], T], *arguments: *Ts) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)
