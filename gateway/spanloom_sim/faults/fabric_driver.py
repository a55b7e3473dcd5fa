"""A simulated fabric driver. It keeps to the contract but fails and stalls, and any leader may call it."""

from collections import Counter
from collections.abc import Callable
from functools import partial

from spanloom_gateway.core.commands import ReportFabric
from spanloom_schemas.log.fabric import Circuit, Partition
from spanloom_schemas.wire.fabric_driver import DesiredFabric
from spanloom_sim.faults.environment import Environment
from spanloom_sim.faults.scenario import SWITCH


class FabricDriver:
    def __init__(self, env: Environment) -> None:
        self.is_stalled = False
        self.circuits: dict[Circuit, float] = {}  # the time from which each carries traffic
        self.partitions: list[Partition] = []
        self._env = env
        self._newest = self._applied = (0, 0)  # an incarnation and a version

    def working_gbps(self) -> Counter[tuple[str, str]]:
        now_s = self._env.clock.now_s
        working = [circuit.between for circuit, ready_s in self.circuits.items() if ready_s <= now_s]
        return Counter(working * int(SWITCH.port_gbps))

    def call(self, gateway: str, desired: DesiredFabric, answer: Callable[[ReportFabric], None]) -> None:
        def serve() -> None:
            if not self.is_stalled:
                self._env.network.send((gateway,), partial(answer, self._put(desired)))

        self._env.network.send((gateway,), serve)

    def _put(self, desired: DesiredFabric) -> ReportFabric:
        """Applies the desired fabric if it is the newest. It may fail before the change or after it."""
        env, now_s = self._env, self._env.clock.now_s
        if (desired.incarnation, desired.version) > self._newest and not env.inject_fault(0.1):
            self._newest, self.partitions = (desired.incarnation, desired.version), desired.partitions
            ready_s = now_s + SWITCH.reconfigure_s
            self.circuits = {circuit: self.circuits.get(circuit, ready_s) for circuit in desired.circuits}
            env.on_change()
        if (desired.incarnation, desired.version) > self._newest or env.inject_fault(0.05):
            return ReportFabric(desired.version, "a mirror is stuck")
        if all(ready_s <= now_s for ready_s in self.circuits.values()):
            self._applied = self._newest
        incarnation, version = self._applied
        return ReportFabric(version if incarnation == desired.incarnation else 0)
