"""Turns the readings of a part's workers into a verdict on the part. The caller gives the time."""

from collections.abc import Iterable, Mapping

from spanloom_edge.backends.kubernetes.status import Reading, State
from spanloom_edge.runtime.backend import Ending
from spanloom_schemas.log.observations import PartOutcome
from spanloom_schemas.spec.edge import EdgeConfig


class Judge:
    def __init__(self, config: EdgeConfig, workers: Iterable[int], is_probed: bool = False) -> None:
        """A probed part's readiness is reported apart, so it has started once it runs."""
        self._running = ("ready", "finished", "unready") if is_probed else ("ready", "finished")
        self._patience_s: dict[State, float] = {
            "starting": config.start_timeout_s,
            "unschedulable": config.bind_timeout_s,
            "uncreatable": config.pull_timeout_s,
            "unready": config.ready_timeout_s,
        }
        self.readings = dict.fromkeys(workers, Reading("pending"))
        self.exit_codes: dict[int, int] = {}
        self._since_s: dict[tuple[int, State], float] = {}  # first seen, since a failing pull comes and goes
        self._have_run: set[int] = set()

    @property
    def all_started(self) -> bool:
        return len(self._have_run) == len(self.readings)

    def note(self, readings: Mapping[int, Reading], now_s: float) -> None:
        for worker, reading in readings.items():
            if reading.exit_code is not None:
                self.exit_codes.setdefault(worker, reading.exit_code)
            if self.readings[worker].state not in ("finished", "failed"):  # whatever becomes of its pod
                self.readings[worker] = reading
            if reading.state in self._running:
                self._have_run.add(worker)
            self._since_s.setdefault((worker, reading.state), now_s)

    def verdict(self, now_s: float) -> Ending | None:
        """A lost worker comes first, because its peers fail for want of it."""
        outcomes: tuple[PartOutcome, ...] = ("lost", "failed")
        for outcome in outcomes:
            for worker, reading in self.readings.items():
                if reading.state == outcome:
                    return Ending(outcome, f"worker {worker} {reading.message}", worker)
        for worker, reading in self.readings.items():
            patience_s = self._patience_s.get(reading.state)
            if (
                patience_s
                and worker not in self._have_run
                and now_s >= self._since_s[worker, reading.state] + patience_s
            ):
                return Ending("failed", f"worker {worker} {reading.message}", worker)
        return Ending("finished") if self._all_finished() else None

    def verdict_while_saving(self, was_told: bool) -> Ending | None:
        """No exit is a failure now: the others may still be saving, and torchrun exits with 1 on success."""
        if any(reading.may_run for reading in self.readings.values()):
            return None
        return Ending("finished" if self._all_finished() and not was_told else "stopped")

    def _all_finished(self) -> bool:
        return all(reading.state == "finished" for reading in self.readings.values())
