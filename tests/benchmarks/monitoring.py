"""The CPU time of a scrape of a full region of 100,000 GPUs: python -m tests.benchmarks.monitoring"""

import time

from prometheus_client import generate_latest

from spanloom_gateway.fold.fold import Fold
from spanloom_gateway.runtime.telemetry.metrics import Metrics
from tests.support.regions import RecordedWorld, region

JOBS = 10_000


def main():
    world = RecordedWorld(region(**{hall: [16] * 196 for hall in "abcd"}))
    for number in range(JOBS):
        world.submit(f"j{number}", (1, 4, 16, 64)[number % 4])
    fold = Fold()
    fold.state = world.state
    registry = Metrics(fold).registry
    took_s = []
    for _ in range(5):
        began_s = time.process_time()
        text = generate_latest(registry)
        took_s.append(time.process_time() - began_s)
    waiting = len(world.state.queue.bucket_of)
    print(f"{JOBS} jobs, {waiting} waiting: {min(took_s) * 1000:.0f} ms, {len(text.splitlines())} lines")


if __name__ == "__main__":
    main()
