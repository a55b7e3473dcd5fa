"""`rocm-smi --showtopo`, as text or with `--json`."""

import re
from collections.abc import Mapping, Sequence

from spanloom_edge.probes import embedded_json, xgmi
from spanloom_edge.probes.text import Line, filled_lines
from spanloom_edge.probes.wiring.common import all_known, check_gpu_count, numa_node
from spanloom_schemas.errors import InputError
from spanloom_schemas.spec.hardware import Wiring

TEXT_SIGNATURE = re.compile(r"(?:Weight|Hops|Link Type) between two GPUs|: \(Topology\) Numa Node")
JSON_SIGNATURE = re.compile(r'"\(Topology\) ')

_MEASURES: Mapping[str, xgmi.Measure] = {
    "weight": "weight",
    "hops": "hops",
    "link type": "type",
    "bandwidth": "bandwidth",
}
_TITLE = re.compile(r"[=\s-]*(?:(Weight|Hops|Link Type) between two GPUs|(?<== )(Bandwidth))[=\s-]*")
_LABEL = re.compile(r"GPU[0-9]{1,4}")
_NUMA = re.compile(r"GPU\s*\[?([0-9]{1,4})\]?\s*: \(Topology\) Numa Node:\s*(\S+)")
_CARD = re.compile(r"card([0-9]{1,4})")
_PAIR = re.compile(r"\(Topology\) (Weight|Hops|Link type) between DRM devices ([0-9]{1,4}) and ([0-9]{1,4})")


def parse_text(text: str) -> Wiring:
    lines = list(filled_lines(text))
    titles = {
        at: _MEASURES[(found[1] or found[2]).lower()]
        for at, line in enumerate(lines)
        if (found := _TITLE.fullmatch(line.text))
    }
    labels, readings = xgmi.read_tables(lines, titles, _LABEL)
    if "type" not in titles.values() and (titles or "End of ROCm SMI Log" not in text):
        raise lines[-1].error("the table of link types is missing; copy all of `rocm-smi --showtopo`")
    nodes = _numa_lines(lines, labels)
    labels = labels or list(nodes)
    check_gpu_count(len(labels), f"line {lines[-1].number}")
    return xgmi.to_wiring(len(labels), readings, all_known(nodes.get(label) for label in labels))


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


def parse_json(text: str) -> Wiring:
    document, place = embedded_json.decode(text, dict[str, dict[str, object]])
    cards = {int(found[1]): card for key, card in document.items() if (found := _CARD.fullmatch(key))}
    cells = [
        (_MEASURES[found[1].lower()], int(found[2]), int(found[3]), str(value))
        for key, value in document.get("system", {}).items()
        if (found := _PAIR.fullmatch(key))
    ]
    numbers = sorted({*cards, *(number for _, a, b, _ in cells for number in (a, b))})
    check_gpu_count(len(numbers), place)
    readings: xgmi.Readings = {}
    for measure, a, b, value in cells:
        xgmi.record(readings, measure, numbers.index(a), numbers.index(b), value, place)
    typed = {(min(a, b), max(a, b)) for measure, a, b, _ in cells if measure == "type"}
    if cells and (missing := [(a, b) for a in numbers for b in numbers if a < b and (a, b) not in typed]):
        raise InputError("the link type of GPUs {} and {} is missing".format(*missing[0]), place=place)
    numa = all_known(numa_node(str(cards.get(number, {}).get("(Topology) Numa Node"))) for number in numbers)
    return xgmi.to_wiring(len(numbers), readings, numa)
