"""Stalled runs, and which failures count against `retries`."""

import pytest

from spanloom_gateway.core.commands import RefusedError, SetSilent
from spanloom_gateway.core.snapshot import restore, save
from spanloom_schemas.log.decisions import RunStalled
from spanloom_schemas.log.observations import CheckpointSaved, HealthChanged, PartEnded, ProgressChanged
from tests.support.regions import region
from tests.support.scripted import ScriptedCore


def running(**keys):
    core = ScriptedCore(region({"ab": 800}, a=[1], b=[1]))
    core.run("j", 16, command=["train"], **keys)
    return core


def report(core, clusters, **fields):
    core.hear(*(ProgressChanged(cluster, core.attempt("j").id, **fields) for cluster in clusters))


def restart(core):
    if core.job("j").state != "starting":
        core.wait(300)
    if core.job("j").state == "starting":
        core.hold("j")
        core.start("j")


def crash(core, step=None, saved=None):
    attempt = core.attempt("j").id
    if saved:
        core.hear(CheckpointSaved("a", attempt, *saved))
    core.hear(PartEnded("a", attempt, "failed"))
    core.hear(PartEnded("b", attempt, "stopped", step=step))
    restart(core)
    return core.job("j").state


def hang(core, step=None):
    report(core, "ab", quiet_s=60, step=step)
    assert core.status("j") == "stopping: stalled"
    core.end("j", "stopped")
    restart(core)
    return core.job("j").state


def test_a_run_is_flagged_once_and_only_while_every_part_is_quiet():
    core = running()
    report(core, "a", quiet_s=1800)
    assert core.status("j") == "running"
    report(core, "b", quiet_s=1800)
    report(core, "b", quiet_s=1800, idle_s=1800)
    assert core.status("j") == "running: stalled"
    assert restore(save(core.state)).jobs["j"].attempt.stall == core.job("j").reason
    assert sum(isinstance(event, RunStalled) for event in core.events) == 1
    report(core, "a", step=7)
    assert (core.status("j"), core.job("j").runs[0].last_step) == ("running", 7)


def test_idle_gpus_are_only_flagged_even_with_a_timeout():
    core = running(progress_timeout_s=60)
    report(core, "ab", idle_s=1800)
    assert core.status("j") == "running: gpus_idle"
    assert hang(core) == "running"


def test_a_part_that_has_finished_does_not_hide_a_hang():
    core = running(progress_timeout_s=60)
    report(core, "a", quiet_s=60)
    core.end("j", "finished", "b")
    assert core.status("j") == "stopping: stalled"


def test_a_silent_clusters_last_word_restarts_nothing_until_it_is_heard_again():
    core = running(progress_timeout_s=60)
    report(core, "a", quiet_s=60)
    core.do(SetSilent("a", True))
    report(core, "b", quiet_s=60)
    assert core.job("j").state == "running"
    assert restore(save(core.state)).jobs["j"].attempt.stall_found() is None
    core.do(SetSilent("a", False))
    assert core.status("j") == "stopping: stalled"


def test_a_hang_is_restarted_with_no_retries_but_not_for_ever():
    core = running(progress_timeout_s=60)
    assert [hang(core, step) for step in (None, 5, 5, 5)] == ["running", "running", "running", "failed"]
    assert core.status("j") == "failed: stalled"


def test_a_hang_on_hardware_that_proves_faulty_is_a_fault():
    core = running(progress_timeout_s=60)
    report(core, "ab", quiet_s=60)
    core.hear(HealthChanged("b", "b0-0", "down"))
    core.end("j", "stopped")
    assert core.job("j").runs[0].ended_by == "fault"


@pytest.mark.parametrize(
    "runs",
    [
        [{}],
        [{"step": 0, "saved": ("initial", 0)}],
        [{"step": 9}, {"step": 9}],
        [{"step": 9}, {"step": 10}, {"step": 3}],
        [{"saved": ("one", None)}, {"saved": ("two", None)}, {"saved": ("one", None)}],
        [{"saved": (f"attempt-{number}", None)} for number in range(11)],
        [{"saved": ("one", 5)}, {"saved": ("renamed", 5)}],
        [{"step": 90, "saved": ("one", 5)}, {"step": 80, "saved": ("one", 75)}, {"step": 80}],
    ],
)
def test_only_a_run_that_gets_no_further_uses_a_retry(runs):
    core = running()
    assert [crash(core, **run) for run in runs] == ["running"] * (len(runs) - 1) + ["failed"]


def test_new_paths_excuse_any_number_of_failures_that_are_hours_apart():
    core = running()
    for number in range(12):
        core.wait(3 * 3600)
        assert crash(core, saved=(f"epoch-{number}", None)) == "running"


def test_progress_gives_all_retries_back():
    core = running(retries=2)
    assert [crash(core, step) for step in (None, None, 4, 4, 4, 4)] == ["running"] * 5 + ["failed"]


@pytest.mark.parametrize("keys", [{"kind": "slice"}, {"kind": "service", "replicas": 1}])
def test_only_a_job_takes_a_timeout(keys):
    with pytest.raises(RefusedError, match="progress_timeout_s"):
        ScriptedCore(region(a=[1])).submit("j", 8, progress_timeout_s=60, **keys)
