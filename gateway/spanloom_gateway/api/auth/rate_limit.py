"""Limits each tenant's rate of requests, so that one cannot crowd out the others."""

import time

from spanloom_gateway.api.auth.authorization import Caller
from spanloom_gateway.core.commands import RefusedError

_BURST_S = 2.0  # a tenant that has been quiet may send this long's worth at once


class RateLimiter:
    """A leaky bucket for each tenant. Only admins write grants, so callers cannot make more buckets."""

    def __init__(self, max_per_s: int) -> None:
        self._max_per_s = max_per_s
        self._empty_at_s: dict[str, float] = {}

    def charge(self, caller: Caller) -> None:
        """Counts a request, or refuses it. Admins are exempt, so that they can revoke a flooding token."""
        if caller.has("admin"):
            return
        now_s = time.monotonic()
        buckets = [f"tenant {path}" for path in caller.subtrees] or ["the auditors"]
        empty_at_s = {
            bucket: max(self._empty_at_s.get(bucket, now_s), now_s) + 1 / self._max_per_s
            for bucket in buckets
        }
        for bucket, at_s in empty_at_s.items():
            if at_s > now_s + _BURST_S:
                raise RefusedError(
                    "rate_limited", f"{bucket} may send {self._max_per_s:,} requests a second at most"
                )
        self._empty_at_s.update(empty_at_s)
