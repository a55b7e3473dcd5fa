"""API tokens and identities, as the API takes and returns them."""

from typing import Annotated

from msgspec import Meta, Struct

from spanloom_schemas.spec.access import Grant
from spanloom_schemas.values import Document

# With no colon, so that a token's holder cannot pass for an OIDC user.
Holder = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.@+-]*\Z", max_length=128)]
Lifetime = Annotated[float, Meta(gt=0, le=100 * 365 * 86400)]

DEFAULT_MAX_REQUESTS_PER_S = 4000
WARNING_HEADER = "Spanloom-Warning"


class TokenRequest(Document, frozen=True):
    holder: Holder
    grants: Annotated[tuple[Grant, ...], Meta(min_length=1, max_length=64)]
    lasts_s: Lifetime | None = None  # None: until it is revoked
    renewable_for_s: Lifetime | None = None  # how long its holder may keep it alive, in all

    def __post_init__(self) -> None:
        if self.renewable_for_s and not (self.lasts_s and self.lasts_s < self.renewable_for_s):
            raise ValueError(
                "a renewable token needs a lifetime shorter than the time for which it may be renewed"
            )


class RenewalRequest(Document, frozen=True):
    lasts_s: Lifetime  # from now


class TokenView(Struct, frozen=True):
    id: str
    holder: str
    grants: tuple[Grant, ...]
    issued_by: str
    issued_s: float
    expires_s: float | None
    renewable_until_s: float | None = None  # by its holder


class NewToken(TokenView, frozen=True, kw_only=True):
    token: str  # shown this once


class TokenList(Struct, frozen=True):
    tokens: list[TokenView]


class Identity(Struct, frozen=True):
    actor: str
    grants: tuple[Grant, ...]
