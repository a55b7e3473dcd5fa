"""Slices that are resized, evicted, suspended and broken at random, while jobs come and go in them."""

import random
from contextlib import suppress
from functools import partial

import msgspec
import pytest

from spanloom_gateway.core.commands import Cancel, Change, Drain, RefusedError, Submit
from spanloom_gateway.core.snapshot import restore, save
from spanloom_gateway.core.state.slices import slice_of
from spanloom_schemas.log.observations import HealthChanged, PartRefused
from spanloom_schemas.log.saved_state import SavedState
from spanloom_schemas.spec.job import JobChange
from spanloom_schemas.spec.region import Policy, Tenant
from tests.support.invariants import check, fingerprint
from tests.support.regions import ACTOR, RecordedWorld, entry, region

TENANTS = (Tenant("x", floor={"gpus": 24}), Tenant("y", floor={"gpus": 8}), Tenant("z"))
NODES = ["a0-0", "a0-1", "a1-0", "a1-1", "b0-0", "b0-1", "b0-2"]


class CheckedWorld(RecordedWorld):
    def command(self, command):
        with suppress(RefusedError):
            if super().command(command):
                check(self.state)
                return True
        return False

    def arrive(self, name, gpus, **keys):
        arrival = entry(name, gpus, **keys)
        self.workload.add(name, arrival)
        self.command(Submit(ACTOR, name, arrival.job))

    def compare_with_snapshot(self):
        saved = msgspec.json.decode(msgspec.json.encode(save(self.state)), type=SavedState)
        assert fingerprint(restore(saved)) == fingerprint(self.state)


def schedule_random_day(world, rng):
    def sometime(action, *arguments, **keys):
        world.clock.at(rng.randrange(400), partial(action, *arguments, **keys))

    for name in ("s0", "s1", "s2", "s3"):
        tenant, gpus = rng.choice("xyz"), rng.randint(1, 36)
        limits = {"min_gpus": rng.choice([None, 1]), "idle_timeout_s": 200, "lifetime_s": 5000}
        world.arrive(name, gpus, kind="slice", tenant=tenant, within=rng.choice([None, "region"]), **limits)
        for number in range(10):
            timing = {"runs_s": rng.randrange(200), "checkpoint_s": rng.choice([None, 0, 9])}
            keys = {"priority": rng.randrange(2), "array": rng.choice([None, None, 3])}
            sometime(
                world.arrive,
                f"{name}j{number}",
                rng.randint(1, 9),
                slice=name,
                tenant=tenant,
                **timing,
                **keys,
            )
        for _ in range(4):
            sometime(world.command, Change(ACTOR, name, JobChange(gpus=rng.randint(1, 40))))
    for number in range(10):
        timing = {"runs_s": rng.randrange(100), "checkpoint_s": rng.choice([None, 5])}
        sometime(world.arrive, f"o{number}", rng.choice([1, 4, 8, 16]), tenant=rng.choice("xyz"), **timing)
    for node in rng.sample(NODES, 3):
        sometime(
            world.record, HealthChanged(node[0], node, rng.choice(["down", "faulty"]), rng.choice([None, 2]))
        )
        world.clock.at(400, partial(world.record, HealthChanged(node[0], node, "healthy")))
    sometime(world.command, Drain(ACTOR, "a", True, nodes=(rng.choice(NODES[:4]),)))
    sometime(world.command, Change(ACTOR, "s1", JobChange(suspended=True)))
    sometime(world.command, Cancel(ACTOR, "s2"))
    world.clock.at(400, partial(world.command, Drain(ACTOR, "a", False)))
    world.clock.at(400, partial(world.command, Change(ACTOR, "s1", JobChange(suspended=False))))
    for _ in range(6):
        sometime(world.compare_with_snapshot)


@pytest.mark.parametrize("seed", range(10))
def test_no_job_leaves_its_slice_and_everything_ends(seed):
    world = CheckedWorld(region({"ab": 400}, a=[2, 2], b=[3], tenants=TENANTS, policy=Policy(min_run_s=30)))
    schedule_random_day(world, random.Random(seed))
    world.run_until(10**6)
    assert not any(isinstance(event, PartRefused) for event in world.events)
    assert not world.state.attempts
    assert all(job.outcome for job in world.state.jobs.by_age)
    assert any(job.runs for job in world.state.jobs.by_age if slice_of(job))
