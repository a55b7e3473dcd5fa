"""One node's devices, and the verdicts on it and on its GPUs that the log should hold."""

import re
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from spanloom_edge.core.health.device import DeviceHealth
from spanloom_edge.core.health.readings import Device, Reading, Signal
from spanloom_edge.core.health.rules import HEALTHY, Verdict, worst
from spanloom_schemas.spec.hardware import Health, Wiring
from spanloom_schemas.spec.telemetry import Rules

Verdicts = dict[int | None, Verdict]  # that are not healthy, by GPU; None is the node

_INJECTED = "injected"
_HELD_BACK = "drain_limit: it would be drained, but too many nodes are already"
_REASON = re.compile(r"(?:NIC (?P<nic>.+?) )?(?P<own>(?P<signal>\w+): .*)")
_SIGNALS = {signal.value: signal for signal in Signal}
_MAX_DOUBLINGS = 32


class NodeHealth:
    def __init__(self, wiring: Wiring, rules: Rules, now_s: float) -> None:
        self.wiring = wiring
        self.watched_since_s = now_s
        names: list[Device] = [None, *range(wiring.gpus), *(nic.name for nic in wiring.nics)]
        self.devices = {name: DeviceHealth(rules) for name in names}
        self.told: Verdicts = {}  # what the log holds, or soon will
        self.known: set[int | None] = set()  # whose verdict in the log, if any, is from this life or adopted
        self._rules = rules
        self._gpu_at: dict[str, Device] = {}  # by PCI address
        self._failures: dict[Health, tuple[int, float]] = {}  # how many, and when the last began

    def observe(self, source: str, reading: Reading, now_s: float) -> bool:
        """Whether a verdict changed. Devices that the inventory does not list are of no concern."""
        device = self.devices.get(reading.device)
        if device is None or not reading.usable:
            return False
        if reading.bus:
            self._gpu_at[reading.bus] = reading.device
        before, evidence = device.verdict, device.observe(source, reading, now_s)
        if evidence.severity > before.severity:
            evidence = self._count_failure(evidence, now_s)
        elif not before.severity:
            return False
        device.settle(evidence, now_s, self._stay_out_s(before.health))
        return device.verdict is not before

    def locate(self, logged: Iterable[Reading]) -> list[Reading]:
        """A kernel log as a reading of each GPU. An address that no other source gave counts for the node."""
        codes: dict[Device, tuple[int, ...]] = dict.fromkeys((None, *range(self.wiring.gpus)), ())
        for reading in logged:
            codes[self._gpu_at.get(reading.bus or "")] += reading.kernel_xids or ()
        return [Reading(None, device, kernel_xids=xids) for device, xids in codes.items()]

    def inject(self, device: Device, health: Health, actor: str, now_s: float) -> None:
        self.devices[device].injected = Verdict(health, (f"{_INJECTED}: by {actor}",), now_s)

    def repair(self, device: Device, now_s: float, fresh_since_s: float) -> None:
        """Of the node, it covers every device."""
        for name in self.devices if device is None else (device,):
            self.devices[name].repair(now_s, fresh_since_s)

    def adopt(self, gpu: int | None, logged: Verdict) -> None:
        """Gives each reason back to the device and the signal that it came from."""
        self.known.add(gpu)
        for match in filter(None, map(_REASON.fullmatch, logged.reasons)):
            device, verdict = self.devices.get(match["nic"] or gpu), replace(logged, reasons=(match["own"],))
            if device is not None and match["signal"] == _INJECTED:
                device.injected = verdict
            elif device is not None and match["signal"] in _SIGNALS:
                device.adopt(_SIGNALS[match["signal"]], verdict)

    @property
    def needs_draining(self) -> bool:
        """By its readings alone: what an operator injects is not the work of a bad sensor."""
        sensed = self._through_nics({name: device.verdict for name, device in self.devices.items()})
        return any(verdict.drains for verdict in sensed.values())

    def verdicts(self, *, held_back: bool) -> Verdicts:
        own = {}
        for name, device in self.devices.items():
            sensed = device.verdict
            if held_back and sensed.drains:
                sensed = Verdict("throttled", (*sensed.reasons, _HELD_BACK), sensed.since_s)
            own[name] = worst((sensed, device.injected))
        return self._through_nics(own)

    def _through_nics(self, own: Mapping[Device, Verdict]) -> Verdicts:
        """A GPU is no better than the best of its nearest NICs."""
        verdicts: Verdicts = {None: own[None]}
        for gpu in range(self.wiring.gpus):
            nics = [_of_nic(nic.name, own[nic.name]) for nic in self.wiring.nics if gpu in nic.gpus]
            best = min(nics, key=lambda verdict: verdict.severity, default=HEALTHY)
            verdicts[gpu] = worst((own[gpu], *(nic for nic in nics if nic.health == best.health)))
        return {key: verdict for key, verdict in verdicts.items() if verdict.severity}

    def _count_failure(self, evidence: Verdict, now_s: float) -> Verdict:
        """Devices that fail together count once."""
        count, last_s = self._failures.get(evidence.health, (0, now_s))
        if now_s - last_s > self._rules.forget_s:
            count = 0
        if not count or all(device.verdict.health != evidence.health for device in self.devices.values()):
            count += 1
        self._failures[evidence.health] = count, now_s
        if count == 1:
            return evidence
        stay_out_s = self._stay_out_s(evidence.health)
        note = f"repeated: {count} times on this node, so it needs {stay_out_s:g} s of good readings"
        return replace(evidence, reasons=(*evidence.reasons, note))

    def _stay_out_s(self, health: Health) -> float:
        count = self._failures.get(health, (1, 0))[0]
        if health == "down" and count == 1:
            return 0  # every node is down once, when it joins or reboots
        doubled_s = self._rules.recover_s * 2.0 ** min(count - 1, _MAX_DOUBLINGS)
        return min(doubled_s, max(self._rules.most_out_s, self._rules.recover_s))


def _of_nic(name: str, verdict: Verdict) -> Verdict:
    health = "faulty" if verdict.drains else verdict.health
    return Verdict(health, tuple(f"NIC {name} {reason}" for reason in verdict.reasons), verdict.since_s)
