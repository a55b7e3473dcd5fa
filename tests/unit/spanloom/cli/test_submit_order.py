"""`submit` sends a file's jobs after those that they depend on, and says briefly how each fares."""

import json
from pathlib import Path

import pytest

from spanloom.cli.jobs import submit
from spanloom_gateway.core.commands import Submit
from spanloom_gateway.core.queries.explain import why
from tests.support.regions import ACTOR, region
from tests.support.scripted import ScriptedCore


@pytest.fixture
def core(monkeypatch):
    core = ScriptedCore(region(a=[4]))

    def send(client, spec, key, source):
        core.do(Submit(ACTOR, job_id := f"id{len(core.state.jobs)}", spec))
        return core.job(job_id)

    monkeypatch.setattr(submit, "connect", lambda: None)
    monkeypatch.setattr(submit, "_send", send)
    monkeypatch.setattr(submit, "await_decision", lambda client, job, until: why(core.state, job.id))
    return core


def write(**after):
    jobs = (json.dumps({"name": name, "gpus": 8, "after": names}) for name, names in after.items())
    Path("jobs.yaml").write_text("\n---\n".join(jobs))


def test_a_name_means_the_job_in_the_file_even_if_that_comes_later(core, spanloom):
    core.run("prepare", 8)
    write(train=["prepare"], prepare=[])
    spanloom("submit", "jobs.yaml")
    assert [(job.spec.name, job.submission.after) for job in core.state.jobs.by_age[1:]] == [
        ("prepare", ()),
        ("train", ("id1",)),
    ]


def test_a_cycle_submits_nothing(core, spanloom):
    write(alone=[], one=["other"], other=["one"])
    assert "wait for each other" in spanloom("submit", "jobs.yaml", status=2).output
    assert not core.state.jobs


def test_a_job_that_runs_gets_two_lines_and_one_that_waits_gets_its_reason(core, spanloom, monkeypatch):
    def await_decision(client, job, until):
        if job.state == "starting":
            core.hold(job.id)
            core.start(job.id)
        return why(core.state, job.id)

    monkeypatch.setattr(submit, "await_decision", await_decision)
    placed = spanloom("submit", "--name", "small", "--gpus", "1").output
    assert placed.splitlines() == [
        "small (id0): running",
        "It got 1 GPU on 1 node in a. `spanloom why id0` says which, and why.",
    ]
    assert "waiting for room" in spanloom("submit", "--name", "whole", "--gpus", "32").output
