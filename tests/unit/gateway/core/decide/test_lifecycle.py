"""Hold, commit and abort; stopping, retrying and silence. The tests play the edges."""

import pytest

from spanloom_gateway.core.assignments.edges import Projection
from spanloom_gateway.core.commands import RefusedError, SetSilent
from spanloom_gateway.core.queries.region import region_view
from spanloom_schemas.log.observations import (
    CheckpointSaved,
    HealthChanged,
    InventoryReported,
    PartEnded,
    PartHeld,
    PartRefused,
    PartStarted,
)
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.wire.assignments import Step
from tests.support.invariants import fingerprint
from tests.support.regions import hall, region, without_node
from tests.support.scripted import ScriptedCore

BUSY = Reason("busy", "someone else's pod is there")


@pytest.fixture
def core():
    """Two halls of two nodes, so that a job of 32 GPUs spans them."""
    return ScriptedCore(region({"ab": 400}, a=[2], b=[2]))


def free_gpus(core):
    return [pool.free_gpus for cluster in region_view(core.state).clusters for pool in cluster.pools]


def told(core):
    """The step that each cluster's edge is asked for, of each of its parts."""
    core.state.attempts.changed = dict.fromkeys(core.state.attempts)
    changes = Projection().changes(core.state, len(core.events), core.now_s)
    return {cluster: [part.step for part in each.parts] for cluster, each in changes.items()}


def endings(core, name):
    return [run.ended_by for run in core.job(name).runs]


def test_no_part_runs_until_every_part_is_held(core):
    core.submit("j", 32)
    core.hold("j", "a")
    assert (told(core), core.job("j").runs) == ({"a": [Step.HOLD], "b": [Step.HOLD]}, [])
    core.hold("j", "b")
    core.start("j", "a")
    assert (told(core), core.status("j")) == ({"a": [Step.RUN], "b": [Step.RUN]}, "starting")
    core.start("j", "b")
    core.end("j", "finished", "a")
    assert (core.status("j"), free_gpus(core)) == ("running", [0, 0])
    core.end("j", "finished", "b")
    assert (core.status("j"), free_gpus(core), told(core)) == ("succeeded", [16, 16], {})


def test_a_refusal_after_an_acceptance_makes_every_part_let_go(core):
    core.submit("j", 32)
    core.hold("j", "a")
    core.hear(PartRefused("b", core.attempt("j").id, BUSY))
    assert (core.status("j"), told(core)) == ("queued: backing_off", {"a": [Step.STOP]})
    assert free_gpus(core) == [0, 16]
    core.end("j", "stopped", "a")
    assert free_gpus(core) == [16, 16]
    core.wait(1)
    assert (core.attempt("j").id.number, core.job("j").runs) == (2, [])


def test_the_retry_avoids_every_node_that_has_refused(core):
    core.submit("j", 8)
    tried = []
    for _ in range(4):
        (part,) = core.attempt("j").placement.parts
        tried += part.nodes
        core.hear(PartRefused(part.cluster, core.attempt("j").id, BUSY, tuple(part.nodes)))
    assert sorted(tried) == ["a0-0", "a0-1", "b0-0", "b0-1"]
    assert (core.status("j"), core.next_deadline_s()) == ("queued: backing_off", 8)


def test_a_lasting_refusal_fails_the_job(core):
    core.submit("j", 32, retries=5)
    core.hear(PartRefused("b", core.attempt("j").id, BUSY, lasting=True))
    assert core.job("j").reason == Reason("busy", f"b refused its part: {BUSY.message}")
    assert core.job("j").state == "failed"


def test_a_hold_that_times_out_moves_the_job_but_frees_nothing_until_the_edge_answers(core):
    core.submit("j", 16)
    first = core.attempt("j")
    core.wait(29)
    assert core.attempt("j") is first
    core.wait(1)
    assert told(core) == {"a": [Step.STOP], "b": [Step.HOLD]}
    core.hear(PartHeld("a", first.id))
    assert (free_gpus(core), core.job("j").runs) == ([0, 0], [])
    core.hear(PartEnded("a", first.id, "stopped"))
    assert free_gpus(core) == [16, 0]


def test_a_part_that_does_not_start_in_time_stops_the_gang(core):
    core.submit("j", 32, start_timeout_s=50)
    core.hold("j")
    core.start("j", "a")
    core.wait(50)
    assert told(core) == {"a": [Step.STOP], "b": [Step.STOP]}
    core.end("j", "stopped")
    assert core.status("j") == "failed: start_timeout"
    assert core.job("j").reason.message == "the workers in b were not running 50 s after the commit"


def test_a_start_that_times_out_in_silence_costs_no_retry(core):
    core.submit("j", 16, start_timeout_s=50)
    core.hold("j")
    core.do(SetSilent("a", True))
    core.wait(50)
    core.end("j", "stopped")
    assert (endings(core, "j"), core.attempt("j").clusters) == (["fault"], ["b"])


def test_a_failed_worker_stops_the_gang_and_each_part_is_freed_on_its_own(core):
    core.run("j", 32)
    core.hear(PartEnded("b", core.attempt("j").id, "failed", "worker 3 exited with 7", ((3, 7),)))
    assert (core.status("j"), free_gpus(core)) == ("stopping: worker_failed", [0, 16])
    core.end("j", "stopped", "a")
    assert core.status("j") == "failed: worker_failed"
    assert [worker.exit_code for worker in core.job("j").runs[0].workers] == [None, None, None, 7]


def test_retries_back_off_twice_as_long_each_time_up_to_five_minutes(core):
    core.submit("j", 8, retries=11)
    pauses_s = []
    for _ in range(12):
        core.hold("j")
        core.end("j", "failed")
        if core.status("j") == "queued: backing_off":
            pauses_s.append(core.next_deadline_s() - core.now_s)
            core.wait(pauses_s[-1])
    assert pauses_s == [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]
    assert (core.status("j"), endings(core, "j")) == ("failed: worker_failed", ["failed"] * 12)


def test_a_job_whose_part_is_lost_keeps_its_place_in_the_queue(core):
    core.run("old", 16, clusters=["a"])
    core.submit("young", 16, clusters=["a"])
    core.end("old", "lost")
    assert (endings(core, "old"), core.status("old")) == (["fault"], "starting")
    assert core.status("young") == "queued: no_room"


def test_a_part_that_is_lost_again_and_again_before_it_starts_is_retried_ever_more_slowly(core):
    core.submit("j", 8)
    pauses_s = []
    for _ in range(3):
        core.hold("j")
        core.end("j", "lost")
        assert core.status("j") == "queued: backing_off"
        pauses_s.append(core.next_deadline_s() - core.now_s)
        core.wait(pauses_s[-1])
    assert (pauses_s, core.status("j")) == ([1, 2, 4], "starting")


def test_the_time_limit_asks_for_a_checkpoint_waits_out_the_grace_and_fails(core):
    core.run("j", 8, time_limit_s=100, checkpoint_grace_s=20, retries=3)
    core.wait(100)
    assert (core.status("j"), told(core)) == ("checkpointing: time_limit", {"a": [Step.CHECKPOINT]})
    core.wait(20)
    assert told(core) == {"a": [Step.STOP]}
    core.end("j", "stopped")
    assert (core.status("j"), endings(core, "j")) == ("failed: time_limit", ["time_limit"])


def test_a_run_that_finishes_during_its_grace_succeeds(core):
    core.run("j", 8, time_limit_s=100)
    core.wait(100)
    core.end("j", "finished")
    assert (core.status("j"), endings(core, "j")) == ("succeeded", ["finished"])


def test_a_suspended_job_saves_lets_go_and_resumes_from_its_checkpoint(core):
    core.run("j", 8)
    core.change("j", suspended=True)
    assert core.status("j") == "checkpointing: suspended"
    core.hear(CheckpointSaved("a", core.attempt("j").id, "/saved/7", 7, final=True))
    assert told(core) == {"a": [Step.STOP]}
    core.end("j", "stopped")
    assert (core.status("j"), free_gpus(core)) == ("suspended: suspended", [16, 16])
    core.change("j", suspended=False)
    (part,) = Projection().changes(core.state, len(core.events), 0)["a"].parts
    assert (part.attempt.number, part.gang.resume_from) == (2, "/saved/7")


def test_a_job_suspended_before_its_commit_makes_no_run(core):
    core.submit("j", 32)
    core.hold("j", "a")
    core.change("j", suspended=True)
    core.end("j", "stopped")
    assert (core.job("j").state, core.job("j").runs, free_gpus(core)) == ("suspended", [], [16, 16])


LIFE = [
    lambda core: core.submit("j", 32, time_limit_s=100),
    lambda core: core.hold("j", "a"),
    lambda core: core.hold("j", "b"),
    lambda core: core.start("j"),
    lambda core: core.wait(100),
    lambda core: core.wait(60),
]


@pytest.mark.parametrize(
    ("steps", "runs"),
    [(1, []), (2, []), (3, ["cancelled"]), (4, ["cancelled"]), (5, ["time_limit"]), (6, ["time_limit"])],
    ids=["placed", "half held", "committed", "running", "checkpointing", "stopping"],
)
def test_a_cancel_stops_every_part_at_once_in_any_phase(core, steps, runs):
    for step in LIFE[:steps]:
        step(core)
    core.cancel("j")
    assert (told(core), free_gpus(core)) == ({"a": [Step.STOP], "b": [Step.STOP]}, [0, 0])
    core.end("j", "stopped")
    assert (core.status("j"), endings(core, "j"), free_gpus(core)) == ("cancelled: cancelled", runs, [16, 16])
    assert core.next_deadline_s() is None


def test_a_job_that_holds_nothing_is_cancelled_for_good(core):
    core.run("pausing", 32, retries=1)
    core.end("pausing", "failed")
    core.run("blocker", 32)
    core.submit("queued", 8)
    core.submit("suspended", 8)
    core.change("suspended", suspended=True)
    for name in ("pausing", "queued", "suspended"):
        core.cancel(name)
    core.end("blocker", "finished")
    core.wait(10)
    assert region_view(core.state).jobs == {"cancelled": 3, "succeeded": 1}
    with pytest.raises(RefusedError, match="has already ended: succeeded"):
        core.cancel("blocker")


def test_news_of_an_older_attempt_or_from_the_wrong_cluster_changes_nothing(core):
    core.run("j", 16, clusters=["a"])
    old = core.attempt("j").id
    core.end("j", "lost")
    before = fingerprint(core.state)
    core.hear(PartHeld("a", old), PartStarted("a", old), PartEnded("a", old, "finished"))
    core.hear(CheckpointSaved("a", old, "/stale"), PartEnded("b", core.attempt("j").id, "failed"))
    assert fingerprint(core.state) == before


def test_silence_frees_nothing_kills_nothing_and_attracts_nothing(core):
    core.run("j", 8)
    core.do(SetSilent("a", True))
    core.wait(10**6)
    assert (core.status("j"), free_gpus(core)) == ("running: cluster_silent", [8, 16])
    assert "a is silent" in core.submit("next", 8, clusters=["a"]).reason.message
    core.do(SetSilent("a", False))
    assert (core.status("j"), core.status("next")) == ("running", "starting")


@pytest.mark.parametrize(
    ("news", "words"),
    [
        (InventoryReported("a", without_node(hall("a", 2), "a0-0")), "node a0-0 in a left the inventory"),
        (HealthChanged("a", "a0-0", "faulty", 3), "node a0-0 in a has a fault"),
    ],
)
def test_a_job_whose_node_fails_runs_again_elsewhere(core, news, words):
    core.run("j", 8, clusters=["a"])
    first = core.attempt("j").id
    core.hear(news)
    core.hear(PartEnded("a", first, "stopped"))
    (run,) = core.job("j").runs
    assert (run.ended_by, run.reason.message) == ("fault", words)
    assert core.attempt("j").placement.parts[0].nodes == ["a0-1"]


def test_a_fault_in_another_gpu_of_the_node_stops_nothing(core):
    core.run("j", 4)
    core.hear(HealthChanged("a", "a0-0", "faulty", 7))
    assert core.status("j") == "running"


def test_a_fault_under_a_part_that_has_finished_does_not_stop_the_rest(core):
    core.run("j", 32)
    core.end("j", "finished", "a")
    core.hear(HealthChanged("a", "a0-0", "down"))
    assert core.status("j") == "running"


def test_waiting_jobs_start_by_priority_and_then_by_age(core):
    core.run("blocker", 32)
    for name in ("old", "middle", "young"):
        core.submit(name, 16)
    core.change("young", priority=1)
    core.end("blocker", "finished")
    assert [core.job(name).state for name in ("old", "middle", "young")] == ["starting", "queued", "starting"]
