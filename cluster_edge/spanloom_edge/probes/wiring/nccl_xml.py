"""Parses NCCL's and RCCL's topology XML, as dumped by a running job or as written by a cloud."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from xml.sax import ContentHandler, SAXParseException
from xml.sax.xmlreader import AttributesImpl, Locator

import defusedxml.sax

from spanloom_edge.probes.text import line_at
from spanloom_edge.probes.wiring.common import (
    all_known,
    check_gpu_count,
    find_islands,
    matrix,
    numa_node,
    place_nics,
)
from spanloom_schemas.errors import InputError
from spanloom_schemas.spec.hardware import Distance, Wiring

_MAX_DEPTH = 64


@dataclass(frozen=True, eq=False)
class _Element:
    tag: str
    attributes: dict[str, str]
    place: str
    ancestors: tuple["_Element", ...]  # from the root down

    def get(self, key: str) -> str:
        return self.attributes.get(key, "").strip()

    def number(self, key: str) -> int | None:
        if not self.get(key):
            return None
        if not re.fullmatch("-?[0-9]{1,9}", self.get(key)):
            raise self.error(f"`{key}` of <{self.tag}> must be a number, not {self.get(key)[:40]!r}")
        return int(self.get(key))

    def error(self, cause: str) -> InputError:
        return InputError(cause, place=self.place)


def _read_elements(text: str) -> list[_Element]:
    """Returns <system> and its descendants in document order. Text outside it is ignored."""
    # NCCL allows `--` inside a comment, and XML does not.
    text = re.sub(r"(?s)<!--.*?(?:-->|\Z)", lambda comment: "\n" * comment[0].count("\n"), text)
    start = text.find("<system")
    if start < 0:
        raise InputError("the XML has no <system> element; copy the whole file", place="line 1")
    body, closing, _ = text[start:].rpartition("</system>")
    document = "\n" * (line_at(text, start) - 1) + (body + closing or text[start:])
    collector = _Collector()
    try:
        defusedxml.sax.parseString(document.encode(errors="replace"), collector)
    except SAXParseException as error:
        cause = f"the XML is cut short or damaged: {error.getMessage()}"
        raise InputError(cause, place=f"line {error.getLineNumber()}") from None
    return collector.elements


class _Collector(ContentHandler):
    def __init__(self) -> None:
        super().__init__()
        self.elements: list[_Element] = []
        self._open: list[_Element] = []

    def setDocumentLocator(self, locator: Locator) -> None:  # noqa: N802
        self._position = locator

    def startElement(self, name: str, attrs: AttributesImpl) -> None:  # noqa: N802
        element = _Element(
            name, dict(attrs.items()), f"line {self._position.getLineNumber()}", tuple(self._open)
        )
        if len(self._open) > _MAX_DEPTH:
            raise element.error(f"elements are nested more than {_MAX_DEPTH} deep")
        self.elements.append(element)
        self._open.append(element)

    def endElement(self, name: str) -> None:  # noqa: N802
        self._open.pop()


SIGNATURE = re.compile(r"<system[\s>]|<pci\s[^<>]*busid=")

_GPU_CLASSES = ("0x03", "0x1200")  # display controllers; accelerators, such as the MI300X
_GPU_VENDORS = ("0x10de", "0x1002", "")  # NVIDIA, AMD, not stated
_NVSWITCH_CLASS = "0x068000"
_INFINIBAND_CLASSES = ("0x0207", "0x0c06")
_EFA_DEVICES = "0xefa"


@dataclass(frozen=True)
class _Gpu:
    pci: _Element
    index: int | None
    links: list[_Element]


def parse(text: str) -> Wiring:
    system, *elements = _read_elements(text)
    elements = _of_first_host(elements)
    gpus = _find_gpus(elements)
    if not gpus:
        raise system.error(
            "no device is marked as a GPU, by a <gpu> element or by its PCI class; "
            "use the file that NCCL_TOPO_DUMP_FILE writes, or `nvidia-smi topo -m`"
        )
    check_gpu_count(len(gpus), system.place)
    links = _fast_links(gpus)
    islands = find_islands(len(gpus), lambda a, b: links[a][b])
    paths = {
        name: [min((_distance(gpu.pci, place), _hops(gpu.pci, place)) for place in places) for gpu in gpus]
        for name, places in _find_nics(elements).items()
    }
    distances = {name: tuple(distance for distance, _ in row) for name, row in paths.items()}
    hops = {name: [count for _, count in row] for name, row in paths.items()}
    # NCCL detects for itself the links that a file leaves out, so no links means unknown links.
    return Wiring(
        gpus=len(gpus),
        islands=islands or None,
        numa=all_known(numa_node(_cpu(gpu.pci).get("numaid")) for gpu in gpus),
        cpu_lists=all_known(_cpu_list(_cpu(gpu.pci)) for gpu in gpus),
        nics=place_nics(distances, hops),
        fast_links=links if islands else None,
        distances=matrix(len(gpus), lambda a, b: _distance(gpus[a].pci, gpus[b].pci)),
    )


def _cpu(element: _Element) -> _Element:
    cpu = (*element.ancestors, element)[1]
    if cpu.tag != "cpu":
        raise element.error(f"<{element.tag}> must be inside a <cpu>")
    return cpu


def _of_first_host(elements: Sequence[_Element]) -> list[_Element]:
    """Returns the first host's devices, since a dump from a multi-node NVLink domain has every host."""
    devices = [element for element in elements if element.tag in ("pci", "gpu", "nvlink", "xgmi", "net")]
    hosts = [_cpu(device).get("host_hash") for device in devices]
    first = next(filter(None, hosts), "")
    return [device for device, host in zip(devices, hosts, strict=True) if host in (first, "")]


def _find_gpus(elements: Sequence[_Element]) -> list[_Gpu]:
    inside: dict[_Element, list[_Element]] = defaultdict(list)
    for element in elements:
        inside[element.ancestors[-1]].append(element)
    gpus = []
    seen = set()
    for pci in (element for element in elements if element.tag == "pci"):
        found = [_Gpu(pci, gpu.number("dev"), inside[gpu]) for gpu in inside[pci] if gpu.tag == "gpu"]
        if (
            not found
            and pci.get("class").startswith(_GPU_CLASSES)
            and pci.get("vendor").lower() in _GPU_VENDORS
        ):
            found = [_Gpu(pci, None, [])]
        if found:
            if _bus(pci, "busid") in seen:
                raise pci.error(f"a second GPU has the address {pci.get('busid')}")
            seen.add(_bus(pci, "busid"))
        gpus += found
    gpus.sort(key=lambda gpu: _bus(gpu.pci, "busid"))
    # Ranks that each see only their own GPU all call it number 0.
    if len({gpu.index for gpu in gpus} - {None}) == len(gpus):
        gpus.sort(key=lambda gpu: gpu.index or 0)
    return gpus


def _bus(element: _Element, key: str) -> tuple[int, ...]:
    address = element.get(key).lower()
    if not re.fullmatch(r"[0-9a-f]{1,8}([:.][0-9a-f]{1,8}){2,3}", address):
        raise element.error(f"`{key}` must be a PCI address such as 0000:1b:00.0, not {address[:40]!r}")
    return tuple(int(part, 16) for part in re.split("[:.]", address))


def _fast_links(gpus: Sequence[_Gpu]) -> tuple[tuple[int, ...], ...]:
    at_address = {_bus(gpu.pci, "busid"): at for at, gpu in enumerate(gpus)}
    direct: Counter[tuple[int, int]] = Counter()
    switched: Counter[int] = Counter()
    for at, gpu in enumerate(gpus):
        for link in gpu.links:
            count = link.number("count")
            if count is None or count < 0:
                raise link.error(f"<{link.tag}> needs a `count` of links")
            if link.get("tclass") == _NVSWITCH_CLASS:
                switched[at] += count
            elif (peer := at_address.get(_bus(link, "target"))) is not None:
                direct[at, peer] += count

    def between(a: int, b: int) -> int:
        return 0 if a == b else max(direct[a, b], direct[b, a]) + min(switched[a], switched[b])

    return matrix(len(gpus), between)


def _find_nics(elements: Sequence[_Element]) -> dict[str, list[_Element]]:
    """Maps each RDMA NIC's name to the devices that it is listed under."""
    nets = [element for element in elements if element.tag == "net"]
    places: dict[str, list[_Element]] = defaultdict(list)
    # NCCL's socket transport lists bridges and tunnels too, always with port 0 and no GPUDirect.
    for net in (net for net in nets if net.get("name") and (net.number("port") or net.number("gdr"))):
        for name in net.get("name").split("+"):  # NCCL joins the names of the NICs that it fuses
            if not re.fullmatch(r"[\w.:/-]{1,64}", name):
                raise net.error(f"{name[:80]!r} is not the name of a NIC")
            places[name].append(next(up for up in reversed(net.ancestors) if up.tag in ("pci", "cpu")))
    if places:
        return places
    unnamed = [
        pci
        for pci in elements
        if pci.get("class").startswith(_INFINIBAND_CLASSES) or pci.get("device").startswith(_EFA_DEVICES)
    ]
    unnamed.sort(key=lambda pci: _bus(pci, "busid"))
    return {f"NIC{at}": [pci] for at, pci in enumerate(unnamed)}


def _distance(a: _Element, b: _Element) -> Distance:
    if a is b:
        return Distance.SWITCH
    if _cpu(a) is not _cpu(b):
        return Distance.SOCKETS
    above_a, above_b = ({up for up in end.ancestors if up.tag == "pci"} for end in (a, b))
    if not above_a & above_b:
        # The file leaves out host bridges, so it cannot show that two devices share one.
        return Distance.NUMA_NODE
    return Distance.SWITCH if above_a == above_b else Distance.SWITCHES


def _hops(a: _Element, b: _Element) -> int:
    return len({*a.ancestors, a} ^ {*b.ancestors, b})


def _cpu_list(cpu: _Element) -> str | None:
    mask = cpu.get("affinity")
    if not re.fullmatch(r"[0-9a-fA-F,]{0,4096}", mask):
        raise cpu.error("`affinity` must be a hexadecimal CPU mask such as 0000ffff,00000000")
    bits = int("".join(word.zfill(8) for word in mask.split(",")), 16)
    runs = ((run.start(), run.end() - 1) for run in re.finditer("1+", f"{bits:b}"[::-1]))
    return ",".join(f"{first}-{last}" if first < last else str(first) for first, last in runs) or None
