import pytest
from msgspec.structs import replace

from spanloom_gateway.core.assignments.edges import Projection
from spanloom_gateway.core.commands import Configure, DeclareLost, RefusedError, SetSilent
from spanloom_gateway.core.queries.region import region_view
from spanloom_gateway.core.snapshot import restore, save
from spanloom_schemas.log.decisions import LogRestored, WriterResumed, WriterStarted
from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.log.observations import PartEnded, UnknownPart, UnknownPartsReported
from tests.support.regions import ACTOR, region
from tests.support.scripted import ScriptedCore


@pytest.fixture
def core():
    return ScriptedCore(region({"ab": 400}, a=[1], b=[1]))


def test_a_cluster_that_is_declared_lost_gives_up_its_jobs_and_gets_no_more(core):
    core.run("j", 8)
    core.do(SetSilent("a", True))
    core.do(DeclareLost(ACTOR, "a"))
    assert [run.ended_by for run in core.job("j").runs] == ["fault"]
    assert core.attempt("j").clusters == ["b"]
    assert core.submit("next", 8).state == "queued"


def test_a_cluster_that_is_heard_from_cannot_be_declared_lost(core):
    with pytest.raises(RefusedError, match="drain it"):
        core.do(DeclareLost(ACTOR, "a"))


def test_only_a_job_that_opted_in_is_placed_again_after_a_long_silence(core):
    core.run("opts-in", 4, lost_after_s=100)
    core.run("waits", 4)
    core.wait(50)
    core.do(SetSilent("a", True))
    assert core.next_deadline_s() == 150
    core.wait(100)
    assert core.attempt("opts-in").clusters == ["b"]
    assert core.status("waits") == "running: cluster_silent"


def test_a_heartbeat_in_time_keeps_the_job_where_it_is(core):
    core.run("j", 8, lost_after_s=100)
    core.do(SetSilent("a", True))
    core.wait(99)
    core.do(SetSilent("a", False))
    core.wait(1000)
    assert (core.status("j"), len(core.job("j").runs)) == ("running", 1)


def test_after_a_restore_nothing_starts_until_the_edges_have_said_what_they_run(core):
    core.submit("uncommitted", 8)
    lost = core.attempt("uncommitted").id
    core.hear(LogRestored(0, ACTOR, 2))
    assert (core.status("uncommitted"), core.state.attempts) == ("queued: awaiting_edges", {})

    core.hear(UnknownPartsReported("a", 2, (UnknownPart(lost, {"a0-0": 0xFF}),)))
    core.hear(UnknownPartsReported("b", 2, ()))
    assert core.status("uncommitted") == "queued: running_unknown"
    assert [cluster.pools[0].free_gpus for cluster in region_view(restore(save(core.state))).clusters] == [
        0,
        8,
    ]
    core.hear(UnknownPartsReported("a", 2, ()))
    assert core.attempt("uncommitted").id == AttemptId("uncommitted", 2, 2)


def test_a_second_restore_waits_for_the_edges_as_the_first_did(core):
    core.hear(LogRestored(0, ACTOR, 2), UnknownPartsReported("a", 2, ()), UnknownPartsReported("b", 2, ()))
    core.hear(LogRestored(0, ACTOR, 3))
    core.submit("j", 8)
    assert core.status("j") == "queued: awaiting_edges"


def test_a_restore_gives_a_committed_run_its_start_timeout_anew(core):
    core.submit("j", 8, start_timeout_s=10)
    core.hold("j")
    core.now_s = 1000
    core.hear(LogRestored(1000, ACTOR, 2))
    assert (core.status("j"), core.next_deadline_s()) == ("starting", 1010)


@pytest.mark.parametrize("outage_ends", [WriterStarted(1000, "standby"), WriterResumed(1000)])
def test_an_outage_of_the_control_plane_times_no_gang_out(core, outage_ends):
    core.submit("committed", 8, start_timeout_s=10)
    core.hold("committed")
    core.submit("holding", 8)
    core.now_s = 1000
    core.hear(outage_ends)
    deadlines_s = [attempt.deadline_s for attempt in core.state.attempts.values()]
    assert deadlines_s == [1010, 1000 + core.state.config.policy.hold_timeout_s]
    core.wait(10)
    assert core.attempt("committed").run.reason.code == "start_timeout"


def test_a_cluster_that_is_lost_after_a_restore_is_told_to_spare_nothing_whatever_it_reports_late(core):
    def told():
        whole = Projection().whole(core.state, "a", 0)
        return whole.unconfirmed, whole.unknown

    core.hear(LogRestored(0, ACTOR, 2))
    assert told() == (True, ())
    core.do(SetSilent("a", True))
    core.do(DeclareLost(ACTOR, "a"))
    core.hear(UnknownPartsReported("a", 2, (UnknownPart(AttemptId("old", 1, 1), {"a0-0": 1}),)))
    assert told() == (False, ())


def test_cancelling_a_job_stops_the_run_of_it_that_a_restore_lost(core):
    core.submit("j", 8)
    lost, projection = core.attempt("j").id, Projection()
    core.hear(LogRestored(0, ACTOR, 2), UnknownPartsReported("a", 2, (UnknownPart(lost, {}),)))
    assert projection.changes(core.state, 1, 0)["a"].unknown == (lost,)
    core.cancel("j")
    assert projection.changes(core.state, 2, 0)["a"].unknown == ()


def test_a_cluster_that_a_restore_waits_for_leaves_the_region_only_once_it_is_declared_lost(core):
    without_b = Configure(ACTOR, replace(core.state.config, clusters=("a",)))
    core.hear(LogRestored(0, ACTOR, 2), UnknownPartsReported("a", 2, ()))
    with pytest.raises(RefusedError, match="cluster b may run jobs that the restored log has lost"):
        core.do(without_b)
    core.do(SetSilent("b", True))
    core.do(DeclareLost(ACTOR, "b"))
    core.do(without_b)
    assert core.submit("j", 8).state == "starting"


@pytest.fixture
def restored():
    """A slice has the one node, and half of it runs a job that the restore has lost."""
    core = ScriptedCore(region(a=[1]))
    core.run("team", 8, kind="slice")
    lost = UnknownPart(AttemptId("lost", 1, 1), {"a0-0": 0x0F})
    core.hear(LogRestored(0, ACTOR, 2), UnknownPartsReported("a", 2, (lost,)))
    return core


def test_the_jobs_of_a_slice_keep_off_a_run_in_it_that_a_restore_lost(restored):
    restored.submit("first", 4, slice="team")
    assert restored.attempt("first").placement.devices[0].gpus == (4, 5, 6, 7)
    assert restored.submit("second", 4, slice="team").state == "queued"
    restored.hear(UnknownPartsReported("a", 2, ()))
    assert restored.status("second") == "starting"


def test_a_slice_that_is_resized_over_a_lost_run_keeps_its_gpus_when_that_ends(restored):
    old = restored.attempt("team").id
    restored.change("team", gpus=6)
    restored.hear(PartEnded("a", old, "stopped"))
    restored.hear(UnknownPartsReported("a", 2, ()))
    assert restored.submit("outsider", 4).state == "queued"
