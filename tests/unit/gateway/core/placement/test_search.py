"""Where a gang lands inside one cluster."""

import pytest

from spanloom_gateway.core.queries.explain import plan, why
from spanloom_schemas.log.observations import HealthChanged
from spanloom_schemas.spec.region import Tenant, Volume
from tests.support.placement_rules import groups_of
from tests.support.regions import RecordedWorld, hall, job, rack, region


def world_of(*racks):
    return RecordedWorld(region(a=racks))


def nodes_of(run):
    return [worker.node for worker in run.workers]


def racks_of(nodes):
    return {node.partition("-")[0] for node in nodes}


@pytest.mark.parametrize(("gpus", "racks"), [(16, {"a1"}), (24, {"a2"}), (48, {"a0"}), (80, {"a0", "a1"})])
def test_a_gang_takes_the_fewest_racks_and_then_the_tightest(gpus, racks):
    assert racks_of(nodes_of(world_of(8, 2, 4).place("j", gpus))) == racks


def test_one_block_of_many_racks_beats_two_blocks_of_few():
    world = world_of(2, 2, 2, rack(4, block="b1"), rack(4, block="b2"))
    assert racks_of(nodes_of(world.place("j", 48))) == {"a0", "a1", "a2"}


def test_the_cluster_with_the_lowest_domain_that_holds_the_gang_wins():
    run = RecordedWorld(region(a=[2, 2], b=[9])).place("j", 32)
    assert racks_of(nodes_of(run)) == {"b0"}


def test_a_cluster_with_no_levels_takes_jobs():
    assert len(RecordedWorld(region(a=hall("a", 2, 1, levels=()))).place("j", 24).workers) == 3


@pytest.mark.parametrize(("gpus", "sizes"), [(3, [3]), (12, [6, 6]), (11, [1] * 11), (16, [8, 8])])
def test_workers_are_the_fewest_equal_ones_that_each_fit_a_node(gpus, sizes):
    assert [len(worker.gpus) for worker in world_of(2).place("j", gpus).workers] == sizes


def test_large_nodes_take_small_workers_only_when_the_job_needs_both_sizes():
    world = world_of(1, rack(2, "half"))
    assert [len(worker.gpus) for worker in plan(world.state, job("j", 8), 0).workers] == [8]
    assert sorted(nodes_of(world.place("j", 16))) == ["a0-0", "a0-0", "a1-0", "a1-1"]


def test_a_small_job_goes_to_pcie_and_then_to_an_island_that_is_already_broken():
    world = world_of(2, rack(1, "pcie"))
    assert nodes_of(world.place("first", 3)) == ["a1-0"]
    assert nodes_of(world.place("second", 2)) == nodes_of(world.place("third", 2)) == ["a0-0"]


def test_a_tensor_group_stays_in_one_bridged_pair():
    world = world_of(rack(1, "pairs"))
    world.place("odd", 1)
    (worker,) = world.place("j", 6, parallelism={"tensor": 2}).workers
    assert worker.gpus == (2, 3, 4, 5, 6, 7)


def test_a_tensor_group_may_cross_nodes_inside_an_nvlink_domain():
    world = world_of(rack(3, "tray", nvlink="one"), rack(3, "tray", nvlink="two"))
    nodes = nodes_of(world.place("j", 16, parallelism={"tensor": 8}))
    assert [racks_of(nodes[:2]), racks_of(nodes[2:])] == [{"a0"}, {"a1"}]
    assert world.submit("left", 8, parallelism={"tensor": 8}).state == "queued"


def test_an_nvlink_domain_may_cross_racks():
    world = world_of(rack(2, "tray", nvlink="one"), rack(3, "tray"), rack(2, "tray", nvlink="one"))
    assert racks_of(nodes_of(world.place("j", 16, within="island"))) == {"a0", "a2"}


def test_pipelines_stay_in_racks_while_replicas_spread():
    keys = {"parallelism": {"tensor": 8, "pipeline": 4}}
    nodes = nodes_of(world_of(4, 4, 4).place("j", 96, **keys))
    pipelines = groups_of(job("j", 96, **keys), [node for node in nodes for _ in range(8)], "pipeline")
    assert {len(racks_of(group)) for group in pipelines} == {1}


def test_a_job_waits_for_its_bound_though_gpus_are_free():
    world = world_of(3, 3)
    world.place("one", 16)
    world.place("two", 16)
    assert world.submit("bound", 16, within="rack").reason.code == "no_room"
    assert racks_of(nodes_of(world.place("loose", 16, checkpoint_s=1))) == {"a0", "a1"}


@pytest.mark.parametrize("needs", [{"cpus": 33}, {"memory_gib": 257}, {"rdma_gbps": 201}])
def test_host_resources_keep_workers_apart(needs):
    assert nodes_of(world_of(2).place("j", 2, gpus_per_worker=1, per_worker=needs)) == ["a0-0", "a0-1"]


def test_a_worker_gets_its_nearest_nic_and_more_if_its_traffic_needs_them():
    world = world_of(1)
    assert world.place("near", 2).workers[0].nics == ("ib0",)
    (worker,) = world.place("hungry", 2, per_worker={"rdma_gbps": 150}).workers
    assert (worker.gpus, worker.nics, worker.numa) == ((2, 3), ("ib0", "ib1"), (0,))


def test_part_node_workers_take_the_same_gpu_indices():
    world = world_of(2)
    world.record(HealthChanged("a", "a0-0", "faulty", 0))
    one, other = world.place("j", 8, gpus_per_worker=4, per_worker={"cpus": 40}).workers
    assert one.gpus == other.gpus == (4, 5, 6, 7)


def test_a_job_with_no_gpus_prefers_nodes_with_none():
    run = world_of(1, rack(1, "cpu")).place("j", 0, workers=2, per_worker={"cpus": 8})
    assert nodes_of(run) == ["a1-0", "a1-0"]


def test_a_throttled_node_is_the_last_resort():
    world = world_of(1, 2)
    world.record(HealthChanged("a", "a0-0", "throttled"))
    assert [nodes_of(world.place(name, 8)) for name in "xyz"] == [["a1-0"], ["a1-1"], ["a0-0"]]


@pytest.mark.parametrize(
    ("accelerator", "model"),
    [({"vendor": "amd"}, "MI300X"), ({"models": ["L40S"]}, "L40S"), ({"min_hbm_gib": 81}, "MI300X")],
)
def test_the_accelerator_narrows_the_choice(accelerator, model):
    world = world_of(1, rack(1, "amd"), rack(2, "pcie"))
    assert world.place("j", 8, accelerator=accelerator).model == model


def test_the_tenant_the_job_and_its_storage_each_narrow_the_clusters():
    where = region(
        **{name: [1] for name in "abcd"},
        tenants=(Tenant("default", clusters=("b", "c", "d")),),
        storage=(Volume("data", dict.fromkeys("acd", "claim")),),
    )
    run = RecordedWorld(where).place("j", 8, clusters=["a", "b", "d"], storage={"data": "/data"})
    assert nodes_of(run) == ["d0-0"]


def test_a_user_is_told_where_a_job_runs_and_what_another_waits_for():
    world = world_of(2, 1)
    world.place("j", 16)
    assert (
        why(world.state, "j").explanation[0] == "a: 2 workers of 8 x H100, on 2 nodes in rack r0 in block b0."
    )
    message = world.submit("next", 16).reason.message
    assert message == "waiting for room in one cluster for 2 workers of 8 x H100 (a has room for 1)"
