"""How many replicas a service has, where they go, and which of them leave."""

from collections import Counter
from datetime import datetime
from zoneinfo import ZoneInfo

import msgspec
import pytest

from spanloom_gateway.core.commands import Cancel, Change, RefusedError, Submit
from spanloom_gateway.core.decide.record import next_record
from spanloom_gateway.core.decide.services import controller
from spanloom_gateway.core.decide.services.schedule import scheduled_at
from spanloom_schemas.log.decisions import GangPlaced, ReplicasAdded
from spanloom_schemas.log.observations import HealthChanged
from spanloom_schemas.spec.job import JobChange, Schedule
from spanloom_schemas.spec.region import Policy, Tenant
from tests.support.regions import ACTOR, job, rack, region
from tests.support.scripted import ScriptedCore
from tests.support.services import ServingWorld, replicas_in

HOUR_S = 3600


def racks_of(world):
    return Counter(node.partition("-")[0] for node in world.nodes())


def test_a_fault_moves_one_replica_and_leaves_the_others_alone():
    world = ServingWorld(region(a=[4, 4]))
    world.serve(3, gpus=16)
    hit = world.job("chat-1").runs[0].workers[1].node
    world.record(HealthChanged("a", hit, "down"))
    world.wait(1)
    assert [[run.ended_by for run in each.runs] for each in world.running()] == [
        [None],
        ["fault", None],
        [None],
    ]


def test_a_count_above_the_ceiling_runs_what_fits_and_says_why_the_rest_waits():
    world = ServingWorld(region(a=[8], tenants=(Tenant("default", ceiling={"gpus": 24}),)))
    record = world.serve(5)
    assert (record.state, record.serving.running, record.reason.code) == ("running", 3, "at_ceiling")
    assert record.reason.message.startswith("3 of 5 replicas run, and chat-3 waits: default uses 24 of its")
    running = world.running()
    world.change(replicas=3)
    assert (world.running(), world.job("chat").reason) == (running, None)


def test_a_service_scales_to_zero_and_back_with_its_indices_from_zero():
    world = ServingWorld(region(a=[4]))
    world.serve(2)
    world.change(replicas=0)
    assert [world.job(name).state for name in ("chat", "chat-0")] == ["running", "checkpointing"]
    world.change(replicas=2)
    assert [(each.name, world.state.jobs[each.id].membership.replica.index) for each in world.running()] == [
        ("chat-2", 0),
        ("chat-3", 1),
    ]


def test_cancelling_a_replica_replaces_it_and_cancelling_the_service_ends_them_all():
    world = ServingWorld(region(a=[4]))
    world.serve(2)
    world.command(Cancel(ACTOR, "chat-0"))
    world.wait(0)
    assert [each.name for each in world.running()] == ["chat-1", "chat-2"]
    world.command(Cancel(ACTOR, "chat"))
    world.wait(0)
    assert not world.state.attempts
    assert {job.outcome for job in world.state.jobs.by_age} == {"cancelled"}


def test_priority_and_suspension_reach_every_replica_and_those_made_later():
    world = ServingWorld(region(a=[4]))
    world.serve(1)
    world.change(priority=7, suspended=True, replicas=2)
    world.wait(60)
    assert [(each.state, each.priority) for each in replicas_in(world.state)] == [("suspended", 7)] * 2
    world.change(suspended=False)
    assert len(world.running()) == 2
    with pytest.raises(RefusedError, match="chat-0 is a replica; change its service chat"):
        world.command(Change(ACTOR, "chat-0", JobChange(suspended=True)))


@pytest.mark.parametrize("gpus", [8, 16])
def test_replicas_take_every_rack_and_cluster_before_any_has_two(gpus):
    world = ServingWorld(region(a=[4, 4], b=[4, 4]))
    world.serve(2, gpus)
    assert [node[0] for node in world.nodes()] == ["a", "b"]
    world.change(replicas=4)
    assert racks_of(world) == dict.fromkeys(("a0", "a1", "b0", "b1"), 1)


def test_small_replicas_fill_a_broken_island_before_they_spread():
    world = ServingWorld(region(a=[2, 2, 2]))
    world.serve(6, gpus=2)
    assert Counter(world.nodes()) == {"a0-0": 4, "a1-0": 2}


def test_replicas_break_no_second_nvlink_domain_while_the_first_has_room():
    world = ServingWorld(region(a=[rack(4, "tray", nvlink=name) for name in "xyz"]))
    world.serve(5, gpus=4)
    assert sorted(racks_of(world).values()) == [1, 4]


def test_scaling_down_makes_an_island_whole_rather_than_freeing_gpus_beside_another_job():
    world = ServingWorld(region(a=[3]))
    world.place("other", 4)
    world.serve(8, gpus=2)
    assert Counter(world.nodes()) == {"a0-0": 2, "a0-1": 4, "a0-2": 2}
    world.change(replicas=2)
    assert world.nodes() == ["a0-0", "a0-0"]


def test_scaling_down_empties_a_rack_that_no_other_job_is_in():
    world = ServingWorld(region(a=[3, 3]))
    assert world.place("other", 8).workers[0].node == "a0-0"
    world.serve(4)
    world.change(replicas=2)
    assert racks_of(world) == {"a0": 2}


def test_a_replica_keeps_its_gpus_while_it_drains():
    world = ServingWorld(region(a=[1]))
    world.serve(1, checkpoint_grace_s=30)
    world.submit("next", 8)
    world.change(replicas=0)
    world.wait(100)
    assert (world.job("chat-0").runs[0].end_s, world.job("next").runs[0].start_s) == (30, 30)


def test_a_schedule_takes_capacity_ahead_and_an_autoscaler_can_only_add_to_it():
    world = ServingWorld(region(a=[8]))
    world.serve(1, schedule={"lead_s": 600, "windows": [{"start": "08:00", "end": "20:00", "replicas": 4}]})
    world.wait(9 * HOUR_S)
    assert [each.runs[0].start_s for each in world.running()] == [0, *[8 * HOUR_S - 600] * 3]
    for replicas, running in ((6, 6), (2, 4)):
        world.change(replicas=replicas)
        assert len(world.running()) == running
    world.wait(11 * HOUR_S)
    assert len(world.running()) == 2
    world.wait(12 * HOUR_S)
    assert len(world.running()) == 4
    world.change(schedule={})
    assert len(world.running()) == 2


@pytest.mark.parametrize(
    ("local_time", "replicas"),
    [
        ("2026-03-27 21:59", 0),  # a Friday
        ("2026-03-27 22:00", 3),
        ("2026-03-29 05:59", 3),  # the clocks went forward in the night
        ("2026-03-29 06:00", 0),
        ("2026-03-29 23:00", 0),
        ("2026-10-25 05:59", 3),  # and here back
        ("2026-10-25 06:00", 0),
    ],
)
def test_a_window_follows_the_wall_clock_past_midnight(local_time, replicas):
    window = {"start": "22:00", "end": "6:00", "replicas": 3, "days": ["fri", "sat"]}
    schedule = msgspec.convert({"time_zone": "Europe/Berlin", "windows": [window]}, Schedule)
    now_s = datetime.fromisoformat(local_time).replace(tzinfo=ZoneInfo("Europe/Berlin")).timestamp()
    asked, changes_s = scheduled_at(schedule, now_s)
    assert asked == replicas
    assert now_s < changes_s <= now_s + 16 * HOUR_S


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"kind": "job", "replicas": 0}, "replicas: only a service has this"),
        ({"min_gpus": 4}, "min_gpus: a service grows and shrinks by whole replicas"),
        ({"ports": {"http": 80}}, "ports: nothing would listen"),
        ({"ports": {"a": 80, "b": 80}}, "ports.b: 80 is already the port a"),
        ({"readiness": {}}, "readiness: there is nothing to check"),
        ({"image": "i", "ports": {"http": 80}, "readiness": {"port": "htp"}}, "the nearest is 'http'"),
        ({"schedule": {"time_zone": "Europe/Berln"}}, "the nearest is 'Europe/Berlin'"),
        ({"schedule": {"windows": [{"start": "8am", "end": "9:00", "replicas": 1}]}}, "'8am' is not a time"),
        ({"name": "chat"}, "default has a service chat already"),
    ],
)
def test_a_wrong_service_is_refused(keys, message):
    world = ServingWorld(region(a=[2]))
    world.serve(1)
    keys = {"kind": "service", "name": "other"} | keys
    with pytest.raises(RefusedError, match=message):
        world.command(Submit(ACTOR, "new", job(keys.pop("name"), 8, **keys)))


def test_a_rollout_ends_as_well_spread_as_it_began():
    world = ServingWorld(region(a=[4], b=[4], c=[4]))
    world.serve(3, command=["one"])
    world.change(command=["two"])
    world.wait(100)
    assert [(each.name, each.runs[0].workers[0].cluster) for each in world.running()] == [
        ("chat-3", "a"),
        ("chat-4", "b"),
        ("chat-5", "c"),
    ]


def test_replicas_that_are_spread_keep_their_nodes_exclusive():
    world = ServingWorld(region(a=[1, 1], tenants=(Tenant("own"), Tenant("other"))))
    world.serve(3, gpus=4, tenant="own", exclusive=True)
    assert world.submit("stranger", 4, tenant="other").state == "queued"


def test_a_tenants_services_together_are_held_to_its_limit_on_waiting_jobs():
    world = ServingWorld(region(a=[1], policy=Policy(most_waiting_jobs=10)))
    world.serve(4)
    world.submit("other", 8, kind="service", replicas=5)
    world.change(replicas=5)
    window = {"start": "01:00", "end": "02:00", "replicas": 6}
    for keys in ({"replicas": 6}, {"schedule": {"windows": [window]}}):
        with pytest.raises(RefusedError, match="would have 11 replicas, and the policy's limit is 10"):
            world.change(**keys)
    with pytest.raises(RefusedError, match="would have 11 replicas"):
        world.submit("third", 8, kind="service")


def test_thousands_of_replicas_are_added_over_several_records():
    world = ServingWorld(region(a=[1]))
    world.serve(2500)
    assert [event.count for event in world.events if isinstance(event, ReplicasAdded)] == [1024, 1024, 452]


def next_round(core):
    events = next_record(core.state, core.memory, [], core.now_s, fits=None).events
    core.record(*events)
    return events


@pytest.fixture
def core(monkeypatch):
    monkeypatch.setattr(controller, "_MAX_CHANGED", 4)
    return ScriptedCore(region(a=[1], tenants=(Tenant("a", ceiling={"gpus": 1}), Tenant("b"))))


def test_many_services_of_one_tenant_share_a_record_and_leave_room_for_anothers(core):
    for name in ("a1", "a2", "a3", "b1"):
        core.ask(Submit(ACTOR, name, job(name, 1, tenant=name[0], kind="service", replicas=3)))
    assert [event.job for event in next_round(core)] == ["a1", "a2", "b1"]
    assert [event.job for event in next_round(core)] == ["a3"]


def test_a_job_does_not_wait_for_another_tenants_service_to_get_all_its_replicas(core):
    core.ask(Submit(ACTOR, "wide", job("wide", 1, tenant="a", kind="service", replicas=40)))
    next_round(core)
    core.ask(Submit(ACTOR, "calm", job("calm", 1, tenant="b")))
    assert "calm" in [event.attempt.job for event in next_round(core) if isinstance(event, GangPlaced)]
    core.settle()
    assert len(core.state.jobs["wide"].kind.members) == 40


def test_claims_on_many_leaving_gangs_end_a_long_round(monkeypatch):
    core = ScriptedCore(region(a=[2]))
    core.run("old", 16, gpus_per_worker=1)
    core.cancel("old")
    monkeypatch.setattr("spanloom_gateway.core.decide.transaction._MAX_WORKERS_PER_ROUND", 32)
    core.ask(Submit(ACTOR, "new", job("new", 1, kind="service", replicas=16)))
    next_round(core)
    assert len(next_round(core)) == 2
