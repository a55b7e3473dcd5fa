"""How a job's model, its rank order and the cluster's network change where it lands."""

import random
from collections import Counter
from math import prod

import pytest
from msgspec.structs import replace

from spanloom_gateway.core.cost.gangs import cost_of
from spanloom_gateway.core.decide.admission import resolve
from spanloom_gateway.core.placement.optimizer.boxes import Boxes
from spanloom_gateway.core.placement.search import find_placement
from spanloom_schemas.spec.hardware import Distance, Inventory, Nic, NodeGroup, Wiring
from tests.benchmarks.cost_search import KINDS, NETWORKS, ground_for, least_price_s, part_used, price_s
from tests.support.fabrics import HEAVY_ACTIVATIONS, HEAVY_GRADIENTS, analyse, occupy, search, with_network
from tests.support.regions import RecordedWorld, hall, job, profile, rack, region

GRID = {"tensor": 8, "pipeline": 4}


def names(choice):
    return [node.name for node in choice.nodes]


def racks(choice):
    return {name.partition("-")[0] for name in names(choice)}


def spread(world, spec, level):
    return {name: own[level] for name, own in analyse(world, spec, search(world, spec)).spread.items()}


@pytest.mark.parametrize("order", [[], ["tensor", "pipeline", "data", "context"]])
def test_without_a_model_context_groups_and_then_pipelines_stay_close_in_any_rank_order(order):
    spec = job("j", 128, parallelism={"tensor": 8, "context": 2, "pipeline": 2, "order": order})
    found = spread(RecordedWorld(region(a=[4, 4, 4, 4])), spec, "rack")
    assert found == {"tensor": 1, "context": 1, "pipeline": 1, "data": 4}


def test_the_rank_order_decides_which_workers_are_a_pipeline():
    world = RecordedWorld(region(a=[2, 2]))
    shape = {"tensor": 8, "pipeline": 2}
    assert names(search(world, job("j", 32, parallelism=shape))) == ["a0-0", "a1-0", "a0-1", "a1-1"]
    shape["order"] = ["tensor", "pipeline", "data"]
    assert names(search(world, job("j", 32, parallelism=shape))) == ["a0-0", "a0-1", "a1-0", "a1-1"]


def test_expert_groups_fill_nvlink_domains():
    world = RecordedWorld(region(a=[rack(4, "tray", nvlink=name) for name in "wxyz"]))
    spec = job(
        "j", 64, parallelism={"expert": 16, "order": ["data", "expert"]}, groups_within={"expert": "island"}
    )
    assert spread(world, replace(spec, gpus_per_worker=1), "island") == {"data": 4, "expert": 1}


@pytest.mark.parametrize(("model", "kept"), [(HEAVY_GRADIENTS, "data"), (HEAVY_ACTIVATIONS, "pipeline")])
def test_thin_uplinks_carry_the_dimension_with_less_traffic(model, kept):
    world = RecordedWorld(region(a=with_network(hall("a", 4, 4, 4, 4), oversubscription={"rack": 7})))
    assert spread(world, job("j", 128, parallelism=GRID, model=model), "rack")[kept] == 1


def test_where_both_dimensions_are_heavy_each_rack_holds_a_tile():
    world = RecordedWorld(region(a=with_network(hall("a", *[16] * 4), oversubscription={"rack": 4})))
    model = HEAVY_GRADIENTS | {"global_batch": 4096}
    found = spread(world, job("j", 512, parallelism={"tensor": 8, "pipeline": 8}, model=model), "rack")
    assert found == {"tensor": 1, "data": 2, "pipeline": 2}


def test_of_layouts_that_cost_the_same_the_one_with_the_narrowest_groups_wins():
    spec = job("j", 128, parallelism=GRID, model=HEAVY_GRADIENTS)
    assert spread(RecordedWorld(region(a=[4, 4, 4, 4])), spec, "rack") == {
        "tensor": 1,
        "data": 2,
        "pipeline": 2,
    }


def test_a_ring_avoids_the_cluster_whose_uplinks_are_thin():
    plain = hall("a", 2, 2)
    assert racks(search(RecordedWorld(region(a=plain, b=[2, 2])), job("j", 32))) == {"a0", "a1"}
    thin = with_network(plain, oversubscription={"rack": 4})
    assert racks(search(RecordedWorld(region(a=thin, b=[2, 2])), job("j", 32))) == {"b0", "b1"}


def test_a_ring_prefers_the_cluster_whose_switches_reduce():
    where = region(a=[8], b=with_network(hall("b", 8), sharp=True))
    assert racks(search(RecordedWorld(where), job("j", 64))) == {"b0"}


@pytest.mark.parametrize(
    ("network", "nodes"), [({}, ["a0-0", "a0-1"]), ({"rails": "block"}, ["a0-1", "a0-2"])]
)
def test_on_rails_workers_get_nodes_that_have_the_same_gpus_free(network, nodes):
    world = RecordedWorld(region(a=with_network(hall("a", 3), **network)))
    occupy(world, "a0-0", gpus=range(4))
    occupy(world, "a0-1", "a0-2", gpus=range(4, 8))
    assert names(search(world, job("j", 8, gpus_per_worker=4))) == nodes


def test_in_a_dragonfly_a_job_takes_the_fewest_groups_and_the_best_joined():
    groups = hall("a", *(rack(16, block=f"g{at}") for at in range(4)), rack(9, block="small"))
    assert racks(search(RecordedWorld(region(a=groups)), job("j", 256))) == {"a0", "a1"}
    pairs = [{"between": ["g1", "g3"], "links": 3}, {"between": ["small", "g0"], "links": 8}]
    world = RecordedWorld(region(a=with_network(groups, dragonfly={"link_gbps": 100, "pairs": pairs})))
    assert racks(search(world, job("j", 256))) == {"a1", "a3"}


def torus(wrap):
    inventory = with_network(hall("a", 4, 4, 4, 4), torus={"shape": [4, 4], "link_gbps": 400, "wrap": wrap})
    return RecordedWorld(region(a=inventory))


def test_in_a_torus_a_job_gets_a_box_in_which_each_worker_is_next_to_the_last():
    world = torus(wrap=False)
    occupy(world, "a0-1", "a1-0", "a2-2", "a3-1", "a3-3")
    assert names(search(world, job("j", 32))) == ["a0-2", "a0-3", "a1-3", "a1-2"]


def scattered_torus(seed):
    inventory = with_network(hall("a", *[16] * 64), torus={"shape": [8, 8, 16], "link_gbps": 400})
    world, rng = RecordedWorld(region(a=inventory)), random.Random(seed)
    for group in inventory.groups:
        occupy(world, *rng.sample(group.names, rng.randint(1, 8)))
    return world


def fullest_links(world, spec):
    """Returns the transfers on each flow's fullest link, by the flow's first dimension."""
    demand, placement = resolve(world.state, spec).demand, search(world, spec).as_placement()
    flows = cost_of(world.state.federation, demand, placement).cost.flows
    return {own.flow.dimensions[0]: round(own.fill * 400) for own in flows}


@pytest.mark.parametrize("seed", range(3))
def test_among_nodes_in_use_no_two_steps_of_the_heaviest_ring_share_a_link(seed):
    spec = job("j", 1024, parallelism=GRID, model=HEAVY_GRADIENTS)
    assert fullest_links(scattered_torus(seed), spec)["data"] == 8  # one for each GPU of a node


def test_an_expert_group_in_a_torus_is_a_cube_and_not_a_row():
    inventory = with_network(hall("a", *[16] * 64), torus={"shape": [8, 8, 16], "link_gbps": 400})
    model = HEAVY_ACTIVATIONS | {"expert_parameters": 10**8}
    spec = job("j", 128, parallelism={"tensor": 8, "expert": 8}, model=model)
    # Of 2 x 2 x 2 nodes, four pairs cross a link, each with eight GPUs. In a row sixteen would.
    assert fullest_links(RecordedWorld(region(a=inventory)), spec)["expert"] == 4 * 8


def test_a_gang_that_fills_a_torus_is_folded_to_fit_it():
    inventory = with_network(hall("a", *[16] * 20), torus={"shape": [4, 5, 16], "link_gbps": 400})
    spec = job("j", 2560, parallelism={"tensor": 8, "pipeline": 8}, model=HEAVY_GRADIENTS)
    assert fullest_links(RecordedWorld(region(a=inventory)), spec)["data"] == 8


@pytest.mark.parametrize("seed", range(40))
def test_every_box_gives_each_worker_a_free_place_of_its_own(seed):
    rng = random.Random(seed)
    shape = rng.choice([[70], [9, 8], [3, 5, 7], [2, 3, 1, 4, 3], [14, 15, 12]])
    racks = [10] * (prod(shape) // 10) + [prod(shape) % 10 or 1]
    network = {"shape": shape, "link_gbps": 400, "wrap": rng.random() < 0.5}
    world = RecordedWorld(region(a=with_network(hall("a", *racks[: -(-prod(shape) // 10)]), torus=network)))
    nodes = [*world.state.clusters["a"].nodes]
    occupy(world, *(taken := rng.sample(nodes, len(nodes) // 5)))
    gpus, pipeline, replicas = rng.choice([2, 8]), rng.choice([1, 2, 3]), rng.choice([5, 7, 12])
    sizes = {"tensor": gpus, "pipeline": pipeline}
    spec = job(
        "j", gpus * pipeline * replicas, gpus_per_worker=gpus, parallelism=sizes, model=HEAVY_GRADIENTS
    )
    ground = ground_for(world, spec)
    boxes = Boxes(ground.federation, ground.site.cluster, ground.capacity, ground.variant)
    found = [Counter(node.name for node in boxes.nodes_in(box)) for box in boxes.each()]
    assert found
    for workers in found:
        assert workers.total() == pipeline * replicas
        assert max(workers.values()) <= 8 // gpus
        assert workers.keys().isdisjoint(taken)


def test_in_a_dragonfly_the_groups_the_layout_and_the_cuts_are_chosen_together():
    world = part_used(NETWORKS["dragonfly"], is_busy=False, seed=1)
    spec = job("j", 4096, **KINDS["dense"])
    assert price_s(world, spec) == pytest.approx(least_price_s(world, spec), rel=0.005)


def test_with_no_free_box_a_job_in_a_torus_still_runs():
    world = torus(wrap=True)
    occupy(world, *(f"a{row}-{column}" for row in range(4) for column in range(4) if (row + column) % 2))
    assert len(world.place("j", 64).workers) == 8


def test_a_box_may_wrap_round_the_edges():
    world, corners = torus(wrap=True), {"a0-0", "a0-3", "a3-0", "a3-3"}
    occupy(world, *set(world.state.clusters["a"].nodes) - corners - {"a0-1", "a2-2"})
    assert set(names(search(world, job("j", 32)))) == corners


@pytest.mark.parametrize(
    ("model", "kept", "gbps"),
    [
        # Two transfers of 64 MiB for each of 16 + 1 ticks, in 4 pipelines, in a quarter of 20 s.
        (HEAVY_GRADIENTS, "data", 15),
        # A ring of 4 sends one and a half times the 2 GB of gradients, in 5 s.
        (HEAVY_ACTIVATIONS, "pipeline", 5),
    ],
)
def test_the_spine_cuts_the_lighter_dimension_and_reserves_for_it(model, kept, gbps):
    world = RecordedWorld(region({"ab": 400}, a=[4], b=[4]))
    spec = job("j", 64, parallelism={"tensor": 8, "pipeline": 2}, model=model)
    assert spread(world, spec, "cluster")[kept] == 1
    assert search(world, spec).as_placement().spine[0].gbps == gbps


def test_a_job_holds_more_of_the_spine_when_the_room_forces_a_worse_cut():
    spec = job("j", 64, parallelism={"tensor": 8, "pipeline": 2}, model=HEAVY_GRADIENTS)
    held = [search(RecordedWorld(region({"ab": g}, a=[5], b=[3])), spec).spine_mbps for g in (400, 100)]
    assert held[0] > 100_000 == held[1]


def test_a_rack_counts_whole_though_its_nvlink_domains_reach_into_other_racks():
    crossing = hall("a", *[rack(2, "tray", nvlink=name) for name in ("x", "y", "x", "y")])
    groups = (replace(group, path=("b0", f"r{at // 2}")) for at, group in enumerate(crossing.groups))
    world = RecordedWorld(region(a=replace(crossing, groups=tuple(groups))))
    spec = job("j", 16, within="rack", parallelism={"tensor": 8})
    assert names(search(world, spec)) == ["a0-0", "a0-1", "a1-0", "a1-1"]


def one_node(**wiring):
    kind = replace(profile("X", 8), wiring=Wiring(8, **wiring))
    return RecordedWorld(region(a=Inventory((), {"kind": kind}, (NodeGroup(("n",), "kind"),))))


def matrix(value_of):
    return tuple(tuple(value_of(one, other) if one != other else 0 for other in range(8)) for one in range(8))


def test_a_cube_mesh_gives_a_fully_joined_quad():
    links = matrix(lambda one, other: one // 4 == other // 4 or abs(one - other) == 4)
    world = one_node(islands=(tuple(range(8)),), fast_links=links)
    occupy(world, "n", gpus=[0])
    assert search(world, job("j", 4)).devices[0].gpus == (4, 5, 6, 7)


def test_two_dies_of_one_package_go_together():
    links = matrix(lambda one, other: 4 if one // 2 == other // 2 else 1)
    world = one_node(islands=(tuple(range(8)),), fast_links=links)
    occupy(world, "n", gpus=[0, 3, 7])
    assert search(world, job("j", 2)).devices[0].gpus == (4, 5)


def test_on_pcie_a_worker_stays_under_one_switch_and_is_told_its_cpus():
    distances = matrix(lambda one, other: Distance.SWITCH if one // 2 == other // 2 else Distance.HOST_BRIDGE)
    world = one_node(islands=(), distances=distances, cpu_lists=("0-3",) * 4 + ("4-7",) * 4)
    occupy(world, "n", gpus=[0, 3, 4])
    (devices,) = search(world, job("j", 2)).devices
    assert (devices.gpus, devices.cpus) == ((6, 7), "4-7")


def test_local_nics_rule_out_the_gpus_whose_socket_has_too_few():
    nics = (Nic("ib0", (0, 1, 2, 3)), Nic("ib1", (4, 5)), Nic("ib2", (6, 7)))
    world, keys = one_node(numa=(0,) * 4 + (1,) * 4, nics=nics), {"per_worker": {"rdma_gbps": 150}}
    assert search(world, job("j", 2, **keys)).devices[0].nics == ("ib0", "ib1")
    (worker,) = world.place("first", 4, local_nics=True, **keys).workers
    assert (worker.gpus, worker.nics) == ((4, 5, 6, 7), ("ib1", "ib2"))
    assert world.submit("second", 2, local_nics=True, **keys).state == "queued"
    assert world.place("third", 2, checkpoint_s=1, **keys).workers[0].gpus == (0, 1)


def test_local_nics_go_by_the_dumps_distances():
    far = Nic("ib0", tuple(range(8)), (Distance.SOCKETS,) * 6 + (Distance.NUMA_NODE,) * 2)
    assert search(one_node(nics=(far,)), job("j", 2, local_nics=True)).devices[0].gpus == (6, 7)


@pytest.mark.parametrize("kind", ["hgx", "amd"])
def test_small_jobs_go_to_pcie_then_to_broken_islands_then_to_the_most_used_rack(kind):
    world = RecordedWorld(region(a=[rack(2, kind), rack(2, kind), rack(1, "pcie")]))
    occupy(world, "a1-0")
    nodes = [world.place(f"j{at}", 4).workers[0].node for at in range(4)]
    assert nodes == ["a2-0", "a1-1", "a1-1", "a0-0"]


def thin_hall(racks):
    inventory = hall("a", *(rack(16, block=f"b{at // 16}") for at in range(racks)))
    return with_network(inventory, oversubscription={"rack": 4, "block": 2})


def test_a_very_large_gang_gets_a_layout_that_spares_the_uplinks():
    world = RecordedWorld(region(a=thin_hall(256)))
    keys = {"parallelism": {"tensor": 8, "pipeline": 16}, "model": HEAVY_GRADIENTS | {"global_batch": 4096}}
    times_s = []
    for bounds in ({}, {"pipeline": "rack"}, {"data": "block"}):
        spec = job("j", 32_768, groups_within=bounds, **keys)
        choice = search(world, spec)
        times_s.append(analyse(world, spec, choice).estimate.communication_s)
    assert times_s[0] < 0.9 * min(times_s[1:])


def test_expert_groups_stay_whole_after_a_rack_that_is_part_used():
    world = RecordedWorld(region(a=with_network(hall("a", 5, 4, 3), oversubscription={"rack": 3})))
    model = HEAVY_ACTIVATIONS | {"expert_parameters": 10**8}
    choice = search(world, job("j", 96, parallelism={"expert": 32, "pipeline": 3}, model=model))
    groups = [{name[:2] for name in names(choice)[first : first + 4]} for first in (0, 4, 8)]
    assert sorted(map(len, groups)) == [1, 1, 2]


def test_a_tiling_that_suits_the_first_racks_does_not_hide_racks_that_hold_whole_groups():
    world = part_used(NETWORKS["tree"], is_busy=False, seed=23)
    model = {"parameters": 400 * 10**9, "expert_parameters": 300 * 10**9}
    spec = job("j", 256, parallelism={"tensor": 4, "expert": 32}, model=model)
    assert price_s(world, spec) == pytest.approx(least_price_s(world, spec), rel=0.005)


@pytest.mark.parametrize(("taken", "is_ideal"), [((), True), (("a0-0",), True), (("a0-0", "a1-0"), False)])
def test_only_whole_racks_are_as_good_as_an_empty_cluster(taken, is_ideal):
    world = RecordedWorld(region(a=with_network(hall("a", 4, 4, 4), oversubscription={"rack": 7})))
    occupy(world, *taken)
    assert ground_for(world, job("j", 64, model=HEAVY_GRADIENTS)).is_plain_ideal() == is_ideal


def test_a_search_leaves_alone_an_excluded_node_that_was_already_hidden():
    state = RecordedWorld(region(a=[2])).state
    hidden = state.clusters["a"].nodes["a0-0"]
    hidden.set_excluded(True)
    demand = replace(resolve(state, job("j", 8)).demand, excluded_nodes=(("a", "a0-0"),))
    assert names(find_placement(state.federation, demand)) == ["a0-1"]
    assert hidden.excluded
