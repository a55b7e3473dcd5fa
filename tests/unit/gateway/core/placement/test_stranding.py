"""A job's CPUs and memory strand no GPUs where another node would do. Nodes have 64 CPUs and 512 GiB."""

import pytest

from tests.support.regions import RecordedWorld, rack, region

HEAVY = [{"cpus": 40}, {"memory_gib": 320}]


def nodes_of(run):
    return [worker.node for worker in run.workers]


@pytest.mark.parametrize("needs", HEAVY)
def test_a_heavy_worker_takes_the_last_gpu_of_an_island_before_it_starves_a_pcie_node(needs):
    world = RecordedWorld(region(a=[rack(1), rack(1, "pcie")]))
    world.place("most", 7, accelerator={"models": ["H100"]})
    assert nodes_of(world.place("heavy", 1, per_worker=needs)) == ["a0-0"]
    assert nodes_of(world.place("modest", 1, per_worker={"cpus": 17})) == ["a1-0"]


def test_a_cpu_job_takes_the_cpus_that_no_free_gpu_needs():
    world = RecordedWorld(region(a=[2]))
    world.place("tight", 7, per_worker={"cpus": 44})
    world.place("loose", 5, per_worker={"cpus": 5})
    assert nodes_of(world.place("cpu", 0, per_worker={"cpus": 20})) == ["a0-1"]


def test_a_cpu_gang_spreads_over_cpu_nodes_although_one_gpu_node_would_hold_it():
    world = RecordedWorld(region(a=[rack(1), rack(2, "cpu")]))
    world.place("half", 0, workers=2, per_worker={"cpus": 34})
    assert nodes_of(world.place("gang", 0, workers=2, per_worker={"cpus": 30})) == ["a1-0", "a1-1"]
    world.place("whole", 8, per_worker={"cpus": 64})


def test_a_gang_that_must_strand_gpus_still_runs():
    world = RecordedWorld(region(a=[1]))
    assert nodes_of(world.place("gang", 0, workers=2, per_worker={"cpus": 30})) == ["a0-0", "a0-0"]


def test_a_gpu_gang_spares_gpus_only_where_it_stays_as_close_together():
    keys = {"gpus_per_worker": 1, "per_worker": {"cpus": 30}}
    world = RecordedWorld(region(a=[rack(2), rack(1, "pcie")]))
    for name in ("one", "other"):
        world.place(name, 7, accelerator={"models": ["H100"]})
    assert nodes_of(world.place("close", 2, **keys)) == ["a1-0", "a1-0"]

    world = RecordedWorld(region(a=[rack(1), rack(1, "pcie")]))
    world.place("most", 6, accelerator={"models": ["H100"]})
    assert nodes_of(world.place("sparing", 2, **keys)) == ["a0-0", "a0-0"]
