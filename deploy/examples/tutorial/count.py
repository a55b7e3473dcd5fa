"""Stands in for a training loop: it counts, saves when Spanloom asks, and never says a number twice."""

import os
import time
from pathlib import Path

import spanloom_job

STEPS = 36_000
SAVE_EVERY = 600
FOLDER = Path("saved", os.environ.get("SPANLOOM_JOB_ID", "by-hand"))


def save(step: int) -> Path:
    # With the attempt in its name, a save never writes over the checkpoint that it resumed from.
    path = FOLDER / f"step-{step}-attempt-{os.environ.get('SPANLOOM_ATTEMPT', 1)}"
    FOLDER.mkdir(parents=True, exist_ok=True)
    path.write_text(str(step))
    return path


with spanloom_job.Checkpoints() as checkpoints:
    step = int(Path(checkpoints.resume_from).read_text()) if checkpoints.resume_from else 0
    print(f"starting after step {step}", flush=True)
    while step < STEPS:
        if checkpoints.requested():
            print(f"asked to stop: saving step {step}", flush=True)
            checkpoints.acknowledge(save(step), step)
            break
        time.sleep(1)
        step += 1
        print(f"step {step}", flush=True)
        spanloom_job.step(step)
        if step % SAVE_EVERY == 0:
            checkpoints.report(save(step), step)
