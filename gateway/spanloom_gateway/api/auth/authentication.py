"""Turns a bearer token into a caller: the admin's, one that the log lists, or an OIDC issuer's."""

import asyncio
import hashlib
import hmac
import secrets
import time
from functools import lru_cache

from msgspec import Struct

from spanloom_gateway.api.auth.authorization import Caller, UnauthorizedError
from spanloom_gateway.runtime.gateway import Gateway
from spanloom_schemas.api.access import DEFAULT_MAX_REQUESTS_PER_S
from spanloom_schemas.spec.access import Grant, OidcConfig

ADMIN = Caller("admin", (Grant("admin"),))
ANONYMOUS = Caller("anonymous", ())

_PREFIX = "spanloom_"  # lets secret scanners recognise a token
_SECRET_BYTES = 32
_CATCH_UP_DELAY_S = 0.05
_caller = lru_cache(1024)(Caller)  # a caller remembers what follows from its grants


class AccessConfig(Struct, frozen=True):
    """A gateway's admin token, its OIDC issuer and its rate limit. API tokens are in the log."""

    admin_token: str
    oidc: OidcConfig | None = None
    max_requests_per_s: int = DEFAULT_MAX_REQUESTS_PER_S  # for each tenant


def new_token(token_id: str) -> str:
    return f"{_PREFIX}{token_id}_{secrets.token_hex(_SECRET_BYTES)}"


def digest_of(token: str) -> str:
    """Returns a token's SHA-256. A fast hash is enough for 256 random bits, and it hides the length."""
    return hashlib.sha256(token.encode(errors="surrogateescape")).hexdigest()


class Authenticator:
    def __init__(self, gateway: Gateway, access: AccessConfig) -> None:
        self._gateway = gateway
        self._admin_digest = digest_of(access.admin_token)
        self._issuer = None
        if access.oidc:
            from spanloom_gateway.api.auth.oidc import Issuer  # its libraries take 9 MB

            self._issuer = Issuer(access.oidc)
        self._next_catch_up: asyncio.Task[None] | None = None

    async def identify(self, authorization: str) -> Caller:
        """Returns the caller. Raises UnauthorizedError, or UnavailableError if it cannot tell yet."""
        token = _bearer_token(authorization)
        digest = digest_of(token)
        if hmac.compare_digest(digest, self._admin_digest):
            return ADMIN
        if token.startswith(_PREFIX):
            if _id_of(token) not in self._gateway.state.tokens:
                await self._catch_up_in_batch()
            return self._token_holder(token, digest)
        if self._issuer and token.isascii() and token.count(".") == 2:
            return await self._issuer.identify(token)
        raise UnauthorizedError("the Bearer token is not one of this gateway's")

    def recheck(self, authorization: str) -> None:
        """Raises UnauthorizedError if the records applied since `identify` have revoked the token."""
        token = _bearer_token(authorization)
        if token.startswith(_PREFIX) and not hmac.compare_digest(
            digest := digest_of(token), self._admin_digest
        ):
            self._token_holder(token, digest)

    async def _catch_up_in_batch(self) -> None:
        """Catches up with the leader, which may have just issued the token.

        Anyone can send unknown tokens, so the requests that arrive together share one round trip.
        """

        async def catch_up() -> None:
            await asyncio.sleep(_CATCH_UP_DELAY_S)
            self._next_catch_up = None
            await self._gateway.catch_up()

        self._next_catch_up = self._next_catch_up or asyncio.create_task(catch_up())
        await asyncio.shield(self._next_catch_up)

    def _token_holder(self, token: str, digest: str) -> Caller:
        self._gateway.require_serving()  # part of the log may lack the token, or its revocation
        issued = self._gateway.state.tokens.get(_id_of(token))
        if issued is None or not hmac.compare_digest(digest, issued.digest):
            raise UnauthorizedError("the token is not one of this gateway's, or has been revoked")
        if issued.expires_s is not None and issued.expires_s <= time.time():
            raise UnauthorizedError("the token has expired; ask an admin to renew it, or for a new one")
        return _caller(issued.holder, issued.grants)


def api_token_id(authorization: str) -> str | None:
    """Returns the id in a header that has been accepted, or None for an OIDC token or a plain admin token."""
    token = _bearer_token(authorization)
    return _id_of(token) if token.startswith(_PREFIX) else None


def _bearer_token(authorization: str) -> str:
    scheme, _, token = authorization.partition(" ")
    if scheme.lower() != "bearer" or not token.strip():
        raise UnauthorizedError("send a token as `Authorization: Bearer TOKEN`")
    return token.strip()


def _id_of(token: str) -> str:
    return token.removeprefix(_PREFIX).partition("_")[0]
