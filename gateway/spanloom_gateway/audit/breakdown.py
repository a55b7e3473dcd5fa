"""The report of `spanloom audit usage --by`: GPU-hours by tenant, user, job, cluster, model and day."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime

from msgspec import Struct

from spanloom_gateway.core.state.job import Job, Run
from spanloom_gateway.fold.replay import Replay, read_whole_log
from spanloom_schemas.log.decisions import GangCommitted, GangReleased
from spanloom_schemas.log.gang import AttemptId

_DAY_S = 86400


class Breakdown(Struct, frozen=True):
    columns: tuple[str, ...]  # the keys, and then `gpu_hours`
    rows: list[tuple[str | float, ...]]
    log_ends_s: float  # this and the rest are as in `UsageReport`
    counted_to_s: float
    is_open: bool

    def records(self) -> list[dict[str, str | float]]:
        return [dict(zip(self.columns, row, strict=True)) for row in self.rows]


def breakdown(
    lines: Iterable[bytes], keys: Sequence[str], from_s: float, to_s: float | None, now_s: float
) -> Breakdown:
    """Divides the `gpu_hours` that `usage` counts, with a row for each combination of the keys."""
    replay, totals = Replay(read_whole_log(lines)), _Totals(keys, from_s, math.inf if to_s is None else to_s)
    state, clock_s = replay.state, 0.0
    running: dict[AttemptId, tuple[Job, Run, float]] = {}
    for event in replay.applied():
        clock_s = max(clock_s, state.now_s)  # a new leader's clock may be behind
        if isinstance(event, GangCommitted):
            gang = state.attempts.get(event.attempt)
            if gang and gang.run and gang.gpus and gang.job.is_charged:
                running.setdefault(gang.id, (gang.job, gang.run, clock_s))
        elif isinstance(event, GangReleased):
            held = running.get(event.attempt)
            if held and held[1].end_s is not None:
                totals.add(*running.pop(event.attempt), clock_s)
    until_s = clock_s if to_s is None else min(max(now_s, clock_s), to_s)
    for held in running.values():
        totals.add(*held, until_s)
    rows: list[tuple[str | float, ...]] = [
        (*key, round(gpu_s / 3600, 6)) for key, gpu_s in sorted(totals.gpu_s.items())
    ]
    is_open = bool(running) and (to_s is None or to_s > clock_s)
    return Breakdown((*totals.columns, "gpu_hours"), rows, clock_s, until_s, is_open)


class _Totals:
    def __init__(self, keys: Sequence[str], from_s: float, to_s: float) -> None:
        self.columns = [
            column for key in dict.fromkeys(keys) for column in ((key, "name") if key == "job" else (key,))
        ]
        self.gpu_s: dict[tuple[str, ...], float] = defaultdict(float)
        self._from_s = from_s
        self._to_s = to_s

    def add(self, job: Job, run: Run, start_s: float, end_s: float) -> None:
        placement = run.placement
        values = {
            "tenant": job.tenant,
            "user": job.submission.actor,
            "job": job.id,
            "name": job.spec.name,
            "model": placement.model,
        }
        for part in placement.parts:
            gpus = sum(len(placement.devices[at].gpus) for at in part.devices)
            for day, seconds in _days(max(start_s, self._from_s), min(end_s, self._to_s)) if gpus else ():
                values |= {"cluster": part.cluster, "day": day}
                self.gpu_s[tuple(map(values.__getitem__, self.columns))] += gpus * seconds


def _days(start_s: float, end_s: float) -> Iterator[tuple[str, float]]:
    """Yields each day in UTC that the span touches, with its seconds in that day."""
    while start_s < end_s:
        until_s = min((start_s // _DAY_S + 1) * _DAY_S, end_s)
        yield datetime.fromtimestamp(start_s // 1, UTC).date().isoformat(), until_s - start_s
        start_s = until_s
