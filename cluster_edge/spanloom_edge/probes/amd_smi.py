"""`amd-smi topology`, as text or with `--json`."""

import re
from collections.abc import Mapping

from msgspec import Struct

from spanloom_edge.probes import embedded_json, xgmi
from spanloom_edge.probes.text import filled_lines
from spanloom_edge.probes.wiring.common import check_gpu_count
from spanloom_schemas.errors import InputError
from spanloom_schemas.spec.hardware import Wiring

TEXT_SIGNATURE = re.compile(r"^[ \t]*(?:ACCESS|WEIGHT|HOPS|LINK TYPE|NUMA BW) TABLE:", re.MULTILINE)
JSON_SIGNATURE = re.compile(r'"links"\s*:\s*\[\s*\{\s*"(?:gpu|bdf)"|"link_type"\s*:')

_TITLES: Mapping[str, xgmi.Measure] = {
    "WEIGHT TABLE:": "weight",
    "HOPS TABLE:": "hops",
    "LINK TYPE TABLE:": "type",
    "NUMA BW TABLE:": "bandwidth",
}
_LABEL = re.compile(r"[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}\.[0-9a-fA-F]")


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


def parse_text(text: str) -> Wiring:
    lines = list(filled_lines(text))
    titles = {at: _TITLES[line.text] for at, line in enumerate(lines) if line.text in _TITLES}
    labels, readings = xgmi.read_tables(lines, titles, _LABEL)
    if "type" not in titles.values():
        raise lines[-1].error("the LINK TYPE TABLE is missing; copy all of `amd-smi topology`")
    return xgmi.to_wiring(len(labels), readings, numa=None)


def parse_json(text: str) -> Wiring:
    if '"gpu_data"' in text:
        wrapped, place = embedded_json.decode(text, _Wrapped)
        gpus = wrapped.gpu_data
    else:
        gpus, place = embedded_json.decode(text, list[_Gpu])
    check_gpu_count(len(gpus), place)
    numbers = sorted(gpu.gpu for gpu in gpus)
    if len(set(numbers)) < len(numbers):
        raise InputError("a GPU is listed twice", place=place)
    readings: xgmi.Readings = {}
    for gpu in gpus:
        if sorted({gpu.gpu, *(link.gpu for link in gpu.links)}) != numbers:
            raise InputError(f"the links of GPU {gpu.gpu} do not lead to the GPUs {numbers}", place=place)
        for link in gpu.links:
            a, b = numbers.index(gpu.gpu), numbers.index(link.gpu)
            xgmi.record(readings, "type", a, b, link.link_type, place)
            xgmi.record(readings, "weight", a, b, str(link.weight), place)
            xgmi.record(readings, "hops", a, b, str(link.num_hops), place)
            xgmi.record(readings, "bandwidth", a, b, link.bandwidth, place)
    return xgmi.to_wiring(len(gpus), readings, numa=None)
