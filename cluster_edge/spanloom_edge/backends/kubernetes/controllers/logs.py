"""Copies each worker's output from its pod into the log store, while the pod is there to give it.

The kubelet stamps each line with its time. After a break, copying goes on from the last time that was stored.
"""

import asyncio
import logging
import math
import re
import time
from collections.abc import AsyncIterator, Callable, Mapping
from datetime import UTC, datetime
from functools import lru_cache

import aiohttp

from spanloom_edge.backends.kubernetes.client.api import ApiError, as_api_errors
from spanloom_edge.backends.kubernetes.client.objects import Pod
from spanloom_edge.backends.kubernetes.controllers import status
from spanloom_edge.backends.kubernetes.controllers.context import Context
from spanloom_edge.runtime.logs.files import Piece
from spanloom_edge.runtime.logs.store import READ_BYTES, LogStore
from spanloom_edge.waiting import wait_up_to
from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.wire.assignments import LogReply, LogRequest

_log = logging.getLogger(__name__)

_SCAN_EVERY_S = 0.25
_FRESH_S = 0.02
_MAX_FOLLOWED = 1024  # each takes a connection, so further pods are polled
_MAX_FOLLOWED_TO_END = 2048  # a pod that is being deleted takes its log with it before the next poll
_PAUSE_S, _POLL_S = 1, 10
_QUIET_S = 900  # a dead node's stream may never close
_SETTLE_S = 3  # the gateway waits for five
_STAMP = re.compile(rb"([0-9]{4}-[0-9-]{5}T[0-9:]{8})(?:\.([0-9]{1,9}))?(Z|[+-][0-9:]{5}) ")
_MAX_STAMP_BYTES = 36
_CROSSING_NS = 10**7

WorkerId = tuple[AttemptId, int]
Source = tuple[Pod, str]  # and the name of the worker's container


class Unstamper:
    """Splits a stream of stamped lines into pieces, and leaves out those that are stored already."""

    def __init__(self, last_ns: int, last_bytes: int) -> None:
        self._last_ns, self._to_skip = last_ns, last_bytes
        self._is_new = not last_ns
        self._time_ns: int | None = None  # of the line that has begun
        self._pending = b""

    def feed(self, data: bytes) -> list[Piece]:
        data, position, pieces = self._pending + data, 0, []
        while position < len(data):
            end = data.find(b"\n", position) + 1 or len(data)
            if self._time_ns is not None:
                time_ns, line = self._time_ns, data[position:end]
            elif stamp := _STAMP.match(data, position, end):
                time_ns, line = _nanoseconds(stamp), data[stamp.end() : end]
            elif end - position < _MAX_STAMP_BYTES and data[end - 1 : end] != b"\n":
                break
            else:  # the kubelet's own complaint, such as that the container is gone
                time_ns, line = 0, b""
            position, self._time_ns = end, None if data[end - 1 : end] == b"\n" else time_ns
            if time_ns and (line := self._unstored(time_ns, line)):
                pieces.append((time_ns, line))
        self._pending = data[position:]
        return pieces

    def _unstored(self, time_ns: int, line: bytes) -> bytes:
        if self._is_new:
            return line
        if time_ns == self._last_ns:
            skipped = min(self._to_skip, len(line))
            self._to_skip -= skipped
            self._is_new = not self._to_skip
            return line[skipped:]
        # The line that was stored last may have been rotated away. Two streams' stamps can cross a little.
        self._is_new = time_ns > self._last_ns + _CROSSING_NS
        return line if self._is_new else b""


def _nanoseconds(stamp: re.Match[bytes]) -> int:
    return _seconds(stamp[1] + stamp[3]) * 10**9 + int((stamp[2] or b"").ljust(9, b"0"))


@lru_cache(maxsize=256)
def _seconds(text: bytes) -> int:
    try:
        return int(datetime.fromisoformat(text.decode()).timestamp())
    except ValueError:
        return 0


class LogCollector:
    def __init__(
        self, context: Context, store: LogStore, sources: Callable[[], Mapping[WorkerId, Source]]
    ) -> None:
        self._api, self._core, self._store, self._list_sources = context.api, context.core, store, sources
        self._listed_s = -math.inf
        self._sources: Mapping[WorkerId, Source] = {}
        self._copying: dict[WorkerId, asyncio.Task[None]] = {}
        # After a pass that left something to copy. The key has whether the pod is being deleted.
        self._due_s: dict[tuple[WorkerId, bool], float] = {}
        self._complete: set[str] = set()  # the UIDs of ended pods that have been copied whole
        self._last_error = ""

    async def run(self) -> None:
        async with asyncio.TaskGroup() as self._tasks:
            while True:
                self._refresh()
                now_s = time.monotonic()
                self._complete &= {pod.metadata.uid for pod, _ in self._sources.values() if pod.is_ending}
                self._due_s = {key: at_s for key, at_s in self._due_s.items() if at_s > now_s}
                for worker, (pod, _) in self._sources.items():
                    if (worker, _is_deleted(pod)) not in self._due_s:
                        self._start(worker)
                await asyncio.sleep(_SCAN_EVERY_S)

    async def read(self, request: LogRequest) -> LogReply:
        """Reads from the store, once it has the last output of a worker that has ended."""
        worker = request.attempt, request.worker
        await wait_up_to(_SETTLE_S, self._settle(worker))
        reply = await self._store.read(request)
        pod, _ = self._sources.get(worker, (None, ""))
        return LogReply() if reply.error and pod and not pod.is_ending else reply

    def _refresh(self) -> None:
        if time.monotonic() > self._listed_s + _FRESH_S:  # or reading every worker would take quadratic time
            self._sources, self._listed_s = self._list_sources(), time.monotonic()

    async def _settle(self, worker: WorkerId) -> None:
        self._refresh()
        if (source := self._sources.get(worker)) and not source[0].is_ending:
            return
        for _ in range(2):  # a pass that began while the pod ran may have been cut short
            self._start(worker)
            if task := self._copying.get(worker):
                await asyncio.wait([task])

    def _start(self, worker: WorkerId) -> None:
        source = self._sources.get(worker)
        is_due = source and worker not in self._copying and source[0].metadata.uid not in self._complete
        if source and is_due and status.has_run(*source):
            follows = len(self._copying) < (_MAX_FOLLOWED_TO_END if _is_deleted(source[0]) else _MAX_FOLLOWED)
            self._copying[worker] = self._tasks.create_task(self._copy(worker, *source, follows))

    async def _copy(self, worker: WorkerId, pod: Pod, container: str, follows: bool) -> None:
        pause_s = _PAUSE_S if follows or _is_deleted(pod) else _POLL_S
        try:
            last_ns, last_bytes = await self._store.last_moment(*worker)
            since = datetime.fromtimestamp(max(last_ns // 10**9, 1), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
            path = f"/api/v1/namespaces/{pod.metadata.namespace}/pods/{pod.metadata.name}/log"
            query = {"container": container, "timestamps": True, "sinceTime": since}
            async with await self._api.lasting.stream(
                path, _QUIET_S, follow=follows and not pod.is_ending, **query
            ) as stream:
                await self._store.copy(*worker, _pieces(stream, Unstamper(last_ns, last_bytes)))
            if pod.is_ending:
                self._complete.add(pod.metadata.uid)
        except (ApiError, OSError) as error:
            is_refused = isinstance(error, ApiError) and error.status.code
            was_quiet = isinstance(error.__cause__, aiohttp.SocketTimeoutError)
            if not (was_quiet or pod.is_ending):
                self._core.output_unreadable(worker[0])
            pause_s = _POLL_S if is_refused and pod.is_ending else pause_s
            if is_refused and str(error) != self._last_error and not _is_deleted(pod):
                self._last_error = str(error)
                _log.warning("cannot copy a pod's log, and keeps trying: %s", error)
        finally:
            del self._copying[worker]
            self._due_s[worker, _is_deleted(pod)] = time.monotonic() + pause_s


def _is_deleted(pod: Pod) -> bool:
    return bool(pod.metadata.deletion_timestamp)


async def _pieces(stream: aiohttp.ClientResponse, unstamper: Unstamper) -> AsyncIterator[list[Piece]]:
    with as_api_errors():
        while data := await stream.content.read(READ_BYTES):
            if pieces := unstamper.feed(data):
                yield pieces
            else:
                await asyncio.sleep(0)
