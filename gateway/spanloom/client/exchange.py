"""One request and its answer, without the I/O: all that the two clients must do alike."""

import os
import random
import ssl
import sys
import urllib.parse
from collections.abc import Mapping
from http import HTTPStatus
from typing import Generic, TypeVar

import msgspec

from spanloom.client.address import is_header_safe
from spanloom.errors import ClientError, RefusalError, UnavailableError
from spanloom.local.pointers import Pointer
from spanloom.settings import CA_FILE_VARIABLE, TOKEN_VARIABLE

TIMEOUT_S = 30.0
RETRIES = 5  # their pauses together outlast a gateway's restart, or the election of a new stream leader
CHUNK_BYTES = 64 * 1024

_FIRST_PAUSE_S = 0.25
_MAX_DOUBLINGS = 4
_PASSING_STATUSES = (HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.GATEWAY_TIMEOUT)
_NEVER_TAKEN = ("rate_limited", "unreachable")  # so any request may be sent again

T = TypeVar("T")


class Request(msgspec.Struct, Generic[T], frozen=True):
    method: str
    path: str
    gives: type[T]  # `bytes` for the body as it is
    body: object = None
    query: Mapping[str, object] = {}
    key: str = ""

    @property
    def is_repeatable(self) -> bool:
        """Whether sending it twice does no more than sending it once."""
        return self.method != "POST" or bool(self.key) or self.path == "/v1/plans"

    def url(self, gateway: Pointer) -> str:
        given = urllib.parse.urlencode(
            {name: value for name, value in self.query.items() if value is not None}
        )
        return f"{gateway.url}{self.path}?{given}".removesuffix("?")

    def headers(self, gateway: Pointer) -> dict[str, str]:
        headers = {"Authorization": f"Bearer {gateway.token}", "Content-Type": "application/json"}
        return headers | _trace_headers() | ({"Idempotency-Key": self.key} if self.key else {})

    def content(self) -> bytes | None:
        return None if self.body is None else msgspec.json.encode(self.body)

    def decode(self, gateway: Pointer, body: bytes) -> T:
        if self.gives is bytes and isinstance(body, self.gives):
            return body
        try:
            return msgspec.json.decode(body, type=self.gives)
        except ValueError as error:
            detail = f"{gateway.url} did not answer as a Spanloom gateway does: {error}"
            raise ClientError("bad_answer", detail) from error


class Retries:
    """The failures in a row that one request may still have."""

    def __init__(self, request: Request[T], most: int) -> None:
        self._is_repeatable, self._key, self._most = request.is_repeatable, request.key, most
        self._failures = 0
        self._doubt: UnavailableError | None = None

    def pause_s_after(self, error: ClientError) -> float:
        """Raises if the request must not be sent again."""
        if isinstance(error, UnavailableError):
            error.key, self._doubt = self._key or None, error
        if not (error.code in _NEVER_TAKEN or (error is self._doubt and self._is_repeatable)):
            raise error
        if self._failures >= self._most:
            raise self._doubt or error  # "too fast" would hide that an earlier try may have been recorded
        self._failures += 1
        # Uneven, so that the clients which one outage hit do not all come back at once.
        return _FIRST_PAUSE_S * 2.0 ** min(self._failures - 1, _MAX_DOUBLINGS) * random.uniform(1, 1.25)

    def note_success(self) -> None:
        self._failures, self._doubt = 0, None


class _Problem(msgspec.Struct, frozen=True):
    detail: str
    code: str = ""


def error_in_answer(gateway: Pointer, status: int, body: bytes) -> ClientError:
    try:
        problem = msgspec.json.decode(body, type=_Problem)
    except ValueError:
        problem = _Problem(f"it answered with HTTP status {status}")
    if status in _PASSING_STATUSES:
        return UnavailableError(
            "unavailable", f"the gateway at {gateway.url} is unavailable: {problem.detail}"
        )
    if status == HTTPStatus.UNAUTHORIZED:
        refusal = f"the gateway at {gateway.url} refused the token"
        return ClientError("unauthorized", f"{refusal}. Check {TOKEN_VARIABLE}: {problem.detail}")
    if not problem.code:
        return ClientError("bad_answer", f"the server at {gateway.url} refused the request: {problem.detail}")
    if problem.code in ("forbidden", "rate_limited", "internal"):  # no fault of what was sent
        return ClientError(problem.code, problem.detail)
    return RefusalError(problem.code, problem.detail)


def error_in_network(gateway: Pointer, cause: object) -> ClientError:
    if isinstance(cause, ssl.SSLCertVerificationError):
        fault = f"cannot trust the certificate of {gateway.url}: {cause.verify_message}".removesuffix(".")
        return ClientError("untrusted", f"{fault}. If a private authority signed it, set {CA_FILE_VARIABLE}.")
    code = "unreachable" if isinstance(cause, ConnectionRefusedError) else "unavailable"
    return UnavailableError(code, f"no answer from the gateway at {gateway.url}: {str(cause) or 'timed out'}")


def _trace_headers() -> dict[str, str]:
    """The caller's span if the program uses OpenTelemetry, or else the one that started this process."""
    headers: dict[str, str] = {}
    if "opentelemetry.trace" in sys.modules:
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        TraceContextTextMapPropagator().inject(headers)
    if not headers and is_header_safe(inherited := os.environ.get("TRACEPARENT", "")):
        headers["traceparent"] = inherited
    return headers
