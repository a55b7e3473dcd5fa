"""Tracks the health of one node and its devices over time, with debouncing and recovery delays."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from spanloom_edge.core.health.readings import Device, Reading, Signal
from spanloom_edge.core.health.roster import GpuRoster
from spanloom_edge.core.health.rules import HEALTHY, Verdict, evaluate, finding, hourly_limits, worst
from spanloom_schemas.spec.hardware import Health, Wiring
from spanloom_schemas.spec.telemetry import Rules

_HOUR_S = 3600


class _Counter(Struct):
    """A leaky bucket that measures a counter's rate, however unevenly the counter is sampled."""

    total: float
    at_s: float
    excess: float = 0

    def is_rising(self, total: float, now_s: float, per_hour: float) -> bool:
        added = max(total - self.total, 0)  # a counter that falls was reset
        leaked = per_hour * (now_s - self.at_s) / _HOUR_S
        self.excess = min(max(self.excess - leaked, 0) + added, 2 * per_hour)
        self.total, self.at_s = total, now_s
        return self.excess > per_hour


class _Debounce(Struct):
    """Debounces a signal. Bad readings add their time, and good ones subtract half of theirs."""

    at_s: float
    weight_s: float = 0
    confirmed: Verdict = HEALTHY
    was_fault: bool = False  # the last reading, confirmed or not


class DeviceHealth:
    """One device's verdict. A problem stands until its own signal clears, so missing data changes nothing."""

    def __init__(self, rules: Rules) -> None:
        self.verdict = HEALTHY
        self.injected = HEALTHY
        self.last_reading_s: float | None = None
        self.idle_at_s = -math.inf  # when a reading last showed it idle, unless one has shown it busy since
        self.last_fault = HEALTHY  # the latest to begin, even if it was too brief for a verdict
        self._rules = rules
        self._debounces: dict[Signal, _Debounce] = {}
        self._counters: dict[tuple[str, Signal], _Counter] = {}  # two sources' totals need not agree
        self._better_since_s: float | None = None

    def observe(self, source: str, reading: Reading, now_s: float) -> Verdict:
        """Records a reading and returns the verdict that the evidence now supports, to pass to `settle`."""
        if reading.kernel_xids is None:  # a quiet kernel log must not hide that an exporter has died
            self.last_reading_s = now_s
        if (utilization := reading.values.get(Signal.UTILIZATION)) is not None:
            self.idle_at_s = -math.inf if utilization else now_s
        for signal, found in (evaluate(reading, self._rules) | self._rates(source, reading, now_s)).items():
            if found is not HEALTHY or signal in self._debounces:
                self._debounce(signal, found, now_s)
        return self._evidence()

    def settle(self, evidence: Verdict, now_s: float, recovery_s: float) -> None:
        """Updates the verdict: at once if the evidence is worse, and after `recovery_s` if it is better."""
        if evidence.severity < self.verdict.severity:
            if self._better_since_s is None:
                self._better_since_s = now_s
            if now_s - self._better_since_s < recovery_s:
                return
        self._better_since_s = None
        if evidence.health != self.verdict.health:
            self.verdict = replace(evidence, since_s=now_s)

    def adopt(self, signal: Signal, verdict: Verdict) -> None:
        """Restores one signal's verdict, as logged before the edge restarted."""
        self.verdict = worst((self.verdict, verdict))
        # Undated, so that a repair does not take it for a fresh reading.
        self._debounces[signal] = _Debounce(-math.inf, self._rules.confirm_s, verdict, was_fault=True)

    def is_watching(self, signal: Signal) -> bool:
        """Returns whether the signal has lately been bad, so that a good reading of it matters."""
        return signal in self._debounces

    def repair(self, now_s: float, fresh_since_s: float) -> None:
        """Clears injected faults, counters, and all evidence older than `fresh_since_s`."""
        self.injected = HEALTHY
        self._debounces = {
            key: state for key, state in self._debounces.items() if state.at_s >= fresh_since_s
        }
        self._counters.clear()
        self.settle(self._evidence(), now_s, recovery_s=0)

    def _evidence(self) -> Verdict:
        return worst(state.confirmed for state in self._debounces.values()) if self._debounces else HEALTHY

    def _rates(self, source: str, reading: Reading, now_s: float) -> dict[Signal, Verdict]:
        found = {}
        for signal, limit in hourly_limits(self._rules).items():
            if (total := reading.values.get(signal)) is None:
                continue
            if (counter := self._counters.get((source, signal))) is None:
                self._counters[source, signal] = _Counter(total, now_s)
                continue
            if signal is Signal.LINK_DOWNS and total > counter.total:
                self.last_fault = replace(finding("faulty", signal, "a port went down"), since_s=now_s)
            if counter.is_rising(total, now_s, limit):
                found[signal] = finding("throttled", signal, f"more than {limit:g} an hour")
            else:
                found[signal] = HEALTHY
        return found

    def _debounce(self, signal: Signal, found: Verdict, now_s: float) -> None:
        confirm_s = self._rules.confirm_s
        debounce = self._debounces.setdefault(signal, _Debounce(now_s))
        # One reading after a long silence must not count for all of it.
        elapsed_s = min(now_s - debounce.at_s, confirm_s / 2)
        if found.drains and not debounce.was_fault:
            self.last_fault = replace(found, since_s=now_s)
        debounce.at_s, debounce.was_fault = now_s, found.drains
        if found is HEALTHY:
            debounce.weight_s -= elapsed_s / 2
            debounce.confirmed = HEALTHY
            if debounce.weight_s <= -confirm_s / 2:
                del self._debounces[signal]
            return
        debounce.weight_s = min(max(debounce.weight_s, 0) + elapsed_s, confirm_s)
        # A fault counts at once, except on a port, which may only be retraining.
        if debounce.weight_s >= confirm_s or (found.drains and signal is not Signal.PORT_ACTIVE):
            debounce.confirmed = found


Verdicts = dict[Device, Verdict]  # the unhealthy ones

_INJECTED = "injected"
_DRAIN_LIMITED = "drain_limit: it looks faulty, but `most_drained_percent` lets no more nodes be taken out"
_REASON = re.compile(r"(?:NIC (?P<nic>.+?) )?(?P<reason>(?P<signal>\w+): .*)")
_SIGNALS = {signal.value: signal for signal in Signal}
_MAX_DOUBLINGS = 32


class NodeHealth:
    def __init__(self, wiring: Wiring, rules: Rules, now_s: float) -> None:
        self.wiring = wiring
        self.watched_since_s = now_s
        names: list[Device] = [None, *range(wiring.gpus), *(nic.name for nic in wiring.nics)]
        self.devices = {name: DeviceHealth(rules) for name in names}
        self.reported: Verdicts = {}  # what the log holds, or soon will
        self.known: set[Device] = set()  # keys whose logged verdict this process wrote or adopted
        self.roster = GpuRoster(wiring.gpus)
        self._rules = rules
        self._near_nics = _near_nics(wiring)
        self._failures: dict[Health, tuple[int, float]] = {}  # how many, and when the last began

    def observe_read(self, source: str, readings: Sequence[Reading], now_s: float) -> bool:
        """Records all that one read of a source says about the node. Returns whether a verdict changed."""
        roll = self.roster.call(source, [reading for reading in readings if _is_of_gpu(reading)])
        found: list[Device] = [None, *(reading.device for reading in roll.present)] if roll.present else []
        is_missing = {device: 0 for device in found if self.devices[device].is_watching(Signal.MISSING)}
        is_missing |= {device: 1 for device in self.devices if device in roll.missing}
        located = [
            *roll.present,
            *(reading for reading in readings if not _is_of_gpu(reading)),
            *(Reading(None, device, {Signal.MISSING: value}) for device, value in is_missing.items()),
        ]
        changes = [self.observe(source, reading, now_s) for reading in located]
        return any(changes)

    def observe(self, source: str, reading: Reading, now_s: float) -> bool:
        """Records a reading and returns whether a verdict changed. Unlisted devices are ignored."""
        device = self.devices.get(reading.device)
        if device is None or not reading.usable:
            return False
        before, evidence = device.verdict, device.observe(source, reading, now_s)
        if evidence.severity > before.severity:
            evidence = self._count_failure(evidence, now_s)
        elif not before.severity:
            return False
        device.settle(evidence, now_s, self._recovery_s(before.health))
        return device.verdict is not before

    def split_kernel_log(self, logged: Iterable[Reading]) -> list[Reading]:
        """Splits a kernel log into a reading for each GPU. An unknown PCI address counts against the node."""
        codes: dict[Device, tuple[int, ...]] = dict.fromkeys((None, *range(self.wiring.gpus)), ())
        for reading in logged:
            codes[self.roster.find(reading)] += reading.kernel_xids or ()
        return [Reading(None, device, kernel_xids=xids) for device, xids in codes.items()]

    def fault_since(self, devices: Iterable[Device], since_s: float) -> str | None:
        """Returns the reason for a fault that has begun on one of these devices since then, if any."""
        for name in filter(self.devices.__contains__, devices):
            fault = self.devices[name].last_fault
            if fault.since_s is not None and fault.since_s >= since_s:
                return (_of_nic(name, fault) if isinstance(name, str) else fault).reasons[0]
        return None

    def inject(self, device: Device, health: Health, actor: str, now_s: float) -> None:
        self.devices[device].injected = Verdict(health, (f"{_INJECTED}: by {actor}",), now_s)

    def repair(self, device: Device, now_s: float, fresh_since_s: float) -> None:
        """Repairs one device, or all of them if `device` is None."""
        for name in self.devices if device is None else (device,):
            self.devices[name].repair(now_s, fresh_since_s)

    def adopt(self, key: Device, logged: Verdict) -> None:
        """Restores a logged verdict, giving each reason to the device and signal that it names."""
        self.known.add(key)
        for match in filter(None, map(_REASON.fullmatch, logged.reasons)):
            device, verdict = (
                self.devices.get(match["nic"] or key),
                replace(logged, reasons=(match["reason"],)),
            )
            if device is not None and match["signal"] == _INJECTED:
                device.injected = verdict
            elif device is not None and match["signal"] in _SIGNALS:
                device.adopt(_SIGNALS[match["signal"]], verdict)

    @property
    def needs_draining(self) -> bool:
        """Whether the readings alone call for a drain. Injected faults are exempt from the drain limit."""
        measured = self._combine_with_nics({name: device.verdict for name, device in self.devices.items()})
        return any(verdict.drains for verdict in measured.values())

    def verdicts(self, *, drain_limited: bool) -> Verdicts:
        by_device = {}
        for name, device in self.devices.items():
            measured = device.verdict
            if drain_limited and measured.drains:
                measured = Verdict("throttled", (*measured.reasons, _DRAIN_LIMITED), measured.since_s)
            by_device[name] = worst((measured, device.injected))
        nics = {
            name: verdict for name, verdict in by_device.items() if isinstance(name, str) and verdict.severity
        }
        return self._combine_with_nics(by_device) | nics

    def _combine_with_nics(self, by_device: Mapping[Device, Verdict]) -> Verdicts:
        """Returns the node's and the GPUs' unhealthy verdicts. A GPU is no better than its best near NIC."""
        verdicts: Verdicts = {None: by_device[None]}
        for gpu in range(self.wiring.gpus):
            nics = [_of_nic(name, by_device[name]) for name in self._near_nics[gpu]]
            best = min(nics, key=lambda verdict: verdict.severity, default=HEALTHY)
            verdicts[gpu] = worst((by_device[gpu], *(nic for nic in nics if nic.health == best.health)))
        return {key: verdict for key, verdict in verdicts.items() if verdict.severity}

    def _count_failure(self, evidence: Verdict, now_s: float) -> Verdict:
        """Counts a failure, and notes a repeat in the verdict. Devices that fail together count once."""
        count, last_s = self._failures.get(evidence.health, (0, now_s))
        if now_s - last_s > self._rules.forget_s:
            count = 0
        if not count or all(device.verdict.health != evidence.health for device in self.devices.values()):
            count += 1
        self._failures[evidence.health] = count, now_s
        if count == 1:
            return evidence
        recovery_s = self._recovery_s(evidence.health)
        note = f"repeated: {count} times on this node, so it needs {recovery_s:g} s of good readings"
        return replace(evidence, reasons=(*evidence.reasons, note))

    def _recovery_s(self, health: Health) -> float:
        count = self._failures.get(health, (1, 0))[0]
        if health == "down" and count == 1:
            return 0  # every node is down once, when it joins or reboots
        doubled_s = self._rules.recover_s * 2.0 ** min(count - 1, _MAX_DOUBLINGS)
        return min(doubled_s, max(self._rules.most_out_s, self._rules.recover_s))


def _is_of_gpu(reading: Reading) -> bool:
    return isinstance(reading.device, int) or Signal.MISSING in reading.values


@lru_cache(maxsize=1024)
def _near_nics(wiring: Wiring) -> list[list[str]]:
    return [[nic.name for nic in wiring.near_nics(gpu)] for gpu in range(wiring.gpus)]


def _of_nic(name: str, verdict: Verdict) -> Verdict:
    health = "faulty" if verdict.drains else verdict.health
    return Verdict(health, tuple(f"NIC {name} {reason}" for reason in verdict.reasons), verdict.since_s)
