"""A simulated edge process: the production core, with a modelled outbox, heartbeat and backend."""

from collections import deque
from collections.abc import Callable
from functools import partial

import msgspec
from msgspec import Struct

from spanloom_edge.core.instructions import (
    Adopt,
    Effects,
    Hold,
    Instruction,
    RequestCheckpoint,
    Start,
    Stop,
    Vet,
)
from spanloom_edge.core.inventory import report_hardware
from spanloom_edge.core.reconcile.orphans import Disposition, Orphan
from spanloom_edge.core.reconcile.reconciler import Reconciler
from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.log.observations import Endpoint, Observation, ObservationBatch, PartOutcome
from spanloom_schemas.log.packing import FORMAT_VERSION
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.hardware import ClusterHardware
from spanloom_schemas.wire.assignments import Assignments, Heartbeat, Part
from spanloom_sim.faults.environment import SUBJECTS, TICK_S, Environment, Workers, gpus_of
from spanloom_sim.faults.scenario import CANNOT_RUN

_CRASH_CHANCE = 0.01  # at each step
_REFUSED = Reason("refused", "the backend said no")

# Takes the cluster, its heartbeat, and what to call if the leader answers.
SendHeartbeat = Callable[[str, Heartbeat, Callable[[], None]], None]


class Site(Struct):
    """The state of a cluster that outlives a crash of its edge."""

    cluster: str
    hardware: ClusterHardware
    keeps_workers: bool  # as Kubernetes does. Otherwise they die with the edge.
    confirmed_s: float | None = None  # the last contact as noted on the Lease, by the true clock
    on_exit: Callable[[AttemptId, PartOutcome], None] = lambda attempt, outcome: None


class Edge:
    """One edge process, from its start until it crashes. A restart makes a new instance."""

    def __init__(self, env: Environment, site: Site, heartbeat: SendHeartbeat) -> None:
        self.is_alive = True
        self.started_s = env.clock.now_s
        self._env = env
        self._site = site
        self._cluster = site.cluster
        self._heartbeat = heartbeat
        self._session = f"{env.rng.getrandbits(48):x}"
        self._core = Reconciler(site.cluster, site.hardware.inventory, self._session)
        self._clock_rate, self._clock_offset_s = env.rng.uniform(0.97, 1.03), env.rng.uniform(0, 1e6)
        self._waiting: list[Observation] = report_hardware(site.cluster, site.hardware)
        self._in_flight: ObservationBatch | None = None
        self._batches = 0
        self._parts: set[AttemptId] = set()
        site.on_exit = self._notice_exit
        ago_s = 0 if site.confirmed_s is None else self.started_s - site.confirmed_s
        self._core.restore_contact(self._now_s() - ago_s, self._now_s())
        self._tick()

    def crash(self) -> None:
        self.is_alive = False
        for attempt, workers in self._env.machines.of_cluster(self._cluster).items():
            if workers.gang.is_slice or not self._site.keeps_workers:
                self._env.machines.end((attempt, self._cluster), "lost")

    def receive(self, assignments: Assignments) -> None:
        if self.is_alive:
            log_changes = self._core.log_changes
            effects = self._core.assign(assignments, self._now_s())
            if self._core.log_changes != log_changes:
                self._waiting += report_hardware(self._cluster, self._site.hardware)
            self.emit(effects)

    def emit(self, effects: Effects) -> None:
        """Executes the core's instructions and queues its observations. It may crash before any of them."""
        pending = deque(effects)
        while pending and self.is_alive:
            effect = pending.popleft()
            if self._env.inject_fault(_CRASH_CHANCE):
                self.crash()
            elif isinstance(effect, Instruction):
                pending += self._execute(effect)
            else:
                self._waiting.append(effect)
        if self._in_flight is None:
            self._send_batch()

    def _now_s(self) -> float:
        return self._env.clock.now_s * self._clock_rate + self._clock_offset_s

    def _tick(self) -> None:
        if self.is_alive:
            self._send_batch()
            self.emit(self._core.tick(self._now_s()))
            self._stop_orphans()
            if self._core.confirmed_s is not None:
                self._site.confirmed_s = (self._core.confirmed_s - self._clock_offset_s) / self._clock_rate
            answered = partial(self._core.confirm, self._now_s())
            heartbeat = Heartbeat(self._session, self._core.version, 0, incarnation=self._core.incarnation)
            self._heartbeat(self._cluster, heartbeat, answered)
            self._env.after(TICK_S, self._tick)

    def _stop_orphans(self) -> None:
        orphans = [_as_orphan(attempt, workers) for attempt, workers in self._orphans().items()]
        self.emit(self._core.set_orphans(orphans))
        for orphan in orphans if self.is_alive else ():
            if (disposition := self._core.disposition_of(orphan)) in (Disposition.STALE, Disposition.CUT_OFF):
                self._stop(orphan.attempt, at_once=disposition is Disposition.CUT_OFF)

    def _orphans(self) -> dict[AttemptId, Workers]:
        """Returns the running parts that this process has neither started nor adopted."""
        running = self._env.machines.of_cluster(self._cluster)
        return {attempt: workers for attempt, workers in running.items() if attempt not in self._parts}

    def _send_batch(self) -> None:
        if self._in_flight is None and self._waiting:
            self._batches += 1
            self._in_flight = ObservationBatch(FORMAT_VERSION, self._session, self._batches, 0, self._waiting)
            self._waiting = []
        if self._in_flight is not None and self.is_alive:
            self._env.network.send((self._cluster,), partial(self._store, self._in_flight))

    def _store(self, batch: ObservationBatch) -> None:
        self._env.stream.append(SUBJECTS.observations(self._cluster), msgspec.json.encode(batch))
        self._env.network.send((self._cluster,), partial(self._stored, batch))

    def _stored(self, batch: ObservationBatch) -> None:
        if batch is self._in_flight:
            self._in_flight = None
            self._send_batch()

    def _execute(self, instruction: Instruction) -> Effects:
        env, core = self._env, self._core
        match instruction:
            case Vet(part):
                lasting = part.gang.name == CANNOT_RUN
                return core.vetted(
                    part, _REFUSED if lasting or env.inject_fault(0.15) else None, lasting=lasting
                )
            case Hold(part):
                return self._hold(part)
            case Adopt(part) | Start(part) if part.gang.is_slice:
                return self._start(part)
            case Adopt(part):
                return self._adopt(part)
            case Start(part) if not env.inject_fault(0.03):  # the fault is a start that hangs
                return self._start(part)
            case RequestCheckpoint(part) if part.gang.is_slice:
                self._stop(part.attempt, at_once=True)
            case RequestCheckpoint(part) if part.gang.serving is None and env.rng.random() < 0.7:
                env.after(1, lambda: self.emit(core.saved(part.attempt, "saved", None, True)))
            case Stop(attempt, at_once):
                self._stop(attempt, at_once)
        return []

    def _hold(self, part: Part) -> Effects:
        """Holds a part's GPUs. As on Kubernetes, it refuses those on which orphans still run."""
        if part.gang.name == CANNOT_RUN:
            return self._core.refused(part.attempt, _REFUSED, lasting=True)
        env, gpus = self._env, gpus_of(part.gang)
        is_occupied = not part.gang.is_slice and any(gpus & other.gpus for other in self._orphans().values())
        if is_occupied or env.inject_fault(0.15):
            blamed = tuple(part.gang.placed.nodes[: env.rng.randrange(2)])
            return self._core.refused(part.attempt, _REFUSED, blamed)
        if part.gang.is_slice:
            env.machines.slice_gpus[part.attempt.job].add(gpus)
        self._parts.add(part.attempt)
        return self._core.held(part.attempt)

    def _start(self, part: Part) -> Effects:
        env, position = self._env, self._core.position
        assert position is not None
        self._parts.add(part.attempt)
        env.machines.start(part, position)
        env.on_change()
        outcome: PartOutcome = "failed" if env.inject_fault(0.1) else "finished"
        if not part.gang.is_slice and (part.gang.serving is None or outcome == "failed"):
            runs_s = env.rng.choice([12, 12, 30]) + env.rng.uniform(0, 2)
            env.after(runs_s, partial(self._exit, part.attempt, outcome))
        return self._report_running(part)

    def _adopt(self, part: Part) -> Effects:
        key, machines = (part.attempt, self._cluster), self._env.machines
        if key in machines.running:
            self._parts.add(part.attempt)
            return self._report_running(part)
        outcome: PartOutcome = machines.ended[key][1] if key in machines.ended else "lost"
        return self._core.ended(part.attempt, "lost" if outcome == "stopped" else outcome)

    def _report_running(self, part: Part) -> Effects:
        core, serving = self._core, part.gang.serving
        if serving is not None:
            return core.started(part.attempt) + core.ready(part.attempt, Endpoint("pod", serving.ports))
        return core.started(part.attempt) + ([] if part.gang.is_slice else core.polled(part.attempt))

    def _stop(self, attempt: AttemptId, at_once: bool) -> None:
        env = self._env
        takes_s = 0.01 if at_once else env.rng.uniform(0, 12 if env.inject_fault(0.5) else 2)
        env.after(takes_s, partial(self._exit, attempt, "stopped"))

    def _exit(self, attempt: AttemptId, outcome: PartOutcome) -> None:
        """Ends a part's workers and tells the cluster's current edge, which may be a later process."""
        key, machines = (attempt, self._cluster), self._env.machines
        if self.is_alive or (key in machines.running and not machines.running[key].gang.is_slice):
            machines.end(key, outcome)
            self._site.on_exit(attempt, outcome)

    def _notice_exit(self, attempt: AttemptId, outcome: PartOutcome) -> None:
        if self.is_alive and attempt in self._parts:
            self._parts.remove(attempt)
            self.emit(self._core.ended(attempt, outcome))


def _as_orphan(attempt: AttemptId, workers: Workers) -> Orphan:
    masks: dict[str, int] = {}
    for node, gpu in sorted(workers.gpus):
        masks[node] = masks.get(node, 0) | 1 << gpu
    return Orphan(attempt, workers.position, masks, lost_after_s=workers.gang.lost_after_s)
