"""Checks an OpenID Connect issuer's tokens against its published keys."""

import asyncio
import logging
import math
import time
from typing import Any

import aiohttp
import jwt
import msgspec

from spanloom_gateway.api.auth.authorization import Caller, UnauthorizedError
from spanloom_gateway.runtime.process.errors import UnavailableError
from spanloom_schemas.spec.access import Grant, OidcConfig, is_secure_url
from spanloom_schemas.values import Name

# No HMAC: its key would be the published one, with which anybody could sign.
_ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA")
_CLOCK_SKEW_S = 30
_KEYS_FRESH_S = 300
_KEYS_USABLE_S = 24 * 3600  # while the issuer is down
_FETCH_EVERY_S = 10  # at most, however many tokens name unknown keys
_FETCH_TIMEOUT_S = 5
_MAX_DOCUMENT_BYTES = 1024 * 1024
_MAX_CACHED_TOKENS = 4096

_logger = logging.getLogger(__name__)


class _Discovery(msgspec.Struct, frozen=True):
    issuer: str
    jwks_uri: str


class _KeySet(msgspec.Struct, frozen=True):
    keys: list[dict[str, Any]]


class Issuer:
    """Verifies one issuer's tokens, and keeps its keys fresh."""

    def __init__(self, config: OidcConfig) -> None:
        self._config = config
        self._keys: list[jwt.PyJWK] = []
        self._fetched_s = self._tried_s = -math.inf
        self._fetch: asyncio.Task[None] | None = None
        # Checking a signature costs as much as the rest of a submission.
        self._verified: dict[str, tuple[Caller, float]] = {}  # with when each expires, by token

    async def identify(self, token: str) -> Caller:
        if time.monotonic() - self._fetched_s > _KEYS_USABLE_S:
            await asyncio.shield(self._refresh())
            if time.monotonic() - self._fetched_s > _KEYS_USABLE_S:
                raise UnavailableError("the gateway cannot read the issuer's keys; its log has the cause")
        elif time.monotonic() - self._fetched_s > _KEYS_FRESH_S:
            self._refresh()  # in the background, so that a slow issuer delays no request
        if (known := self._verified.get(token)) and time.time() < known[1]:
            return known[0]
        try:
            claims = await self._verify(token)
        except jwt.PyJWTError as error:
            raise UnauthorizedError(f"the OIDC token is not valid: {error}") from None
        caller = self._caller(claims)
        if len(self._verified) >= _MAX_CACHED_TOKENS:
            self._verified.clear()
        self._verified[token] = (caller, int(claims["exp"]))
        return caller

    async def _verify(self, token: str) -> dict[str, Any]:
        key_id = jwt.get_unverified_header(token).get("kid")
        if self._key(key_id) is None:
            await asyncio.shield(self._refresh())  # the issuer may have a new one
        if (key := self._key(key_id)) is None:
            raise jwt.InvalidKeyError("the issuer does not publish its key")
        return jwt.decode(
            token,
            key,
            _ALGORITHMS,
            {"require": ["exp"]},
            audience=self._config.audience,
            issuer=self._config.issuer,
            leeway=_CLOCK_SKEW_S,
        )

    def _key(self, key_id: str | None) -> jwt.PyJWK | None:
        """Returns the key with this id. A token need not name its key if the issuer has only one."""
        matching = [key for key in self._keys if key_id in (None, key.key_id)]
        return matching[0] if len(matching) == 1 else None

    def _caller(self, claims: dict[str, Any]) -> Caller:
        config = self._config
        try:
            name = msgspec.convert(claims.get(config.actor_claim), Name)
            name.encode()
            groups = msgspec.convert(claims.get(config.groups_claim) or [], list[str] | str)
        except (msgspec.ValidationError, UnicodeError):
            wanted = f"a name in `{config.actor_claim}`, and only names in `{config.groups_claim}`"
            raise UnauthorizedError(f"the OIDC token needs {wanted}") from None
        if config.actor_claim == "email" and claims.get("email_verified", True) not in (True, "true"):
            raise UnauthorizedError("the issuer has not verified the OIDC token's email address")
        names = {groups} if isinstance(groups, str) else set(groups)
        grants = (Grant(grant.role, grant.tenant) for grant in config.grants if grant.group in names)
        return Caller(f"oidc:{name}", tuple(dict.fromkeys(grants)))

    def _refresh(self) -> asyncio.Task[None]:
        """Returns the latest fetch of the keys, after starting another if that is not too soon."""
        if self._fetch is None or (self._fetch.done() and time.monotonic() - self._tried_s > _FETCH_EVERY_S):
            self._tried_s = time.monotonic()
            self._fetch = asyncio.create_task(self._replace_keys())
        return self._fetch

    async def _replace_keys(self) -> None:
        try:
            async with asyncio.timeout(_FETCH_TIMEOUT_S):
                self._keys = await _published_keys(self._config.issuer)
        except (aiohttp.ClientError, OSError, ValueError, RecursionError, jwt.PyJWTError) as error:
            _logger.warning("cannot read the keys of %s: %r", self._config.issuer, error)
            return
        self._fetched_s = time.monotonic()
        self._verified.clear()  # their key may have been withdrawn


async def _published_keys(issuer: str) -> list[jwt.PyJWK]:
    async with aiohttp.ClientSession() as session:
        found = await _read(session, f"{issuer.removesuffix('/')}/.well-known/openid-configuration")
        discovery = msgspec.json.decode(found, type=_Discovery)
        if discovery.issuer != issuer:
            raise ValueError(f"it calls itself {discovery.issuer}")
        if not is_secure_url(discovery.jwks_uri):
            raise ValueError(f"its keys are at {discovery.jwks_uri}, with no TLS")
        published = msgspec.json.decode(await _read(session, discovery.jwks_uri), type=_KeySet)
    return jwt.PyJWKSet([key for key in published.keys if key.get("use", "sig") == "sig"]).keys


async def _read(session: aiohttp.ClientSession, url: str) -> bytes:
    body = b""
    async with session.get(url, allow_redirects=False) as response:
        if response.status != 200:
            raise ValueError(f"{url} answered with status {response.status}")
        async for chunk in response.content.iter_any():
            body += chunk
            if len(body) > _MAX_DOCUMENT_BYTES:
                raise ValueError(f"{url} is larger than {_MAX_DOCUMENT_BYTES} bytes")
    return body
