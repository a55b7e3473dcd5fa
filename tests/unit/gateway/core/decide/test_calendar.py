"""The calendar keeps its promises on time, with no work lost, and keeps the region busy until then."""

import random

import msgspec
import pytest
from msgspec.structs import replace

from spanloom_gateway.core.commands import (
    AddEntry,
    CancelEntry,
    Change,
    Configure,
    RefusedError,
    SetSilent,
    Submit,
)
from spanloom_gateway.core.decide.record import next_record
from spanloom_gateway.core.queries.calendar import calendar_view
from spanloom_gateway.core.queries.explain import plan, why
from spanloom_gateway.core.queries.visibility import Reader
from spanloom_gateway.core.snapshot import restore, save
from spanloom_gateway.core.state.saving import cannot_save
from spanloom_schemas.log.observations import HealthChanged
from spanloom_schemas.spec.calendar import EntrySpec
from spanloom_schemas.spec.job import JobChange
from spanloom_schemas.spec.region import Tenant
from tests.support.invariants import check
from tests.support.regions import ACTOR, RecordedWorld, job, region
from tests.support.scripted import ScriptedCore
from tests.support.stories import advance, endings, nodes, sizes

HOUR_S = 3600
START_S, END_S = 10 * HOUR_S, 20 * HOUR_S
SAVES = {"tenant": "lab", "checkpoint_s": 20}


def world_of(*racks, lab_floor=0, **halls):
    tenants = (Tenant("lab", floor={"gpus": lab_floor} if lab_floor else {}), Tenant("guest"))
    return RecordedWorld(region(a=list(racks), tenants=tenants, **halls))


def spec(name, from_s=START_S, to_s=END_S, **keys):
    return msgspec.convert({"name": name, "from_s": from_s, "to_s": to_s, **keys}, EntrySpec)


def add(world, name, **keys):
    world.command(AddEntry(ACTOR, spec(name, **keys)))
    advance(world, 0)
    return held(world, name)


def book(world, gpus, name="launch", tenant="guest", where=(), **keys):
    return add(world, name, booking={"tenant": tenant, "gpus": gpus, **dict(where)}, **keys)


def maintain(world, names, name="firmware", **keys):
    return add(world, name, maintenance={"cluster": "a", "nodes": sorted(names)}, **keys)


def held(world, name="launch"):
    return {node.name for node in world.state.calendar[name].nodes}


def until(world, time_s):
    advance(world, time_s - world.clock.now_s)
    check(world.state)


def fail(world, node):
    world.record(HealthChanged("a", node, "down"))
    advance(world, 0)


def test_a_job_that_saves_runs_until_its_grace_begins_and_the_tenant_starts_on_time():
    world = world_of(2)
    book(world, 16)
    world.place("filler", 16, **SAVES)
    assert why(world.state, "filler").stop_expected_s == START_S - 630
    until(world, START_S)
    (run,) = world.job("filler").runs
    assert (run.end_s, run.reason.code) == (START_S - 610, "booked")
    assert world.place("big", 16, tenant="guest").start_s == START_S


def test_a_job_on_a_timer_leaves_just_after_its_last_checkpoint():
    world = world_of(1)
    book(world, 8)
    world.place("timer", 8, tenant="lab", checkpoint_every_s=7000)
    until(world, START_S)
    (run,) = world.job("timer").runs
    assert 35_000 <= run.end_s <= 35_060


@pytest.mark.parametrize(
    ("keys", "starts"),
    [
        ({}, False),
        ({"time_limit_s": 9 * HOUR_S}, True),
        ({"time_limit_s": 10 * HOUR_S}, False),
        ({"checkpoint_s": 5, "preemptible": False}, False),
        ({"kind": "slice"}, False),
        ({"kind": "slice", "lifetime_s": HOUR_S}, True),
    ],
)
def test_work_that_could_not_leave_starts_there_only_if_it_ends_first(keys, starts):
    world = world_of(2, lab_floor=8)
    book(world, 8)
    world.place("first", 8, tenant="lab", priority=1)
    assert (world.submit("late", 8, tenant="lab", **keys).state == "running") is starts


def test_a_job_whose_limit_is_raised_at_the_last_moment_still_leaves_on_time():
    world = world_of(1)
    book(world, 8)
    world.place("filler", 8, time_limit_s=START_S - 100, checkpoint_grace_s=30, **SAVES)
    until(world, START_S - 110)
    world.command(Change(ACTOR, "filler", JobChange(time_limit_s=0)))
    until(world, START_S)
    assert world.job("filler").runs[0].end_s == START_S - 40


@pytest.mark.parametrize(("held_after_s", "state"), [(5, "starting"), (15, "queued")])
def test_a_job_that_is_let_in_for_its_limit_starts_only_if_that_still_ends_first(held_after_s, state):
    core = ScriptedCore(region(a=[1]))
    core.do(AddEntry(ACTOR, spec("firmware", maintenance={"cluster": "a"})))
    core.submit("short", 8, command=["x"], time_limit_s=START_S - 70)  # and a minute's grace
    core.now_s += held_after_s
    core.hold("short")
    assert (core.job("short").state, len(core.job("short").runs)) == (state, state == "starting")


def test_why_names_the_time_and_the_cure_but_no_tenant():
    world = world_of(1)
    book(world, 8)
    reason = world.submit("late", 8, tenant="lab").reason
    assert reason.code == "behind_calendar"
    assert "booked for another tenant from 1970-01-01T10:00Z" in reason.message
    assert "time_limit_s" in reason.message
    assert "guest" not in reason.message
    assert not plan(world.state, job("other", 8, tenant="lab", command=["x"]), 0).fits
    world.command(CancelEntry(ACTOR, "launch"))
    advance(world, 0)
    assert world.job("late").state == "running"


def test_idle_gpus_are_lent_to_jobs_that_save_and_come_back_within_their_grace():
    world = world_of(2)
    book(world, 16)
    until(world, START_S + 1)
    world.submit("unsaved", 8, tenant="lab")
    assert world.submit("borrower", 16, **SAVES).reason.code == "behind_calendar"
    until(world, START_S + 900)
    assert world.job("borrower").state == "running"
    assert plan(world.state, job("big", 16, tenant="guest"), START_S + 900).victims == ["borrower"]
    world.submit("big", 16, tenant="guest")
    until(world, END_S - 1)
    assert [run.start_s for run in world.job("big").runs] == [START_S + 920]
    assert endings(world, "big") == [None]  # though it has all the region, and others wait
    assert not world.job("unsaved").runs


def test_at_the_end_its_jobs_run_on_under_the_usual_rules():
    world = world_of(2)
    book(world, 16, from_s=0)
    for name in ("one", "two"):
        world.place(name, 8, tenant="guest", checkpoint_s=5)
    world.submit("rival", 8, **SAVES)
    until(world, END_S + 60)
    assert not world.state.calendar
    assert world.job("rival").runs[0].start_s == END_S + 5
    assert sorted(world.job(name).state for name in ("one", "two")) == ["queued", "running"]


@pytest.mark.parametrize(
    ("keys", "entry", "words"),
    [
        ({}, {}, "would lose work"),
        ({"checkpoint_every_s": 11 * HOUR_S}, {}, "would lose work"),
        ({"preemptible": False}, {"stop_unsaved": True}, "not preemptible"),
        ({"checkpoint_s": 5}, {"from_s": 300}, "need up to 600 s"),
    ],
)
def test_an_entry_is_refused_if_a_job_could_not_leave_in_time_with_its_work(keys, entry, words):
    world = world_of(1, lab_floor=8)
    world.place("stubborn", 8, tenant="lab", **keys)
    advance(world, 60)
    with pytest.raises(RefusedError, match=rf"\(stubborn\) that .*{words}"):
        maintain(world, ["a0-0"], **entry)


def test_unsaved_work_is_avoided_and_else_stopped_only_if_the_operator_allows():
    world = world_of(2)
    world.place("unsaved", 8, tenant="lab")
    assert book(world, 8, "small", from_s=END_S, to_s=2 * END_S).isdisjoint(nodes(world, "unsaved"))
    with pytest.raises(RefusedError, match="stop_unsaved"):
        book(world, 16)
    book(world, 16, stop_unsaved=True)
    assert calendar_view(world.state, 0).entries[0].jobs_at_risk == ["unsaved"]
    until(world, START_S)
    assert world.job("unsaved").runs[0].end_s == START_S - 30


def test_no_gpu_is_promised_twice():
    world = world_of(4, lab_floor=8)
    first = book(world, 16)
    assert book(world, 16) == first  # the same request again
    with pytest.raises(RefusedError, match="already has launch"):
        book(world, 8)
    with pytest.raises(RefusedError, match="no room for 24 GPUs beside launch"):
        book(world, 24, "rival")
    with pytest.raises(RefusedError, match="leave 0 gpus for floors of 8"):
        book(world, 16, "rival", from_s=0)
    assert book(world, 8, "rival").isdisjoint(first)
    assert len(book(world, 24, "after", from_s=END_S, to_s=2 * END_S)) == 3


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"to_s": START_S}, "end after it begins"),
        ({"from_s": 0}, "start has passed"),
        ({"to_s": 10**12}, "five years"),
        ({"tenant": "gust"}, "guest"),
        ({"where": {"models": ["B200"]}}, "could run"),
        ({"where": {"within": "rack"}}, "could run"),
        ({"maintenance": {"cluster": "a"}}, "exactly one"),
    ],
)
def test_an_entry_that_makes_no_sense_is_refused(keys, words):
    world = world_of(1, 1)
    until(world, HOUR_S)
    with pytest.raises(RefusedError, match=words):
        book(world, 16, **keys)


@pytest.mark.parametrize(
    ("tenants", "words"),
    [
        ((Tenant("lab"),), "guest cannot be removed"),
        ((Tenant("lab"), Tenant("guest", ceiling={"gpus": 4})), "ceiling of guest"),
        ((Tenant("lab", floor={"gpus": 9}), Tenant("guest")), "floors of 9"),
    ],
)
def test_a_change_of_the_region_may_not_break_a_booking(tenants, words):
    world = world_of(2)
    book(world, 8)
    with pytest.raises(RefusedError, match=words):
        world.command(Configure(ACTOR, replace(world.state.config, tenants=tenants)))


def test_it_lies_in_one_rack_if_it_can_and_spans_clusters_if_it_must():
    world = world_of(2, 4, b=[2], spine={"ab": 800})
    assert {node[:2] for node in book(world, 24, "near", from_s=END_S, to_s=2 * END_S)} == {"a1"}
    booked = book(world, 56)
    until(world, START_S)
    world.place("big", 56, tenant="guest", time_limit_s=HOUR_S)
    assert nodes(world, "big") == booked


def test_a_node_that_fails_before_or_during_it_is_replaced():
    world = world_of(4)
    fail(world, min(book(world, 16)))
    for name in ("one", "two", "three"):
        world.place(name, 8, **SAVES)
    until(world, START_S)
    world.place("big", 16, tenant="guest", checkpoint_s=5)
    fail(world, min(held(world)))
    advance(world, 60)
    assert world.job("big").state == "running"
    assert nodes(world, "big") == held(world) == {"a0-2", "a0-3"}
    fail(world, "a0-2")
    assert calendar_view(world.state, START_S).entries[0].gpus_short == 8


def test_a_booking_in_use_takes_a_near_spare_and_never_leaves_its_jobs_behind():
    world = world_of(3, b=[4])
    book(world, 16, from_s=0, where={"clusters": ["a", "b"]})
    kept, lost = sorted(held(world))
    world.place("filler", 8, clusters=["a"], **SAVES)
    world.place("own", 8, tenant="guest")
    assert nodes(world, "own") == {kept}
    fail(world, lost)
    assert held(world) == {kept, "a0-2"}
    fail(world, "a0-2")
    assert kept in held(world)


def test_bookings_at_other_times_have_their_own_nodes_until_half_the_region_is_in_the_calendar():
    world = world_of(4)
    days = [book(world, 8, f"day{at}", from_s=at * END_S, to_s=at * END_S + HOUR_S) for at in range(1, 6)]
    assert days[0] != days[1]
    assert len(set().union(*days)) == 2


def test_it_leaves_a_cluster_that_stays_silent():
    world = world_of(2, b=[2])
    before = book(world, 16)
    world.command(SetSilent("a", True))
    until(world, 599)
    assert held(world) == before
    until(world, 1200)
    assert held(world) == {"b0-0", "b0-1"}


def test_bookings_together_keep_to_a_shared_ceiling():
    team = Tenant("team", ceiling={"gpus": 8}, children=(Tenant("x"), Tenant("y")))
    world = RecordedWorld(region(a=[2], tenants=(team,)))
    book(world, 8, tenant="team/x")
    with pytest.raises(RefusedError, match="team would pass its ceiling"):
        book(world, 8, "rival", tenant="team/y")
    book(world, 8, "later", tenant="team/y", from_s=END_S, to_s=2 * END_S)


@pytest.mark.parametrize("limit_s", [0, 11 * HOUR_S])
def test_a_job_that_cannot_save_may_not_extend_its_run_into_an_entry(limit_s):
    world = world_of(1)
    book(world, 8)
    world.place("short", 8, tenant="lab", time_limit_s=HOUR_S)
    world.command(Change(ACTOR, "short", JobChange(time_limit_s=9 * HOUR_S)))
    with pytest.raises(RefusedError, match="at most 35,940 s"):
        world.command(Change(ACTOR, "short", JobChange(time_limit_s=limit_s)))


@pytest.mark.parametrize("keys", [{}, {"array": 1}])
def test_a_limit_is_not_raised_in_the_record_that_places_its_job(keys):
    world = world_of(1)
    book(world, 8)
    short = job("short", 8, tenant="lab", time_limit_s=HOUR_S, command=["work"], **keys)
    world.command(Submit(ACTOR, "short", short))
    change = Change(ACTOR, "short", JobChange(time_limit_s=0))
    for event in next_record(world.state, world.memory, [(change, None)], 0, fits=None).events:
        world.record(event)
    assert world.state.attempts
    assert world.state.jobs["short"].spec.time_limit_s == HOUR_S
    with pytest.raises(RefusedError, match="reserved for other work"):
        world.command(change)


def test_maintenance_empties_its_nodes_and_gives_them_back():
    world = world_of(2)
    world.place("elastic", 16, min_gpus=8, **SAVES)
    maintain(world, ["a0-0"])
    maintain(world, ["a0-0"], "cables", to_s=START_S + 1)
    until(world, START_S + 2)
    assert (nodes(world, "elastic"), world.job("elastic").runs[0].reason.code) == ({"a0-1"}, "maintenance")
    assert "out for maintenance" in " ".join(plan(world.state, job("wide", 16, tenant="lab"), 0).explanation)
    until(world, END_S + 60)
    assert sizes(world, "elastic") == [16, 8, 16]


def test_maintenance_moves_a_booking_aside_or_is_refused():
    world = world_of(3)
    lost = min(book(world, 16))
    maintain(world, [lost])
    assert lost not in held(world)
    assert len(held(world)) == 2
    with pytest.raises(RefusedError, match="booking launch has some of these nodes"):
        maintain(world, [min(held(world))], "cables")


def test_gpus_can_be_booked_for_after_the_maintenance_that_has_them_now():
    world = world_of(2)
    maintain(world, ["a0-0", "a0-1"], from_s=0, to_s=START_S)
    book(world, 16)
    until(world, START_S)
    world.place("big", 16, tenant="guest")


def test_a_slice_keeps_its_other_gpus_and_replicas_leave_one_at_a_time():
    world = world_of(3)
    world.place("team", 16, tenant="lab", kind="slice")
    gone, kept = sorted(nodes(world, "team"))
    maintain(world, [gone], stop_unsaved=True)
    until(world, START_S)
    assert kept in nodes(world, "team")
    assert gone not in nodes(world, "team")

    world = world_of(1, 1)
    world.submit("chat", 1, tenant="lab", kind="service", replicas=4, checkpoint_s=10)
    maintain(world, ["a0-0"])
    until(world, START_S)
    replicas = [world.job(f"chat-{at}") for at in range(4)]
    assert len({each.runs[0].end_s for each in replicas if each.runs[1:]}) == 4
    assert {worker.node for each in replicas for worker in each.runs[-1].workers} == {"a1-0"}


def test_a_member_sees_that_gpus_are_booked_but_not_by_whom():
    world = world_of(2)
    book(world, 8)
    shown = msgspec.json.encode(calendar_view(world.state, 0, Reader(("lab",)))).decode()
    assert '"gpus":8' in shown
    assert not any(word in shown for word in ("guest", "launch", ACTOR))
    assert calendar_view(world.state, 0, Reader(("guest",))) == calendar_view(world.state, 0)


def test_a_snapshot_keeps_the_calendar():
    world = world_of(3)
    maintain(world, [min(book(world, 8))], from_s=0)
    until(world, HOUR_S)
    restored = restore(save(world.state))
    check(restored)
    assert save(restored).calendar == save(world.state).calendar
    assert restored.tenancy.capacity == world.state.tenancy.capacity


def test_an_entry_has_a_record_to_itself():
    world = world_of(1)
    first, second = (AddEntry(ACTOR, spec(name, booking={"tenant": "guest", "gpus": 8})) for name in "xy")
    submit = Submit(ACTOR, "late", job("late", 8, tenant="lab"))
    for commands in ([first, second], [submit, first], [first, submit]):
        proposal = next_record(world.state, world.memory, [(each, None) for each in commands], 0, fits=None)
        assert proposal.outcomes == [None]


@pytest.mark.parametrize("seed", range(8))
def test_in_a_busy_region_the_nodes_are_clear_on_time_and_no_unsaved_work_is_stopped_for_it(seed):
    rng, world = random.Random(seed), world_of(4, 4, lab_floor=16)
    book(world, 24, from_s=5 * HOUR_S)
    maintain(world, ["a1-3"], from_s=4 * HOUR_S)
    habits = [{}, {"time_limit_s": HOUR_S}, {"checkpoint_s": 30}, {"checkpoint_every_s": 1500}]
    habits += [{"kind": "slice", "lifetime_s": HOUR_S}, {"kind": "service", "replicas": 1, "checkpoint_s": 5}]
    habits += [{"checkpoint_s": 30, "preemptible": False}, {"checkpoint_s": 30, "min_gpus": 1}]
    for number in range(60):
        keys = {"runs_s": rng.randrange(600, 3 * HOUR_S), "priority": rng.randrange(3), **rng.choice(habits)}
        world.submit(f"j{number}", rng.choice([1, 2, 4, 8, 16]), tenant="lab", **keys)
        if number == 30:
            fail(world, rng.choice(sorted(held(world))))
        until(world, (number + 1) * 300)
    assert not world.state.clusters["a"].nodes["a1-3"].held
    if not calendar_view(world.state, 0).entries[0].gpus_short:
        assert world.place("big", 24, tenant="guest").start_s == 5 * HOUR_S
    for each in world.state.jobs.values():
        if cannot_save(each):
            assert all(run.reason.code not in ("booked", "maintenance") for run in each.runs if run.reason)
