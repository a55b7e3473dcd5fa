"""Makes raw calls to the API server. kubernetes-asyncio's models are eight times slower than msgspec."""

import asyncio
import contextlib
import os
import random
import re
from collections.abc import AsyncIterator, Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Generic, TypeVar

import aiohttp
import msgspec
from kubernetes_asyncio import client, config

from spanloom_edge.backends.kubernetes.client.objects import Json
from spanloom_schemas.errors import InputError
from spanloom_schemas.parsing.documents import read_text

DRA = "/apis/resource.k8s.io/v1"
MERGE = "MERGE"  # in place of a method: a JSON merge patch, the only merge that custom resources take
_TIMEOUT_S = 30
_THROTTLED_RETRIES = 3
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.8, 30
_MAX_RETRY_AFTER_S = 300
_MAX_CONNECTIONS = 256  # for the writes and the watches


class Cause(msgspec.Struct, frozen=True):
    reason: str = ""
    field: str = ""
    message: str = ""


class _Details(msgspec.Struct, frozen=True, rename="camel"):
    causes: tuple[Cause, ...] = ()
    retry_after_seconds: int = 0


class Status(msgspec.Struct, frozen=True):
    code: int = 0  # zero: there was no answer, so a write may have landed
    message: str = ""
    details: _Details = _Details()


class ApiError(Exception):
    def __init__(self, status: Status) -> None:
        super().__init__(status.message)
        self.status = status


def pause_after(status: Status, earlier_failures: int) -> float:
    """Returns how long to wait: exponentially longer, with jitter, and no less than the server asks."""
    ceiling_s = min(_FIRST_PAUSE_S * 2 ** min(earlier_failures, 16), _LONGEST_PAUSE_S)
    return min(status.details.retry_after_seconds, _MAX_RETRY_AFTER_S) + random.uniform(0.5, 1) * float(
        ceiling_s
    )


@contextlib.contextmanager
def as_api_errors() -> Iterator[None]:
    try:
        yield
    except (aiohttp.ClientError, OSError, msgspec.DecodeError) as error:
        message = f"no answer from the API server: {str(error) or type(error).__name__}"
        raise ApiError(Status(message=message)) from error


class Api:
    def __init__(self, api_client: client.ApiClient, lasting: "Api | None" = None) -> None:
        self._client = api_client
        self.lasting = lasting or self  # for workers' streams, which must not take the writes' connections

    async def get(self, path: str, **query: object) -> bytes:
        return await self.call("GET", path, None, **query)

    async def call(self, method: str, path: str, body: object, **query: object) -> bytes:
        """Sends a request and returns the response's body. A PATCH is a strategic merge patch; see MERGE."""
        timeout = aiohttp.ClientTimeout(_TIMEOUT_S)
        with as_api_errors():
            async with await self._open(method, path, body, query, timeout) as reply:
                return await reply.read()

    async def stream(self, path: str, quiet_s: float | None, **query: object) -> aiohttp.ClientResponse:
        """Opens a streaming GET. The caller reads the response under `as_api_errors`, and closes it."""
        timeout = aiohttp.ClientTimeout(connect=_TIMEOUT_S, sock_read=quiet_s)
        with as_api_errors():
            return await self._open("GET", path, None, query, timeout)

    async def socket(
        self, path: str, query: list[tuple[str, str]], protocol: str
    ) -> aiohttp.ClientWebSocketResponse:
        """Opens a WebSocket, which the caller closes."""
        settings, headers = self._client.configuration, dict[str, str]()
        await self._client.update_params_for_auth(headers, [], ["BearerToken"])
        with as_api_errors():
            try:
                async with asyncio.timeout(_TIMEOUT_S):
                    socket: aiohttp.ClientWebSocketResponse = (
                        await self._client.rest_client.pool_manager.ws_connect(
                            f"{settings.host}{path}",
                            params=query,
                            headers=headers,
                            protocols=[protocol],
                            proxy=settings.proxy,
                            server_hostname=settings.tls_server_name,
                            timeout=aiohttp.ClientWSTimeout(ws_close=1),
                        )
                    )
            except aiohttp.WSServerHandshakeError as error:  # whose text has the query, which is private
                raise ApiError(Status(error.status, f"the API server answered HTTP {error.status}")) from None
        return socket

    async def _open(
        self, method: str, path: str, body: object, query: dict[str, object], limits: aiohttp.ClientTimeout
    ) -> aiohttp.ClientResponse:
        kind = {"PATCH": "strategic-merge-patch+json", MERGE: "merge-patch+json"}.get(method, "json")
        failures = 0
        while True:
            response: aiohttp.ClientResponse = await self._client.call_api(
                path,
                "PATCH" if method == MERGE else method,
                query_params=list(query.items()),
                header_params={"Content-Type": f"application/{kind}"},
                body=body,
                auth_settings=["BearerToken"],
                _preload_content=False,
                _request_timeout=limits,
            )
            if response.ok:  # a raw response raises nothing by itself
                return response
            async with response:
                status = await _status(response)
            if status.code != HTTPStatus.TOO_MANY_REQUESTS or failures == _THROTTLED_RETRIES:
                raise ApiError(status)
            await asyncio.sleep(pause_after(status, failures))
            failures += 1


async def _status(response: aiohttp.ClientResponse) -> Status:
    text = await response.text(errors="replace")
    try:
        status = msgspec.json.decode(text, type=Status)
    except msgspec.DecodeError:  # from a proxy, or the server's own flow control
        status = Status(message=f"HTTP {response.status}: {text[:200]}")
    details = status.details
    if re.fullmatch(r"[0-9]{1,9}", retry_after := response.headers.get("Retry-After", "")):
        details = _Details(details.causes, int(retry_after))
    return Status(response.status, status.message, details)


@contextlib.asynccontextmanager
async def connect(kubeconfig: Path | None) -> AsyncIterator[Api]:
    """Connects with the kubeconfig, or else the pod's service account. It never uses a default file."""
    settings = client.Configuration()
    settings.connection_pool_maxsize = _MAX_CONNECTIONS
    if kubeconfig is None:
        try:
            config.load_incluster_config(settings)
        except config.ConfigException as error:
            message = f"this is not a pod with a service account, so give --kubeconfig: {error}"
            raise InputError(message) from None
    else:
        await _load(kubeconfig, settings)
    try:
        api_client = client.ApiClient(settings)
        settings.connection_pool_maxsize = 0  # no limit
        unlimited = client.ApiClient(settings)
    except OSError as error:
        raise InputError(f"cannot read its certificates: {error}", source=str(kubeconfig or "")) from None
    async with api_client, unlimited:
        yield Api(api_client, Api(unlimited))


async def _load(kubeconfig: Path, settings: client.Configuration) -> None:
    read_text(kubeconfig)  # for the error that any unreadable file gets
    settings.host = ""  # or a file that names no server would mean localhost
    try:
        await config.load_kube_config(os.fspath(kubeconfig), None, settings, persist_config=False)
    except Exception as error:  # the loader lets through whatever a misshapen file makes it raise
        # A YAML error quotes the line, which may hold a token.
        cause = str(error) if isinstance(error, config.ConfigException) else type(error).__name__
        raise InputError(f"is not a usable kubeconfig: {cause}", source=str(kubeconfig)) from None
    if not settings.host:
        raise InputError(
            "its current context names no server; choose one with `kubectl config use-context`",
            source=str(kubeconfig),
        )


T = TypeVar("T")

_PAGE_SIZE = 500
_MAX_DEPTH = 100  # beyond what a job may have, so one that was cut is refused
_STRING_OR_BRACKET = re.compile(rb'"(?:[^"\\]|\\.)*+"|[\[\]{}]')


class Page(msgspec.Struct, Generic[T]):
    metadata: Json
    items: list[T] | None = None


def decode_reply(data: bytes, kind: type[T]) -> T:
    """Decodes JSON. Anyone can nest a custom resource deeper than the stack allows, so that is cut."""
    try:
        return msgspec.json.decode(data, type=kind)
    except RecursionError:
        return msgspec.json.decode(shallow(data), type=kind)


def shallow(data: bytes) -> bytes:
    """Returns JSON with null in place of whatever is nested too deeply."""
    pieces, depth, kept_from = [], 0, 0
    for token in _STRING_OR_BRACKET.finditer(data):
        if token[0] in b"[{" and (depth := depth + 1) == _MAX_DEPTH:
            pieces.append(data[kept_from : token.start()] + b"null")
        elif token[0] in b"]}" and (depth := depth - 1) == _MAX_DEPTH - 1:
            kept_from = token.end()
    return b"".join((*pieces, data[kept_from:]))


async def pages(api: Api, path: str, kind: type[Page[T]], **query: object) -> AsyncIterator[Page[T]]:
    token = ""
    while True:
        body = await api.get(path, limit=_PAGE_SIZE, **{"continue": token}, **query)
        with as_api_errors():
            page = decode_reply(body, kind)
        yield page
        if not (token := page.metadata.get("continue", "")):
            return


async def list_all(api: Api, path: str, **query: object) -> list[Json]:
    """Lists all objects of a kind. A kind that the server does not serve has none."""
    try:
        return [item async for page in pages(api, path, Page[Json], **query) for item in page.items or ()]
    except ApiError as error:
        if error.status.code == HTTPStatus.NOT_FOUND:
            return []
        raise
