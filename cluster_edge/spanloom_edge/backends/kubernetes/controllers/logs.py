"""Reads pod logs from a byte offset.

Kubernetes streams only from the start, so each reader's stream is kept open between its requests.
"""

import asyncio
import contextlib
import time

import aiohttp
from msgspec import Struct

from spanloom_edge.backends.kubernetes.client.api import Api, ApiError, as_api_errors
from spanloom_edge.backends.kubernetes.client.objects import Pod
from spanloom_edge.backends.kubernetes.controllers import status
from spanloom_edge.runtime.backend import MAX_LOG_REPLY_BYTES
from spanloom_schemas.wire.assignments import LogReply, LogRequest

_MAX_CURSORS = 128
_IDLE_S = 10
_TIMEOUT_S = 4  # the gateway waits for five
_FOLLOW_WAIT_S = 0.1


class _Cursor(Struct):
    stream: aiohttp.ClientResponse | None  # None: the reader has had all that was written when it began
    follows: bool = False
    used_s: float = 0


class LogReader:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._cursors: dict[LogRequest, _Cursor] = {}  # by the request that each would serve, oldest first

    async def read(self, request: LogRequest, worker: tuple[Pod, str] | None) -> LogReply:
        """Reads on in the log of a worker, given as its pod and the name of its container."""
        cursor = self._cursors.pop(request, None)
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                if cursor is None or cursor.stream is None:
                    if worker is None and request.offset == 0:
                        return LogReply(error=f"worker {request.worker} has no log: its pod has been deleted")
                    if worker is None or not status.has_run(*worker):
                        return LogReply()
                    # Whoever asks again after the end is following.
                    cursor = await self._open(*worker, request.offset, follows=cursor is not None)
                data = await _next_piece(cursor)
        except (ApiError, TimeoutError) as error:
            if cursor:
                _close(cursor)
            cause = str(error) or "its node did not answer"
            return LogReply(error=f"cannot read worker {request.worker}'s log: {cause}")
        self._keep(LogRequest(request.attempt, request.worker, request.offset + len(data)), cursor)
        return LogReply(data)

    def close_idle(self) -> None:
        self._close_older_than(time.monotonic() - _IDLE_S)

    def close(self) -> None:
        self._close_older_than(time.monotonic())

    async def _open(self, pod: Pod, container: str, offset: int, follows: bool) -> _Cursor:
        path = f"/api/v1/namespaces/{pod.metadata.namespace}/pods/{pod.metadata.name}/log"
        stream = await self._api.stream(path, None, container=container, follow=follows)
        with contextlib.ExitStack() as on_failure, as_api_errors():
            on_failure.callback(stream.close)
            while offset and (skipped := await stream.content.read(min(offset, MAX_LOG_REPLY_BYTES))):
                offset -= len(skipped)
            on_failure.pop_all()
        return _Cursor(stream, follows)

    def _keep(self, request: LogRequest, cursor: _Cursor) -> None:
        if duplicate := self._cursors.pop(request, None):
            _close(duplicate)
        cursor.used_s = time.monotonic()
        self._cursors[request] = cursor
        if len(self._cursors) > _MAX_CURSORS:
            _close(self._cursors.pop(next(iter(self._cursors))))

    def _close_older_than(self, moment_s: float) -> None:
        for request in [request for request, cursor in self._cursors.items() if cursor.used_s <= moment_s]:
            _close(self._cursors.pop(request))


async def _next_piece(cursor: _Cursor) -> bytes:
    assert cursor.stream is not None
    with as_api_errors(), contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_FOLLOW_WAIT_S if cursor.follows else None):
            if data := await cursor.stream.content.read(MAX_LOG_REPLY_BYTES):
                return data
            _close(cursor)
    return b""


def _close(cursor: _Cursor) -> None:
    if cursor.stream:
        cursor.stream.close()
        cursor.stream = None
