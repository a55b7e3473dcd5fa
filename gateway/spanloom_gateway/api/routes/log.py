"""The routes that stream the log: its events, and its export.

Each client reads the stream for itself, at its own pace, so a slow one holds a batch and no more.
"""

import contextlib
from collections.abc import AsyncGenerator, Sequence

import msgspec
from aiohttp import web

from spanloom_gateway.api.http.routing import Call, RouteTable, reply
from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.core.queries.visibility import visible_events
from spanloom_gateway.fold.export import Extent, write_line
from spanloom_gateway.runtime.log.live import Log
from spanloom_gateway.runtime.process.errors import GatewayError, UnavailableError
from spanloom_schemas.log.chain import BrokenLogError, Chain, Head
from spanloom_schemas.log.decisions import Decision
from spanloom_schemas.log.observations import Observation
from spanloom_schemas.log.records import Entry, decode_batch, decode_public_body, decode_record
from spanloom_schemas.values import Count, Document

OPEN_STREAMS = web.AppKey("open_streams", set[web.StreamResponse])

_MAX_STREAMS = 128
_STREAMS_RESERVED = 32  # so that members cannot shut auditors out
_EVENT_STREAM = "text/event-stream"
_JSON_LINES = "application/x-ndjson"
_RESUME_HEADER = "Last-Event-ID"
_KEEP_ALIVE = b":\n\n"
ROUTES = RouteTable()


class EventsQuery(Document, frozen=True):
    since: Count | None = None  # None: from now on


class ExportQuery(Document, frozen=True):
    since: Count = 0
    redact: bool = False


@ROUTES.add("GET", "/v1/audit/head", Head, needs="auditor")
async def _head(call: Call) -> web.Response:
    """Read the newest sequence and its running hash."""
    return reply(call.gateway.log.fold.chain.head)


@ROUTES.add("GET", "/v1/audit/export", _JSON_LINES, query=ExportQuery, needs="auditor")
async def _export(call: Call) -> web.StreamResponse:
    """Export the log, a record a line."""
    log, query = call.gateway.log, call.query(ExportQuery)
    check_not_past_end(log, query.since)
    start = await log.head_before(query.since)
    await _check_not_purged(log, start.sequence)
    return await _stream(call, _JSON_LINES, _export_lines(log, query, start))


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
    await _check_not_purged(log, after)
    return await _stream(call, _EVENT_STREAM, _event_messages(call, after))


def check_not_past_end(log: Log, sequence: int) -> None:
    if sequence > log.fold.sequence:
        raise RefusedError("past_the_end", f"the log ends at record {log.fold.sequence}, before {sequence}")


async def _check_not_purged(log: Log, after: int) -> None:
    if after < (earliest := await log.earliest_readable()):
        raise RefusedError(
            "archived",
            f"records up to {earliest} are purged, and this gateway has no archive that holds them; "
            "read the region's archive folder",
        )


async def _stream(call: Call, content_type: str, chunks: AsyncGenerator[bytes, None]) -> web.StreamResponse:
    request, streams = call.request, call.request.app[OPEN_STREAMS]
    if len(streams) >= _MAX_STREAMS - (0 if call.reader.sees_all else _STREAMS_RESERVED):
        raise UnavailableError(f"{len(streams)} clients are reading the log already; try again shortly")
    response = web.StreamResponse(headers={"Content-Type": content_type, "Cache-Control": "no-store"})
    streams.add(response)
    try:
        await response.prepare(request)
        async with contextlib.aclosing(chunks):
            async for chunk in chunks:
                await response.write(chunk)
    except (UnavailableError, GatewayError, BrokenLogError, ConnectionError):
        # The status has been sent. A broken connection is the only way left to signal the failure.
        if request.transport:
            request.transport.abort()
    finally:
        streams.remove(response)
    return response


async def _export_lines(log: Log, query: ExportQuery, start: Head) -> AsyncGenerator[bytes, None]:
    """Yields the export. It hashes the stored records again, and fails unless they give the live head."""
    end, chain = log.fold.chain.head, Chain(start)
    if query.since == end.sequence:
        return
    async with contextlib.aclosing(log.read_after(start.sequence)) as batches:
        async for entries in batches:
            lines = []
            for entry in entries[: end.sequence - chain.sequence]:
                extent = Extent(chain.head.hash, end.sequence) if chain.sequence == query.since else None
                chain.extend(entry)
                if entry.sequence > query.since:
                    lines.append(write_line(entry, chain.head.hash, extent, redact=query.redact))
            if chain.sequence == end.sequence and chain.head != end:
                raise BrokenLogError(end.sequence, "it, or a record before it, changed since it was applied")
            yield b"".join(lines)
            if chain.sequence == end.sequence:
                return


async def _event_messages(call: Call, after: int) -> AsyncGenerator[bytes, None]:
    log = call.gateway.log
    yield _KEEP_ALIVE  # some proxies hold the headers back until there is a body
    async with contextlib.aclosing(log.read_after(after)) as batches:
        async for entries in batches:
            if not (entries and call.reader.sees_all):  # a member may get nothing from a whole batch
                yield _KEEP_ALIVE
            for entry in entries:
                if events := visible_events(call.gateway.state, _public_events(log, entry), call.reader):
                    data = msgspec.json.encode({"sequence": entry.sequence, "events": events})
                    yield b"id: %d\ndata: %b\n\n" % (entry.sequence, data)


def _public_events(log: Log, entry: Entry) -> Sequence[Decision | Observation]:
    if entry.holds_decisions:
        return decode_public_body(decode_record(entry.data)).events
    if entry.sequence in log.fold.repeated.latest or entry.sequence in log.fold.set_aside.latest:
        return ()
    try:
        return decode_batch(entry).events
    except ValueError:
        return ()
