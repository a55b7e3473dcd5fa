"""Bare metal or a virtual machine."""

import json

import pytest

from spanloom_edge.backends.kubernetes.discovery import discover
from spanloom_edge.node_probe.sysfs import find_machine
from spanloom_schemas.spec.edge import PROBE_ANNOTATION, Discovery, MatchedProfile
from tests.support.fake_machine import write
from tests.support.node_objects import H100, node

OURS, TYPE = "spanloom.io/machine", "node.kubernetes.io/instance-type"
FLAG = "feature.node.kubernetes.io/cpu-cpuid.HYPERVISOR"
HYPERVISOR = "feature.node.kubernetes.io/cpu-model.hypervisor"


def machine_of(labels, settings=None, **fields):
    found = discover([node(labels=H100 | labels, **fields)], [], settings or Discovery())
    (profile,) = found.inventory.profiles.values()
    return profile.machine


@pytest.mark.parametrize(
    ("labels", "provider", "expected"),
    [
        ({FLAG: "true"}, "", "virtual"),
        ({HYPERVISOR: "kvm"}, "", "virtual"),
        ({HYPERVISOR: "none"}, "", "bare_metal"),
        ({TYPE: "p5.48xlarge"}, "aws:///us-east-1a/i-1", "virtual"),
        ({TYPE: "g4dn.metal"}, "aws:///us-east-1a/i-1", "bare_metal"),
        ({TYPE: "c3-standard-192-metal"}, "gce://project/zone/n0", "bare_metal"),
        ({TYPE: "BM.GPU.H100.8"}, "", "bare_metal"),
        ({TYPE: "VM.GPU.A10.2"}, "", "virtual"),
        ({OURS: "bare_metal", FLAG: "true"}, "", "bare_metal"),
        ({OURS: "virtual", TYPE: "g4dn.metal"}, "", "virtual"),
    ],
)
@pytest.mark.parametrize("default", ["bare_metal", "virtual"])
def test_labels_say_what_a_node_is(labels, provider, expected, default):
    assert machine_of(labels, Discovery(machine=default), providerID=provider) == expected


def test_a_profile_outranks_the_probe_which_outranks_labels_and_the_default():
    probed = {PROBE_ANNOTATION: json.dumps({"wiring": {"gpus": 8}, "machine": "bare_metal"})}
    stated = Discovery(profiles={"ours": MatchedProfile(("*H100*",), machine="virtual")})
    assert machine_of({TYPE: "k3s"}, Discovery(machine="virtual")) == "virtual"
    assert machine_of({FLAG: "true"}, Discovery(machine="virtual"), annotations=probed) == "bare_metal"
    assert machine_of({}, stated, annotations=probed) == "virtual"


def test_a_misspelt_label_is_noted_and_ignored():
    found = discover([node(labels=H100 | {OURS: "vm"})], [], Discovery())
    assert [note.nodes for note in found.notes if note.code == "machine_label_ignored"] == [("n0",)]


@pytest.mark.parametrize(
    ("processor", "vendor", "expected"),
    [
        ("cpu:type:x86,ven0000fam0006mod008F:feature:,0000,009E,009F,00C0", "Dell Inc.", "virtual"),
        ("cpu:type:x86,ven0000fam0006mod009F:feature:,0000,009E,00C0", "Dell Inc.", "bare_metal"),
        ("cpu:type:aarch64:feature:,0000,009F", "QEMU", "virtual"),
        ("cpu:type:aarch64:feature:,0000,009F", "NVIDIA", None),
    ],
)
def test_the_probe_asks_the_processor_and_then_the_firmware(tmp_path, processor, vendor, expected):
    write(tmp_path, {"devices/system/cpu/modalias": processor, "class/dmi/id/sys_vendor": vendor})
    assert find_machine(tmp_path) == expected
