"""A fabric driver that keeps to the contract, but fails and stalls, and that any leader may call."""

from collections import Counter
from collections.abc import Callable
from functools import partial

from spanloom_gateway.core.commands import ReportFabric
from spanloom_schemas.log.fabric import Circuit, Partition
from spanloom_schemas.wire.fabric_driver import DesiredFabric
from spanloom_sim.faults.plot import SWITCH
from spanloom_sim.faults.stage import Stage


class Driver:
    def __init__(self, stage: Stage) -> None:
        self.is_stalled = False
        self.circuits: dict[Circuit, float] = {}  # with when each carries traffic
        self.partitions: list[Partition] = []
        self._stage = stage
        self._newest = self._applied = (0, 0)  # an incarnation and a version

    def working_gbps(self) -> Counter[tuple[str, str]]:
        working = [
            each.between for each, ready_s in self.circuits.items() if ready_s <= self._stage.clock.now_s
        ]
        return Counter(working * int(SWITCH.port_gbps))

    def call(self, gateway: str, desired: DesiredFabric, answer: Callable[[ReportFabric], None]) -> None:
        def serve() -> None:
            if not self.is_stalled:
                self._stage.network.send((gateway,), partial(answer, self._put(desired)))

        self._stage.network.send((gateway,), serve)

    def _put(self, desired: DesiredFabric) -> ReportFabric:
        """A failure may come before the change, or after it."""
        stage, now_s = self._stage, self._stage.clock.now_s
        if (desired.incarnation, desired.version) > self._newest and not stage.misfortune(0.1):
            self._newest, self.partitions = (desired.incarnation, desired.version), desired.partitions
            ready_s = now_s + SWITCH.reconfigure_s
            self.circuits = {circuit: self.circuits.get(circuit, ready_s) for circuit in desired.circuits}
            stage.on_change()
        if (desired.incarnation, desired.version) > self._newest or stage.misfortune(0.05):
            return ReportFabric(desired.version, "a mirror is stuck")
        if all(ready_s <= now_s for ready_s in self.circuits.values()):
            self._applied = self._newest
        incarnation, version = self._applied
        return ReportFabric(version if incarnation == desired.incarnation else 0)
