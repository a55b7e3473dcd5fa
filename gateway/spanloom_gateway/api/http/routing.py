"""A route, the call that its handler is given, and the reply that it returns."""

from collections.abc import Awaitable, Callable
from functools import cache
from http import HTTPStatus
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from spanloom_gateway.api.auth.authorization import Caller, Needs
from spanloom_gateway.api.auth.limits import Meter
from spanloom_gateway.core.queries.visibility import Reader
from spanloom_gateway.runtime.gateway import Gateway
from spanloom_schemas.errors import InputError
from spanloom_schemas.parsing.documents import parse_json

JSON = "application/json"

T = TypeVar("T")


class Call(msgspec.Struct, frozen=True):
    """A request from a known caller. Its methods that parse raise InputError."""

    gateway: Gateway
    request: web.Request
    caller: Caller
    meter: Meter

    @property
    def actor(self) -> str:
        return self.caller.actor

    @property
    def reader(self) -> Reader:
        return self.caller.reader

    @property
    def job_id(self) -> str:
        return self.request.match_info["id"]

    async def body(self, type_: type[T]) -> T:
        data = await self.request.read()
        await self.meter.pace()  # many bodies can be made to end at once
        return parse_json(data, type_)

    def query(self, type_: type[T]) -> T:
        query = self.request.query
        for key in query:
            if len(query.getall(key)) > 1:
                raise InputError(f"`{key}` is given twice", place="query")
        # A blank value stands for none, as a form sends it.
        return _convert({key: value for key, value in query.items() if value}, type_, "query")

    def header(self, name: str, type_: Any) -> Any:
        value = self.request.headers.get(name)
        return None if value is None else _convert(value, type_, name)


@cache
def _decoder(type_: Any) -> msgspec.json.Decoder[Any]:
    """Returns a decoder that is kept, since `msgspec.convert` would work the type out on every call."""
    return msgspec.json.Decoder(type_, strict=False)


def _convert(text: str | dict[str, str], type_: type[T], place: str) -> T:
    try:
        return _decoder(type_).decode(msgspec.json.encode(text))  # type: ignore[arg-type, no-any-return]
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(str(error).replace("`$.", "`"), place=place) from None


Handler = Callable[[Call], Awaitable[web.StreamResponse]]
H = TypeVar("H", bound=Handler)


class Route(msgspec.Struct, frozen=True):
    """One method and path. The router and the OpenAPI document are both made from routes."""

    method: str
    path: str
    handler: Handler
    response: type | str  # a struct, sent as JSON, or else a media type
    status: HTTPStatus = HTTPStatus.OK
    body: type | None = None
    query: type | None = None
    headers: dict[str, Any] = msgspec.field(default_factory=dict)  # their types, by name
    needs: Needs = "admin"  # under /v1; an admin may do all that the other roles may
    # Members are refused unless this is set. It promises that the handler passes `call.reader` to its
    # queries, or that the response can name no other tenant.
    filtered: bool = False


class RouteTable(list[Route]):
    def add(self, method: str, path: str, response: type | str, **rest: Any) -> Callable[[H], H]:
        """Returns a decorator that routes to a handler. The handler's docstring is the OpenAPI summary."""

        def register(handler: H) -> H:
            self.append(Route(method, path, handler, response, **rest))
            return handler

        return register


def reply(value: object, status: HTTPStatus = HTTPStatus.OK) -> web.Response:
    return web.Response(status=status, body=msgspec.json.encode(value), content_type=JSON)


def needs_token(path: str) -> bool:
    return path == "/v1" or path.startswith("/v1/")
