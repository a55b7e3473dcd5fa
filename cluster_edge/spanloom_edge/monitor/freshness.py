"""Knows how recent a source's readings are, so that a crash waits only for news that can still come."""

from collections.abc import Iterable

from spanloom_schemas.spec.telemetry import Source, Telemetry

_MAX_WAIT_S = 300


class Freshness:
    def __init__(self, telemetry: Telemetry, lag_s: float) -> None:
        """`lag_s` is how long a fault may take to show in the source."""
        self._lag_s, self._stale_after_s = lag_s, telemetry.stale_after_s
        self._max_wait_s = min(lag_s + 2 * telemetry.every_s + telemetry.timeout_s, _MAX_WAIT_S)
        self.read_s: dict[str, float] = {}  # when the last good read began, by node or by peer

    def is_awaited(self, names: Iterable[str], ended_s: float, now_s: float) -> bool:
        """Returns whether a source that was working for any of these has yet to show them as of `ended_s`."""
        if now_s >= ended_s + self._max_wait_s:
            return False
        working_since_s = min(ended_s, now_s) - self._stale_after_s
        times_s = (self.read_s[name] for name in names if name in self.read_s)
        return any(working_since_s <= read_s < ended_s + self._lag_s for read_s in times_s)


def lag_of(source: Source, telemetry: Telemetry) -> float:
    if source.series and telemetry.prometheus:
        return telemetry.collect_every_s + telemetry.prometheus.scrape_every_s
    return telemetry.collect_every_s if source.format == "metrics" or source.file else 0
