"""A job that cannot save starts past a reservation only where it will not be in the way."""

import random

import pytest

from spanloom_gateway.core.decide.scheduler.backfill import Backfill
from spanloom_gateway.core.decide.scheduler.order import Tier
from spanloom_gateway.core.queries.explain import why
from spanloom_gateway.core.snapshot import restore, save
from spanloom_schemas.log.observations import HealthChanged
from spanloom_schemas.spec.region import Policy, Tenant
from tests.support.regions import RecordedWorld, region
from tests.support.stories import advance, endings, nodes

HOUR_S = 3600


def blocked(long=None, **parts):
    """`gang` needs the whole of hall a, half of which `long` has for ten hours."""
    world = RecordedWorld(region(a=[2], **parts))
    world.place("long", 8, runs_s=10 * HOUR_S, clusters=["a"], **long or {})
    world.submit("gang", 16, clusters=["a"], runs_s=100)
    return world


def test_it_waits_beside_the_holders_gpus_and_is_told_that_saving_would_start_it():
    world = blocked()
    reason = world.submit("late", 8).reason
    assert reason.code == "behind_reservation"
    assert "would start now if it could save" in reason.message
    advance(world, 11 * HOUR_S)
    assert [run.start_s for run in world.job("late").runs] == [10 * HOUR_S + 100]


@pytest.mark.parametrize("saves", [{"checkpoint_s": 5}, {"checkpoint_every_s": 600}])
def test_one_that_saves_starts_at_once_even_behind_one_that_cannot(saves):
    world = blocked()
    world.submit("unsaved", 8)
    world.place("saver", 8, **saves)
    advance(world, 11 * HOUR_S)
    assert world.job("gang").runs[0].start_s <= 10 * HOUR_S + 60
    assert endings(world, "saver") == ["preempted", None]


def test_it_starts_in_another_cluster_and_a_restart_keeps_the_place():
    world = blocked(b=[1, 1])
    world.place("late", 8)
    assert min(nodes(world, "late")).startswith("b")
    (reservation,) = restore(save(world.state)).reservations.by_key.values()
    assert reservation.place.nodes == {"a": None}


@pytest.mark.parametrize(
    ("limit_s", "state"), [(HOUR_S, "running"), (11 * HOUR_S, "queued"), (None, "queued")]
)
def test_it_takes_the_holders_gpus_only_if_its_time_limit_ends_first(limit_s, state):
    assert blocked({"time_limit_s": 10.5 * HOUR_S}).submit("late", 8, time_limit_s=limit_s).state == state


def test_it_shares_a_node_that_standing_work_keeps_from_the_holder():
    world = RecordedWorld(region(a=[3]))
    world.submit("chat", 4, kind="service")
    world.place("long", 8)
    world.submit("gang", 16)
    world.place("late", 4)
    assert nodes(world, "late") == nodes(world, "chat-0")
    assert world.submit("later", 4).reason.code == "behind_reservation"


def test_no_gpus_are_kept_for_a_holder_that_only_standing_work_blocks():
    world = RecordedWorld(region(a=[2]))
    world.submit("chat", 8, kind="service")
    world.submit("gang", 16)
    world.place("late", 8)


def test_gpus_are_not_kept_idle_for_ever():
    world = blocked(policy=Policy(unsaved_protection_s=HOUR_S))
    world.submit("late", 8)
    advance(world, 5 * HOUR_S)
    assert world.job("late").runs[0].start_s == 4 * HOUR_S


def test_it_is_not_started_only_to_be_killed_when_the_holder_waits_for_a_day():
    world = RecordedWorld(region(a=[2]))
    world.place("long", 8, runs_s=24 * HOUR_S)
    world.submit("gang", 16, runs_s=100)
    world.submit("late", 8)
    advance(world, 25 * HOUR_S)
    assert [run.start_s for run in world.job("late").runs] == [24 * HOUR_S + 100]


@pytest.mark.parametrize(("blockers", "starts"), [([24], 2), ([16, 8], 0), ([16, 16], 1)])
def test_it_takes_the_nodes_that_the_holder_can_do_without(blockers, starts):
    world = RecordedWorld(region(a=[5]))
    for at, gpus in enumerate(blockers):
        world.place(f"long-{at}", gpus, runs_s=(9 - at) * HOUR_S)
    world.submit("gang", 24 if sum(blockers) == 24 else 16)
    late = [world.submit(f"late-{at}", 8) for at in range(2)]
    assert sum(each.state == "running" for each in late) == starts
    advance(world, 10 * HOUR_S)
    assert world.job("gang").runs[0].start_s == (10 - len(blockers)) * HOUR_S


def test_the_holder_gets_another_place_when_its_own_fails():
    world = RecordedWorld(region(a=[2]))
    world.place("first", 5, runs_s=HOUR_S)
    world.place("second", 6, runs_s=2 * HOUR_S)
    world.submit("gang", 8, runs_s=100)
    world.place("early", 1, runs_s=2 * HOUR_S)
    assert nodes(world, "early") == nodes(world, "second")
    advance(world, HOUR_S - 1)
    world.record(HealthChanged("a", min(nodes(world, "first")), "down"))
    assert world.submit("late", 1).reason.code == "behind_reservation"
    advance(world, 3 * HOUR_S)
    assert world.job("gang").runs


def test_it_leaves_the_room_under_a_ceiling_to_the_holder():
    world = RecordedWorld(region(a=[4], tenants=(Tenant("team", ceiling={"gpus": 16}),)))
    world.place("long", 8, runs_s=HOUR_S)
    world.submit("gang", 16, runs_s=100)
    assert world.submit("late", 8).reason.code == "behind_reservation"
    advance(world, 2 * HOUR_S)
    assert (world.job("gang").runs[0].start_s, endings(world, "late")) == (HOUR_S, [None])


def test_a_job_is_told_when_spanning_would_start_it():
    world = RecordedWorld(region({"ab": 400}, a=[2], b=[2]))
    for hall in "ab":
        world.place(hall, 8, clusters=[hall])
    world.submit("gang", 16)
    assert any("`within: region`" in sentence for sentence in why(world.state, "gang").explanation)


def test_a_job_in_a_slice_is_told_that_saving_would_let_it_past():
    world = RecordedWorld(region(a=[2]))
    world.submit("pool", 16, kind="slice")
    world.place("long", 8, slice="pool")
    world.submit("gang", 16, slice="pool")
    assert "can save" in world.submit("late", 8, slice="pool").reason.message
    world.place("saver", 8, slice="pool", checkpoint_s=5)


def test_a_crowd_that_is_held_back_costs_few_searches_and_does_not_hide_one_that_saves(monkeypatch):
    crowd = [f"t{at}" for at in range(100)]
    world = blocked(tenants=tuple(map(Tenant, ("default", *crowd))))
    for tenant in crowd:
        world.submit(tenant, 8, tenant=tenant)
    tried, place = [], Backfill.place
    monkeypatch.setattr(Backfill, "place", lambda self, find: tried.append(self) or place(self, find))
    assert world.submit("last", 8, tenant=crowd[0]).reason.code == "behind_reservation"
    assert 0 < len(tried) < 10
    world.place("saver", 8, tenant=crowd[-1], checkpoint_s=5)


def test_a_crowd_that_is_held_back_does_not_hide_one_that_ends_in_time():
    crowd = [f"t{at}" for at in range(40)]
    world = blocked({"time_limit_s": 10.5 * HOUR_S}, tenants=tuple(map(Tenant, ("default", *crowd))))
    for tenant in crowd:
        world.submit(tenant, 8, tenant=tenant)
    world.place("brief", 8, tenant=crowd[-1], time_limit_s=HOUR_S)


def starts_on_a_crowded_day(seed):
    rng, tenants = random.Random(seed), [f"t{at}" for at in range(20)]
    policy = Policy(unsaved_protection_s=HOUR_S, min_run_s=100 * HOUR_S)
    world = RecordedWorld(region(a=[3], tenants=tuple(map(Tenant, tenants)), policy=policy))
    for at in range(40):
        runs_s = rng.randrange(600, 3 * HOUR_S)
        limit_s = rng.choice([None, runs_s + 1, runs_s + 1])
        gpus = rng.choice([4, 4, 4, 24])
        world.submit(f"j{at}", gpus, tenant=rng.choice(tenants), runs_s=runs_s, time_limit_s=limit_s)
        advance(world, rng.randrange(600))
    advance(world, 60 * HOUR_S)
    return [[run.start_s for run in job.runs] for job in world.state.jobs.values()]


@pytest.mark.parametrize("seed", range(3))
def test_holding_back_a_whole_request_starts_the_same_jobs_as_trying_each(seed, monkeypatch):
    starts = starts_on_a_crowded_day(seed)
    monkeypatch.setattr(Tier, "held_back", lambda *_: None)
    assert starts == starts_on_a_crowded_day(seed)
