"""The known specifications of each GPU model."""

import math

from msgspec import Struct

from spanloom_schemas.spec.products import MIN_USABLE_SHARE, is_pcie_card, named_hbm_gib, short_name, words_of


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


def described(product: str) -> Model:
    name = short_name(product)
    model = MODELS.get(name, Model())
    if is_pcie_card(product):  # bridges may join pairs of cards, which no label shows
        is_cut_down = name == "H100" and "PCIE" in words_of(product)
        return Model(_H100_PCIE_CORES if is_cut_down else model.cores, model.hbm_gib)
    return model


def nominal_hbm_gib(product: str, reported_mib: float) -> int:
    nominal, reported = named_hbm_gib(product) or described(product).hbm_gib, math.ceil(reported_mib / 1024)
    return nominal if not reported or nominal * MIN_USABLE_SHARE <= reported <= nominal else reported
