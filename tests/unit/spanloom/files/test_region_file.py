"""A region file becomes a configuration, and hardware for each cluster."""

import pytest

from spanloom.files.region import load_region
from spanloom_schemas.errors import InputError
from spanloom_schemas.spec.hardware import Nic, NodeGroup, SpineLink, Wiring
from spanloom_schemas.spec.region import Tenant

TWO = "clusters: [{name: a}, {name: b}]\n"
FILES = {
    "linked.txt": """\
\tGPU0\tGPU1\tmlx5_0\tCPU Affinity\tNUMA Affinity
GPU0\t X \tNV4\tPIX\t0-7\t0
GPU1\tNV4\t X \tSYS\t8-15\t1
mlx5_0\tPIX\tSYS\t X
""",
    "silent.xml": """\
<system version="1"><cpu numaid="0">
  <pci busid="0000:01:00.0" class="0x030200" vendor="0x10de"/>
  <pci busid="0000:02:00.0" class="0x030200" vendor="0x10de"/>
</cpu></system>
""",
    "topology.conf": """\
SwitchName=s0 Nodes=n[0-1]
SwitchName=s1 Nodes=n[2-3]
SwitchName=top Switches=s[0-1]
""",
    "notes.txt": "nothing of use\n",
}


@pytest.fixture
def load(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)

    def load(text):
        (tmp_path / "region.yaml").write_text(f"region: west\n{text}")
        return load_region(tmp_path / "region.yaml")

    return load


def cluster(keys):
    return f"clusters: [{{name: a, {keys}}}]\n"


def with_profile(keys, name="p"):
    return f"profiles: {{{name}: {{{keys}}}}}\n" + cluster(f"nodes: [{{names: n, profile: {name}}}]")


def with_gpus(keys, name="p"):
    return with_profile(f"vendor: nvidia, model: X, {keys}", name)


def inventory(region):
    return region.hardware["a"].inventory


def wiring(region):
    return inventory(region).profiles["p"].wiring


def test_nodes_get_their_names_profiles_and_paths(load):
    found = inventory(
        load("""
clusters:
  - name: a
    levels: [block, rack]
    profile: mi300x
    nodes:
      - names: n[08-10]
        at: {rack: 01, block: no}
      - {names: [007, "t[1-2]"], profile: gb200-tray, at: {block: b, rack: r}, nvlink_domain: 1}
""")
    )
    assert found.groups == (
        NodeGroup(("n08", "n09", "n10"), "mi300x", ("no", "01")),
        NodeGroup(("007", "t1", "t2"), "gb200-tray", ("b", "r"), "1"),
    )
    assert list(found.profiles) == ["mi300x", "gb200-tray"]


@pytest.mark.parametrize("tenants", ["", "tenants:", "tenants: []"])
def test_a_region_may_list_no_nodes_and_no_tenants(load, tenants):
    region = load(TWO + tenants)
    assert (region.config.tenants, inventory(region).groups) == ((Tenant("default"),), ())


def test_a_link_is_seen_from_both_ends(load):
    hardware = load(TWO + "spine: [{between: [a, b], gbps: 800, latency_us: 2.5}]").hardware
    assert hardware["a"].links == (SpineLink("b", 800, 2.5),)
    assert hardware["b"].links == (SpineLink("a", 800, 2.5),)


def test_a_regions_own_profile_replaces_a_built_in_one(load):
    profile = inventory(load(with_gpus("gpus: 2, matches: ['*X*']", "hgx-h100"))).profiles["hgx-h100"]
    assert (profile.model, profile.wiring) == ("X", Wiring(2, islands=()))


def test_a_cpu_node_needs_no_vendor(load):
    assert inventory(load(with_profile("gpus: 0, cpus: 64"))).profiles["p"].cpus == 64


def test_wiring_comes_from_a_dump_beside_the_file(load):
    found = wiring(load(with_gpus("wiring: linked.txt")))
    assert (found.gpus, found.islands, found.numa, found.nics[0].name) == (2, ((0, 1),), (0, 1), "mlx5_0")


def test_inline_keys_override_a_dump(load):
    found = wiring(load(with_gpus("wiring: linked.txt, islands: [], nics: [{name: ib0, gpus: [1]}]")))
    assert (found.islands, found.numa, found.nics) == ((), (0, 1), (Nic("ib0", (1,)),))


def test_islands_that_a_dump_leaves_unknown_stay_so_until_stated(load):
    assert wiring(load(with_gpus("wiring: silent.xml"))).islands is None
    assert wiring(load(with_gpus("wiring: silent.xml, islands: [[1, 0]]"))).islands == ((0, 1),)


def test_a_fabric_places_its_hosts_and_entries_give_some_another_profile(load):
    keys = "fabric: topology.conf, profile: hgx-h100, nodes: [{names: n3, profile: mi300x}]"
    assert [
        (group.names, group.profile, group.path[-1]) for group in inventory(load(cluster(keys))).groups
    ] == [
        (("n0", "n1"), "hgx-h100", "s0"),
        (("n2",), "hgx-h100", "s1"),
        (("n3",), "mi300x", "s1"),
    ]


def test_without_a_cluster_profile_only_the_listed_hosts_of_a_fabric_count(load):
    found = inventory(load(cluster("fabric: topology.conf, nodes: [{names: 'n[1-2]', profile: mi300x}]")))
    assert [group.names for group in found.groups] == [("n1",), ("n2",)]


def test_a_fabrics_levels_can_be_renamed(load):
    keys = "fabric: topology.conf, profile: hgx-h100"
    assert inventory(load(cluster(keys))).levels == ("rack",)
    assert inventory(load(cluster(f"{keys}, levels: [leaf]"))).levels == ("leaf",)


RACKS = "levels: [rack], profile: mi300x, nodes: "
FABRIC = "fabric: topology.conf, profile: mi300x, "
FAULTS = [
    ("clusters: []", "clusters: must not be empty"),
    (
        "clusters:\n- name: a\n- name: a",
        "line 4, clusters[1].name: cluster 'a' is already at clusters[0].name",
    ),
    ("clusters: [{name: a.b}]", "must have only letters, digits"),
    (cluster("levels: [rack, rack]"), "levels[1]: level 'rack' is already"),
    (cluster("levels: [node]"), "'node' is implied"),
    (cluster("nodes: [{names: n, profile: mi300}]"), "unknown profile 'mi300'; the nearest is 'mi300x'"),
    (cluster("nodes: [{names: n}]"), "nodes[0]: the key 'profile' is missing"),
    (cluster(RACKS + "[{names: n}]"), "nodes[0].at: needs a domain for 'rack'"),
    (cluster(RACKS + "[{names: n, at: {rak: r}}]"), "at.rak: unknown level 'rak'; the nearest is 'rack'"),
    (cluster(RACKS + "[{names: 'n[0-', at: {rack: r}}]"), "clusters[0].nodes[0].names: "),
    (cluster(RACKS + "[{names: 'n[0-2]', at: {rack: r}}, {names: n2}]"), "node 'n2' is already at nodes[0]"),
    (cluster(RACKS + "[{names: [n, n], at: {rack: r}}]"), "node 'n' is already"),
    (cluster("fabric: topology.conf"), "needs a `profile`"),
    (cluster("fabric: notes.txt, profile: mi300x"), "notes.txt: "),
    (cluster(FABRIC + "levels: [x, y, z]"), "levels: needs one name for each"),
    (cluster(FABRIC + "nodes: [{names: n33}]"), "unknown host 'n33'; the nearest is 'n3'"),
    (cluster(FABRIC + "nodes: [{names: n3, at: {rack: r}}]"), "cannot be given with a `fabric`"),
    (TWO + "spine: [{between: [a, a], gbps: 1}]", "joins 'a' to itself"),
    (TWO + "spine: [{between: [a, bb], gbps: 1}]", "unknown cluster 'bb'; the nearest is 'b'"),
    (TWO + "spine: [{between: [a], gbps: 1}]", "must have exactly 2 entries"),
    (TWO + "spine: [{between: [a, b], gbps: 1}, {between: [b, a], gbps: 1}]", "already at spine[0]"),
    (TWO + "tenants:\n- name: t\n  floor:\n    gpu: 1", "line 6, tenants[0].floor.gpu: unknown resource"),
    (with_profile("gpus: 0") + "tenants: [{name: t, ceiling: {gpus/h100: 1}}]", "the nearest is 'H100'"),
    (with_profile("gpus: 8, model: X"), "profiles.p: a profile with GPUs needs a `vendor`"),
    (with_profile("gpus: 8, vendor: amd"), "needs a `model`"),
    (with_profile("gpus: 0, vendor: amd"), "no GPUs has no `vendor`"),
    (with_profile("cpus: 8"), "the key 'gpus' is missing"),
    (with_profile("gpus: 8, vendor: amd, model: H100"), "says that H100 is from nvidia"),
    (with_gpus("gpus: 2, islands: [[0, 2]]"), "profiles.p.islands: GPU 2 is named"),
    (with_gpus("gpus: 2, numa: [0]"), "profiles.p.numa: `numa` needs one entry for each"),
    (with_gpus("gpus: 8, wiring: linked.txt"), "gpus: is 8, but linked.txt shows 2 GPUs"),
    (with_gpus("wiring: absent.txt"), "absent.txt: cannot be read"),
]


@pytest.mark.parametrize(("text", "message"), FAULTS, ids=[message for _, message in FAULTS])
def test_a_wrong_region_is_refused_with_file_line_and_cause(load, tmp_path, text, message):
    with pytest.raises(InputError) as caught:
        load(text)
    assert str(caught.value).startswith(f"{tmp_path / 'region.yaml'}: line ")
    assert message in str(caught.value)
