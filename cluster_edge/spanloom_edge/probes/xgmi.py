"""What `rocm-smi` and `amd-smi` both report: square tables about each pair of GPUs."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal

from spanloom_edge.probes.text import Line
from spanloom_edge.probes.wiring.common import check_gpu_count, find_islands, matrix
from spanloom_schemas.errors import InputError
from spanloom_schemas.spec.hardware import Wiring

Measure = Literal["type", "weight", "hops", "bandwidth"]
Readings = dict[tuple[Measure, int, int], str]  # by measure and pair of GPUs, the lower index first

# The driver calls any two GPUs of a hive one hop apart, but adds this weight for each link crossed.
_WEIGHT_PER_LINK = 15
_UNREAD = ("N/A", "XXXX", "UNKNOWN")
_VALUES: Mapping[Measure, str] = {
    "type": "XGMI|PCIE|SELF|0",
    "weight": "[0-9]{1,20}",
    "hops": "[0-9]{1,20}",
    "bandwidth": "[0-9]{1,12}-[0-9]{1,12}",
}


def record(readings: Readings, measure: Measure, a: int, b: int, value: str, place: str) -> None:
    """Adds one cell, unless the tool could not read it."""
    value = value.upper()
    if value in _UNREAD:
        return
    if not re.fullmatch(_VALUES[measure], value):
        raise InputError(f"{value[:40]!r} is not a link's {measure}", place=place)
    if a == b:
        return
    if value in ("SELF", "0") and measure == "type":
        raise InputError(f"GPUs {a} and {b} are marked as the same GPU", place=place)
    earlier = readings.setdefault((measure, min(a, b), max(a, b)), value)
    # A PCIe path's weight may differ by direction; what kind of link it is cannot.
    if earlier != value and measure == "type":
        raise InputError(f"the link of GPUs {a} and {b} is both {earlier} and {value}", place=place)


def read_tables(
    lines: Sequence[Line], titles: Mapping[int, Measure], label: re.Pattern[str]
) -> tuple[list[str], Readings]:
    """The GPUs' labels and the cells of the tables whose titles are at the given positions in `lines`."""
    labels: list[str] = []
    readings: Readings = {}
    seen = set()
    for at, measure in titles.items():
        title, header = lines[at], lines[min(at + 1, len(lines) - 1)]
        if measure in seen:
            raise title.error("this table is repeated; keep one node's dump in a file")
        seen.add(measure)
        columns = header.text.split()
        if not all(map(label.fullmatch, columns)) or len(set(columns)) < len(columns):
            raise header.error("expected a header that names each GPU once")
        if labels and columns != labels:
            raise header.error("this table's GPUs are not those of the table above")
        labels = columns
        check_gpu_count(len(labels), f"line {header.number}")
        _read_rows(lines[at + 1 :], labels, measure, readings)
    return labels, readings


def _read_rows(table: Sequence[Line], labels: Sequence[str], measure: Measure, readings: Readings) -> None:
    rows = table[1 : len(labels) + 1]
    for a, row in enumerate(rows):
        first, *cells = row.text.split()
        if first != labels[a] or len(cells) != len(labels):
            raise row.error(f"expected the row of {labels[a]}, with {len(labels)} cells")
        for b, cell in enumerate(cells):
            record(readings, measure, a, b, cell, f"line {row.number}")
    if len(rows) < len(labels):
        raise table[-1].error("the table is cut short; copy the whole output")


def to_wiring(gpus: int, readings: Readings, numa: tuple[int, ...] | None) -> Wiring:
    if any(("type", a, b) not in readings for b in range(gpus) for a in range(b)):
        return Wiring(gpus=gpus, numa=numa)
    has_bandwidth = any(key[0] == "bandwidth" and value != "0-0" for key, value in readings.items())
    count = _links_by_bandwidth if has_bandwidth else _links_by_weight

    def direct_links(a: int, b: int) -> int:
        low, high = sorted((a, b))
        return count(readings, low, high) if readings.get(("type", low, high)) == "XGMI" else 0

    return Wiring(
        gpus=gpus,
        islands=find_islands(gpus, lambda a, b: readings["type", a, b] == "XGMI"),
        numa=numa,
        fast_links=matrix(gpus, direct_links),
    )


def _links_by_bandwidth(readings: Readings, a: int, b: int) -> int:
    """The bandwidth reads as that of one link, then that of all; `0-0` if the way is indirect."""
    if ("bandwidth", a, b) not in readings:
        return _links_by_weight(readings, a, b)
    of_one, of_all = map(int, readings["bandwidth", a, b].split("-"))
    return max(of_all // of_one, 1) if of_one else int(of_all > 0)


def _links_by_weight(readings: Readings, a: int, b: int) -> int:
    hops, weight = int(readings.get(("hops", a, b), 1)), int(readings.get(("weight", a, b), 0))
    return int(hops <= 1 and weight < 2 * _WEIGHT_PER_LINK)
