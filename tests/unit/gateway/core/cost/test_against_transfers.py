"""The cost model counts by domain. These hold it to a reference that follows every transfer."""

import random
from itertools import pairwise, permutations
from math import prod

import pytest

from spanloom_gateway.core.cost.embedding import SpineShare, embed
from spanloom_gateway.core.cost.model import cost_in
from spanloom_gateway.core.cost.patterns import Partition, pattern_of
from spanloom_gateway.core.cost.traffic import traffic_of
from spanloom_gateway.core.demand import DIMENSIONS
from spanloom_gateway.core.grid import layout_of
from spanloom_gateway.core.placement.layouts import layouts_like
from spanloom_gateway.core.placement.selection.devices import pin_workers
from spanloom_gateway.core.topology.bits import mask_of
from spanloom_schemas.spec.job import Model
from tests.support.fabrics import with_network
from tests.support.regions import RecordedWorld, hall, rack, region
from tests.support.transfers import Reference, groups_of

MODEL = Model(70 * 10**9, expert_parameters=30 * 10**9, global_batch=512)
NETWORKS = {
    "tree": {"oversubscription": {"rack": 5, "block": 3}},
    "sharp": {"oversubscription": {"rack": 2}, "sharp": True},
    "rails": {"rails": "rack", "oversubscription": {"rack": 6, "block": 2}},
    "dragonfly": {"dragonfly": {"link_gbps": 200, "pairs": [{"between": ["b0", "b2"], "links": 3}]}},
    "torus": {"torus": {"shape": [3, 4, 6], "link_gbps": 200}},
    "mesh": {"torus": {"shape": [8, 9], "link_gbps": 200, "wrap": False}},
    "nvlink": {"oversubscription": {"rack": 4}},
    "nvlink across racks": {"oversubscription": {"rack": 16}},
    "spanning": {"oversubscription": {"rack": 4}},
}


def random_grid(rng, gpus, sides=(1, 1, 2, 2, 3, 4)):
    """Returns sizes in a random order, the traffic of workers with this many GPUs, and one of its layouts."""
    while True:
        sizes = tuple((name, rng.choice(sides)) for name in rng.sample(DIMENSIONS, len(DIMENSIONS)))
        ranks = prod(size for _, size in sizes)
        if ranks % gpus == 0 and 1 < ranks // gpus <= 48:
            traffic = traffic_of(MODEL, sizes, gpus)
            return sizes, traffic, rng.choice(layouts_like(layout_of(traffic.axes), 0))


def in_rank_order(layout, values):
    return layout.reorder(values) if layout.reorder else values


@pytest.mark.parametrize("seed", range(150))
def test_transfers_between_any_sets_of_workers_are_counted_exactly(seed):
    rng = random.Random(seed)
    gpus = rng.choice([1, 2, 4, 8])
    sizes, traffic, layout = random_grid(rng, gpus)
    numbers = in_rank_order(layout, range(traffic.gpus // gpus))
    chosen = {number for number in numbers if rng.random() < 0.4}
    for flow in traffic.flows:
        pattern = pattern_of(flow, layout.axes)
        groups = [[numbers[rank // gpus] for rank in group] for group in groups_of(sizes, flow.dimensions)]
        if flow.collective == "all-to-all":
            pairs = [pair for group in groups for pair in permutations(group, 2)]
        else:
            pairs = [pair for own in groups for pair in pairwise(own + own[:1] * (flow.collective != "send"))]
        out = sum(one in chosen and other not in chosen for one, other in pairs)
        back = sum(one not in chosen and other in chosen for one, other in pairs)
        assert pattern.total == sum(one != other for one, other in pairs)
        assert flow.leaves_workers == (pattern.total > 0)
        assert pattern.between(mask_of(chosen), ~mask_of(chosen)) == out
        assert pattern.leaving(Partition([mask_of(chosen)])) == [max(out, back)]


def test_an_all_to_all_among_32_workers_is_counted_exactly_between_any_two():
    traffic = traffic_of(MODEL, tuple((name, 32 if name == "expert" else 1) for name in DIMENSIONS), 1)
    pattern = pattern_of(traffic.flows[0], traffic.axes)
    assert {pattern.between(1 << one, 1 << other) for one, other in permutations(range(32), 2)} == {1}


@pytest.mark.parametrize("experts", [18, 34, 64, 100, 1024])
def test_a_long_all_to_all_is_sampled_with_little_error(experts):
    sizes = tuple((name, experts if name == "expert" else 1) for name in DIMENSIONS)
    traffic = traffic_of(MODEL, sizes, 1)
    pattern = pattern_of(traffic.flows[0], traffic.axes)
    assert pattern.total == experts * (experts - 1)
    for inside in (1, 5, experts // 4, experts // 2):
        assert pattern.leaving(Partition([(1 << inside) - 1])) == [
            pytest.approx(inside * (experts - inside), rel=0.04)
        ]


@pytest.mark.parametrize("fabric", NETWORKS)
def test_each_flow_takes_what_the_reference_says(fabric):
    def inventory(name):
        kind = "tray" if "nvlink" in fabric else "hgx"
        joined = 2 if fabric == "nvlink across racks" else 1
        racks = (
            rack(6, kind, block=f"b{at // 3}", nvlink=f"n{at // joined}" if kind == "tray" else None)
            for at in range(12)
        )
        return with_network(hall(name, *racks), **NETWORKS[fabric])

    names = "ab" if fabric == "spanning" else "a"
    where = region({"ab": 400} if len(names) > 1 else None, **{name: inventory(name) for name in names})
    federation, rng = RecordedWorld(where).state.federation, random.Random(1)
    nodes = [node for cluster in federation.clusters.values() for node in cluster.nodes.values()]
    kind, errors = nodes[0].type, []
    for _ in range(40):
        gpus = rng.choice([kind.gpus, kind.gpus // 2])
        sizes, traffic, layout = random_grid(rng, gpus)
        pinned = pin_workers(kind, kind.all_gpus, kind.gpus // gpus, 0, False)
        slots = [(node, devices) for node in nodes for devices in pinned]
        stretch = slots if fabric == "spanning" else slots[: 3 * traffic.gpus // gpus]
        taken = [stretch[at] for at in sorted(rng.sample(range(len(stretch)), traffic.gpus // gpus))]
        chosen, devices = zip(*taken, strict=True)
        held = dict.fromkeys(federation.spine.links.values(), 100_000)
        spine = SpineShare(federation, held) if len({node.cluster for node in chosen}) > 1 else None
        cost = cost_in(traffic, layout.axes, embed(federation, chosen, devices, spine))
        reference = Reference(federation, sizes, traffic.flows, spine_gbps=100)
        expected = reference.seconds(in_rank_order(layout, chosen), in_rank_order(layout, devices))
        found = [flow.seconds for flow in cost.flows]
        errors += [abs(ours / theirs - 1) for ours, theirs in zip(found, expected, strict=True)]
    # The model takes a flow's groups to visit equally many hosts, which can change its algorithm.
    assert sum(error > 0.01 for error in errors) <= 0.03 * len(errors)
    assert max(errors) <= 0.34
