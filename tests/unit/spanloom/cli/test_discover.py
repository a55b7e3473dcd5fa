"""`discover` on each way of saving nodes, and `probe`."""

import json
from pathlib import Path

import pytest
import yaml

from tests.support.fake_machine import FakeMachine
from tests.support.node_objects import node, nvidia_gpu, resource_slice

LISTED = {
    "kind": "List",
    "items": [node(resources={}), {"kind": "Pod"}, resource_slice([nvidia_gpu(0, 17), nvidia_gpu(1, 18)])],
}
DESCRIBED = """\
Name:               left
Labels:             beta.amd.com/gpu.device-id.74a1=8
                    node-role.kubernetes.io/worker=
Annotations:        a.example/note: x=y
Taints:             pool=train:NoSchedule
Unschedulable:      false
Conditions:
  Type    Status  Reason
  ----    ------  ------
  Ready   True    KubeletReady
Capacity:
  amd.com/gpu:  8
Allocatable:
  amd.com/gpu:  8
  cpu:          96
System Info:
  Machine ID:   1


Name:               right
Labels:             nvidia.com/gpu.count=2
                    nvidia.com/gpu.product=NVIDIA-L4
"""


@pytest.fixture
def discover(spanloom):
    def run(text, *options):
        Path("saved.txt").write_text(text)
        return json.loads(spanloom("discover", "saved.txt", "--json", *options).stdout)

    return run


def kinds(found):
    profiles = found["inventory"]["profiles"]
    pairs = (
        (name, profiles[group["profile"]])
        for group in found["inventory"]["groups"]
        for name in group["names"]
    )
    return {name: (profile["wiring"]["gpus"], profile.get("model")) for name, profile in pairs}


@pytest.mark.parametrize("text", [json.dumps(LISTED), yaml.dump(LISTED), yaml.dump_all(LISTED["items"])])
def test_kubectl_get(discover, text):
    found = discover(text)
    assert (kinds(found), found["gpu_uuids"]) == ({"n0": (2, "H200")}, {"n0": ["GPU-11", "GPU-12"]})
    assert found["status_assumed"] == []


def test_kubectl_describe(discover):
    found = discover(DESCRIBED)
    assert kinds(found) == {"left": (8, "MI300X"), "right": (2, "L4")}
    assert (found["closed"], found["status_assumed"]) == (
        {"left": "it has the taint pool:NoSchedule"},
        ["right"],
    )


@pytest.mark.parametrize(
    "text",
    [
        "nvidia.com/gpu.product=NVIDIA-B200\nnvidia.com/gpu.count=8\n",
        "nvidia.com/gpu.product=NVIDIA-B200,nvidia.com/gpu.count=8",
        "  nvidia.com/gpu.product: NVIDIA-B200\n  nvidia.com/gpu.count: 8\n",
        '{"nvidia.com/gpu.product": "NVIDIA-B200", "nvidia.com/gpu.count": "8"}',
    ],
)
def test_a_list_of_labels_is_a_node_named_for_its_file(discover, text):
    assert kinds(discover(text)) == {"saved": (8, "B200")}


def test_a_slice_with_no_node_and_cut_short(discover):
    whole = resource_slice([nvidia_gpu(0, 17)])
    found = discover(json.dumps(whole | {"spec": {"devices": whole["spec"]["devices"]}}))
    assert (kinds(found), found["status_assumed"]) == ({"n0": (1, "H200")}, ["n0"])


def test_an_edges_settings_apply(discover):
    discovery = {"tolerations": [{"key": "pool", "operator": "Exists"}]}
    edge = {"region": "r", "cluster": "c", "advertise": {"address": "edge"}, "discovery": discovery}
    Path("edge.json").write_text(json.dumps(edge))
    assert discover(DESCRIBED, "--edge", "edge.json")["closed"] == {}


def test_the_table_and_the_notes(spanloom):
    Path("saved.txt").write_text(DESCRIBED)
    lines = spanloom("discover", "saved.txt").stdout.splitlines()
    assert ["left", "-", "-", "MI300X", "8", "192", "8", "0", "amd.com/gpu"] in map(str.split, lines)
    assert "left: Takes no new work: it has the taint pool:NoSchedule." in lines


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "has no Nodes"),
        (b"kind: Pod", "has no Nodes"),
        (b"caf\xe9: x", "UTF"),
        (b"just words", "expected the output of"),
        (b"key: [unclosed", "line 1"),
        (b'{"kind": "Node",', "not valid JSON"),
        (b"[" * 5000, "nested"),
        (b"kind: Node\nmetadata: {name: a, labels: [x]}", "metadata.labels"),
        (b"kind: ResourceSlice\nspec: {}", "driver"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(spanloom, content, cause):
    Path("saved.txt").write_bytes(content)
    said = spanloom("discover", "saved.txt", status=2).stderr
    assert said.startswith("Error: saved.txt: ")
    assert cause in said


def test_probe_shows_the_machine(spanloom, tmp_path, monkeypatch):
    machine = FakeMachine(tmp_path)
    machine.add_nvidia_smi()
    monkeypatch.setenv("PATH", str(machine.tools))
    lines = spanloom("probe", "--sysfs", "sys").stdout.splitlines()
    assert lines[0] == "4 GPUs (NVIDIA H100 NVL), 2 NICs."
    assert lines[-1].split() == ["3", "0000:84:00.0", "1", "1", "mlx5_2"]
