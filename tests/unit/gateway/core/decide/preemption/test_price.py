"""What a stop wastes decides who is stopped, and when."""

import pytest

from spanloom_gateway.core.commands import Configure
from spanloom_gateway.core.queries.explain import why
from spanloom_schemas.log.observations import HealthChanged, SpineReported
from spanloom_schemas.spec.hardware import SpineLink
from spanloom_schemas.spec.region import Policy, Tenant
from tests.support.regions import ACTOR, RecordedWorld, region
from tests.support.stories import advance, endings, nodes, running, sizes

HOUR_S = 3600
PEERS = (Tenant("a"), Tenant("b"))
LENDING = (Tenant("owner", floor={"gpus": 8}), Tenant("a"), Tenant("b"))
TIMER = {"checkpoint_every_s": HOUR_S}


def start_s(world, name):
    return world.job(name).runs[0].start_s


def test_a_floor_takes_the_cheapest_job_of_any_tenant():
    world = RecordedWorld(region(a=[3], tenants=LENDING))
    world.place("old", 8, tenant="a")
    world.place("saver", 8, tenant="b", checkpoint_s=5)
    advance(world, HOUR_S)
    world.place("young", 8, tenant="a")
    advance(world, HOUR_S)
    world.submit("claim", 8, tenant="owner")
    advance(world, 5)
    assert running(world) == {"old", "young", "claim"}


def test_inside_a_tenant_priority_comes_before_price():
    world = RecordedWorld(region(a=[2], tenants=LENDING))
    world.place("unsaved", 8, tenant="a")
    world.place("saver", 8, tenant="a", checkpoint_s=5, priority=1)
    advance(world, HOUR_S)
    world.submit("claim", 8, tenant="owner")
    advance(world, 60)
    assert running(world) == {"saver", "claim"}


def test_one_job_that_fits_is_stopped_rather_than_two_that_leave_gpus_idle():
    world = RecordedWorld(region(a=[10], tenants=(Tenant("owner", floor={"gpus": 32}), Tenant("a"))))
    for name, gpus in (("whole", 32), ("first", 24), ("second", 24)):
        world.place(name, gpus, tenant="a", checkpoint_grace_s=0)
        advance(world, 10)
    world.place("claim", 32, tenant="owner")
    assert running(world) == {"first", "second", "claim"}


def test_fair_share_stops_a_job_on_a_timer_just_after_it_has_saved_and_says_so_before():
    world = RecordedWorld(region(a=[2], tenants=PEERS))
    world.place("early", 8, tenant="a", **TIMER)
    advance(world, 1800)
    world.place("late", 8, tenant="a", **TIMER)
    advance(world, 1900)
    world.submit("rival", 8, tenant="b")
    warned, spared = why(world.state, "late"), why(world.state, "early")
    assert (warned.stop_expected_s, spared.stop_expected_s) == (5400, None)
    assert "just after its next checkpoint, in about 0:28:20" in warned.explanation[-1]
    assert "expected to change in about 0:28:20" in why(world.state, "rival").explanation[-1]
    advance(world, HOUR_S)
    assert (start_s(world, "rival"), running(world)) == (5460, {"early", "rival"})


@pytest.mark.parametrize(("protection_s", "starts_s"), [(0, 660), (2 * HOUR_S, 7360)])
def test_unsaved_work_holds_off_fair_share_only_for_its_protection(protection_s, starts_s):
    world = RecordedWorld(region(a=[2], tenants=PEERS, policy=Policy(unsaved_protection_s=protection_s)))
    world.submit("sweep", 8, tenant="a", array=2)
    advance(world, 100)
    world.submit("rival", 8, tenant="b")
    advance(world, 3 * HOUR_S)
    assert start_s(world, "rival") == starts_s


@pytest.mark.parametrize(("jobs", "starts_s"), [(1, 49 * HOUR_S + 5), (8, 605)])
def test_small_jobs_stop_a_larger_one_at_once_only_if_together_they_fill_it(jobs, starts_s):
    world = RecordedWorld(region(a=[4], tenants=PEERS))
    world.submit("large", 8, tenant="a", array=4, checkpoint_s=5)
    world.submit("small", 1, tenant="b", array=jobs)
    advance(world, 50 * HOUR_S)
    assert start_s(world, "small-0") == starts_s


def test_an_owed_stop_does_not_wait_for_a_cheaper_optional_one():
    world = RecordedWorld(region(a=[4], tenants=PEERS, policy=Policy(min_run_s=0)))
    world.place("own", 8, tenant="b", priority=-1)
    advance(world, HOUR_S)
    world.submit("peers", 8, tenant="a", array=3)
    advance(world, 100)
    world.submit("urgent", 8, tenant="b")
    advance(world, 60)
    assert (endings(world, "own"), world.job("urgent").state) == (["preempted"], "running")


def test_a_wide_job_takes_its_share_from_small_jobs_that_could_not_stop_it_in_turn():
    world = RecordedWorld(region(a=[16, 16], tenants=PEERS))
    world.submit("small", 8, tenant="a", array=32, checkpoint_s=5)
    world.submit("wide", 192, tenant="b", checkpoint_s=5)
    advance(world, 10 * HOUR_S)
    assert (start_s(world, "wide"), endings(world, "wide")) == (605, [None])


@pytest.mark.parametrize(
    ("small", "whole_s"), [({"checkpoint_s": 5}, 5005), ({}, 5775)], ids=["saves", "cannot"]
)
def test_a_wide_job_replaces_a_lost_node_with_a_smaller_jobs_once_that_pays(small, whole_s):
    world = RecordedWorld(region(a=[9]))
    world.place("wide", 64, checkpoint_s=5)
    world.place("small", 8, **small)
    advance(world, 5000)
    world.record(HealthChanged("a", min(nodes(world, "wide")), "down"))
    advance(world, HOUR_S)
    assert (running(world), world.job("wide").runs[1].start_s) == ({"wide"}, whole_s)


@pytest.mark.parametrize(("keys", "grows_s"), [({"checkpoint_s": 0}, 1000), (TIMER, 7260), ({}, None)])
def test_an_elastic_job_grows_only_when_that_destroys_no_work(keys, grows_s):
    world = RecordedWorld(region(a=[2]))
    world.place("other", 8, runs_s=1000)
    world.place("elastic", 16, min_gpus=8, gpus_per_worker=8, **keys)  # at half speed
    advance(world, 3 * HOUR_S)
    assert world.job("elastic").runs[0].end_s == grows_s


def test_an_elastic_job_gives_its_surplus_to_its_equal_but_keeps_its_least_size():
    world = RecordedWorld(region(a=[3]))
    world.place("elastic", 24, min_gpus=16, gpus_per_worker=8, checkpoint_s=0)
    world.submit("equal", 8, array=2)
    advance(world, HOUR_S)
    assert (sizes(world, "elastic"), running(world)) == ([24, 16], {"elastic", "equal", "equal-0"})


@pytest.mark.parametrize(("gbps", "ended_by"), [(50, None), (0, "migrated")])
def test_a_job_that_cannot_save_leaves_a_link_only_when_that_carries_nothing(gbps, ended_by):
    world = RecordedWorld(region({"ab": 400}, a=[1], b=[1]))
    world.place("unsaved", 16)
    advance(world, HOUR_S)
    world.record(SpineReported("a", (SpineLink("b", 400, working_gbps=gbps),)))
    advance(world, HOUR_S)
    assert endings(world, "unsaved") == [ended_by]


def test_a_lowered_ceiling_stops_the_replicas_above_it_and_no_job():
    def capped(gpus):
        return region(a=[4], tenants=(Tenant("a", ceiling={"gpus": gpus}),))

    world = RecordedWorld(capped(32))
    world.place("job", 8)
    world.submit("chat", 8, kind="service", replicas=3)
    world.command(Configure(ACTOR, capped(16).config))
    advance(world, 100)
    assert world.job("chat").serving.running == 2
    assert endings(world, "job") == [None]


def test_the_wait_behind_a_reservation_does_not_pay_for_stopping_its_holder():
    world = RecordedWorld(region(a=[4], tenants=PEERS))
    world.place("long", 16, tenant="a", runs_s=10 * HOUR_S)
    world.submit("gang", 32, tenant="a", runs_s=HOUR_S)
    world.submit("late", 16, tenant="b")
    advance(world, 12 * HOUR_S)
    assert (endings(world, "gang"), start_s(world, "late")) == (["finished"], 11 * HOUR_S)


def test_an_elastic_job_that_loses_a_node_shrinks_and_leaves_its_equal_running():
    world = RecordedWorld(region(a=[9]))
    world.place("wide", 64, min_gpus=32, gpus_per_worker=8, checkpoint_s=5)
    world.place("small", 8, checkpoint_s=5)
    world.record(HealthChanged("a", min(nodes(world, "wide")), "down"))
    advance(world, HOUR_S)
    assert (sizes(world, "wide"), endings(world, "small")) == ([64, 56], [None])


def test_a_job_on_a_timer_is_moved_to_gather_gpus_just_after_it_has_saved():
    world = RecordedWorld(region(a=[2]))
    for side in ("left", "right"):
        world.place(side, 2, **TIMER)
        world.place(f"filler-{side}", 6, runs_s=50)
    advance(world, 100)
    world.submit("large", 8)
    advance(world, 2 * HOUR_S)
    assert start_s(world, "large") == HOUR_S + 60


def test_small_jobs_whose_stops_do_not_pay_keep_no_other_tenant_from_its_share():
    poor = [f"poor-{at}" for at in range(5)]
    world = RecordedWorld(region(a=[8], tenants=(*PEERS, *map(Tenant, poor))))
    world.place("first", 8, tenant="b")
    world.submit("many", 8, tenant="a", array=7, checkpoint_s=5)
    for tenant in poor:
        world.submit(tenant, 1, tenant=tenant)
    world.submit("second", 8, tenant="b", checkpoint_s=5)
    advance(world, HOUR_S)
    assert start_s(world, "second") == 605


def test_nobody_is_warned_of_a_stop_that_would_pay_only_in_years():
    world = RecordedWorld(region(a=[32], tenants=PEERS, policy=Policy(min_run_s=0)))
    world.place("wide", 256, tenant="a", checkpoint_s=5)
    world.submit("tiny", 1, tenant="b")
    assert why(world.state, "wide").stop_expected_s is None
    assert "not expected to change within a week" in why(world.state, "tiny").explanation[-1]
