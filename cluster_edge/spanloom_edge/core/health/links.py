"""A spine link's readings, smoothed so that only real steps reach the log."""

import math
from collections import deque
from collections.abc import Mapping
from statistics import median_low

from msgspec.structs import replace

from spanloom_schemas.spec.hardware import SpineLink
from spanloom_schemas.spec.telemetry import LinkSources, Telemetry

_MEDIAN_OF = 3
_ROOM = ("capacity_gbps", "outside_gbps", "load_gbps")  # without these, nobody can say what is free
# Latency and loss span orders of magnitude, so a step is a factor, above what is only noise.
_STEP_FACTOR = 1.5
_LEAST_STEP_US = 20
_LEAST_STEP_LOSS = 0.0001


class _Peak:
    """The highest value of the last while. So news that is bad counts at once, and good news must last."""

    def __init__(self, window_s: float) -> None:
        self._window_s = window_s
        self._falling: deque[tuple[float, float]] = deque()  # times and values

    def add(self, value: float, now_s: float) -> float:
        falling = self._falling
        while falling and falling[-1][1] <= value:
            falling.pop()
        falling.append((now_s, value))
        while falling[0][0] < now_s - self._window_s:
            falling.popleft()
        return falling[0][1]


class _Gauge:
    """Higher is worse. The median drops a lone spike."""

    def __init__(self, window_s: float) -> None:
        self._last: deque[float] = deque(maxlen=_MEDIAN_OF)
        self._peak = _Peak(window_s)

    def add(self, value: float, now_s: float) -> float:
        self._last.append(value)
        return self._peak.add(median_low(self._last), now_s)


class LinkWatch:
    def __init__(self, built: SpineLink, telemetry: Telemetry, now_s: float) -> None:
        sources = telemetry.links.get(built.peer, LinkSources())
        self.built = built
        self.injected_gbps: float | None = None
        self._rules, self._stale_after_s = telemetry.rules, telemetry.stale_after_s
        queried = [key for key, query in sources.queries.items() if isinstance(query, str)]
        self._vital = [key for key in queried if key in _ROOM]
        self._live = [*queried, "latency_us"] if sources.probe else queried
        self._heard_s: dict[str, float] = {}
        self._gauges: dict[str, _Gauge] = {}
        self._smooth: dict[str, float] = {}
        self._reserved = _Peak(telemetry.stale_after_s)
        self._reserved_gbps: float | None = None
        # It starts stale, or a restart would offer a shrunken link's whole rate until the first reading.
        self._sensed = replace(built, stale=self._is_stale(now_s))

    @property
    def link(self) -> SpineLink:
        sensed = self._sensed
        if self.injected_gbps is None or self.injected_gbps >= _working_gbps(sensed):
            return sensed
        return replace(sensed, working_gbps=self.injected_gbps)

    def note_reserved(self, gbps: float, now_s: float) -> None:
        """A counter's rate still holds the traffic of a job that has just ended, hence the peak."""
        self._reserved_gbps = self._reserved.add(gbps, now_s)

    def observe(self, values: Mapping[str, float], now_s: float) -> None:
        """One round's readings, by their keys in LinkSources. It may have none."""
        for key, value in values.items():
            self._heard_s[key] = now_s
            if key == "capacity_gbps":
                self._add("lost_gbps", max(self.built.gbps - value, 0), now_s)
            elif key != "load_gbps":
                self._add(key, value, now_s)
            elif self._reserved_gbps is not None:
                self._add("outside_gbps", max(value - self._reserved_gbps, 0), now_s)
        self._sensed = self._stepped(now_s)

    def _add(self, key: str, value: float, now_s: float) -> None:
        self._smooth[key] = self._gauges.setdefault(key, _Gauge(self._rules.recover_s)).add(value, now_s)

    def _stepped(self, now_s: float) -> SpineLink:
        built, last, smooth = self.built, self._sensed, self._smooth
        lost_gbps = self._rate_step(built.gbps - _working_gbps(last), smooth.get("lost_gbps", 0))
        marks_per_s = max(smooth.get("ecn_per_s", 0), smooth.get("pfc_per_s", 0))
        latency_us = smooth.get("latency_us", built.latency_us)
        return replace(
            built,
            working_gbps=max(round(built.gbps - lost_gbps, 3), 0) if lost_gbps else None,
            outside_gbps=self._rate_step(last.outside_gbps, smooth.get("outside_gbps", 0)),
            latency_us=_ratio_step(last.latency_us, round(latency_us, 1), _LEAST_STEP_US),
            loss=_ratio_step(last.loss, round(min(smooth.get("loss", 0), 1), 6), _LEAST_STEP_LOSS),
            congested=marks_per_s >= self._rules.marks_per_s / (2 if last.congested else 1),
            stale=self._is_stale(now_s),
        )

    def _rate_step(self, last_gbps: float, gbps: float) -> float:
        """Both ends of the range are reached exactly, so that a link can be whole again, or dead."""
        step_gbps = self.built.gbps * self._rules.step_percent / 100
        if gbps >= self.built.gbps:
            return self.built.gbps
        if gbps < step_gbps / 2:
            return 0
        return round(gbps, 3) if abs(gbps - last_gbps) >= step_gbps else last_gbps

    def _is_stale(self, now_s: float) -> bool:
        silent = [
            key for key in self._live if now_s - self._heard_s.get(key, -math.inf) > self._stale_after_s
        ]
        if self._vital:
            return any(key in silent for key in self._vital)
        return bool(silent) and silent == self._live


def _working_gbps(link: SpineLink) -> float:
    return link.gbps if link.working_gbps is None else link.working_gbps


def _ratio_step(last: float, value: float, least: float) -> float:
    low, high = sorted((last, value))
    return value if high - low >= least and high >= low * _STEP_FACTOR else last
