"""Real Lightning and Trainer jobs in a real region, beside the same jobs left alone."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.up import EXAMPLES, User, eventually

SCRIPTS = ["with_lightning.py", "with_trainer.py"]


@pytest.fixture
def region(tmp_path):
    user = User(tmp_path)
    for folder in (EXAMPLES / "checkpoints", Path(__file__).parent / "jobs"):
        shutil.copytree(folder, user.home, dirs_exist_ok=True)
    user.env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{user.env['PATH']}"
    user.up("region.yaml", "--data", "data")
    yield user
    user.close()


def submit(region, script, ranks, hold=()):
    env = {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    env |= {"HOLD": " ".join(map(str, hold)), "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    command = ["torchrun" if ranks > 1 else "python", script]
    return region.submit(name="train", tenant="borrower", gpus=ranks, command=command, env=env, retries=0)[
        "id"
    ]


def output(region, job, attempt, worker=0):
    logs = region.home.glob(f"data/edges/*/logs/{job}.*.{attempt}/{worker}.log")
    return "".join(log.read_text() for log in logs)


def wait_for(region, job, attempt, words):
    def has_said():
        text = output(region, job, attempt)
        assert "Traceback" not in text, text
        return words in text

    eventually(has_said)


def notes(region, job, attempt, worker):
    return re.findall(r"^note (.+)", output(region, job, attempt, worker), re.MULTILINE)


def last_step(said):
    return max(int(note.split()[1]) for note in said if note.startswith("batch"))


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize(
    ("ranks", "hold", "stops"),
    [
        pytest.param(1, [3, 5, 13], [3, 5, 13], id="in the first epoch, at its end and in the last"),
        pytest.param(2, [6], [7], id="two ranks, which take a step to agree"),
    ],
)
def test_a_preempted_job_sees_the_same_batches_and_ends_with_the_same_weights(
    region, script, ranks, hold, stops
):
    job = submit(region, script, ranks, hold)
    attempts = range(1, len(hold) + 2)
    for attempt in attempts[:-1]:
        wait_for(region, job, attempt, "held\n")
        region.json("submit", "claim.yaml")
    wait_for(region, job, attempts[-1], "note weights")
    runs = region.wait_for(job, "succeeded")["runs"]
    assert [run["ended_by"] for run in runs] == ["preempted"] * len(hold) + ["finished"]
    export = region.run("audit", "export").stdout
    assert re.findall(r'"step":(\d+),"final":true', export) == list(map(str, stops))
    assert "gang.grace_expired" not in export
    assert re.search(r'"part\.ended\.v1"[^}]*}[^}]*"step":15', export), "its edge heard of its steps"
    assert len(list(region.home.glob(f"saved/{job}/*"))) == 3

    undisturbed = submit(region, script, ranks)
    wait_for(region, undisturbed, 1, "note weights")
    region.wait_for(undisturbed, "succeeded")
    for worker in range(ranks):
        by_run = [notes(region, job, attempt, worker) for attempt in attempts]
        assert list(map(last_step, by_run)) == [*stops, 15]
        assert [note for said in by_run for note in said] == notes(region, undisturbed, 1, worker)
