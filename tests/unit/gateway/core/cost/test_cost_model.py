"""The cost model, against the closed forms and against published runs of nccl-tests."""

from math import log2

import pytest
from msgspec.structs import replace

from spanloom_gateway.core.cost.embedding import embed
from spanloom_gateway.core.cost.gangs import PlacedCost
from spanloom_gateway.core.cost.model import cost_in
from spanloom_gateway.core.cost.patterns import pattern_of
from spanloom_gateway.core.cost.traffic import Traffic, flow_of, traffic_of
from spanloom_gateway.core.demand import parallel_sizes
from spanloom_gateway.core.grid import axes_of
from spanloom_gateway.core.placement.diagnosis.analysis import estimate_of
from spanloom_schemas.spec.hardware import Inventory, NodeGroup
from tests.support.fabrics import search, with_network
from tests.support.regions import RecordedWorld, job, profile, region

GIB = 2**30
GATHER = "reduce-scatter and all-gather"
LAUNCH_S, HOP_S = 20e-6, 5e-6
NIC_BYTES_PER_S = 0.95 * 50e9  # 400 Gb/s
NVLINK_BYTES_PER_S = 0.82 * 450e9


def machine(nic_gbps=400, island_gbps=3600):
    """Eight GPUs in an island, with a NIC of this rate for each two."""
    return replace(profile("H100", 8, island=8), nic_gbps=nic_gbps, island_gbps=island_gbps)


def timing(collective, size, nodes, gpus=1, kind=None, paths=None, **network):
    """Of one call among these GPUs of each node."""
    groups = tuple(NodeGroup((f"n{at}",), "kind", (paths[at] if paths else "r",)) for at in range(nodes))
    inventory = with_network(Inventory(("rack",), {"kind": kind or machine()}, groups), **network)
    world = RecordedWorld(region(a=inventory))
    choice = search(world, job("j", nodes * gpus, gpus_per_worker=gpus, per_worker={"cpus": 64}))
    alone = only_flow((("data", nodes * gpus),), gpus, "data", collective, size)
    cost = cost_in(alone, alone.axes, embed(world.state.federation, choice.nodes, choice.devices, None))
    return estimate_of(PlacedCost(cost, choice.nodes, None)).traffic[0]


def only_flow(sizes, gpus, dimension, collective, size):
    flow = flow_of(sizes, gpus, (dimension,), collective, size, 1)
    return Traffic((flow,), tuple(axes_of(sizes, gpus)), flow.ranks * flow.groups)


@pytest.mark.parametrize("n", [3, 8, 32])
def test_large_all_reduces_match_the_ring_formula(n):
    found = timing("all-reduce", GIB, n)
    assert found.algorithm == "ring"
    assert found.seconds == pytest.approx(LAUNCH_S + 2 * (n - 1) * (HOP_S + GIB / n / NIC_BYTES_PER_S))


@pytest.mark.parametrize("n", [8, 32])
def test_small_all_reduces_match_the_tree_formula(n):
    found = timing("all-reduce", 4096, n)
    assert found.algorithm == "tree"
    assert found.seconds == pytest.approx(LAUNCH_S + 2 * log2(n) * HOP_S + 2 * 4096 / NIC_BYTES_PER_S)


@pytest.mark.parametrize("n", [2, 8])
def test_a_reduce_scatter_or_an_all_gather_is_half_a_ring(n):
    expected_s = LAUNCH_S + (n - 1) * (HOP_S + GIB / n / NIC_BYTES_PER_S)
    assert timing(GATHER, GIB, n).seconds == pytest.approx(expected_s)


@pytest.mark.parametrize("n", [2, 8, 40])
def test_an_all_to_all_sends_what_is_for_other_nodes_through_the_nics(n):
    found = timing("all-to-all", GIB, n, gpus=8, kind=machine(800))
    assert found.seconds == pytest.approx(LAUNCH_S + HOP_S + GIB * (n - 1) / n / NIC_BYTES_PER_S)


def test_a_pipeline_transfer_is_one_hop():
    assert timing("send", GIB, 4).seconds == pytest.approx(LAUNCH_S + HOP_S + GIB / NIC_BYTES_PER_S)


def test_with_sharp_each_node_sends_its_buffer_once():
    found = timing("all-reduce", GIB, 32, sharp=True)
    assert (found.algorithm, found.seconds) == (
        "SHARP",
        pytest.approx(LAUNCH_S + HOP_S + GIB / NIC_BYTES_PER_S),
    )


def test_a_ring_inside_an_island_is_limited_by_nvlink():
    found = timing("all-reduce", GIB, 1, gpus=8)
    assert found.bottleneck == "NVLink"
    assert found.seconds == pytest.approx(LAUNCH_S + 14 * (1e-6 + GIB / 8 / NVLINK_BYTES_PER_S))


def test_an_oversubscribed_uplink_slows_what_crosses_it():
    full, thin = (
        timing(GATHER, GIB, 4, gpus=8, paths="xxyy", oversubscription={"rack": ratio}) for ratio in (1, 6)
    )
    assert thin.bottleneck == "the uplinks of rack x in a"
    assert thin.seconds / full.seconds == pytest.approx(3, rel=0.01)  # two nodes' NICs over six


# docs/placement.md gives the sources. The last column is the model's error there, in per cent.
PUBLISHED = {
    "96 H100, 512 MiB": ("all-reduce", GIB // 2, 12, 8, machine(800), 2984.6, -1),
    "96 H100, 8 GiB": ("all-reduce", 8 * GIB, 12, 8, machine(800), 43980, 5),
    "24 A100, 127 MiB": ("all-reduce", 133169160, 3, 8, machine(200, 2400), 2666.0, 4),
    "2 H100, 2 MiB": ("all-reduce", 2**21, 2, 1, machine(), 113.2, -34),
    "2 H100, 32 MiB": ("all-reduce", 2**25, 2, 1, machine(), 812.3, -9),
    "16 H20, 4 B": ("all-reduce", 4, 2, 8, machine(800), 47.54, -7),
    "8 H100 with NVLink SHARP": ("all-reduce", 8 * GIB, 1, 8, machine(), 8 * GIB * 1.75 / 480e3, 30),
    "256 H100, all-gather": (GATHER, 2 * GIB, 32, 8, machine(800), 2 * GIB * 255 / 256 / 200e3, -42),
}


@pytest.mark.parametrize("run", PUBLISHED)
def test_the_error_against_published_runs_is_what_the_docs_say(run):
    *setting, measured_us, error = PUBLISHED[run]
    modelled_us = timing(*setting).seconds * 1e6
    assert round(100 * (modelled_us / measured_us - 1)) == error


def traffic(model, **parallelism):
    spec = job("j", 128, parallelism=parallelism, model={"parameters": 8 * 10**9, **model})
    found = traffic_of(spec.model, parallel_sizes(spec, 128), 8)
    return found, [(flow.dimensions[0], flow.ranks, flow.bytes_per_call, flow.calls) for flow in found.flows]


SHAPE = {"layers": 32, "hidden": 4096, "sequence": 8192, "global_batch": 64}
ACTIVATIONS = 8192 * 4096 * 2


def test_each_dimension_gets_its_traffic_from_the_model_and_the_bubble_stretches_it():
    found, flows = traffic(SHAPE, tensor=8, pipeline=4)
    ticks = 16 + 3
    assert found.bubble == 3 / ticks
    assert flows == [
        ("tensor", 8, ACTIVATIONS, 4 * 8 * ticks),
        ("data", 4, 16e9 / 32, 1),
        ("pipeline", 4, ACTIVATIONS / 8, 2 * ticks),
    ]


def test_context_and_expert_ranks_share_in_the_gradients_that_they_hold():
    _, flows = traffic(SHAPE | {"expert_parameters": 6 * 10**9}, tensor=2, context=4, expert=8)
    assert flows[1:] == [
        ("context", 4, ACTIVATIONS, 3 * 32 * 4),
        ("expert", 8, ACTIVATIONS / 4, 4 * 32 * 4),
        ("data", 64, 2e9, 1),
        ("data", 8, 6e9 / 8, 1),
    ]


@pytest.mark.parametrize(("zero", "calls"), [(1, 2), (2, 5), (3, 12)])
def test_each_zero_stage_gathers_and_scatters_more_often(zero, calls):
    found, flows = traffic(SHAPE | {"zero": zero}, tensor=8)
    assert (found.flows[1].collective, flows[1]) == (GATHER, ("data", 16, 2e9, calls))


def test_groups_that_straddle_the_same_workers_each_add_their_load():
    # Three pipelines of four ranks lie across three workers of four, and each enters the second and third.
    alone = only_flow((("context", 3), ("pipeline", 4)), 4, "pipeline", "send", GIB)
    assert pattern_of(alone.flows[0], alone.axes).total == 6
