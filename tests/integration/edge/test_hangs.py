"""Real processes that hang, print or crash, on a live region."""

import sys

from tests.support.up import TWO_HALLS

# Its first run reports steps and prints nothing, for longer than its timeout, and then hangs.
HANGS = """
import os, time, spanloom_job
def deadlock():
    time.sleep(600)
if os.environ["SPANLOOM_ATTEMPT"] == "1":
    for step in range(1, 51):
        time.sleep(0.1)
        spanloom_job.step(step)
    deadlock()
"""
PRINTS = "import time\nfor _ in range(12): print('unflushed'); time.sleep(0.5)"
EVALUATES = "import spanloom_job, time\nfor _ in range(12): spanloom_job.alive(); time.sleep(0.5)"
CRASHES = "import spanloom_job; spanloom_job.step(7); print('banner'); raise SystemExit('out of luck')"


def test_steps_and_output_are_progress_and_a_hang_is_restarted_with_its_stacks(user, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    user.up(user.write("region.json", TWO_HALLS | {"policy": {"stalled_after_s": 2}}), "--data", "data")
    keys = {"gpus": 1, "progress_timeout_s": 3}
    hangs = user.submit(name="hangs", command=[sys.executable, "-c", HANGS], **keys)
    prints = user.submit(name="prints", command=[sys.executable, "-c", PRINTS], **keys)
    evaluates = user.submit(name="evaluates", command=[sys.executable, "-c", EVALUATES], **keys)
    user.submit(name="silent", gpus=1, command=["sleep", "600"])
    crashes = user.submit(name="crashes", gpus=1, command=[sys.executable, "-c", CRASHES])

    hung, _ = user.wait_for(hangs["id"], "succeeded")["runs"]
    assert (hung["ended_by"], hung["reason"]["code"], hung["last_step"]) == ("failed", "stalled", 50)
    assert " in deadlock\n" in user.run("logs", "hangs", "--attempt", 1).stdout
    assert [len(user.wait_for(job["id"], "succeeded")["runs"]) for job in (prints, evaluates)] == [1, 1]
    silent = user.json("why", "silent")["job"]
    assert (silent["state"], silent["reason"]["code"], len(silent["runs"])) == ("running", "stalled", 1)
    assert [run["last_step"] for run in user.wait_for(crashes["id"], "failed")["runs"]] == [7, 7]
    assert "| out of luck\n" in user.run("show", "crashes").stdout
