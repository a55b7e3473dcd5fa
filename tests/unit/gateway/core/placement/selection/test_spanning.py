"""Gangs that cross clusters, and the spine bandwidth that they hold."""

from collections import Counter
from itertools import combinations, groupby, pairwise
from string import ascii_lowercase

import pytest

from spanloom_gateway.core.commands import RefusedError, SetSilent
from spanloom_gateway.core.queries.explain import why
from spanloom_gateway.core.queries.region import region_view
from spanloom_schemas.spec.region import Policy
from tests.support.regions import RecordedWorld, rack, region


def halls(names, nodes=2):
    return {name: [nodes] for name in names}


def shares(run):
    return Counter(worker.cluster for worker in run.workers)


def held(run):
    return {"".join(hold.between): hold.gbps for hold in run.spine}


def test_a_job_spans_the_fewest_clusters_and_then_the_widest_link():
    spine = {"ab": 200, "ac": 400, "bc": 300, "ad": 900, "bd": 900, "cd": 900}
    run = RecordedWorld(region(spine, **halls("abc", 4), d=[1])).place("j", 64, spine_gbps=150)
    assert (shares(run), held(run)) == ({"a": 4, "c": 4}, {"ac": 150})


def test_three_clusters_are_ranked_in_the_order_of_their_links():
    run = RecordedWorld(region({"ac": 100, "bc": 100}, **halls("abc"))).place("j", 48, spine_gbps=100)
    assert [cluster for cluster, _ in groupby(worker.cluster for worker in run.workers)] == ["a", "c", "b"]
    assert held(run) == {"ac": 100, "bc": 100}


def test_traffic_goes_round_a_narrow_link_and_is_reserved_on_each_that_it_crosses():
    where = region({"ab": 10, "ah": 400, "bh": 400}, **halls("ab"), h=[rack(1, "cpu")])
    assert held(RecordedWorld(where).place("j", 32, spine_gbps=50)) == {"ah": 50, "bh": 50}


def test_the_middle_of_three_clusters_round_a_hub_needs_its_link_twice():
    where = region({"ah": 100, "bh": 100, "ch": 200}, **halls("abc"), h=[rack(1, "cpu")])
    assert held(RecordedWorld(where).place("j", 48, spine_gbps=100)) == {"ah": 100, "bh": 100, "ch": 200}


@pytest.mark.parametrize(("policy", "gbps"), [(Policy(), 100), (Policy(default_spine_gbps=25), 25)])
def test_a_job_that_states_no_traffic_holds_the_default(policy, gbps):
    world = RecordedWorld(region({"ab": 400}, **halls("ab"), policy=policy))
    assert held(world.place("j", 32)) == {"ab": gbps}
    assert "the region's default" in " ".join(why(world.state, "j").explanation)


def test_a_job_that_one_cluster_could_hold_spans_only_with_leave():
    world = RecordedWorld(region({"ab": 400}, **halls("ab")))
    world.place("x", 8, clusters=["a"])
    world.place("y", 8, clusters=["b"])
    assert world.submit("patient", 16).state == "queued"
    assert shares(world.place("eager", 16, within="region", checkpoint_s=1)) == {"a": 1, "b": 1}


def test_the_spine_cuts_between_whole_pipelines():
    world = RecordedWorld(region({"ab": 400}, a=[7], b=[6]))
    assert shares(world.place("j", 64, parallelism={"tensor": 8, "pipeline": 4})) == {"a": 4, "b": 4}


def test_a_full_spine_holds_a_job_back_until_bandwidth_is_given_back():
    world = RecordedWorld(region({"ab": 100}, a=[1, rack(1, "amd")], b=[1, rack(1, "amd")]))
    world.place("first", 16, spine_gbps=60, runs_s=10)
    assert world.submit("second", 16, spine_gbps=40.5).reason.code == "spine_full"
    world.run_until(20)
    assert world.job("second").runs[0].start_s == 10
    assert [link.reserved_gbps for link in region_view(world.state).spine] == [40.5]


def test_a_silent_cluster_gets_no_part():
    world = RecordedWorld(region({"ab": 900, "ac": 900, "bc": 100}, **halls("abc")))
    world.command(SetSilent("a", True))
    assert shares(world.place("j", 32)) == {"b": 2, "c": 2}


def test_a_job_that_no_route_could_carry_is_refused():
    with pytest.raises(RefusedError, match="cannot join enough of them at 101 Gb/s"):
        RecordedWorld(region({"ab": 100}, **halls("ab"))).submit("j", 32, spine_gbps=101)


@pytest.mark.parametrize("needed", [2, 3, 4, 5, 9, 20])
@pytest.mark.parametrize("shape", [pairwise, lambda names: combinations(names, 2)], ids=["line", "mesh"])
def test_among_twenty_clusters_a_job_takes_neighbours_and_no_more_than_it_needs(shape, needed):
    names = ascii_lowercase[:20]
    spine = {one + other: 100 for one, other in shape(names[::3] + names[1::3] + names[2::3])}
    run = RecordedWorld(region(spine, **halls(names, 1))).place("j", 8 * needed, spine_gbps=100)
    assert (len(shares(run)), len(run.spine)) == (needed, needed - 1)


def test_the_only_joined_pair_among_many_clusters_is_found():
    run = RecordedWorld(region({"yz": 100}, **halls(ascii_lowercase))).place("j", 32)
    assert shares(run) == {"y": 2, "z": 2}
