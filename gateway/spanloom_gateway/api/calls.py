"""What a handler is given, and how a route describes it."""

from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from spanloom_gateway.api.callers import Caller, Needs
from spanloom_gateway.api.sight import Sight
from spanloom_gateway.runtime.gateway import Gateway
from spanloom_schemas.errors import InputError
from spanloom_schemas.parsing.documents import parse_json

JSON = "application/json"
ANSWER = web.ResponseKey("answer", object)  # the struct in a reply's body

T = TypeVar("T")


class Call(msgspec.Struct, frozen=True):
    gateway: Gateway
    request: web.Request
    caller: Caller

    @property
    def actor(self) -> str:
        return self.caller.actor

    @property
    def sight(self) -> Sight:
        return Sight(self.caller, self.gateway.state)

    async def body(self, type_: type[T]) -> T:
        return parse_json(await self.request.read(), type_)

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


def _convert(text: str | dict[str, str], type_: type[T], place: str) -> T:
    try:
        return msgspec.convert(text, type_, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(str(error).replace("`$.", "`"), place=place) from None


class Route(msgspec.Struct, frozen=True):
    """The router and the OpenAPI description are both made from these."""

    method: str
    path: str
    handler: Callable[[Call], Awaitable[web.StreamResponse]]
    summary: str
    gives: type | str  # a struct, sent as JSON, or else a media type
    status: HTTPStatus = HTTPStatus.OK
    body: type | None = None
    query: type | None = None
    headers: dict[str, Any] = msgspec.field(default_factory=dict)  # their types, by name
    needs: Needs = "admin"  # under /v1; an admin may do all that the other roles may


def reply(value: object, status: HTTPStatus = HTTPStatus.OK) -> web.Response:
    response = web.Response(status=status, body=msgspec.json.encode(value), content_type=JSON)
    response[ANSWER] = value
    return response
