"""Messages that are lost, late, repeated and reordered, and a stream with the fence that JetStream gives."""

from collections.abc import Callable
from functools import partial
from random import Random

from spanloom_schemas.log.records import Entry
from spanloom_schemas.wire.subjects import Subjects
from spanloom_sim.clock import Clock

SUBJECTS = Subjects("faults")


class Network:
    def __init__(self, clock: Clock, rng: Random, calm_s: float) -> None:
        self.cut_off: set[str] = set()
        self._clock = clock
        self._rng = rng
        self._calm_s = calm_s
        self._loss, self._repeats, self._lateness = (rng.choice([0, 0.03, 0.15]) for _ in range(3))

    def send(self, ends: tuple[str, ...], deliver: Callable[[], None]) -> None:
        """Nothing passes while either end is cut off. From the calm on, all else arrives once and soon."""
        rng, now_s = self._rng, self._clock.now_s
        is_rough = now_s < self._calm_s
        if not self.cut_off.isdisjoint(ends) or (is_rough and rng.random() < self._loss):
            return
        for _ in range(2 if is_rough and rng.random() < self._repeats else 1):
            is_late = is_rough and rng.random() < self._lateness
            self._clock.at(now_s + (rng.uniform(0, 15) if is_late else 0.01), deliver)


class Stream:
    def __init__(self, network: Network) -> None:
        self.entries: list[Entry] = []
        self.fence = 0  # the sequence of the last record of decisions
        self.readers: dict[str, Callable[[int], None]] = {}
        self._network = network

    def append(self, subject: str, data: bytes) -> None:
        self.entries.append(Entry(len(self.entries) + 1, subject, data))
        for name, read_up_to in self.readers.items():
            self._network.send((name,), partial(read_up_to, len(self.entries)))

    def go_back_to(self, sequence: int) -> None:
        """As a restore from an archive that ends there does."""
        del self.entries[sequence:]
        self.fence = max(entry.sequence for entry in self.entries if entry.holds_decisions)

    def append_decisions(self, data: bytes, expected_fence: int) -> None:
        if expected_fence == self.fence:
            self.fence = len(self.entries) + 1
            self.append(SUBJECTS.decisions, data)
