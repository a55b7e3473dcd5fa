"""The gateway's core and an edge's core for each cluster, joined by messages that take no time."""

from collections import deque
from collections.abc import Callable

from spanloom_edge.core.instructions import Effects, Instruction
from spanloom_edge.core.inventory import report_hardware
from spanloom_edge.core.reconcile.reconciler import Reconciler
from spanloom_gateway.core.commands import Command, Configure, Schedule
from spanloom_gateway.core.decide import decide
from spanloom_gateway.core.evolve import evolve
from spanloom_gateway.core.placement.search import Search, find_placement
from spanloom_gateway.core.projection import Projection
from spanloom_gateway.core.state import RegionState
from spanloom_gateway.core.wakeups import next_deadline_s
from spanloom_schemas.log.decisions import Decision, LogOpened
from spanloom_schemas.log.observations import Observation
from spanloom_schemas.spec.region import Region
from spanloom_sim.clock import Clock
from spanloom_sim.switches import Switches
from spanloom_sim.workload import Workload

ACTOR = "simulator"


class World:
    def __init__(self, region: Region, search: Search = find_placement) -> None:
        self.state = RegionState()
        self.clock = Clock()
        self.workload = Workload(self.clock, self._carry_out)
        self._switches = Switches(self.clock, self.command)
        self._search = search
        self._sequence = 0
        self._projection = Projection()
        self._edges: dict[str, Reconciler] = {}
        self.record(LogOpened(0, "simulated", 1))
        self.command(Configure(ACTOR, region.config))
        self._projection.changes(self.state, self._sequence, 0)
        for cluster, hardware in region.hardware.items():
            edge = self._edges[cluster] = Reconciler(cluster, hardware.inventory)
            edge.assign(self._projection.whole(self.state, cluster, 0), 0)
            for observation in report_hardware(cluster, hardware):
                self.record(observation)

    def record(self, event: Decision | Observation) -> None:
        self._sequence += 1
        evolve(self.state, event)

    def command(self, command: Command) -> bool:
        """Whether it led to any event."""
        events = decide(self.state, command, self.clock.now_s, self._search)
        for event in events:
            self.record(event)
        return bool(events)

    def run_until(self, until_s: float, on_time: Callable[[float], None] = lambda _: None) -> None:
        """Leaves the clock at the last instant at which anything happened."""
        while True:
            self._deliver_assignments()
            if self.command(Schedule()) or self._switches.follow(self.state):
                continue
            times_s = [
                time_s
                for time_s in (self.clock.next_s(), next_deadline_s(self.state, self.clock.now_s))
                if time_s is not None
            ]
            if not times_s or min(times_s) > until_s:
                return
            self.state.federation.refresh_indexes()
            self.clock.advance_to(min(times_s))
            on_time(self.clock.now_s)

    def _deliver_assignments(self) -> None:
        now_s = self.clock.now_s
        while self.state.changed:
            for cluster, assignments in self._projection.changes(self.state, self._sequence, now_s).items():
                edge = self._edges[cluster]
                edge.confirm(now_s)
                self._carry_out(edge, edge.assign(assignments, now_s))

    def _carry_out(self, edge: Reconciler, effects: Effects) -> None:
        pending = deque(effects)
        while pending:
            effect = pending.popleft()
            if isinstance(effect, Instruction):
                pending += self.workload.obey(edge, effect)
            else:
                self.record(effect)
