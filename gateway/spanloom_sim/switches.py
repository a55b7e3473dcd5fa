"""Plays the fabric driver, on the virtual clock."""

from collections.abc import Callable

from spanloom_gateway.core.assignments.fabric import ModelledSwitches, desired_fabric
from spanloom_gateway.core.commands import ReportFabric
from spanloom_gateway.core.state.region import RegionState
from spanloom_sim.clock import Clock


class Switches:
    def __init__(self, clock: Clock, command: Callable[[ReportFabric], bool]) -> None:
        self._clock = clock
        self._command = command
        self._model = ModelledSwitches()
        self._alarm_s: float | None = None

    def follow(self, state: RegionState) -> bool:
        """Whether that led to any event."""
        if state.fabric.confirmed == state.fabric.version or not (desired := desired_fabric(state)):
            return False
        applied = self._model.put(desired, state.config.switches, self._clock.now_s)
        if (next_s := self._model.next_s()) is not None and next_s != self._alarm_s:
            self._alarm_s = next_s
            self._clock.at(next_s, lambda: None)  # only so that the world looks again then
        return self._command(ReportFabric(applied))
