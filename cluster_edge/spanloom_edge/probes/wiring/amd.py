"""Parses `rocm-smi --showtopo` and `amd-smi topology`, as text or JSON. Both give tables of GPU pairs."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from spanloom_edge.probes.text import Line, filled_lines, line_at
from spanloom_edge.probes.wiring.common import all_known, check_gpu_count, find_islands, matrix, numa_node
from spanloom_schemas.errors import InputError
from spanloom_schemas.spec.hardware import Wiring

_Measure = Literal["type", "weight", "hops", "bandwidth"]
_Cells = dict[tuple[_Measure, int, int], str]  # by measure and pair of GPUs, the lower index first

# The driver calls any two GPUs of a hive one hop apart, but adds this weight for each link crossed.
_WEIGHT_PER_LINK = 15
_UNREAD = ("N/A", "XXXX", "UNKNOWN")
_VALUES: Mapping[_Measure, str] = {
    "type": "XGMI|PCIE|SELF|0",
    "weight": "[0-9]{1,20}",
    "hops": "[0-9]{1,20}",
    "bandwidth": "[0-9]{1,12}-[0-9]{1,12}",
}


def _record(cells: _Cells, measure: _Measure, a: int, b: int, value: str, place: str) -> None:
    """Validates one cell and adds it to `cells`, unless the tool could not read it."""
    value = value.upper()
    if value in _UNREAD:
        return
    if not re.fullmatch(_VALUES[measure], value):
        raise InputError(f"{value[:40]!r} is not a link's {measure}", place=place)
    if a == b:
        return
    if value in ("SELF", "0") and measure == "type":
        raise InputError(f"GPUs {a} and {b} are marked as the same GPU", place=place)
    earlier = cells.setdefault((measure, min(a, b), max(a, b)), value)
    # A PCIe path's weight may differ by direction; what kind of link it is cannot.
    if earlier != value and measure == "type":
        raise InputError(f"the link of GPUs {a} and {b} is both {earlier} and {value}", place=place)


def _read_tables(
    lines: Sequence[Line], titles: Mapping[int, _Measure], label: re.Pattern[str]
) -> tuple[list[str], _Cells]:
    """Returns the GPUs' labels, and the cells of the tables whose titles are at these indices of `lines`."""
    labels: list[str] = []
    cells: _Cells = {}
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
        _read_rows(lines[at + 1 :], labels, measure, cells)
    return labels, cells


def _read_rows(table: Sequence[Line], labels: Sequence[str], measure: _Measure, cells: _Cells) -> None:
    rows = table[1 : len(labels) + 1]
    for a, row in enumerate(rows):
        first, *words = row.text.split()
        if first != labels[a] or len(words) != len(labels):
            raise row.error(f"expected the row of {labels[a]}, with a cell for each GPU")
        for b, cell in enumerate(words):
            _record(cells, measure, a, b, cell, f"line {row.number}")
    if len(rows) < len(labels):
        raise table[-1].error("the table is cut short; copy the whole output")


def _to_wiring(gpus: int, cells: _Cells, numa: tuple[int, ...] | None) -> Wiring:
    if any(("type", a, b) not in cells for b in range(gpus) for a in range(b)):
        return Wiring(gpus=gpus, numa=numa)
    has_bandwidth = any(key[0] == "bandwidth" and value != "0-0" for key, value in cells.items())
    count = _links_by_bandwidth if has_bandwidth else _links_by_weight

    def direct_links(a: int, b: int) -> int:
        low, high = sorted((a, b))
        return count(cells, low, high) if cells.get(("type", low, high)) == "XGMI" else 0

    return Wiring(
        gpus=gpus,
        islands=find_islands(gpus, lambda a, b: cells["type", a, b] == "XGMI"),
        numa=numa,
        fast_links=matrix(gpus, direct_links),
    )


def _links_by_bandwidth(cells: _Cells, a: int, b: int) -> int:
    """Counts two GPUs' links from their bandwidth, written `ONE-ALL`, or `0-0` if the path is indirect."""
    if ("bandwidth", a, b) not in cells:
        return _links_by_weight(cells, a, b)
    of_one, of_all = map(int, cells["bandwidth", a, b].split("-"))
    return max(of_all // of_one, 1) if of_one else int(of_all > 0)


def _links_by_weight(cells: _Cells, a: int, b: int) -> int:
    hops, weight = int(cells.get(("hops", a, b), 1)), int(cells.get(("weight", a, b), 0))
    return int(hops <= 1 and weight < 2 * _WEIGHT_PER_LINK)


ROCM_SMI_TEXT = re.compile(r"(?:Weight|Hops|Link Type) between two GPUs|: \(Topology\) Numa Node")
ROCM_SMI_JSON = re.compile(r'"\(Topology\) ')

_ROCM_MEASURES: Mapping[str, _Measure] = {
    "weight": "weight",
    "hops": "hops",
    "link type": "type",
    "bandwidth": "bandwidth",
}
_ROCM_TITLE = re.compile(r"[=\s-]*(?:(Weight|Hops|Link Type) between two GPUs|(?<== )(Bandwidth))[=\s-]*")
_ROCM_LABEL = re.compile(r"GPU[0-9]{1,4}")
_NUMA = re.compile(r"GPU\s*\[?([0-9]{1,4})\]?\s*: \(Topology\) Numa Node:\s*(\S+)")
_CARD = re.compile(r"card([0-9]{1,4})")
_PAIR = re.compile(r"\(Topology\) (Weight|Hops|Link type) between DRM devices ([0-9]{1,4}) and ([0-9]{1,4})")


def parse_rocm_smi_text(text: str) -> Wiring:
    lines = list(filled_lines(text))
    titles = {
        at: _ROCM_MEASURES[(found[1] or found[2]).lower()]
        for at, line in enumerate(lines)
        if (found := _ROCM_TITLE.fullmatch(line.text))
    }
    labels, cells = _read_tables(lines, titles, _ROCM_LABEL)
    if "type" not in titles.values() and (titles or "End of ROCm SMI Log" not in text):
        raise lines[-1].error("the table of link types is missing; copy all of `rocm-smi --showtopo`")
    nodes = _numa_lines(lines, labels)
    labels = labels or list(nodes)
    check_gpu_count(len(labels), f"line {lines[-1].number}")
    return _to_wiring(len(labels), cells, all_known(nodes.get(label) for label in labels))


def _numa_lines(lines: Sequence[Line], labels: Sequence[str]) -> dict[str, int | None]:
    nodes: dict[str, int | None] = {}
    entries = [(line, found) for line in lines if (found := _NUMA.fullmatch(line.text))]
    for line, found in entries:
        label = f"GPU{found[1]}"
        if label in nodes or (labels and label not in labels):
            raise line.error(f"{label} is repeated here, or is not in the tables")
        nodes[label] = numa_node(found[2])
    if entries and (missing := [label for label in labels if label not in nodes]):
        raise entries[-1][0].error(f"the NUMA node of {missing[0]} is missing; copy the whole output")
    return nodes


def parse_rocm_smi_json(text: str) -> Wiring:
    document, place = _decode_embedded_json(text, dict[str, dict[str, object]])
    cards = {int(found[1]): card for key, card in document.items() if (found := _CARD.fullmatch(key))}
    entries = [
        (_ROCM_MEASURES[found[1].lower()], int(found[2]), int(found[3]), str(value))
        for key, value in document.get("system", {}).items()
        if (found := _PAIR.fullmatch(key))
    ]
    numbers = sorted({*cards, *(number for _, a, b, _ in entries for number in (a, b))})
    check_gpu_count(len(numbers), place)
    cells: _Cells = {}
    for measure, a, b, value in entries:
        _record(cells, measure, numbers.index(a), numbers.index(b), value, place)
    typed = {(min(a, b), max(a, b)) for measure, a, b, _ in entries if measure == "type"}
    if entries and (missing := [(a, b) for a in numbers for b in numbers if a < b and (a, b) not in typed]):
        raise InputError("the link type of GPUs {} and {} is missing".format(*missing[0]), place=place)
    numa = all_known(numa_node(str(cards.get(number, {}).get("(Topology) Numa Node"))) for number in numbers)
    return _to_wiring(len(numbers), cells, numa)


AMD_SMI_TEXT = re.compile(r"^[ \t]*(?:ACCESS|WEIGHT|HOPS|LINK TYPE|NUMA BW) TABLE:", re.MULTILINE)
AMD_SMI_JSON = re.compile(r'"links"\s*:\s*\[\s*\{\s*"(?:gpu|bdf)"|"link_type"\s*:')

_AMD_SMI_TITLES: Mapping[str, _Measure] = {
    "WEIGHT TABLE:": "weight",
    "HOPS TABLE:": "hops",
    "LINK TYPE TABLE:": "type",
    "NUMA BW TABLE:": "bandwidth",
}
_AMD_SMI_LABEL = re.compile(r"[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}\.[0-9a-fA-F]")


class _Link(Struct, frozen=True):
    gpu: int
    link_type: str = "N/A"
    weight: int | str = "N/A"
    num_hops: int | str = "N/A"
    bandwidth: str = "N/A"


class _Gpu(Struct, frozen=True):
    gpu: int
    links: list[_Link]


class _Wrapped(Struct, frozen=True):
    gpu_data: list[_Gpu]


def parse_amd_smi_text(text: str) -> Wiring:
    lines = list(filled_lines(text))
    titles = {at: _AMD_SMI_TITLES[line.text] for at, line in enumerate(lines) if line.text in _AMD_SMI_TITLES}
    labels, cells = _read_tables(lines, titles, _AMD_SMI_LABEL)
    if "type" not in titles.values():
        raise lines[-1].error("the LINK TYPE TABLE is missing; copy all of `amd-smi topology`")
    return _to_wiring(len(labels), cells, numa=None)


def parse_amd_smi_json(text: str) -> Wiring:
    if '"gpu_data"' in text:
        wrapped, place = _decode_embedded_json(text, _Wrapped)
        gpus = wrapped.gpu_data
    else:
        gpus, place = _decode_embedded_json(text, list[_Gpu])
    check_gpu_count(len(gpus), place)
    numbers = sorted(gpu.gpu for gpu in gpus)
    if len(set(numbers)) < len(numbers):
        raise InputError("a GPU is listed twice", place=place)
    cells: _Cells = {}
    for gpu in gpus:
        if sorted({gpu.gpu, *(link.gpu for link in gpu.links)}) != numbers:
            raise InputError(f"the links of GPU {gpu.gpu} do not lead to the GPUs {numbers}", place=place)
        for link in gpu.links:
            a, b = numbers.index(gpu.gpu), numbers.index(link.gpu)
            _record(cells, "type", a, b, link.link_type, place)
            _record(cells, "weight", a, b, str(link.weight), place)
            _record(cells, "hops", a, b, str(link.num_hops), place)
            _record(cells, "bandwidth", a, b, link.bandwidth, place)
    return _to_wiring(len(gpus), cells, numa=None)


_T = TypeVar("_T")

# A bracket alone is not enough: `[root@host ~]#` starts with one too.
_JSON_START = re.compile(r'^[ \t]*((?:\[\s*)?\{\s*")', re.MULTILINE)


def _decode_embedded_json(text: str, type_: type[_T]) -> tuple[_T, str]:
    """Decodes a JSON document that has prompts or warnings around it. Returns it and where it starts."""
    found = _JSON_START.search(text)
    if not found:
        raise InputError("the start of the JSON is missing; copy the whole output", place="line 1")
    place = f"line {line_at(text, found.start(1))}"
    try:
        # The standard decoder, because it can stop at the document's end and tell an error's line.
        document, end = json.JSONDecoder(object_pairs_hook=_without_repeats).raw_decode(text, found.start(1))
        if re.match(r'\s*(?:[,\]}"]|(?:\[\s*)?\{\s*")', text[end:]):
            raise json.JSONDecodeError("More follows the document", text, end)
        return msgspec.convert(document, type_), place
    except json.JSONDecodeError as error:
        raise InputError(
            f"the JSON is cut short or damaged: {error.msg}", place=f"line {error.lineno}"
        ) from None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InputError(f"the JSON is not a topology dump: {error}", place=place) from None


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} is repeated")
    return dict(pairs)
