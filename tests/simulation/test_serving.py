"""Services through random days, and through the example week."""

import random
from contextlib import suppress

import msgspec
import pytest
from msgspec.structs import replace

from spanloom.files.scenario import load_scenario
from spanloom_gateway.core.commands import Cancel, RefusedError
from spanloom_gateway.core.evolve.dispatch import evolve
from spanloom_gateway.core.queries.jobs import job_page
from spanloom_gateway.core.snapshot import restore, save
from spanloom_schemas.log.decisions import GangPlaced
from spanloom_schemas.log.observations import HealthChanged, PartRefused
from spanloom_schemas.log.saved_state import SavedState
from spanloom_schemas.spec.region import CLASSES, Policy, Tenant
from tests.benchmarks.serving_week import WEEK, fixed_split, measure
from tests.support.invariants import fingerprint
from tests.support.placement_rules import check_placement
from tests.support.random_regions import random_health, random_job, random_region
from tests.support.regions import ACTOR
from tests.support.services import ServingWorld, replicas_in


def disturb(rng, world, where, step):
    match rng.randrange(7):
        case 0 | 1:
            world.change(replicas=rng.randrange(12))
        case 2:
            world.change(command=[rng.choice("abc")])
        case 3:
            fault = random_health(rng, where)
            world.record(fault)
            mended = HealthChanged(fault.cluster, fault.node, "healthy")
            world.clock.at(world.clock.now_s + 100, lambda: world.record(mended))
        case 4:
            world.command(Cancel(ACTOR, rng.choice(world.state.jobs.by_age[1:]).id))
        case _:
            keys = rng.choice([{"min_gpus": 8}, {"array": 4}]) | {"runs_s": 300, "checkpoint_s": 5}
            world.submit(f"j{step}", rng.choice([2, 8, 32]), tenant=rng.choice(["train", "serve"]), **keys)
    world.wait(rng.choice([0, 3, 30, 100]))


@pytest.mark.parametrize("seed", range(10))
def test_a_service_ends_up_as_it_was_asked_to_be_and_a_snapshot_and_the_tail_agree(seed):
    rng = random.Random(seed)
    where = random_region(rng)
    tenants = (Tenant("train", floor={"gpus": 8}), Tenant("serve", 1, {"gpus": 8}, classes=CLASSES))
    where = replace(where, config=replace(where.config, tenants=tenants, policy=Policy(min_run_s=20)))
    world = ServingWorld(where)
    own = {"tenant": "serve", "class": rng.choice(CLASSES), "command": ["a"], "ports": {"http": 80}}
    while "chat" not in world.state.jobs:
        shape = msgspec.to_builtins(random_job(rng, "chat", where))
        keys = {key: value for key, value in shape.items() if key not in ("name", "min_gpus", "sizes")}
        with suppress(RefusedError):
            world.serve(3, **keys | own)
    for step in range(30):
        if step == 15:
            saved, tail_at = msgspec.json.encode(save(world.state)), len(world.events)
        with suppress(RefusedError):
            disturb(rng, world, where, step)
    world.change(replicas=1, command=["last"], rollout={"unavailable": 1})
    world.wait(10**5)
    assert [(each.state, world.state.jobs[each.id].spec.command) for each in replicas_in(world.state)] == [
        ("running", ("last",))
    ]
    for event in world.events:
        assert not isinstance(event, PartRefused), "an edge was asked for GPUs that were not free"
        if isinstance(event, GangPlaced) and (job := world.state.jobs[event.attempt.job]).membership.replica:
            check_placement(where, job.spec, event.placement)
    resumed = restore(msgspec.json.decode(saved, type=SavedState))
    for event in world.events[tail_at:]:
        evolve(resumed, event)
    assert fingerprint(resumed) == fingerprint(world.state)
    assert job_page(resumed, limit=1000) == job_page(world.state, limit=1000)


def test_the_example_week_restarts_training_four_times_a_day_and_beats_a_fixed_split():
    scenario = load_scenario(WEEK)
    shared, split = measure(scenario), measure(fixed_split(scenario))
    assert (shared.max_restarts, shared.longest_wait_s) == (4, 0)
    assert (round(shared.useful, 3), round(split.useful, 3)) == (0.940, 0.811)
