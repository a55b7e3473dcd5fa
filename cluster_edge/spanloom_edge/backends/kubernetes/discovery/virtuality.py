"""Whether a node is bare metal or a virtual machine."""

import re

from spanloom_edge.backends.kubernetes.discovery.notes import Notebook
from spanloom_edge.backends.kubernetes.discovery.objects import Node
from spanloom_schemas.spec.hardware import Machine

_OWN_LABEL = "spanloom.io/machine"
_OWN_VALUES: dict[str, Machine] = {"bare_metal": "bare_metal", "virtual": "virtual"}
_FEATURES = "feature.node.kubernetes.io/"
_METAL_TYPE = re.compile(r"^BM\.|(^|[-.])metal($|[-.])")  # BM.GPU.H100.8, g4dn.metal, m7i.metal-24xl
_CLOUDS = ("aws:", "gce:", "azure:")  # whose nodes are virtual unless their type says otherwise


def find_machine(
    node: Node, stated: Machine | None, probed: Machine | None, notebook: Notebook
) -> Machine | None:
    labels = node.metadata.labels
    own = _OWN_VALUES.get(labels.get(_OWN_LABEL, ""))
    if _OWN_LABEL in labels and own is None:
        notebook.add("machine_label_ignored", node.metadata.name)
    return own or stated or probed or _by_instance_type(node) or _by_features(labels)


def _by_instance_type(node: Node) -> Machine | None:
    kind = node.metadata.labels.get("node.kubernetes.io/instance-type", "")
    if _METAL_TYPE.search(kind):
        return "bare_metal"
    return (
        "virtual" if kind.startswith("VM.") or (kind and node.spec.provider_id.startswith(_CLOUDS)) else None
    )


def _by_features(labels: dict[str, str]) -> Machine | None:
    """As Node Feature Discovery labels them."""
    if labels.get(f"{_FEATURES}cpu-cpuid.HYPERVISOR") == "true":
        return "virtual"
    hypervisor = labels.get(f"{_FEATURES}cpu-model.hypervisor")
    return None if hypervisor is None else "bare_metal" if hypervisor == "none" else "virtual"
