"""A tenant never holds more than its ceilings, or its ancestors'."""

from spanloom_schemas.spec.region import Tenant
from tests.support.regions import RecordedWorld, rack, region


def capped(ceiling, spine=None, **halls):
    return RecordedWorld(region(spine, **halls, tenants=(Tenant("default", ceiling=ceiling),)))


def test_siblings_share_their_parents_ceiling():
    lab = Tenant("lab", ceiling={"gpus": 16}, children=(Tenant("x"), Tenant("y")))
    world = RecordedWorld(region(a=[8], tenants=(lab,)))
    world.place("first", 12, tenant="lab/x", runs_s=10)
    message = world.submit("second", 8, tenant="lab/y").reason.message
    assert message == "lab uses 12 of its ceiling of 16 gpus, which this job would pass"
    world.run_until(20)
    assert world.job("second").runs[0].start_s == 10


def test_a_ceiling_on_one_model_sends_a_job_to_another():
    world = capped({"gpus/H100": 8}, a=[2, rack(4, "amd")])
    assert [world.place(name, 8).model for name in "xyz"] == ["H100", "MI300X", "MI300X"]


def test_a_waiting_job_is_not_told_of_room_that_its_ceiling_forbids():
    world = capped({"gpus/H100": 0}, a=[2, rack(1, "amd")])
    world.place("first", 8)
    message = world.submit("second", 8).reason.message
    assert message == "waiting for room in one cluster for 1 worker of 8 x MI300X (a has room for 0)"


def test_spine_bandwidth_has_a_ceiling():
    world = capped({"spine_gbps": 150}, {"ab": 900}, a=[1, rack(1, "amd")], b=[1, rack(1, "amd")])
    world.place("first", 16, spine_gbps=100)
    assert world.submit("second", 16, spine_gbps=100).reason.code == "at_ceiling"
    world.place("third", 16, spine_gbps=50, checkpoint_s=5)


def test_a_job_takes_the_size_of_worker_that_its_ceiling_can_pay_for():
    world = capped({"cpus": 25}, a=[1, 1, rack(4, "half")])
    assert len(world.place("j", 16, per_worker={"cpus": 10}).workers) == 2
