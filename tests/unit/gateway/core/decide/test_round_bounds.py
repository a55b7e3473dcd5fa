"""What keeps a round short in a large region, and that the right things still happen."""

import random
from unittest.mock import patch

import pytest

from spanloom_gateway.core.commands import Cancel, Change, Schedule, Submit
from spanloom_gateway.core.decide.dispatch import decide
from spanloom_gateway.core.decide.preemption import eviction
from spanloom_gateway.core.decide.scheduler import region as region_policy
from spanloom_gateway.core.state import floors
from spanloom_gateway.core.state.floors import Protection
from spanloom_schemas.log.decisions import GangPlaced, GangReleased
from spanloom_schemas.log.observations import CheckpointSaved, PartEnded
from spanloom_schemas.spec.job import JobChange
from spanloom_schemas.spec.region import CLASSES, Policy, Tenant
from tests.support.regions import ACTOR, RecordedWorld, entry, rack, region
from tests.support.stories import advance, endings, nodes, running, sizes

RACKS, NODES = 50, 16
GUEST = {"tenant": "guest", "checkpoint_s": 0}
DEAF = {"tenant": "guest", "checkpoint_grace_s": 0}


def queue(world, name, gpus, **keys):
    """Submits with no round after it."""
    arrival = entry(name, gpus, **keys)
    world.workload.add(name, arrival)
    world.command(Submit(ACTOR, name, arrival.job))


def placements(events):
    return sum(isinstance(event, GangPlaced) for event in events)


@pytest.mark.parametrize(("jobs", "gpus", "at_once"), [(300, 1, 64), (4, 12_000, 2)])
def test_a_round_leaves_what_is_beyond_its_bounds_to_the_next(jobs, gpus, at_once):
    world = RecordedWorld(region(a=[64] * 94))
    for at in range(jobs):
        queue(world, f"j{at}", gpus)
    assert placements(decide(world.state, Schedule(), 0, world.memory)) == at_once
    advance(world, 0)
    assert len(running(world)) == jobs


def test_a_round_moves_a_bounded_number_of_gangs_on():
    world = RecordedWorld(region(a=[64]))
    world.submit("sweep", 1, array=500)
    world.command(Cancel(ACTOR, "sweep"))
    queue(world, "next", 512)
    for attempt in list(world.state.attempts):
        world.record(PartEnded("a", attempt, "stopped"))
    assert [type(event) for event in decide(world.state, Schedule(), 0, world.memory)] == [GangReleased] * 128
    advance(world, 0)
    assert [attempt.job for attempt in world.state.attempts] == ["next"]


def crowded(rest=GUEST, **odd_one):
    """800 nodes of borrowers, with `odd` on two of them in the middle."""
    tenants = (Tenant("owner", floor={"gpus": 256}), Tenant("guest", classes=CLASSES))
    world = RecordedWorld(region(a=[NODES] * RACKS, tenants=tenants))
    for at in range(RACKS * NODES - 2):
        if at == RACKS * NODES // 2:
            world.place("odd", 16, **rest | {"job_class": "inference"} | odd_one)
        queue(world, f"j{at}", 8, job_class="inference", **rest)
    advance(world, 500)
    return world


def claim(world, gpus, **keys):
    """The jobs that it disturbs, and how many gangs each of its searches priced."""
    with patch.object(eviction, "choose_victims", wraps=eviction.choose_victims) as search:
        world.place("claim", gpus, tenant="owner", **keys)
    disturbed = {job.id for job in world.state.jobs.values() if any(run.ended_by for run in job.runs)}
    return disturbed, [len(call.args[0].priced) for call in search.call_args_list]


def test_a_short_search_finds_the_job_that_saved_last():
    world = crowded(DEAF)
    world.record(CheckpointSaved("a", world.state.jobs["j333"].attempt.id))
    advance(world, 10)
    disturbed, priced = claim(world, 8)
    assert disturbed == {"j333"}
    assert max(priced) < 100


def test_a_short_search_finds_the_job_that_can_shrink():
    world = crowded(min_gpus=8)
    assert claim(world, 8)[0] == {"odd"}
    assert sizes(world, "odd") == [16, 8]


def test_a_short_search_finds_the_lowest_class():
    assert claim(crowded(job_class="batch"), 16)[0] == {"odd"}


def test_a_short_search_clears_whole_racks():
    world = crowded()
    claim(world, 256)
    assert len({world.state.clusters["a"].nodes[name].leaf for name in nodes(world, "claim")}) == 2


def test_a_short_search_keeps_to_a_domain_that_the_job_is_bound_to():
    racks = [rack(4, block=f"b{at // 8}") for at in range(200)]
    world = RecordedWorld(region(a=racks, tenants=(Tenant("owner", floor={"gpus": 256}), Tenant("guest"))))
    world.submit("sweep", 8, array=800, **DEAF)
    advance(world, 10)
    for at in range(0, 800, 32):
        world.record(CheckpointSaved("a", world.state.jobs[f"sweep-{at}"].attempt.id))
    advance(world, 10)
    _, priced = claim(world, 256, within="block")
    assert max(priced) < 300


def test_a_search_reaches_the_one_domain_that_will_do():
    tenants = (Tenant("owner", floor={"gpus": 256}), Tenant("guest"))
    world = RecordedWorld(region(a=[32] + [NODES] * RACKS, tenants=tenants))
    world.place("wide", 256, **GUEST)
    world.submit("sweep", 8, array=RACKS * NODES, **GUEST)
    advance(world, 10)
    for job in world.state.jobs.values():
        if job.membership.array:
            world.record(CheckpointSaved("a", job.attempt.id))
    advance(world, 10)
    assert claim(world, 256, within="rack")[0] == {"wide"}


def test_a_fruitless_search_waits_for_more_than_arrivals():
    world = RecordedWorld(
        region(a=[2], tenants=(Tenant("rich"), Tenant("poor")), policy=Policy(min_run_s=100))
    )
    for name in ("one", "two"):
        world.place(name, 8, tenant="rich", checkpoint_s=0)
    world.submit("first", 8, tenant="poor")
    with patch.object(region_policy, "by_preempting", wraps=region_policy.by_preempting) as search:
        for at in range(5):
            world.submit(f"later-{at}", 8, tenant="poor")
            advance(world, 10)
    assert not search.called
    advance(world, 100)
    assert world.job("first").runs[0].start_s == 100
    assert (endings(world, "one") + endings(world, "two")).count("preempted") == 1


@pytest.mark.parametrize(("floor", "exclusive_share"), [(43, 0), (40, 0), (43, 0.15)])
def test_a_floor_that_follows_its_gangs_protects_what_a_fresh_count_would(floor, exclusive_share):
    rng = random.Random(1)
    world = RecordedWorld(region(a=[12], tenants=(Tenant("team", floor={"gpus": floor}),)))
    team = world.state.accounts["team"]
    for at in range(200):
        live = sorted(running(world))
        if len(live) < 12:
            elastic = {"min_gpus": 8, "gpus_per_worker": 8} if at % 5 == 0 else {}
            gpus, keys = (
                16 if elastic else rng.choice([1, 4, 8]),
                {"exclusive": rng.random() < exclusive_share},
            )
            world.submit(f"j{at}", gpus, tenant="team", **elastic, **keys)
        elif at % 2:
            world.command(Cancel(ACTOR, rng.choice(live)))
        else:
            world.command(Change(ACTOR, rng.choice(live), JobChange(priority=rng.randrange(3))))
        if rng.random() < 0.6:  # so that changes also gather
            assert world.state.tenancy.protection(team).protected_gpus == Protection(team).protected_gpus


def test_each_job_that_joins_a_floor_is_tested_against_it_only_a_few_times():
    world = RecordedWorld(region(a=[64], tenants=(Tenant("team", floor={"gpus": 256}),)))
    world.submit("too-wide", 264, tenant="team")  # so the floor seems to be used up, and order matters
    with patch.object(floors, "_largest_that_fits", wraps=floors._largest_that_fits) as tests:
        assert world.submit("sweep", 1, tenant="team", array=200).state == "running"
    assert tests.call_count < 200 * 10
