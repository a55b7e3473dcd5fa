"""Random jobs and faults, played through the gateway's and the edges' cores together."""

import os
import random
import subprocess
import sys
from functools import partial
from hashlib import sha256
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from spanloom_gateway.core.evolve.dispatch import evolve
from spanloom_gateway.core.queries.jobs import job_page
from spanloom_gateway.core.state.region import RegionState
from spanloom_schemas.log.decisions import GangAborted, GangPlaced
from spanloom_schemas.log.observations import HealthChanged, PartRefused
from spanloom_schemas.spec.scenario import Scenario, ScenarioEvent, ScenarioJob
from spanloom_sim.simulate import ScenarioPlayer
from tests.support.invariants import check, fingerprint
from tests.support.placement_rules import check_placement
from tests.support.random_regions import random_health, random_job, random_network, random_region
from tests.support.regions import RecordedWorld


def play_day(seed):
    """Every fault is mended in the end, so every job that was taken must end."""
    rng = random.Random(seed)
    where = random_region(rng)
    if seed % 2:
        hardware = {
            name: replace(own, inventory=random_network(rng, own.inventory))
            for name, own in where.hardware.items()
        }
        where = replace(where, hardware=hardware)
    entries = tuple(
        ScenarioJob(
            random_job(rng, f"j{number}", where, time_limit_s=rng.choice([None, 100])),
            at_s=rng.randrange(300),
            runs_s=rng.randrange(300),
            checkpoint_s=rng.choice([None, 5]),
        )
        for number in range(50)
    )
    cancels = tuple(ScenarioEvent(rng.randrange(500), cancel=f"j{number}") for number in range(5))
    world = RecordedWorld(where)
    player = ScenarioPlayer(world, Scenario(where, 10**6, entries, cancels))
    for _ in range(10):
        fault = random_health(rng, where)
        world.clock.at(rng.randrange(500), partial(world.record, fault))
        world.clock.at(500, partial(world.record, HealthChanged(fault.cluster, fault.node, "healthy")))
    world.run_until(10**6)
    return where, world, player.records()


def digest_of_some_days():
    return sha256(msgspec.json.encode([play_day(seed)[1].events for seed in range(8)])).hexdigest()


@pytest.mark.parametrize("seed", range(12))
def test_every_job_ends_and_the_log_alone_gives_the_same_records(seed):
    where, world, records = play_day(seed)
    assert {record.state for record in records} <= {"succeeded", "failed", "cancelled", "rejected"}
    assert not world.state.attempts
    replayed = RegionState()
    for event in world.events:
        assert not isinstance(event, PartRefused), "an edge was asked for GPUs that were not free"
        evolve(replayed, event)
        if isinstance(event, GangPlaced):
            check_placement(where, replayed.jobs[event.attempt.job].spec, event.placement)
        if isinstance(event, GangPlaced | GangAborted):
            check(replayed)
    assert fingerprint(replayed) == fingerprint(world.state)
    assert job_page(replayed, limit=100) == job_page(world.state, limit=100)


def test_the_log_does_not_depend_on_the_hash_seed():
    code = "from tests.simulation.test_random_days import *; print(digest_of_some_days())"
    digests = {
        subprocess.check_output(
            [sys.executable, "-c", code],
            env=os.environ | {"PYTHONHASHSEED": seed},
            cwd=Path(__file__).parents[2],
            text=True,
            timeout=100,
        ).strip()
        for seed in ("1", "2")
    }
    assert digests == {digest_of_some_days()}
