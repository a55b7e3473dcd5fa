"""Nothing is stopped for a job until its edges have said that they would run it."""

import msgspec
import pytest

from spanloom_gateway.core import snapshot
from spanloom_gateway.core.assignments.edges import Projection
from spanloom_gateway.core.decide.memory import LeaderMemory
from spanloom_schemas.log.decisions import GangStopped, JobReserved, VettingBegan, WriterStarted
from spanloom_schemas.log.observations import PartRefused, PartVetted
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.log.saved_state import SavedState
from spanloom_schemas.spec.region import Policy, Tenant
from tests.support.regions import region
from tests.support.scripted import ScriptedCore

NO_IMAGE = Reason("no_image", "a pod needs an image")
TENANTS = (Tenant("owner", floor={"gpus": 16}), Tenant("guest"))
CLAIM = {"tenant": "owner", "command": ["train"]}


def full(halls="a", nodes=1, **keys):
    """Each node has one job of the guest's, `a0` and so on, which only holds its GPUs."""
    spine = {"ab": 800} if halls == "ab" else None
    where = region(spine, **{hall: [nodes] for hall in halls}, tenants=TENANTS, policy=Policy(min_run_s=0))
    core = ScriptedCore(where, **keys)
    core.accepts_all = False
    for hall in halls:
        for at in range(nodes):
            core.run(f"{hall}{at}", 8, tenant="guest", clusters=[hall])
    return core


def questions(core):
    return [(event.job, *event.clusters) for event in core.events if isinstance(event, VettingBegan)]


def stopped(core):
    return [event.attempt.job for event in core.events if isinstance(event, GangStopped)]


def refuse(core, name, cluster="a", lasting=True):
    core.hear(PartVetted(cluster, name, NO_IMAGE, lasting=lasting))


def test_victims_are_stopped_only_once_every_edge_has_accepted():
    core = full("ab")
    core.submit("claim", 16, **CLAIM)
    core.hear(PartVetted("a", "claim"))
    assert (questions(core), stopped(core)) == ([("claim", "a", "b")], [])
    core.hear(PartVetted("b", "claim"))
    assert sorted(stopped(core)) == ["a0", "b0"]


def test_a_job_that_cannot_run_fails_with_the_edges_reason_and_stops_nobody():
    core = full()
    core.submit("claim", 8, **CLAIM)
    refuse(core, "claim")
    assert (core.status("claim"), stopped(core)) == ("failed: no_image", [])
    assert core.job("claim").reason.message == "a refused its part: a pod needs an image"


@pytest.mark.parametrize("second_accepts", [True, False])
def test_a_lasting_refusal_sends_the_job_to_another_cluster(second_accepts):
    core = full("ab")
    core.submit("claim", 8, **CLAIM)
    refuse(core, "claim", questions(core)[0][1])
    (_, first), (_, second) = questions(core)
    assert first != second
    if second_accepts:
        core.hear(PartVetted(second, "claim"))
        assert (stopped(core), core.attempt("claim").clusters) == ([f"{second}0"], [second])
    else:
        refuse(core, "claim", second)
        assert (core.status("claim"), stopped(core)) == ("failed: no_image", [])


def test_a_job_fails_if_the_other_clusters_could_never_hold_it():
    core = full("ab")
    core.submit("claim", 16, **CLAIM)
    refuse(core, "claim", "b")
    assert (core.status("claim"), stopped(core)) == ("failed: no_image", [])


def test_a_refusal_that_may_pass_is_asked_again_after_a_back_off():
    core = full()
    core.submit("claim", 8, **CLAIM)
    refuse(core, "claim", lasting=False)
    assert (core.status("claim"), len(questions(core))) == ("queued: backing_off", 1)
    core.wait(1)
    assert (len(questions(core)), stopped(core)) == (2, [])


def test_an_arrays_copies_share_one_answer():
    accepted, refused = full(nodes=2), full(nodes=2)
    for core in (accepted, refused):
        core.submit("sweep", 8, array=2, **CLAIM)
    accepted.hear(PartVetted("a", "sweep-0"))
    refuse(refused, "sweep-0")
    assert questions(accepted) == questions(refused) == [("sweep-0", "a")]
    assert (len(stopped(accepted)), stopped(refused)) == (2, [])
    assert refused.status("sweep-1") == "failed: no_image"


def test_a_refused_revisions_replicas_back_off_and_the_next_revision_is_asked_about():
    core = full(nodes=2)
    core.submit("chat", 8, kind="service", replicas=2, **CLAIM)
    refuse(core, "chat-0")
    assert {core.status(f"chat-{at}") for at in (0, 1)} == {"queued: backing_off"}
    core.change("chat", image="mended")
    assert (questions(core), stopped(core)) == ([("chat-0", "a"), ("chat-2", "a")], [])
    core.hear(PartVetted("a", "chat-2"))
    assert len(stopped(core)) == 2


def test_equal_jobs_are_asked_about_together():
    core = full(nodes=2)
    core.submit("first", 8, **CLAIM)
    for name in ("second", "third"):
        core.submit(name, 8, **CLAIM)
    refuse(core, "first")
    assert questions(core) == [("first", "a"), ("second", "a"), ("third", "a")]


@pytest.mark.parametrize(("keys", "log_format"), [({"tenant": "owner"}, 2), (CLAIM, 1)])
def test_a_job_with_no_program_or_in_an_old_log_is_not_asked_about(keys, log_format):
    core = full(log_format=log_format)
    core.submit("claim", 8, **keys)
    assert (questions(core), stopped(core)) == ([], ["a0"])


def test_a_job_is_not_asked_about_for_free_room_or_where_it_has_run():
    core = ScriptedCore(region(a=[1], tenants=TENANTS))
    core.run("claim", 8, **CLAIM)
    core.change("claim", suspended=True)
    core.end("claim", "stopped")
    core.run("filler", 8, tenant="guest")
    core.change("claim", suspended=False)
    assert (questions(core), stopped(core)) == ([], ["claim", "filler"])


def test_a_refused_hold_undoes_the_acceptance():
    core = full()
    core.submit("claim", 8, **CLAIM)
    core.hear(PartVetted("a", "claim"))
    core.end("a0", "stopped")
    core.hear(PartRefused("a", core.attempt("claim").id, Reason("no_namespace", "it has none")))
    core.hold("a0")
    core.wait(1)
    assert (len(questions(core)), stopped(core)) == (2, ["a0"])


def test_an_edge_that_does_not_answer_delays_one_eviction_and_not_the_next():
    core = full(nodes=2)
    core.submit("first", 8, **CLAIM)
    assert core.next_deadline_s() == 10
    core.wait(10)
    core.submit("second", 8, **CLAIM)
    assert (questions(core), len(stopped(core))) == ([("first", "a")], 2)


def test_while_it_waits_no_later_job_takes_its_gpus_or_its_reservation():
    core = ScriptedCore(region(a=[1], tenants=(Tenant("one"), Tenant("two")), policy=Policy(min_run_s=0)))
    core.accepts_all = False
    core.run("old", 4, tenant="one")
    core.submit("wide", 8, tenant="one", command=["train"])
    core.run("backfill", 2, tenant="two")
    core.submit("rival", 8, tenant="two")
    core.end("old", "finished")
    assert questions(core) == [("wide", "a")]
    core.submit("small", 2, tenant="two")
    assert core.job("small").state == "queued"
    assert [event.job for event in core.events if isinstance(event, JobReserved)] == ["wide"]
    core.hear(PartVetted("a", "wide"))
    assert (stopped(core), core.attempt("wide").gpus) == (["backfill"], 8)


def test_a_new_leader_asks_again_and_waits_the_whole_time():
    core = full("ab")
    core.submit("claim", 8, **CLAIM)
    refuse(core, "claim", questions(core)[0][1])
    _, cluster = questions(core)[1]
    saved = msgspec.json.decode(msgspec.json.encode(snapshot.save(core.state)), type=SavedState)
    core.state, core.memory, core.now_s = snapshot.restore(saved), LeaderMemory(), 100
    core.hear(WriterStarted(100, "next"))
    (part,) = Projection().whole(core.state, cluster, 100).to_vet
    assert (part.attempt.job, part.gang.program.command, stopped(core)) == ("claim", ("train",), [])
    refuse(core, "claim", cluster)
    assert core.status("claim") == "failed: no_image"


def test_an_edge_is_sent_each_question_once_and_a_cancelled_jobs_is_dropped():
    core, projection = full(), Projection()
    core.submit("claim", 8, **CLAIM)
    assert len(projection.changes(core.state, 1, 0)["a"].to_vet) == 1
    assert projection.changes(core.state, 2, 0) == {}
    core.cancel("claim")
    core.hear(PartVetted("a", "claim"))
    assert (projection.whole(core.state, "a", 0).to_vet, core.state.vetting.accepted) == ([], {})


def test_jobs_in_a_slice_are_vetted_too():
    core = ScriptedCore(region(a=[1], tenants=TENANTS))
    core.accepts_all = False
    core.run("team", 8, tenant="owner", kind="slice")
    core.run("low", 8, tenant="owner", slice="team")
    core.submit("bad", 8, slice="team", priority=1, **CLAIM)
    refuse(core, "bad")
    core.submit("good", 8, slice="team", priority=1, **CLAIM)
    assert (core.status("bad"), stopped(core)) == ("failed: no_image", [])
    core.hear(PartVetted("a", "good"))
    assert stopped(core) == ["low"]
