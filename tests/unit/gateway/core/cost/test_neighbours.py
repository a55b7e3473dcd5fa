"""The load that gangs keep on links, what it costs their neighbours, and how placements avoid it."""

import pytest

from spanloom_gateway.core import snapshot
from spanloom_gateway.core.commands import Cancel
from spanloom_gateway.core.placement.search import Choice
from spanloom_gateway.core.queries.explain import plan, why
from spanloom_gateway.core.topology.routing import FULL
from spanloom_schemas.log.observations import InventoryReported, SpineReported
from spanloom_schemas.spec.hardware import SpineLink
from tests.support.fabrics import analyse, book, occupy, search, with_network
from tests.support.loads import link_loads
from tests.support.regions import ACTOR, RecordedWorld, hall, job, rack, region

# Its weights are gathered so often that its ring is busy for most of a step.
CHATTY = {"model": {"parameters": 70 * 10**9, "global_batch": 64, "zero": 3, "step_s": 1}}
THIN = {"oversubscription": {"rack": 8}}


def thin(*racks, **network):
    return RecordedWorld(region(a=with_network(hall("a", *racks), **network or THIN)))


def on(world, spec, *names):
    """Returns the job's choice of just these whole nodes."""
    nodes = [world.state.clusters["a"].nodes[name] for name in names]
    found = search(thin(len(names)), spec)
    return Choice(found.model, nodes, found.devices, {})


def loads(world):
    return link_loads(world.state.federation)


def test_a_gang_loads_each_uplink_for_the_share_of_its_step_that_it_needs_it():
    world, spec = thin(8, 8), job("j", 16, **CHATTY)
    choice = on(world, spec, "a0-0", "a1-0")
    seconds = analyse(world, spec, choice).estimate.communication_s
    footprint = book(world, spec, choice)
    share = pytest.approx(FULL * seconds / (1 + seconds), rel=0.001)
    assert loads(world) == {f"the uplinks of rack b0/r{at} in a": share for at in (0, 1)}
    footprint.release()
    assert loads(world) == {}


def test_two_equal_gangs_on_one_link_cost_each_other_the_same():
    world, spec = thin(8, 8), job("j", 16, **CHATTY)
    book(world, spec, on(world, spec, "a0-0", "a1-0"))
    found = analyse(world, spec, on(world, spec, "a0-1", "a1-1"))
    shared = found.contention
    assert (shared.link, shared.load) == ("the uplinks of rack b0/r0 in a", max(loads(world).values()) / FULL)
    assert shared.delay_s == pytest.approx(found.estimate.communication_s * shared.load, rel=0.001)
    assert shared.others_gpus == pytest.approx(16 * shared.slowdown, rel=0.001)


def test_a_link_with_room_for_both_costs_neither():
    world, spec = thin(8, 8, oversubscription={"rack": 2}), job("j", 16, **CHATTY)
    book(world, spec, on(world, spec, "a0-0", "a1-0"))
    shared = analyse(world, spec, on(world, spec, "a0-1", "a1-1")).contention
    assert shared.load > 0
    assert (shared.delay_s, shared.others_gpus) == (0, 0)


@pytest.mark.parametrize("keys", [CHATTY, {}], ids=["it would suffer", "it would harm"])
def test_a_gang_takes_quiet_racks_over_those_that_fit_it_better(keys):
    def racks_beside(neighbour):
        world, spec = thin(8, 8, 8, 8), job("first", 80, **CHATTY)
        names = [f"a{rack}-{at}" for rack in (0, 1) for at in range(5)]
        book(world, spec, on(world, spec, *names)) if neighbour else occupy(world, *names)
        occupy(world, *(f"a{rack}-{at}" for rack in (2, 3) for at in range(4)))
        return {node.name[:2] for node in search(world, job("j", 48, **keys)).nodes}

    assert racks_beside(neighbour=False) == {"a0", "a1"}
    assert racks_beside(neighbour=True) == {"a2", "a3"}


def test_a_gang_avoids_the_global_links_that_another_fills():
    groups = hall("a", *(rack(4, block=f"g{at}") for at in range(3)))
    world = RecordedWorld(region(a=with_network(groups, dragonfly={"link_gbps": 100})))
    occupy(world, "a2-0")
    spec = job("j", 16, **CHATTY)
    book(world, spec, on(world, spec, "a0-0", "a1-0"))
    assert list(loads(world)) == [f"the global links from {ends} in a" for ends in ("g0 to g1", "g1 to g0")]
    assert "a2" in {node.name[:2] for node in search(world, job("j", 48, **CHATTY)).nodes}


def test_gangs_on_other_rails_do_not_meet():
    world, spec = thin(1, 1, rails="rack", **THIN), job("j", 8, gpus_per_worker=4, **CHATTY)
    occupy(world, "a0-0", "a1-0", gpus=[7])
    book(world, spec)
    assert {name for name in loads(world) if "r0" in name} == {
        "the uplinks of rack b0/r0 in a",
        *(f"rail {rail} of rack b0/r0 in a" for rail in range(4)),
    }
    other = job("k", 4, gpus_per_worker=2, **CHATTY)
    assert analyse(world, other, search(world, other)).contention is None


def test_on_a_torus_only_the_links_of_its_routes_are_loaded_and_shared():
    world, spec = thin(6, torus={"shape": [6], "link_gbps": 100}), job("j", 16, **CHATTY)
    book(world, spec, on(world, spec, "a0-0", "a0-2"))
    hops = ((0, 1), (1, 2), (2, 1), (1, 0))
    assert set(loads(world)) == {f"the torus link from [{one}] to [{other}] in a" for one, other in hops}
    assert analyse(world, spec, on(world, spec, "a0-3", "a0-4")).contention is None
    shared = analyse(world, spec, on(world, spec, "a0-1", "a0-3")).contention
    assert shared.link == "the torus link from [1] to [2] in a"
    assert shared.others_gpus == pytest.approx(16 * shared.slowdown, rel=0.001)


def test_plan_and_why_name_the_shared_link_and_a_job_is_not_its_own_neighbour():
    world = thin(5, 5)
    occupy(world, "a0-4", "a1-4")
    world.place("first", 40, **CHATTY)
    assert why(world.state, "first").analysis.contention is None
    for node in ("a0-4", "a1-4"):
        world.state.clusters["a"].nodes[node].release(0xFF, (0, 0, 0))
    planned = plan(world.state, job("second", 40, **CHATTY), 0)
    assert any(line.startswith("It shares the uplinks of rack b0/r0 in a (") for line in planned.explanation)
    world.place("second", 40, **CHATTY)
    assert why(world.state, "second").analysis.contention == planned.analysis.contention
    assert why(world.state, "first").analysis.contention.slowdown > 0.1
    world.command(Cancel(ACTOR, "first"))
    world.run_until(0)
    assert [why(world.state, name).analysis.contention for name in ("first", "second")] == [None, None]


def test_loads_follow_a_new_inventory_and_come_back_from_a_snapshot():
    world = thin(4, 4)
    world.place("j", 48)
    before = loads(world)
    inventory = world.state.clusters["a"].inventory
    world.record(InventoryReported("a", with_network(inventory, oversubscription={"rack": 16})))
    after = loads(world)
    assert after.keys() == before.keys()
    assert all(after[name] > 1.5 * before[name] for name in before)
    world.state = snapshot.restore(snapshot.save(world.state))
    assert loads(world) == after


def test_a_report_of_the_spine_has_only_the_gangs_that_hold_it_measured_again():
    world = RecordedWorld(region({"ab": 100}, a=with_network(hall("a", 2, 2), **THIN), b=[1]))
    book(world, job("local", 24, **CHATTY))
    spanning = book(world, job("j", 16, within="region", spine_gbps=100, **CHATTY))
    before, load = loads(world), world.state.federation.load
    world.record(SpineReported("a", (SpineLink("b", 100, outside_gbps=50),)))
    assert [sender.spans for sender in load.changed] == [True]
    assert loads(world) == before
    spanning.release()
    assert not load.spanning


def test_the_spine_keeps_its_load_and_outside_traffic_eats_into_a_share():
    world = RecordedWorld(region({"ab": 100}, a=[1], b=[1]))
    spec = job("j", 16, spine_gbps=100, **CHATTY)
    choice = search(world, spec)
    book(world, spec, choice)
    world.state.federation.load.refresh()
    (link,) = world.state.federation.spine.links.values()
    assert 90_000 < link.load_mbps["a"] == link.load_mbps["b"] < 100_000
    assert analyse(world, spec, choice).contention is None
    world.record(SpineReported("a", (SpineLink("b", 100, outside_gbps=50),)))
    shared = analyse(world, spec, choice).contention
    assert (shared.link, shared.load) == ("the job's share of the spine link a - b", 1)
