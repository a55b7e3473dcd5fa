"""Real jobs lose their GPUs to a floor claim, on a live region, and lose no work."""

import os
import re
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.up import EXAMPLES, eventually

# `make test` sets the variable, so that there a missing PyTorch is a failure.
needs_torch = pytest.mark.skipif(
    not (find_spec("torch") or os.environ.get("REQUIRE_TORCH")), reason="needs the `torch` extra"
)

# It needs longer to save than torchrun would wait by itself, which the job's `env` cuts from 30 s to 1.
UNAWARE = """
import signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print("ready", flush=True)
signal.sigwait([signal.SIGTERM])
time.sleep(7)
print("saved", flush=True)
"""

ONLY_REPORTS = """
import signal, time
from spanloom_job import Checkpoints
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
with Checkpoints() as checkpoints:
    if checkpoints.resume_from:
        print("resumed from", checkpoints.resume_from)
    else:
        checkpoints.report("routine")
        print("ready", flush=True)
        signal.sigwait([signal.SIGTERM])
        checkpoints.report("last")
"""
# Its first run saves on request. Its second is still loading when it is asked, and has no handler.
SLOW_TO_LOAD = """
import os, time
from spanloom_job import Checkpoints
with Checkpoints() as checkpoints:
    print("loading", checkpoints.resume_from, flush=True)
    if os.environ["SPANLOOM_ATTEMPT"] == "1":
        while not checkpoints.requested():
            time.sleep(0.05)
        checkpoints.acknowledge("first")
    elif os.environ["SPANLOOM_ATTEMPT"] == "2":
        time.sleep(600)
"""


@pytest.fixture
def region(user):
    shutil.copytree(EXAMPLES / "checkpoints", user.home, dirs_exist_ok=True)
    user.env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{user.env['PATH']}"
    user.up("region.yaml", "--data", "data")
    return user


def output(user, job, attempt, worker=0):
    """From the edge's own files, because a command takes long enough to start for a job to end."""
    logs = user.home.glob(f"data/edges/*/logs/{job['id']}.*.{attempt}/{worker}.log")
    return "".join(log.read_text() for log in logs)


def steps(text):
    return [int(step) for step in re.findall(r"^step (\d+)", text, re.MULTILINE)]


def preempt(user, job, once_it_says, attempt=1):
    eventually(lambda: once_it_says in output(user, job, attempt))
    claim = user.json("submit", "claim.yaml")
    user.wait_for(claim["id"], "succeeded")


def saved_tensors(user, job, attempt):
    import torch
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    (path,) = re.findall(r"^saved (.+)", output(user, job, attempt), re.MULTILINE)
    dcp_to_torch_save(path, user.home / "whole.pt")
    state = torch.load(user.home / "whole.pt")["trainer"]
    moments = {
        (name, kind): t for name, each in state["optimizer"]["state"].items() for kind, t in each.items()
    }
    return {name: tensor.numpy().tobytes() for name, tensor in (state["model"] | moments).items()}


@needs_torch
def test_pytorch_across_two_edges_resumes_to_the_same_bits_and_repeats_no_step(region):
    job = region.json("submit", "train.yaml")
    preempt(region, job, once_it_says="step 3 ")
    first, second = region.wait_for(job["id"], "succeeded")["runs"]
    assert (first["ended_by"], second["ended_by"]) == ("preempted", "finished")
    assert {worker["cluster"] for worker in first["workers"]} == {"hall-a", "hall-b"}
    for worker in (0, 1):
        before, after = (steps(output(region, job, attempt, worker)) for attempt in (1, 2))
        assert before + after == list(range(1, 201))
        assert 3 <= len(before) < 200
    export = region.run("audit", "export").stdout
    assert re.search(rf'"step":{len(before)},"final":true', export)
    assert "gang.grace_expired" not in export

    undisturbed = region.json("submit", "train.yaml")
    assert len(region.wait_for(undisturbed["id"], "succeeded")["runs"]) == 1
    expected = saved_tensors(region, undisturbed, 1)
    assert len(expected) == 16  # four parameters, each with two moments and a count
    assert saved_tensors(region, job, 2) == expected


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_a_shell_script_resumes_where_it_was_stopped(region):
    job = region.json("submit", "count.yaml")
    preempt(region, job, once_it_says="step 3\n")
    runs = region.wait_for(job["id"], "succeeded")["runs"]
    assert [run["ended_by"] for run in runs] == ["preempted", "finished"]
    before, after = (steps(output(region, job, attempt)) for attempt in (1, 2))
    assert before + after == list(range(1, 101))
    assert 3 <= len(before) < 100


@pytest.mark.parametrize("launcher", ["python", pytest.param("torchrun", marks=needs_torch)])
def test_a_job_that_knows_nothing_gets_sigterm_and_its_whole_grace(region, launcher):
    (region.home / "unaware.py").write_text(UNAWARE)
    job = region.submit(
        name="unaware",
        tenant="borrower",
        gpus=1,
        command=[launcher, "unaware.py"],
        env={"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "1"},
    )
    preempt(region, job, once_it_says="ready")
    assert "saved\n" in output(region, job, 1)
    assert region.json("why", job["id"])["job"]["runs"][0]["ended_by"] == "preempted"


def test_a_job_that_only_reports_gets_sigterm(region):
    command = ["python", "-c", ONLY_REPORTS]
    job = region.submit(
        name="reports", tenant="borrower", gpus=1, command=command, checkpoint_on_request=True
    )
    preempt(region, job, once_it_says="ready")
    region.wait_for(job["id"], "succeeded")
    assert output(region, job, 2) == "resumed from last\n"


def test_a_request_before_the_first_poll_keeps_the_checkpoint_and_is_no_failure(region):
    job = region.submit(name="slow", tenant="borrower", gpus=1, command=["python", "-c", SLOW_TO_LOAD])
    eventually(lambda: "checkpoint.polled" in region.run("audit", "export").stdout)
    for attempt in (1, 2):
        preempt(region, job, once_it_says="loading", attempt=attempt)
    runs = region.wait_for(job["id"], "succeeded")["runs"]
    assert [run["ended_by"] for run in runs] == ["preempted", "preempted", "finished"]
    assert output(region, job, 3) == "loading first\n"


def test_a_job_that_ignores_the_request_is_killed_when_its_grace_ends(region):
    command = ["sh", "-c", "trap '' TERM; echo ready; sleep 600"]
    job = region.submit(name="deaf", tenant="borrower", gpus=1, command=command, checkpoint_grace_s=1)
    preempt(region, job, once_it_says="ready")
    assert region.wait_for(job["id"], "running")["runs"][0]["ended_by"] == "preempted"
