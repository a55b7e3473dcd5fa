"""The error and the cost of estimated starts: `python -m tests.benchmarks.estimates`."""

import random
from statistics import median

from msgspec.structs import replace

from spanloom_gateway.core.commands import Submit
from spanloom_gateway.core.queries.forecast.starts import estimate_starts
from spanloom_schemas.spec.calendar import EntrySpec, Maintenance
from spanloom_schemas.spec.region import Tenant
from spanloom_schemas.spec.scenario import Scenario, ScenarioEvent, ScenarioJob
from spanloom_sim.simulate import ScenarioPlayer
from spanloom_sim.world import World
from tests.benchmarks.figures import Figure, cpu_s, percentile
from tests.support.regions import ACTOR, job, region

HOUR_S, DAY_S = 3600, 86400
SIZES = (1, 1, 2, 4, 8, 8, 8, 16, 32, 64)
SEEDS = (1, 2, 3)
# The tenants, the least part of its limit that a job uses, whether jobs save on request, and what else.
CASES = {
    "one tenant, whole limits": (1, 0.999, False),
    "four tenants, whole limits": (4, 0.999, False),
    "four tenants, whole limits, saving": (4, 0.999, True),
    "four tenants, 30 to 100% of limits": (4, 0.3, False),
    "four tenants, whole limits, half await another": (4, 0.999, False, "after"),
    "four tenants, whole limits, daily maintenance": (4, 0.999, False, "calendar"),
}


def scenario(seed, tenants, least_used, saves, extra=None):
    """Three days of arrivals that ask for all the time of 256 GPUs in two clusters."""
    rng, entries, at_s = random.Random(seed), [], 0
    newest = {}
    gap_s = sum(SIZES) / len(SIZES) * 3.75 * HOUR_S * (1 + least_used) / 2 / 256
    while (at_s := at_s + rng.expovariate(1 / gap_s)) < 72 * HOUR_S:
        limit_s, tenant = rng.choice((1, 2, 4, 8)) * HOUR_S, f"t{rng.randrange(tenants)}"
        spec = job(f"j{len(entries)}", rng.choice(SIZES), tenant=tenant, time_limit_s=limit_s)
        if extra == "after" and tenant in newest and rng.random() < 0.5:
            spec = replace(spec, after=(newest[tenant],))
        newest[tenant] = spec.name
        runs_s = limit_s * rng.uniform(least_used, 0.999)
        entries.append(ScenarioJob(spec, at_s, runs_s, 30 if saves else None))
    where = region(a=[8, 8], b=[8, 8], tenants=tuple(Tenant(f"t{at}") for at in range(tenants)))
    days = (1, 2, 3) if extra == "calendar" else ()
    out = (
        EntrySpec(f"day{day}", day * DAY_S, day * DAY_S + 4 * HOUR_S, maintenance=Maintenance("a"))
        for day in days
    )
    events = tuple(ScenarioEvent(at_s=1, calendar=entry) for entry in out)
    return Scenario(region=where, until_s=240 * HOUR_S, jobs=tuple(entries), events=events)


def waits(played):
    """Yields each job that had to wait: the wait that it was told as it arrived, if any, and its real one."""
    world, told_s = World(played.region), {}
    ScenarioPlayer(world, played)
    for entry in played.jobs:
        world.run_until(entry.at_s)
        if world.state.jobs[name := entry.job.name].attempt is None:
            told_s[name] = estimate_starts(world.state, entry.at_s).get(name)
    world.run_until(played.until_s)
    for name, start_s in told_s.items():
        waited = world.state.jobs[name]
        at_s = waited.submission.at_s
        yield start_s and start_s - at_s, waited.runs[0].start_s - at_s


def errors(case):
    found = [pair for seed in SEEDS for pair in waits(scenario(seed, *CASES[case]))]
    given = [(told_s, real_s) for told_s, real_s in found if told_s is not None]
    errors_min = [abs(told_s - real_s) / 60 for told_s, real_s in given]
    is_late = [real_s > told_s + 600 for told_s, real_s in given]
    yield Figure(f"{case}: jobs that waited", len(found))
    yield Figure(f"{case}: given an estimate", 100 * len(given) / len(found), "%")
    yield Figure(f"{case}: their median wait", median(real_s for _, real_s in given) / 60, "min")
    yield Figure(f"{case}: median error", median(errors_min), "min")
    yield Figure(f"{case}: p90 error", percentile(errors_min, 90), "min")
    yield Figure(f"{case}: started over 10 min later", 100 * sum(is_late) / len(given), "%")


def cost():
    """100,000 jobs of 20 tenants wait for 8,192 GPUs."""
    world = World(region(a=[32] * 32, tenants=tuple(Tenant(f"t{at}") for at in range(20))))
    for at in range(101):
        keys = {"tenant": f"t{at % 20}", "time_limit_s": HOUR_S + 97 * at, "command": ["train"]}
        spec = job(f"j{at}", SIZES[at % 7], array=1000, **keys)
        world.workload.add(spec.name, ScenarioJob(spec))
        world.command(Submit(ACTOR, spec.name, spec))
    world.run_until(0)
    yield Figure("Waiting jobs", len(world.state.queue))
    yield Figure("Of those, given an estimate", len(estimate_starts(world.state, 0)))
    yield Figure("CPU time for all estimates", cpu_s(estimate_starts, world.state, 0), "s")


def measure():
    for case in CASES:
        yield from errors(case)
    yield from cost()


if __name__ == "__main__":
    for figure in measure():
        print(*filter(None, figure.cells()), sep=": ", flush=True)
