"""What `show` tells of a job's runs."""

import msgspec

from spanloom.cli.display import show_why
from spanloom.cli.jobs.show import describe_timeline
from spanloom_gateway.audit.narration import narrate
from spanloom_gateway.core import snapshot
from spanloom_gateway.core.queries.explain import why
from spanloom_gateway.core.queries.timeline import timeline
from spanloom_gateway.core.queries.visibility import Reader
from spanloom_schemas.api.timeline import Checkpoint, FailedWorker, Loss
from spanloom_schemas.log.observations import CheckpointSaved, PartEnded
from spanloom_schemas.spec.region import Tenant
from tests.support.regions import region
from tests.support.scripted import ScriptedCore


def training(**keys):
    core = ScriptedCore(region(a=[2], tenants=(Tenant("lab"), Tenant("owner", floor={"gpus": 16}))))
    core.run("train", 16, tenant="lab", command=["train"], **keys)
    return core


def save(core, step, final=False):
    core.hear(CheckpointSaved("a", core.attempt("train").id, f"saves/{step}", step, final))


def evicted():
    core = training()
    core.wait(600)
    save(core, 100)
    core.wait(840)
    core.submit("secret", 16, tenant="owner")
    core.wait(60)
    core.end("train", "stopped")
    return core


def told(core, *reader):
    return "\n".join(describe_timeline(timeline(core.state, "train", *reader)))


def test_an_evicted_run_loses_what_followed_its_last_checkpoint():
    core = evicted()
    answer = timeline(core.state, "train")
    (run,) = answer.runs
    assert (run.ending, run.evicted_by.name) == ("preempted", "secret")
    assert (run.checkpoint, run.lost) == (Checkpoint("saves/100", 100), Loss(900, 0, 4, False))
    assert answer.gpu_time.redone == run.lost.gpu_hours
    assert "Lost 15m of work (4 GPU-hours)." in told(core)
    assert "It will resume from saves/100." in told(core)
    assert timeline(snapshot.restore(snapshot.save(core.state)), "train") == answer


def test_a_member_is_not_told_whose_job_evicted_its_own():
    core, member = evicted(), Reader(("lab",))
    encoded = msgspec.json.encode(timeline(core.state, "train", member)).decode()
    assert "secret" not in encoded
    assert "owner" not in encoded
    assert "Evicted by another job." in told(core, member)


def test_a_failed_run_names_its_worker_and_a_silent_job_loses_an_upper_bound():
    core = training()
    core.wait(450)
    attempt = core.attempt("train")
    core.hear(PartEnded("a", attempt.id, "failed", exit_codes={1: 3}, failed_worker=1))
    (run,) = timeline(core.state, "train").runs
    assert run.failed_worker == FailedWorker(1, "a", attempt.placement.parts[0].nodes[1], 3)
    assert "Lost at most 7m of work (2 GPU-hours)." in told(core)


def test_a_suspended_run_never_reads_as_cancelled(capsys):
    core = training(checkpoint_on_request=True)
    core.wait(600)
    core.change("train", suspended=True)
    assert "Stopping (suspended)." in told(core)
    core.wait(30)
    save(core, 7, final=True)
    core.end("train", "stopped")
    assert "Lost no work, and 30s in restarting and saving" in told(core)
    show_why(why(core.state, "train"))
    for text in (told(core), capsys.readouterr().out, " ".join(map(narrate, core.events))):
        assert "suspended" in text
        assert "cancel" not in text.lower()
    assert core.job("train").runs[0].ended_by == "cancelled"  # which programs rely on


def test_a_run_does_not_say_its_ending_twice():
    core = training()
    core.cancel("train")
    core.end("train", "stopped")
    assert "    Cancelled by tester." in told(core).splitlines()
