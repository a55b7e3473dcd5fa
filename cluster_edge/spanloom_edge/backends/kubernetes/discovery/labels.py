"""What the vendors' labellers and the clouds say about a node's GPUs."""

import re
from collections.abc import Mapping

from msgspec import Struct

from spanloom_edge.backends.kubernetes.discovery.models import AMD_PRODUCTS
from spanloom_schemas.spec.hardware import Vendor

_CLOUD_PRODUCTS = (
    "cloud.google.com/gke-accelerator",
    "eks.amazonaws.com/instance-gpu-name",
    "karpenter.k8s.aws/instance-gpu-name",
)
# AMD's labeller writes `amd.com/gpu.vram=192G`, and the older `beta.amd.com/gpu.vram.192G=COUNT`.
_AMD_LABEL = re.compile(r"(?:beta\.)?amd\.com/gpu\.(product-name|device-id|vram|cu-count)(?:\.(.+))?")


class Labelled(Struct, frozen=True):
    """Zero or empty where no label says."""

    vendor: Vendor | None = None
    product: str = ""
    count: int = 0
    cores: int = 0
    hbm_mib: int = 0
    split_by: str | None = None  # what makes the advertised GPUs less than whole


def read_labels(labels: Mapping[str, str]) -> Labelled:
    # A host with NVIDIA cards may also have AMD graphics built in, but hardly the other way round.
    if "nvidia.com/gpu.product" not in labels and (amd := _amd(labels)):
        return amd
    product = next((labels[key] for key in ("nvidia.com/gpu.product", *_CLOUD_PRODUCTS) if key in labels), "")
    count = _whole(labels.get("nvidia.com/gpu.count", ""))
    is_nvidia = "nvidia.com/gpu.product" in labels or count or product.startswith("nvidia")
    return Labelled(
        "nvidia" if is_nvidia else None,
        product,
        count,
        hbm_mib=_whole(labels.get("nvidia.com/gpu.memory", "")),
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
    replicas = _whole(labels.get("nvidia.com/gpu.replicas", ""))
    return "time-slicing" if strategy != "none" or replicas > 1 or product.endswith("-SHARED") else None


def _amd(labels: Mapping[str, str]) -> Labelled | None:
    values: dict[str, str] = {}
    counts: dict[str, int] = {}
    for key in sorted(key for key in labels if "amd.com/gpu." in key):
        if match := _AMD_LABEL.fullmatch(key):
            kind, in_key = match.groups()
            values.setdefault(kind, in_key or labels[key])
            if in_key and key.startswith("beta."):
                counts[kind] = counts.get(kind, 0) + _whole(labels[key])
    partition = labels.get("amd.com/compute-memory-partition", "")
    if not (values or partition):
        return None
    return Labelled(
        "amd",
        values.get("product-name") or AMD_PRODUCTS.get(values.get("device-id", ""), ""),
        max(counts.values(), default=0),
        _whole(values.get("cu-count", "")),
        _whole(values.get("vram", "").removesuffix("G")) * 1024,
        None if partition[:3] in ("", "spx") else "partitioning",
    )


def _whole(text: str) -> int:
    return int(text) if re.fullmatch(r"[0-9]{1,8}", text) else 0
