"""What a surge takes from the elastic pool, and in how many decisions."""

from collections import Counter
from unittest.mock import patch

import pytest

from spanloom_gateway.core.commands import Change
from spanloom_gateway.core.decide.preemption import eviction, order
from spanloom_schemas.log.decisions import GangAborted, GangPlaced, GangStopped
from spanloom_schemas.spec.job import JobChange
from spanloom_schemas.spec.region import Policy, Tenant
from tests.support.regions import ACTOR, region
from tests.support.services import TRAIN_AND_SERVE, ServingWorld

ELASTIC = {"tenant": "train", "gpus_per_worker": 8, "checkpoint_s": 5}


def surge(world, replicas, job_class="inference"):
    """Gives the one round in which anything was stopped or placed."""
    world.serve(0, tenant="serve", job_class=job_class)
    world.rounds.clear()
    world.change(replicas=replicas)
    world.wait(100)
    kinds = GangStopped | GangPlaced | GangAborted
    (decision,) = (own for own in world.rounds if any(isinstance(event, kinds) for event in own))
    return decision


def sizes(world, name):
    return [sum(len(worker.gpus) for worker in run.workers) for run in world.job(name).runs]


def test_an_elastic_job_is_shrunk_once_by_just_what_the_surge_needs():
    world = ServingWorld(region(a=[16] * 4, tenants=TRAIN_AND_SERVE))
    world.place("big", 512, min_gpus=128, **ELASTIC)
    surge(world, 40)
    assert sizes(world, "big") == [512, 192]
    assert [each.runs[0].start_s for each in world.running()] == [5] * 40


def test_one_decision_shrinks_several_jobs_before_it_stops_any():
    world = ServingWorld(region(a=[20], tenants=TRAIN_AND_SERVE))
    for name in ("one", "two"):
        world.place(name, 64, min_gpus=32, **ELASTIC)
    for number in range(4):
        world.place(f"small-{number}", 8, **ELASTIC)
    stops = [event.ended_by for event in surge(world, 10) if isinstance(event, GangStopped)]
    assert stops == ["resized", "resized", "preempted", "preempted"]
    assert (sizes(world, "one"), sizes(world, "two"), len(world.running())) == ([64, 32], [64, 32], 10)


def test_one_decision_stops_more_jobs_than_a_round_would_for_anything_else():
    world = ServingWorld(region(a=[40], tenants=TRAIN_AND_SERVE))
    world.submit("sweep", 1, array=320, tenant="train", checkpoint_s=5)
    assert sum(isinstance(event, GangStopped) for event in surge(world, 40)) == 320


def test_a_surge_stops_at_its_victims_floor():
    tenants = (Tenant("train", floor={"gpus": 96}), TRAIN_AND_SERVE[1])
    world = ServingWorld(region(a=[16], tenants=tenants))
    world.place("big", 128, min_gpus=8, **ELASTIC)
    surge(world, 10)
    assert (sizes(world, "big"), len(world.running())) == ([128, 96], 4)


def test_a_surge_of_the_same_class_takes_its_floor_and_no_more():
    world = ServingWorld(region(a=[16], tenants=(Tenant("train"), Tenant("serve", floor={"gpus": 24}))))
    world.place("big", 128, min_gpus=8, **ELASTIC)
    surge(world, 10, "batch")
    assert (sizes(world, "big"), len(world.running())) == ([128, 104], 3)


def test_a_surge_of_the_same_class_takes_its_fair_share_and_no_more():
    world = ServingWorld(region(a=[16], tenants=TRAIN_AND_SERVE, policy=Policy(min_run_s=0)))
    world.place("big", 128, min_gpus=8, **ELASTIC)
    surge(world, 14, "batch")
    assert (sizes(world, "big"), len(world.running())) == ([128, 64], 8)


def test_a_surge_stops_at_its_own_ceiling():
    tenants = (Tenant("train"), Tenant("serve", ceiling={"gpus": 40}, classes=("inference",)))
    world = ServingWorld(region(a=[16], tenants=tenants))
    world.place("big", 128, min_gpus=8, **ELASTIC)
    surge(world, 10)
    assert (sizes(world, "big"), len(world.running())) == ([128, 88], 5)


def test_the_job_grows_back_in_one_restart():
    world = ServingWorld(region(a=[16], tenants=TRAIN_AND_SERVE))
    world.place("big", 128, min_gpus=8, **ELASTIC)
    surge(world, 10)
    world.wait(1000)
    world.change(replicas=0)
    world.wait(1000)
    assert sizes(world, "big") == [128, 48, 128]


def test_among_equal_victims_a_surge_takes_those_that_spread_it_even_one_replica_at_a_time():
    world = ServingWorld(region(a=[4, 4], b=[4, 4], tenants=TRAIN_AND_SERVE))
    world.submit("sweep", 8, array=16, tenant="train", checkpoint_s=5)
    surge(world, 3)
    world.change(replicas=4)
    world.wait(5)
    assert [node[:2] for node in world.nodes()] == ["a0", "a1", "b0", "b1"]


def test_spread_never_makes_a_surge_evict_more_or_past_its_floor():
    world = ServingWorld(region(a=[4, 4], tenants=(Tenant("train"), Tenant("serve", floor={"gpus": 24}))))
    world.place("large", 32, **ELASTIC)
    world.submit("sweep", 8, array=4, tenant="train", checkpoint_s=5)
    stopped = [event.attempt.job for event in surge(world, 6, "batch") if isinstance(event, GangStopped)]
    assert [name.partition("-")[0] for name in stopped] == ["sweep"] * 3


def test_replicas_share_what_one_large_victim_leaves():
    world = ServingWorld(region(a=[4, 4], tenants=TRAIN_AND_SERVE))
    world.submit("sweep", 32, array=2, tenant="train", checkpoint_s=5)
    assert sum(isinstance(event, GangStopped) for event in surge(world, 4)) == 1


@pytest.mark.parametrize(("rich_gpus", "poor_gpus"), [(8, 8), (8, 4), (4, 8)])
def test_a_surge_takes_from_whichever_tenant_is_the_richest_by_then(rich_gpus, poor_gpus):
    world = ServingWorld(region(a=[10] * 4, tenants=(Tenant("rich"), Tenant("poor"), TRAIN_AND_SERVE[1])))
    world.submit("rich", rich_gpus, array=176 // rich_gpus, tenant="rich", checkpoint_s=5)
    world.submit("poor", poor_gpus, array=144 // poor_gpus, tenant="poor", checkpoint_s=5)
    surge(world, 10)
    assert [world.state.accounts[name].active["gpus"] // 1000 for name in ("rich", "poor")] == [120, 120]


@pytest.mark.parametrize("gpus", [8, 80])
def test_a_surge_prices_its_victims_once(gpus):
    world = ServingWorld(region(a=[10] * 4, tenants=TRAIN_AND_SERVE))
    world.submit("sweep", gpus, array=320 // gpus, tenant="train", checkpoint_s=5)
    with patch.object(eviction, "Pricing", wraps=eviction.Pricing) as pricings:
        surge(world, 40)
    assert (len(world.running()), pricings.call_count) == (40, 1)


def test_a_surge_sorts_one_tenants_victims_once():
    world = ServingWorld(region(a=[2] * 40, tenants=TRAIN_AND_SERVE))
    world.submit("sweep", 8, array=80, tenant="train", checkpoint_s=5)
    with patch.object(order, "heappop", wraps=order.heappop) as pops:
        surge(world, 16)
    assert pops.call_count < 80


def test_two_tenants_that_surge_at_once_take_turns_at_the_victims():
    tenants = (*TRAIN_AND_SERVE, Tenant("rival", classes=("inference",)))
    world = ServingWorld(region(a=[16] * 2, tenants=tenants))
    world.submit("sweep", 8, array=32, tenant="train", checkpoint_s=5)
    for name in ("serve", "rival"):
        world.submit(name, 8, kind="service", replicas=0, tenant=name, job_class="inference")
    for name in ("serve", "rival"):
        world.command(Change(ACTOR, name, JobChange(replicas=32)))
    world.wait(10)
    holders = Counter(attempt.job.tenant for attempt in world.state.attempts.values())
    assert holders == {"serve": 16, "rival": 16}


@pytest.mark.parametrize(("rival_floor", "first_search"), [(0, 40), (64, 16)])
def test_a_surge_inside_its_floor_takes_turns_only_with_other_floors(rival_floor, first_search):
    floors = {"train": 0, "serve": 320, "rival": rival_floor}
    tenants = tuple(Tenant(name, floor={"gpus": gpus} if gpus else {}) for name, gpus in floors.items())
    world = ServingWorld(region(a=[16] * 4, tenants=tenants))
    world.submit("sweep", 8, array=64, tenant="train", checkpoint_s=5)
    for name in ("serve", "rival"):
        world.submit(name, 8, kind="service", replicas=0, tenant=name)
    served, surge = [], eviction._Eviction._surge

    def counted(self, *arguments):
        booking, followers = surge(self, *arguments)
        served.append((self._preemptor.job.tenant, 1 + len(followers)))
        return booking, followers

    with patch.object(eviction._Eviction, "_surge", counted):
        for name in ("serve", "rival"):
            world.command(Change(ACTOR, name, JobChange(replicas=60)))
        world.wait(10)
    assert next(count for tenant, count in served if tenant == "serve") == first_search
    holders = Counter(attempt.job.tenant for attempt in world.state.attempts.values())
    assert holders["serve"] >= 40
    assert holders["rival"] >= rival_floor // 8
