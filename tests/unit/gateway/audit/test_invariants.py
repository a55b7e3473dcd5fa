"""`audit verify` on logs whose hashes are sound, but whose decisions may not be."""

import pytest
from msgspec.structs import replace

from spanloom_gateway.audit.verify import verify
from spanloom_gateway.core.commands import Schedule, Submit
from spanloom_gateway.core.decide.dispatch import decide
from spanloom_gateway.fold.replay import Replay
from spanloom_schemas.log.chain import BrokenLogError
from spanloom_schemas.log.decisions import GangCommitted, GangPlaced, JobSucceeded
from spanloom_schemas.log.gang import AttemptId, SpineHold
from spanloom_schemas.log.observations import SpineReported
from spanloom_schemas.spec.hardware import SpineLink
from spanloom_schemas.spec.region import Tenant
from tests.simulation.test_random_days import play_day
from tests.support.log_builder import submitted
from tests.support.played_log import PlayedLog
from tests.support.regions import ACTOR, job, region
from tests.support.scripted import ScriptedCore


@pytest.mark.parametrize("seed", range(12))
def test_what_the_scheduler_decides_passes(seed):
    log = PlayedLog(play_day(seed)[1].events)
    assert verify(log.export()) == log.chain.head


def test_a_replay_keeps_nothing_of_attempts_that_are_over():
    replay = Replay(iter(PlayedLog(play_day(0)[1].events).entries))
    assert any(isinstance(event, GangPlaced) for event in list(replay.applied()))
    assert (replay.state.attempts, replay.state.attempts.changed) == ({}, {})


def running(**keys):
    """Job `first` on one of two nodes, its placement, and the same on the other node."""
    core = ScriptedCore(region(a=[2], **keys))
    core.run("first", 8)
    taken = core.attempt("first").placement
    (part,) = taken.parts
    free = replace(taken, parts=[replace(part, nodes=list({"a0-0", "a0-1"} - set(part.nodes)))])
    return PlayedLog(core.events), taken, free


def check_last_record_fails(log, cause):
    with pytest.raises(BrokenLogError, match=f"record {len(log.entries)}: .*{cause}"):
        verify(log.export())


@pytest.mark.parametrize("hold_by_s", [30, None], ids=["held", "claimed"])
def test_a_gpu_booked_twice_is_caught(hold_by_s):
    log, taken, _ = running()
    log.decide(submitted("second"), GangPlaced(1, AttemptId("second", 1, 1), taken, hold_by_s))
    check_last_record_fails(log, "books GPU 0 of a0-. in a for job second, but job first has it")


def test_two_live_runs_are_caught():
    log, _, free = running()
    again = AttemptId("first", 1, 2)
    log.decide(GangPlaced(1, again, free, 30), GangCommitted(1, again, 60))
    check_last_record_fails(log, "job first starts attempt 2 while attempt 1 runs")


def test_a_passed_ceiling_is_caught():
    log, _, free = running(tenants=(Tenant("default", ceiling={"gpus": 12}),))
    log.decide(submitted("second"), GangPlaced(1, AttemptId("second", 1, 1), free, 30))
    check_last_record_fails(log, "brings tenant default to 16 gpus, above its ceiling of 12")


def test_a_decision_on_a_job_that_was_never_submitted_is_caught():
    log, _, _ = running()
    log.decide(JobSucceeded(1, "ghost"))
    check_last_record_fails(log, "ghost")


def spanning():
    """A log, and the placement across its link that comes next."""
    core = ScriptedCore(region({"ab": 400}, a=[1], b=[1]))
    core.ask(Submit(ACTOR, "wide", job("wide", 16)))
    (placed,) = decide(core.state, Schedule(), 0)
    return PlayedLog(core.events), placed


def test_an_overbooked_link_is_caught():
    log, placed = spanning()
    log.decide(replace(placed, placement=replace(placed.placement, spine=(SpineHold(("a", "b"), 401),))))
    check_last_record_fails(log, "between a and b to 401 Gb/s, but it carries 400")


def test_a_link_that_shrank_counts_only_once_the_writer_must_have_known():
    shrunk = SpineReported("a", (SpineLink("b", 400, working_gbps=1),))
    log, placed = spanning()
    log.add(shrunk).decide(placed, read=len(log.entries) - 1)
    assert verify(log.export()) == log.chain.head
    log, placed = spanning()
    log.add(shrunk, submitted("later")).decide(placed)
    check_last_record_fails(log, "but it carries 1$")
