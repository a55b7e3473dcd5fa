"""Reads the GPUs and RDMA NICs that DRA drivers publish in ResourceSlices."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct

from spanloom_edge.backends.kubernetes.client.quantity import parse_quantity
from spanloom_edge.backends.kubernetes.discovery.objects import Attribute, Device, ResourceSlice, SliceSpec
from spanloom_edge.backends.kubernetes.discovery.results import Claimable
from spanloom_schemas.spec.hardware import Vendor

GPU_DRIVERS: dict[str, Vendor] = {"gpu.nvidia.com": "nvidia", "gpu.amd.com": "amd"}
NIC_DRIVER = "dra.net"

_STANDARD = "resource.kubernetes.io"
_WHOLE_TYPES = ("gpu", "amdgpu")
_SPLIT_BY = {"mig": "MIG", "amdgpu-partition": "partitioning"}
_ADDRESSES = (f"{_STANDARD}/pciBusID", "pciAddr", "pciAddress")
_GPU_IDENTITIES = ("uuid", *_ADDRESSES)
_ABSENT = Attribute()


class PublishedDevice:
    """One device of a ResourceSlice."""

    __slots__ = ("_body", "address", "driver", "name", "numa", "pcie_root", "pool", "taints")

    def __init__(self, spec: SliceSpec, device: Device) -> None:
        self.driver, self.pool, self.name = spec.driver, spec.pool.name, device.name
        self._body = device.basic or device
        self.taints = self._body.taints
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
    gpus: tuple[
        PublishedDevice, ...
    ] = ()  # the whole ones, in PCI order, which is how the vendors number them
    nics: tuple[PublishedDevice, ...] = ()
    split_by: str | None = None  # some GPUs are published in parts
    unusable: str | None = None  # why a claim on these devices may not be met


def devices_by_node(slices: Iterable[ResourceSlice]) -> dict[str, NodeDevices]:
    pools: dict[tuple[str, str, str], list[SliceSpec]] = defaultdict(list)
    for spec in (item.spec for item in slices):
        if spec.driver in GPU_DRIVERS or spec.driver == NIC_DRIVER:
            pools[spec.node_name, spec.driver, spec.pool.name].append(spec)
    current: dict[str, list[list[SliceSpec]]] = defaultdict(list)
    for key in sorted(pools):
        newest = max(spec.pool.generation for spec in pools[key])
        current[key[0]].append([spec for spec in pools[key] if spec.pool.generation == newest])
    return {node: _node_devices(node_pools) for node, node_pools in current.items()}


def gpu_claims(gpus: Sequence[PublishedDevice]) -> Claimable | None:
    return next(filter(None, (_claimable(gpus, identity) for identity in _GPU_IDENTITIES)), None)


def nic_claims(nics: Sequence[PublishedDevice]) -> Claimable | None:
    return _claimable(nics, "rdmaDevice")


def _node_devices(pools: list[list[SliceSpec]]) -> NodeDevices:
    devices = [PublishedDevice(spec, device) for pool in pools for spec in pool for device in spec.devices]
    typed = [(device.text("type"), device) for device in devices if device.driver in GPU_DRIVERS]
    gpus = sorted((device for kind, device in typed if kind in ("", *_WHOLE_TYPES)), key=_pci_order)
    nics = sorted(filter(_is_rdma_nic, devices), key=_pci_order)
    split_by = min((_SPLIT_BY[kind] for kind, _ in typed if kind in _SPLIT_BY), default=None)
    return NodeDevices(tuple(gpus), tuple(nics), split_by, _why_unusable(pools, [*gpus, *nics]))


def _is_rdma_nic(device: PublishedDevice) -> bool:
    return device.driver == NIC_DRIVER and bool(device.attribute("rdma").flag and device.text("rdmaDevice"))


def _pci_order(device: PublishedDevice) -> tuple[str, int, str]:
    # `gpu-3` is named for its device file, which need not follow the index: it only breaks ties.
    return device.address, len(device.name), device.name


def _why_unusable(pools: list[list[SliceSpec]], devices: list[PublishedDevice]) -> str | None:
    for pool in pools:
        if len(pool) < pool[0].pool.resource_slice_count:
            return f"{pool[0].driver} has published only some of its ResourceSlices"
    for device in devices:
        for taint in device.taints:
            if taint.effect in ("NoSchedule", "NoExecute"):
                return f"its device {device.name} has the taint {taint.key}"
    return None


def _claimable(devices: Sequence[PublishedDevice], identity: str) -> Claimable | None:
    """Returns how to claim the devices by this attribute, or None unless it tells them all apart."""
    values = tuple(device.text(identity) for device in devices)
    if not devices or not all(values) or len(set(values)) < len(values):
        return None
    driver = devices[0].driver
    domain, _, attribute = identity.rpartition("/")
    names = tuple((device.pool, device.name) for device in devices)
    return Claimable(driver, domain or driver, attribute, values, names)
