"""The routes that say what a change would stop. Each plays it out in a fork, so nothing changes."""

import time

from aiohttp import web

from spanloom_gateway.api.http.routing import Call, RouteTable, reply
from spanloom_gateway.api.routes.offload import answer_in_fork
from spanloom_gateway.core.commands import Cancel, Change, Drain
from spanloom_gateway.core.queries.prices import play_out
from spanloom_schemas.api.prices import JobAction, Price
from spanloom_schemas.api.region import DrainChange

ROUTES = RouteTable()


@ROUTES.add("POST", "/v1/jobs/{id}/prices", Price, body=JobAction, needs="member", filtered=True)
async def _price_action(call: Call) -> web.Response:
    """Say what cancelling or changing a job would stop. Changes nothing."""
    change = (await call.body(JobAction)).change
    return await _price(
        call, Cancel(call.actor, call.job_id) if change is None else Change(call.actor, call.job_id, change)
    )


@ROUTES.add("POST", "/v1/clusters/{cluster}/drain/prices", Price, body=DrainChange)
async def _price_drain(call: Call) -> web.Response:
    """Say what draining or undraining would stop. Changes nothing."""
    cluster, change = call.request.match_info["cluster"], await call.body(DrainChange)
    return await _price(
        call, Drain(call.actor, cluster, change.drained, change.domain or (), change.nodes or ())
    )


async def _price(call: Call, command: Cancel | Change | Drain) -> web.Response:
    return reply(await answer_in_fork(call, lambda state: play_out(state, command, time.time(), call.reader)))
