"""Runs one seed: jobs under faults at first, and then without faults until every job has ended."""

from collections.abc import Callable
from functools import partial
from random import Random

from msgspec.structs import replace

from spanloom_gateway.core.commands import OPERATOR, Command, DeclareLost
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.fold.fold import Fold
from spanloom_schemas.log.chain import BrokenLogError
from spanloom_schemas.log.decisions import LogRestored
from spanloom_schemas.log.gang import AttemptId, SpineHold
from spanloom_schemas.log.observations import HealthChanged, Observation, SpineReported
from spanloom_schemas.log.packing import FORMAT_VERSION
from spanloom_schemas.log.records import Body, Entry, encode_record, make_record
from spanloom_schemas.wire.assignments import Assignments, Heartbeat
from spanloom_sim.clock import Clock
from spanloom_sim.faults import checkers
from spanloom_sim.faults.checkers import ViolationError
from spanloom_sim.faults.edge import Edge, Site
from spanloom_sim.faults.environment import TICK_S, Environment, Machines, Network, Stream
from spanloom_sim.faults.fabric_driver import FabricDriver
from spanloom_sim.faults.gateway import Gateway
from spanloom_sim.faults.scenario import ACTOR, LINK_GBPS, START_TIMEOUT_S, Users, random_region

_FAULTS_PER_SEED = 7
_FAULTS_END_S = 40
_STABLE_FROM_S = _FAULTS_END_S + 16  # by when every delayed message has arrived
_TIMEOUT_S = 1200
_FIRST_KILL_S = 3 * TICK_S  # the longest that a new edge takes to kill orphans that are overdue


def play(seed: int) -> None:
    """Runs one seed. Raises ViolationError, whose message begins with the seed, if a property fails."""
    try:
        _Simulation(seed).run()
    except (ViolationError, BrokenLogError) as error:
        raise ViolationError(f"seed {seed}: {error}") from error
    except Exception as error:
        raise ViolationError(f"seed {seed}: a core raised {error!r}") from error


class _Simulation:
    def __init__(self, seed: int) -> None:
        clock, rng = Clock(), Random(seed)
        network, self._region = Network(clock, rng, _FAULTS_END_S), random_region(rng)
        self._env = env = Environment(
            clock, rng, network, Stream(network), Machines(), _FAULTS_END_S, self._check
        )
        self._driver = FabricDriver(env)
        self._gateways = [
            Gateway(env, name, self._region.config, self._driver, self._publish) for name in ("one", "two")
        ]
        self._sites = [
            Site(name, hardware, rng.random() < 0.5) for name, hardware in self._region.hardware.items()
        ]
        self._edges = {site.cluster: Edge(env, site, self._heartbeat) for site in self._sites}
        self._users = Users(env, self._send_command)
        self._declared_lost: set[str] = set()
        self._incarnation = 1
        # Each run's spine bandwidth, kept here because a restore may lose it from the log.
        self._spines: dict[AttemptId, tuple[SpineHold, ...]] = {}
        faults = [self._crash, self._pause, self._force_takeover, self._disconnect, self._disconnect]
        faults += [self._restore, self._break_node, self._degrade_spine]
        faults += [self._users.cancel_or_reprioritise, self._users.resize_or_update]
        for _ in range(_FAULTS_PER_SEED):
            clock.at(rng.uniform(2, _FAULTS_END_S), rng.choice(faults))
        clock.at(_STABLE_FROM_S, self._repair_all)

    def run(self) -> None:
        env, clock = self._env, self._env.clock
        partial_gangs = checkers.PartialGangs(START_TIMEOUT_S + 4 * TICK_S)
        for tick_s in range(0, _TIMEOUT_S, TICK_S):
            while (next_s := clock.next_s()) is not None and next_s <= tick_s:
                clock.advance_to(next_s)
            self._supervise()
            checkers.jobs_stay_in_their_slice(self._state, env.machines)
            if tick_s > _STABLE_FROM_S:
                self._end_long_running()
                partial_gangs.check(env.machines, tick_s)
                if self._is_finished():
                    break
        unanswered = {submit.job for submit in self._users.unanswered}
        checkers.progress(self._state, self._users.acknowledged | unanswered)
        checkers.no_leaked_reservation(self._state, env.machines, self._driver)
        checkers.audit_and_replay_agree(env.stream.entries, [gateway.fold for gateway in self._gateways])

    @property
    def _state(self) -> RegionState:
        """The state of the gateway that has read furthest."""
        return max((gateway.fold for gateway in self._gateways), key=lambda fold: fold.sequence).state

    def _is_finished(self) -> bool:
        state, driver = self._state, self._driver
        booked = [
            *state.attempts,
            *(part for report, _ in state.contact.unknown_parts.values() for part in report.parts),
        ]
        fabric = state.fabric.circuits or state.fabric.partitions or driver.circuits or driver.partitions
        is_busy = booked or fabric or state.calendar or self._env.machines.running or self._users.unanswered
        return len(state.jobs.finished) == len(state.jobs) and not is_busy

    def _check(self) -> None:
        """Checks the safety properties. It is called whenever workers start or the fabric changes."""
        machines, state = self._env.machines, self._state
        self._record_spines(state)
        self._write_off(state)
        checkers.no_double_booking(machines)
        checkers.no_two_live_attempts(machines)
        checkers.no_passed_ceiling(machines, self._incarnation)
        checkers.jobs_stay_in_their_slice(state, machines)
        checkers.no_port_or_key_twice(self._driver)
        checkers.slices_keep_their_keys(self._driver, machines)
        if self._region.config.switches:
            checkers.circuits_carry_the_traffic(self._driver, machines, self._spines)

    def _record_spines(self, state: RegionState) -> None:
        self._spines |= {run.attempt: run.placement.spine for job in state.jobs.by_age for run in job.runs}

    def _write_off(self, state: RegionState) -> None:
        """Exempts from the checkers the unbooked parts that run under a risk stated in operations.md."""
        machines, now_s = self._env.machines, self._env.clock.now_s
        for (attempt, cluster), workers in machines.running.items():
            edge, booked = self._edges[cluster], state.attempts.get(attempt)
            is_unattended = not edge.is_alive or now_s < edge.started_s + _FIRST_KILL_S
            is_at_risk = cluster in self._declared_lost or (workers.gang.lost_after_s and is_unattended)
            if is_at_risk and (booked is None or cluster in booked.gone):
                machines.written_off.add((attempt, cluster))

    def _supervise(self) -> None:
        """Restarts crashed processes, lets a standby take over if no leader can act, and retries requests."""
        env = self._env
        for site in self._sites:
            if not self._edges[site.cluster].is_alive and not env.inject_fault(0.5):
                self._edges[site.cluster] = Edge(env, site, self._heartbeat)
        for gateway in self._gateways:
            if not gateway.is_up and not env.inject_fault(0.5):
                gateway.restart()
        disconnected = env.network.disconnected
        if not any(
            gateway.is_leader and not gateway.is_paused and gateway.name not in disconnected
            for gateway in self._gateways
        ):
            env.rng.choice(self._gateways).take_over()
        refused = [command for gateway in self._gateways for command in gateway.refused]
        self._users.collect_answers(self._state, refused)
        self._users.retry()

    def _end_long_running(self) -> None:
        """Cancels slices and services, and kills the replicas of any service that a restore has lost."""
        self._users.wind_up(self._state)
        machines = self._env.machines
        for site in self._sites:
            for attempt, workers in machines.of_cluster(site.cluster).items():
                if workers.gang.serving and workers.gang.serving.service not in self._state.jobs:
                    machines.end((attempt, site.cluster), "failed")
                    site.on_exit(attempt, "failed")

    def _send_command(self, command: Command) -> None:
        for gateway in self._gateways:
            if gateway.is_leader and command not in gateway.commands:
                gateway.commands.append(command)

    def _heartbeat(self, cluster: str, heartbeat: Heartbeat, answered: Callable[[], None]) -> None:
        for gateway in self._gateways:
            if gateway.is_leader:
                on_heartbeat = partial(gateway.on_heartbeat, cluster, heartbeat, answered)
                self._env.network.send((cluster, gateway.name), on_heartbeat)

    def _publish(self, gateway: str, cluster: str, assignments: Assignments) -> None:
        self._env.network.send((gateway, cluster), lambda: self._edges[cluster].receive(assignments))

    def _undo_later(self, undo: Callable[[], None]) -> None:
        env = self._env
        env.after(min(env.rng.uniform(1, 25), _STABLE_FROM_S - env.clock.now_s), undo)

    def _crash(self) -> None:
        processes: list[Gateway | Edge] = [*self._gateways, *self._edges.values()]
        self._env.rng.choice(processes).crash()

    def _pause(self) -> None:
        gateway = self._env.rng.choice(self._gateways)
        gateway.is_paused = True
        self._undo_later(partial(setattr, gateway, "is_paused", False))

    def _force_takeover(self) -> None:
        self._env.rng.choice(self._gateways).take_over()

    def _disconnect(self) -> None:
        env = self._env
        name = env.rng.choice([*self._edges, *self._edges, *(gateway.name for gateway in self._gateways)])
        env.network.disconnected.add(name)
        self._undo_later(partial(env.network.disconnected.discard, name))
        if name in self._edges and env.rng.random() < 0.3:
            env.after(10, partial(self._declare_lost, name))
        if name in self._edges and env.rng.random() < 0.3:
            env.after(1, lambda: self._edges[name].crash())

    def _declare_lost(self, cluster: str) -> None:
        self._declared_lost.add(cluster)
        self._send_command(DeclareLost(ACTOR, cluster))

    def _restore(self) -> None:
        """Restores the log from an archive that ends at a random record. Later jobs are lost."""
        env, stream = self._env, self._env.stream
        if not stream.fence:
            return
        latest = _replay(stream.entries).state
        self._record_spines(latest)
        self._write_off(latest)
        self._users.collect_answers(latest, [])
        first = next(entry.sequence for entry in stream.entries if entry.holds_decisions)
        stream.truncate(env.rng.randint(first, len(stream.entries)))
        fold = _replay(stream.entries)
        self._users.acknowledged &= fold.state.jobs.keys()
        self._incarnation += 1
        for gateway in self._gateways:
            gateway.forget_log()
        for edge in self._edges.values():
            if env.rng.random() < 0.3:
                edge.crash()
        mark = LogRestored(env.clock.now_s + 1, OPERATOR, self._incarnation)
        body = Body(FORMAT_VERSION, self._incarnation, fold.epoch + 1, fold.sequence, [mark])
        stream.append_decisions(encode_record(make_record(body, fold.chain.head.hash)), stream.fence)

    def _break_node(self) -> None:
        rng = self._env.rng
        cluster = rng.choice(list(self._edges))
        node = f"{cluster}{rng.randrange(3)}"
        self._observe(HealthChanged(cluster, node, rng.choice(["down", "throttled"])))

    def _degrade_spine(self) -> None:
        self._driver.is_stalled = True
        self._undo_later(partial(setattr, self._driver, "is_stalled", False))
        for link in self._region.hardware["a"].links:
            self._observe(SpineReported("a", (replace(link, working_gbps=LINK_GBPS // 2),)))

    def _repair_all(self) -> None:
        self._supervise()
        for cluster, hardware in self._region.hardware.items():
            self._observe(SpineReported(cluster, hardware.links))
            for node in hardware.inventory.groups[0].names:
                self._observe(HealthChanged(cluster, node, "healthy"))

    def _observe(self, observation: Observation) -> None:
        self._edges[observation.cluster].emit([observation])


def _replay(entries: list[Entry]) -> Fold:
    fold = Fold()
    for entry in entries:
        fold.apply(entry)
    return fold
