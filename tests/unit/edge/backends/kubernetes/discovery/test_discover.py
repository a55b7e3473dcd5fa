"""From Nodes and ResourceSlices to an inventory."""

import random

import msgspec
import pytest

from spanloom_edge.backends.kubernetes.discovery import discover
from spanloom_schemas.errors import InputError
from spanloom_schemas.spec.edge import PROBE_ANNOTATION, Discovery, NodeReport
from spanloom_schemas.spec.hardware import Inventory, Network, Nic, Wiring
from tests.support.documents import parse_document
from tests.support.node_objects import H100, device, node, nvidia_gpu, rdma_nic, resource_slice

PRODUCT = "nvidia.com/gpu.product"
GPUS = [nvidia_gpu(2, 0x11), nvidia_gpu(0, 0x82), nvidia_gpu(1, 0x12), nvidia_gpu(3, 0x91)]
NICS = [rdma_nic("mlx5_1", 0x85, 1), rdma_nic("mlx5_0", 0x15, 0), rdma_nic("eth", 0x16, 0, rdma=False)]


def find(*objects, **config):
    nodes, slices = ([each for each in objects if each["kind"] == kind] for kind in ("Node", "ResourceSlice"))
    return discover(nodes, slices, msgspec.convert({"topology": "none"} | config, Discovery))


def profile_of(found):
    (profile,) = found.inventory.profiles.values()
    return profile


def codes(found):
    return {note.code for note in found.notes} - {"wiring_assumed"}


def places(found):
    return {name: group.path for group in found.inventory.groups for name in group.names}


def probed(wiring, **report):
    return {PROBE_ANNOTATION: msgspec.json.encode(NodeReport(wiring, "nvidia", **report)).decode()}


def test_a_labelled_node_with_a_device_plugin():
    found = find(node(resources={"nvidia.com/gpu": 8, "rdma/shared": "1k", "example.org/dongle": 1}))
    profile = profile_of(found)
    assert (profile.vendor, profile.model, profile.gpu_cores, profile.hbm_gib) == ("nvidia", "H100", 132, 80)
    assert (profile.cpus, profile.memory_gib) == (63.5, 503)
    assert profile.wiring == Wiring(8, islands=(tuple(range(8)),))
    assert found.access["n0"].gpu_resource == "nvidia.com/gpu"
    assert found.access["n0"].rdma_resources == {"rdma/shared": 1000}
    assert [note.code for note in found.notes] == ["nics_unnamed", "wiring_assumed"]
    assert not found.closed


@pytest.mark.parametrize(
    ("label", "product", "model", "hbm_gib"),
    [
        (PRODUCT, "NVIDIA-H100-PCIe", "H100", 80),
        (PRODUCT, "NVIDIA-A100-SXM4-80GB", "A100", 80),
        (PRODUCT, "A100-PCIE-40GB", "A100", 40),
        (PRODUCT, "Tesla-V100-SXM2-32GB", "V100", 32),
        (PRODUCT, "NVIDIA-GH200-480GB", "GH200", 96),
        (PRODUCT, "NVIDIA-GB200", "GB200", 186),
        (PRODUCT, "NVIDIA-L40S", "L40S", 48),
        (PRODUCT, "NVIDIA-GeForce-RTX-4090", "RTX-4090", 0),
        (PRODUCT, "NVIDIA-RTX-PRO-6000-Blackwell-Server-Edition", "RTX-PRO-6000", 0),
        ("cloud.google.com/gke-accelerator", "nvidia-rtx-pro-6000", "RTX-PRO-6000", 0),
        ("cloud.google.com/gke-accelerator", "nvidia-h100-mega-80gb", "H100", 80),
        ("cloud.google.com/gke-accelerator", "nvidia-tesla-t4", "T4", 16),
        ("eks.amazonaws.com/instance-gpu-name", "a10g", "A10G", 24),
        ("amd.com/gpu.product-name", "AMD_Instinct_MI300X_VF", "MI300X", 192),
        ("amd.com/gpu.device-id", "74a5", "MI325X", 256),
        ("beta.amd.com/gpu.device-id.740f", "4", "MI210", 64),
    ],
)
def test_every_spelling_gives_the_short_name(label, product, model, hbm_gib):
    resource = "amd.com/gpu" if "amd" in label else "nvidia.com/gpu"
    profile = profile_of(find(node(labels={label: product}, resources={resource: 4})))
    assert (profile.model, profile.hbm_gib) == (model, hbm_gib)


@pytest.mark.parametrize(
    ("product", "mib", "gib"), [("NVIDIA-L40S", 46068, 48), ("NVIDIA-H100-NVL", 95830, 94), ("X9", 8000, 8)]
)
def test_memory_is_the_figure_on_the_box_when_the_driver_is_near_it(product, mib, gib):
    assert profile_of(find(node(labels={PRODUCT: product, "nvidia.com/gpu.memory": str(mib)}))).hbm_gib == gib


def test_the_older_amd_labels_carry_their_values_in_their_keys():
    labels = {f"beta.amd.com/gpu.{key}": "2" for key in ("cu-count.120", "vram.32G", "device-id.738c")}
    profile = profile_of(find(node(labels=labels, resources={"amd.com/gpu": 2})))
    assert (profile.vendor, profile.model, profile.gpu_cores, profile.hbm_gib) == ("amd", "MI100", 120, 32)


def test_pcie_cards_are_not_assumed_to_be_an_island():
    found = find(node(labels={PRODUCT: "NVIDIA-H100-PCIe"}))
    assert (profile_of(found).wiring.islands, profile_of(found).gpu_cores) == (None, 114)
    assert codes(found) == {"wiring_unknown"}


def test_unlabelled_gpus_are_counted_and_reported():
    found = find(node(labels={}, resources={"amd.com/gpu": 1}))
    assert (profile_of(found).model, profile_of(found).wiring.gpus) == ("amd-gpu", 1)
    assert codes(found) == {"model_unknown"}


def test_a_node_with_no_gpus_is_a_cpu_node():
    found = find(node(labels={}, resources={"nvidia.com/gpu": 0}))
    assert (profile_of(found).vendor, profile_of(found).wiring.gpus) == (None, 0)
    assert not found.notes
    assert not found.closed


@pytest.mark.parametrize(
    ("labels", "resources", "how"),
    [
        ({PRODUCT: "NVIDIA-A100-SXM4-40GB-MIG-1g.5gb"}, {"nvidia.com/gpu": 56}, "MIG"),
        (H100, {"nvidia.com/gpu": 0, "nvidia.com/mig-3g.40gb": 16}, "MIG"),
        ({"cloud.google.com/gke-gpu-partition-size": "1g.5gb"}, {"nvidia.com/gpu": 7}, "MIG"),
        (H100 | {"nvidia.com/gpu.replicas": "4"}, {"nvidia.com/gpu": 32}, "time-slicing"),
        ({PRODUCT: "Tesla-T4-SHARED"}, {"nvidia.com/gpu": 4}, "time-slicing"),
        (H100, {"nvidia.com/gpu.shared": 32}, "time-slicing"),
        (
            {"cloud.google.com/gke-gpu-sharing-strategy": "time-sharing"},
            {"nvidia.com/gpu": 2},
            "time-slicing",
        ),
        (H100 | {"nvidia.com/gpu.sharing-strategy": "mps"}, {"nvidia.com/gpu": 16}, "MPS"),
        (H100 | {"nvidia.com/gpu.count": "8"}, {"nvidia.com/gpu": 16}, "sharing"),
        ({}, {"amd.com/cpx_nps4": 64}, "partitioning"),
        ({"amd.com/compute-memory-partition": "cpx_nps4"}, {"amd.com/gpu": 64}, "partitioning"),
    ],
)
def test_parts_of_gpus_are_never_counted_as_whole_ones(labels, resources, how):
    found = find(node(labels=labels, resources=resources))
    assert profile_of(found).wiring.gpus == 0
    assert found.closed["n0"].startswith(f"its GPUs are split by {how}")
    assert [(note.code, note.nodes) for note in found.notes] == [("split_gpus", ("n0",))]


def test_a_mig_strategy_with_mig_off_leaves_gpus_whole():
    labels = H100 | {"nvidia.com/mig.strategy": "single", "nvidia.com/mig.capable": "true"}
    assert profile_of(find(node(labels=labels))).wiring.gpus == 8


def test_whole_gpus_beside_mig_devices_are_used():
    found = find(node(resources={"nvidia.com/gpu": 6, "nvidia.com/mig-1g.10gb": 14}))
    assert (profile_of(found).wiring.gpus, codes(found), found.closed) == (6, {"some_split_gpus"}, {})


def test_amds_name_for_an_unpartitioned_gpu_is_the_one_to_ask_for():
    found = find(node(labels={"amd.com/gpu.device-id": "74a1"}, resources={"amd.com/spx_nps1": 8}))
    assert (profile_of(found).wiring.gpus, found.access["n0"].gpu_resource) == (8, "amd.com/spx_nps1")


def test_a_failed_gpu_costs_only_itself_and_a_restarting_plugin_closes_the_node():
    labels = H100 | {"nvidia.com/gpu.count": "8"}
    failed, restarting = node(labels=labels), node(labels=labels, resources={"nvidia.com/gpu": 0})
    failed["status"]["allocatable"]["nvidia.com/gpu"] = "7"
    assert find(failed).inventory == find(restarting).inventory == find(node(labels=labels)).inventory
    assert (find(failed).closed, find(failed).access["n0"].missing_gpus) == ({}, 1)
    assert find(restarting).closed == {"n0": "no device plugin or DRA driver offers its 8 GPUs"}


def test_a_tainted_gpu_costs_only_itself():
    tainted = GPUS[1] | {"taints": [{"key": "xid", "effect": "NoSchedule"}]}
    found = find(node(resources={}), resource_slice([GPUS[0], tainted, *GPUS[2:]]))
    assert (found.closed, found.access["n0"].tainted_gpus, "gpus_missing" in codes(found)) == ({}, (2,), True)


@pytest.mark.parametrize("key", ["nvidia.com/gpu", "amd.com/gpu"])
def test_the_vendors_own_taint_closes_no_node_whatever_else_is_tolerated(key):
    tainted = node(taints=[{"key": key, "value": "present", "effect": "NoSchedule"}])
    assert find(tainted).closed == find(tainted, tolerations=[{"key": "pool"}]).closed == {}


def test_nvidias_names_for_nics_are_rdma_resources():
    nics = {"nvidia.com/hostdev": 4, "nvidia.com/mlnxnics": 2}
    assert find(node(resources={"nvidia.com/gpu": 8} | nics)).access["n0"].rdma_resources == nics


def test_nics_with_no_rdma_device_name_are_claimed_by_address_in_the_operators_class():
    unnamed = [rdma_nic("", 0x85, 1), rdma_nic("", 0x15, 0)]
    published = resource_slice(GPUS), resource_slice(unnamed, "dra.net")
    found = find(node(resources={}), *published, device_classes={"dra.net": "roce"})
    claims = found.access["n0"].nic_claims
    assert [nic.name for nic in profile_of(found).wiring.nics] == ["NIC0", "NIC1"]
    assert (claims.device_class, claims.attribute, claims.values) == (
        "roce",
        "pciAddress",
        ("0000:15:00.0", "0000:85:00.0"),
    )


def test_only_selected_nodes_are_listed():
    nodes = node("ours", H100 | {"pool": "a"}), node("theirs", H100 | {"pool": "b"}), node("plain")
    assert list(places(find(*nodes, node_selector={"pool": "a"}))) == ["ours"]
    assert codes(find(*nodes, node_selector={"pool": "c"})) == {"no_nodes"}


@pytest.mark.parametrize(
    ("toleration", "tolerated"),
    [
        ({"key": "pool", "value": "a"}, True),
        ({"key": "pool", "value": "b"}, False),
        ({"key": "pool", "operator": "Exists"}, True),
        ({"key": "other", "operator": "Exists"}, False),
        ({"operator": "Exists"}, True),
        ({"operator": "Exists", "effect": "NoExecute"}, False),
    ],
)
def test_taints_close_a_node_unless_tolerated(toleration, tolerated):
    taints = [
        {"key": "pool", "value": "a", "effect": "NoSchedule"},
        {"key": "x", "effect": "PreferNoSchedule"},
    ]
    closed = find(node(taints=taints), tolerations=[toleration]).closed
    assert closed == ({} if tolerated else {"n0": "it has the taint pool:NoSchedule"})


def test_cordons_and_readiness_close_a_node_and_keep_the_inventory():
    found = find(node("a", unschedulable=True), node("b", ready="Unknown"))
    assert found.closed == {"a": "it is cordoned", "b": "it is not ready"}
    assert found.inventory == find(node("a"), node("b")).inventory


@pytest.mark.parametrize(
    ("preset", "levels", "labels"),
    [
        ("topograph", "spine leaf", "fabric.topograph.run/{tier-1,tier-0}"),
        ("topograph", "core spine leaf", "network.topology.nvidia.com/{core,spine,leaf}"),
        ("topograph", "datacenter spine block", "network.topology.nvidia.com/{datacenter,spine,block}"),
        ("gke", "block subblock", "cloud.google.com/gce-topology-{block,subblock}"),
        ("eks", "layer-1 layer-2 layer-3", "topology.k8s.aws/network-node-layer-{1,2,3}"),
        (
            "oci",
            "hpc-island network-block local-block",
            "oci.oraclecloud.com/rdma.{hpc_island_id,network_block_id,local_block_id}",
        ),
    ],
)
def test_presets_are_recognised_widest_first(preset, levels, labels):
    prefix, _, endings = labels.rstrip("}").partition("{")
    values = {prefix + ending: f"d{depth}" for depth, ending in enumerate(endings.split(","))}
    for topology in (preset, "auto"):
        found = find(node(labels=H100 | values), topology=topology)
        assert (found.inventory.levels, places(found)["n0"]) == (tuple(levels.split()), (*values.values(),))


def test_nodes_that_lack_a_label_share_no_domain():
    levels = [{"name": "row", "label": "dc/row"}, {"name": "rack", "label": "dc/rack"}]
    nodes = (
        node(name, H100 | {"dc/row": "w"} | rack)
        for name, rack in zip("abc", [{"dc/rack": "r"}, {}, {}], strict=True)
    )
    found = find(*nodes, topology=levels)
    assert places(found) == {"a": ("w", "r"), "b": ("w", "~b"), "c": ("w", "~c")}
    assert (found.notes[0].code, found.notes[0].nodes) == ("topology_label_missing", ("b", "c"))


def test_a_cluster_with_no_topology_labels_is_flat():
    found = find(node(), topology="auto")
    assert (found.inventory.levels, codes(found)) == ((), {"topology_unknown"})


@pytest.mark.parametrize(
    ("labels", "domain"),
    [
        ({PRODUCT: "NVIDIA-GB200", "nvidia.com/gpu.clique": "7a1c.32766"}, "7a1c.32766"),
        ({PRODUCT: "NVIDIA-GB200", "accelerator.topograph.run/domain": "nvl7"}, "nvl7"),
        (H100 | {"nvidia.com/gpu.clique": "00000000-0000-0000-0000-000000000000.0"}, None),
        (H100 | {"network.topology.nvidia.com/accelerator": "capacity-block"}, None),
    ],
)
def test_nvlink_domains(labels, domain):
    assert find(node(labels=labels)).inventory.groups[0].nvlink_domain == domain


def test_dra_gpus_are_numbered_in_pci_order_and_paired_with_nics():
    found = find(node(labels={}, resources={}), resource_slice(GPUS), resource_slice(NICS, "dra.net"))
    profile, access = profile_of(found), found.access["n0"]
    assert (profile.model, profile.hbm_gib) == ("H200", 141)
    assert found.gpu_uuids["n0"] == access.gpu_claims.values == ("GPU-11", "GPU-12", "GPU-82", "GPU-91")
    assert [name for _, name in access.gpu_claims.devices] == ["gpu-2", "gpu-1", "gpu-0", "gpu-3"]
    # The last GPU shares a root with neither NIC, and its socket is not known.
    assert profile.wiring.nics == (Nic("mlx5_0", (0, 1, 3)), Nic("mlx5_1", (2, 3)))
    assert (access.gpu_resource, access.nic_claims.values) == (None, ("0000:15:00.0", "0000:85:00.0"))


def test_a_gpu_is_on_the_socket_of_the_nic_under_its_root():
    found = find(node(resources={}), resource_slice(GPUS[:3]), resource_slice(NICS, "dra.net"))
    assert profile_of(found).wiring.numa == (0, 0, 1)


def test_amd_gpus_are_claimed_by_address():
    attributes = {"type": "amdgpu", "productName": "AMD_Instinct_MI325X"}
    gpus = [device(f"g{n}", attributes | {"pciAddr": f"000{n}:00:02.0"}, computeUnits="304") for n in (2, 1)]
    found = find(node(labels={}, resources={}), resource_slice(gpus, "gpu.amd.com"))
    claims = found.access["n0"].gpu_claims
    assert (claims.domain, claims.attribute) == ("gpu.amd.com", "pciAddr")
    assert claims.values == ("0001:00:02.0", "0002:00:02.0")
    assert (profile_of(found).vendor, profile_of(found).model, found.gpu_uuids) == ("amd", "MI325X", {})


def test_only_the_newest_generation_of_a_pool_counts():
    found = find(node(resources={}), resource_slice(GPUS), resource_slice(GPUS[:2], generation=2))
    assert found.gpu_uuids == {"n0": ("GPU-11", "GPU-82")}


def test_the_beta_shape_of_a_slice_means_the_same():
    beta = [{"name": gpu["name"], "basic": {k: gpu[k] for k in ("attributes", "capacity")}} for gpu in GPUS]
    assert find(node(), resource_slice(beta)) == find(node(), resource_slice(GPUS))


@pytest.mark.parametrize(
    ("published", "why"),
    [
        (resource_slice(GPUS, count=2), "gpu.nvidia.com has published only some of its ResourceSlices"),
        (resource_slice([nvidia_gpu(0, 1, type="mig")]), "its GPUs are split by MIG"),
        (resource_slice([*GPUS, nvidia_gpu(9, 1, productName="NVIDIA L4")]), "it has GPUs of several models"),
        (
            resource_slice([NICS[0] | {"taints": [{"key": "down", "effect": "NoSchedule"}]}], "dra.net"),
            "its device pci-85 has the taint down",
        ),
    ],
)
def test_slices_that_cannot_be_used_close_the_node(published, why):
    assert find(node(resources={}), published).closed == {"n0": why}


def test_two_allocators_are_reported():
    found = find(node(), resource_slice(GPUS))
    assert (found.access["n0"].gpu_resource, codes(found)) == (None, {"two_allocators"})


def test_the_probe_adds_what_labels_lack():
    wiring = Wiring(2, islands=(), numa=(0, 1), nics=(Nic("mlx5_4", (0, 1)),))
    annotations = probed(wiring, product="NVIDIA L40S", uuids=("GPU-a", "GPU-b"), nic_gbps=200)
    found = find(node(labels={}, resources={"nvidia.com/gpu": 2}, annotations=annotations))
    profile = profile_of(found)
    assert (profile.wiring, profile.model, profile.nic_gbps) == (wiring, "L40S", 200)
    assert (found.gpu_uuids, found.notes) == ({"n0": ("GPU-a", "GPU-b")}, ())


def test_the_probe_exposes_mig_that_no_label_shows():
    found = find(node(labels={}, annotations=probed(Wiring(8), partitioned=tuple(range(8)))))
    assert found.closed == {"n0": "its GPUs are split by MIG"}


@pytest.mark.parametrize(
    "annotations",
    [
        {PROBE_ANNOTATION: "{"},
        {PROBE_ANNOTATION: '{"wiring": {"gpus": 4, "islands": [[0, 9]]}}'},
        probed(Wiring(3, islands=())),
        probed(Wiring(4, islands=()), pci_addresses=("a", "b", "c", "d")),
    ],
)
def test_a_report_that_does_not_fit_is_ignored(annotations):
    found = find(node(resources={}, annotations=annotations), resource_slice(GPUS))
    assert found.inventory == find(node(resources={}), resource_slice(GPUS)).inventory
    assert codes(found) == {"probe_ignored"}


def test_the_first_profile_by_name_that_matches_overrides_what_it_states():
    profiles = {
        "too-late": {"matches": ["*"], "model": "wrong"},
        "other-size": {"matches": ["*H100*"], "gpus": 4, "model": "wrong"},
        "ours": {
            **{"matches": ["nvidia h100 *"], "gpus": 8, "model": "H100-SXM", "cpus": 200, "memory_gib": 400},
            **{"islands": [[3, 2], [0, 1], [4]], "nics": [{"name": "ib0", "gpus": [0]}], "nic_gbps": 400},
        },
    }
    profile = profile_of(find(node(), profiles=profiles))
    assert (profile.model, profile.hbm_gib, profile.cpus, profile.memory_gib) == ("H100-SXM", 80, 63.5, 400)
    assert (profile.wiring, profile.nic_gbps) == (Wiring(8, ((0, 1), (2, 3)), nics=(Nic("ib0", (0,)),)), 400)


def test_a_declared_network_and_island_speed_reach_the_inventory():
    found = find(
        node(),
        topology=[{"name": "rack", "label": "dc/rack"}],
        network={"oversubscription": {"rack": 3}, "rails": "rack"},
        profiles={"ours": {"matches": ["*"], "island_gbps": 2400}},
    )
    assert found.inventory.network == Network({"rack": 3}, rails="rack")
    assert profile_of(found).island_gbps == 2400


@pytest.mark.parametrize(
    "network", [{"oversubscription": {"pod": 7}}, {"rails": "pod"}, {"dragonfly": {"link_gbps": 200}}]
)
def test_a_network_whose_levels_the_cluster_lacks_is_left_out_with_a_note(network):
    found = find(node(), network=network)
    assert (found.inventory.network, codes(found)) == (None, {"network_ignored"})


def test_discovered_nodes_cannot_be_a_torus():
    with pytest.raises(msgspec.ValidationError, match="cannot be a torus"):
        find(node(), network={"torus": {"shape": [1], "link_gbps": 200}})


def test_a_profile_names_unlabelled_gpus_by_their_instance_type():
    profiles = {"big": {"matches": ["big-*"], "model": "H200"}}
    found = find(node(labels={"node.kubernetes.io/instance-type": "big-8"}), profiles=profiles)
    assert (profile_of(found).model, profile_of(found).hbm_gib, codes(found)) == ("H200", 141, set())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("topology: gcp", "gke"),
        ("topology: [{name: node, label: a}]", "must differ"),
        ("tolerations: [{value: a}]", "needs a `key`"),
        ("profiles: {p: {matches: []}}", "needs a pattern"),
        ("profiles: {p: {matches: [a], numa: [0]}}", "need `gpus`"),
        ("profiles: {p: {matches: [a], gpus: 2, islands: [[0, 2]]}}", "GPU 2 is named"),
    ],
)
def test_bad_settings_are_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_document(text, Discovery)


def test_order_and_irrelevant_changes_leave_the_result_alone():
    def cluster(seed):
        chance, objects = random.Random(seed), []
        for n in range(40):
            noise = {"nvidia.com/gfd.timestamp": str(chance.random())}
            labels = H100 | noise | ({"fabric.topograph.run/tier-0": f"s{n % 3}"} if n % 7 else {})
            objects.append(node(f"n{n}", labels, {} if n % 2 else None, unschedulable=n % 5 == 0))
            objects[-1]["status"]["allocatable"]["memory"] = f"{528000000 + chance.randrange(999)}Ki"
            if n % 2:
                objects.append(resource_slice(chance.sample(GPUS, 4), node=f"n{n}"))
        chance.shuffle(objects)
        return find(*objects, topology="auto")

    first = cluster(0)
    assert len(first.inventory.profiles) == 2
    assert msgspec.json.encode(cluster(1)) == msgspec.json.encode(first)


@pytest.mark.parametrize("figure", ["0", "65", "1e30", "-1", "9E", "many", ""])
def test_absurd_figures_still_give_an_inventory_that_the_log_accepts(figure):
    labels = {PRODUCT: "-", "nvidia.com/gpu.count": figure, "nvidia.com/gpu.memory": figure}
    inventory = find(
        node(labels=labels, resources=dict.fromkeys(("nvidia.com/gpu", "cpu", "memory"), figure))
    ).inventory
    assert msgspec.json.decode(msgspec.json.encode(inventory), type=Inventory) == inventory
    assert inventory.groups[0].names == ("n0",)
