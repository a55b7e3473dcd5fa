"""NCCL's and RCCL's topology XML: a dump of a running job, or a cloud's hand-made description."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from spanloom_edge.probes.wiring.common import (
    all_known,
    check_gpu_count,
    find_islands,
    matrix,
    numa_node,
    place_nics,
)
from spanloom_edge.probes.xml_elements import Element, read_elements
from spanloom_schemas.spec.hardware import Distance, Wiring

SIGNATURE = re.compile(r"<system[\s>]|<pci\s[^<>]*busid=")

_GPU_CLASSES = ("0x03", "0x1200")  # display controllers; accelerators, such as the MI300X
_GPU_VENDORS = ("0x10de", "0x1002", "")  # NVIDIA, AMD, not stated
_NVSWITCH_CLASS = "0x068000"
_INFINIBAND_CLASSES = ("0x0207", "0x0c06")
_EFA_DEVICES = "0xefa"


@dataclass(frozen=True)
class _Gpu:
    pci: Element
    index: int | None
    links: list[Element]


def parse(text: str) -> Wiring:
    system, *elements = read_elements(text)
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
    nics = {
        name: tuple(min(_distance(gpu.pci, place) for place in places) for gpu in gpus)
        for name, places in _find_nics(elements).items()
    }
    # NCCL detects for itself the links that a file leaves out, so no links means unknown links.
    return Wiring(
        gpus=len(gpus),
        islands=islands or None,
        numa=all_known(numa_node(_cpu(gpu.pci).get("numaid")) for gpu in gpus),
        cpu_lists=all_known(_cpu_list(_cpu(gpu.pci)) for gpu in gpus),
        nics=place_nics(nics),
        fast_links=links if islands else None,
        distances=matrix(len(gpus), lambda a, b: _distance(gpus[a].pci, gpus[b].pci)),
    )


def _cpu(element: Element) -> Element:
    cpu = (*element.ancestors, element)[1]
    if cpu.tag != "cpu":
        raise element.error(f"<{element.tag}> must be inside a <cpu>")
    return cpu


def _of_first_host(elements: Sequence[Element]) -> list[Element]:
    """A dump from a multi-node NVLink domain has all of the domain's hosts."""
    devices = [element for element in elements if element.tag in ("pci", "gpu", "nvlink", "xgmi", "net")]
    hosts = [_cpu(device).get("host_hash") for device in devices]
    first = next(filter(None, hosts), "")
    return [device for device, host in zip(devices, hosts, strict=True) if host in (first, "")]


def _find_gpus(elements: Sequence[Element]) -> list[_Gpu]:
    inside: dict[Element, list[Element]] = defaultdict(list)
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


def _bus(element: Element, key: str) -> tuple[int, ...]:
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


def _find_nics(elements: Sequence[Element]) -> dict[str, list[Element]]:
    """Each RDMA NIC's name, and the devices that it is listed under."""
    nets = [element for element in elements if element.tag == "net"]
    places: dict[str, list[Element]] = defaultdict(list)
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


def _distance(a: Element, b: Element) -> Distance:
    if a is b:
        return Distance.SWITCH
    if _cpu(a) is not _cpu(b):
        return Distance.SOCKETS
    above_a, above_b = ({up for up in end.ancestors if up.tag == "pci"} for end in (a, b))
    if not above_a & above_b:
        # The file leaves out host bridges, so it cannot show that two devices share one.
        return Distance.NUMA_NODE
    return Distance.SWITCH if above_a == above_b else Distance.SWITCHES


def _cpu_list(cpu: Element) -> str | None:
    mask = cpu.get("affinity")
    if not re.fullmatch(r"[0-9a-fA-F,]{0,4096}", mask):
        raise cpu.error("`affinity` must be a hexadecimal CPU mask such as 0000ffff,00000000")
    bits = int("".join(word.zfill(8) for word in mask.split(",")), 16)
    runs = ((run.start(), run.end() - 1) for run in re.finditer("1+", f"{bits:b}"[::-1]))
    return ",".join(f"{first}-{last}" if first < last else str(first) for first, last in runs) or None
