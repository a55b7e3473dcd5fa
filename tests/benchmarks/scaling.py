"""What ten times the nodes, jobs, tenants or log costs the gateway's core, in CPU time and memory.

Work that grows in proportion comes out near ten, so noise and caches can put it on either side.
"""

import gc
import tracemalloc
from functools import partial

from spanloom_gateway.core.commands import Cancel, Submit
from spanloom_gateway.core.queries.jobs import job_page
from spanloom_gateway.core.queries.region import region_view
from spanloom_gateway.core.queries.tenants import tenant_tree
from spanloom_gateway.fold.fold import Fold
from spanloom_gateway.runtime.log.live import Retention
from spanloom_schemas.spec.region import Tenant
from spanloom_sim.world import World
from tests.benchmarks.figures import Figure, cpu_s
from tests.benchmarks.halls import ring
from tests.benchmarks.replay import Traffic
from tests.support.regions import ACTOR, entry

_SIZES = (1, 2, 4, 8, 8, 16)
_COMPLETIONS = 50
_REPEATS = 2


def measure():
    cases = {
        "nodes, from 12,800": lambda times: _day(gpus=102_400 * times),
        "running jobs, from 1,000": lambda times: _day(gpus=102_400, jobs=1000 * times),
        "waiting jobs, from 5,000": lambda times: _day(gpus=512, jobs=5000 * times),
        "tenants, from 100": lambda times: _day(gpus=2048, jobs=2000, tenants=100 * times),
        "log, from 10,000 events": lambda times: partial(_replay, _log(10_000 * times)),
    }
    for name, case in cases.items():
        (small_s, small_bytes), (large_s, large_bytes) = _cost(case(1)), _cost(case(10))
        yield Figure(f"Ten times the {name}: time", large_s / small_s, "times", ("at most", 10))
        yield Figure("  memory", large_bytes / small_bytes, "times", ("at most", 10))


def _cost(action):
    """With the collector off, since a gateway's visits only what is new."""
    gc.disable()
    took_s = min(cpu_s(action) for _ in range(_REPEATS))
    gc.collect()
    tracemalloc.start()
    action()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    gc.enable()
    return took_s, peak_bytes


def _day(gpus, jobs=200, tenants=4):
    where = ring(gpus, tenants=tuple(Tenant(f"t{at}") for at in range(tenants)))
    arrivals = [entry(f"j{at}", _SIZES[at % len(_SIZES)], tenant=f"t{at % tenants}") for at in range(jobs)]
    return partial(_play, where, arrivals)


def _play(where, arrivals):
    """The region reports, the jobs arrive, some end one by one, and everything is listed."""
    world = World(where)
    for arrival in arrivals:
        world.workload.add(arrival.job.name, arrival)
        world.command(Submit(ACTOR, arrival.job.name, arrival.job))
    world.run_until(0)
    for arrival in arrivals[:_COMPLETIONS]:
        world.command(Cancel(ACTOR, arrival.job.name))
        world.run_until(0)
    return region_view(world.state), tenant_tree(world.state), job_page(world.state, limit=len(arrivals))


def _log(events):
    traffic = Traffic()
    return [*traffic.opening(), *traffic.events(events, 20)]


def _replay(entries):
    fold = Fold(Retention().max_finished_jobs)
    for each in entries:
        fold.apply(each)
