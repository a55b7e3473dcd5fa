"""Where GPU time went. Jobs have 8 GPUs unless they say otherwise, so each hour is 8 GPU-hours."""

import msgspec
import pytest
from msgspec.structs import replace

from spanloom.cli.display import show_plan, show_why
from spanloom_gateway.core.commands import Cancel, Change
from spanloom_gateway.core.evolve.dispatch import evolve
from spanloom_gateway.core.queries.explain import plan, why
from spanloom_gateway.core.queries.gpu_time import gpu_time_report
from spanloom_gateway.core.queries.preview import preview
from spanloom_gateway.core.queries.visibility import Reader
from spanloom_gateway.core.snapshot import restore, save
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.runtime.telemetry.gpu_time import region_gpu_time
from spanloom_schemas.api.gpu_time import StopCost
from spanloom_schemas.log.decisions import WriterStarted
from spanloom_schemas.log.observations import HealthChanged
from spanloom_schemas.log.saved_state import SavedState
from spanloom_schemas.spec.job import JobChange
from spanloom_schemas.spec.region import Tenant
from tests.support.regions import ACTOR, RecordedWorld, job, region
from tests.support.scripted import ScriptedCore

HOUR_S = 3600
TENANTS = (Tenant("guest"), Tenant("owner", floor={"gpus": 8}))


def wait_until(world, hours):
    world.clock.at(hours * HOUR_S, lambda: None)
    world.run_until(hours * HOUR_S)


def account(world, name):
    return why(world.state, name, now_s=world.clock.now_s).gpu_time


def report(world, *reader):
    return gpu_time_report(world.state, world.clock.now_s, *reader)


def evicted_for_an_hour(**saving):
    """`victim` needs four hours, and is asked to stop after two."""
    world = RecordedWorld(region(a=[1], tenants=TENANTS))
    world.place("victim", 8, tenant="guest", runs_s=4 * HOUR_S, checkpoint_grace_s=900, **saving)
    wait_until(world, 2)
    world.submit("claim", 8, tenant="owner", runs_s=HOUR_S)
    wait_until(world, 10)
    return world


@pytest.mark.parametrize(
    ("saving", "redone", "overhead", "unreported"),
    [
        ({}, 18, 0, 18),
        ({"checkpoint_s": 450, "restart_s": 900}, 0, 3, 0),
        ({"checkpoint_every_s": 1.5 * HOUR_S, "restart_s": 900}, 6, 2, 0),
        ({"checkpoint_s": 1000}, 18, 0, 0),
    ],
    ids=["never saves", "saves on request", "saves on a timer", "overruns its grace"],
)
def test_an_eviction_costs_what_was_not_saved_and_the_time_to_save_and_restart(
    saving, redone, overhead, unreported
):
    time = account(evicted_for_an_hour(**saving), "victim")
    assert (time.kept, time.redone, time.overhead, time.unreported) == (32, redone, overhead, unreported)
    assert time.redone_by | time.overhead_by == {"eviction": overhead or redone}
    assert (time.unsaved, time.goodput) == (0, round(32 / (32 + redone + overhead), 4))


def test_each_loss_has_its_cause_and_a_cancel_loses_nothing(capsys):
    world = RecordedWorld(region(a=[2]))
    run = world.place("j", 8, checkpoint_grace_s=0)
    wait_until(world, 1)
    world.record(HealthChanged("a", run.workers[0].node, "down"))
    wait_until(world, 1)
    wait_until(world, 3)
    for suspended in (True, False):
        world.command(Change(ACTOR, "j", JobChange(suspended=suspended)))
        wait_until(world, 3)
    wait_until(world, 7)
    assert account(world, "j").unsaved == 32
    world.command(Cancel(ACTOR, "j"))
    wait_until(world, 7)
    time = account(world, "j")
    assert (time.kept, time.unsaved, time.redone_by) == (32, 0, {"suspension": 16, "fault": 8})
    show_why(why(world.state, "j"))
    assert "16 for suspensions, 8 for faults.\nThat is an upper bound" in capsys.readouterr().out


def test_a_job_that_only_holds_its_gpus_has_nothing_to_lose_but_one_that_fails_does():
    core = ScriptedCore(region(a=[2]))
    core.run("holder", 8)
    core.run("trainer", 8, command=["train"])
    core.wait(HOUR_S)
    core.end("holder", "lost")
    core.end("trainer", "failed")
    total = gpu_time_report(core.state).total
    assert (total.kept, total.redone_by) == (8, {"failure": 8})


def test_free_gpus_count_as_far_as_jobs_wait_and_are_shared_by_what_each_asks():
    world = RecordedWorld(region(a=[4], tenants=(Tenant("x", ceiling={"gpus": 24}), Tenant("y"))))
    world.place("first", 24, tenant="x")
    wait_until(world, 1)
    world.submit("small", 4, tenant="x")
    wait_until(world, 2)
    world.submit("large", 12, tenant="x")
    wait_until(world, 3)
    assert [account(world, name).idle_while_jobs_wait for name in ("small", "large")] == [4 + 2, 6]
    assert [time.idle_while_jobs_wait for time in report(world).tenants.values()] == [12, 0]


@pytest.mark.parametrize(
    ("starts_s", "lines"), [(0.1, []), (9, ["GPU-hours idle while it was queued or starting: 1.28."])]
)
def test_why_tells_of_idle_gpus_only_if_the_job_did_not_start_at_once(capsys, starts_s, lines):
    core = ScriptedCore(region(a=[64]))
    core.submit("wide", 512)
    core.wait(starts_s)
    core.hold("wide")
    core.start("wide")
    core.wait(HOUR_S)
    answer = why(core.state, "wide")
    assert answer.gpu_time.idle_while_jobs_wait == pytest.approx(512 * starts_s / HOUR_S, abs=1e-6)
    show_why(answer)
    assert [line for line in capsys.readouterr().out.splitlines() if "idle" in line] == lines


def test_a_slices_gpus_count_once_as_its_jobs_work_or_as_unused():
    world = RecordedWorld(region(a=[2]))
    world.place("lab", 16, kind="slice")
    world.submit("sweep", 2, slice="lab", array=2, runs_s=HOUR_S)
    wait_until(world, 2)
    for time in (account(world, "lab"), report(world).total):
        assert (time.kept, time.unused_in_slices, time.goodput) == (4, 28, 1)
    assert (account(world, "sweep").kept, account(world, "sweep-0").kept) == (4, 2)


def test_a_member_sees_the_time_and_the_victims_costs_of_its_own_tenants_only():
    world = evicted_for_an_hour()
    owner = Reader(("owner",))
    shown = report(world, owner)
    assert (list(shown.tenants), shown.total.kept, shown.total.redone) == (["owner"], 8, 0)
    world.place("another", 8, tenant="guest")
    planned = plan(world.state, job("claim", 8, tenant="owner"), 11 * HOUR_S, owner)
    assert (planned.victims, planned.costs) == (["hidden"], {})


def test_a_replay_that_forgets_jobs_and_resumes_from_any_snapshot_has_the_same_accounts():
    world = evicted_for_an_hour(checkpoint_s=450, checkpoint_every_s=1000, restart_s=900)
    world.place("later", 8, tenant="guest")
    state = RegionState(max_finished_jobs=0)
    for event in world.events:
        evolve(state, event)
        if state.config.name:
            state = restore(msgspec.json.decode(msgspec.json.encode(save(state)), type=SavedState), 0)
    assert list(state.jobs) == ["later"]
    assert gpu_time_report(state) == report(world)


def test_a_snapshot_with_no_accounts_begins_them():
    world = RecordedWorld(region(a=[1]))
    world.place("running", 4)
    wait_until(world, 1)
    world.submit("waiting", 8)
    begun = gpu_time_report(restore(replace(save(world.state), ledger=None)), 3 * HOUR_S)
    assert (begun.since_s, begun.total.kept, begun.total.idle_while_jobs_wait) == (HOUR_S, 8, 8)


def test_no_counter_falls_when_work_is_lost_or_a_new_leaders_clock_is_behind():
    events, state, before = evicted_for_an_hour(checkpoint_every_s=5000).events, RegionState(), {}
    for event in events:
        evolve(state, event)
        evolve(state, WriterStarted(state.now_s - 5, "slow"))
        counters = {
            (sample.name, *sample.labels.values()): sample.value
            for family in region_gpu_time(state)
            for sample in family.samples
            if family.type == "counter"
        }
        assert all(counters[key] >= value for key, value in before.items())
        before = counters
    assert before["spanloom_gpu_seconds_total", "kept"] == 40 * HOUR_S
    assert before["spanloom_lost_gpu_seconds_total", "eviction"] == 8 * (2 * HOUR_S + 900 - 5000)


def test_a_plan_gives_each_victims_cost(capsys):
    world = RecordedWorld(region(a=[1], tenants=TENANTS))
    world.place("silent", 4, tenant="guest", checkpoint_grace_s=30)
    world.place("saver", 4, tenant="guest", checkpoint_s=5)
    planned = plan(world.state, job("claim", 8, tenant="owner"), 2 * HOUR_S)
    assert planned.costs == {"silent": StopCost(8, 0.1, True), "saver": StopCost(0, 0.1, False)}
    show_plan("claim", planned)
    assert "cost at most 8 GPU-hours of unsaved work, and about 0.2 in saving" in capsys.readouterr().out


def test_a_dry_run_lists_the_replicas_that_a_lowered_ceiling_stops():
    where = region(a=[2], tenants=(Tenant("serve"),))
    world = RecordedWorld(where)
    world.submit("chat", 8, kind="service", replicas=2, tenant="serve")
    wait_until(world, 1)
    lowered = replace(where.config, tenants=(Tenant("serve", ceiling={"gpus": 8}),))
    (stopped,) = preview(world.state, lowered, HOUR_S).evicted
    assert (stopped.code, stopped.cost.redone) == ("ceiling_lowered", 0)
    assert (account(world, "chat").kept, account(world, "chat").unsaved) == (16, 0)


def test_why_prints_when_a_stop_is_expected(capsys):
    world = RecordedWorld(region(a=[1]))
    world.place("j", 8)
    show_why(replace(why(world.state, "j"), stop_expected_s=2 * HOUR_S))
    assert "stopped at about 1970-01-01 02:00:00 UTC" in capsys.readouterr().out
