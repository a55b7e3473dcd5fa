"""Finds a node's whole GPUs from its labels, resources and DRA devices, and how a pod requests them."""

import re
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from spanloom_edge.backends.kubernetes.discovery.models import AMD_PRODUCTS
from spanloom_edge.backends.kubernetes.discovery.objects import Node
from spanloom_edge.backends.kubernetes.discovery.results import Claimable, NoteCollector
from spanloom_edge.backends.kubernetes.discovery.slices import GPU_DRIVERS, NodeDevices, gpu_claims
from spanloom_schemas.errors import count
from spanloom_schemas.spec.edge import NodeReport
from spanloom_schemas.spec.hardware import MAX_GPUS_PER_NODE, Vendor
from spanloom_schemas.spec.products import short_name

_CLOUD_PRODUCTS = (
    "cloud.google.com/gke-accelerator",
    "eks.amazonaws.com/instance-gpu-name",
    "karpenter.k8s.aws/instance-gpu-name",
)
# AMD's labeller writes `amd.com/gpu.vram=192G`, and the older `beta.amd.com/gpu.vram.192G=COUNT`.
_AMD_LABEL = re.compile(r"(?:beta\.)?amd\.com/gpu\.(product-name|device-id|vram|cu-count)(?:\.(.+))?")


class GpuLabels(Struct, frozen=True):
    """What the vendors' and clouds' labels say of a node's GPUs. Zero or empty where they say nothing."""

    vendor: Vendor | None = None
    product: str = ""
    count: int = 0
    cores: int = 0
    hbm_mib: int = 0
    split_by: str | None = None  # what makes the advertised GPUs less than whole


def read_labels(labels: Mapping[str, str]) -> GpuLabels:
    # A host with NVIDIA cards may also have AMD graphics built in, but hardly the other way round.
    if "nvidia.com/gpu.product" not in labels and (amd := _amd(labels)):
        return amd
    product = next((labels[key] for key in ("nvidia.com/gpu.product", *_CLOUD_PRODUCTS) if key in labels), "")
    count = _int_or_zero(labels.get("nvidia.com/gpu.count", ""))
    is_nvidia = "nvidia.com/gpu.product" in labels or count or product.startswith("nvidia")
    return GpuLabels(
        "nvidia" if is_nvidia else None,
        product,
        count,
        hbm_mib=_int_or_zero(labels.get("nvidia.com/gpu.memory", "")),
        split_by=_nvidia_split(labels, product),
    )


def _nvidia_split(labels: Mapping[str, str], product: str) -> str | None:
    # `nvidia.com/mig.strategy` says nothing here: it is `single` on nodes with MIG off, too.
    if "-MIG-" in product or "cloud.google.com/gke-gpu-partition-size" in labels:
        return "MIG"
    strategy = labels.get("nvidia.com/gpu.sharing-strategy", "none")
    if strategy == "none":
        strategy = labels.get("cloud.google.com/gke-gpu-sharing-strategy", "none")
    if strategy == "mps":
        return "MPS"
    replicas = _int_or_zero(labels.get("nvidia.com/gpu.replicas", ""))
    return "time-slicing" if strategy != "none" or replicas > 1 or product.endswith("-SHARED") else None


def _amd(labels: Mapping[str, str]) -> GpuLabels | None:
    values: dict[str, str] = {}
    counts: dict[str, int] = {}
    for key in sorted(key for key in labels if "amd.com/gpu." in key):
        if match := _AMD_LABEL.fullmatch(key):
            kind, in_key = match.groups()
            values.setdefault(kind, in_key or labels[key])
            if in_key and key.startswith("beta."):
                counts[kind] = counts.get(kind, 0) + _int_or_zero(labels[key])
    partition = labels.get("amd.com/compute-memory-partition", "")
    if not (values or partition):
        return None
    return GpuLabels(
        "amd",
        values.get("product-name") or AMD_PRODUCTS.get(values.get("device-id", ""), ""),
        max(counts.values(), default=0),
        _int_or_zero(values.get("cu-count", "")),
        _int_or_zero(values.get("vram", "").removesuffix("G")) * 1024,
        None if partition[:3] in ("", "spx") else "partitioning",
    )


def _int_or_zero(text: str) -> int:
    return int(text) if re.fullmatch(r"[0-9]{1,8}", text) else 0


GPU_RESOURCES: dict[Vendor, str] = {"nvidia": "nvidia.com/gpu", "amd": "amd.com/gpu"}

# Under its `mixed` naming, AMD's plugin calls a GPU by its mode, and SPX is the whole GPU.
_WHOLE = re.compile(r"nvidia\.com/gpu|amd\.com/(?:gpu|spx_nps\d)")
_PARTS = re.compile(r"nvidia\.com/(?:(mig-.+)|(gpu\.shared))|amd\.com/([dtqc]px_nps\d)")
_SPLIT_BY = ("MIG", "time-slicing", "partitioning")  # for each group of the pattern


class Gpus(Struct, frozen=True):
    count: int = 0
    vendor: Vendor | None = None
    product: str = ""
    cores: int = 0
    hbm_mib: float = 0
    resource: str | None = None
    claims: Claimable | None = None
    closed: str | None = None
    missing: int = 0


def find_gpus(node: Node, devices: NodeDevices, report: NodeReport | None, notes: NoteCollector) -> Gpus:
    name, known = node.metadata.name, _known(node, report)
    resources = sorted(key for key in _offered(node) if _WHOLE.fullmatch(key))
    split_by = devices.split_by or _parts_offered(node)
    if devices.gpus:
        gpus = _published(devices, known)
        if resources:
            notes.add("two_allocators", name)
    elif resources:
        gpus = _advertised(node, resources, known)
        if hidden := known.split_by or _split_unlabelled(gpus, known, report):
            return _split(name, hidden, notes)
    elif split_by := split_by or known.split_by or _split_unlabelled(Gpus(), known, report):
        return _split(name, split_by, notes)
    else:
        gpus = _not_offered(name, known, notes)
    if gpus.count > MAX_GPUS_PER_NODE:
        gpus = Gpus(closed=f"more than {MAX_GPUS_PER_NODE} GPUs")
    if gpus.closed:
        notes.add("unsupported_gpus", name, detail=gpus.closed)
        return Gpus(closed=f"it has {gpus.closed}")
    if split_by:
        notes.add("some_split_gpus", name, detail=split_by)
    return _less_withdrawn(node, gpus, devices, notes)


def _less_withdrawn(node: Node, gpus: Gpus, devices: NodeDevices, notes: NoteCollector) -> Gpus:
    """Notes the GPUs that a device plugin has withdrawn, or that a DRA driver has tainted."""
    offered = (
        int(node.allocatable(gpus.resource)) if gpus.resource else gpus.count - len(devices.tainted_gpus)
    )
    if offered == gpus.count:
        return gpus
    notes.add("gpus_missing", node.metadata.name, detail=f"{offered} of {count(gpus.count, 'GPU')}")
    if not offered:
        return replace(gpus, closed=f"no device plugin or DRA driver offers its {count(gpus.count, 'GPU')}")
    return replace(gpus, missing=gpus.count - offered if gpus.resource else 0)


def _known(node: Node, report: NodeReport | None) -> GpuLabels:
    """Returns what the labels say, with the gaps filled from the probe's report."""
    labelled = read_labels(node.metadata.labels)
    if report is None or report.vendor is None or labelled.vendor not in (None, report.vendor):
        return labelled
    return replace(
        labelled,
        vendor=report.vendor,
        product=labelled.product or report.product,
        count=labelled.count or report.wiring.gpus,
        hbm_mib=labelled.hbm_mib or report.hbm_mib,
    )


def _offered(node: Node) -> list[str]:
    # The kubelet keeps a resource at zero long after its plugin has gone.
    return [key for key in {*node.status.capacity, *node.status.allocatable} if node.capacity(key) >= 1]


def _parts_offered(node: Node) -> str | None:
    matches = filter(None, map(_PARTS.fullmatch, _offered(node)))
    return min((_SPLIT_BY[match.lastindex - 1] for match in matches if match.lastindex), default=None)


def _published(devices: NodeDevices, known: GpuLabels) -> Gpus:
    first, claims = devices.gpus[0], gpu_claims(devices.gpus)
    if len({(gpu.driver, short_name(gpu.text("productName"))) for gpu in devices.gpus}) > 1:
        return Gpus(closed="GPUs of several models")
    if claims is None:
        return Gpus(closed="GPUs that no UUID or PCI address tells apart")
    return Gpus(
        len(devices.gpus),
        GPU_DRIVERS[first.driver],
        first.text("productName") or known.product,
        int(first.capacity("computeUnits")) or known.cores,
        min(gpu.capacity("memory") for gpu in devices.gpus) / 2**20 or known.hbm_mib,
        claims=claims,
    )


def _advertised(node: Node, resources: list[str], known: GpuLabels) -> Gpus:
    if len(resources) > 1:
        return Gpus(closed=f"GPUs under several names ({', '.join(resources)})")
    vendor: Vendor = "amd" if resources[0].startswith("amd") else "nvidia"
    if known.vendor not in (None, vendor):
        known = GpuLabels()
    # Capacity, unlike allocatable, stays as it is when a GPU fails, so the others keep their indices.
    count = int(node.capacity(resources[0]))
    return Gpus(count, vendor, known.product, known.cores, known.hbm_mib, resources[0])


def _split_unlabelled(gpus: Gpus, known: GpuLabels, report: NodeReport | None) -> str | None:
    whole = report.wiring.gpus - len(report.partitioned) if report and report.wiring.gpus else None
    if report and report.partitioned and (whole == 0 or gpus.count > (whole or 0)):
        return "MIG" if report.vendor == "nvidia" else "partitioning"
    # Sharing multiplies the count. Any other excess is a stale label, or a GPU that has come back.
    if known.count and known.vendor == gpus.vendor and gpus.count >= 2 * known.count:
        return "sharing (more are offered than the node has)"
    return None


def _not_offered(node: str, known: GpuLabels, notes: NoteCollector) -> Gpus:
    """Returns the labelled GPUs when nothing offers them, so a driver's restart does not remove them."""
    if known.vendor and known.count:
        resource = GPU_RESOURCES[known.vendor]
        return Gpus(known.count, known.vendor, known.product, known.cores, known.hbm_mib, resource)
    if known.vendor or known.product:
        notes.add("gpus_uncounted", node, detail=f"{short_name(known.product) or known.vendor} GPUs")
    return Gpus()


def _split(node: str, split_by: str, notes: NoteCollector) -> Gpus:
    notes.add("split_gpus", node, detail=split_by)
    return Gpus(closed=f"its GPUs are split by {split_by}")
