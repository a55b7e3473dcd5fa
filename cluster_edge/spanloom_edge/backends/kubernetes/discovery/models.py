"""Shortens GPU product names, and lists the known specifications of each model."""

import math
import re
from functools import lru_cache

from msgspec import Struct

_DATACENTRE_MODEL = re.compile(r"(?:GB|GH|MI|[ABHKLMPTV])\d{1,3}[A-Z]?")
_NOISE = re.compile(
    r"NVIDIA|TESLA|GEFORCE|QUADRO|AMD|RADEON|INSTINCT|GPU|GENERATION|BLACKWELL|SERVER|EDITION|SHARED|\d+GB"
)
# Drivers report what is left after ECC and their own reserve, but users ask for the figure on the box.
_MIN_USABLE_SHARE = 0.9


class Model(Struct, frozen=True):
    cores: int = 0
    hbm_gib: int = 0  # of its smallest variant
    linked: bool = False  # unless it is a PCIe card, NVLink or xGMI joins all of a node's GPUs
    rack_scale: bool = False  # NVLink also joins nodes


MODELS = {
    "V100": Model(80, 16, linked=True),
    "T4": Model(40, 16),
    "A10": Model(72, 24),
    "A10G": Model(80, 24),
    "A30": Model(56, 24),
    "A40": Model(84, 48),
    "A100": Model(108, 40, linked=True),
    "L4": Model(58, 24),
    "L40": Model(142, 48),
    "L40S": Model(142, 48),
    "H100": Model(132, 80, linked=True),
    "H200": Model(132, 141, linked=True),
    "GH200": Model(132, 96, rack_scale=True),
    "B200": Model(148, 180, linked=True),
    "B300": Model(linked=True),
    "GB200": Model(152, 186, linked=True, rack_scale=True),
    "GB300": Model(linked=True, rack_scale=True),
    "MI210": Model(104, 64),
    "MI250X": Model(110, 64, linked=True),
    "MI300X": Model(304, 192, linked=True),
    "MI325X": Model(304, 256, linked=True),
    "MI350X": Model(256, 288, linked=True),
    "MI355X": Model(256, 288, linked=True),
}
_H100_PCIE_CORES = 114

# For labellers and drivers that give no product name. Virtual functions have ids of their own.
AMD_PRODUCTS = {
    "6860": "MI25",
    "738c": "MI100",
    "740f": "MI210",
    "7408": "MI250X",
    "740c": "MI250X",
    "74a0": "MI300A",
    "74a1": "MI300X",
    "74b5": "MI300X",
    "74a5": "MI325X",
    "74b9": "MI325X",
    "75a0": "MI350X",
    "75a3": "MI355X",
}


@lru_cache(maxsize=1024)
def short_name(product: str) -> str:
    """Returns the model, such as `H100` for `NVIDIA H100 80GB HBM3` or `nvidia-h100-mega-80gb`."""
    words = [word for word in _words(product) if not _NOISE.fullmatch(word)]
    return next(filter(_DATACENTRE_MODEL.fullmatch, words), "-".join(words))[:63]


def described(product: str) -> Model:
    name, words = short_name(product), _words(product)
    model = MODELS.get(name, Model())
    if "PCIE" in words or "NVL" in words:  # bridges may join pairs of cards, which no label shows
        return Model(_H100_PCIE_CORES if name == "H100" and "PCIE" in words else model.cores, model.hbm_gib)
    return model


def nominal_hbm_gib(product: str, reported_mib: float) -> int:
    in_name = next((int(word[:-2]) for word in _words(product) if re.fullmatch(r"\d{1,4}GB", word)), 0)
    if short_name(product) == "GH200":  # its name gives the CPU's memory
        in_name = 0
    nominal, reported = in_name or described(product).hbm_gib, math.ceil(reported_mib / 1024)
    return nominal if not reported or nominal * _MIN_USABLE_SHARE <= reported <= nominal else reported


def _words(product: str) -> list[str]:
    return re.findall(r"[A-Z0-9]+", product.upper())
