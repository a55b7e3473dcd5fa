"""One life of an edge: the production core, with a simulated outbox, heartbeat and backend."""

from collections import deque
from collections.abc import Callable
from functools import partial

import msgspec
from msgspec import Struct

from spanloom_edge.core.instructions import Adopt, Effects, Hold, Instruction, RequestCheckpoint, Start, Stop
from spanloom_edge.core.inventory import report_hardware
from spanloom_edge.core.reconcile.orphans import Disposition, Orphan
from spanloom_edge.core.reconcile.reconciler import Reconciler
from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.log.observations import Endpoint, Observation, ObservationBatch, PartOutcome
from spanloom_schemas.log.packing import FORMAT_VERSION
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.hardware import ClusterHardware
from spanloom_schemas.wire.assignments import Assignments, Heartbeat, Part
from spanloom_sim.faults.machines import Workers, gpus_of
from spanloom_sim.faults.network import SUBJECTS
from spanloom_sim.faults.stage import BEAT_S, Stage

_CRASH_CHANCE = 0.01  # at each step

# Takes the cluster, its heartbeat, and what to call if the leader answers.
Beat = Callable[[str, Heartbeat, Callable[[], None]], None]


class Site(Struct):
    """What a cluster keeps from one life of its edge to the next."""

    cluster: str
    hardware: ClusterHardware
    keeps_workers: bool  # as Kubernetes does. Otherwise they die with the edge.
    confirmed_s: float | None = None  # the note on the Lease, by the true clock
    on_exit: Callable[[AttemptId, PartOutcome], None] = lambda attempt, outcome: None


class Edge:
    def __init__(self, stage: Stage, site: Site, heartbeat: Beat) -> None:
        self.is_alive = True
        self.born_s = stage.clock.now_s
        self._stage = stage
        self._site = site
        self._cluster = site.cluster
        self._heartbeat = heartbeat
        self._session = f"{stage.rng.getrandbits(48):x}"
        self._core = Reconciler(site.cluster, site.hardware.inventory, self._session)
        self._clock_rate, self._clock_offset_s = stage.rng.uniform(0.97, 1.03), stage.rng.uniform(0, 1e6)
        self._waiting: list[Observation] = report_hardware(site.cluster, site.hardware)
        self._in_flight: ObservationBatch | None = None
        self._batches = 0
        self._parts: set[AttemptId] = set()
        site.on_exit = self._notice_exit
        ago_s = 0 if site.confirmed_s is None else self.born_s - site.confirmed_s
        self._core.restore_contact(self._now_s() - ago_s, self._now_s())
        self._beat()

    def crash(self) -> None:
        self.is_alive = False
        for attempt, workers in self._stage.machines.of_cluster(self._cluster).items():
            if workers.gang.is_slice or not self._site.keeps_workers:
                self._stage.machines.end((attempt, self._cluster), "lost")

    def receive(self, assignments: Assignments) -> None:
        if self.is_alive:
            log_changes = self._core.log_changes
            effects = self._core.assign(assignments, self._now_s())
            if self._core.log_changes != log_changes:
                self._waiting += report_hardware(self._cluster, self._site.hardware)
            self.emit(effects)

    def emit(self, effects: Effects) -> None:
        pending = deque(effects)
        while pending and self.is_alive:
            effect = pending.popleft()
            if self._stage.misfortune(_CRASH_CHANCE):
                self.crash()
            elif isinstance(effect, Instruction):
                pending += self._obey(effect)
            else:
                self._waiting.append(effect)
        if self._in_flight is None:
            self._send_batch()

    def _now_s(self) -> float:
        return self._stage.clock.now_s * self._clock_rate + self._clock_offset_s

    def _beat(self) -> None:
        if self.is_alive:
            self._send_batch()
            self.emit(self._core.tick(self._now_s()))
            self._sweep()
            if self._core.confirmed_s is not None:
                self._site.confirmed_s = (self._core.confirmed_s - self._clock_offset_s) / self._clock_rate
            answered = partial(self._core.confirm, self._now_s())
            heartbeat = Heartbeat(self._session, self._core.version, 0, incarnation=self._core.incarnation)
            self._heartbeat(self._cluster, heartbeat, answered)
            self._stage.after(BEAT_S, self._beat)

    def _sweep(self) -> None:
        survivors = [_survivor(attempt, workers) for attempt, workers in self._survivors().items()]
        self.emit(self._core.set_orphans(survivors))
        for survivor in survivors if self.is_alive else ():
            if (fate := self._core.disposition_of(survivor)) in (Disposition.STALE, Disposition.CUT_OFF):
                self._stop(survivor.attempt, at_once=fate is Disposition.CUT_OFF)

    def _survivors(self) -> dict[AttemptId, Workers]:
        running = self._stage.machines.of_cluster(self._cluster)
        return {attempt: workers for attempt, workers in running.items() if attempt not in self._parts}

    def _send_batch(self) -> None:
        if self._in_flight is None and self._waiting:
            self._batches += 1
            self._in_flight = ObservationBatch(FORMAT_VERSION, self._session, self._batches, 0, self._waiting)
            self._waiting = []
        if self._in_flight is not None and self.is_alive:
            self._stage.network.send((self._cluster,), partial(self._store, self._in_flight))

    def _store(self, batch: ObservationBatch) -> None:
        self._stage.stream.append(SUBJECTS.observations(self._cluster), msgspec.json.encode(batch))
        self._stage.network.send((self._cluster,), partial(self._stored, batch))

    def _stored(self, batch: ObservationBatch) -> None:
        if batch is self._in_flight:
            self._in_flight = None
            self._send_batch()

    def _obey(self, instruction: Instruction) -> Effects:
        stage, core = self._stage, self._core
        match instruction:
            case Hold(part):
                return self._hold(part)
            case Adopt(part) | Start(part) if part.gang.is_slice:
                return self._start(part)
            case Adopt(part):
                return self._adopt(part)
            case Start(part) if not stage.misfortune(0.03):  # or else it hangs, and never starts
                return self._start(part)
            case RequestCheckpoint(part) if part.gang.is_slice:
                self._stop(part.attempt, at_once=True)
            case RequestCheckpoint(part) if part.gang.serving is None and stage.rng.random() < 0.7:
                stage.after(1, lambda: self.emit(core.saved(part.attempt, "saved", None, True)))
            case Stop(attempt, at_once):
                self._stop(attempt, at_once)
        return []

    def _hold(self, part: Part) -> Effects:
        """Like Kubernetes' edge, it sees workers that its ledger does not have."""
        stage, gpus = self._stage, gpus_of(part.gang)
        is_crowded = not part.gang.is_slice and any(gpus & each.gpus for each in self._survivors().values())
        if is_crowded or stage.misfortune(0.15):
            blamed = tuple(part.gang.placed.nodes[: stage.rng.randrange(2)])
            return self._core.refused(part.attempt, Reason("refused", "the backend said no"), blamed)
        if part.gang.is_slice:
            stage.machines.slice_gpus[part.attempt.job].add(gpus)
        self._parts.add(part.attempt)
        return self._core.held(part.attempt)

    def _start(self, part: Part) -> Effects:
        stage, position = self._stage, self._core.position
        assert position is not None
        self._parts.add(part.attempt)
        stage.machines.start(part, position)
        stage.on_change()
        outcome: PartOutcome = "failed" if stage.misfortune(0.1) else "finished"
        if not part.gang.is_slice and (part.gang.serving is None or outcome == "failed"):
            stage.after(
                stage.rng.choice([12, 12, 30]) + stage.rng.uniform(0, 2),
                partial(self._exit, part.attempt, outcome),
            )
        return self._runs(part)

    def _adopt(self, part: Part) -> Effects:
        key, machines = (part.attempt, self._cluster), self._stage.machines
        if key in machines.running:
            self._parts.add(part.attempt)
            return self._runs(part)
        outcome: PartOutcome = machines.ended[key][1] if key in machines.ended else "lost"
        return self._core.ended(part.attempt, "lost" if outcome == "stopped" else outcome)

    def _runs(self, part: Part) -> Effects:
        core, serving = self._core, part.gang.serving
        if serving is not None:
            return core.started(part.attempt) + core.ready(part.attempt, Endpoint("pod", serving.ports))
        return core.started(part.attempt) + ([] if part.gang.is_slice else core.polled(part.attempt))

    def _stop(self, attempt: AttemptId, at_once: bool) -> None:
        stage = self._stage
        takes_s = 0.01 if at_once else stage.rng.uniform(0, 12 if stage.misfortune(0.5) else 2)
        stage.after(takes_s, partial(self._exit, attempt, "stopped"))

    def _exit(self, attempt: AttemptId, outcome: PartOutcome) -> None:
        """Workers may outlive this life of the edge, so it is the present one that is told."""
        key, machines = (attempt, self._cluster), self._stage.machines
        if self.is_alive or (key in machines.running and not machines.running[key].gang.is_slice):
            machines.end(key, outcome)
            self._site.on_exit(attempt, outcome)

    def _notice_exit(self, attempt: AttemptId, outcome: PartOutcome) -> None:
        if self.is_alive and attempt in self._parts:
            self._parts.remove(attempt)
            self.emit(self._core.ended(attempt, outcome))


def _survivor(attempt: AttemptId, workers: Workers) -> Orphan:
    masks: dict[str, int] = {}
    for node, gpu in sorted(workers.gpus):
        masks[node] = masks.get(node, 0) | 1 << gpu
    return Orphan(attempt, workers.position, masks, lost_after_s=workers.gang.lost_after_s)
