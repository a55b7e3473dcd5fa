"""A job may book what a leaving gang still holds, and starts only when that has gone."""

import pytest
from msgspec.structs import replace

from spanloom_gateway.core.assignments.edges import Projection
from spanloom_gateway.core.commands import Configure, SetSilent
from spanloom_schemas.log.observations import HealthChanged
from spanloom_schemas.spec.region import Tenant
from tests.support.regions import ACTOR, rack, region
from tests.support.scripted import ScriptedCore

CLAIMING = "starting: awaiting_vacancy"


@pytest.fixture
def core():
    """`next` has a claim on the one node, which `leaver` has yet to vacate."""
    core = ScriptedCore(region(a=[1]))
    core.run("leaver", 8)
    core.cancel("leaver")
    core.submit("next", 6)
    assert core.status("next") == CLAIMING
    return core


def test_no_edge_hears_of_a_claim_and_its_deadline_waits_for_the_vacancy(core):
    assert "starts when leaver has left" in core.job("next").reason.message
    assert [part.attempt.job for part in Projection().changes(core.state, 1, 0)["a"].parts] == ["leaver"]
    core.wait(1000)
    core.end("leaver", "stopped")
    attempt = core.attempt("next")
    assert (core.status("next"), attempt.id.number, attempt.deadline_s) == ("starting", 1, 1030)


def test_a_gpu_is_claimed_only_once(core):
    core.submit("too big", 4)
    core.submit("small", 2)
    assert (core.status("too big"), core.status("small")) == ("queued: no_room", CLAIMING)


def test_a_cancelled_claim_passes_to_the_next_job(core):
    core.submit("third", 8)
    core.cancel("next")
    assert (core.status("next"), core.status("third")) == ("cancelled: cancelled", CLAIMING)


@pytest.mark.parametrize(
    "mishap",
    [
        lambda core: core.do(SetSilent("a", True)),
        lambda core: core.hear(HealthChanged("a", "a0-0", "down")),
    ],
    ids=["silence", "fault"],
)
def test_a_claim_that_can_come_to_nothing_is_given_up(core, mishap):
    mishap(core)
    assert (core.status("next"), core.state.attempts.claims) == ("queued: no_room", {})


def test_free_gpus_are_taken_before_any_are_claimed():
    core = ScriptedCore(region(a=[2]))
    core.run("leaver", 8)
    core.cancel("leaver")
    core.submit("next", 8)
    assert core.status("next") == "starting"


def test_a_job_does_not_wait_out_a_long_grace_when_other_room_comes_free():
    core = ScriptedCore(region(a=[2]))
    core.run("saver", 8, checkpoint_grace_s=3600)
    core.run("short", 8)
    core.change("saver", suspended=True)
    core.submit("next", 8)
    core.submit("younger", 8)
    assert core.status("next") == CLAIMING
    core.end("short", "finished")
    assert (core.status("next"), core.status("younger")) == ("starting", CLAIMING)


@pytest.mark.parametrize(
    ("gpus", "keys", "ceiling"),
    [
        (2, {"per_worker": {"cpus": 40}, "clusters": ["a"], "accelerator": {"vendor": "amd"}}, {}),
        (16, {"spine_gbps": 60}, {}),
        (8, {}, {"gpus": 8}),
    ],
    ids=["CPUs", "spine", "ceiling"],
)
def test_a_claim_waits_for_more_than_gpus(gpus, keys, ceiling):
    racks = [1, rack(1, "amd")]
    core = ScriptedCore(region({"ab": 100}, a=racks, b=racks, tenants=(Tenant("default", ceiling=ceiling),)))
    core.run("leaver", gpus, **keys)
    core.cancel("leaver")
    core.submit("next", gpus, **keys)
    assert core.status("next") == CLAIMING
    core.end("leaver", "stopped")
    assert core.status("next") == "starting"


@pytest.mark.parametrize(
    ("leavers", "may_claim"),
    [(["lab/x", "lab/y"], True), (["lab/x"], False), (["lab/y"], False), (["lab/x", "other"], False)],
)
def test_a_claim_needs_leavers_to_clear_every_ceiling_above_it(leavers, may_claim):
    lab = Tenant("lab", ceiling={"gpus": 16}, children=(Tenant("x", ceiling={"gpus": 16}), Tenant("y")))
    core = ScriptedCore(region(a=[8], tenants=(lab, Tenant("other"))))
    for tenant in ("lab/x", "lab/y", "other"):
        core.run(tenant.replace("/", "-"), 8, tenant=tenant)
    for tenant in leavers:
        core.cancel(tenant.replace("/", "-"))
    core.submit("next", 16, tenant="lab/x")
    assert (core.status("next") == CLAIMING) == may_claim


def test_a_claim_survives_the_removal_of_a_tenant_whose_hold_is_still_out():
    core = ScriptedCore(region(a=[2], tenants=(Tenant("default"), Tenant("guest"))))
    core.submit("visitor", 8, tenant="guest")
    core.run("leaver", 8)
    core.cancel("leaver")
    core.submit("next", 8)
    core.cancel("visitor")
    core.do(Configure(ACTOR, replace(core.state.config, tenants=(Tenant("default"),))))
    assert core.job("next").reason.message == "its place is booked, and it starts when leaver has left"
