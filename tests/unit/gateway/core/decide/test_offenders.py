"""Nodes on which different jobs keep failing are avoided and then closed. Broken jobs close none."""

import random

import pytest

from spanloom_gateway.core import snapshot
from spanloom_gateway.core.commands import Configure, RefusedError, Submit, Trust
from spanloom_gateway.core.queries.health import offenders
from spanloom_gateway.core.queries.visibility import AUDITOR, Reader
from spanloom_gateway.runtime.telemetry.gauges import region_gauges
from spanloom_schemas.log.decisions import NodeBlamed, NodeJudged
from spanloom_schemas.log.observations import HealthChanged, PartEnded
from spanloom_schemas.spec.region import Policy, Tenant
from spanloom_schemas.spec.scenario import Scenario, ScenarioEvent
from spanloom_sim.simulate import ScenarioPlayer
from tests.support.invariants import check, fingerprint
from tests.support.regions import ACTOR, RecordedWorld, entry, job, region
from tests.support.scripted import ScriptedCore

BAD = "a0-3"
WINDOW_S = Policy().offender_window_s


def hall(**policy):
    """Eight nodes, of which one may be closed."""
    policy = Policy(**{"wide_gpus": 32, "most_closed_percent": 15} | policy)
    return region(a=[8], tenants=(Tenant("x"), Tenant("y")), policy=policy)


@pytest.fixture
def core():
    return ScriptedCore(hall())


def standings(core):
    return {view.node: view.standing for view in offenders(core.state, AUDITOR)}


def start(core, gpus, name=None, tenant="x", user="ada", **keys):
    job_id = f"j{len(core.state.jobs)}"
    core.do(Submit(user, job_id, job(name or job_id, gpus, tenant=tenant, **keys)))
    core.hold(job_id)
    core.start(job_id)
    return job_id


def nodes_of(core, job_id):
    return core.attempt(job_id).placement.parts[0].nodes


def fail(core, job_id, node):
    core.hear(PartEnded("a", core.attempt(job_id).id, "failed", "", (), nodes_of(core, job_id).index(node)))


def crash(core, worker, **keys):
    """A job crashes on BAD, which is this worker of it, since other jobs hold the first nodes."""
    others = [start(core, 8) for _ in range(3 - worker)]
    fail(core, start(core, 8 * (8 - len(others)), **keys), BAD)
    for other in others:
        core.end(other, "finished")


def fault(core, *nodes, pause_s=3600):
    closed = list(standings(core).values()).count("closed")
    job_id = start(core, 8 * (8 - closed))
    core.hear(*(HealthChanged("a", node, "faulty") for node in nodes))
    core.cancel(job_id)
    core.end(job_id, "stopped")
    core.hear(*(HealthChanged("a", node, "healthy") for node in nodes))
    core.wait(pause_s)


def close(core, node=BAD):
    while standings(core).get(node) != "closed":
        fault(core, node)


def test_a_node_that_keeps_coming_back_healthy_is_suspect_and_then_closed(core):
    seen = []
    for _ in range(4):
        fault(core, BAD)
        seen.append(standings(core).get(BAD))
    assert seen == [None, "suspect", "suspect", "closed"]
    core.submit("whole", 64, tenant="x")
    assert core.job("whole").state == "queued"
    (gauge,) = (each for each in region_gauges(core.state) if each.name == "spanloom_offending_nodes")
    assert {each.labels["standing"]: each.value for each in gauge.samples} == {"suspect": 0, "closed": 1}


def test_one_fault_counts_once_and_a_shared_one_not_at_all(core):
    for _ in range(3):
        fault(core, BAD, pause_s=10)
    core.wait(3600)
    fault(core, BAD, "a0-4")
    assert sum(isinstance(event, NodeBlamed) for event in core.events) == 1


def test_a_wide_job_takes_a_suspect_node_only_if_it_has_no_other_room(core):
    fault(core, BAD)
    fault(core, BAD)
    for gpus, is_used in ((56, False), (64, True)):
        job_id = start(core, gpus)
        assert (BAD in nodes_of(core, job_id)) == is_used
        core.end(job_id, "finished")
    assert BAD in nodes_of(core, start(core, 16)) + nodes_of(core, start(core, 16))


@pytest.mark.parametrize(
    ("owners", "standing"),
    [("xa xa yb yb", "closed"), ("xa xb xc xd", "suspect"), ("xa xa ya ya", "suspect")],
)
def test_crashes_close_a_node_only_if_they_are_of_different_tenants_and_users(owners, standing):
    core = ScriptedCore(hall(wide_gpus=1000))
    for worker, (tenant, user) in enumerate(owners.split()):
        crash(core, worker, tenant=tenant, user=user)
    assert standings(core) == {BAD: standing}


def test_a_resubmitted_job_counts_once(core):
    for worker in range(4):
        crash(core, worker, name="train")
    assert len(core.state.offenders["a"].failures) == 1


def test_a_rank_that_always_fails_first_counts_once(core):
    for tenant, user in ("xa", "xb", "yc", "yd"):
        crash(core, 0, tenant=tenant, user=user)
    assert len(core.state.offenders["a"].failures) == 1


@pytest.mark.parametrize("moves", [False, True])
def test_a_job_on_one_node_counts_only_once_it_has_succeeded_elsewhere(core, moves):
    job_id = start(core, 8, retries=1)
    fail(core, job_id, "a0-0")
    if moves:
        start(core, 8)
    core.wait(1)
    core.hold(job_id)
    assert not core.state.offenders
    core.end(job_id, "finished")
    assert [event.node for event in core.events if isinstance(event, NodeBlamed)] == ["a0-0"] * moves


def test_the_number_closed_is_capped_and_follows_the_policy(core):
    close(core)
    for _ in range(9):
        fault(core, "a0-4")
    assert standings(core) == {BAD: "closed", "a0-4": "suspect"}
    core.do(Configure(ACTOR, hall(most_closed_percent=0).config))
    assert "closed" not in standings(core).values()
    core.do(Configure(ACTOR, hall(offender_window_s=0).config))
    assert standings(core) == {}


def test_a_node_that_fails_no_more_than_the_others_is_trusted(core):
    for _ in range(3):
        for node in range(8):
            fault(core, f"a0-{node}")
    assert len(core.state.offenders["a"].failures) == 24
    assert standings(core) == {}


def test_a_node_comes_back_as_its_failures_expire(core):
    close(core)
    assert core.next_deadline_s() == WINDOW_S
    seen = []
    while deadline_s := core.next_deadline_s():
        core.wait(deadline_s - core.now_s)
        seen.append(standings(core).get(BAD))
    assert seen == ["suspect", "suspect", None]


def test_an_operator_clears_a_node_and_its_history(core):
    close(core)
    core.do(Trust(ACTOR, "a", BAD))
    fault(core, BAD)
    assert standings(core) == {}
    with pytest.raises(RefusedError, match="a0-33"):
        core.do(Trust(ACTOR, "a", "a0-33"))


def test_a_member_sees_when_a_node_failed_but_not_whose_job_did(core):
    crash(core, 1, name="ours", tenant="x")
    crash(core, 2, name="theirs", tenant="y", user="bo")
    ours, theirs = offenders(core.state, Reader(("x",)))[0].failures
    assert (ours.name, ours.worker) == ("ours", 1)
    assert theirs == type(theirs)(0, "crash")


def test_a_snapshot_keeps_the_evidence_and_the_standings(core):
    close(core)
    for _ in range(5):
        fault(core, "a0-4")
    restored = snapshot.restore(snapshot.save(core.state))
    check(restored)
    assert fingerprint(restored) == fingerprint(core.state)
    assert restored.federation.wide_gpus == 32


def test_a_log_of_format_1_blames_no_node():
    core = ScriptedCore(region(a=[8], tenants=(Tenant("x"),)), log_format=1)
    fault(core, BAD)
    assert not core.state.offenders


def played(entries, events=()):
    where = region(a=[8] * 4, policy=Policy(most_closed_percent=50))
    world = RecordedWorld(where)
    player = ScenarioPlayer(world, Scenario(where, 20_000, tuple(entries), tuple(events)))
    world.run_until(20_000)
    return player.records(), [event for event in world.events if isinstance(event, NodeJudged)]


@pytest.mark.parametrize("keys", [{"retries": 50}, {"array": 50}, {"kind": "service", "replicas": 4}])
def test_a_job_that_crashes_everywhere_makes_no_node_suspect(keys):
    records, judged = played([entry("broken", 32, crashes_after_s=900, crashing_worker=2, **keys)])
    assert sum(run.ended_by == "failed" for record in records for run in record.runs) > 10
    assert judged == []


@pytest.mark.parametrize("seed", range(3))
def test_one_users_many_broken_jobs_close_no_node(seed):
    rng = random.Random(seed)
    records, judged = played(
        entry(
            f"j{n}", 8 * rng.randint(1, 8), at_s=30 * n, crashes_after_s=100, crashing_worker=rng.randrange(8)
        )
        for n in range(120)
    )
    assert {record.state for record in records} == {"failed"}
    assert "closed" not in {event.standing for event in judged}


def test_the_simulator_crashes_the_workers_on_a_node():
    entries = [entry("hit", 32), entry("spared", 32)]
    (hit, spared), _ = played(entries, [ScenarioEvent(50, cluster="a", crash="a0-2")])
    assert (hit.state, hit.runs[0].end_s, hit.runs[0].failed_worker) == ("failed", 50, 2)
    assert spared.state == "running"
