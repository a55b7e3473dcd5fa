"""The route for GPU time over a period."""

import time
from functools import partial

from aiohttp import web

from spanloom_gateway.api.http.routing import Call, RouteTable, reply
from spanloom_gateway.api.routes.as_of import AsOf, is_now, query_as_of
from spanloom_gateway.api.routes.offload import answer
from spanloom_gateway.core.queries.goodput import goodput_history
from spanloom_schemas.api.gpu_time import GoodputHistory
from spanloom_schemas.log.gpu_time import Period

ROUTES = RouteTable()


class HistoryQuery(AsOf, frozen=True):
    period: Period | None = None  # None: the shortest that reaches back to the region's beginning
    tenant: str | None = None


@ROUTES.add("GET", "/v1/gpu-time/history", GoodputHistory, query=HistoryQuery, needs="any", filtered=True)
async def _history(call: Call) -> web.Response:
    """Read where GPU time went in the last hour, day or month, with the largest losses."""
    query = call.query(HistoryQuery)
    call.caller.require_listable(query.tenant)
    view = partial(goodput_history, period=query.period, tenant=query.tenant, reader=call.reader)
    if is_now(call, query):
        return reply(await answer(call, partial(view, now_s=time.time())))
    return reply(await query_as_of(call, query, view))
