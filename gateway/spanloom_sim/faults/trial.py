"""Plays one seed: jobs and faults until the calm, and then until every job has ended."""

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
from spanloom_sim.faults.driver import Driver
from spanloom_sim.faults.edge import Edge, Site
from spanloom_sim.faults.gateway import Gateway
from spanloom_sim.faults.machines import Machines
from spanloom_sim.faults.network import Network, Stream
from spanloom_sim.faults.plot import LINK_GBPS, START_TIMEOUT_S, random_region
from spanloom_sim.faults.stage import BEAT_S, Stage
from spanloom_sim.faults.users import ACTOR, Users

_FAULTS = 7
_CALM_S = 40
_LATEST_MESSAGE_S = _CALM_S + 16
_GIVE_UP_S = 1200
_FIRST_KILL_S = 3 * BEAT_S  # after its start, by when an edge has killed the survivors whose time is up


def play(seed: int) -> None:
    """Raises ViolationError, whose message begins with the seed."""
    try:
        _Trial(seed).run()
    except (ViolationError, BrokenLogError) as error:
        raise ViolationError(f"seed {seed}: {error}") from error
    except Exception as error:
        raise ViolationError(f"seed {seed}: a core raised {error!r}") from error


class _Trial:
    def __init__(self, seed: int) -> None:
        clock, rng = Clock(), Random(seed)
        network, self._region = Network(clock, rng, _CALM_S), random_region(rng)
        self._stage = stage = Stage(clock, rng, network, Stream(network), Machines(), _CALM_S, self._check)
        self._driver = Driver(stage)
        self._gateways = [
            Gateway(stage, name, self._region.config, self._driver, self._publish) for name in ("one", "two")
        ]
        self._sites = [Site(name, each, rng.random() < 0.5) for name, each in self._region.hardware.items()]
        self._edges = {site.cluster: Edge(stage, site, self._heartbeat) for site in self._sites}
        self._users = Users(stage, self._ask)
        self._declared_lost: set[str] = set()
        self._incarnation = 1
        # As committed, even if a restore loses that.
        self._spines: dict[AttemptId, tuple[SpineHold, ...]] = {}
        faults = (
            *(self._crash, self._pause, self._usurp, self._cut_off, self._cut_off, self._restore),
            *(self._break_node, self._hamper_spine, self._users.meddle, self._users.reshape),
        )
        for _ in range(_FAULTS):
            clock.at(rng.uniform(2, _CALM_S), rng.choice(faults))
        clock.at(_LATEST_MESSAGE_S, self._mend_all)

    def run(self) -> None:
        stage, clock = self._stage, self._stage.clock
        partial_gangs = checkers.PartialGangs(START_TIMEOUT_S + 4 * BEAT_S)
        for beat_s in range(0, _GIVE_UP_S, BEAT_S):
            while (next_s := clock.next_s()) is not None and next_s <= beat_s:
                clock.advance_to(next_s)
            self._tend()
            checkers.jobs_stay_in_their_slice(self._state, stage.machines)
            if beat_s > _LATEST_MESSAGE_S:
                self._wind_up()
                partial_gangs.check(stage.machines, beat_s)
                if self._is_over():
                    break
        checkers.progress(
            self._state, self._users.acknowledged | {each.job for each in self._users.unanswered}
        )
        checkers.no_leaked_reservation(self._state, stage.machines, self._driver)
        checkers.audit_and_replay_agree(stage.stream.entries, [gateway.fold for gateway in self._gateways])

    @property
    def _state(self) -> RegionState:
        """Of the gateway that has read furthest."""
        return max((gateway.fold for gateway in self._gateways), key=lambda fold: fold.sequence).state

    def _is_over(self) -> bool:
        state, driver = self._state, self._driver
        booked = [
            *state.attempts,
            *(part for report, _ in state.contact.unknown_parts.values() for part in report.parts),
        ]
        fabric = state.fabric.circuits or state.fabric.partitions or driver.circuits or driver.partitions
        is_busy = booked or fabric or self._stage.machines.running or self._users.unanswered
        return len(state.jobs.finished) == len(state.jobs) and not is_busy

    def _check(self) -> None:
        machines, state = self._stage.machines, self._state
        self._note_spines(state)
        self._write_off(state)
        checkers.no_double_booking(machines)
        checkers.no_two_live_attempts(machines)
        checkers.no_passed_ceiling(machines, self._incarnation)
        checkers.jobs_stay_in_their_slice(state, machines)
        checkers.no_port_or_key_twice(self._driver)
        checkers.slices_keep_their_keys(self._driver, machines)
        if self._region.config.switches:
            checkers.circuits_carry_the_traffic(self._driver, machines, self._spines)

    def _note_spines(self, state: RegionState) -> None:
        self._spines |= {run.attempt: run.placement.spine for job in state.jobs.by_age for run in job.runs}

    def _write_off(self, state: RegionState) -> None:
        """The two risks that the manual states, for parts that the log no longer books."""
        machines, now_s = self._stage.machines, self._stage.clock.now_s
        for (attempt, cluster), workers in machines.running.items():
            edge, booked = self._edges[cluster], state.attempts.get(attempt)
            is_unattended = not edge.is_alive or now_s < edge.born_s + _FIRST_KILL_S
            is_at_risk = cluster in self._declared_lost or (workers.gang.lost_after_s and is_unattended)
            if is_at_risk and (booked is None or cluster in booked.gone):
                machines.written_off.add((attempt, cluster))

    def _tend(self) -> None:
        """What supervisors, standbys and clients do: restart, take over and try again."""
        stage = self._stage
        for site in self._sites:
            if not self._edges[site.cluster].is_alive and not stage.misfortune(0.5):
                self._edges[site.cluster] = Edge(stage, site, self._heartbeat)
        for gateway in self._gateways:
            if not gateway.is_up and not stage.misfortune(0.5):
                gateway.restart()
        cut_off = stage.network.cut_off
        if not any(each.leads and not each.is_paused and each.name not in cut_off for each in self._gateways):
            stage.rng.choice(self._gateways).take_over()
        self._users.take_answers(
            self._state, [each for gateway in self._gateways for each in gateway.refused]
        )
        self._users.try_again()

    def _wind_up(self) -> None:
        """An operator kills the replicas of a service that a restore has lost."""
        self._users.wind_up(self._state)
        machines = self._stage.machines
        for site in self._sites:
            for attempt, workers in machines.of_cluster(site.cluster).items():
                if workers.gang.serving and workers.gang.serving.service not in self._state.jobs:
                    machines.end((attempt, site.cluster), "failed")
                    site.on_exit(attempt, "failed")

    def _ask(self, command: Command) -> None:
        for gateway in self._gateways:
            if gateway.leads and command not in gateway.commands:
                gateway.commands.append(command)

    def _heartbeat(self, cluster: str, heartbeat: Heartbeat, answered: Callable[[], None]) -> None:
        for gateway in self._gateways:
            if gateway.leads:
                hear = partial(gateway.hear, cluster, heartbeat, answered)
                self._stage.network.send((cluster, gateway.name), hear)

    def _publish(self, gateway: str, cluster: str, assignments: Assignments) -> None:
        self._stage.network.send((gateway, cluster), lambda: self._edges[cluster].receive(assignments))

    def _for_a_while(self, undo: Callable[[], None]) -> None:
        stage = self._stage
        stage.after(min(stage.rng.uniform(1, 25), _LATEST_MESSAGE_S - stage.clock.now_s), undo)

    def _crash(self) -> None:
        self._stage.rng.choice(
            [each.crash for each in self._gateways] + [each.crash for each in self._edges.values()]
        )()

    def _pause(self) -> None:
        gateway = self._stage.rng.choice(self._gateways)
        gateway.is_paused = True
        self._for_a_while(partial(setattr, gateway, "is_paused", False))

    def _usurp(self) -> None:
        self._stage.rng.choice(self._gateways).take_over()

    def _cut_off(self) -> None:
        stage = self._stage
        name = stage.rng.choice([*self._edges, *self._edges, *(gateway.name for gateway in self._gateways)])
        stage.network.cut_off.add(name)
        self._for_a_while(partial(stage.network.cut_off.discard, name))
        if name in self._edges and stage.rng.random() < 0.3:
            stage.after(10, partial(self._declare_lost, name))
        if name in self._edges and stage.rng.random() < 0.3:
            stage.after(1, lambda: self._edges[name].crash())

    def _declare_lost(self, cluster: str) -> None:
        self._declared_lost.add(cluster)
        self._ask(DeclareLost(ACTOR, cluster))

    def _restore(self) -> None:
        """From an archive that may end anywhere. The jobs that it lacks are lost, as the manual says."""
        stage, stream = self._stage, self._stage.stream
        if not stream.fence:
            return
        whole = _replay(stream.entries).state
        self._note_spines(whole)
        self._write_off(whole)
        self._users.take_answers(whole, [])
        first = next(entry.sequence for entry in stream.entries if entry.holds_decisions)
        stream.go_back_to(stage.rng.randint(first, len(stream.entries)))
        fold = _replay(stream.entries)
        self._users.acknowledged &= fold.state.jobs.keys()
        self._incarnation += 1
        for gateway in self._gateways:
            gateway.forget_log()
        for edge in self._edges.values():
            if stage.rng.random() < 0.3:
                edge.crash()
        mark = LogRestored(stage.clock.now_s + 1, OPERATOR, self._incarnation)
        body = Body(FORMAT_VERSION, self._incarnation, fold.epoch + 1, fold.sequence, [mark])
        stream.append_decisions(encode_record(make_record(body, fold.chain.head.hash)), stream.fence)

    def _break_node(self) -> None:
        rng = self._stage.rng
        cluster = rng.choice(list(self._edges))
        self._observe(
            HealthChanged(cluster, f"{cluster}{rng.randrange(3)}", rng.choice(["down", "throttled"]))
        )

    def _hamper_spine(self) -> None:
        self._driver.is_stalled = True
        self._for_a_while(partial(setattr, self._driver, "is_stalled", False))
        for link in self._region.hardware["a"].links:
            self._observe(SpineReported("a", (replace(link, working_gbps=LINK_GBPS // 2),)))

    def _mend_all(self) -> None:
        self._tend()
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
