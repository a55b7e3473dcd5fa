"""Smooths a spine link's readings, so that only significant changes reach the log."""

import math
from collections import deque
from collections.abc import Mapping
from statistics import median_low

from msgspec.structs import replace

from spanloom_schemas.spec.hardware import SpineLink
from spanloom_schemas.spec.telemetry import LinkSources, Telemetry

_MEDIAN_OF = 3
_BANDWIDTH_KEYS = ("capacity_gbps", "outside_gbps", "load_gbps")  # free bandwidth depends on these
# Latency and loss span orders of magnitude, so a step is a factor, above what is only noise.
_STEP_FACTOR = 1.5
_MIN_STEP_US = 20
_MIN_STEP_LOSS = 0.0001


class _Peak:
    """The maximum over a sliding window, so that a rise counts at once and a fall must last."""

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
    """A smoothed value for which higher is worse. A median filter drops single spikes."""

    def __init__(self, window_s: float) -> None:
        self._last: deque[float] = deque(maxlen=_MEDIAN_OF)
        self._peak = _Peak(window_s)

    def add(self, value: float, now_s: float) -> float:
        self._last.append(value)
        return self._peak.add(median_low(self._last), now_s)


class LinkTracker:
    def __init__(self, nominal: SpineLink, telemetry: Telemetry, now_s: float) -> None:
        sources = telemetry.links.get(nominal.peer, LinkSources())
        self.nominal = nominal
        self.injected_gbps: float | None = None
        self._rules, self._stale_after_s = telemetry.rules, telemetry.stale_after_s
        queried = [key for key, query in sources.queries.items() if isinstance(query, str)]
        self._required_keys = [key for key in queried if key in _BANDWIDTH_KEYS]
        self._live_keys = [*queried, "latency_us"] if sources.probe else queried
        self._last_reading_s: dict[str, float] = {}
        self._gauges: dict[str, _Gauge] = {}
        self._smooth: dict[str, float] = {}
        self._reserved = _Peak(telemetry.stale_after_s)
        self._reserved_gbps: float | None = None
        # It starts stale, or a restart would offer a shrunken link's whole rate until the first reading.
        self._measured = replace(nominal, stale=self._is_stale(now_s))

    @property
    def link(self) -> SpineLink:
        measured = self._measured
        if self.injected_gbps is None or self.injected_gbps >= _working_gbps(measured):
            return measured
        return replace(measured, working_gbps=self.injected_gbps)

    def note_reserved(self, gbps: float, now_s: float) -> None:
        """Records the bandwidth that jobs reserve. It keeps the peak, as a measured rate lags a job's end."""
        self._reserved_gbps = self._reserved.add(gbps, now_s)

    def observe(self, values: Mapping[str, float], now_s: float) -> None:
        """Records one round of readings, keyed as in `LinkSources`. The round may be empty."""
        for key, value in values.items():
            self._last_reading_s[key] = now_s
            if key == "capacity_gbps":
                self._add("lost_gbps", max(self.nominal.gbps - value, 0), now_s)
            elif key != "load_gbps":
                self._add(key, value, now_s)
            elif self._reserved_gbps is not None:
                self._add("outside_gbps", max(value - self._reserved_gbps, 0), now_s)
        self._measured = self._stepped(now_s)

    def _add(self, key: str, value: float, now_s: float) -> None:
        self._smooth[key] = self._gauges.setdefault(key, _Gauge(self._rules.recover_s)).add(value, now_s)

    def _stepped(self, now_s: float) -> SpineLink:
        nominal, last, smooth = self.nominal, self._measured, self._smooth
        lost_gbps = self._rate_step(nominal.gbps - _working_gbps(last), smooth.get("lost_gbps", 0))
        marks_per_s = max(smooth.get("ecn_per_s", 0), smooth.get("pfc_per_s", 0))
        latency_us = smooth.get("latency_us", nominal.latency_us)
        return replace(
            nominal,
            working_gbps=max(round(nominal.gbps - lost_gbps, 3), 0) if lost_gbps else None,
            outside_gbps=self._rate_step(last.outside_gbps, smooth.get("outside_gbps", 0)),
            latency_us=_ratio_step(last.latency_us, round(latency_us, 1), _MIN_STEP_US),
            loss=_ratio_step(last.loss, round(min(smooth.get("loss", 0), 1), 6), _MIN_STEP_LOSS),
            congested=marks_per_s >= self._rules.marks_per_s / (2 if last.congested else 1),
            stale=self._is_stale(now_s),
        )

    def _rate_step(self, last_gbps: float, gbps: float) -> float:
        """Applies hysteresis to a rate. Zero and the link's full rate are always reached exactly."""
        step_gbps = self.nominal.gbps * self._rules.step_percent / 100
        if gbps >= self.nominal.gbps:
            return self.nominal.gbps
        if gbps < step_gbps / 2:
            return 0
        return round(gbps, 3) if abs(gbps - last_gbps) >= step_gbps else last_gbps

    def _is_stale(self, now_s: float) -> bool:
        silent = [
            key
            for key in self._live_keys
            if now_s - self._last_reading_s.get(key, -math.inf) > self._stale_after_s
        ]
        if self._required_keys:
            return any(key in silent for key in self._required_keys)
        return bool(silent) and silent == self._live_keys


def _working_gbps(link: SpineLink) -> float:
    return link.gbps if link.working_gbps is None else link.working_gbps


def _ratio_step(last: float, value: float, min_step: float) -> float:
    low, high = sorted((last, value))
    return value if high - low >= min_step and high >= low * _STEP_FACTOR else last
