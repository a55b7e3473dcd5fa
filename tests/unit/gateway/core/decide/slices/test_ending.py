"""A slice that ends with more jobs than one event may cancel."""

from unittest.mock import patch

import pytest
from msgspec.structs import replace

from spanloom_gateway.core.commands import Cancel, Schedule, Submit
from spanloom_gateway.core.decide.memory import LeaderMemory
from spanloom_gateway.core.evolve import slices
from spanloom_gateway.core.queries.explain import why
from spanloom_gateway.core.snapshot import restore, save
from spanloom_schemas.log.decisions import GangPlaced, SliceJobsCancelled
from tests.support.invariants import check
from tests.support.regions import ACTOR, RecordedWorld, job, region


def crowded_slice(**keys):
    world = RecordedWorld(region(a=[1]))
    world.submit("team", 8, kind="slice", **keys)
    for name, copies in (("few", 4), ("many", 700), ("more", 700)):
        world.submit(name, 1, slice="team", array=copies)
    world.events.clear()
    return world


def outcomes(world):
    return {(each.outcome, each.reason.code) for each in world.state.jobs.values() if each.id != "team"}


@pytest.mark.parametrize("expires", [False, True])
def test_the_running_jobs_end_at_once_and_the_waiting_ones_over_some_rounds(expires):
    world = crowded_slice(lifetime_s=60)
    if expires:
        world.clock.advance_to(60)
    world.command(Schedule() if expires else Cancel(ACTOR, "team"))
    check(world.state)
    assert [world.state.jobs[name].outcome for name in ("few", "many-3", "many-4")] == ["cancelled"] * 2 + [
        None
    ]
    waiting = why(world.state, "many-4").job
    assert (waiting.state, waiting.reason.code) == ("queued", "slice_ended")
    world.run_until(3600)
    check(world.state)
    assert outcomes(world) == {("cancelled", "slice_ended")}
    assert sum(isinstance(event, SliceJobsCancelled) for event in world.events) == 3
    assert not any(isinstance(event, GangPlaced) for event in world.events)


def test_a_snapshot_resumes_the_cancelling_and_memory_stays_bounded():
    world = crowded_slice()
    world.command(Cancel(ACTOR, "team"))
    world.state, world.memory = restore(save(world.state), max_finished_jobs=10), LeaderMemory()
    world.run_until(0)
    assert len(world.state.jobs) < 512
    assert outcomes(world) == {("cancelled", "slice_ended")}
    world.command(Submit(ACTOR, "next", job("next", 1)))
    check(restore(save(world.state)))


def test_a_log_of_format_1_cancels_them_all_with_the_slice():
    world = crowded_slice()
    world.state.log = replace(world.state.log, format=1)
    world.command(Cancel(ACTOR, "team"))
    assert outcomes(world) == {("cancelled", "slice_ended")}


def test_the_work_of_ending_a_slice_does_not_grow_with_the_square_of_its_running_jobs():
    def passes_over_its_jobs(jobs):
        world = RecordedWorld(region(a=[8]))
        world.submit("lab", 64, kind="slice")
        world.submit("sweep", 1, slice="lab", array=jobs)
        with patch.object(slices, "mark_displaced", wraps=slices.mark_displaced) as marking:
            world.command(Cancel(ACTOR, "lab"))
            world.run_until(world.clock.now_s)
        assert not world.state.attempts
        return sum(call.args[1].id == "lab" for call in marking.call_args_list)

    assert passes_over_its_jobs(64) == passes_over_its_jobs(2)
