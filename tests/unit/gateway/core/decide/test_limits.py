"""All that a tenant can use up is limited for it."""

import pytest

from spanloom_gateway.core.commands import Cancel, RefusedError, Submit
from spanloom_gateway.core.decide import limits
from spanloom_gateway.core.decide.record import next_record
from spanloom_gateway.core.queries.jobs import slice_list
from spanloom_gateway.core.queries.visibility import AUDITOR
from spanloom_gateway.core.snapshot import restore, save
from spanloom_gateway.core.state.queue import QUEUE_DEPTH
from spanloom_schemas.spec.region import Policy, Tenant
from tests.support.regions import ACTOR, RecordedWorld, job, region
from tests.support.scripted import ScriptedCore

TWO = (Tenant("a"), Tenant("b"))
LONG = {"LONG": "x" * 100_000}


@pytest.fixture
def core():
    return ScriptedCore(region(a=[2], tenants=TWO))


@pytest.mark.parametrize(
    ("gpus", "keys", "message"),
    [
        (10**12, {"min_gpus": 1}, "gpus: 1,000,000,000,000 is more than the limit of 4,194,304"),
        (8, {"model": {"parameters": 1, "global_batch": 10**12}}, "model.global_batch: "),
        (8, {"min_gpus": 1, "sizes": [8] * 2000}, "sizes: its 2,000 entries"),
        (1, {"env": {f"V{index}": "" for index in range(17_000)}}, "env: its 17,000 entries"),
        (1, {"env": LONG, "array": 1024}, "array: 1,024 copies of this job take 98 MiB"),
        (1, {"env": LONG, "kind": "service", "replicas": 1024}, "replicas: 1,024 copies"),
        (0, {"workers": 32768, "array": 1024}, "workers: 32,768 with no GPUs are more than the 512"),
    ],
)
def test_a_job_past_a_limit_is_refused_with_the_key_and_the_limit(core, gpus, keys, message):
    with pytest.raises(RefusedError, match=message):
        core.submit("large", gpus, tenant="a", **keys)


def test_suspended_jobs_count_as_waiting_and_running_ones_do_not():
    core = ScriptedCore(region(a=[1], tenants=TWO, policy=Policy(most_waiting_jobs=2)))
    core.run("running", 8, tenant="a")
    for name in ("first", "second"):
        core.submit(name, 8, tenant="a")
        core.change(name, suspended=True)
    with pytest.raises(RefusedError, match="a has 2 jobs waiting or suspended"):
        core.submit("third", 8, tenant="a")
    assert core.submit("other", 8, tenant="b").state == "queued"


def test_a_tenants_large_specs_keep_out_only_its_own_jobs_until_they_end(core, monkeypatch):
    monkeypatch.setattr(limits, "_MAX_TENANT_MIB", 1)
    for index in range(11):
        core.submit(f"large{index}", 16, tenant="a", env=LONG)
    with pytest.raises(RefusedError, match="a's unfinished jobs take 1 MiB"):
        core.submit("more", 1, tenant="a")
    core.submit("other", 1, tenant="b")
    core.cancel("large10")
    assert core.submit("more", 1, tenant="a").state == "queued"


def test_a_tenant_cannot_wait_with_endless_priorities(core, monkeypatch):
    monkeypatch.setattr(limits, "_MAX_BUCKETS", 3)
    core.run("holder", 16, tenant="b")
    for name in "wxyz":
        core.submit(name, 16, tenant="a")
    core.change("x", priority=1)
    core.change("y", priority=2)
    with pytest.raises(RefusedError, match="3 different shapes and priorities"):
        core.change("z", priority=3)


@pytest.mark.parametrize("way", ["after", "suspended", "in a slice", "with no replicas"])
def test_jobs_that_will_join_a_queue_count_towards_its_shapes(core, monkeypatch, way):
    monkeypatch.setattr(limits, "_MAX_BUCKETS", 3)
    core.run("first", 16, tenant="a", priority=9, kind="slice" if way == "in a slice" else "job")
    if way == "in a slice":
        core.run("busy", 16, tenant="a", slice="first")
    keys = {
        "after": {"after": ["first"], "array": 2},
        "in a slice": {"slice": "first", "after": ["busy"]},
        "with no replicas": {"kind": "service", "replicas": 0},
    }.get(way, {})
    for priority, name in enumerate("xyz"):
        core.submit(name, 16, tenant="a", priority=priority, **keys)
        core.change(name, suspended=way == "suspended")
    for state in (core.state, restore(save(core.state))):
        with pytest.raises(RefusedError, match="3 different shapes"):
            limits.check_buckets(state, state.accounts["a"])
    core.change("x", suspended=False)  # it is counted already
    core.cancel("y")
    core.submit("more", 16, tenant="a", priority=-1)
    with pytest.raises(RefusedError, match="3 different shapes"):
        core.submit("too-many", 16, tenant="a", priority=-2)


@pytest.mark.parametrize("limit_s", [0, 60])
@pytest.mark.parametrize("keys", [{}, {"array": 2}, {"after": ["running"]}])
def test_a_new_time_limit_is_a_new_shape_unless_the_job_runs(core, monkeypatch, keys, limit_s):
    core.run("running", 16, tenant="a", time_limit_s=30)
    core.submit("next", 16, tenant="a", time_limit_s=30, **keys)
    monkeypatch.setattr(limits, "_MAX_BUCKETS", 1)
    with pytest.raises(RefusedError, match="1 different shapes"):
        core.change("next", time_limit_s=limit_s)
    core.change("running", time_limit_s=limit_s)


@pytest.mark.parametrize("kind", ["slice", "service"])
def test_a_tenant_has_only_so_many_slices_or_services(core, monkeypatch, kind):
    monkeypatch.setattr(limits, "_MAX_OF_A_KIND", 2)
    for name in "xy":
        core.submit(name, 1, tenant="a", kind=kind)
    with pytest.raises(RefusedError, match=f"a has 2 {kind}s, which is the limit"):
        core.submit("z", 1, tenant="a", kind=kind)
    core.submit("plain", 1, tenant="a")
    core.submit("other", 1, tenant="b", kind=kind)
    core.cancel("x")
    core.submit("z", 1, tenant="a", kind=kind)


def test_workers_with_no_gpus_take_turns_within_their_tenants_limit(core):
    core.submit("sweep", 0, tenant="a", workers=200, array=3)
    assert [core.status(f"sweep-{index}") for index in range(3)] == [
        *["starting"] * 2,
        "queued: too_many_workers",
    ]
    assert core.submit("other", 0, tenant="b", workers=200).state == "starting"
    core.hold("sweep-0")
    core.end("sweep-0", "finished")
    assert core.status("sweep-2") == "starting"


def test_a_round_looks_only_so_deep_into_one_tenants_queue():
    world = RecordedWorld(region(a=[2], tenants=TWO))
    world.place("holder", 4, tenant="a")
    for index in range(QUEUE_DEPTH):
        world.submit(f"blocked{index}", 16, tenant="a", per_worker={"memory_gib": 1 + index})
    assert world.submit("deep", 1, tenant="a").reason.code == "deep_in_queue"
    world.place("other", 1, tenant="b", checkpoint_s=1)


def test_an_array_ends_its_record(core):
    commands = [(Submit(ACTOR, name, job(name, 1, tenant="a", array=2)), None) for name in "xy"]
    assert next_record(core.state, core.memory, commands, 0, fits=None).outcomes == [None]


@pytest.mark.parametrize(("count", "keys"), [(40, {}), (4, {"env": LONG})], ids=["many", "large"])
def test_finished_jobs_are_forgotten_from_the_tenant_with_the_most(core, count, keys):
    jobs = core.state.jobs
    jobs.max_finished = 10
    for name, tenant in [("once", "b"), *((f"flood{index}", "a") for index in range(count))]:
        core.ask(Submit(ACTOR, name, job(name, 1, tenant=tenant, **keys), request_key=name))
        core.ask(Cancel(ACTOR, name))
    assert "flood0" not in jobs
    assert core.ask(Submit(ACTOR, "twice", job("once", 1, tenant="b"), request_key="once")) == []


def test_slices_are_listed_in_the_same_order_after_a_restart(core):
    for name, tenant in (("ended", "a"), ("first", "b"), ("second", "a")):
        core.run(name, 1, tenant=tenant, kind="slice")
    core.cancel("ended")
    for state in (core.state, restore(save(core.state))):
        assert [view.name for view in slice_list(state, AUDITOR).slices] == ["first", "second"]
