"""The search's short cuts save work and lose nothing, and its boxes and chains keep every promise."""

import random
from collections import Counter
from math import prod
from types import SimpleNamespace

import pytest

from spanloom_gateway.core.cost.patterns import Pattern
from spanloom_gateway.core.cost.torus import OnTorus
from spanloom_gateway.core.placement.optimizer import compare, local_search
from tests.support.fabrics import HEAVY_GRADIENTS, book, occupy, search, with_network
from tests.support.placement_rules import check_placement
from tests.support.random_regions import random_health
from tests.support.regions import RecordedWorld, hall, job, rack, region


def drafts_of(monkeypatch, module):
    """Returns a list that grows by one for each set of nodes that the module embeds."""
    made, draft_of = [], module.draft_of
    monkeypatch.setattr(module, "draft_of", lambda *given: made.append(None) or draft_of(*given))
    return made


def torus(*shape, wrap=True):
    network = {"shape": shape, "link_gbps": 100, "wrap": wrap}
    return with_network(hall("a", *[4] * (prod(shape) // 4)), torus=network)


def test_a_span_is_cut_again_only_if_the_spine_could_gain(monkeypatch):
    drafts = drafts_of(monkeypatch, compare)

    def play():
        rng, found = random.Random(0), []
        drafts.clear()
        for _ in range(25):
            halls = {name: [rng.randint(22, 31)] for name in "abc"}
            world = RecordedWorld(region({"ab": 4000, "bc": 4000}, **halls))
            for pipeline in (2, 4, 8):
                sizes, model = {"tensor": 8, "pipeline": pipeline}, {"parameters": 70 * 10**9}
                found.append(search(world, job("j", 512, parallelism=sizes, model=model)).as_placement())
        return found, len(drafts)

    found, fewer = play()
    monkeypatch.setattr(compare.Draft, "on_mesh", lambda *_: SimpleNamespace(under=lambda *_: True))
    if_always_cut, every = play()
    monkeypatch.setattr(compare, "_may_gain_by_own_cuts", lambda *_: False)
    if_never_cut, _ = play()
    assert found == if_always_cut != if_never_cut
    assert fewer < every


def test_local_search_prices_a_rings_rotations_once(monkeypatch):
    world = RecordedWorld(region(a=torus(8, wrap=False)))
    occupy(world, "a0-1", "a0-3", "a1-0", "a1-2")
    drafts = drafts_of(monkeypatch, local_search)
    monkeypatch.setattr(local_search, "_TRIES_PER_FAILURE", 24)
    monkeypatch.setattr(compare, "improve", lambda *given: local_search.improve(*given[:-1], patience=1))
    search(world, job("j", 32, parallelism={"tensor": 8}, model=HEAVY_GRADIENTS))
    assert len(drafts) == 5  # four nodes make six rings, of which the start is one


def test_a_sample_counts_no_hops_to_a_node_outside_the_torus():
    links = RecordedWorld(region(a=torus(2, 4))).state.clusters["a"].routing.torus
    each_to_the_next = Pattern("", [(1, 1, 0b1111)], {}, {})
    on_torus = OnTorus(links, ["a0-0", "a0-2", "", "", "a1-3"])
    assert on_torus.mean_fill(each_to_the_next) == pytest.approx(2 / (2 * 3) / 100)


def mixed_hall(rng, network):
    kinds = rng.choice([["hgx"], ["hgx"], ["tray"], ["hgx", "hgx", "pcie", "tray"]])
    racks = [
        rack(4, kind, block=f"b{at // 3}", nvlink=f"n{at // 2}" if kind == "tray" else None)
        for at, kind in enumerate(rng.choices(kinds, k=24))
    ]
    return with_network(hall("a", *racks), **network)


def bound_job(rng):
    sizes = {"tensor": rng.choice([2, 4]), "pipeline": rng.choice([1, 2, 3]), "expert": rng.choice([1, 2])}
    sometimes = {
        "gpus_per_worker": rng.choice([1, 2]),
        "within": "block",
        "groups_within": {rng.choice(["pipeline", "expert"]): rng.choice(["island", "rack", "block"])},
    }
    keys = {key: value for key, value in sometimes.items() if rng.random() < 0.3}
    gpus = prod(sizes.values()) * rng.choice([2, 4, 8, 12, 24])
    return job("j", gpus, parallelism=sizes, model=HEAVY_GRADIENTS, **keys)


@pytest.mark.parametrize(
    "network",
    [
        {"torus": {"shape": [4, 4, 6], "link_gbps": 100}},
        {"torus": {"shape": [2, 3, 1, 16], "link_gbps": 100, "wrap": False}},
        {"dragonfly": {"link_gbps": 25}},
    ],
)
def test_boxes_and_chains_keep_to_bounds_and_to_open_nodes(monkeypatch, network):
    rng, seen, draft = random.Random(0), Counter(), compare._draft
    monkeypatch.setattr(compare, "_draft", lambda at, own: seen.update([bool(own.nodes)]) or draft(at, own))
    for _ in range(8):
        world, booked = RecordedWorld(where := region(a=mixed_hall(rng, network))), []
        cluster = world.state.clusters["a"]
        for _ in range(25):
            if booked and rng.random() < 0.4:
                booked.pop(rng.randrange(len(booked))).release()
            world.record(random_health(rng, where))
            cluster.hide(hidden := tuple(rng.sample(sorted(cluster.nodes), rng.choice([0, 5, 20]))))
            found = search(world, spec := bound_job(rng))
            cluster.hide(())
            if footprint := book(world, spec, found):
                booked.append(footprint)
                check_placement(where, spec, found.as_placement())
                assert not any(node.is_closed or node.name in hidden for node in found.nodes)
                assert footprint.nodes["a"].broken_node() is None
                assert not footprint.nodes["a"].overbooked_nodes()
    assert seen[True] >= 10, "the generator no longer reaches boxes or chains"
