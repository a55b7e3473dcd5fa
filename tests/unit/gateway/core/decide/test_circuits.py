"""Circuits follow the traffic, and no gang commits before the driver has confirmed its own."""

import random

import pytest
from msgspec.structs import replace

from spanloom_gateway.core.assignments.fabric import desired_fabric
from spanloom_gateway.core.commands import Cancel, RefusedError, ReportFabric
from spanloom_gateway.core.decide.circuits import check_switches
from spanloom_gateway.core.queries.explain import plan
from spanloom_gateway.core.queries.region import region_view
from spanloom_gateway.core.snapshot import restore, save
from spanloom_gateway.core.state.fabric import circuits_needed
from spanloom_schemas.log.decisions import LogRestored
from spanloom_schemas.log.fabric import CircuitsChanged
from spanloom_schemas.spec.region import Tenant
from tests.support.invariants import check, fingerprint
from tests.support.regions import ACTOR, RecordedWorld, job, rack, region
from tests.support.scripted import ScriptedCore
from tests.support.switches import circuits, switch

TENANTS = (Tenant("default", classes=("batch", "critical")),)


def halls(ports=2, names="abc", nodes=2):
    return region(
        switches=(switch(dict.fromkeys(names, ports)),), tenants=TENANTS, **{name: [nodes] for name in names}
    )


def groups(ports, **more):
    """One hall, with two nodes in each of the groups that `ports` names, and in g9, which has no ports."""
    racks = [rack(2, block=name) for name in (*ports, "g9")]
    return region(a=racks, switches=(switch(ports, cluster="a"), *more.pop("switches", ())), **more)


def across(one, other, gbps=200):
    return {"clusters": [one, other], "spine_gbps": gbps}


def confirm(core):
    core.do(ReportFabric(core.state.fabric.version))


def run(core, name, gpus, **keys):
    core.submit(name, gpus, **keys)
    confirm(core)
    core.hold(name)
    core.start(name)


def test_a_gang_commits_only_once_its_circuits_are_confirmed_and_gives_them_back():
    core = ScriptedCore(halls())
    core.submit("j", 32, **across("a", "b", 150))
    core.hold("j")
    assert (core.status("j"), circuits(core.state)) == ("starting: awaiting_fabric", {"a b": 2})
    assert not core.job("j").runs
    confirm(core)
    assert core.job("j").runs
    core.cancel("j")
    core.end("j", "stopped", ["a"])
    assert circuits(core.state) == {"a b": 2}, "the other part may still be sending"
    core.end("j", "stopped", ["b"])
    assert circuits(core.state) == {}
    changes = [event for event in core.events if isinstance(event, CircuitsChanged)]
    assert [(len(each.connected), len(each.disconnected)) for each in changes] == [(2, 0), (0, 2)]


def test_the_confirmation_of_an_earlier_version_starts_nothing():
    core = ScriptedCore(halls(names="abcd"))
    core.submit("first", 32, **across("a", "b"))
    core.submit("second", 32, **across("c", "d"))
    core.hold("first")
    core.hold("second")
    core.do(ReportFabric(1))
    assert (len(core.job("first").runs), len(core.job("second").runs)) == (1, 0)
    assert not core.ask(ReportFabric(1))
    assert not core.ask(ReportFabric(3)), "nobody asked for that version"


@pytest.mark.parametrize("cause", ["fabric_failed", "fabric_timeout"])
def test_a_driver_that_fails_or_stalls_aborts_the_start_and_leaves_nothing_held(cause):
    core = ScriptedCore(halls())
    core.submit("j", 32, **across("a", "b"))
    core.hold("j")
    if cause == "fabric_failed":
        core.do(ReportFabric(1, "no light"))
    else:
        core.wait(39)  # the time to reconfigure is added to `hold_timeout_s`
        assert core.status("j") == "starting: awaiting_fabric"
        core.wait(1)
    assert core.state.jobs["j"].retries.back_off.reason.code == cause
    core.end("j", "stopped")
    assert (circuits(core.state), core.state.attempts, core.job("j").runs) == ({}, {}, [])
    assert region_view(core.state).fabric.switches[0].free_ports == {"a": 2, "b": 2, "c": 2}
    core.wait(1)
    confirm(core)
    core.hold("j")
    assert core.job("j").runs


def test_jobs_share_a_circuit_which_stays_until_the_last_has_left():
    core = ScriptedCore(halls(ports=1, nodes=1))
    run(core, "first", 16, **across("a", "b", 60))
    core.submit("second", 0, workers=2, per_worker={"cpus": 64}, **across("a", "b", 40))
    core.hold("second")
    assert core.job("second").runs, "its circuit was there already"
    core.end("first", "finished")
    assert (circuits(core.state), core.state.fabric.version) == ({"a b": 1}, 1)


def test_a_job_waits_for_ports_that_carry_the_traffic_of_another():
    core = ScriptedCore(region(a=[4], b=[1], c=[4], switches=(switch({"a": 2, "b": 2, "c": 2}),)))
    run(core, "first", 40, **across("a", "b"))
    core.cancel("first")
    core.end("first", "stopped", ["a"])
    core.submit("second", 40, **across("a", "c"))
    assert (core.status("second"), circuits(core.state)) == ("starting: awaiting_vacancy", {"a b": 2})
    core.end("first", "stopped", ["b"])
    assert (core.status("second"), circuits(core.state)) == ("starting: awaiting_fabric", {"a c": 2})


def test_a_higher_class_evicts_a_job_for_its_ports_alone():
    where = region(
        a=[1, rack(1, "amd")],
        b=[1],
        c=[rack(1, "amd")],
        switches=(switch(dict.fromkeys("abc", 2)),),
        tenants=TENANTS,
    )
    core = ScriptedCore(where)
    run(core, "low", 16, **across("a", "b"))
    assert core.submit("peer", 16, **across("a", "c")).reason.code == "spine_full"
    core.submit("high", 16, job_class="critical", **across("a", "c"))
    assert (core.job("low").state, circuits(core.state)) == ("checkpointing", {"a b": 2})
    core.end("low", "stopped")
    assert (core.status("high"), circuits(core.state)) == ("starting: awaiting_fabric", {"a c": 2})


def test_the_middle_of_a_chain_needs_ports_for_both_neighbours():
    world = RecordedWorld(halls(ports=3))
    assert plan(world.state, job("j", 48, spine_gbps=100), 0).fits
    refusal = plan(world.state, job("j", 48, spine_gbps=200), 0).reason
    assert (refusal.code, "`spine_gbps: 100`" in refusal.message) == ("no_spine", True)


def test_a_job_prefers_circuits_that_are_already_set():
    core = ScriptedCore(region(a=[3], b=[3], c=[1], switches=(switch(dict.fromkeys("abc", 4)),)))
    run(core, "first", 32, **across("a", "b", 50))
    placed = plan(core.state, job("cpus", 0, workers=4, per_worker={"cpus": 60}, spine_gbps=50), 0)
    assert [hold.between for hold in placed.spine] == [("a", "b")]


def test_a_job_inside_one_group_takes_no_circuit_and_a_larger_one_joins_groups_that_have_ports():
    core = ScriptedCore(groups({"g0": 1, "g1": 1, "g2": 2, "g3": 2}))
    small = plan(core.state, job("small", 16), 0)
    assert (small.fits, small.spine) == (True, ())
    run(core, "wide", 32, spine_gbps=200)
    assert circuits(core.state) == {"a/g2 a/g3": 2}
    assert {worker.node[:2] for worker in core.job("wide").runs[0].workers} == {"a2", "a3"}
    waiting = core.submit("next", 32, spine_gbps=200).reason
    assert (waiting.code, "across groups" in waiting.message) == ("spine_full", True)
    with pytest.raises(RefusedError, match="its switches cannot join enough of them at 300 Gb/s"):
        core.submit("greedy", 32, spine_gbps=300)


def test_a_job_that_spans_clusters_gets_circuits_between_its_groups_too():
    where = groups({"g0": 2, "g1": 2}, b=[8], switches=[switch({"a": 1, "b": 1}, name="between")])
    hardware = where.hardware["a"]
    inventory = replace(hardware.inventory, groups=hardware.inventory.groups[:2])
    core = ScriptedCore(
        replace(where, hardware=where.hardware | {"a": replace(hardware, inventory=inventory)})
    )
    run(core, "j", 96)
    assert circuits(core.state) == {"a b": 1, "a/g0 a/g1": 1}


def test_a_job_that_spans_clusters_takes_only_groups_that_can_be_joined_or_is_refused():
    core = ScriptedCore(
        groups({"g0": 1, "g1": 1}, b=[8], switches=[switch({"a": 4, "b": 4}, name="between")])
    )
    with pytest.raises(RefusedError):
        core.submit("j", 96, spine_gbps=200)
    run(core, "slower", 96, spine_gbps=100)
    assert circuits(core.state) == {"a b": 1, "a/g0 a/g1": 1}


def test_the_estimate_of_a_job_across_groups_is_limited_by_its_circuits():
    world = RecordedWorld(groups({"g0": 4, "g1": 4}))
    planned = plan(world.state, job("j", 32, spine_gbps=100, model={"parameters": 10**10}), 0)
    assert planned.analysis.estimate.traffic[0].bottleneck_gbps == 100
    assert any("take 1 circuit of 100 Gb/s" in line and "10 s" in line for line in planned.explanation)


def test_a_switch_may_gain_ports_under_traffic_but_not_lose_or_change_them():
    core = ScriptedCore(halls())
    run(core, "j", 32, **across("a", "b"))
    config = core.state.config
    check_switches(core.state, replace(config, switches=(switch({"a": 4, "b": 2}),)))
    for switches in ((), (switch({"a": 1, "b": 2}),), (switch({"a": 2, "b": 2}, port_gbps=50),)):
        with pytest.raises(RefusedError, match=r"carries traffic|a must keep 2 of its ports"):
            check_switches(core.state, replace(config, switches=switches))


def test_a_restored_log_asks_nothing_of_the_driver_until_the_edges_have_said_what_runs():
    core = ScriptedCore(halls())
    run(core, "j", 32, **across("a", "b"))
    assert len(desired_fabric(core.state).circuits) == 2
    core.record(LogRestored(0, ACTOR, 2))
    assert desired_fabric(core.state) is None


@pytest.mark.parametrize("seed", range(8))
def test_running_gangs_always_have_their_circuits_and_a_snapshot_has_them_too(seed):
    chance = random.Random(seed)
    where = (
        halls(ports=3, names="abcd", nodes=3)
        if seed % 2
        else groups({"g0": 2, "g1": 3, "g2": 3}, tenants=TENANTS)
    )
    world = _CheckedWorld(where)
    for number in range(25):
        keys = {
            "within": "region",
            "spine_gbps": chance.choice([30, 100, 150]),
            "runs_s": chance.randint(5, 90),
        }
        keys |= {"job_class": chance.choice(["batch", "batch", "critical"]), "checkpoint_s": 3}
        world.submit(f"j{number}", chance.choice([8, 24, 32]), **keys)
        if chance.random() < 0.2:
            world.command(Cancel(ACTOR, f"j{number}"))
        world.clock.at(world.clock.now_s + 7, lambda: None)
        world.run_until(world.clock.now_s + 7)
        check(world.state)
        copy = restore(save(world.state))
        assert (fingerprint(copy), copy.fabric.save()) == (
            fingerprint(world.state),
            world.state.fabric.save(),
        )
    world.run_until(10**5)
    fabric = world.state.fabric
    assert {each.outcome for each in world.state.jobs.by_age} <= {"succeeded", "cancelled"}
    assert (fabric.circuits, fabric.users, fabric.confirmed) == ({}, {}, fabric.version)
    assert fabric.version > 4


class _CheckedWorld(RecordedWorld):
    def record(self, event):
        super().record(event)
        fabric = self.state.fabric
        running = [attempt for attempt in self.state.attempts.values() if attempt.run]
        assert circuits_needed(running) <= fabric.working_circuits()
        ports = [at for circuit in fabric.circuits for at in zip(circuit.between, circuit.ports, strict=True)]
        assert len(set(ports)) == len(ports)
        assert all(port < self.state.config.switches[0].ports_by_end[end] for end, port in ports)
