"""Reads the GPUs and RDMA NICs that DRA drivers publish in ResourceSlices."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct, field

from spanloom_edge.backends.kubernetes.discovery.objects import Attribute, Device, ResourceSlice, SliceSpec
from spanloom_edge.backends.kubernetes.discovery.results import Claimable
from spanloom_schemas.spec.hardware import Vendor
from spanloom_schemas.spec.quantity import parse_quantity

GPU_DRIVERS: dict[str, Vendor] = {"gpu.nvidia.com": "nvidia", "gpu.amd.com": "amd"}
NIC_DRIVER = "dra.net"
_IMEX_DRIVER = "compute-domain.nvidia.com"

_STANDARD = "resource.kubernetes.io"
_WHOLE_TYPES = ("gpu", "amdgpu")
_SPLIT_BY = {"mig": "MIG", "amdgpu-partition": "partitioning"}
_ADDRESSES = (f"{_STANDARD}/pciBusID", "pciAddr", "pciAddress")
_GPU_IDENTITIES = ("uuid", *_ADDRESSES)
_NIC_IDENTITIES = (*_ADDRESSES, "rdmaDevice", "ifName")
_ABSENT = Attribute()


class PublishedDevice:
    """One device of a ResourceSlice."""

    __slots__ = ("_body", "address", "device_class", "driver", "name", "numa", "pcie_root", "pool", "taint")

    def __init__(self, spec: SliceSpec, device: Device, classes: Mapping[str, str]) -> None:
        self.device_class = classes.get(spec.driver, spec.driver)
        self.driver, self.pool, self.name = spec.driver, spec.pool.name, device.name
        self._body = device.basic or device
        hard = (taint.key for taint in self._body.taints if taint.effect in ("NoSchedule", "NoExecute"))
        self.taint = next(hard, None)
        # NVML pads the PCI domain to eight digits, and the kernel to four.
        self.address = next(filter(None, map(self.text, _ADDRESSES)), "").lower()[-12:]
        self.pcie_root = self.attribute(f"{_STANDARD}/pcieRoot").string
        numa = self.attribute("numaNode").number
        self.numa = numa if numa is not None and 0 <= numa < 2**16 else None

    def attribute(self, name: str) -> Attribute:
        """Returns an attribute, which a slice may name with or without the driver's domain."""
        attributes = self._body.attributes
        return attributes.get(name) or attributes.get(f"{self.driver}/{name}", _ABSENT)

    def text(self, name: str) -> str:
        return self.attribute(name).string or ""

    def capacity(self, name: str) -> float:
        capacity = self._body.capacity.get(name) or self._body.capacity.get(f"{self.driver}/{name}")
        return parse_quantity(capacity.value) if capacity else 0


class NodeDevices(Struct, frozen=True):
    gpus: tuple[PublishedDevice, ...] = ()  # the whole ones, in PCI order, as the vendors number them
    nics: dict[str, PublishedDevice] = field(default_factory=dict)  # by name, in PCI order
    split_by: str | None = None  # some GPUs are published in parts
    unusable: str | None = None  # why a claim on these devices may not be met
    has_imex: bool = False  # NVIDIA's driver gives out the channels for NVLink between nodes

    @property
    def tainted_gpus(self) -> tuple[int, ...]:
        return tuple(index for index, gpu in enumerate(self.gpus) if gpu.taint)


def devices_by_node(slices: Iterable[ResourceSlice], classes: Mapping[str, str]) -> dict[str, NodeDevices]:
    """`classes` names the DeviceClass of each driver whose class is not named for it."""
    pools: dict[tuple[str, str, str], list[SliceSpec]] = defaultdict(list)
    for spec in (item.spec for item in slices):
        if spec.driver in GPU_DRIVERS or spec.driver in (NIC_DRIVER, _IMEX_DRIVER):
            pools[spec.node_name, spec.driver, spec.pool.name].append(spec)
    current: dict[str, list[list[SliceSpec]]] = defaultdict(list)
    for key in sorted(pools):
        newest = max(spec.pool.generation for spec in pools[key])
        current[key[0]].append([spec for spec in pools[key] if spec.pool.generation == newest])
    return {node: _node_devices(node_pools, classes) for node, node_pools in current.items()}


def gpu_claims(gpus: Sequence[PublishedDevice]) -> Claimable | None:
    return next(filter(None, (_claimable(gpus, identity) for identity in _GPU_IDENTITIES)), None)


def nic_claims(nics: Sequence[PublishedDevice]) -> Claimable | None:
    return next(filter(None, (_claimable(nics, identity) for identity in _NIC_IDENTITIES)), None)


def _node_devices(pools: list[list[SliceSpec]], classes: Mapping[str, str]) -> NodeDevices:
    devices = [
        PublishedDevice(spec, device, classes) for pool in pools for spec in pool for device in spec.devices
    ]
    typed = [(device.text("type"), device) for device in devices if device.driver in GPU_DRIVERS]
    gpus = sorted((device for kind, device in typed if kind in ("", *_WHOLE_TYPES)), key=_pci_order)
    nics = sorted(filter(_is_rdma_nic, devices), key=_pci_order)
    split_by = min((_SPLIT_BY[kind] for kind, _ in typed if kind in _SPLIT_BY), default=None)
    # DRANET may not name the RDMA device. Such a NIC gets a label, as in a dump, which NCCL is never told.
    named = {nic.text("rdmaDevice")[:253] or f"NIC{index}": nic for index, nic in enumerate(nics)}
    has_imex = any(device.driver == _IMEX_DRIVER for device in devices)
    return NodeDevices(tuple(gpus), named, split_by, _why_unusable(pools, nics), has_imex)


def _is_rdma_nic(device: PublishedDevice) -> bool:
    is_hardware = bool(device.address or device.text("rdmaDevice"))
    return device.driver == NIC_DRIVER and bool(device.attribute("rdma").flag) and is_hardware


def _pci_order(device: PublishedDevice) -> tuple[str, int, str]:
    # `gpu-3` is named for its device file, which need not follow the index: it only breaks ties.
    return device.address, len(device.name), device.name


def _why_unusable(pools: list[list[SliceSpec]], nics: list[PublishedDevice]) -> str | None:
    for pool in pools:
        if len(pool) < pool[0].pool.resource_slice_count:
            return f"{pool[0].driver} has published only some of its ResourceSlices"
    return next((f"its device {nic.name} has the taint {nic.taint}" for nic in nics if nic.taint), None)


def _claimable(devices: Sequence[PublishedDevice], identity: str) -> Claimable | None:
    """Returns how to claim the devices by this attribute, or None unless it tells them all apart."""
    values = tuple(device.text(identity) for device in devices)
    if not devices or not all(values) or len(set(values)) < len(values):
        return None
    driver = devices[0].driver
    domain, _, attribute = identity.rpartition("/")
    names = tuple((device.pool, device.name) for device in devices)
    return Claimable(driver, devices[0].device_class, domain or driver, attribute, values, names)
