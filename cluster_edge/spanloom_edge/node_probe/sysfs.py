"""Reads GPUs, RDMA NICs and the hypervisor from sysfs, which needs no privilege."""

import re
from pathlib import Path

from msgspec import Struct

from spanloom_edge.probes.wiring.common import numa_node
from spanloom_schemas.spec.hardware import Distance, Machine, Vendor

_VENDORS: dict[str, Vendor] = {"0x10de": "nvidia", "0x1002": "amd"}
_GPU_CLASSES = ("0x03", "0x12")  # display controllers, and processing accelerators
_ROOT = re.compile(r"pci[0-9a-f]{4,}:[0-9a-f]{2}")
_STEPS_BELOW_A_SWITCH = 2  # its downstream port, and the device
_HYPERVISOR_FEATURE = "009F"  # x86's CPUID bit, as the kernel numbers it
_VIRTUAL_FIRMWARE = re.compile("KVM|QEMU|VMware|Virtual Machine|OpenStack|KubeVirt|Cloud Hypervisor")


class PciDevice(Struct, frozen=True):
    folder: Path  # with links resolved, so that its parents are the bridges above it
    numa: int | None

    def read(self, name: str) -> str:
        return _read(self.folder / name)

    @property
    def route(self) -> tuple[str, ...]:
        """The PCI addresses from the host bridge down to the device."""
        parts = self.folder.parts
        return next((parts[at:] for at, part in enumerate(parts) if _ROOT.fullmatch(part)), parts[-1:])


class Port(Struct, frozen=True):
    device: PciDevice
    gbps: float


def find_gpus(sysfs: Path) -> tuple[Vendor | None, dict[str, PciDevice]]:
    """Returns the vendor and the GPUs by PCI address. An AMD device beside NVIDIA cards is ignored."""
    found: dict[Vendor, dict[str, PciDevice]] = {}
    for link in sorted((sysfs / "bus/pci/devices").glob("*")):
        vendor = _VENDORS.get(_read(link / "vendor"))
        if vendor and _read(link / "class").startswith(_GPU_CLASSES):
            found.setdefault(vendor, {})[link.name] = _device(link)
    return next(((vendor, found[vendor]) for vendor in _VENDORS.values() if vendor in found), (None, {}))


def find_nics(sysfs: Path) -> dict[str, Port]:
    """Returns the physical RDMA NICs that have an active port, by name.

    NCCL cannot join InfiniBand to RoCE, so only the link layer with the most bandwidth counts.
    """
    layers: dict[str, dict[str, Port]] = {}
    for folder in sorted(
        (sysfs / "class/infiniband").glob("*"), key=lambda path: (len(path.name), path.name)
    ):
        up = [port for port in sorted(folder.glob("ports/*")) if _read(port / "state").endswith("ACTIVE")]
        is_virtual_function = (folder / "device/physfn").exists()
        if up and (folder / "device").exists() and not is_virtual_function:
            nics = layers.setdefault(_read(up[0] / "link_layer"), {})
            nics[folder.name] = Port(_device(folder / "device"), sum(map(_gbps, up)))

    def rank(layer: str) -> tuple[float, bool]:
        return sum(port.gbps for port in layers[layer].values()), layer == "InfiniBand"

    return layers[max(layers, key=rank)] if layers else {}


def find_machine(sysfs: Path) -> Machine | None:
    """Returns whether this is a virtual machine. Off x86, firmware can identify a guest but not a host."""
    processor = _read(sysfs / "devices/system/cpu/modalias")
    if processor.startswith("cpu:type:x86"):
        return "virtual" if _HYPERVISOR_FEATURE in processor.split(",") else "bare_metal"
    firmware = (_read(sysfs / "class/dmi/id" / name) for name in ("sys_vendor", "product_name"))
    return "virtual" if any(map(_VIRTUAL_FIRMWARE.search, firmware)) else None


def distance(a: PciDevice, b: PciDevice) -> Distance:
    shared = len(set(a.route) & set(b.route))  # addresses are unique, so what they share is a prefix
    if shared == 0:
        return Distance.NUMA_NODE if a.numa == b.numa else Distance.SOCKETS
    if shared == 1:
        return Distance.HOST_BRIDGE
    below = max(len(a.route), len(b.route)) - shared
    return Distance.SWITCH if below <= _STEPS_BELOW_A_SWITCH else Distance.SWITCHES


def hops(a: PciDevice, b: PciDevice) -> int:
    return len(set(a.route) ^ set(b.route))


def _device(link: Path) -> PciDevice:
    return PciDevice(link.resolve(), numa_node(_read(link / "numa_node")))


def _gbps(port: Path) -> float:
    rate = re.match(r"[0-9]{1,6}(\.[0-9]+)?", _read(port / "rate"))  # such as `400 Gb/sec (4X NDR)`
    return float(rate[0]) if rate else 0


def _read(path: Path) -> str:
    """Returns a sysfs attribute, or "" if this driver does not have it or does not let it be read."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
