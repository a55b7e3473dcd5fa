"""Gangs and hardware at the edges of what the cost model must price."""

import numpy as np
import pytest
from msgspec.structs import replace

from spanloom_gateway.core.cost import patterns, torus
from spanloom_gateway.core.cost.traffic import traffic_of
from spanloom_gateway.core.demand import DIMENSIONS
from spanloom_gateway.core.placement.optimizer import pricing
from spanloom_gateway.core.topology.torus import TorusLinks
from spanloom_schemas.log.observations import InventoryReported
from spanloom_schemas.spec.hardware import Torus
from spanloom_schemas.spec.job import Model
from tests.support.fabrics import HEAVY_GRADIENTS, book, search, with_network
from tests.support.loads import link_loads
from tests.support.placement_rules import check_placement
from tests.support.regions import RecordedWorld, hall, job, rack, region
from tests.support.switches import switch

THIN = region(a=with_network(hall("a", *[2] * 12), oversubscription={"rack": 16}))


def test_a_straddled_axis_may_move_while_a_tensor_group_stays_in_its_worker():
    shape = {"tensor": 2, "expert": 3, "data": 4, "pipeline": 4}
    spec = job("j", 96, gpus_per_worker=8, parallelism=shape, model=HEAVY_GRADIENTS)
    check_placement(THIN, spec, search(RecordedWorld(THIN), spec).as_placement())


def test_a_choice_does_not_depend_on_which_patterns_are_cached(monkeypatch):
    spec = job("j", 192, parallelism={"tensor": 8, "pipeline": 6}, model=HEAVY_GRADIENTS)
    expected = search(RecordedWorld(THIN), spec).as_placement()
    monkeypatch.setattr(patterns, "_pattern", patterns._pattern.__wrapped__)
    monkeypatch.setattr(pricing, "pattern_of", patterns.pattern_of.__wrapped__)
    assert search(RecordedWorld(THIN), spec).as_placement() == expected


def test_a_dragonfly_with_no_levels_is_one_group():
    flat = hall("a", rack(2), rack(2, "pairs"), levels=())
    where = region(a=with_network(flat, dragonfly={"link_gbps": 100}))
    world, spec = RecordedWorld(where), job("j", 32)
    assert book(world, spec).gpus == 32
    assert link_loads(world.state.federation) == {}


def test_a_gang_on_circuits_is_still_measured_when_its_cluster_loses_its_levels():
    groups = hall("a", rack(2, block="g0"), rack(2, block="g1"))
    world = RecordedWorld(region(a=groups, switches=(switch({"g0": 64, "g1": 64}, cluster="a"),)))
    assert book(world, job("j", 32)).links.mbps
    flat = replace(groups, levels=(), groups=tuple(replace(each, path=()) for each in groups.groups))
    world.record(InventoryReported("a", flat))
    assert link_loads(world.state.federation) == {}


@pytest.mark.parametrize("wrap", [True, False])
def test_many_routes_at_once_load_a_torus_as_they_do_one_by_one(wrap):
    links = TorusLinks("a", Torus((3, 1, 5, 2), 100, wrap), hall("a", 30))
    sources, targets = np.divmod(np.arange(900), 30)
    counts, expected = sources % 7 + 1, np.zeros(len(links.loads))
    for pair in range(900):
        if sources[pair] != targets[pair]:
            used, transfers, _ = links.routes(*(each[pair : pair + 1] for each in (sources, targets, counts)))
            expected[used] += transfers
    used, transfers, _ = links.routes(sources, targets, counts)
    assert dict(zip(used, transfers, strict=True)) == {at: own for at, own in enumerate(expected) if own}


def pattern_along(dimension, workers):
    traffic = traffic_of(
        Model(10**9), tuple((name, workers if name == dimension else 1) for name in DIMENSIONS), 1
    )
    return patterns.pattern_of(traffic.flows[0], traffic.axes)


def test_a_wide_all_to_all_follows_a_bounded_number_of_routes_that_carry_it_all():
    pattern = pattern_along("expert", 32768)
    sources, _, counts = torus._transfers(pattern)
    assert len(sources) <= 2**17
    assert counts.sum() == pytest.approx(pattern.total, rel=0.001)


def test_workers_in_another_cluster_add_no_hops_to_a_torus():
    links = TorusLinks("a", Torus((16,), 100), hall("a", 16))
    half = torus.OnTorus(links, [f"a0-{at}" for at in range(4)] + [""] * 4)
    assert half.mean_fill(pattern_along("pipeline", 8)) == pytest.approx(3 / 8 / 100)
