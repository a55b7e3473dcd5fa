"""GPU use when a trace's jobs get whole servers, and when they share one slice of the same servers.

    python -m tests.benchmarks.whole_servers TRACE [SERVERS]

TRACE is a CSV file with `submission_time`, `duration` and `num_gpu`. Arrivals are sped up 20 times, so that
jobs wait. Use is the GPUs that running jobs asked for, over all GPUs, until the last job arrives.
"""

import csv
import statistics
import sys
from pathlib import Path

from spanloom_schemas.spec.scenario import Scenario
from spanloom_sim.simulate import simulate
from tests.support.regions import entry, region

SPEEDUP = 20
SERVER_GPUS = 8
RACK_SERVERS = 16


def play(rows, servers, whole_servers):
    asked = {f"j{number}": int(row["num_gpu"]) for number, row in enumerate(rows)}
    entries = [] if whole_servers else [entry("all", servers * SERVER_GPUS, kind="slice")]
    for (name, gpus), row in zip(asked.items(), rows, strict=True):
        timing = {"at_s": int(row["submission_time"]) // SPEEDUP, "runs_s": int(row["duration"])}
        if whole_servers:
            entries.append(entry(name, -(-gpus // SERVER_GPUS) * SERVER_GPUS, checkpoint_s=10, **timing))
        else:
            entries.append(entry(name, gpus, slice="all", checkpoint_s=10, **timing))
    until_s = max(each.at_s for each in entries)
    where = region(a=[RACK_SERVERS] * (servers // RACK_SERVERS))
    jobs = [job for job in simulate(Scenario(where, until_s, tuple(entries), ())).jobs if job.name in asked]
    used_gpu_s = sum(
        asked[job.name] * ((until_s if run.end_s is None else run.end_s) - run.start_s)
        for job in jobs
        for run in job.runs
    )
    waits_s = [(job.runs[0].start_s if job.runs else until_s) - job.submitted_s for job in jobs]
    print(
        f"{'whole servers' if whole_servers else 'one slice':14}"
        f"use {used_gpu_s / (until_s * servers * SERVER_GPUS):.1%}, "
        f"{sum(job.state == 'succeeded' for job in jobs):,} of {len(jobs):,} jobs finished, "
        f"mean wait {statistics.mean(waits_s) / 3600:.1f} h"
    )


def main(trace, servers=848):
    with Path(trace).open() as lines:
        rows = list(csv.DictReader(lines))
    for whole_servers in (True, False):
        play(rows, int(servers), whole_servers)


if __name__ == "__main__":
    main(*sys.argv[1:])
