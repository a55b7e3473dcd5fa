"""Slices on a live region, as a team uses them."""

import sys

from tests.support.up import EXAMPLES, TWO_HALLS, eventually

# It saves when asked, and on its next run says what it resumed from.
SAVER = """
import os, pathlib, time, spanloom_job
if "SPANLOOM_RESUME_FROM" in os.environ:
    raise SystemExit(print("resumed from", os.environ["SPANLOOM_RESUME_FROM"]))
with spanloom_job.Checkpoints(agree=bool) as checkpoints:
    pathlib.Path("saver.ready").touch()
    while not checkpoints.requested():
        time.sleep(0.01)
    checkpoints.acknowledge("/saved/here")
    time.sleep(600)
"""


def test_a_team_fills_shrinks_grows_and_deletes_a_slice(user):
    user.up(user.write("region.json", TWO_HALLS), "--data", "data")
    user.run("slice", "create", "lab", "--gpus", 5)
    assert "already has a slice" in user.run("slice", "create", "lab", "--gpus", 1, status=1).stderr
    too_large = user.write("large.json", {"name": "large", "gpus": 6, "slice": "lab"})
    assert "slice lab has 5" in user.run("submit", too_large, status=1).stderr

    note = 'echo "$SPANLOOM_ARRAY_INDEX/$SPANLOOM_ARRAY_SIZE" >> trials'
    user.submit(name="sweep", gpus=2, slice="lab", array=5, command=["sh", "-c", note])
    user.wait_for("sweep", "succeeded")
    assert sorted((user.home / "trials").read_text().split()) == [f"{index}/5" for index in range(5)]

    user.submit(name="stays", gpus=2, slice="lab", command=["sleep", "600"])
    user.submit(name="saver", gpus=3, slice="lab", gpus_per_worker=3, command=[sys.executable, "-c", SAVER])
    eventually((user.home / "saver.ready").exists)
    user.run("slice", "resize", "lab", 2)
    assert user.wait_for("saver", "queued")["reason"]["code"] == "larger_than_slice"
    user.run("slice", "resize", "lab", 8)
    user.wait_for("saver", "succeeded")
    assert "resumed from /saved/here" in user.run("logs", "saver").stdout
    assert [run["ended_by"] for run in user.wait_for("stays", "running")["runs"]] == [None]
    (listed,) = user.json("slice", "list")["slices"]
    assert (listed["held_gpus"], listed["busy_gpus"], listed["running_jobs"]) == (8, 2, 1)

    user.run("slice", "delete", "lab")
    assert user.wait_for("stays", "cancelled")["reason"]["code"] == "slice_ended"
    user.wait_for("lab", "cancelled")
    pools = [pool for cluster in user.json("status")["clusters"] for pool in cluster["pools"]]
    assert all(pool["free_gpus"] == pool["gpus"] for pool in pools)
    (user.home / "log").write_text(user.run("audit", "export").stdout)
    user.run("audit", "verify", "log")


def test_the_example_keeps_all_64_gpus_busy(user):
    jobs = user.json("simulate", EXAMPLES / "slices.yaml")["jobs"]
    runs = [run for job in jobs if job["slice"] for run in job["runs"]]
    for at_s in range(0, 3600, 150):
        running = [run for run in runs if run["start_s"] <= at_s < (run["end_s"] or 3601)]
        assert sum(len(worker["gpus"]) for run in running for worker in run["workers"]) == 64
