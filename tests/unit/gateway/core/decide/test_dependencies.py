"""A job with `after` waits outside the queue, and shares the fate of what it waits for."""

import pytest

from spanloom_gateway.core import snapshot
from spanloom_gateway.core.commands import Cancel, RefusedError, Schedule, Submit
from spanloom_gateway.core.decide.dispatch import decide
from spanloom_gateway.core.queries.explain import why
from spanloom_gateway.core.queries.resubmission import spec_to_resubmit
from spanloom_gateway.core.queries.visibility import AUDITOR
from spanloom_schemas.api.jobs import Resubmission
from spanloom_schemas.spec.region import Policy, Tenant
from spanloom_schemas.spec.scenario import Scenario
from spanloom_sim.simulate import simulate
from tests.support.invariants import fingerprint
from tests.support.regions import ACTOR, entry, job, region
from tests.support.scripted import ScriptedCore


@pytest.fixture
def core():
    core = ScriptedCore(region(a=[4]))
    core.run("first", 8)
    return core


def test_a_job_waits_for_all_of_its_dependencies_and_reserves_nothing(core):
    core.run("second", 8)
    core.submit("wide", 32, after=["first", "second"])
    core.end("first", "finished")
    assert why(core.state, "wide").job.reason.message == "it starts after second, which must succeed first"
    assert not core.state.queue
    assert not core.state.reservations.by_key
    assert core.next_deadline_s() is None
    core.wait(5000)
    core.end("second", "finished")
    assert core.status("wide") == "starting"
    assert core.state.jobs["wide"].waiting_since_s == 5000


@pytest.mark.parametrize("is_late", [False, True])
def test_a_failure_reaches_the_end_of_a_chain_with_its_reason(core, is_late):
    if is_late:
        core.end("first", "failed")
    core.submit("second", 8, after=["first"], array=2)
    core.submit("third", 8, after=["second-1"])
    if not is_late:
        core.end("first", "failed")
    for name in ("second", "second-0", "third"):
        assert core.status(name) == "failed: dependency_failed"
        assert core.job(name).reason.message == "it depends on first, which failed: in a: failed"
    assert not core.state.jobs.dependants


def test_a_cancelled_dependency_fails_even_a_suspended_dependant(core):
    core.submit("second", 8, after=["first"])
    core.change("second", suspended=True)
    core.cancel("first")
    assert core.status("second") == "failed: dependency_failed"
    assert "first, which was cancelled" in core.job("second").reason.message


def test_a_dependency_may_end_in_the_record_that_submits_its_dependant(core):
    commands = (Cancel(ACTOR, "first"), Submit(ACTOR, "second", job("second", 8, after=["first"])))
    core.hear(*(event for command in commands for event in decide(core.state, command, 0)))
    assert core.status("second") == "failed: dependency_failed"


def test_a_name_means_the_submitters_newest_job_and_an_id_means_that_job(core):
    for actor, job_id in (("ada", "old"), ("ada", "new"), ("bo", "newest")):
        core.do(Submit(actor, job_id, job("prepare", 8)))

    def awaited(actor, reference):
        return decide(core.state, Submit(actor, "j", job("j", 8, after=[reference])), 0)[0].after

    assert awaited("ada", "prepare") == ("new",)
    assert awaited("cy", "prepare") == ("newest",)
    assert awaited("cy", "old") == ("old",)


def test_another_tenants_job_is_refused_as_a_missing_one_is():
    core = ScriptedCore(region(a=[2], tenants=(Tenant("ours"), Tenant("theirs"))))
    messages = []
    for _ in range(2):
        with pytest.raises(RefusedError, match="has no job with the name or id") as refusal:
            core.submit("mine", 8, tenant="ours", after=["secret"])
        messages.append(str(refusal.value))
        if "secret" not in core.state.jobs:
            core.submit("secret", 8, tenant="theirs")
    assert messages[0] == messages[1]


def test_a_forgotten_job_cannot_be_named_but_those_that_it_freed_run(core):
    core.submit("second", 8, after=["first"])
    core.end("first", "finished")
    core.state.jobs.max_finished = 0
    core.submit("other", 8)
    with pytest.raises(RefusedError, match="forgotten"):
        core.submit("third", 8, after=["first"])
    assert core.status("second") == "starting"


@pytest.mark.parametrize("keys", [{"kind": "slice"}, {"kind": "service", "replicas": 1}])
def test_slices_and_services_neither_wait_nor_are_waited_for(core, keys):
    with pytest.raises(RefusedError, match=r"^after: "):
        core.submit("standing", 8, after=["first"], **keys)
    core.submit("standing", 8, **keys)
    with pytest.raises(RefusedError, match="no work to finish"):
        core.submit("second", 8, after=["standing"])


def test_a_job_in_a_slice_waits_too(core):
    core.run("team", 8, kind="slice")
    core.submit("second", 8, slice="team", after=["first"])
    assert core.status("second") == "queued: awaiting_dependency"
    core.end("first", "finished")
    assert core.status("second") == "starting"


@pytest.mark.parametrize(
    ("outcome", "status"), [("finished", "starting"), ("failed", "failed: dependency_failed")]
)
def test_a_snapshot_keeps_who_waits_for_whom(core, outcome, status):
    core.submit("sweep", 8, after=["first"], array=2)
    restored = snapshot.restore(snapshot.save(core.state))
    assert fingerprint(restored) == fingerprint(core.state)
    core.state, core.memory = restored, type(core.memory)()
    core.end("first", outcome)
    assert core.status("sweep-1") == status


def test_a_long_chain_fails_one_link_a_round(core):
    before = "first"
    for number in range(40):
        core.ask(Submit(ACTOR, f"link{number}", job(f"link{number}", 8, after=[before])))
        before = f"link{number}"
    core.ask(Cancel(ACTOR, "first"))
    assert [len(core.ask(Schedule())) for _ in range(41)] == [1] * 40 + [0]
    assert core.job(before).reason == core.job("link0").reason


def test_the_simulator_starts_a_job_when_a_whole_array_has_succeeded():
    jobs = (
        entry("shards", 8, array=3, runs_s=100),
        entry("train", 8, after=["shards"], runs_s=10),
        entry("lost", 8, after=["nothing"]),
    )
    *_, train, lost = simulate(Scenario(region(a=[2]), 1000, jobs)).jobs
    assert (train.state, train.runs[0].start_s, lost.state) == ("succeeded", 200, "rejected")


def test_a_resubmitted_dependant_waits_for_its_resubmitted_dependency(core):
    core.do(Submit(ACTOR, "old", job("prepare", 8)))
    core.submit("train", 8, after=["old"])
    core.cancel("old")
    core.do(Submit(ACTOR, "new", job("prepare", 8)))
    spec = spec_to_resubmit(core.state, core.state.jobs["train"], Resubmission(), ACTOR, AUDITOR)
    assert core.ask(Submit(ACTOR, "again", spec))[0].after == ("new",)


def test_a_job_names_at_most_256_others(core):
    core.submit("second", 8, after=["first"] * 256)
    with pytest.raises(RefusedError, match="after: its 257 entries are more than the limit of 256"):
        core.submit("third", 8, after=["first"] * 257)


def test_at_most_4096_jobs_wait_for_one(core):
    for number, copies in enumerate((1024, 1024, 1024, 1023)):
        core.submit(f"sweep{number}", 8, after=["first"], array=copies)
    with pytest.raises(RefusedError, match="4,097 jobs would wait for first, and the limit is 4,096"):
        core.submit("pair", 8, after=["first"], array=2)
    core.submit("last", 8, after=["first"])
    with pytest.raises(RefusedError, match="4,097 jobs would wait"):
        core.submit("more", 8, after=["first"])
    core.cancel("last")
    core.submit("more", 8, after=["first"])


def test_dependants_count_among_a_tenants_waiting_jobs():
    core = ScriptedCore(region(a=[1], policy=Policy(most_waiting_jobs=2)))
    core.run("first", 8)
    core.submit("pair", 8, after=["first"], array=2)
    with pytest.raises(RefusedError, match="has 2 jobs waiting"):
        core.submit("third", 8, after=["first"])


@pytest.mark.parametrize("reference", ["prepare", "broken"])
def test_a_colleagues_old_job_of_the_same_name_does_not_free_a_resubmission(core, reference):
    core.do(Submit("bo", "unrelated", job("prepare", 8)))
    core.do(Submit(ACTOR, "broken", job("prepare", 8)))
    core.submit("train", 8, after=[reference])
    core.cancel("broken")
    spec = spec_to_resubmit(core.state, core.state.jobs["train"], Resubmission(), "bo", AUDITOR)
    assert core.ask(Submit("bo", "again", spec))[0].after == ("broken",)


@pytest.mark.parametrize("array", [None, 1])
def test_a_dependant_gets_the_gpus_that_it_awaited_before_a_younger_job(array):
    core, running = ScriptedCore(region(a=[1])), "first-0" if array else "first"
    core.submit("first", 8, array=array)
    core.hold(running)
    core.start(running)
    core.submit("dependant", 8, after=["first"])
    core.submit("younger", 8)
    core.end(running, "finished")
    assert (core.status("dependant"), core.state.jobs["younger"].placements.count) == ("starting", 0)
