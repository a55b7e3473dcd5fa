"""A simulated gateway: the production fold, decisions and projection, with a modelled writer and liveness."""

from collections.abc import Callable
from functools import partial

import msgspec

from spanloom_gateway.core.assignments.edges import Projection
from spanloom_gateway.core.assignments.fabric import desired_fabric
from spanloom_gateway.core.commands import OPERATOR, Command, Configure, RefusedError, ReportFabric, SetSilent
from spanloom_gateway.core.decide.dispatch import decide
from spanloom_gateway.core.decide.memory import LeaderMemory
from spanloom_gateway.core.decide.record import next_record
from spanloom_gateway.core.snapshot import restore, save
from spanloom_gateway.fold.fold import Fold
from spanloom_schemas.log.decisions import Decision, LogOpened, WriterStarted
from spanloom_schemas.log.packing import FORMAT_VERSION, MAX_MESSAGE_BYTES
from spanloom_schemas.log.records import Body, Record, encode_record, make_record
from spanloom_schemas.log.saved_state import SavedState
from spanloom_schemas.spec.region import RegionConfig
from spanloom_schemas.wire.assignments import Assignments, Heartbeat
from spanloom_sim.faults.environment import TICK_S, Environment
from spanloom_sim.faults.fabric_driver import FabricDriver

_CRASH_CHANCE = 0.005  # at each step


class Gateway:
    def __init__(
        self,
        env: Environment,
        name: str,
        config: RegionConfig,
        driver: FabricDriver,
        publish: Callable[[str, str, Assignments], None],
    ) -> None:
        self.name = name
        self.fold = Fold()
        self.is_up = True
        self.is_paused = False
        self.is_leader = False  # in its own belief: a deposed leader may not know yet
        self.commands: list[Command] = []
        self.refused: list[Command] = []
        self._env = env
        self._config = config
        self._driver = driver
        self._publish = publish
        self._skew_s = env.rng.uniform(-0.5, 0.5)
        self._projection = Projection()
        self._epoch = self._fence = 0
        self._in_flight: tuple[bytes, str] | None = None  # the record and its hash
        self._heard_s: dict[str, float] = {}
        self._sessions: dict[str, str] = {}
        self._memory = LeaderMemory()
        env.stream.readers[name] = self.read_up_to
        self._tick()

    def crash(self) -> None:
        self.is_up = self.is_leader = False
        self._in_flight = None
        self.commands.clear()

    def forget_log(self) -> None:
        """Stops the gateway for a restore. It reads the new stream from its start."""
        self.crash()
        self.fold = Fold()

    def restart(self) -> None:
        """Restarts from a snapshot of the state that it had reached."""
        self.is_up = True
        if self.fold.state.log.id:
            snapshot = msgspec.json.encode(save(self.fold.state))
            self.fold.state = restore(msgspec.json.decode(snapshot, type=SavedState))

    def take_over(self) -> None:
        """Tries to become the leader by writing a record. The fence decides whether it does."""
        if self._is_running() and not self.is_leader and self._in_flight is None:
            state, now_s = self.fold.state, self._now_s()
            opening: list[Decision] = []
            if not state.log.id:
                configured = decide(state, Configure(OPERATOR, self._config), now_s)
                opening = [LogOpened(now_s, "faults", 1, FORMAT_VERSION), *configured]
            self._epoch, self._fence = self.fold.epoch + 1, self.fold.fence
            self._heard_s = dict.fromkeys(self._config.clusters, now_s)
            self._write([*opening, WriterStarted(now_s, self.name)])

    def on_heartbeat(self, cluster: str, heartbeat: Heartbeat, answered: Callable[[], None]) -> None:
        if not (self._is_running() and self.is_leader):
            return
        self._heard_s[cluster] = self._now_s()
        if cluster in self.fold.state.silent:
            self.commands.append(SetSilent(cluster, False))
        else:
            self._env.network.send((self.name, cluster), answered)
        incarnation = self.fold.state.log.incarnation
        expected = self._sessions.get(cluster), incarnation, self._projection.version(cluster)
        if (heartbeat.session, heartbeat.incarnation, heartbeat.version) != expected:
            self._sessions[cluster] = heartbeat.session
            self._publish(self.name, cluster, self._projection.whole(self.fold.state, cluster, self._now_s()))

    def read_up_to(self, sequence: int) -> None:
        """Applies the log up to `sequence`. A leader then publishes assignments and decides."""
        if not self._is_running():
            return
        for entry in self._env.stream.entries[self.fold.sequence : sequence]:
            self.fold.apply(entry)
        if self._env.inject_fault(_CRASH_CHANCE):
            self.crash()
            return
        if self.fold.fence != self._fence:
            was_leader = self.is_leader
            self.is_leader = self._in_flight is not None and self._in_flight[1] == self.fold.fence_hash
            self._in_flight, self._fence = None, self.fold.fence
            if self.is_leader and not was_leader:
                self._begin_term()
        if self.is_leader:
            changes = self._projection.changes(self.fold.state, self.fold.sequence, self._now_s())
            for cluster, assignments in changes.items():
                self._publish(self.name, cluster, assignments)
            self._decide()

    def _begin_term(self) -> None:
        self._projection = Projection(self._epoch, self.name)
        self._sessions = {}
        self._memory = LeaderMemory()
        self.fold.state.attempts.changed.update(dict.fromkeys(self.fold.state.attempts))

    def _on_fabric_report(self, epoch: int, report: ReportFabric) -> None:
        if self.is_leader and epoch == self._epoch:
            self.commands.append(report)

    def _is_running(self) -> bool:
        return self.is_up and not self.is_paused

    def _now_s(self) -> float:
        return self._env.clock.now_s + self._skew_s + 1

    def _tick(self) -> None:
        self._env.after(TICK_S, self._tick)
        if not self._is_running():
            return
        self._send()
        if self.is_leader:
            since_s = self._now_s() - self._config.policy.silent_after_s
            self.commands += [
                SetSilent(cluster, True) for cluster, at_s in self._heard_s.items() if at_s < since_s
            ]
            if desired := desired_fabric(self.fold.state):
                self._driver.call(self.name, desired, partial(self._on_fabric_report, self._epoch))
        self._env.network.send((self.name,), partial(self.read_up_to, len(self._env.stream.entries)))

    def _decide(self) -> None:
        if self._in_flight is not None:
            return
        commands = [(command, None) for command in self.commands]
        proposal = next_record(self.fold.state, self._memory, commands, self._now_s(), fits=self._fits)
        if error := proposal.round_error or next(iter(proposal.job_errors.values()), None):
            raise error
        for command, error in zip(self.commands, proposal.outcomes, strict=False):
            if isinstance(error, RefusedError):
                self.refused.append(command)
            elif error:
                raise error
        del self.commands[: len(proposal.outcomes)]
        if proposal.events:
            self._write(proposal.events)

    def _fits(self, events: list[Decision]) -> bool:
        return len(encode_record(self._record(events))) <= MAX_MESSAGE_BYTES

    def _record(self, events: list[Decision]) -> Record:
        incarnation = self.fold.state.log.incarnation or 1
        body = Body(FORMAT_VERSION, incarnation, self._epoch, self.fold.sequence, events)
        return make_record(body, self.fold.chain.head.hash)

    def _write(self, events: list[Decision]) -> None:
        record = self._record(events)
        self._in_flight = (encode_record(record), record.hash)
        self._send()

    def _send(self) -> None:
        if self._in_flight is not None:
            store = partial(self._store, self.fold, self._in_flight[0], self._fence)
            self._env.network.send((self.name,), store)

    def _store(self, fold: Fold, data: bytes, fence: int) -> None:
        if fold is self.fold:  # a write to a stream that is lost is lost with it
            self._env.stream.append_decisions(data, fence)
