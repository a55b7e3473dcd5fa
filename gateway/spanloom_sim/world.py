"""The gateway's core and one edge core for each cluster, joined by messages that take no time."""

from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from spanloom_edge.core.instructions import Effects, Instruction
from spanloom_edge.core.inventory import report_hardware
from spanloom_edge.core.reconcile.reconciler import Reconciler
from spanloom_gateway.core.assignments.edges import Projection
from spanloom_gateway.core.assignments.fabric import ModelledSwitches, desired_fabric
from spanloom_gateway.core.commands import Command, Configure, ReportFabric, Schedule, Submit
from spanloom_gateway.core.decide.memory import LeaderMemory
from spanloom_gateway.core.decide.record import next_record
from spanloom_gateway.core.evolve.dispatch import evolve
from spanloom_gateway.core.placement.search import Search, find_placement
from spanloom_gateway.core.state.job import earliest
from spanloom_gateway.core.state.region import RegionState
from spanloom_schemas.log.decisions import Decision, LogOpened
from spanloom_schemas.log.observations import Observation
from spanloom_schemas.log.packing import FORMAT_VERSION
from spanloom_schemas.spec.region import Region
from spanloom_schemas.spec.scenario import Speed
from spanloom_sim.clock import Clock
from spanloom_sim.speeds import ModelledSpeeds
from spanloom_sim.workload import Workload

ACTOR = "simulator"


class World:
    """A simulated region, which starts with its configuration and hardware recorded."""

    def __init__(self, region: Region, search: Search = find_placement, speed: Speed = "fixed") -> None:
        self.state = RegionState()
        self.memory = LeaderMemory()
        self.clock = Clock()
        self.speeds = ModelledSpeeds(self.state) if speed == "modelled" else None
        self.workload = Workload(self.clock, self._run_effects, self.speeds)
        self._switches = ModelledSwitches()
        self._switches_wake_s: float | None = None
        self._search = search
        self._sequence = 0
        self._projection = Projection()
        self._edges: dict[str, Reconciler] = {}
        self.record(LogOpened(0, "simulated", 1, FORMAT_VERSION))
        self.command(Configure(ACTOR, region.config))
        self._projection.changes(self.state, self._sequence, 0)
        for cluster, hardware in region.hardware.items():
            edge = self._edges[cluster] = Reconciler(cluster, hardware.inventory)
            edge.assign(self._projection.whole(self.state, cluster, 0), 0)
            for observation in report_hardware(cluster, hardware):
                self.record(observation)

    def record(self, event: Decision | Observation) -> None:
        """Applies an event to the state. Every decision and observation passes through here."""
        self._sequence += 1
        evolve(self.state, event)

    def command(self, command: Command) -> bool:
        """Carries out a command at once, or a round if one is due. Returns whether that led to any event."""
        if isinstance(command, Submit):
            command = replace(command, spec=self.workload.as_submitted(command.job, command.spec))
        is_round = isinstance(command, Schedule)
        commands, now_s = [] if is_round else [(command, None)], self.clock.now_s
        proposal = next_record(
            self.state, self.memory, commands, now_s, fits=None, search=self._search, with_round=is_round
        )
        for error in (proposal.round_error, *proposal.job_errors.values(), *proposal.outcomes):
            if error is not None:
                raise error
        for event in proposal.events:
            self.record(event)
        return bool(proposal.events)

    def run_until(self, until_s: float, on_time: Callable[[float], None] = lambda _: None) -> None:
        """Runs up to `until_s`, and leaves the clock at the last instant at which anything happened."""
        while True:
            self._deliver_assignments()
            if self.command(Schedule()) or self._apply_fabric():
                continue
            if self.speeds:
                self.speeds.update(self.workload.set_speed)
            next_s = earliest(self.memory.next_round_s, self.clock.next_s())
            if next_s is None or next_s > until_s:
                return
            self.state.federation.refresh_indexes()
            self.clock.advance_to(next_s)
            self.memory.next_round_s = next_s  # every instant ends with a round
            on_time(self.clock.now_s)

    def _apply_fabric(self) -> bool:
        """Acts as the fabric driver for any unconfirmed change. Returns whether that led to an event."""
        state = self.state
        if state.fabric.confirmed == state.fabric.version or not (desired := desired_fabric(state)):
            return False
        applied = self._switches.put(desired, state.config.switches, self.clock.now_s)
        if (next_s := self._switches.next_s()) is not None and next_s != self._switches_wake_s:
            self._switches_wake_s = next_s
            self.clock.at(next_s, lambda: None)  # wakes the world when the switches have settled
        return self.command(ReportFabric(applied))

    def _deliver_assignments(self) -> None:
        now_s = self.clock.now_s
        while (self.state.attempts.changed or self.state.vetting.questions) and (
            changes := self._projection.changes(self.state, self._sequence, now_s)
        ):
            for cluster, assignments in changes.items():
                edge = self._edges[cluster]
                edge.confirm(now_s)
                self._run_effects(edge, edge.assign(assignments, now_s))

    def _run_effects(self, edge: Reconciler, effects: Effects) -> None:
        pending = deque(effects)
        while pending:
            effect = pending.popleft()
            if isinstance(effect, Instruction):
                pending += self.workload.execute(edge, effect)
            else:
                self.record(effect)
