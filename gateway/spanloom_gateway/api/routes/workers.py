"""The routes that reach a job's workers through their edge."""

from aiohttp import web

from spanloom_gateway.api.auth.limits import Service
from spanloom_gateway.api.http.routing import Call, RouteTable, reply
from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.core.queries.jobs import find_worker
from spanloom_schemas.api.workers import Output
from spanloom_schemas.values import Count, Document, PositiveCount
from spanloom_schemas.wire.assignments import LogRequest

_WORKER_LOGS = Service("worker logs", places=4)  # an edge reads 16 at once
_BYTES = "application/octet-stream"
ROUTES = RouteTable()


class LogsQuery(Document, frozen=True):
    worker: Count = 0
    attempt: PositiveCount | None = None  # None: the latest
    offset: Count = 0
    tail: Count | None = None  # begin no earlier than this many lines from the end


@ROUTES.add("GET", "/v1/jobs/{id}/logs", _BYTES, query=LogsQuery, needs="member", filtered=True)
async def _logs(call: Call) -> web.Response:
    """Read a worker's exact bytes from an offset.

    The answer is 404 if they were dropped.
    """
    query = call.query(LogsQuery)
    output = await _read(call, query)
    if query.tail is None and output.offset != query.offset:  # the caller would lose count
        raise RefusedError("not_found", f"older output has been dropped; begin at offset {output.offset}")
    return web.Response(body=output.data, content_type=_BYTES)


@ROUTES.add("GET", "/v1/jobs/{id}/output", Output, query=LogsQuery, needs="member", filtered=True)
async def _output(call: Call) -> web.Response:
    """Read what is kept of a worker's output from an offset, with its times.

    It skips what was dropped.
    """
    return reply(await _read(call, call.query(LogsQuery)))


async def _read(call: Call, query: LogsQuery) -> Output:
    cluster, attempt = find_worker(call.gateway.state, call.job_id, query.worker, query.attempt)
    request = LogRequest(attempt, query.worker, query.offset, query.tail)
    async with call.meter.queued_for(_WORKER_LOGS):
        await call.meter.pace()
        call.meter.check_memory()
        found = await call.gateway.read_worker_log(cluster, request)
    return Output(max(found.offset, query.offset), found.data, found.times)
