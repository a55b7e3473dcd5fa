"""The result of one check."""

from typing import Literal

from msgspec import Struct


class Finding(Struct, frozen=True):
    check: str
    verdict: Literal["ok", "unchecked", "warning", "failed"]  # failed: the edge cannot work like this
    message: str
    remedy: str | None = None
