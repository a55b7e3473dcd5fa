"""What becomes of gangs on bad hardware, drained nodes and shrunken links."""

import pytest

from spanloom_gateway.core.commands import Drain
from spanloom_schemas.log.observations import HealthChanged, NodesRestricted, Restriction, SpineReported
from spanloom_schemas.spec.hardware import SpineLink
from spanloom_schemas.spec.region import Policy, Tenant
from tests.support.regions import ACTOR, RecordedWorld, rack, region
from tests.support.stories import advance, endings, nodes, running


def hear(world, *news):
    for each in news:
        world.record(each)
    advance(world, 0)


def test_a_gang_that_loses_a_node_restarts_on_its_survivors_and_the_nearest_spare():
    world = RecordedWorld(region(a=[4, 5, 4]))
    world.place("gang", 40)
    hear(world, HealthChanged("a", "a1-0", "down"))
    assert {f"a1-{at}" for at in range(1, 5)} < nodes(world, "gang")
    assert endings(world, "gang") == ["fault", None]


def test_the_spare_comes_from_the_survivors_own_rack():
    world = RecordedWorld(region(a=[1, 4, 2]))
    world.place("gang", 24)
    before = nodes(world, "gang")
    hear(world, HealthChanged("a", min(before), "faulty", 3))
    assert nodes(world, "gang") == {f"a1-{at}" for at in range(4)} - {min(before)}


def test_a_repair_goes_ahead_of_the_queue():
    world = RecordedWorld(region(a=[3], tenants=(Tenant("x"), Tenant("y"))))
    world.place("gang", 16, tenant="x")
    world.submit("waiting", 16, tenant="y")
    hear(world, HealthChanged("a", min(nodes(world, "gang")), "down"))
    assert running(world) == {"gang"}


@pytest.mark.parametrize(("checkpoint_s", "expected"), [(5, ["migrated", None]), (None, [None])])
def test_a_gang_that_checkpoints_leaves_a_node_that_stays_throttled(checkpoint_s, expected):
    world = RecordedWorld(region(a=[3], policy=Policy(throttled_for_s=300)))
    world.place("gang", 16, checkpoint_s=checkpoint_s)
    hot = min(nodes(world, "gang"))
    hear(world, HealthChanged("a", hot, "throttled"))
    advance(world, 299)
    assert endings(world, "gang") == [None]
    advance(world, 1000)
    assert endings(world, "gang") == expected
    assert (hot in nodes(world, "gang")) == (checkpoint_s is None)


def test_a_throttled_gang_stays_until_there_is_a_better_place():
    world = RecordedWorld(region(a=[2]))
    world.place("other", 8, runs_s=2000)
    world.place("gang", 8, checkpoint_s=5)
    hear(world, HealthChanged("a", min(nodes(world, "gang")), "throttled"))
    advance(world, 3000)
    assert [run.start_s for run in world.job("gang").runs] == [0, 2005]


def test_a_node_that_cools_in_time_moves_nothing():
    world = RecordedWorld(region(a=[2]))
    world.place("gang", 8, checkpoint_s=5)
    for health in ("throttled", "healthy"):
        hear(world, HealthChanged("a", min(nodes(world, "gang")), health))
        advance(world, 200)
    assert endings(world, "gang") == [None]


def test_a_wide_job_spreads_over_racks_rather_than_use_a_throttled_node_which_a_small_one_then_takes():
    world = RecordedWorld(region(a=[4, 1]))
    hear(world, HealthChanged("a", "a0-0", "throttled"))
    world.place("wide", 32)
    world.place("small", 1)
    assert "a0-0" not in nodes(world, "wide")
    assert nodes(world, "small") == {"a0-0"}


def two_models_across_one_link():
    halls = {name: [1, rack(2, "pcie")] for name in "ab"}
    return RecordedWorld(region({"ab": 200}, **halls))


def test_a_shrunken_link_sheds_its_lowest_ranked_gangs_until_the_rest_fit():
    world = two_models_across_one_link()
    world.place("low", 16, spine_gbps=100, checkpoint_s=5)
    world.place("high", 16, spine_gbps=100, checkpoint_s=5, priority=1)
    hear(world, SpineReported("a", (SpineLink("b", 200, working_gbps=150),)))
    advance(world, 5)
    assert (endings(world, "low"), endings(world, "high")) == (["migrated"], [None])
    hear(world, SpineReported("a", (SpineLink("b", 200),)))
    assert running(world) == {"low", "high"}


@pytest.mark.parametrize("news", [{"stale": True}, {"outside_gbps": 50}])
def test_a_stale_or_busy_link_keeps_its_gangs_and_takes_no_more(news):
    world = two_models_across_one_link()
    world.place("first", 16, spine_gbps=100)
    hear(world, SpineReported("b", (SpineLink("a", 200, **news),)))
    assert world.submit("second", 16, spine_gbps=100).state == "queued"
    assert endings(world, "first") == [None]
    hear(world, SpineReported("b", (SpineLink("a", 200),)))
    assert running(world) == {"first", "second"}


def test_a_drain_moves_preemptible_gangs_and_waits_for_the_others():
    world = RecordedWorld(region(a=[1], b=[1], tenants=(Tenant("x", floor={"gpus": 4}),)))
    hear(world, HealthChanged("b", "b0-0", "down"))
    world.place("pinned", 4, preemptible=False)
    world.place("movable", 4, checkpoint_s=5)
    hear(world, HealthChanged("b", "b0-0", "healthy"))
    world.command(Drain(ACTOR, "a", True))
    advance(world, 5)
    assert (nodes(world, "pinned"), nodes(world, "movable")) == ({"a0-0"}, {"b0-0"})
    assert world.submit("new", 4, clusters=["a"]).state == "queued"
    world.command(Drain(ACTOR, "a", False))
    advance(world, 0)
    assert "new" in running(world)


@pytest.mark.parametrize("restriction", [{"closed": "cordoned"}, {"foreign_gpus": (4, 5, 6, 7)}])
def test_a_restriction_keeps_new_work_off_a_node_and_harms_nothing_there(restriction):
    world = RecordedWorld(region(a=[1]))
    world.place("first", 4)
    hear(world, NodesRestricted("a", (Restriction("a0-0", **restriction),)))
    world.submit("second", 4)
    assert running(world) == {"first"}
    hear(world, NodesRestricted("a", (Restriction("a0-0"),)))
    assert running(world) == {"first", "second"}
