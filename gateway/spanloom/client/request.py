"""Encodes requests, decodes responses and decides on retries, with no I/O. Both clients use it."""

import os
import random
import ssl
import sys
import urllib.parse
from collections.abc import Mapping
from http import HTTPStatus
from typing import Generic, TypeVar

import msgspec

from spanloom.client.address import GatewayAddress, is_header_safe
from spanloom.errors import ClientError, RefusalError, UnavailableError
from spanloom.settings import CA_FILE_VARIABLE, TOKEN_VARIABLE

TIMEOUT_S = 30.0
RETRIES = 5  # their pauses together outlast a gateway's restart, or the election of a new stream leader
CHUNK_BYTES = 64 * 1024

_FIRST_PAUSE_S = 0.25
_MAX_DOUBLINGS = 4
_MAX_RETRY_AFTER_S = 60
_TRANSIENT_STATUSES = (HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.GATEWAY_TIMEOUT)
_NOT_PROCESSED = ("rate_limited", "unreachable")  # after these, any request may be sent again

T = TypeVar("T")


class Request(msgspec.Struct, Generic[T], frozen=True):
    method: str
    path: str
    response_type: type[T]  # `bytes` for the body as it is
    body: object = None
    query: Mapping[str, object] = {}
    key: str = ""

    @property
    def is_idempotent(self) -> bool:
        """Whether sending the request twice has the same effect as sending it once."""
        return self.method != "POST" or bool(self.key) or self.path == "/v1/plans"

    def url(self, gateway: GatewayAddress) -> str:
        query = urllib.parse.urlencode(
            {name: value for name, value in self.query.items() if value is not None}
        )
        return f"{gateway.url}{self.path}?{query}".removesuffix("?")

    def headers(self, gateway: GatewayAddress) -> dict[str, str]:
        headers = {"Authorization": f"Bearer {gateway.token}", "Content-Type": "application/json"}
        return headers | _trace_headers() | ({"Idempotency-Key": self.key} if self.key else {})

    def content(self) -> bytes | None:
        return None if self.body is None else msgspec.json.encode(self.body)

    def decode(self, gateway: GatewayAddress, body: bytes) -> T:
        if self.response_type is bytes and isinstance(body, self.response_type):
            return body
        try:
            return msgspec.json.decode(body, type=self.response_type)
        except ValueError as error:
            detail = f"{gateway.url} did not answer as a Spanloom gateway does: {error}"
            raise ClientError("bad_answer", detail) from error


class Retries:
    """Counts one request's consecutive failures, and sets the backoff between its attempts."""

    def __init__(self, request: Request[T], max_retries: int) -> None:
        self._is_idempotent, self._key, self._max_retries = request.is_idempotent, request.key, max_retries
        self._failures = 0
        self._unanswered: UnavailableError | None = None

    def pause_s_after(self, error: ClientError) -> float:
        """Returns how long to wait before the next attempt. Raises if there must be no other."""
        if isinstance(error, UnavailableError):
            error.key, self._unanswered = self._key or None, error
        if not (error.code in _NOT_PROCESSED or (error is self._unanswered and self._is_idempotent)):
            raise error
        if self._failures >= self._max_retries:
            raise self._unanswered or error  # a rate limit's error would hide that a try may be recorded
        self._failures += 1
        backoff_s = _FIRST_PAUSE_S * 2.0 ** min(self._failures - 1, _MAX_DOUBLINGS)
        # The jitter keeps the clients that one outage hit from all coming back at once.
        return max(backoff_s, min(error.retry_after_s, _MAX_RETRY_AFTER_S)) * random.uniform(1, 1.25)

    def reset(self) -> None:
        self._failures, self._unanswered = 0, None


class _Problem(msgspec.Struct, frozen=True):
    detail: str
    code: str = ""


def response_error(gateway: GatewayAddress, status: int, body: bytes, retry_after: str = "") -> ClientError:
    error = _error_of(gateway, status, body)
    if status == HTTPStatus.TOO_MANY_REQUESTS and retry_after.isdecimal():
        error.retry_after_s = float(retry_after)
    return error


def _error_of(gateway: GatewayAddress, status: int, body: bytes) -> ClientError:
    try:
        problem = msgspec.json.decode(body, type=_Problem)
    except ValueError:
        problem = _Problem(f"it answered with HTTP status {status}")
    if status in _TRANSIENT_STATUSES:
        return UnavailableError(
            "unavailable", f"the gateway at {gateway.url} is unavailable: {problem.detail}"
        )
    if status == HTTPStatus.UNAUTHORIZED:
        refusal = f"the gateway at {gateway.url} refused the token"
        return ClientError("unauthorized", f"{refusal}. Check {TOKEN_VARIABLE}: {problem.detail}")
    if not problem.code:
        return ClientError("bad_answer", f"the server at {gateway.url} refused the request: {problem.detail}")
    if problem.code in ("forbidden", "rate_limited", "internal"):  # not caused by the request's content
        return ClientError(problem.code, problem.detail)
    return RefusalError(problem.code, problem.detail)


def network_error(gateway: GatewayAddress, cause: object) -> ClientError:
    if isinstance(cause, ssl.SSLCertVerificationError):
        fault = f"cannot trust the certificate of {gateway.url}: {cause.verify_message}".removesuffix(".")
        return ClientError("untrusted", f"{fault}. If a private authority signed it, set {CA_FILE_VARIABLE}.")
    code = "unreachable" if isinstance(cause, ConnectionRefusedError) else "unavailable"
    return UnavailableError(code, f"no answer from the gateway at {gateway.url}: {str(cause) or 'timed out'}")


def _trace_headers() -> dict[str, str]:
    """Returns the trace context: the current OpenTelemetry span, or else the variable TRACEPARENT."""
    headers: dict[str, str] = {}
    if "opentelemetry.trace" in sys.modules:
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        TraceContextTextMapPropagator().inject(headers)
    if not headers and is_header_safe(inherited := os.environ.get("TRACEPARENT", "")):
        headers["traceparent"] = inherited
    return headers
