"""The routes about services. One is submitted, changed and cancelled as any job is."""

from aiohttp import web

from spanloom_gateway.api.calls import Call, Route, reply
from spanloom_gateway.core.queries.services import endpoints
from spanloom_schemas.api.jobs import Endpoints


async def _endpoints(call: Call) -> web.Response:
    return reply(endpoints(call.gateway.state, call.request.match_info["id"]))


ROUTES = (
    Route(
        "GET",
        "/v1/jobs/{id}/endpoints",
        _endpoints,
        "List a service's ready replicas.",
        Endpoints,
        needs="any",
    ),
)
