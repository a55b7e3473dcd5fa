"""The round after one that only ends finished jobs does not pass over the queue again."""

from math import inf

import pytest

from spanloom_gateway.core.commands import Schedule
from spanloom_gateway.core.decide import round as rounds
from spanloom_gateway.core.decide.dispatch import decide
from spanloom_schemas.log.decisions import GangReleased, JobSucceeded
from spanloom_schemas.log.observations import HealthChanged
from tests.support.contention import LAST_INPUT_S, Day
from tests.support.regions import RecordedWorld, region
from tests.support.stories import advance


@pytest.fixture
def passes(monkeypatch):
    """The time of each pass over the region's queue."""
    times_s, policy = [], rounds.RegionPolicy
    monkeypatch.setattr(
        rounds, "RegionPolicy", lambda tx, memory: times_s.append(tx.now_s) or policy(tx, memory)
    )
    return times_s


def blocked():
    """`wide` needs all three nodes, and `short` gives one back at 100 s."""
    world = RecordedWorld(region(a=[3]))
    world.place("long", 16, runs_s=1000)
    world.place("short", 8, runs_s=100)
    world.submit("wide", 24)
    return world


def ending_short(world):
    """Returns the events of the round that ends `short`, which are not yet applied."""
    advance(world, 99)
    world.clock.advance_to(100)
    events = decide(world.state, Schedule(), 100, world.memory)
    assert [type(event) for event in events] == [GangReleased, JobSucceeded]
    return events


def test_a_jobs_end_costs_one_pass(passes):
    world = blocked()
    advance(world, 2000)
    assert passes.count(100) == 1
    assert world.job("wide").runs[0].start_s == 1000


def test_a_job_that_arrives_in_the_same_record_gets_its_turn():
    world = blocked()
    for event in ending_short(world):
        world.record(event)
    world.place("small", 8, checkpoint_s=0)


def test_other_events_in_place_of_a_lost_record_get_a_pass(passes):
    world = blocked()
    for _ in ending_short(world):
        world.record(HealthChanged("a", "a0", "healthy", None))
    passes.clear()
    decide(world.state, Schedule(), 100, world.memory)
    assert passes == [100]


def test_a_timer_that_passes_while_the_record_is_written_gets_a_pass(passes):
    world = blocked()
    world.submit("held_back", 16, checkpoint_grace_s=0)
    for event in ending_short(world):
        world.record(event)
    passes.clear()
    decide(world.state, Schedule(), wake_s := world.memory.wake_s, world.memory)
    assert wake_s < inf
    assert passes == [wake_s]


@pytest.mark.parametrize("seed", [35, 44, 53])
def test_contending_tenants_get_the_same_decisions_with_every_pass(monkeypatch, passes, seed):
    def play():
        day = Day(seed)
        day.set_on(world := RecordedWorld(day.region))
        passes.clear()
        world.run_until(LAST_INPUT_S)
        return world.events, len(passes)

    events, fewer = play()
    monkeypatch.setattr(rounds, "_rest_queue", lambda *_: None)
    expected, every = play()
    assert events == expected
    assert fewer < every
