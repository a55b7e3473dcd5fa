"""The jobs of one file are submitted after those that they depend on, and name them by id."""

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
