"""What every request passes through: authentication, the limits, tracing and the route's access rules."""

import asyncio
import contextlib
from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler
from opentelemetry import trace

from spanloom_gateway.api.auth.authentication import ANONYMOUS, AccessConfig, Authenticator
from spanloom_gateway.api.auth.authorization import Caller, UnauthorizedError
from spanloom_gateway.api.auth.limits import Limits, Meter
from spanloom_gateway.api.http.problems import MAX_BODY_BYTES, problem_for
from spanloom_gateway.api.http.routing import Call, Route, needs_token
from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.runtime.gateway import Gateway
from spanloom_gateway.runtime.process.errors import UnavailableError
from spanloom_schemas.wire.tracing import NO_TRACER, extract_context

_CALL = web.RequestKey("call", Call)
# What an open request costs before its handler runs: the time to parse its head, and its buffers.
_REQUEST_S = 30e-6
_REQUEST_BYTES = 64 * 1024
_RECHECK_EVERY_S = 1.0


class Middleware:
    def __init__(self, gateway: Gateway, access: AccessConfig) -> None:
        self._gateway = gateway
        self._authenticator = Authenticator(gateway, access)
        self._limits = Limits(access.max_requests_per_s)

    @web.middleware
    async def admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Answers a request at its caller's expense, with a problem if it fails or has no route."""
        meter = Meter()
        return await meter.run(self._answer(request, handler, meter))

    async def _answer(self, request: web.Request, handler: Handler, meter: Meter) -> web.StreamResponse:
        try:
            call = Call(self._gateway, request, await self._identify(request, meter), meter)
            with meter.holding(_REQUEST_BYTES + _body_bytes(request)):
                await self._wait_for_turn(call)
                request[_CALL] = call
                response = await handler(request)
        except Exception as error:
            request.pop(_CALL, None)
            response = _problem(request, error)
        if meter.allowances and isinstance(response, web.Response) and isinstance(response.body, bytes):
            # Sent from here, so that an answer counts until the client has read it.
            with meter.holding(len(response.body)), contextlib.suppress(ConnectionError):
                await response.prepare(request)
                await response.write_eof()
        return response

    async def serve(self, route: Route, request: web.Request) -> web.StreamResponse:
        """Runs a route's handler for an admitted request, in a span if it is traced."""
        call = request.pop(_CALL)  # it refers to the request
        if not needs_token(route.path):
            return await route.handler(call)  # probes come every few seconds, and would bury the traces
        handling = self._gateway.log.between_records(self._handle(route, call))
        if self._gateway.tracer is NO_TRACER and "traceparent" not in request.headers:
            return await handling
        with _request_span(route, call) as span:
            try:
                response = await handling
            except Exception as error:
                response = _problem(request, error)
            span.set_attribute("http.response.status_code", response.status)
            if response.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
                span.set_status(trace.StatusCode.ERROR)
            return response

    async def _identify(self, request: web.Request, meter: Meter) -> Caller:
        """Returns the caller, and gives the meter its allowances."""
        if not needs_token(request.path):
            # One for each route, so that a flood of another does not hold up a probe.
            resource = request.match_info.route.resource
            meter.allowances = [self._limits.named(resource.canonical if resource else "no route")]
            return ANONYMOUS
        try:
            caller = await self._authenticator.identify(_authorization(request))
            if not caller.grants:
                raise RefusedError("forbidden", f"none of the groups of {caller.actor} has a role here")
        except (UnauthorizedError, RefusedError):
            meter.allowances = [self._limits.named("no valid token")]
            await meter.enter(_REQUEST_S)
            raise
        meter.allowances = self._limits.of_caller(caller)
        return caller

    async def _wait_for_turn(self, call: Call) -> None:
        """Raises RateLimitedError only after the wait, so that a flood of refusals is paced too."""
        meter = call.meter
        await meter.enter(_REQUEST_S)
        if call.caller is not ANONYMOUS:
            meter.check_memory()
            meter.count_request()
            await self._gateway.catch_up()  # after the checks, since it costs the leader a round trip
            await meter.pace()
            self._authenticator.recheck(_authorization(call.request))

    async def _handle(self, route: Route, call: Call) -> web.StreamResponse:
        self._gateway.require_serving()
        _authorize(route, call)
        if not isinstance(route.response, str):
            return await route.handler(call)
        watcher = asyncio.create_task(self._disconnect_when_token_lapses(call.request))  # it may stream
        try:
            return await route.handler(call)
        finally:
            watcher.cancel()

    async def _disconnect_when_token_lapses(self, request: web.Request) -> None:
        with contextlib.suppress(UnauthorizedError, UnavailableError):
            while True:
                await asyncio.sleep(_RECHECK_EVERY_S)
                await self._authenticator.identify(_authorization(request))
        if request.transport:
            request.transport.abort()


def _problem(request: web.Request, error: Exception) -> web.Response:
    response = problem_for(request, error)
    # The decider's frames refer to its refusal. That cycle would keep the request's body in memory.
    error.__traceback__ = error.__context__ = None
    return response


def _body_bytes(request: web.Request) -> int:
    """Returns the most that the request's body can take in memory."""
    length = request.content_length
    if length is None or "Content-Encoding" in request.headers:
        return MAX_BODY_BYTES if request.body_exists else 0
    return min(length, MAX_BODY_BYTES)


def _authorization(request: web.Request) -> str:
    return request.headers.get("Authorization", "")


def _authorize(route: Route, call: Call) -> None:
    """Refuses a caller that lacks the route's role, or that may not reach the job whose id is in the path."""
    if not call.caller.has(route.needs):
        raise RefusedError("forbidden", f"{route.method} {route.path} needs the role {route.needs}")
    if not (route.filtered or call.reader.sees_all):
        raise RefusedError("forbidden", f"{route.method} {route.path} would show other tenants")
    if "id" in call.request.match_info:
        call.caller.require_job(call.gateway.state, call.job_id, to_act=route.needs == "member")


def _request_span(route: Route, call: Call) -> contextlib.AbstractContextManager[trace.Span]:
    """Starts a span in the caller's trace, linked to the trace of the job that the request is about."""
    headers = call.request.headers
    job_trace = call.gateway.log.fold.traces.get(call.request.match_info.get("id", ""))
    job_span = trace.get_current_span(extract_context(job_trace)) if job_trace else None
    return call.gateway.tracer.start_as_current_span(
        f"{route.method} {route.path}",
        extract_context({name: headers[name] for name in ("traceparent", "tracestate") if name in headers}),
        trace.SpanKind.SERVER,
        {"http.request.method": route.method, "http.route": route.path, "spanloom.actor": call.actor},
        [trace.Link(job_span.get_span_context())] if job_span else [],
    )
