"""Parses `nvidia-smi topo -m`.

Pasting loses tabs and can fuse neighbouring cells, so nothing here relies on spacing. The rows give the
devices' names, and the header must spell the same names in the same order.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from spanloom_edge.probes.text import Line, filled_lines
from spanloom_edge.probes.wiring.common import (
    all_known,
    check_gpu_count,
    find_islands,
    matrix,
    numa_node,
    place_nics,
)
from spanloom_schemas.errors import count
from spanloom_schemas.spec.hardware import Distance, Wiring

_DISTANCES = {
    "X": Distance.SWITCH,
    "PIX": Distance.SWITCH,
    "PXB": Distance.SWITCHES,
    "PHB": Distance.HOST_BRIDGE,
    "NODE": Distance.NUMA_NODE,
    "SYS": Distance.SOCKETS,
    "SOC": Distance.SOCKETS,  # older drivers' word for SYS
}
_CELL = "|".join([*_DISTANCES, "NV[1-9][0-9]?"])
_NAME = r"[\w.:-]{1,64}"
_ROW = re.compile(rf"({_NAME}?)((?:\s*(?:{_CELL}))+)(.*)")
_AFFINITY_HEADINGS = re.compile(r"(CPUAffinity)?(NUMAAffinity)?(GPUNUMAID)?$")
_AFFINITY = re.compile(r"N/A|-1|[0-9]+(-[0-9]+)?(,[0-9]+(-[0-9]+)?)*")
_LEGEND_ENTRY = re.compile(rf"(NIC[0-9]+):\s*({_NAME})")

SIGNATURE = re.compile(
    r"^[ \t]*GPU[0-9]+[ \t]*(?:GPU[0-9]|NIC[0-9]|CPU[ \t]+Affinity|[a-z]\w+|$)", re.MULTILINE
)


@dataclass(frozen=True)
class _Row:
    line: Line
    device: str
    cells: list[str]
    affinities: list[str]


def parse(text: str) -> Wiring:
    lines = list(filled_lines(text))
    headers = [at for at, line in enumerate(lines) if SIGNATURE.match(line.text)]
    # Other tables, such as that of `topo -p2p`, start the same way but have no affinity columns.
    starts = [at for at in headers if "Affinity" in lines[at].text] or headers[:1]
    if len(starts) > 1:
        raise lines[starts[1]].error("a second table starts here; keep one node's dump in a file")
    header, *below = lines[starts[0] :]
    rows, affinity_columns = _read_table(header, below)
    gpus = [row for row in rows if re.fullmatch("GPU[0-9]+", row.device)]
    check_gpu_count(len(gpus), f"line {header.number}")
    if gpus != rows[: len(gpus)]:
        raise header.error("the GPUs must come before the other devices")
    _check_cells(rows, len(gpus))
    names = _nic_names([row for row in rows[len(gpus) :] if not row.device.upper().startswith("NVME")], below)
    if not text.endswith("\n"):
        _check_last_word(lines[-1], list(names.values()))
        _check_last_word(lines[-1], [row.affinities[-1] for row in gpus if row.affinities])

    affinities = [_affinities(row, affinity_columns, lines[-1]) for row in gpus]
    cpu_lists = all_known(cpus for cpus, _ in affinities)
    numa = all_known(node for _, node in affinities)
    links = matrix(len(gpus), lambda a, b: _nvlinks(gpus[a].cells[b]))
    distances = matrix(len(gpus), lambda a, b: _distance(gpus, a, b, numa or cpu_lists))
    nics = {
        names[row.device]: tuple(_DISTANCES[cell] for cell in row.cells[: len(gpus)])
        for row in rows
        if row.device in names
    }
    return Wiring(
        gpus=len(gpus),
        islands=find_islands(len(gpus), lambda a, b: links[a][b]),
        numa=numa,
        cpu_lists=cpu_lists,
        nics=place_nics(nics),
        fast_links=links,
        distances=all_known(all_known(row) for row in distances),
    )


def _read_table(header: Line, below: Sequence[Line]) -> tuple[list[_Row], int]:
    """Returns the table's rows, and the number of affinity columns that follow the devices."""
    spelt = "".join(header.text.split())
    unread, *affinity_headings = _AFFINITY_HEADINGS.split(spelt, maxsplit=1)
    rows: list[_Row] = []
    for line in below:
        if not unread:
            break
        found = _ROW.fullmatch(line.text)
        if not found or not unread.startswith(found[1]):
            raise line.error(f"expected the row of the header's next column, at {unread[:16]!r}")
        if any(row.device == found[1] for row in rows):
            raise line.error(f"{found[1]} has a second row")
        unread = unread.removeprefix(found[1])
        rows.append(_Row(line, found[1], re.findall(_CELL, found[2]), found[3].split()))
    if unread:
        raise (rows[-1].line if rows else header).error("the table is cut short; copy the whole output")
    return rows, sum(map(bool, affinity_headings))


def _check_cells(rows: Sequence[_Row], gpus: int) -> None:
    for at, row in enumerate(rows):
        if len(row.cells) != len(rows):
            raise row.line.error(
                f"{row.device} has {count(len(row.cells), 'readable link')} "
                f"for {count(len(rows), 'device')}; copy the whole output"
            )
        if row.cells[at] != "X" or row.cells.count("X") > 1:
            raise row.line.error(f"{row.device} must have X in its own column, and only there")
        if at >= gpus and any(map(_nvlinks, row.cells)):
            raise row.line.error(f"{row.device} is not a GPU, but has NVLinks")
        for cell, other in zip(row.cells, rows[: min(at, gpus)], strict=False):
            if cell != other.cells[at]:
                raise row.line.error(
                    f"{row.device} to {other.device} is {cell}, "
                    f"but line {other.line.number} says {other.cells[at]}"
                )


def _nic_names(nics: Sequence[_Row], below: Sequence[Line]) -> dict[str, str]:
    """Maps labels such as `NIC0` to the names in the legend, or to themselves if there is no legend."""
    entries = [(line, found) for line in below if (found := _LEGEND_ENTRY.fullmatch(line.text))]
    if not entries and not any(line.text.startswith("NIC Legend") for line in below):
        return {row.device: row.device for row in nics}
    names: dict[str, str] = {}
    for line, found in entries:
        if found[1] in names or found[2] in names.values():
            raise line.error("the NIC legend repeats this label or name")
        if all(row.device != found[1] for row in nics):
            raise line.error(f"the table has no {found[1]}")
        names[found[1]] = found[2]
    for row in nics:
        if row.device not in names:
            raise row.line.error(f"the NIC legend does not name {row.device}; copy the whole output")
    return names


def _check_last_word(last: Line, words: Sequence[str]) -> None:
    """Rejects a dump whose last word is a prefix of a similar value, which means that it was cut short."""
    word = last.text.split()[-1]
    if word in words and any(other != word and other.startswith(word) for other in words):
        raise last.error(f"the dump is cut short at {word!r}; copy the whole output")


def _affinities(row: _Row, columns: int, last: Line) -> tuple[str | None, int | None]:
    """Returns a GPU's CPU list and NUMA node."""
    words = row.affinities
    if len(words) > columns or not all(map(_AFFINITY.fullmatch, words)):
        raise row.line.error(f"{' '.join(words)[:80]!r} does not fit the header's affinity columns")
    if len(words) < columns:
        if row.line == last and words[-1:] != ["N/A"]:
            raise row.line.error("the row is cut short; copy the whole output")
        # In a container, the CPUs of another socket are an empty cell. One number is then the NUMA node.
        return None, numa_node(words[0]) if words and len(words) == columns - 1 else None
    cpus, node = [*words, "N/A", "N/A"][:2]
    return cpus if cpus[0].isdigit() else None, numa_node(node)


def _nvlinks(cell: str) -> int:
    return 0 if cell in _DISTANCES else int(cell.removeprefix("NV"))


def _distance(gpus: Sequence[_Row], a: int, b: int, sockets: Sequence[object] | None) -> Distance | None:
    """Returns two GPUs' PCIe distance. Where `NV#` hides it, the path by a third device bounds it."""
    if gpus[a].cells[b] in _DISTANCES:
        return _DISTANCES[gpus[a].cells[b]]
    bounds = [
        max(_DISTANCES[from_a], _DISTANCES[from_b])
        for from_a, from_b in zip(gpus[a].cells, gpus[b].cells, strict=True)
        if from_a in _DISTANCES and from_b in _DISTANCES
    ]
    if sockets:
        bounds.append(Distance.NUMA_NODE if sockets[a] == sockets[b] else Distance.SOCKETS)
    return min(bounds, default=None)
