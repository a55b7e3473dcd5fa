"""The routes that export the log and count usage from it, and what they share with the event stream."""

import contextlib
import time
from collections.abc import AsyncGenerator
from typing import cast, get_args

from aiohttp import web

from spanloom_gateway.api.auth.limits import Service
from spanloom_gateway.api.http.routing import JSON, Call, RouteTable, reply
from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.fold.export import Extent, write_line
from spanloom_gateway.runtime.history.usage_process import Question, count_usage
from spanloom_gateway.runtime.log.live import Log
from spanloom_gateway.runtime.process.errors import GatewayError, UnavailableError
from spanloom_schemas.api.usage import UsageKey, UsageTable
from spanloom_schemas.errors import InputError, describe_unknown
from spanloom_schemas.log.chain import BrokenLogError, Chain, Head
from spanloom_schemas.values import Amount, Count, Document

_JSON_LINES = "application/x-ndjson"
_USAGE = Service("usage", places=1)
ROUTES = RouteTable()


class ExportQuery(Document, frozen=True):
    since: Count = 0
    redact: bool = False


class UsageQuery(Document, frozen=True):
    by: str = ""  # keys, with commas between them
    from_s: Amount = 0
    to_s: Amount | None = None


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
    await check_not_purged(log, start.sequence)
    return await stream(call, _JSON_LINES, _export_lines(call, query, start))


@ROUTES.add("GET", "/v1/audit/usage", UsageTable, query=UsageQuery, needs="auditor")
async def _usage(call: Call) -> web.Response:
    """Count GPU-hours, by any of tenant, user, job, cluster, model and day.

    Each request replays the whole log.
    """
    log, query = call.gateway.log, call.query(UsageQuery)
    keys = tuple(dict.fromkeys(query.by.split(","))) if query.by else ()
    for key in keys:
        if key not in get_args(UsageKey):
            raise InputError(describe_unknown("key", key, get_args(UsageKey)), place="by")
    if query.to_s is not None and query.to_s < query.from_s:
        raise InputError("`to_s` is before `from_s`", place="query")
    await check_not_purged(log, 0)
    async with call.meter.queued_for(_USAGE):
        to_s = time.time() if query.to_s is None else min(query.to_s, time.time())
        question = Question(cast("tuple[UsageKey, ...]", keys), query.from_s, to_s)
        async with contextlib.aclosing(_export_lines(call, ExportQuery(), await log.head_before(0))) as lines:
            return web.Response(body=await count_usage(question, lines), content_type=JSON)


def check_not_past_end(log: Log, sequence: int) -> None:
    if sequence > log.fold.sequence:
        raise RefusedError("past_the_end", f"the log ends at record {log.fold.sequence}, before {sequence}")


async def check_not_purged(log: Log, after: int) -> None:
    if after < (earliest := await log.earliest_readable()):
        raise RefusedError(
            "archived",
            f"records up to {earliest} are purged, and this gateway has no archive that holds them; "
            "read the region's archive folder",
        )


async def stream(call: Call, content_type: str, chunks: AsyncGenerator[bytes, None]) -> web.StreamResponse:
    """Sends the chunks at the client's pace. Raises RateLimitedError if the caller has too many streams."""
    response = web.StreamResponse(headers={"Content-Type": content_type, "Cache-Control": "no-store"})
    with call.meter.streaming():
        try:
            await response.prepare(call.request)
            async with contextlib.aclosing(chunks):
                async for chunk in chunks:
                    with call.meter.holding(len(chunk)):
                        await response.write(chunk)
                    del chunk  # the next may be long in coming
        except (UnavailableError, GatewayError, BrokenLogError, RefusedError, ConnectionError):
            # The status has been sent. A broken connection is the only way left to signal the failure.
            if call.request.transport:
                call.request.transport.abort()
    return response


async def _export_lines(call: Call, query: ExportQuery, start: Head) -> AsyncGenerator[bytes, None]:
    """Yields the export. It hashes the stored records again, and fails unless they give the live head."""
    log = call.gateway.log
    end, chain = log.fold.chain.head, Chain(start)
    if query.since == end.sequence:
        return
    async with contextlib.aclosing(log.read_after(start.sequence)) as batches:
        async for entries in batches:
            lines = []
            for entry in entries[: end.sequence - chain.sequence]:
                await call.meter.pace()
                extent = Extent(chain.head.hash, end.sequence) if chain.sequence == query.since else None
                chain.extend(entry)
                if entry.sequence > query.since:
                    lines.append(write_line(entry, chain.head.hash, extent, redact=query.redact))
            if chain.sequence == end.sequence and chain.head != end:
                raise BrokenLogError(end.sequence, "it, or a record before it, changed since it was applied")
            yield b"".join(lines)
            if chain.sequence == end.sequence:
                return
