"""The console's routes: its files, which need no token, and views of every GPU and job, now or earlier."""

import asyncio
import contextlib
import hashlib
from functools import cache, partial
from http import HTTPStatus
from importlib.resources import files

from aiohttp import web
from msgspec.structs import replace

from spanloom_gateway.api.console import pages
from spanloom_gateway.api.http.routing import Call, RouteTable, reply
from spanloom_gateway.api.routes.as_of import AsOf, is_now, query_as_of, query_replay
from spanloom_gateway.api.routes.estimates import why_with_estimate, with_estimates
from spanloom_gateway.api.routes.offload import explain_job
from spanloom_gateway.audit.seekable_replay import SeekableReplay
from spanloom_gateway.audit.story import moment_of
from spanloom_gateway.core.queries.console import cluster_map
from spanloom_gateway.core.queries.explain import job_detail
from spanloom_gateway.core.queries.jobs import check_tenant
from spanloom_gateway.core.queries.visibility import Reader
from spanloom_gateway.fold.fold import Fold
from spanloom_schemas.api.console import ClusterMap, HoldingPage, JobDetail, JobStory, Position, Roster
from spanloom_schemas.values import Count

_MAX_WAIT_S = 20  # less than most proxies allow
_CONTENT_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
# With Trusted Types required and no policy allowed, the browser refuses to turn any string into markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # so that an upgraded gateway never meets an old module
}
ROUTES = RouteTable()


class PositionQuery(AsOf, frozen=True):
    after: Count | None = None  # if the log ends at this sequence, wait a while for it to move on


@cache
def _static_files() -> dict[str, bytes]:
    folder = files("spanloom_gateway.api.console") / "static"
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@ROUTES.add("GET", "/", "text/html")
async def _index(call: Call) -> web.Response:
    """The web console."""
    return await _file(call)


@ROUTES.add("GET", "/console/{name}", "*/*")
async def _file(call: Call) -> web.Response:
    """One of the console's files."""
    name = call.request.match_info.get("name", "index.html")
    content_type = _CONTENT_TYPES.get(name.rpartition(".")[2])
    if content_type is None or (body := _static_files().get(name)) is None:
        raise web.HTTPNotFound
    headers = _HEADERS | {"ETag": f'"{hashlib.sha256(body).hexdigest()[:32]}"'}
    if call.request.headers.get("If-None-Match") == headers["ETag"]:
        return web.Response(status=HTTPStatus.NOT_MODIFIED, headers=headers)
    return web.Response(body=body, content_type=content_type, charset="utf-8", headers=headers)


@ROUTES.add("GET", "/v1/position", Position, query=PositionQuery, needs="any", filtered=True)
async def _position(call: Call) -> web.Response:
    """Read the log's sequence and time: now, at a point, or once it has moved on.

    With `after`, it waits up to 20 s for that.
    """
    query, log = call.query(PositionQuery), call.gateway.log
    if query.after == log.fold.sequence:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(log.wait_for_sequence(log.fold.sequence + 1), _MAX_WAIT_S)
        await call.meter.pace()
    return reply(
        _position_of(log.fold) if is_now(call, query) else await query_replay(call, query, _position_then)
    )


def _position_of(fold: Fold) -> Position:
    return Position(fold.sequence, fold.state.now_s)


def _position_then(replay: SeekableReplay) -> Position:
    return _position_of(replay.fold)


@ROUTES.add("GET", "/v1/clusters/{cluster}/map", ClusterMap, query=AsOf, needs="any", filtered=True)
async def _map(call: Call) -> web.Response:
    """Read a cluster's nodes, and their conditions."""
    view = partial(cluster_map, name=call.request.match_info["cluster"])
    return reply(await query_as_of(call, call.query(AsOf), view))


@ROUTES.add("GET", "/v1/holdings", HoldingPage, query=pages.HoldingsQuery, needs="any", filtered=True)
async def _holdings(call: Call) -> web.Response:
    """List who holds which GPUs."""
    query = call.query(pages.HoldingsQuery)
    return reply(await query_as_of(call, query, partial(pages.holdings_page, query, reader=call.reader)))


@ROUTES.add("GET", "/v1/roster", Roster, query=pages.SummaryQuery, needs="any", filtered=True)
async def _summaries(call: Call) -> web.Response:
    """List jobs in brief."""
    query = call.query(pages.SummaryQuery)
    is_live = is_now(call, query)
    if query.tenant and is_live:  # at an earlier point, the tenant may not have existed yet
        call.caller.require_listable(query.tenant)
        check_tenant(call.gateway.state, query.tenant, call.reader)
    page = await query_as_of(call, query, partial(pages.summary_page, query, reader=call.reader))
    return reply(replace(page, jobs=await with_estimates(call, page.jobs)) if is_live else page)


@ROUTES.add("GET", "/v1/jobs/{id}/detail", JobDetail, query=AsOf, needs="any", filtered=True)
async def _detail(call: Call) -> web.Response:
    """Explain a job, with its parallel sizes."""
    point = call.query(AsOf)
    if is_now(call, point):
        detail = await explain_job(call, job_detail)
        return reply(replace(detail, why=await why_with_estimate(call, detail.why)))
    return reply(await query_as_of(call, point, partial(job_detail, job_id=call.job_id, reader=call.reader)))


@ROUTES.add("GET", "/v1/jobs/{id}/story", JobStory, query=AsOf, needs="any", filtered=True)
async def _story(call: Call) -> web.Response:
    """Tell what the log says of a job."""
    return reply(await query_replay(call, call.query(AsOf), partial(_story_of, call.job_id, call.reader)))


def _story_of(job_id: str, reader: Reader, replay: SeekableReplay) -> JobStory:
    state = replay.fold.state
    job = state.job(job_id)
    return JobStory([moment_of(state, job, entry, reader) for entry in replay.stories.get(job.id, [])])
