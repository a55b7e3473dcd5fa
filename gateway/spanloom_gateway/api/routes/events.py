"""The event stream.

Streams that keep up share the newest entries, which are decoded once, and filtered once for each kind of
reader. A stream that is further behind reads the log for itself, a piece at a time.
"""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from functools import cached_property
from itertools import islice

import msgspec
from aiohttp import web

from spanloom_gateway.api.auth.limits import Service
from spanloom_gateway.api.http.routing import Call, RouteTable
from spanloom_gateway.api.routes.log import check_not_past_end, check_not_purged, stream
from spanloom_gateway.core.queries.visibility import Reader, visible_events
from spanloom_gateway.fold.fold import Event, Fold
from spanloom_gateway.runtime.log.live import Log
from spanloom_gateway.runtime.process.tasks import wait_for_event
from spanloom_schemas.log.packing import unpack
from spanloom_schemas.log.records import Entry, decode_batch, decode_public_body, decode_record
from spanloom_schemas.values import Count, Document

_EVENT_STREAM = "text/event-stream"
_RESUME_HEADER = "Last-Event-ID"
_KEEP_ALIVE = b":\n\n"
_KEEP_ALIVE_EVERY_S = 5
_MAX_RECENT_BYTES = 2 * 2**20
_SEND_EVERY_S = 0.05  # a write to a socket costs more than the events in it
_CHECK_EVERY_S = 1
_HISTORY = Service("history", places=2)
_PIECE_BYTES = 2**20
_PIECE_S = 1
ROUTES = RouteTable()


class EventsQuery(Document, frozen=True):
    since: Count | None = None  # None: from now on


class _Messages:
    """One entry's server-sent event, for each reader that has asked for it."""

    def __init__(self, fold: Fold, entry: Entry) -> None:
        self.entry = entry
        self._fold = fold
        self._by_reader: dict[Reader, bytes] = {}

    def for_reader(self, reader: Reader) -> bytes:
        """Returns the message, which is empty if the reader may see none of the events."""
        if (message := self._by_reader.get(reader)) is None:
            sequence, message = self.entry.sequence, b""
            if events := visible_events(self._fold.state, self._public_events, reader):
                data = msgspec.json.encode({"sequence": sequence, "events": events})
                message = b"id: %d\ndata: %b\n\n" % (sequence, data)
            self._by_reader[reader] = message
        return message

    @cached_property
    def _public_events(self) -> Sequence[Event]:
        entry, fold = self.entry, self._fold
        if entry.holds_decisions:
            return decode_public_body(decode_record(entry.data)).events
        if entry.sequence in fold.repeated.latest or entry.sequence in fold.set_aside.latest:
            return ()
        try:
            return decode_batch(entry).events
        except ValueError:
            return ()


class _Recent:
    """The entries that the gateway has applied last."""

    def __init__(self, log: Log) -> None:
        self._fold = log.fold
        self._messages: deque[_Messages] = deque()
        self._sizes: deque[int] = deque()
        self._size = 0
        self._added = asyncio.Event()
        self.tick = asyncio.Event()  # wakes the streams: soon after a new entry, and now and then anyway
        log.on_entry.append(self._add)

    def after(self, sequence: int) -> list[_Messages] | None:
        """Returns all that follow the sequence, or None if some are no longer here."""
        count = self._fold.sequence - sequence
        return None if count > len(self._messages) else list(islice(reversed(self._messages), count))[::-1]

    async def run(self) -> None:
        while True:
            await wait_for_event(self._added, _CHECK_EVERY_S)
            self.tick.set()
            self.tick.clear()
            await asyncio.sleep(_SEND_EVERY_S)

    def _add(self, entry: Entry) -> None:
        self._messages.append(_Messages(self._fold, entry))
        self._sizes.append(len(unpack(entry.data) if entry.holds_decisions else entry.data))
        self._size += self._sizes[-1]
        while self._size > _MAX_RECENT_BYTES:
            self._messages.popleft()
            self._size -= self._sizes.popleft()
        self._added.set()


_RECENT = web.AppKey("recent", _Recent)


async def recent_entries_context(log: Log, app: web.Application) -> AsyncIterator[None]:
    """Keeps the newest entries for the application's life, as one of its `cleanup_ctx`."""
    recent = app[_RECENT] = _Recent(log)
    ticking = asyncio.create_task(recent.run())
    yield
    ticking.cancel()


@ROUTES.add(
    "GET",
    "/v1/events",
    _EVENT_STREAM,
    query=EventsQuery,
    headers={_RESUME_HEADER: Count},
    needs="any",
    filtered=True,
)
async def _events(call: Call) -> web.StreamResponse:
    """Follow the log as server-sent events, with private values left out.

    A member gets its own jobs' and the hardware's.
    """
    log = call.gateway.log
    starts = (call.header(_RESUME_HEADER, Count), call.query(EventsQuery).since, log.fold.sequence)
    after = next(start for start in starts if start is not None)
    check_not_past_end(log, after)
    await check_not_purged(log, after)
    return await stream(call, _EVENT_STREAM, _chunks(call, after))


async def _chunks(call: Call, after: int) -> AsyncGenerator[bytes, None]:
    log, recent, reader = call.gateway.log, call.request.app[_RECENT], call.reader
    yield _KEEP_ALIVE  # some proxies hold the headers back until there is a body
    sent_s = time.monotonic()
    while True:
        await call.meter.pace()
        call.meter.check_memory()
        log.connection.require()
        if (shared := recent.after(after)) is None:
            chunk, after = await _read_history(call, reader, after)
        else:
            chunk, after = _join(call, reader, shared, after)
            del shared  # or a client that has stopped reading would keep them in memory
        is_up_to_date = after == log.fold.sequence
        if chunk or time.monotonic() > sent_s + _KEEP_ALIVE_EVERY_S:
            yield chunk or _KEEP_ALIVE
            sent_s, chunk = time.monotonic(), b""  # the next may be long in coming
        if is_up_to_date:
            await recent.tick.wait()


def _join(call: Call, reader: Reader, entries: list[_Messages], after: int) -> tuple[bytes, int]:
    """Returns as many of the entries' messages as one turn allows, and the last sequence among them."""
    parts = []
    for messages in entries:
        parts.append(messages.for_reader(reader))
        after = messages.entry.sequence
        if call.meter.has_run_long():
            break
    return b"".join(parts), after


async def _read_history(call: Call, reader: Reader, after: int) -> tuple[bytes, int]:
    """Returns the next messages from the log itself, and the last sequence read.

    It lets go of the log before anything is sent, so a slow client holds one piece and no more.
    """
    log, piece = call.gateway.log, bytearray()
    async with call.meter.queued_for(_HISTORY), contextlib.aclosing(log.read_after(after)) as batches:
        call.meter.check_memory()
        until_s = time.monotonic() + _PIECE_S
        async for entries in batches:
            for entry in entries:
                await call.meter.pace()
                piece += _Messages(log.fold, entry).for_reader(reader)
                after = entry.sequence
            is_shared = call.request.app[_RECENT].after(after) is not None
            if is_shared or len(piece) > _PIECE_BYTES or time.monotonic() > until_s:
                break
    return bytes(piece), after
