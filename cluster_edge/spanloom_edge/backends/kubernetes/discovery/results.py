"""The results of discovery, and the notes that tell an operator about unexpected nodes."""

from collections import defaultdict

from msgspec import Struct, field

from spanloom_schemas.spec.hardware import Inventory


class Claimable(Struct, frozen=True):
    """A node's GPUs or NICs under DRA. Entry `i` of each tuple is GPU `i`, or NIC `i` of the wiring.

    `device.attributes[domain].attribute in [values]` selects exactly the devices with those values.
    """

    driver: str
    device_class: str
    domain: str
    attribute: str
    values: tuple[str, ...]
    devices: tuple[tuple[str, str], ...]  # (pool, device), as a claim's allocation names them


class Access(Struct, frozen=True):
    """How a pod asks for one node's devices. A node with GPUs has `gpu_claims` or else `gpu_resource`."""

    gpu_resource: str | None = None  # such as `nvidia.com/gpu`
    gpu_claims: Claimable | None = None
    rdma_resources: dict[str, int] = field(default_factory=dict)  # allocatable, by name
    nic_claims: Claimable | None = None
    missing_gpus: int = 0  # how many the device plugin has withdrawn; it does not say which
    tainted_gpus: tuple[int, ...] = ()  # which the DRA driver will not give out
    nvlink_clique: str | None = None  # where NVLink to other nodes needs a channel of a ComputeDomain


class Note(Struct, frozen=True, order=True):
    """A rule that discovery applied because something was missing or unexpected."""

    code: str
    message: str  # what was seen, and what was made of it
    remedy: str
    nodes: tuple[str, ...] = ()


class Discovered(Struct, frozen=True):
    """A cluster's hardware. It does not depend on the order of the nodes and slices."""

    inventory: Inventory  # every node that the selector matches
    closed: dict[str, str]  # why a node takes no new work: a cordon, a taint, NotReady, MIG...
    gpu_uuids: dict[str, tuple[str, ...]]  # by GPU index, for the nodes where they are known
    access: dict[str, Access]  # for every node
    notes: tuple[Note, ...]


_PROBE_OR_PROFILE = "run the node probe, or add a profile that matches"
_RULES = {
    "no_nodes": ("No node matches the selector, so the cluster is empty.", "check `node_selector`"),
    "split_gpus": (
        "The GPUs are split by {}. The node is listed with no GPUs, and takes no work.",
        "turn that off, or leave the node out of `node_selector`",
    ),
    "some_split_gpus": (
        "Some GPUs are split by {}. Only the whole ones are counted.",
        "keep split and whole GPUs on different nodes, so that GPU indices match the vendor's",
    ),
    "gpus_missing": (
        "Only {} are offered. Workers get only those.",
        "check the device plugin or DRA driver on the node, and its GPUs",
    ),
    "gpus_uncounted": (
        "Labels name {}, but nothing offers or counts them. The node is listed with no GPUs.",
        "install the vendor's device plugin or DRA driver",
    ),
    "unsupported_gpus": (
        "It has {}. The node is listed with no GPUs, and takes no work.",
        "leave the node out of `node_selector`",
    ),
    "two_allocators": (
        "A device plugin and a DRA driver both offer the GPUs. Workers use DRA.",
        "remove the device plugin, or both may give out the same GPU",
    ),
    "model_unknown": (
        "Nothing names the GPU model, so it is called {}, like all such nodes' GPUs.",
        f"install the vendor's node labeller, {_PROBE_OR_PROFILE}",
    ),
    "wiring_assumed": (
        "The wiring is not known. All GPUs are taken as one island, as is usual for {}.",
        _PROBE_OR_PROFILE,
    ),
    "wiring_unknown": ("The wiring is not known. A tensor group may use any of the GPUs.", _PROBE_OR_PROFILE),
    "probe_ignored": (
        "The probe's report is ignored: {}.",
        "read the log of the node's probe, or restart it",
    ),
    "nics_unnamed": (
        "{} is allocatable, but nothing names the NICs, so jobs that ask for `rdma_gbps` do not run here.",
        _PROBE_OR_PROFILE,
    ),
    "nic_speed_unknown": (
        "The NICs' speed is not known, so jobs that ask for `rdma_gbps` do not run here.",
        _PROBE_OR_PROFILE,
    ),
    "machine_label_ignored": (
        "The label spanloom.io/machine has an unknown value, so it is ignored.",
        "set it to `bare_metal` or `virtual`",
    ),
    "topology_unknown": (
        "No topology label is found, so the cluster is taken as flat.",
        "label the nodes and list the labels in `topology`, or set it to `none`",
    ),
    "network_ignored": (
        "`network` needs {}, which the cluster lacks, so it is taken as a plain tree.",
        "check the levels that `network` and `topology` name, and the nodes' labels",
    ),
    "topology_label_missing": (
        "The label {} is missing. The node is alone in a domain of its own at that level.",
        "label the node",
    ),
}


class NoteCollector:
    """Collects the nodes to which each rule applied."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[str, str], list[str]] = defaultdict(list)

    def add(self, code: str, *nodes: str, detail: str = "") -> None:
        self._nodes[code, detail] += nodes

    def collected(self) -> tuple[Note, ...]:
        return tuple(
            Note(code, _RULES[code][0].format(detail), _RULES[code][1], tuple(sorted(nodes)))
            for (code, detail), nodes in sorted(self._nodes.items())
        )
