"""The log shows how a job saves, and how long its saves and restarts take."""

import pytest

from spanloom_gateway.core.snapshot import restore, save
from spanloom_gateway.core.state.saving import saves, saves_on_request, unsaved_s
from spanloom_schemas.log.observations import CheckpointPolled, CheckpointSaved
from spanloom_schemas.log.saved_state import Saving
from tests.support.regions import rack, region
from tests.support.scripted import ScriptedCore


@pytest.fixture
def core():
    core = ScriptedCore(region(a=[1, rack(1, "pcie")]))
    core.run("job", 4, command=["train"])
    return core


def report(core, kind, **keys):
    core.hear(kind("a", core.attempt("job").id, **keys))


def test_a_poll_lengthens_the_default_grace_and_pins_the_model(core):
    job = core.state.jobs["job"]
    assert (core.state.grace_s(job), job.demand.models, saves(job)) == (60, None, False)
    report(core, CheckpointPolled)
    assert (core.state.grace_s(job), job.demand.models, saves(job)) == (600, ("L40S",), True)


def test_reports_give_the_interval_and_the_unsaved_work_and_a_second_rank_changes_neither(core):
    for wait_s in (1000, 900, 1):
        core.wait(wait_s)
        report(core, CheckpointSaved, path="saves")
    core.wait(99)
    assert (core.state.jobs["job"].saving.interval_s, unsaved_s(core.attempt("job"), core.now_s)) == (900, 99)


def test_a_save_and_a_restart_are_timed_and_survive_a_snapshot(core):
    report(core, CheckpointPolled)
    core.change("job", suspended=True)
    core.wait(40)
    report(core, CheckpointSaved, path="saves", final=True)
    core.end("job", "stopped")
    core.change("job", suspended=False)
    core.hold("job")
    core.start("job")
    core.wait(300)
    report(core, CheckpointPolled)
    assert restore(save(core.state)).jobs["job"].saving == Saving(True, save_s=40, restart_s=300)


def test_a_job_that_polls_but_overruns_its_grace_is_taken_not_to_save(core):
    report(core, CheckpointPolled)
    core.change("job", suspended=True)
    core.wait(600)
    core.end("job", "stopped")
    assert not saves_on_request(core.state.jobs["job"])


def test_a_job_that_only_holds_its_gpus_has_nothing_to_lose(core):
    core.run("holder", 8)
    assert (unsaved_s(core.attempt("holder"), 500), unsaved_s(core.attempt("job"), 500)) == (0, 500)
