"""The web application: the route table, and what every request passes through."""

import asyncio
import functools
from contextlib import AbstractContextManager
from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler
from opentelemetry import trace

from spanloom_gateway.api import (
    configuration,
    drains,
    failover,
    health,
    history,
    jobs,
    monitoring,
    services,
    slices,
    status,
    tokens,
)
from spanloom_gateway.api.auth.authentication import ANONYMOUS, AccessConfig, needs_token
from spanloom_gateway.api.callers import Caller
from spanloom_gateway.api.calls import JSON, Call, Route
from spanloom_gateway.api.console import as_of
from spanloom_gateway.api.console import routes as console
from spanloom_gateway.api.guard import Guard
from spanloom_gateway.api.openapi import describe
from spanloom_gateway.api.problems import MAX_BODY_BYTES, problem_for
from spanloom_gateway.api.routes import offload
from spanloom_gateway.runtime.gateway import Gateway
from spanloom_schemas.wire.tracing import NO_TRACER, extract_context

_CALLER = web.RequestKey("caller", Caller)


@functools.cache
def _description() -> bytes:
    return describe(_ROUTES)


async def _openapi(call: Call) -> web.Response:
    return web.Response(body=_description(), content_type=JSON)


_ROUTES: tuple[Route, ...] = (
    *jobs.ROUTES,
    *services.ROUTES,
    *slices.ROUTES,
    *monitoring.ROUTES,
    *history.ROUTES,
    *status.ROUTES,
    *configuration.ROUTES,
    *drains.ROUTES,
    *health.ROUTES,
    *failover.ROUTES,
    *tokens.ROUTES,
    *console.ROUTES,
    Route("GET", "/openapi.json", _openapi, "This description.", JSON),
)


def make_app(gateway: Gateway, access: AccessConfig) -> web.Application:
    guard = Guard(gateway, access)

    @web.middleware
    async def admit(request: web.Request, handler: Handler) -> web.StreamResponse:
        """Also sees requests that match no route, so that even those need a token and get a problem."""
        try:
            request[_CALLER] = await guard.admit(request) if needs_token(request.path) else ANONYMOUS
            return await handler(request)
        except Exception as error:
            return problem_for(request, error)

    app = web.Application(middlewares=[admit], client_max_size=MAX_BODY_BYTES)
    app[history.OPEN_STREAMS] = set()
    app[offload.FORKING] = asyncio.Lock()
    app.cleanup_ctx.append(functools.partial(as_of.keep_replayer, gateway.log))
    for route in _ROUTES:
        serve = functools.partial(_serve, gateway, guard, route)
        app.router.add_route(route.method, route.path, serve)
        if not needs_token(route.path):
            app.router.add_head(route.path, serve)  # some load balancers probe with it
    return app


async def _serve(gateway: Gateway, guard: Guard, route: Route, request: web.Request) -> web.StreamResponse:
    call = Call(gateway, request, request[_CALLER])
    if not needs_token(route.path):
        return await route.handler(call)  # probes come every few seconds, and would bury the traces
    if gateway.tracer is NO_TRACER and "traceparent" not in request.headers:
        return await _handle(guard, route, call)
    with _request_span(route, call) as span:
        try:
            response = await _handle(guard, route, call)
        except Exception as error:
            response = problem_for(request, error)
        span.set_attribute("http.response.status_code", response.status)
        if response.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            span.set_status(trace.StatusCode.ERROR)
        return response


async def _handle(guard: Guard, route: Route, call: Call) -> web.StreamResponse:
    call.gateway.require_serving()
    return await guard.handle(route, call)


def _request_span(route: Route, call: Call) -> AbstractContextManager[trace.Span]:
    """Continues the caller's trace. A request about one job is linked to that job's."""
    headers = call.request.headers
    job_trace = call.gateway.log.fold.traces.get(call.request.match_info.get("id", ""))
    links = (
        [trace.Link(trace.get_current_span(extract_context(job_trace)).get_span_context())]
        if job_trace
        else []
    )
    return call.gateway.tracer.start_as_current_span(
        f"{route.method} {route.path}",
        extract_context({name: headers[name] for name in ("traceparent", "tracestate") if name in headers}),
        trace.SpanKind.SERVER,
        {"http.request.method": route.method, "http.route": route.path, "spanloom.actor": call.actor},
        links,
    )
