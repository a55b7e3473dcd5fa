"""Four tenants offer 6,656 GPUs half as much work again as they can do.

The jobs are a trace's, in the columns of Microsoft's ITP traces, or else drawn at random. A job is starved
if it never finishes, or came in the first quarter of the arrivals' time and has not started by its end.
"""

import csv
import random
from collections import Counter

from spanloom_schemas.spec.scenario import Scenario
from spanloom_sim.simulate import simulate
from tests.benchmarks.figures import Figure
from tests.benchmarks.halls import TENANTS, shared_ring, sizes_up_to
from tests.support.regions import entry

_GPUS, _LOAD = 6656, 1.5
_DRAWN_JOBS = 3000
_HOUR_S = 3600
_WIDE_GPUS = 1024


def measure(trace=None):
    """Wide jobs are the ones that starve, and a trace may have none, so a second run adds three."""
    rows, source = (_read(trace), trace.name) if trace else (_draw(), "a synthetic trace")
    yield from _play(rows, source, wide_jobs=0)
    yield from _play(rows, f"the same with three {_WIDE_GPUS:,}-GPU jobs", wide_jobs=3)


def _play(rows, source, wide_jobs):
    window_s = sum(runs_s * gpus for _, runs_s, gpus in rows) / (_LOAD * _GPUS)
    rng, stretch = random.Random(1), window_s / max(at_s for at_s, *_ in rows)
    jobs = tuple(
        entry(f"j{at}", gpus, at_s=at_s * stretch, runs_s=runs_s, checkpoint_s=10, tenant=rng.choice(TENANTS))
        for at, (at_s, runs_s, gpus) in enumerate(rows)
    )
    wide = {"runs_s": _HOUR_S, "checkpoint_s": 10, "tenant": TENANTS[0]}
    jobs += tuple(
        entry(f"wide{at}", _WIDE_GPUS, at_s=window_s * at / 13, **wide) for at in range(1, wide_jobs + 1)
    )
    records = simulate(Scenario(shared_ring(_GPUS), window_s + sum(row[1] for row in rows), jobs)).jobs
    yield Figure(
        f"GPUs allocated while jobs wait, on {source}",
        100 * share_while_waiting(records, _GPUS),
        "%",
        ("at least", 95),
    )
    starved = [
        job
        for job in records
        if job.state != "succeeded" or (job.submitted_s < window_s / 4 and job.runs[0].start_s > window_s)
    ]
    yield Figure(f"Starved, of {len(records):,} jobs", len(starved), "jobs", ("at most", 0))
    longest_s = max(job.runs[0].start_s - job.submitted_s for job in records if job.runs)
    yield Figure(f"  the longest wait, in {window_s / _HOUR_S:,.0f} h of arrivals", longest_s / _HOUR_S, "h")
    if waits_s := [job.runs[0].start_s - job.submitted_s for job in records[len(rows) :] if job.runs]:
        yield Figure("  the longest of a wide job", max(waits_s) / _HOUR_S, "h")


def share_while_waiting(records, gpus):
    """The mean share of the GPUs that runs hold, over all the time in which any job waits."""
    held_changes, waiting_changes = Counter(), Counter()
    for job in records:
        since_s = job.submitted_s
        for run in job.runs:
            size = sum(len(worker.gpus) for worker in run.workers)
            waiting_changes[since_s] += 1
            waiting_changes[run.start_s] -= 1
            held_changes[run.start_s] += size
            if (since_s := run.end_s) is not None:
                held_changes[since_s] -= size
        if job.state == "queued":
            waiting_changes[since_s] += 1
    held = waiting = before_s = waited_s = gpu_s = 0
    for at_s in sorted(held_changes.keys() | waiting_changes.keys()):
        if waiting:
            waited_s += at_s - before_s
            gpu_s += held * (at_s - before_s)
        held, waiting, before_s = held + held_changes[at_s], waiting + waiting_changes[at_s], at_s
    return gpu_s / (gpus * waited_s)


def _read(trace):
    with trace.open() as lines:
        columns = ("submission_time", "duration", "num_gpu")
        return sorted(tuple(int(row[name]) for name in columns) for row in csv.DictReader(lines))


def _draw():
    rng, sizes = random.Random(1), sizes_up_to(256)
    return sorted(
        (rng.random(), 60 + rng.expovariate(1 / _HOUR_S), rng.choice(sizes)) for _ in range(_DRAWN_JOBS)
    )
