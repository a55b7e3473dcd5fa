"""Computes the figures in a simulation's summary."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from math import ceil
from time import perf_counter_ns

from msgspec import UNSET
from msgspec.structs import replace

from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.placement.search import Choice, Miss, find_placement
from spanloom_gateway.core.topology.federation import Federation
from spanloom_schemas.api.gpu_time import GpuTime, GpuTimeReport
from spanloom_schemas.api.jobs import JobRecord, RunRecord
from spanloom_schemas.api.simulation import SimulatedHours, SimulationResult, Summary, Timing
from spanloom_sim.speeds import ModelledSpeeds


class TimedSearch:
    """Calls `find_placement` and records the real time that it takes, index updates included."""

    def __init__(self) -> None:
        self.placed_us: list[float] = []
        self.spanning_us: list[float] = []
        self.failed_us: list[float] = []

    def __call__(self, federation: Federation, demand: Demand) -> Choice | Miss:
        began_ns = perf_counter_ns()
        found = find_placement(federation, demand)
        took_us = (perf_counter_ns() - began_ns) / 1000
        if isinstance(found, Miss):
            self.failed_us.append(took_us)
        else:
            self.placed_us.append(took_us)
            if found.spine:
                self.spanning_us.append(took_us)
        return found


def summarise(
    records: list[JobRecord], search: TimedSearch, gpu_time: GpuTimeReport, gpus: int, until_s: float
) -> Summary:
    ends_s = (until_s if run.end_s is None else run.end_s for _, run in booked_runs(records))
    offered = gpus * max(ends_s, default=0)
    return Summary(
        jobs=dict(Counter(record.state for record in records)),
        gpu_use=round(gpu_seconds(records, until_s) / offered, 4) if offered else 0,
        gpu_hours=_hours_of(gpu_time.total),
        gpu_time=gpu_time,
        wait_s=timing(waits_s(records)),
        placement_us=timing(search.placed_us),
        spanning_us=timing(search.spanning_us),
        failed_search_us=timing(search.failed_us),
    )


def _hours_of(time: GpuTime) -> SimulatedHours:
    return SimulatedHours(time.kept, time.redone, time.overhead, time.idle_while_jobs_wait, time.slowed)


def with_speeds(result: SimulationResult, speeds: ModelledSpeeds, until_s: float) -> SimulationResult:
    """Adds each run's speed, and takes what slow runs lost out of the work that was kept."""
    runs = {(attempt.job, attempt.number): run for attempt, run in speeds.runs.items()}

    def with_speed(job: str, run: RunRecord) -> RunRecord:
        modelled = runs.get((job, run.attempt))
        return replace(run, speed=round(modelled.mean_speed(until_s), 4)) if modelled else run

    saved, unsaved = defaultdict[str, float](float), defaultdict[str, float](float)  # by tenant; "" is all
    for tenant, saved_gpu_s, unsaved_gpu_s in speeds.losses(until_s):
        names = tenant.split("/")
        for path in ("/".join(names[:depth]) for depth in range(len(names) + 1)):
            saved[path] += saved_gpu_s / 3600
            unsaved[path] += unsaved_gpu_s / 3600
    report, mean_speed = result.summary.gpu_time, speeds.mean_speed(until_s)
    total = _less_slowed(report.total, saved[""], unsaved[""])
    tenants = {path: _less_slowed(time, saved[path], unsaved[path]) for path, time in report.tenants.items()}
    return SimulationResult(
        [replace(job, runs=[with_speed(job.id, run) for run in job.runs]) for job in result.jobs],
        replace(
            result.summary,
            gpu_hours=_hours_of(total),
            gpu_time=replace(report, total=total, tenants=tenants),
            speed=UNSET if mean_speed is None else round(mean_speed, 4),
        ),
    )


def _less_slowed(time: GpuTime, saved_hours: float, unsaved_hours: float) -> GpuTime:
    slowed = min(saved_hours + unsaved_hours, time.kept)
    whole = time.kept + time.redone + time.overhead + time.idle_while_jobs_wait
    return replace(
        time,
        kept=round(time.kept - slowed, 6),
        slowed=round(slowed, 6),
        unsaved=round(max(time.unsaved - unsaved_hours, 0), 6),
        goodput=round((time.kept - slowed) / whole, 4) if slowed else time.goodput,
    )


def booked_runs(records: Sequence[JobRecord]) -> Iterator[tuple[JobRecord, RunRecord]]:
    """Yields the runs that take GPUs from the region, which leaves out those inside a slice."""
    return ((record, run) for record in records if record.slice is None for run in record.runs)


def gpus_of(run: RunRecord) -> int:
    return sum([len(worker.gpus) for worker in run.workers])


def gpu_seconds(records: Sequence[JobRecord], until_s: float) -> float:
    """Returns the GPU time of the booked runs. A run that has not ended counts up to `until_s`."""
    runs = (run for _, run in booked_runs(records))
    return sum(((until_s if run.end_s is None else run.end_s) - run.start_s) * gpus_of(run) for run in runs)


def preemptions(records: Sequence[JobRecord]) -> int:
    return sum(run.ended_by == "preempted" for record in records for run in record.runs)


def waits_s(records: Sequence[JobRecord]) -> list[float]:
    """Returns the time from submission to the first run, for each job that ran."""
    return [record.runs[0].start_s - record.submitted_s for record in records if record.runs]


def timing(samples: Sequence[float]) -> Timing:
    """Returns the count of the samples, and their p50 and p99 by nearest rank."""
    ordered = sorted(samples) or [0]
    p50, p99 = (round(ordered[ceil(len(ordered) * share) - 1], 1) for share in (0.5, 0.99))
    return Timing(len(samples), p50, p99)
