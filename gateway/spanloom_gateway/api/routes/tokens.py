"""The routes about API tokens. The log holds each one's digest, and never the token."""

import secrets
import time
from http import HTTPStatus

from aiohttp import web
from msgspec.structs import asdict

from spanloom_gateway.api.auth.authentication import ADMIN, ANONYMOUS, api_token_id, digest_of, new_token
from spanloom_gateway.api.http.routing import Call, RouteTable, reply
from spanloom_gateway.core.commands import IssueToken, RefusedError, RenewToken, RevokeToken
from spanloom_schemas.api.access import Identity, NewToken, RenewalRequest, TokenList, TokenRequest, TokenView
from spanloom_schemas.log.decisions import TokenIssued
from spanloom_schemas.spec.access import Renewal

_ID_BYTES = 6
_RENEWAL_BYTES = 256
_RESERVED_ACTORS = (ADMIN.actor, ANONYMOUS.actor, "operator")
ROUTES = RouteTable()


@ROUTES.add("POST", "/v1/tokens", NewToken, status=HTTPStatus.CREATED, body=TokenRequest)
async def _issue(call: Call) -> web.Response:
    """Issue an API token.

    Its secret is given only once.
    """
    request = await call.body(TokenRequest)
    if request.holder in _RESERVED_ACTORS:
        raise RefusedError("reserved_name", f"holder: the log uses {request.holder} for another actor")
    token_id = secrets.token_hex(_ID_BYTES)
    token = new_token(token_id)
    now_s, lasts_s, renewable_s = time.time(), request.lasts_s, request.renewable_for_s
    expires_s = None if lasts_s is None else now_s + lasts_s
    renewal = Renewal(lasts_s, now_s + renewable_s) if lasts_s and renewable_s else None
    await call.gateway.execute(
        IssueToken(call.actor, token_id, request.holder, request.grants, digest_of(token), expires_s, renewal)
    )
    response = reply(NewToken(**asdict(_find(call, token_id)), token=token), HTTPStatus.CREATED)
    response.headers["Cache-Control"] = "no-store"
    return response


@ROUTES.add("GET", "/v1/tokens", TokenList, needs="auditor")
async def _list(call: Call) -> web.Response:
    """List the tokens that are not revoked."""
    return reply(TokenList([_view(issued) for issued in call.gateway.state.tokens.values()]))


@ROUTES.add("DELETE", "/v1/tokens/{token}", TokenView)
async def _revoke(call: Call) -> web.Response:
    """Revoke a token, by its id."""
    token = _find(call, call.request.match_info["token"])
    await call.gateway.execute(RevokeToken(call.actor, token.id))
    return reply(token)


@ROUTES.add("PATCH", "/v1/tokens/{token}", TokenView, body=RenewalRequest)
async def _renew(call: Call) -> web.Response:
    """Set how long a token lasts from now, even if it has expired."""
    request, token = await call.body(RenewalRequest), _find(call, call.request.match_info["token"])
    await call.gateway.execute(RenewToken(call.actor, token.id, request.lasts_s))
    return reply(_find(call, token.id))


@ROUTES.add("POST", "/v1/identity/renewals", TokenView, needs="any", filtered=True)
async def _renew_own(call: Call) -> web.Response:
    """Renew the caller's own token, as far as the admin who issued it allowed."""
    token_id = api_token_id(call.request.headers["Authorization"])
    if token_id is None or call.caller is ADMIN:
        raise RefusedError("conflict", "only a token from `spanloom token create` can be renewed here")
    call.meter.count_log_bytes(_RENEWAL_BYTES)
    await call.gateway.execute(RenewToken(call.actor, token_id))
    return reply(_find(call, token_id))


@ROUTES.add("GET", "/v1/identity", Identity, needs="any", filtered=True)
async def _identity(call: Call) -> web.Response:
    """Say who is calling, with which grants."""
    return reply(Identity(call.actor, call.caller.grants))


def _find(call: Call, token_id: str) -> TokenView:
    if (issued := call.gateway.state.tokens.get(token_id)) is None:
        # The id is not quoted, since it may be a whole token given in place of its id.
        raise RefusedError("not_found", "no token has that id; `spanloom token list` shows them")
    return _view(issued)


def _view(issued: TokenIssued) -> TokenView:
    times_s = (issued.at_s, issued.expires_s, issued.renewal.until_s if issued.renewal else None)
    return TokenView(issued.token, issued.holder, issued.grants, issued.actor, *times_s)
