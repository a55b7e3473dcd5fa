"""Random jobs and faults, played through the gateway's and the edges' cores together."""

import os
import random
import subprocess
import sys
from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from spanloom_gateway.core import snapshot
from spanloom_gateway.core.commands import AddEntry, Cancel, CancelEntry, Change, RefusedError
from spanloom_gateway.core.evolve.dispatch import evolve
from spanloom_gateway.core.queries.jobs import job_page
from spanloom_gateway.core.state.region import RegionState
from spanloom_schemas.log.decisions import EntryBegan, GangAborted, GangPlaced
from spanloom_schemas.log.observations import HealthChanged, PartRefused
from spanloom_schemas.spec.calendar import EntrySpec, Maintenance, TenantGpus
from spanloom_schemas.spec.job import JobChange
from spanloom_schemas.spec.region import Tenant
from spanloom_schemas.spec.scenario import Scenario, ScenarioEvent, ScenarioJob
from spanloom_sim.simulate import ScenarioPlayer
from tests.support.invariants import check, fingerprint
from tests.support.placement_rules import check_placement
from tests.support.random_regions import random_health, random_job, random_network, random_region
from tests.support.regions import ACTOR, RecordedWorld, job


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


def play_planned_day(seed):
    """Two tenants' jobs wait for each other and change their limits, among bookings and maintenance."""
    rng, tenants = random.Random(seed), ("lab", "guest")
    where = random_region(rng, tenants=tuple(map(Tenant, tenants)))
    entries = []
    for number in range(30):
        tenant, saves = tenants[number % 2], rng.random() < 0.6
        earlier = [each.job.name for each in entries if each.job.tenant == tenant]
        keys = {"tenant": tenant, "time_limit_s": rng.choice([None, 2000]), "checkpoint_on_request": saves}
        keys["after"] = rng.sample(earlier, min(len(earlier), rng.choice([0, 0, 1, 2])))
        spec = job(f"j{number}", rng.choice([1, 2, 4, 8]), array=rng.choice([None, None, 3]), **keys)
        entries.append(ScenarioJob(spec, number * 100, rng.randrange(3000), 5 if saves else None))
    world = RecordedWorld(where)
    player = ScenarioPlayer(world, Scenario(where, 10**6, tuple(entries)))

    def ask(command):
        with suppress(RefusedError):
            world.command(command)

    for number in range(6):
        at_s, fault, name = rng.randrange(3000), random_health(rng, where), f"j{rng.randrange(30)}"
        from_s = at_s + rng.randrange(3000)
        what = rng.choice(
            [
                {"booking": TenantGpus(rng.choice(tenants), rng.choice([4, 8, 16]))},
                {"maintenance": Maintenance(fault.cluster, (fault.node,))},
            ]
        )
        entry = EntrySpec(f"e{number}", from_s, from_s + 2000, stop_unsaved=rng.random() < 0.5, **what)
        change = Change(ACTOR, name, JobChange(time_limit_s=rng.choice([0, 500, 4000])))
        other = rng.choice([change, change, Cancel(ACTOR, name), CancelEntry(ACTOR, entry.name)])
        world.clock.at(at_s, partial(ask, AddEntry(ACTOR, entry)))
        world.clock.at(rng.randrange(5000), partial(ask, other))
        world.clock.at(rng.randrange(5000), partial(world.record, fault))
        world.clock.at(5000, partial(world.record, HealthChanged(fault.cluster, fault.node, "healthy")))
    world.run_until(rng.randrange(1000, 4000))
    assert fingerprint(snapshot.restore(snapshot.save(world.state))) == fingerprint(world.state)
    world.run_until(10**6)
    return where, world, player.records()


def digest_of_some_days():
    days = [*map(play_day, range(8)), *map(play_planned_day, range(2))]
    return sha256(msgspec.json.encode([world.events for _, world, _ in days])).hexdigest()


@pytest.mark.parametrize("seed", range(8))
def test_jobs_keep_to_their_dependencies_and_to_the_calendar(seed):
    _, world, records = play_planned_day(seed)
    assert {record.state for record in records} <= {"succeeded", "failed", "cancelled", "rejected"}
    assert not any((world.state.attempts, world.state.calendar, world.state.jobs.dependants))
    assert {EntryBegan, GangPlaced} <= set(map(type, world.events))
    replayed = RegionState()
    for event in world.events:
        evolve(replayed, event)
        if isinstance(event, GangPlaced):
            gang = replayed.attempts[event.attempt]
            assert all(replayed.jobs[name].outcome == "succeeded" for name in gang.job.spec.after)
            assert not any(node.in_maintenance for node in gang.footprint.all_nodes())
            check(replayed)
    assert fingerprint(replayed) == fingerprint(world.state)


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
