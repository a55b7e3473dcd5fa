"""The longest that a live gateway's event loop is held, garbage collection included, at 102,400 GPUs.

A timer inside the gateway ticks every 2 ms, and a stall is how late it is.
"""

import asyncio
import time
from functools import partial

from spanloom_gateway.runtime.log.snapshot_store import load_snapshot
from spanloom_schemas.spec.job import MAX_ARRAY_JOBS
from spanloom_schemas.wire.subjects import Subjects
from tests.benchmarks import watched
from tests.benchmarks.figures import Figure
from tests.benchmarks.halls import HALLS, TENANTS, shared_ring
from tests.benchmarks.live import live_region
from tests.support.connected import connected

_GPUS = 102_400
_HALL = _GPUS // len(HALLS)
_JOBS = 20_000  # of one node each
_WAITING = _JOBS - _GPUS // 8
_SLICE_ARRAYS = 190
_CROWD = 4096
_SLICE = {"name": "team", "kind": "slice", "gpus": 8, "tenant": TENANTS[1]}
_UNPLACEABLE = {"name": "plan", "gpus": 4096, "tenant": TENANTS[0]}
_HUGE = _UNPLACEABLE | {"gpus": 65_536, "parallelism": {"tensor": 8, "pipeline": 16}, "spine_gbps": 800}
_HUGE |= {"model": {"parameters": 405 * 10**9}}


def measure():
    yield from _large_jobs_and_queues()
    yield from _crowds_that_run()


def _crowds_that_run():
    """Each case stops thousands of running gangs in one record."""
    with live_region(shared_ring(_GPUS), watched.__name__) as live:
        during, many = partial(_during, live), f"{_CROWD:,}"
        service = {"name": "chat", "kind": "service", "replicas": _CROWD, "gpus": 1, "tenant": TENANTS[3]}
        chat = _start_inside_floor(live, service, 0)
        yield from during(
            f"a service of {many} replicas ends", lambda: (live.cancel_all(chat), live.settle())
        )
        team = _start_inside_floor(live, _SLICE | {"gpus": _CROWD}, 0)
        _start_crowd(live, {"tenant": _SLICE["tenant"], "slice": _SLICE["name"]})
        yield from during(
            f"a slice that runs {many} jobs ends", lambda: (live.cancel_all(team), live.settle())
        )
        # Half a hall uses up the tenant's floor, so that the crowd lies outside.
        _start_giants(live, [*[_HALL] * (len(HALLS) - 1), _HALL // 2, _HALL // 2 - _CROWD])
        _start_crowd(live, {"tenant": TENANTS[0]})
        claim = {"name": "claim", "gpus": _CROWD, "tenant": TENANTS[2]}
        waiting = _CROWD + _CROWD // MAX_ARRAY_JOBS  # each array counts as a job too
        yield from during(f"a floor evicts {many}", lambda: (live.submit_all([claim]), live.settle(waiting)))


def _start_crowd(live, keys):
    live.submit_all(
        [{"name": "sweep", "gpus": 1, "array": MAX_ARRAY_JOBS} | keys] * (_CROWD // MAX_ARRAY_JOBS)
    )
    live.settle()


def _large_jobs_and_queues():
    where = shared_ring(_GPUS)
    with live_region(where, watched.__name__) as live:
        during, array, service, giants = partial(_during, live), [], [], []
        halls = [_HALL] * len(HALLS)
        plan = partial(live.call, "POST", "/v1/plans")
        yield from during("a 65,536-GPU job with a model is planned", partial(plan, _HUGE))
        yield from during("the largest array starts", lambda: array.extend(_start_array(live)))
        yield from during("it is cancelled", lambda: (live.cancel_all(array), live.settle()))
        yield from during("100 replicas start in free room", lambda: service.extend(_surge(live, 100)))
        live.cancel_all(service)
        yield from during("four 25,600-GPU jobs start", lambda: giants.extend(_start_giants(live, halls)))
        yield from during("20,000 jobs arrive, with snapshots", lambda: _queue_up(live, where.config.name))
        yield from during("12,800 jobs start at once", lambda: _make_way(live, giants))
        yield from during("a floor evicts 128 of them", partial(_claim_floor, live, TENANTS[1], 128))
        yield from during("a floor evicts 1,024", partial(_claim_floor, live, TENANTS[2], 1024))
        for replicas in (100, 1000):
            yield from during(
                f"a surge of {replicas:,} replicas evicts as many", partial(_surge, live, replicas)
            )
        yield from during("a job that does not fit is planned", partial(plan, _UNPLACEABLE))
        yield from during("all jobs are listed, 1,000 a page", lambda: _list(live, "limit=1000"))
        yield from during("a listing finds no match", lambda: _list(live, "state=failed"))
        for path in ("/v1/region", "/metrics"):
            yield from during(f"{path} is read", partial(live.call, "GET", path))
        waiting, team = _queued(live), []
        crowd = f"{_SLICE_ARRAYS * MAX_ARRAY_JOBS:,} jobs"
        yield from during(f"{crowd} join a slice", lambda: team.extend(_crowd_slice(live)))
        yield from during("it is cancelled", lambda: (live.cancel_all(team), live.settle(waiting)))


def _during(live, what, action):
    began_s = time.monotonic()
    action()
    time.sleep(0.1)
    lines = (line.split() for line in (live.folder / "log").read_text().splitlines())
    stalls = [[float(word) for word in words[1:]] for words in lines if words[:1] == [watched.MARK]]
    if not stalls:  # starting up alone makes some
        raise RuntimeError("the gateway is not being watched")
    own = [stall for stall in stalls if stall[0] > began_s]
    yield Figure(f"Stall while {what}", 1000 * max((each[1] for each in own), default=0), "ms", ("under", 50))
    yield Figure("  the same in CPU time", 1000 * max((each[2] for each in own), default=0), "ms")


def _start_array(live):
    """One event stands for all its jobs."""
    ids = live.submit_all([{"name": "sweep", "gpus": 1, "tenant": TENANTS[0], "array": MAX_ARRAY_JOBS}])
    live.settle()
    return ids


def _start_giants(live, sizes):
    giant = {"name": "giant", "tenant": TENANTS[0], "priority": 1}
    ids = [live.call("POST", "/v1/jobs", giant | {"gpus": gpus})["id"] for gpus in sizes]
    live.settle()
    return ids


def _queue_up(live, region):
    async def has_snapshot():
        async with connected(live.nats_url) as connection:
            return await load_snapshot(connection, Subjects(region))

    live.submit_all({"name": f"j{at}", "gpus": 8, "tenant": TENANTS[0]} for at in range(_JOBS))
    live.wait_until(lambda: asyncio.run(has_snapshot()), "took a snapshot")


def _make_way(live, giants):
    live.cancel_all(giants)
    live.settle(queued=_WAITING)


def _queued(live):
    return live.call("GET", "/v1/region")["jobs"].get("queued", 0)


def _start_inside_floor(live, job, nodes):
    """While others wait the region is full, so each node costs a victim."""
    waiting = _queued(live)
    (started,) = live.submit_all([job])
    live.wait_until(lambda: live.call("GET", f"/v1/jobs/{started}")["state"] == "running", "started")
    live.settle(queued=waiting and waiting + nodes)
    return [started]


def _claim_floor(live, tenant, nodes):
    return _start_inside_floor(live, {"name": "claim", "gpus": 8 * nodes, "tenant": tenant}, nodes)


def _surge(live, replicas):
    service = {"name": f"chat{replicas}", "kind": "service", "replicas": replicas, "gpus": 8}
    return _start_inside_floor(live, service | {"tenant": TENANTS[3]}, replicas)


def _crowd_slice(live):
    team = _start_inside_floor(live, _SLICE, 1)
    sweep = {"name": "sweep", "gpus": 1, "tenant": TENANTS[1], "slice": "team", "array": MAX_ARRAY_JOBS}
    for _ in range(_SLICE_ARRAYS):
        live.call("POST", "/v1/jobs", sweep)
    return team


def _list(live, query):
    page = live.call("GET", f"/v1/jobs?{query}")
    while page["next"]:
        page = live.call("GET", f"/v1/jobs?{query}&cursor={page['next']}")
