"""The file of `spanloom gateway --webhooks`. It holds secrets, so it is no part of the region or its log."""

import base64
import contextlib
import re
import urllib.parse
from typing import Annotated, Literal, get_args

from msgspec import Meta

from spanloom_schemas.values import Document, Name

WebhookEvent = Literal["started", "stopping", "stalled", "failed", "finished", "cancelled"]

_KEY_PREFIX = "whsec_"
_MIN_KEY_BYTES = 24
_SECRET = re.compile(rf"(https?://|{_KEY_PREFIX})\S+", re.IGNORECASE)


class Webhook(Document, frozen=True):
    tenant: Name  # with those beneath it
    url: str
    key: str
    events: Annotated[tuple[WebhookEvent, ...], Meta(min_length=1)] = get_args(WebhookEvent)

    def __post_init__(self) -> None:
        if not _is_address(self.url):
            raise ValueError("`url` must be an http or https address")
        if len(self.signing_key) < _MIN_KEY_BYTES:
            raise ValueError(f"`key` must be {_KEY_PREFIX} and then the output of `openssl rand -base64 32`")

    def __repr__(self) -> str:
        return f"Webhook(tenant={self.tenant!r})"

    @property
    def signing_key(self) -> bytes:
        with contextlib.suppress(ValueError):
            if self.key.startswith(_KEY_PREFIX):
                return base64.b64decode(self.key.removeprefix(_KEY_PREFIX), validate=True)
        return b""


class WebhooksFile(Document, frozen=True):
    webhooks: tuple[Webhook, ...]


def without_secrets(text: str) -> str:
    """Returns an error's text without the addresses and keys that it quotes."""
    return _SECRET.sub(r"\1...", text)


def _is_address(text: str) -> bool:
    try:
        parts = urllib.parse.urlsplit(text)
        has_host = bool(parts.hostname) and parts.port != 0
    except ValueError:  # its message would quote the address
        return False
    return parts.scheme in ("http", "https") and has_host and text.isprintable() and " " not in text
