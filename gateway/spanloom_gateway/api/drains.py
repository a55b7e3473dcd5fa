"""The routes about draining."""

from aiohttp import web

from spanloom_gateway.api.calls import Call, Route, reply
from spanloom_gateway.core.commands import Drain
from spanloom_gateway.core.queries.drains import drain_view
from spanloom_schemas.api.region import DrainChange, DrainView

_PATH = "/v1/clusters/{cluster}/drain"


async def _read(call: Call) -> web.Response:
    return reply(drain_view(call.gateway.state, call.request.match_info["cluster"]))


async def _change(call: Call) -> web.Response:
    cluster, change = call.request.match_info["cluster"], await call.body(DrainChange)
    await call.gateway.execute(
        Drain(call.actor, cluster, change.drained, change.domain or (), change.nodes or ())
    )
    return await _read(call)


ROUTES = (
    Route("GET", _PATH, _read, "List drained nodes, and the jobs still on them.", DrainView, needs="any"),
    Route("PATCH", _PATH, _change, "Drain or undrain nodes, a domain or all.", DrainView, body=DrainChange),
)
