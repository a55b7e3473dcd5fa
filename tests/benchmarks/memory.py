"""A live gateway's peak resident memory, with 70% of the GPUs in use and 10,000 finished jobs remembered.

The fork that encodes a snapshot is left out.
"""

import random

from spanloom_gateway.runtime.log.live import Retention
from tests.benchmarks.figures import Figure
from tests.benchmarks.halls import TENANTS, jobs_filling, shape_of, shared_ring, sizes_up_to
from tests.benchmarks.live import live_region, peak_mb

_MAX_MB = {102_400: 200, 1_048_576: 1000}
_JOBS_AT_ONCE = 250


def measure():
    rng, sizes = random.Random(1), sizes_up_to(1024)
    for gpus, max_mb in _MAX_MB.items():
        with live_region(shared_ring(gpus)) as live:
            yield Figure(f"Gateway at {gpus:,} GPUs, idle", peak_mb(live.gateway), "MB")
            live.submit_all(jobs_filling(gpus, 0.7))
            for _ in range(Retention().max_finished_jobs // _JOBS_AT_ONCE):
                ids = live.submit_all(
                    {"name": "passing", "gpus": size, "tenant": rng.choice(TENANTS), **shape_of(size)}
                    for size in rng.choices(sizes, k=_JOBS_AT_ONCE)
                )
                live.settle()
                live.cancel_all(ids)
            live.settle()
            yield Figure(f"Gateway at {gpus:,} GPUs, in use", peak_mb(live.gateway), "MB", ("under", max_mb))
