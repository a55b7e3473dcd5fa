"""The routes that show every GPU and every job, now or as they were."""

import asyncio
import contextlib
from functools import partial

from aiohttp import web

from spanloom_gateway.api.calls import Call, Route, reply
from spanloom_gateway.api.console import pages
from spanloom_gateway.api.console.as_of import AsOf, is_now, read, replay
from spanloom_gateway.api.routes.offload import explained
from spanloom_gateway.audit.seekable_replay import SeekableReplay
from spanloom_gateway.audit.story import JobStory
from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.core.demand import parallel_sizes
from spanloom_gateway.core.queries import explain
from spanloom_gateway.core.queries.maps import cluster_map
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.fold.fold import Fold
from spanloom_schemas.api.console import ClusterMap, HoldingPage, JobDetail, Position, Roster
from spanloom_schemas.errors import describe_unknown
from spanloom_schemas.values import Count

_MAX_WAIT_S = 20  # less than most proxies allow


class PositionQuery(AsOf, frozen=True):
    after: Count | None = None  # if the log ends at this sequence, wait a while for it to move on


async def _position(call: Call) -> web.Response:
    query, log = call.query(PositionQuery), call.gateway.log
    if query.after == log.fold.sequence:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(log.wait_for_sequence(log.fold.sequence + 1), _MAX_WAIT_S)
    return reply(_position_of(log.fold) if is_now(call, query) else await replay(call, query, _position_then))


def _position_of(fold: Fold) -> Position:
    return Position(fold.sequence, fold.state.now_s)


def _position_then(chronicle: SeekableReplay) -> Position:
    return _position_of(chronicle.fold)


async def _map(call: Call) -> web.Response:
    view = partial(cluster_map, name=call.request.match_info["cluster"])
    return reply(await read(call, call.query(AsOf), view))


async def _holdings(call: Call) -> web.Response:
    query = call.query(pages.HoldingsQuery)
    return reply(await read(call, query, partial(pages.holdings_page, query)))


async def _roster(call: Call) -> web.Response:
    query, subtrees = call.query(pages.SummaryQuery), None if call.caller.sees_all else call.caller.subtrees
    if query.tenant and is_now(call, query):  # earlier, it may not have existed yet
        _check_tenant(call, query.tenant)
    return reply(await read(call, query, partial(pages.summary_page, query, subtrees)))


def _check_tenant(call: Call, tenant: str) -> None:
    if not call.caller.sees_all:
        call.sight.subtrees_under(tenant)
    elif tenant not in (accounts := call.gateway.state.accounts):
        raise RefusedError(
            "unknown_tenant", f"tenant: {describe_unknown('tenant', tenant, filter(None, accounts))}"
        )


async def _detail(call: Call) -> web.Response:
    job_id, point = call.request.match_info["id"], call.query(AsOf)
    if is_now(call, point):
        return reply(await explained(call, job_id, job_detail))
    return reply(await read(call, point, partial(job_detail, job_id=job_id)))


def job_detail(state: RegionState, job_id: str) -> JobDetail:
    why, spec = explain.why(state, job_id), state.job(job_id).spec
    gpus = sum(len(worker.gpus) for worker in why.job.runs[-1].workers) if why.job.runs else spec.gpus
    return JobDetail(why, list(parallel_sizes(spec, gpus)))


async def _story(call: Call) -> web.Response:
    return reply(await replay(call, call.query(AsOf), partial(_story_of, call.request.match_info["id"])))


def _story_of(job_id: str, chronicle: SeekableReplay) -> JobStory:
    return JobStory(chronicle.stories.get(chronicle.fold.state.job(job_id).id, []))


_route = partial(Route, "GET", needs="any")

ROUTES = (
    _route(
        "/v1/position",
        _position,
        "Read the log's sequence and time: now, at a point, or once it has moved on.",
        Position,
        query=PositionQuery,
    ),
    _route(
        "/v1/clusters/{cluster}/map",
        _map,
        "Read a cluster's nodes, and what ails them.",
        ClusterMap,
        query=AsOf,
    ),
    _route("/v1/holdings", _holdings, "List who holds which GPUs.", HoldingPage, query=pages.HoldingsQuery),
    _route("/v1/roster", _roster, "List jobs in brief.", Roster, query=pages.SummaryQuery),
    _route("/v1/jobs/{id}/detail", _detail, "Explain a job, with its parallel sizes.", JobDetail, query=AsOf),
    _route("/v1/jobs/{id}/story", _story, "Tell what the log says of a job.", JobStory, query=AsOf),
)
