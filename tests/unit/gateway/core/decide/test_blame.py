"""A crash costs a retry only if nothing outside the job explains it, whichever edge reports first."""

import pytest

from spanloom_gateway.core import snapshot
from spanloom_gateway.core.assignments.edges import Projection
from spanloom_gateway.core.commands import SetSilent
from spanloom_schemas.log.observations import HealthChanged, PartEnded, SpineReported, WorkerFailed
from spanloom_schemas.spec.hardware import SpineLink
from tests.support.invariants import fingerprint
from tests.support.regions import region
from tests.support.scripted import ScriptedCore


@pytest.fixture
def core():
    """A job with no retries spans both halls. Workers 0 and 1 are in `a`."""
    core = ScriptedCore(region({"ab": 400}, a=[2], b=[2]))
    core.run("j", 32, spine_gbps=300)
    return core


def crash(core, cluster, worker):
    return WorkerFailed(cluster, core.attempt("j").id, worker, f"worker {worker} exited with code 1")


def failure(core, cluster, worker):
    return PartEnded(
        cluster, core.attempt("j").id, "failed", f"worker {worker} exited with code 1", (), worker
    )


def outcome(core):
    run = core.job("j").runs[0]
    return core.job("j").state, run.ended_by, run.reason.message


def test_the_first_worker_to_fail_is_named_although_its_peers_part_ends_first(core):
    core.hear(crash(core, "b", 3), crash(core, "a", 0))
    assert core.status("j") == "running: awaiting_verdict"
    assert fingerprint(snapshot.restore(snapshot.save(core.state))) == fingerprint(core.state)
    core.hear(failure(core, "a", 0))
    core.hear(failure(core, "b", 3))
    assert outcome(core) == ("failed", "failed", "in b: worker 3 exited with code 1")
    assert core.job("j").runs[0].failed_worker == 3


def test_a_parts_end_may_name_an_earlier_worker_than_its_first_report_did(core):
    core.hear(crash(core, "b", 3))
    core.hear(failure(core, "b", 2))
    core.end("j", "stopped", "a")
    assert (outcome(core)[2], core.job("j").runs[0].failed_worker) == ("in b: worker 2 exited with code 1", 2)


@pytest.mark.parametrize("cluster", "ab")
def test_a_fault_that_is_found_while_the_gang_stops_costs_no_retry(core, cluster):
    core.hear(failure(core, "a", 0))
    core.hear(HealthChanged(cluster, f"{cluster}0-1", "faulty", 5, ("xid: XID 79",)))
    core.end("j", "stopped", "b")
    assert outcome(core) == ("queued", "fault", f"node {cluster}0-1 in {cluster} has a fault: xid: XID 79")


def test_a_part_that_turns_out_to_be_lost_clears_the_peer_that_crashed_first(core):
    core.hear(failure(core, "a", 0))
    core.hear(PartEnded("b", core.attempt("j").id, "lost", "worker 2 was lost with its node"))
    assert outcome(core) == ("starting", "fault", "in b: worker 2 was lost with its node")


def test_a_link_that_died_costs_no_retry(core):
    core.hear(failure(core, "a", 0))
    core.hear(SpineReported("b", (SpineLink("a", 400, working_gbps=0),)))
    core.end("j", "stopped", "b")
    assert outcome(core) == ("queued", "fault", "link a - b shrank to 0 Gb/s")


def test_a_crash_while_another_of_its_clusters_is_out_of_reach_costs_no_retry(core):
    core.do(SetSilent("b", True))
    core.hear(failure(core, "a", 0))
    core.do(SetSilent("b", False))
    core.hear(failure(core, "b", 2))
    assert outcome(core) == ("starting", "fault", "its workers failed while b was out of reach")


def test_the_other_edges_look_for_a_fault_only_until_one_is_found(core):
    def told():
        (part,) = projection.changes(core.state, len(core.events), core.now_s)["b"].parts
        return part.seeks_fault

    projection = Projection()
    assert not told()
    core.hear(failure(core, "a", 0))
    assert told()
    core.hear(HealthChanged("b", "b0-0", "down"))
    assert not told()
