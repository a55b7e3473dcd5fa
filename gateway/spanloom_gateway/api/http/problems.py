"""Turns every error into an RFC 9457 problem document."""

import logging
from http import HTTPStatus

import msgspec
from aiohttp import web

from spanloom_gateway.api.auth.authorization import UnauthorizedError
from spanloom_gateway.api.auth.limits import RateLimitedError
from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.runtime.process.errors import UnavailableError
from spanloom_schemas.errors import InputError

CONTENT_TYPE = "application/problem+json"
MAX_BODY_BYTES = 256 * 1024

_STATUS_OF_REFUSAL = {
    "forbidden": HTTPStatus.FORBIDDEN,
    "not_found": HTTPStatus.NOT_FOUND,
    "conflict": HTTPStatus.CONFLICT,
}
_RETRY_WHEN_FEWER_WAIT_S = 30

_logger = logging.getLogger(__name__)


class Problem(msgspec.Struct, frozen=True):
    title: str
    status: int
    code: str  # for programs
    detail: str  # for people
    type: str = "about:blank"


def _problem(
    status: HTTPStatus, code: str, detail: str, headers: dict[str, str] | None = None
) -> web.Response:
    # The detail may quote a request, in which aiohttp keeps undecodable bytes as lone surrogates.
    document = Problem(status.phrase, status.value, code, detail.encode(errors="replace").decode())
    body = msgspec.json.encode(document)
    return web.Response(status=status, body=body, content_type=CONTENT_TYPE, headers=headers)


def problem_for(request: web.Request, error: Exception) -> web.Response:
    """Returns the response for an error. One that is not expected is logged, and gives a 500."""
    match error:
        case InputError():
            return _problem(HTTPStatus.BAD_REQUEST, "bad_input", str(error))
        case UnauthorizedError():
            challenge = {"WWW-Authenticate": "Bearer"}
            return _problem(HTTPStatus.UNAUTHORIZED, "unauthorized", str(error), challenge)
        case RefusedError(reason=reason) if reason.code in ("rate_limited", "too_many_waiting"):
            wait_s = error.retry_after_s if isinstance(error, RateLimitedError) else _RETRY_WHEN_FEWER_WAIT_S
            wait = {"Retry-After": str(wait_s)}
            return _problem(HTTPStatus.TOO_MANY_REQUESTS, reason.code, reason.message, wait)
        case RefusedError(reason=reason):
            status = _STATUS_OF_REFUSAL.get(reason.code, HTTPStatus.UNPROCESSABLE_ENTITY)
            return _problem(status, reason.code, reason.message)
        case UnavailableError():
            return _problem(HTTPStatus.SERVICE_UNAVAILABLE, "unavailable", str(error), {"Retry-After": "1"})
        case web.HTTPNotFound():
            detail = f"there is nothing at {request.path}; /openapi.json lists the routes"
            return _problem(HTTPStatus.NOT_FOUND, "no_route", detail)
        case web.HTTPMethodNotAllowed():
            allowed = ", ".join(sorted(error.allowed_methods))
            detail = f"{request.path} takes {allowed}, not {request.method}"
            return _problem(HTTPStatus.METHOD_NOT_ALLOWED, "wrong_method", detail, {"Allow": allowed})
        case web.HTTPRequestEntityTooLarge():
            detail = f"a request's body may hold {MAX_BODY_BYTES} bytes at most"
            return _problem(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "too_large", detail)
        case web.RequestPayloadError() | ConnectionError():
            return _problem(HTTPStatus.BAD_REQUEST, "bad_input", "the request's body is damaged or cut short")
    _logger.error("%s %s failed", request.method, request.path, exc_info=error)
    return _problem(
        HTTPStatus.INTERNAL_SERVER_ERROR, "internal", "the gateway hit a fault; its log has the cause"
    )
