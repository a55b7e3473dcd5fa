"""Placement time under churn. Four halls in a spine ring take random arrivals that offer 70% load."""

import random
import time

from spanloom_schemas.spec.scenario import Scenario
from spanloom_sim.simulate import simulate
from tests.benchmarks.figures import Figure
from tests.benchmarks.halls import ring, shape_of, sizes_up_to
from tests.support.regions import entry

_LOAD = 0.7
_MEAN_RUN_S = 3600
_JOBS = {10_240: 20_000, 102_400: 20_000, 1_048_576: 80_000}  # enough to fill the region several times


def churn(gpus, jobs, seed):
    rng = random.Random(seed)
    mix = sizes_up_to(gpus)
    mean_gap_s = _MEAN_RUN_S * sum(mix) / len(mix) / (_LOAD * gpus)
    arrivals, now_s = [], 0
    for number in range(jobs):
        now_s += rng.expovariate(1 / mean_gap_s)
        size, runs_s = rng.choice(mix), rng.expovariate(1 / _MEAN_RUN_S)
        keys = shape_of(size)
        if size >= 1024 and rng.random() < 0.5:
            keys["within"] = "region"
        arrivals.append(entry(f"j{number}", size, at_s=now_s, runs_s=runs_s, spine_gbps=800, **keys))
    # Long enough for every job even if they ran one at a time.
    return Scenario(ring(gpus), now_s + sum(each.runs_s for each in arrivals), tuple(arrivals))


def measure():
    small, *others = _play(10_240)
    yield Figure("Placing at 10,240 GPUs, p50", small.p50, "µs", ("under", 50))
    yield Figure("Placing at 10,240 GPUs, p99", small.p99, "µs", ("under", 500))
    yield from others
    for gpus in (102_400, 1_048_576):
        placed, *others = _play(gpus)
        yield Figure(f"Placing at {gpus:,} GPUs, p50", placed.p50, "µs", ("at most", 2 * small.p50))
        yield Figure(f"Placing at {gpus:,} GPUs, p99", placed.p99, "µs", ("under", 1000))
        yield from others


def _play(gpus):
    """The timing of the searches that succeeded, and then figures that have no target."""
    jobs = _JOBS[gpus]
    scenario = churn(gpus, jobs, seed=1)
    began_s = time.process_time()
    summary = simulate(scenario).summary
    whole_us = (time.process_time() - began_s) * 1e6 / jobs
    if summary.jobs != {"succeeded": jobs}:
        raise RuntimeError(f"not every job ran: {summary.jobs}")
    yield summary.placement_us
    for what, timing in (("that span", summary.spanning_us), ("that find no room", summary.failed_search_us)):
        if timing.count:
            yield Figure(f"  {timing.count:,} searches {what}, p50", timing.p50, "µs")
    yield Figure("  the whole simulation, for each job", whole_us, "µs")
