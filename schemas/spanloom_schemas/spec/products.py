"""Reads GPU product names, as drivers, labellers and clouds spell them."""

import re
from functools import lru_cache

from spanloom_schemas.spec.hardware import Vendor

# The node labels that name a product, with the vendor whose nodes alone have each.
PRODUCT_LABELS: dict[str, Vendor | None] = {
    "nvidia.com/gpu.product": "nvidia",
    "amd.com/gpu.product-name": "amd",
    "cloud.google.com/gke-accelerator": None,
    "eks.amazonaws.com/instance-gpu-name": None,
    "karpenter.k8s.aws/instance-gpu-name": None,
}
# Drivers report what is left after ECC and their own reserve, but users ask for the figure on the box.
MIN_USABLE_SHARE = 0.9

_DATACENTRE_MODEL = re.compile(r"(?:GB|GH|MI|[ABHKLMPTV])\d{1,3}[A-Z]?")
_NOISE = re.compile(
    r"NVIDIA|TESLA|GEFORCE|QUADRO|AMD|RADEON|INSTINCT|GPU|GENERATION|BLACKWELL|SERVER|EDITION|SHARED|\d+GB"
)


@lru_cache(maxsize=1024)
def short_name(product: str) -> str:
    """Returns the model, such as `H100` for `NVIDIA H100 80GB HBM3` or `nvidia-h100-mega-80gb`."""
    words = [word for word in words_of(product) if not _NOISE.fullmatch(word)]
    return next(filter(_DATACENTRE_MODEL.fullmatch, words), "-".join(words))[:63]


def named_hbm_gib(product: str) -> int:
    """Returns the GPU memory that the name gives, or 0. A GH200's name gives the CPU's."""
    sizes = (int(word[:-2]) for word in words_of(product) if re.fullmatch(r"\d{1,4}GB", word))
    return 0 if short_name(product) == "GH200" else next(sizes, 0)


def is_pcie_card(product: str) -> bool:
    return not {"PCIE", "NVL"}.isdisjoint(words_of(product))


def words_of(product: str) -> list[str]:
    return re.findall(r"[A-Z0-9]+", product.upper())
