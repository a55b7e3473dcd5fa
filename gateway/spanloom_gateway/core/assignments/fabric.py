"""The circuits and partitions that the fabric driver should set up, and a model of such a driver."""

from collections.abc import Iterable

from spanloom_gateway.core.state.region import RegionState
from spanloom_schemas.log.fabric import Circuit
from spanloom_schemas.spec.region import Switch
from spanloom_schemas.wire.fabric_driver import DesiredFabric


def may_ask(state: RegionState) -> bool:
    """Whether to tell the driver anything. A restored log first waits for gangs that it has lost to end."""
    unknown = (report.parts for report, _ in state.contact.unknown_parts.values())
    # What the lost part of a log had set up must go, even if the rest never asked for anything.
    has_changes = state.fabric.version > 0 or (state.log.incarnation > 1 and state.fabric.is_configured)
    return has_changes and not state.contact.unconfirmed and not any(unknown)


def desired_fabric(state: RegionState) -> DesiredFabric | None:
    fabric, config = state.fabric, state.config
    if not may_ask(state):
        return None
    partitions = [partition for partition, _ in fabric.partitions.values()]
    return DesiredFabric(
        config.name, state.log.id, state.log.incarnation, fabric.version, sorted(fabric.circuits), partitions
    )


class ModelledSwitches:
    """Switches that obey within their `reconfigure_s`, for the simulator and `spanloom up`."""

    def __init__(self) -> None:
        self._applied = 0
        self._ready_s: dict[Circuit, float] = {}
        self._pending_s: dict[int, float] = {}  # when each version takes effect

    def put(self, desired: DesiredFabric, switches: Iterable[Switch], now_s: float) -> int:
        """Returns the newest version that is in effect."""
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
