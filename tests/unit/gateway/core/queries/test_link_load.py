"""The load on links, as the region's view gives it."""

import pytest

from spanloom_gateway.core.commands import Cancel
from spanloom_gateway.core.queries.region import region_view
from spanloom_gateway.core.topology.routing import FULL
from spanloom_schemas.log.observations import SpineReported
from spanloom_schemas.spec.hardware import SpineLink
from tests.support.fabrics import with_network
from tests.support.loads import link_loads
from tests.support.regions import ACTOR, RecordedWorld, hall, rack, region


def busy(*racks, **network):
    world = RecordedWorld(region(a=with_network(hall("a", *racks), **network)))
    world.place("j", 16)
    return world, region_view(world.state).clusters[0].network


def test_oversubscribed_uplinks_and_their_rails_have_a_load_until_the_gang_leaves():
    world, view = busy(1, 1, 1, 1, oversubscription={"rack": 4}, rails="rack")
    load = max(link_loads(world.state.federation).values()) / FULL
    assert [(own.kind, own.level, own.links, own.max_load) for own in view.levels] == [
        ("uplink", "block", 1, 0),
        ("uplink", "rack", 4, load),
        ("rail", "rack", 32, load),
    ]
    assert view.levels[1].mean_load == pytest.approx(load / 2, abs=1e-6)
    assert [(own.path, own.load) for own in view.loaded] == [(("b0", "r0"), load), (("b0", "r1"), load)]
    world.command(Cancel(ACTOR, "j"))
    world.run_until(0)
    assert region_view(world.state).clusters[0].network.loaded == []


def test_uplinks_with_full_bandwidth_are_left_out():
    assert [own.level for own in busy(1, 1, oversubscription={"block": 2})[1].levels] == ["block"]


def test_global_links_have_a_direction():
    _, view = busy(*(rack(1, block=f"g{at}") for at in range(3)), dragonfly={"link_gbps": 100})
    (level,) = view.levels
    assert (level.kind, level.links) == ("global", 6)
    assert level.mean_load == pytest.approx(level.max_load / 3, abs=1e-6)
    assert [(own.path, own.to) for own in view.loaded] == [(("g0",), ("g1",)), (("g1",), ("g0",))]


@pytest.mark.parametrize(("wrap", "links"), [(True, 8), (False, 6)])
def test_a_torus_counts_only_the_links_that_it_has(wrap, links):
    (level,) = busy(4, torus={"shape": [4], "link_gbps": 100, "wrap": wrap})[1].levels
    assert (level.kind, level.links) == ("torus", links)
    assert 0 < level.mean_load == pytest.approx(2 * level.max_load / links, abs=1e-6)


def test_a_spine_link_has_its_modelled_and_its_outside_traffic():
    world = RecordedWorld(region({"ab": 400}, a=[1], b=[1]))
    world.place("j", 16, spine_gbps=100)
    world.record(SpineReported("a", (SpineLink("b", 400, outside_gbps=50),)))
    view = region_view(world.state)
    (link,) = view.spine
    assert (link.gbps, link.outside_gbps, view.clusters[0].network) == (350, 50, None)
    assert 0 < link.load_gbps[0] == link.load_gbps[1] < 100
