"""Switches that do as they are told, in their `reconfigure_s`. For the simulator and `spanloom up`."""

from collections.abc import Iterable

from spanloom_schemas.log.fabric import Circuit
from spanloom_schemas.spec.region import Switch
from spanloom_schemas.wire.fabric_driver import DesiredFabric


class ModelledSwitches:
    def __init__(self) -> None:
        self._applied = 0
        self._ready_s: dict[Circuit, float] = {}
        self._pending_s: dict[int, float] = {}  # when each version takes effect

    def put(self, desired: DesiredFabric, switches: Iterable[Switch], now_s: float) -> int:
        """Gives the newest version that is in effect."""
        if desired.version > max(self._pending_s, default=self._applied):
            takes_s = {switch.name: switch.reconfigure_s for switch in switches}
            self._ready_s = {
                circuit: self._ready_s.get(circuit, now_s + takes_s.get(circuit.switch, 0))
                for circuit in desired.circuits
            }
            self._pending_s[desired.version] = max(self._ready_s.values(), default=now_s)
        done = (version for version, ready_s in self._pending_s.items() if ready_s <= now_s)
        self._applied = max(done, default=self._applied)
        self._pending_s = {
            version: at_s for version, at_s in self._pending_s.items() if version > self._applied
        }
        return self._applied

    def next_s(self) -> float | None:
        return min(self._pending_s.values(), default=None)
