"""What discovery hands to the backend."""

from msgspec import Struct, field

from spanloom_schemas.spec.hardware import Inventory


class Claimable(Struct, frozen=True):
    """A node's GPUs or NICs under DRA. Entry `i` of each tuple is GPU `i`, or NIC `i` of the wiring.

    `device.attributes[domain].attribute in [values]` selects exactly the devices with those values.
    """

    driver: str  # also the name of the DeviceClass that NVIDIA's and AMD's drivers install
    domain: str
    attribute: str
    values: tuple[str, ...]
    devices: tuple[tuple[str, str], ...]  # (pool, device), as a claim's allocation names them


class Access(Struct, frozen=True):
    """How a pod asks for one node's devices. A node with GPUs has `gpu_claims` or else `gpu_resource`."""

    gpu_resource: str | None = None  # such as `nvidia.com/gpu`
    gpu_claims: Claimable | None = None
    rdma_resources: dict[str, int] = field(default_factory=dict)  # allocatable, by name
    nic_claims: Claimable | None = None


class Note(Struct, frozen=True, order=True):
    """A rule that was applied because something was missing or odd."""

    code: str
    message: str  # what was seen, and what was made of it
    remedy: str
    nodes: tuple[str, ...] = ()


class Discovered(Struct, frozen=True):
    """Equal for equal hardware, whatever the order of the nodes and slices."""

    inventory: Inventory  # every node that the selector matches
    closed: dict[str, str]  # why a node takes no new work: a cordon, a taint, NotReady, MIG...
    gpu_uuids: dict[str, tuple[str, ...]]  # by GPU index, for the nodes where they are known
    access: dict[str, Access]  # for every node
    notes: tuple[Note, ...]
