"""What the simulated processes share: the network, the log stream and the machines."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from random import Random

from msgspec import Struct

from spanloom_edge.core.reconcile.feed import Position
from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.log.observations import PartOutcome
from spanloom_schemas.log.records import Entry
from spanloom_schemas.wire.assignments import Gang, Part
from spanloom_schemas.wire.subjects import Subjects
from spanloom_sim.clock import Clock

SUBJECTS = Subjects("faults")
TICK_S = 2  # between heartbeats and retries; longer than in production, to keep a seed cheap
_CHANCES = (0, 0.03, 0.15)  # that a message is lost, repeated or delayed; a seed draws one for each

PartKey = tuple[AttemptId, str]  # (attempt, cluster)
Gpus = frozenset[tuple[str, int]]  # (node, GPU)


class Network:
    """Loses, repeats and delays messages until the faults end, and then delivers each once, promptly."""

    def __init__(self, clock: Clock, rng: Random, faults_end_s: float) -> None:
        self.disconnected: set[str] = set()
        self._clock = clock
        self._rng = rng
        self._faults_end_s = faults_end_s
        self._loss_chance, self._repeat_chance, self._delay_chance = (rng.choice(_CHANCES) for _ in range(3))

    def send(self, ends: tuple[str, ...], deliver: Callable[[], None]) -> None:
        """Schedules `deliver`, unless the message is lost or one of its `ends` is disconnected."""
        rng, now_s = self._rng, self._clock.now_s
        is_faulty = now_s < self._faults_end_s
        if not self.disconnected.isdisjoint(ends) or (is_faulty and rng.random() < self._loss_chance):
            return
        for _ in range(2 if is_faulty and rng.random() < self._repeat_chance else 1):
            is_late = is_faulty and rng.random() < self._delay_chance
            self._clock.at(now_s + (rng.uniform(0, 15) if is_late else 0.01), deliver)


class Stream:
    """The log, with JetStream's check of the expected last sequence on records of decisions."""

    def __init__(self, network: Network) -> None:
        self.entries: list[Entry] = []
        self.fence = 0  # the sequence of the last record of decisions
        self.readers: dict[str, Callable[[int], None]] = {}
        self._network = network

    def append(self, subject: str, data: bytes) -> None:
        self.entries.append(Entry(len(self.entries) + 1, subject, data))
        for name, read_up_to in self.readers.items():
            self._network.send((name,), partial(read_up_to, len(self.entries)))

    def truncate(self, sequence: int) -> None:
        """Drops the entries after `sequence`, as a restore from an older archive does."""
        del self.entries[sequence:]
        self.fence = max(entry.sequence for entry in self.entries if entry.holds_decisions)

    def append_decisions(self, data: bytes, expected_fence: int) -> None:
        if expected_fence == self.fence:
            self.fence = len(self.entries) + 1
            self.append(SUBJECTS.decisions, data)


def gpus_of(gang: Gang) -> Gpus:
    workers = zip(gang.placed.nodes, gang.placed.devices, strict=True)
    return frozenset((node, gpu) for node, at in workers for gpu in gang.devices[at].gpus)


class Workers(Struct, frozen=True):
    """One part's processes. A slice's own part has none, and only holds its GPUs."""

    gang: Gang
    gpus: Gpus
    position: Position  # of the log that asked for them


class Machines:
    """The workers that really run, whatever the gateway's state says. The checkers judge by these."""

    def __init__(self) -> None:
        self.running: dict[PartKey, Workers] = {}
        self.starts: list[PartKey] = []
        self.ended: dict[PartKey, tuple[Workers, PartOutcome]] = {}
        # Parts that may lawfully run twice: in a cluster declared lost, or past `lost_after_s` with no edge.
        self.written_off: set[PartKey] = set()
        self.slice_gpus: defaultdict[str, set[Gpus]] = defaultdict(set)  # every hold, by slice

    def start(self, part: Part, position: Position) -> None:
        key = part.attempt, part.gang.placed.cluster
        self.running[key] = Workers(part.gang, gpus_of(part.gang), position)
        if not part.gang.is_slice:
            self.starts.append(key)

    def end(self, key: PartKey, outcome: PartOutcome) -> None:
        if workers := self.running.pop(key, None):
            self.ended[key] = workers, outcome

    def of_cluster(self, cluster: str) -> dict[AttemptId, Workers]:
        return {attempt: workers for (attempt, name), workers in self.running.items() if name == cluster}

    def accounted_for(self) -> dict[PartKey, Workers]:
        """Returns the running parts that have not been written off."""
        return {key: workers for key, workers in self.running.items() if key not in self.written_off}


class Environment(Struct, frozen=True):
    clock: Clock
    rng: Random
    network: Network
    stream: Stream
    machines: Machines
    faults_end_s: float
    on_change: Callable[[], None]  # called whenever workers start or the fabric changes

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        self.clock.at(self.clock.now_s + seconds, action)

    def inject_fault(self, chance: float) -> bool:
        """Returns True with the given chance, and never once the faults have ended."""
        return self.clock.now_s < self.faults_end_s and self.rng.random() < chance
