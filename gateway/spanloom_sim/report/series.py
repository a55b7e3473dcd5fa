"""Computes time series from the jobs' records. Each amount is the exact mean over one bin."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from msgspec import Struct

from spanloom_schemas.api.jobs import JobRecord
from spanloom_schemas.spec.scenario import Scenario
from spanloom_sim.measures import booked_runs, gpus_of, timing

_BINS = 200

_Step = tuple[float, float]  # a time, and by how much an amount then changes


class Series(Struct, frozen=True):
    end_s: float
    gpus: int
    held: list[float]
    held_by_tenant: dict[str, list[float]]
    waiting: list[float]  # GPUs that waiting jobs ask for
    fragmentation: list[float | None]  # the share of idle GPUs that are on partly held nodes
    median_wait_s: list[float | None]  # to the first run, by the time of submission
    longest_wait_s: list[float | None]


def series_of(scenario: Scenario, records: Sequence[JobRecord]) -> Series:
    sizes = _node_sizes(scenario)
    gpus, end_s = sum(sizes.values()), _end_s(scenario, records)
    by_tenant: dict[str, list[_Step]] = defaultdict(list)
    for record, run in booked_runs(records):
        by_tenant[record.tenant] += _span(run.start_s, run.end_s, gpus_of(run))
    held = _means((step for steps in by_tenant.values() for step in steps), end_s)
    stranded = _means(_stranded(records, sizes), end_s)
    cancels_s = {event.cancel: event.at_s for event in reversed(scenario.events)}
    waits = _waits_by_bin(records, end_s)
    return Series(
        end_s=end_s,
        gpus=gpus,
        held=held,
        held_by_tenant={tenant: _means(steps, end_s) for tenant, steps in sorted(by_tenant.items())},
        waiting=_means((step for job in records for step in _waiting(job, cancels_s.get(job.name))), end_s),
        fragmentation=[
            idle / (gpus - used) if gpus > used else None for idle, used in zip(stranded, held, strict=True)
        ],
        median_wait_s=[timing(bin_waits).p50 if bin_waits else None for bin_waits in waits],
        longest_wait_s=[max(bin_waits, default=None) for bin_waits in waits],
    )


def _node_sizes(scenario: Scenario) -> dict[tuple[str, str], int]:
    return {
        (cluster, name): hardware.inventory.profiles[group.profile].wiring.gpus
        for cluster, hardware in scenario.region.hardware.items()
        for group in hardware.inventory.groups
        for name in group.names
    }


def _end_s(scenario: Scenario, records: Sequence[JobRecord]) -> float:
    """Returns the time of the last submission or run's end, or the scenario's end if a job still runs."""
    ends_s = [
        scenario.until_s if run.end_s is None else run.end_s for record in records for run in record.runs
    ]
    last_s = max([*ends_s, *(record.submitted_s for record in records)], default=0)
    return min(last_s, scenario.until_s) or scenario.until_s or 1


def _span(start_s: float, end_s: float | None, amount: float) -> list[_Step]:
    return [(start_s, amount)] if end_s is None else [(start_s, amount), (end_s, -amount)]


def _means(steps: Iterable[_Step], end_s: float) -> list[float]:
    """Returns the mean in each bin. A step counts in part for its own bin, and wholly from the next."""
    changes = [0.0] * (_BINS + 1)
    for at_s, amount in steps:
        if at_s < end_s:
            index, passed = divmod(at_s / end_s * _BINS, 1)
            changes[int(index)] += amount * (1 - passed)
            changes[int(index) + 1] += amount * passed
    return [round(mean, 6) for mean in accumulate(changes[:_BINS])]


def _waiting(record: JobRecord, cancelled_s: float | None) -> Iterator[_Step]:
    """Yields the changes in the GPUs for which one job waits."""
    if record.kind in ("array", "service"):
        return  # its members are counted instead
    since_s: float | None = record.submitted_s
    for run in record.runs:
        yield from _span(run.start_s if since_s is None else since_s, run.start_s, record.gpus)
        since_s = run.end_s
    if since_s is not None and record.state == "queued":
        yield since_s, record.gpus
    elif since_s is not None and record.state == "cancelled" and cancelled_s is not None:
        yield from _span(since_s, max(cancelled_s, since_s), record.gpus)


def _stranded(records: Sequence[JobRecord], sizes: dict[tuple[str, str], int]) -> Iterator[_Step]:
    """Yields the changes in the number of idle GPUs on partly held nodes."""
    changes = [
        (at_s, amount, node)
        for _, run in booked_runs(records)
        for worker in run.workers
        if len(worker.gpus) < sizes[node := (worker.cluster, worker.node)]
        for at_s, amount in _span(run.start_s, run.end_s, len(worker.gpus))
    ]
    held: dict[tuple[str, str], float] = defaultdict(float)
    for at_s, amount, node in sorted(changes):
        before = held[node] and sizes[node] - held[node]
        held[node] += amount
        yield at_s, (held[node] and sizes[node] - held[node]) - before


def _waits_by_bin(records: Sequence[JobRecord], end_s: float) -> list[list[float]]:
    waits_s: list[list[float]] = [[] for _ in range(_BINS)]
    for record in records:
        if record.runs:
            index = min(int(record.submitted_s / end_s * _BINS), _BINS - 1)
            waits_s[index].append(record.runs[0].start_s - record.submitted_s)
    return waits_s
