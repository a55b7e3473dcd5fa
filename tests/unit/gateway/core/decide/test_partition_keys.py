"""A slice's partition key and circuits, through its whole life."""

import pytest
from msgspec.structs import replace

from spanloom_gateway.core.commands import Cancel, Change, Configure, ReportFabric
from spanloom_gateway.core.snapshot import restore, save
from spanloom_gateway.core.state.fabric import is_among
from spanloom_gateway.core.state.slices import slice_of
from spanloom_schemas.log.decisions import LogRestored
from spanloom_schemas.log.fabric import CircuitsChanged, PartitionMembers, PartitionRemoved, PartitionSet
from spanloom_schemas.log.observations import HealthChanged, UnknownPartsReported
from spanloom_schemas.spec.job import JobChange
from spanloom_schemas.spec.region import KeyRange
from tests.support.regions import ACTOR, RecordedWorld, rack, region
from tests.support.scripted import ScriptedCore
from tests.support.switches import circuits, switch

KEYS = KeyRange(0x100, 0x101)


class Site(RecordedWorld):
    """After every event, a job that runs in a slice is in its partition, and a snapshot agrees."""

    def record(self, event):
        super().record(event)
        state = self.state
        for attempt in state.attempts.values():
            if attempt.run and attempt.footprint.nodes and (own := slice_of(attempt.job)):
                assert is_among(attempt, state.fabric.partitions[own.job.id][0].members)
        copy = restore(save(state)).fabric
        assert copy.save() == state.fabric.save()
        assert {a.id: live for a, live in copy.users.items()} == {
            a.id: live for a, live in state.fabric.users.items()
        }

    def wait(self, seconds):
        self.clock.at(self.clock.now_s + seconds, lambda: None)
        self.run_until(self.clock.now_s + seconds)

    def do(self, command):
        self.command(command)
        self.wait(100)

    def resize(self, name, gpus):
        self.do(Change(ACTOR, name, JobChange(gpus=gpus)))

    def nodes_in(self, name):
        return sorted(node for each in self.state.fabric.partitions[name][0].members for node in each.nodes)

    def count(self, kind):
        return sum(isinstance(event, kind) for event in self.events)


def test_each_slice_gets_a_key_of_its_own_for_just_its_nics_and_a_plain_job_gets_none():
    site = Site(region(a=[1], partition_keys=KEYS))
    site.place("one", 2, kind="slice")
    site.place("two", 4, kind="slice")
    site.place("plain", 2)
    assert [(each.slice, each.key, each.members) for each, _ in site.state.fabric.partitions.values()] == [
        ("one", 0x100, (PartitionMembers("a", ("ib0",), ("a0-0",)),)),
        ("two", 0x101, (PartitionMembers("a", ("ib2", "ib3"), ("a0-0",)),)),
    ]


def test_the_members_follow_resizes_and_repairs_while_the_key_stays():
    site = Site(region(a=[4], partition_keys=KEYS))
    site.place("s", 8, kind="slice")
    site.place("inner", 4, slice="s")
    site.resize("s", 24)
    assert site.nodes_in("s") == ["a0-0", "a0-1", "a0-2"]
    site.record(HealthChanged("a", "a0-2", "down"))
    site.wait(100)
    assert site.nodes_in("s") == ["a0-0", "a0-1", "a0-3"]
    site.resize("s", 4)
    assert (site.nodes_in("s"), len(site.job("inner").runs)) == (["a0-0"], 1)
    assert {event.key for event in site.events if isinstance(event, PartitionSet)} == {0x100}
    assert not site.count(PartitionRemoved)


def test_a_suspended_slice_keeps_its_key_with_no_members_until_it_is_deleted():
    site = Site(region(a=[1], partition_keys=KEYS))
    site.place("s", 8, kind="slice")
    site.do(Change(ACTOR, "s", JobChange(suspended=True)))
    assert (site.state.fabric.key_of("s"), site.nodes_in("s")) == (0x100, [])
    site.do(Cancel(ACTOR, "s"))
    assert site.state.fabric.partitions == {}


def test_running_slices_get_keys_when_the_region_gains_some_and_lose_them_when_it_has_none():
    site = Site(region(a=[1]))
    site.place("s", 2, kind="slice")
    without = site.state.config
    site.do(Configure(ACTOR, replace(without, partition_keys=KEYS)))
    assert site.state.fabric.key_of("s") == 0x100
    site.do(Configure(ACTOR, without))
    assert (site.state.fabric.key_of("s"), len(site.job("s").runs)) == (None, 1)


def test_a_slice_waits_for_a_key_when_all_are_taken():
    site = Site(region(a=[1], partition_keys=KeyRange(7, 7)))
    site.place("one", 2, kind="slice")
    assert site.submit("two", 2, kind="slice").reason.message == "waiting for a free partition key"
    site.do(Cancel(ACTOR, "one"))
    assert (site.job("two").state, site.state.fabric.key_of("two")) == ("running", 7)


@pytest.mark.parametrize("fails", [True, False])
def test_a_slice_whose_driver_fails_or_stalls_keeps_no_key_and_no_gpu(fails):
    core = ScriptedCore(region(a=[1], partition_keys=KEYS))
    core.submit("s", 4, kind="slice")
    core.hold("s")
    assert core.job("s").reason.message == "waiting for partition 0x0100"
    if fails:
        core.do(ReportFabric(1, "no subnet manager"))
    else:
        core.wait(30)
    core.end("s", "stopped")
    assert (core.state.fabric.partitions, core.state.attempts, core.job("s").runs) == ({}, {}, [])


def test_after_a_restore_a_job_in_a_slice_waits_until_the_driver_has_confirmed_the_partition_again():
    core = ScriptedCore(region(a=[1], partition_keys=KEYS))
    core.submit("s", 4, kind="slice")
    core.do(ReportFabric(1))
    core.hold("s")
    core.start("s")
    core.hear(LogRestored(0, ACTOR, 2), UnknownPartsReported("a", 2, ()))
    core.submit("inner", 2, slice="s")
    core.hold("inner")
    assert core.status("inner") == "starting: awaiting_fabric"
    core.do(ReportFabric(1))
    assert core.job("inner").runs


def test_a_slice_keeps_its_circuits_through_a_resize_and_gives_them_back_when_it_no_longer_spans():
    site = Site(region(a=[2], b=[2], switches=(switch({"a": 1, "b": 1}),), partition_keys=KEYS))
    site.submit("s", 24, kind="slice")
    site.wait(10)
    site.place("inner", 24, slice="s")
    site.resize("s", 32)
    assert (len(site.job("s").runs), len(site.job("inner").runs), site.count(CircuitsChanged)) == (2, 1, 1)
    site.resize("s", 8)
    assert circuits(site.state) == {}


def test_a_slice_gets_circuits_to_the_groups_that_it_grows_into_as_far_as_there_are_ports():
    racks = [rack(1, block=f"g{number}") for number in range(4)]
    switches = (switch({"g0": 1, "g1": 2, "g2": 1}, cluster="a"),)
    site = Site(region(a=racks, switches=switches, partition_keys=KEYS))
    site.place("s", 8, kind="slice")
    site.place("inner", 8, slice="s")
    site.resize("s", 16)
    assert circuits(site.state) == {"a/g0 a/g1": 1}
    site.resize("s", 24)
    assert circuits(site.state) == {"a/g0 a/g1": 1, "a/g1 a/g2": 1}
    site.resize("s", 8)
    assert (circuits(site.state), len(site.job("inner").runs)) == ({}, 1)
