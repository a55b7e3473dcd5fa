"""The stateless health rules: the verdicts that follow from a single reading."""

from collections.abc import Callable, Iterable, Mapping

from msgspec import Struct

from spanloom_edge.core.health.readings import Reading, Signal
from spanloom_schemas.spec.hardware import Health
from spanloom_schemas.spec.telemetry import Rules

SEVERITY: dict[Health, int] = {"healthy": 0, "throttled": 1, "faulty": 2, "down": 3}

# NVIDIA's catalogue asks for a reset, a reboot or a repair after these. It does for 109 too, but its
# device plugin blames that one on the application, and one tenant must not be able to drain a fleet.
_FATAL_XIDS = (46, 48, 62, 64, 74, 79, 95, 110, 119, 120, 136, 140, 143, *range(144, 151), 155, 156, 158)
_XIDS: dict[int, Health] = dict.fromkeys(_FATAL_XIDS, "faulty")
_XIDS[92] = "throttled"  # a high rate of single-bit errors

_CONDITIONS: dict[str, Health] = {
    "Ready=False": "down",
    "Ready=Unknown": "down",
    "NetworkUnavailable=True": "down",
    "KernelDeadlock=True": "faulty",
    "ReadonlyFilesystem=True": "faulty",
    "MemoryPressure=True": "throttled",
    "DiskPressure=True": "throttled",
    "PIDPressure=True": "throttled",
}

# Idling and the power cap lower the clocks too, and are normal.
_SLOWDOWNS = {0x8: "hardware", 0x20: "thermal (driver)", 0x40: "thermal (hardware)", 0x80: "power brake"}

# For each signal: the health that a bad value means, the test for one, and the reason's text.
_THRESHOLDS: dict[Signal, tuple[Health, Callable[[float, Rules], bool], str]] = {
    Signal.UNCORRECTED_ERRORS: ("faulty", lambda value, _: value > 0, "{:.0f} since the driver was loaded"),
    Signal.REMAP_FAILED: ("faulty", lambda value, _: value > 0, "a row of memory could not be replaced"),
    Signal.NEEDS_SERVICE: ("faulty", lambda value, _: value > 0, "the driver asks for a reset or a repair"),
    Signal.MISSING: ("faulty", lambda value, _: value > 0, "the driver does not find a GPU"),
    Signal.VENDOR_HEALTH: ("faulty", lambda value, _: value == 0, "the exporter calls it unhealthy"),
    Signal.PORT_ACTIVE: ("faulty", lambda value, _: value == 0, "no port is active"),
    Signal.TEMPERATURE: ("throttled", lambda value, rules: value >= rules.hot_c, "{:g} C"),
    Signal.JUNCTION_TEMPERATURE: ("throttled", lambda value, rules: value >= rules.hot_junction_c, "{:g} C"),
    Signal.MEMORY_TEMPERATURE: ("throttled", lambda value, rules: value >= rules.hot_memory_c, "{:g} C"),
    Signal.THERMAL_MARGIN: ("throttled", lambda value, _: value <= 0, "{:g} C from its slowdown threshold"),
}


class Verdict(Struct, frozen=True):
    health: Health
    reasons: tuple[str, ...] = ()
    since_s: float | None = None

    @property
    def severity(self) -> int:
        return SEVERITY[self.health]

    @property
    def drains(self) -> bool:
        return self.health in ("faulty", "down")


HEALTHY = Verdict("healthy")


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """Returns the most severe verdict. Tied verdicts pool their reasons and keep the earliest time."""
    unhealthy = [verdict for verdict in verdicts if verdict.severity]
    if not unhealthy:
        return HEALTHY
    health = max(unhealthy, key=lambda verdict: verdict.severity).health
    tied = [verdict for verdict in unhealthy if verdict.health == health]
    reasons = dict.fromkeys(reason for verdict in tied for reason in verdict.reasons)
    times_s = [verdict.since_s for verdict in tied if verdict.since_s is not None]
    return Verdict(health, tuple(reasons), min(times_s, default=None))


def hourly_limits(rules: Rules) -> dict[Signal, float]:
    """Returns the highest healthy rate of each counter, per hour."""
    return {
        Signal.CORRECTED_ERRORS: rules.corrected_errors_per_hour,
        Signal.PCIE_REPLAYS: rules.link_errors_per_hour,
        Signal.NVLINK_ERRORS: rules.link_errors_per_hour,
        Signal.RECEIVE_ERRORS: rules.link_errors_per_hour,
        Signal.LINK_DOWNS: rules.link_downs_per_hour,
    }


def finding(health: Health, signal: Signal, evidence: str) -> Verdict:
    return HEALTHY if health == "healthy" else Verdict(health, (f"{signal}: {evidence}",))


def evaluate(reading: Reading, rules: Rules) -> dict[Signal, Verdict]:
    """Returns a verdict for each signal that one reading can decide, which excludes the counters."""
    verdicts = {}
    for signal, value in reading.values.items():
        if (verdict := _evaluate_value(signal, value, rules)) is not None:
            verdicts[signal] = verdict
    if reading.last_xids is not None:
        verdict = worst(_xid(Signal.XID, code, rules) for code in reading.last_xids if code)
        # A fatal XID is often followed by those of the programs that it killed, which must not clear it.
        if verdict.severity or not any(reading.last_xids):
            verdicts[Signal.XID] = verdict
    if reading.kernel_xids is not None:
        verdicts[Signal.KERNEL_XIDS] = worst(
            _xid(Signal.KERNEL_XIDS, code, rules) for code in reading.kernel_xids
        )
    if reading.conditions is not None:
        table: Mapping[str, Health] = {**_CONDITIONS, **rules.conditions}
        verdicts[Signal.CONDITIONS] = worst(
            finding(table.get(condition, "healthy"), Signal.CONDITIONS, condition)
            for condition in reading.conditions
        )
    return verdicts


def _evaluate_value(signal: Signal, value: float, rules: Rules) -> Verdict | None:
    if signal is Signal.SLOWDOWN:
        causes = [cause for bit, cause in _SLOWDOWNS.items() if int(value) & bit]
        return finding("throttled", signal, ", ".join(causes)) if causes else HEALTHY
    if signal not in _THRESHOLDS:
        return None
    health, is_bad, evidence = _THRESHOLDS[signal]
    return finding(health, signal, evidence.format(value)) if is_bad(value, rules) else HEALTHY


def _xid(signal: Signal, code: int, rules: Rules) -> Verdict:
    return finding(rules.xids.get(str(code)) or _XIDS.get(code, "healthy"), signal, f"XID {code}")
