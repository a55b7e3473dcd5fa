"""Roles, grants and the OIDC settings, and the test of whether an address is safe for a token."""

import ipaddress
import urllib.parse
from typing import Literal

from spanloom_schemas.values import Document, Name

Role = Literal["admin", "member", "auditor"]


class Grant(Document, frozen=True):
    role: Role
    tenant: Name | None = None  # for a member: the root of the tenants that it may use


class GroupGrant(Grant, frozen=True, kw_only=True):
    group: Name

    def __post_init__(self) -> None:
        if (self.role == "member") != (self.tenant is not None):
            raise ValueError("a member needs a tenant, and no other role takes one")


class Renewal(Document, frozen=True):
    """How far an admin has let a token's holder renew it."""

    lasts_s: float  # from each renewal
    until_s: float  # when it expires at the latest


class OidcConfig(Document, frozen=True):
    """The file of `spanloom gateway --oidc`."""

    issuer: Name
    audience: Name
    grants: tuple[GroupGrant, ...]
    actor_claim: Name = "sub"
    groups_claim: Name = "groups"

    def __post_init__(self) -> None:
        if not is_secure_url(self.issuer):
            raise ValueError("the issuer must be an https:// address, or else on loopback")


def is_loopback(url: str) -> bool:
    host = urllib.parse.urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_secure_url(url: str) -> bool:
    """Returns whether the URL is HTTPS or on loopback, so that the network cannot read its traffic."""
    return url.startswith("https://") or (url.startswith("http://") and is_loopback(url))
