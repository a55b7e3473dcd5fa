"""Starts a gateway, and serves its routes."""

import asyncio
import functools
import ssl

from aiohttp import web
from msgspec import Struct

from spanloom_gateway.api.auth.authentication import AccessConfig
from spanloom_gateway.api.console import routes as console
from spanloom_gateway.api.http.openapi import describe
from spanloom_gateway.api.http.problems import MAX_BODY_BYTES
from spanloom_gateway.api.http.routing import JSON, Call, Route, needs_token
from spanloom_gateway.api.middleware import Middleware
from spanloom_gateway.api.routes import (
    as_of,
    calendar,
    estimates,
    events,
    gateways,
    goodput,
    jobs,
    log,
    offload,
    prices,
    region,
    sessions,
    slices,
    tokens,
    workers,
)
from spanloom_gateway.core import faults
from spanloom_gateway.runtime.config.changes import LocalEdges
from spanloom_gateway.runtime.config.region_file import RegionFile
from spanloom_gateway.runtime.gateway import Gateway
from spanloom_gateway.runtime.job_faults import JobFaults
from spanloom_gateway.runtime.log.live import Retention
from spanloom_gateway.runtime.process.errors import GatewayError
from spanloom_gateway.runtime.process.tasks import run_until_first_done
from spanloom_schemas.spec.region import RegionConfig
from spanloom_schemas.spec.webhooks import Webhook
from spanloom_schemas.wire.fabric_driver import DriverAddress
from spanloom_schemas.wire.tracing import open_tracer

_SHUTDOWN_GRACE_S = 0.2  # before the responses that still stream are cut off
_MAX_HEADER_BYTES = 64 * 1024  # an OIDC token with 200 groups passes aiohttp's default of 8 KiB


class GatewaySettings(Struct, frozen=True, kw_only=True):
    """What one gateway process is started with."""

    nats_url: str
    config: RegionConfig
    config_written_s: float = 0  # when its file was last changed
    host: str
    port: int
    access: AccessConfig
    tls: ssl.SSLContext | None = None
    retention: Retention = Retention()
    replicas: int = 1
    wait_for_edges: bool = False  # it is ready only once every cluster has reported
    local_edges: LocalEdges | None = None
    fabric_driver: DriverAddress | None = None
    webhooks: tuple[Webhook, ...] = ()


@functools.cache
def _openapi_document() -> bytes:
    return describe(ROUTES)


async def _openapi(call: Call) -> web.Response:
    """This description."""
    return web.Response(body=_openapi_document(), content_type=JSON)


ROUTES: tuple[Route, ...] = (
    *jobs.ROUTES,
    *workers.ROUTES,
    *sessions.ROUTES,
    *slices.ROUTES,
    *region.ROUTES,
    *goodput.ROUTES,
    *prices.ROUTES,
    *log.ROUTES,
    *events.ROUTES,
    *gateways.ROUTES,
    *calendar.ROUTES,
    *tokens.ROUTES,
    *console.ROUTES,
    Route("GET", "/openapi.json", _openapi, JSON),
)


async def run_gateway(settings: GatewaySettings) -> None:
    """Runs until cancelled. Raises GatewayError if it cannot start, or cannot go on."""
    access, local_edges = settings.access, settings.local_edges
    if not access.admin_token or access.admin_token != access.admin_token.strip():
        raise GatewayError("the token is empty, or begins or ends with white space")
    with open_tracer("spanloom-gateway") as tracer:
        file = RegionFile(settings.config, settings.config_written_s, is_local=local_edges is not None)
        gateway = Gateway(
            file,
            settings.retention,
            tracer,
            local_edges,
            wait_for_edges=settings.wait_for_edges,
            fabric_driver=settings.fabric_driver,
            webhooks=settings.webhooks,
        )
        job_faults = JobFaults(gateway)
        runner = web.AppRunner(
            _make_app(gateway, access),
            access_log=None,
            max_field_size=_MAX_HEADER_BYTES,
            handler_cancellation=True,
            shutdown_timeout=_SHUTDOWN_GRACE_S,
        )
        await runner.setup()
        try:
            with faults.reported_to(job_faults.handle):
                # The port comes first: a second gateway that cannot serve must not come to lead.
                await _listen(runner, settings.host, settings.port, settings.tls)
                await run_until_first_done(
                    gateway.run(settings.nats_url, settings.replicas), job_faults.run()
                )
        finally:
            await runner.cleanup()


def _make_app(gateway: Gateway, access: AccessConfig) -> web.Application:
    middleware = Middleware(gateway, access)
    app = web.Application(middlewares=[middleware.admit], client_max_size=MAX_BODY_BYTES)
    app[offload.FORK_LOCK] = asyncio.Lock()
    app[estimates.FORECASTER] = estimates.Forecaster()
    app.cleanup_ctx.append(functools.partial(as_of.replayer_context, gateway.log))
    app.cleanup_ctx.append(functools.partial(events.recent_entries_context, gateway.log))
    for route in ROUTES:
        serve = functools.partial(middleware.serve, route)
        app.router.add_route(route.method, route.path, serve)
        if not needs_token(route.path):
            app.router.add_head(route.path, serve)  # some load balancers probe with it
    return app


async def _listen(runner: web.AppRunner, host: str, port: int, tls: ssl.SSLContext | None) -> None:
    try:
        await web.TCPSite(runner, host, port, ssl_context=tls, backlog=1024).start()
    except OSError as error:
        raise GatewayError(f"cannot listen on {host}:{port}: {error.strerror or error}") from None
