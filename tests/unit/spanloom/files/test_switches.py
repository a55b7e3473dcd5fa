"""Switches, partition keys and kinds of machine in a region file, and the scenarios that ship with them."""

import json
from pathlib import Path

import pytest

from spanloom.files.region import load_region
from spanloom.files.scenario import load_scenario
from spanloom_schemas.errors import InputError
from spanloom_sim.simulate import simulate

EXAMPLES = Path(__file__).parents[4] / "deploy/examples/circuits"
NODES = [{"names": f"{pod}[0-1]", "at": {"pod": pod}} for pod in "pq"]


def load(tmp_path, hall=None, **keys):
    halls = [{"name": name, "levels": ["pod"], "profile": "hgx-h100", "nodes": NODES} for name in "ab"]
    halls[0] |= hall or {}
    (tmp_path / "r.json").write_text(json.dumps({"region": "r", "clusters": halls} | keys))
    return load_region(tmp_path / "r.json")


def switch(ends, **keys):
    return {"name": "ocs", "port_gbps": 400, "ports": dict.fromkeys(ends, 2)} | keys


def test_the_same_ports_carry_when_switched_what_they_cannot_when_cabled():
    fixed, switched = (load_scenario(EXAMPLES / f"{name}.yaml") for name in ("fixed", "switched"))
    (ocs,) = switched.region.config.switches
    for name, hardware in fixed.region.hardware.items():
        assert sum(link.gbps for link in hardware.links) == ocs.ports[name] * ocs.port_gbps
    assert fixed.jobs == switched.jobs
    assert [(job.state, job.reason.code) for job in simulate(fixed).jobs] == [("rejected", "no_spine")] * 2
    runs = [(job.state, run.start_s, run.end_s) for job in simulate(switched).jobs for run in job.runs]
    assert runs == [("succeeded", 10, 1810), ("succeeded", 1820, 3620)]


@pytest.mark.parametrize(
    ("keys", "place", "cause"),
    [
        ({"switches": [switch("ax")]}, "switches[0].ports.x", "unknown cluster 'x'"),
        ({"switches": [switch("a")]}, "switches[0].ports", "2"),
        ({"switches": [switch("pq", cluster="x")]}, "switches[0].cluster", "unknown cluster"),
        ({"switches": [switch("px", cluster="a")]}, "switches[0].ports.x", "unknown pod 'x'"),
        ({"switches": [switch("ab"), switch("pq", cluster="a")]}, "switches[1].name", "already"),
        ({"switches": [switch("ab"), switch("ba", name="two")]}, "switches[1].ports", "by switch 'ocs'"),
        ({"switches": [switch("", ports={"a": 9000, "b": 1})]}, "switches", "at most 8,192"),
        (
            {"switches": [switch("ab")], "spine": [{"between": ["b", "a"], "gbps": 400}]},
            "switches[0].ports",
            "by a link of `spine`",
        ),
        (
            {"switches": [switch("pq", cluster="a")], "hall": {"network": {"dragonfly": {"link_gbps": 1}}}},
            "switches[0].cluster",
            "fixed links",
        ),
        ({"partition_keys": {"first": 9, "last": 8}}, "partition_keys.last", "below"),
        ({"partition_keys": {"first": 1, "last": 0x7FFF}}, "partition_keys.last", "32,?766"),
        ({"hall": {"machine": "vm"}}, "clusters[0].machine", "virtual|bare_metal"),
        ({"hall": {"machine": "virtual", "nodes": []}}, "clusters[0].machine", "discovery.machine"),
    ],
)
def test_a_mistake_is_named_with_its_place(tmp_path, keys, place, cause):
    with pytest.raises(InputError, match=cause) as caught:
        load(tmp_path, **keys)
    assert caught.value.place.endswith(place)


def test_a_node_is_the_machine_that_its_entry_its_cluster_or_its_profile_says(tmp_path):
    nodes = [NODES[0], NODES[1] | {"machine": "bare_metal"}]
    cloud = {"hgx-h100": {"gpus": 0, "machine": "virtual"}}
    for hardware, machines in (
        (load(tmp_path).hardware["a"], ["bare_metal", "bare_metal"]),
        (load(tmp_path, {"machine": "virtual", "nodes": nodes}).hardware["a"], ["virtual", "bare_metal"]),
        (load(tmp_path, {"nodes": nodes}, profiles=cloud).hardware["a"], ["virtual", "bare_metal"]),
    ):
        inventory = hardware.inventory
        assert [inventory.profiles[group.profile].machine for group in inventory.groups] == machines
