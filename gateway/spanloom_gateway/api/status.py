"""The routes about the region and the gateway itself."""

from aiohttp import web

from spanloom_gateway.api.calls import Call, Route, reply
from spanloom_gateway.api.console import files
from spanloom_gateway.api.console.as_of import AsOf, read
from spanloom_gateway.core.queries.region import region_view
from spanloom_gateway.core.queries.tenants import tenant_tree
from spanloom_schemas.api.region import RegionView, TenantTree


async def _region(call: Call) -> web.Response:
    return reply(await read(call, call.query(AsOf), region_view))


async def _tenants(call: Call) -> web.Response:
    return reply(await read(call, call.query(AsOf), tenant_tree))


async def _health(call: Call) -> web.Response:
    return web.Response(text="ok\n")


async def _readiness(call: Call) -> web.Response:
    call.gateway.require_ready()
    return web.Response(text="ok\n")


ROUTES = (
    Route(
        "GET",
        "/v1/region",
        _region,
        "Read the clusters and the spine, with use and health.",
        RegionView,
        query=AsOf,
        needs="any",
    ),
    Route(
        "GET",
        "/v1/tenants",
        _tenants,
        "Read the tenant tree, with its shares.",
        TenantTree,
        query=AsOf,
        needs="any",
    ),
    Route("GET", "/healthz", _health, "Answers while the process runs.", "text/plain"),
    Route("GET", "/readyz", _readiness, "Answers 200 while the gateway can take changes.", "text/plain"),
    *files.ROUTES,
)
