"""Times a floor claim on a live region: from submission to running, less the victim's own save.

    python -m tests.benchmarks.reclaim [ROUNDS]

The region is the example, of over 10,000 GPUs, all borrowed. The victim and the preemptor are real processes
that span two edges, and every write to the log is synced.
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import yaml

from spanloom.client import CommandClient
from spanloom.files.region import EXAMPLE_REGION
from tests.support.up import User, eventually

# It notes when it heard the request and when its save was done, which is the time that is not Spanloom's.
VICTIM = """
import os, pathlib, time, spanloom_job
folder = pathlib.Path(os.environ["SPANLOOM_JOB_ID"])
with spanloom_job.Checkpoints(agree=bool) as checkpoints:
    (folder.parent / f"{folder}.{os.environ['NODE_RANK']}.ready").touch()
    while not checkpoints.requested():
        time.sleep(0.005)
    if os.environ["NODE_RANK"] == "0":
        heard_s = time.time()
        time.sleep(0.5)
        folder.write_text(str(time.time() - heard_s))
        checkpoints.acknowledge(folder)
    time.sleep(600)
"""
PREEMPTOR = 'touch "$SPANLOOM_JOB_ID.$NODE_RANK.ready"; exec sleep 600'
# The example's four B200 nodes, two in each of two halls.
GANG = {"gpus": 32, "accelerator": {"models": ["B200"]}}
WORKERS = 4
# Idle holders of all the other GPUs.
FILLERS = {"H100": 8192, "MI300X": 2048, "L40S": 256}
FILLER_GPUS = 64


def submit(client, **job):
    return client.call("POST", "/v1/jobs", dict, job)["id"]


def started_s(home, job):
    """When the last of its workers ran its first line."""
    files = eventually(lambda: len(found := list(home.glob(f"{job}.*.ready"))) == WORKERS and found)
    return max(file.stat().st_mtime for file in files)


def reclaim_s(client, home):
    victim = submit(client, name="victim", tenant="borrower", command=[sys.executable, "-c", VICTIM], **GANG)
    started_s(home, victim)
    time.sleep(0.5)  # for its first poll to reach the edge
    submitted_s = time.time()
    preemptor = submit(client, name="preemptor", tenant="owner", command=["sh", "-c", PREEMPTOR], **GANG)
    taken_s = started_s(home, preemptor) - submitted_s - float((home / victim).read_text())
    for job in (victim, preemptor):
        client.call("DELETE", f"/v1/jobs/{job}", dict)
    eventually(lambda: client.get(f"/v1/jobs/{preemptor}", dict)["state"] == "cancelled")
    return taken_s


def main(rounds=20):
    tenants = [{"name": "owner", "floor": {"gpus/B200": 32}}, {"name": "borrower"}]
    region = yaml.safe_load(EXAMPLE_REGION.read_text()) | {"tenants": tenants}
    with tempfile.TemporaryDirectory() as folder:
        user = User(Path(folder))
        try:
            welcome = json.loads(user.up(user.write("region.json", region), "--json").welcome)
            client = CommandClient(welcome["url"], Path(welcome["token_file"]).read_text().strip())
            for model, gpus in FILLERS.items():
                for _ in range(gpus // FILLER_GPUS):
                    submit(
                        client,
                        name="filler",
                        tenant="borrower",
                        gpus=FILLER_GPUS,
                        accelerator={"models": [model]},
                    )
            times_s = [reclaim_s(client, user.home) for _ in range(rounds)]
            print(f"running beside it: {client.get('/v1/region', dict)['jobs']['running']} jobs")
        finally:
            user.close()
    print(f"{rounds} reclaims: median {statistics.median(times_s):.3f} s, worst {max(times_s):.3f} s")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
