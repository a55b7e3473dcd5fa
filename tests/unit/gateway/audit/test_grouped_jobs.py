"""The audit of a slice with an array in it, beside a service."""

import gc
import re

import pytest
from msgspec.structs import replace

from spanloom.whatif import compare
from spanloom_gateway.audit.reports import gpu_allocations
from spanloom_gateway.audit.seekable_replay import SeekableReplay
from spanloom_gateway.audit.story import moment_of, stories
from spanloom_gateway.audit.usage import usage
from spanloom_gateway.audit.verify import Invariants, verify
from spanloom_gateway.audit.workload import workload_of
from spanloom_gateway.core.commands import Cancel, Change
from spanloom_gateway.core.evolve.dispatch import evolve
from spanloom_gateway.core.queries.jobs import job_page
from spanloom_gateway.core.state.job import Phase
from spanloom_gateway.core.state.slices import Slice
from spanloom_gateway.fold.fold import Fold
from spanloom_gateway.fold.replay import Replay, read_whole_log
from spanloom_schemas.log.chain import BrokenLogError
from spanloom_schemas.log.decisions import GangPlaced
from spanloom_schemas.log.fabric import Circuit, CircuitsChanged, PartitionSet
from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.log.observations import HealthChanged, PartEnded
from spanloom_schemas.spec.job import ClusterOverride, JobChange
from tests.support.played_log import PlayedLog
from tests.support.regions import ACTOR, RecordedWorld, region
from tests.support.scripted import ScriptedCore

HOUR_S = 3600


def at(world, hours, command):
    world.clock.at(hours * HOUR_S, lambda: world.command(command))
    world.run_until(hours * HOUR_S)


@pytest.fixture(scope="module")
def lines():
    """The slice has 8 GPUs for two hours and 4 for one. The service has 2 for two hours and 4 for one."""
    world = RecordedWorld(region(a=[2]))
    world.submit("team", 8, kind="slice")
    world.submit("sweep", 4, slice="team", array=3, runs_s=HOUR_S / 2)
    world.submit("endless", 2, slice="team")
    world.submit("chat", 2, kind="service", replicas=1)
    at(world, 2, Change(ACTOR, "team", JobChange(gpus=4)))
    at(world, 2, Change(ACTOR, "chat", JobChange(replicas=2)))
    for name in ("team", "chat"):
        at(world, 3, Cancel(ACTOR, name))
    return PlayedLog(world.events).export()


def test_a_job_in_a_slice_is_no_double_booking_and_is_not_charged_again(lines):
    verify(lines)
    assert [row.gpu_hours for row in usage(lines, 0, None, 0).rows] == [8 * 2 + 4 + 2 * 2 + 4]


def test_a_gpu_is_held_by_the_slice_and_by_the_job_in_it(lines):
    (worker,) = stories(lines, "sweep-0")[0].job.runs[0].workers
    held = gpu_allocations(lines, worker.node, worker.gpus[0], None)
    assert [(use.job, use.slice) for use in held if use.covers(None, 60)] == [
        ("team", None),
        ("sweep-0", "team"),
    ]


@pytest.mark.parametrize(
    ("job", "first", "ending"),
    [
        ("sweep-2", "an array of 3 jobs of 4 GPUs in slice team", "succeeded"),
        ("endless", "2 GPUs in slice team", "cancelled: its slice has ended"),
        ("chat-1", "the service gains a replica of revision 1", "cancelled: its service has ended"),
    ],
)
def test_a_job_that_begins_or_ends_with_another_has_its_story(lines, job, first, ending):
    (story,) = stories(lines, job)
    assert first in story.moments[0].text
    assert ending in [moment.text for moment in story.moments]


def test_the_console_tells_each_story_as_the_audit_does(lines):
    chronicle, entries = SeekableReplay(1000), list(read_whole_log(lines))
    chronicle.go_to(len(entries), lambda after: iter(entries[after:]))
    for job in ("sweep", "endless", "chat-1"):
        state = chronicle.fold.state
        moments = [moment_of(state, state.job(job), entry) for entry in chronicle.stories[job]]
        assert moments == stories(lines, job)[0].moments


def test_a_change_to_an_array_is_in_the_story_of_each_of_its_jobs():
    world = RecordedWorld(region(a=[1]))
    world.submit("sweep", 8, array=2)
    at(world, 1, Change("mia", "sweep", JobChange(suspended=True)))
    (story,) = stories(PlayedLog(world.events).export(), "sweep-1")
    assert (story.moments[-1].by, story.moments[-1].text) == ("mia", "suspended")


def test_verify_lets_go_of_slices_that_have_ended():
    world = RecordedWorld(region(a=[4]))
    for number in range(100):
        world.submit(f"team{number}", 32, kind="slice")
        world.submit(f"job{number}", 32, slice=f"team{number}")
        at(world, number + 1, Cancel(ACTOR, f"team{number}"))
    replay = Replay(iter(PlayedLog(world.events).entries), max_finished_jobs=2)
    invariants = Invariants(replay.fold)
    assert not any(map(invariants.breach_by, replay.applied()))
    gc.collect()
    slices = [item for item in gc.get_objects() if isinstance(item, Slice)]
    assert sum(item.pool.live.silent is replay.state.silent for item in slices) < 25


def test_whatif_gives_an_array_the_time_of_its_jobs_that_were_not_cut_short():
    world = RecordedWorld(region(a=[1]))
    world.submit("sweep", 8, array=3, runs_s=HOUR_S)
    at(world, 1.1, Cancel(ACTOR, "sweep"))
    comparison = compare(workload_of(PlayedLog(world.events).export()), None, None)
    assert comparison.baseline == comparison.recorded
    assert (comparison.recorded.total.jobs, comparison.recorded.total.started) == (3, 2)


@pytest.mark.parametrize("redact", [False, True])
def test_whatif_scales_a_service_when_its_schedule_did(redact):
    world = RecordedWorld(region(a=[1]))
    world.clock.at(8 * HOUR_S, lambda: None)
    world.run_until(8 * HOUR_S)
    windows = [{"start": "09:00", "end": "11:00", "replicas": 3}]
    program = {"command": ["serve"], "ports": {"http": 80}}
    world.submit("chat", 1, kind="service", schedule={"windows": windows}, **program)
    at(world, 12, Cancel(ACTOR, "chat"))
    comparison = compare(workload_of(PlayedLog(world.events).export(redact=redact)), None, None)
    assert comparison.baseline == comparison.recorded
    assert comparison.recorded.total.started == 3


def test_a_redacted_export_has_nothing_private_of_a_services_update():
    world = RecordedWorld(region(a=[1]))
    world.submit("chat", 1, kind="service", command=["private-0"], env={"PRIVATE_1": "private-2"})
    elsewhere = {"a": ClusterOverride(env={"A": "private-3"})}
    change = JobChange(command=("private-4",), env={"B": "private-5"}, template={"spec": "private-6"})
    at(world, 1, Change(ACTOR, "chat", replace(change, per_cluster=elsewhere)))
    at(world, 2, Cancel(ACTOR, "chat"))
    log = PlayedLog(world.events)
    whole, redacted = log.export(), log.export(redact=True)
    found = [set(re.findall(rb"(?i)private[-_]\d", b"".join(export))) for export in (whole, redacted)]
    assert list(map(len, found)) == [7, 0]
    assert verify(redacted) == verify(whole)
    assert stories(redacted, "chat-1") == stories(whole, "chat-1")


def test_whatif_plays_slices_arrays_and_services_as_they_went(lines):
    comparison = compare(workload_of(lines), None, None)
    assert comparison.baseline == comparison.recorded
    assert comparison.recorded.total.gpu_hours == 28


def test_a_job_that_is_placed_outside_its_slice_or_on_its_neighbour_fails_the_audit():
    core = ScriptedCore(region(a=[2]))
    core.run("team", 8, kind="slice")
    core.run("inside", 8, slice="team")
    core.submit("waiting", 8, slice="team")
    taken = core.attempt("inside").placement
    (part,) = taken.parts
    outside = replace(taken, parts=[replace(part, nodes=list({"a0-0", "a0-1"} - set(part.nodes)))])
    for placement, cause in ((outside, "its slice, job team, does not hold"), (taken, "job inside has it")):
        log = PlayedLog(core.events).add(GangPlaced(1, AttemptId("waiting", 1, 1), placement, 30))
        with pytest.raises(BrokenLogError, match=cause):
            verify(log.export())


@pytest.mark.parametrize(
    ("events", "cause"),
    [
        (
            [CircuitsChanged(1, 1, (Circuit("ocs", ("a", "b"), (0, 0)), Circuit("ocs", ("a", "c"), (0, 0))))],
            "port 0 of a on switch ocs is in two circuits",
        ),
        ([PartitionSet(1, 1, "s", 256, ()), PartitionSet(1, 2, "t", 256, ())], "partition key 0x0100"),
    ],
)
def test_a_port_or_a_key_that_is_used_twice_fails_the_audit(events, cause):
    log = PlayedLog(ScriptedCore(region(a=[1])).events).add(*events)
    with pytest.raises(BrokenLogError, match=cause):
        verify(log.export())


def test_a_snapshot_gives_the_same_jobs_when_arrays_and_slices_are_being_forgotten():
    world = RecordedWorld(region(a=[1]))
    for number in range(4):
        world.submit(f"team{number}", 8, kind="slice")
        world.submit(f"sweep{number}", 2, slice=f"team{number}", array=6)
        at(world, number + 1, Cancel(ACTOR, f"team{number}"))
    live, resumed = PlayedLog(world.events).folded(max_finished_jobs=3), Fold(3)
    resumed.resume(live.save())
    assert "team0" not in live.state.jobs
    assert job_page(resumed.state, limit=99) == job_page(live.state, limit=99)


def test_a_slice_may_go_back_to_gpus_that_its_aborted_claim_has_let_go():
    core = ScriptedCore(region(a=[3]))
    core.run("team", 16, kind="slice")
    core.run("inner", 8, slice="team")
    core.run("brief", 8, slice="team")
    core.run("other", 8)
    core.cancel("other")
    first, node = core.attempt("team"), core.job("inner").runs[0].workers[0].node
    core.change("team", gpus=24)
    core.hear(PartEnded("a", first.id, "stopped"))
    core.hear(HealthChanged("a", node, "down"))
    core.end("brief", "finished")
    assert core.attempt("team").phase is Phase.HOLDING
    fold = Fold()
    invariants = Invariants(fold)
    for event in core.events:
        evolve(fold.state, event)
        assert invariants.breach_by(event) is None
