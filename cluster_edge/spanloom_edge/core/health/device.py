"""One device's readings over time: what has lasted long enough to believe, and when to stop believing it."""

import math

from msgspec import Struct
from msgspec.structs import replace

from spanloom_edge.core.health.readings import Reading, Signal
from spanloom_edge.core.health.rules import HEALTHY, Verdict, evaluate, finding, hourly_limits, worst
from spanloom_schemas.spec.telemetry import Rules

_HOUR_S = 3600


class _Counter(Struct):
    """A leaky bucket, so that the rate is right however unevenly the total is sampled."""

    total: float
    at_s: float
    excess: float = 0

    def is_rising(self, total: float, now_s: float, per_hour: float) -> bool:
        added = max(total - self.total, 0)  # a counter that falls was reset
        leaked = per_hour * (now_s - self.at_s) / _HOUR_S
        self.excess = min(max(self.excess - leaked, 0) + added, 2 * per_hour)
        self.total, self.at_s = total, now_s
        return self.excess > per_hour


class _Suspicion(Struct):
    """Bad readings add their time and good ones take half of theirs, so a frequent slowdown counts too."""

    at_s: float
    weight_s: float = 0
    confirmed: Verdict = HEALTHY


class DeviceHealth:
    """A finding stands until its own signal contradicts it, so missing data changes nothing."""

    def __init__(self, rules: Rules) -> None:
        self.verdict = HEALTHY
        self.injected = HEALTHY
        self.heard_s: float | None = None
        self._rules = rules
        self._suspicions: dict[Signal, _Suspicion] = {}
        self._counters: dict[tuple[str, Signal], _Counter] = {}  # two sources' totals need not agree
        self._better_since_s: float | None = None

    def observe(self, source: str, reading: Reading, now_s: float) -> Verdict:
        """What the evidence says now. The verdict follows it through `settle`."""
        if reading.kernel_xids is None:  # a quiet kernel log must not hide that an exporter has died
            self.heard_s = now_s
        for signal, found in (evaluate(reading, self._rules) | self._rates(source, reading, now_s)).items():
            if found is not HEALTHY or signal in self._suspicions:
                self._weigh(signal, found, now_s)
        return self._evidence()

    def settle(self, evidence: Verdict, now_s: float, stay_out_s: float) -> None:
        """Worsens at once, and improves only after `stay_out_s` of better evidence."""
        if evidence.severity < self.verdict.severity:
            if self._better_since_s is None:
                self._better_since_s = now_s
            if now_s - self._better_since_s < stay_out_s:
                return
        self._better_since_s = None
        if evidence.health != self.verdict.health:
            self.verdict = replace(evidence, since_s=now_s)

    def adopt(self, signal: Signal, verdict: Verdict) -> None:
        """Takes over one reason from the edge's last life."""
        self.verdict = worst((self.verdict, verdict))
        # Undated, so that a repair does not take it for a fresh reading.
        self._suspicions[signal] = _Suspicion(-math.inf, self._rules.confirm_s, verdict)

    def repair(self, now_s: float, fresh_since_s: float) -> None:
        """Keeps only what fresh readings show."""
        self.injected = HEALTHY
        self._suspicions = {key: each for key, each in self._suspicions.items() if each.at_s >= fresh_since_s}
        self._counters.clear()
        self.settle(self._evidence(), now_s, stay_out_s=0)

    def _evidence(self) -> Verdict:
        return worst(each.confirmed for each in self._suspicions.values()) if self._suspicions else HEALTHY

    def _rates(self, source: str, reading: Reading, now_s: float) -> dict[Signal, Verdict]:
        found = {}
        for signal, limit in hourly_limits(self._rules).items():
            if (total := reading.values.get(signal)) is None:
                continue
            if (counter := self._counters.get((source, signal))) is None:
                self._counters[source, signal] = _Counter(total, now_s)
            elif counter.is_rising(total, now_s, limit):
                found[signal] = finding("throttled", signal, f"more than {limit:g} an hour")
            else:
                found[signal] = HEALTHY
        return found

    def _weigh(self, signal: Signal, found: Verdict, now_s: float) -> None:
        confirm_s = self._rules.confirm_s
        suspicion = self._suspicions.setdefault(signal, _Suspicion(now_s))
        # One reading after a long silence must not count for all of it.
        elapsed_s = min(now_s - suspicion.at_s, confirm_s / 2)
        suspicion.at_s = now_s
        if found is HEALTHY:
            suspicion.weight_s -= elapsed_s / 2
            suspicion.confirmed = HEALTHY
            if suspicion.weight_s <= -confirm_s / 2:
                del self._suspicions[signal]
            return
        suspicion.weight_s = min(max(suspicion.weight_s, 0) + elapsed_s, confirm_s)
        # A fault is a fact, but a port may only be retraining.
        if suspicion.weight_s >= confirm_s or (found.drains and signal is not Signal.PORT_ACTIVE):
            suspicion.confirmed = found
