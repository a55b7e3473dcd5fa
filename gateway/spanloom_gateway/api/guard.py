"""What stands between a request and its handler: who asks, whether they may, and what they are shown."""

import asyncio
import contextlib

import msgspec
from aiohttp import web

from spanloom_gateway.api.auth.authentication import AccessConfig, Doorkeeper
from spanloom_gateway.api.callers import Caller, UnauthorizedError
from spanloom_gateway.api.calls import ANSWER, Call, Route
from spanloom_gateway.api.rates import Rates
from spanloom_gateway.api.sight import has_screen
from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.runtime.gateway import Gateway
from spanloom_gateway.runtime.process.errors import UnavailableError

_ONE_JOB = ("/v1/jobs/{id}", "/v1/slices/{id}")
_EVENTS = "/v1/events"  # a stream that passes each record through `Sight.events`
_RECHECK_EVERY_S = 1.0


class Guard:
    def __init__(self, gateway: Gateway, access: AccessConfig) -> None:
        self._gateway = gateway
        self._doorkeeper = Doorkeeper(gateway, access)
        self._rates = Rates(access.most_requests_per_s)

    async def admit(self, request: web.Request) -> Caller:
        caller = await self._identify(request)
        if not caller.grants:
            raise RefusedError("forbidden", f"none of the groups of {caller.actor} has a role here")
        self._rates.charge(caller)
        await self._gateway.catch_up()  # only now, for it costs the leader a round trip
        self._doorkeeper.recheck(_authorization(request))
        return caller

    async def handle(self, route: Route, call: Call) -> web.StreamResponse:
        _require_role(route, call.caller)
        if route.path.startswith(_ONE_JOB):
            call.sight.require_job(call.request.match_info["id"], to_act=route.needs == "member")
        if isinstance(route.gives, str):
            return await self._stream(route, call)
        response = await route.handler(call)
        if not call.caller.sees_all:
            assert isinstance(response, web.Response), "a struct is sent by `reply`"
            response.body = msgspec.json.encode(call.sight.screen(response[ANSWER]))
        return response

    async def _identify(self, request: web.Request) -> Caller:
        return await self._doorkeeper.identify(_authorization(request))

    async def _stream(self, route: Route, call: Call) -> web.StreamResponse:
        watcher = asyncio.create_task(self._cut_when_token_lapses(call.request))
        try:
            return await route.handler(call)
        finally:
            watcher.cancel()

    async def _cut_when_token_lapses(self, request: web.Request) -> None:
        with contextlib.suppress(UnauthorizedError, UnavailableError):
            while True:
                await asyncio.sleep(_RECHECK_EVERY_S)
                await self._identify(request)
        if request.transport:
            request.transport.abort()


def _authorization(request: web.Request) -> str:
    return request.headers.get("Authorization", "")


def _require_role(route: Route, caller: Caller) -> None:
    if not caller.has(route.needs):
        raise RefusedError("forbidden", f"{route.method} {route.path} needs the role {route.needs}")
    # Bytes cannot be screened, so a member gets only those that are one job's own.
    if isinstance(route.gives, str):
        is_safe = route.path.startswith(_ONE_JOB) or route.path == _EVENTS
    else:
        is_safe = has_screen(route.gives)
    if not (caller.sees_all or is_safe):
        raise RefusedError("forbidden", f"{route.method} {route.path} would show other tenants")
