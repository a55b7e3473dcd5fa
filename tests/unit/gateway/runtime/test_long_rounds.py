import asyncio
import os
import random
import signal
from itertools import count
from unittest.mock import patch

import msgspec
import pytest

from spanloom_gateway.core import effort
from spanloom_gateway.core.commands import Cancel, RefusedError, Submit
from spanloom_gateway.core.decide.memory import LeaderMemory
from spanloom_gateway.core.decide.record import next_record
from spanloom_gateway.core.snapshot import save
from spanloom_gateway.runtime.leader.long_rounds import LongRounds
from spanloom_schemas.log.decisions import GangStopped
from spanloom_schemas.spec.region import Policy, Tenant
from spanloom_sim import world as simulator
from tests.support.fabrics import HEAVY_GRADIENTS, with_network
from tests.support.invariants import check
from tests.support.regions import ACTOR, RecordedWorld, hall, job, region
from tests.support.stories import advance

TENANTS = (Tenant("owner", floor={"gpus": 32}), Tenant("one"), Tenant("two"))


def decide(rounds, world, commands=(), **options):
    def work(taken):
        return next_record(world.state, world.memory, taken, 0, fits=None, **options)

    return rounds.begin(world.state, world.memory, work, [(command, None) for command in commands])


def full_world_with_a_claim():
    world = RecordedWorld(region(a=[4], tenants=TENANTS))
    world.submit("sweep", 1, array=32, tenant="one", checkpoint_s=5)
    world.command(Submit(ACTOR, "claim", job("claim", 32, tenant="owner")))
    return world, LongRounds()


def play(seed):
    rng, world = (
        random.Random(seed),
        RecordedWorld(region(a=[4, 4], tenants=TENANTS, policy=Policy(min_run_s=20))),
    )
    for number in range(14):
        keys = rng.choice([{"checkpoint_s": 5}, {}, {"array": 3, "checkpoint_s": 5}])
        world.submit(f"j{number}", rng.choice([4, 8, 16, 32]), tenant=rng.choice(TENANTS).name, **keys)
        advance(world, rng.choice([0, 30]))
    return world


@pytest.mark.parametrize("seed", [1, 2])
def test_forks_decide_and_remember_just_what_the_gateway_would(seed, monkeypatch):
    inline, rng, forks = play(seed), random.Random(seed), []

    def in_forks(state, memory, commands, now_s, **options):
        monkeypatch.setattr(effort, "MAX_INLINE_STEPS", rng.randrange(4))
        rounds, before = LongRounds(), msgspec.json.encode(save(state))
        proposal = rounds.begin(
            state, memory, lambda taken: next_record(state, memory, taken, now_s, **options), commands
        )
        if proposal is None:
            check(state)
            assert msgspec.json.encode(save(state)) == before
            forks.append(proposal := asyncio.run(rounds.finish(state, memory)))
            assert all(bucket.jobs[0] is state.jobs[bucket.jobs[0].id] for bucket in remembered(memory))
        return proposal

    def remembered(memory):
        return [bucket for bucket, _ in memory.no_victims if getattr(bucket, "jobs", None)]

    monkeypatch.setattr(simulator, "next_record", in_forks)
    forked = play(seed)
    assert forked.events == inline.events
    assert len(remembered(forked.memory)) == len(remembered(inline.memory))
    assert any(isinstance(event, GangStopped) for proposal in forks for event in proposal.events)


def test_a_short_round_needs_no_fork():
    world, rounds = full_world_with_a_claim()
    assert len(decide(rounds, world).events) == 33


def test_a_round_that_prices_many_victims_goes_to_a_fork(monkeypatch):
    world, rounds = full_world_with_a_claim()
    monkeypatch.setattr(effort, "MAX_INLINE_STEPS", 31)
    assert decide(rounds, world) is None
    assert len(asyncio.run(rounds.finish(world.state, world.memory)).events) == 33


def test_a_fork_answers_only_the_commands_that_the_gateway_took(monkeypatch):
    world, rounds = full_world_with_a_claim()
    monkeypatch.setattr(effort, "MAX_INLINE_STEPS", 0)
    assert decide(rounds, world, [Cancel(ACTOR, "nothing"), Cancel(ACTOR, "sweep")]) is None
    (outcome,) = asyncio.run(rounds.finish(world.state, world.memory)).outcomes
    assert (type(outcome), outcome.reason.code) == (RefusedError, "not_found")


def test_a_round_whose_fork_is_killed_is_decided_by_the_gateway(monkeypatch):
    world, rounds = full_world_with_a_claim()
    monkeypatch.setattr(effort, "MAX_INLINE_STEPS", 0)
    assert decide(rounds, world, search=lambda *_: os.kill(os.getpid(), signal.SIGKILL)) is None
    assert not asyncio.run(rounds.finish(world.state, world.memory)).events
    assert len(decide(rounds, world).events) == 33


def test_a_gateway_that_cannot_fork_decides_by_itself(monkeypatch):
    world, rounds = full_world_with_a_claim()
    monkeypatch.setattr(effort, "MAX_INLINE_STEPS", 0)
    with patch("os.fork", side_effect=OSError("no memory")):
        assert len(decide(rounds, world).events) == 33


@pytest.mark.parametrize(
    "network", [{"oversubscription": {"rack": 4}}, {"torus": {"shape": [4, 4], "link_gbps": 100}}]
)
def test_a_round_may_be_abandoned_at_any_step_on_a_loaded_network(network, monkeypatch):
    def busy_world():
        world = RecordedWorld(region(a=with_network(hall("a", 4, 4, 4, 4), **network), tenants=TENANTS))
        world.submit("old", 40, array=2, tenant="one", checkpoint_s=5, model=HEAVY_GRADIENTS)
        keys = {"model": HEAVY_GRADIENTS, "parallelism": {"tensor": 8, "pipeline": 2}}
        world.command(Submit(ACTOR, "first", job("first", 32, tenant="two", priority=1, **keys)))
        world.command(Submit(ACTOR, "claim", job("claim", 32, tenant="owner", **keys)))
        return world

    def events(world):
        return next_record(world.state, LeaderMemory(), [], 0, fits=None).events

    expected = events(busy_world())
    for steps in count():
        world = busy_world()
        monkeypatch.setattr(effort, "MAX_INLINE_STEPS", steps)
        try:
            with effort.Limit():
                events(world)
            break
        except effort.TooLong:
            assert events(world) == expected
            check(world.state)
    assert steps > 10
