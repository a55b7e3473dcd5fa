"""A 16,384-GPU job over three of four clusters, in a region of 102,400 GPUs that is 70% used."""

import asyncio
import contextlib
import json
import time
from statistics import median

from spanloom_gateway.runtime.log.reader import follow_stream
from spanloom_schemas.log.records import decode_public_body, decode_record
from spanloom_schemas.wire.subjects import Subjects
from tests.benchmarks.figures import Figure, cpu_s
from tests.benchmarks.halls import TENANTS, jobs_filling, shared_ring
from tests.benchmarks.live import live_region, request, submission
from tests.support.connected import connected
from tests.support.fabrics import search
from tests.support.regions import RecordedWorld, job

_GPUS, _USED = 102_400, 0.7
_REPEATS = 15
_JOB = {
    "name": "wide",
    "gpus": 16_384,
    "tenant": TENANTS[0],
    "parallelism": {"tensor": 8, "pipeline": 16},
    "within": "region",
    "spine_gbps": 800,
}


def measure():
    where = shared_ring(_GPUS)
    world, spec, region = RecordedWorld(where), job(**_JOB), where.config.name
    for each in jobs_filling(_GPUS, _USED):
        world.place(**each)
    first_s, *later_s = [cpu_s(search, world, spec) for _ in range(_REPEATS)]
    _check_span({node.cluster for node in search(world, spec).nodes})
    yield Figure("Choosing 16,384 GPUs in three clusters", 1000 * median(later_s), "ms", ("under", 1))
    yield Figure("  the first of its shape", 1000 * first_s, "ms")
    with live_region(where) as live:
        live.submit_all(jobs_filling(_GPUS, _USED))
        stored_ms, applied_ms = zip(
            *(asyncio.run(_times_ms(live, region)) for _ in range(_REPEATS)), strict=True
        )
    yield Figure("From its submission to its place in the log", median(stored_ms), "ms", ("under", 20))
    yield Figure("  and until the gateway has applied it", median(applied_ms), "ms")


async def _times_ms(live, region):
    """Until a reader of the stream is handed the placement, and then until the gateway's head is there."""
    live.settle()
    since = live.call("GET", "/v1/audit/head")["sequence"]
    async with connected(live.nats_url) as connection, live.connect() as send:
        reading = asyncio.create_task(_read_placement(connection, Subjects(region).stream, since))
        await asyncio.sleep(0.1)  # for the reader to start
        began_s = time.monotonic()
        job_id = json.loads(await send(submission(_JOB)))["id"]
        sequence, stored_s = await reading
        while json.loads(await send(request("GET", "/v1/audit/head")))["sequence"] < sequence:
            pass
        applied_s = time.monotonic()
    live.settle()
    live.call("DELETE", f"/v1/jobs/{job_id}")
    return 1000 * (stored_s - began_s), 1000 * (applied_s - began_s)


async def _read_placement(connection, stream, since):
    """Gives its sequence, and the time at which it came."""
    async with contextlib.aclosing(follow_stream(connection, stream, since)) as batches:
        async for entries in batches:
            came_s = time.monotonic()
            for entry in entries:
                if b'"gang.placed.v1"' in entry.data:
                    (placed,) = decode_public_body(decode_record(entry.data)).events
                    _check_span(placed.placement.parts)
                    return entry.sequence, came_s
    raise RuntimeError("the stream ended")


def _check_span(clusters):
    if len(clusters) != 3:
        raise RuntimeError(f"the job lies in {len(clusters)} clusters")
