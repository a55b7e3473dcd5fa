"""One source's measurements of one device, in terms common to all formats."""

from enum import StrEnum, auto

from msgspec import Struct, field

Device = int | str | None  # a GPU's index, a NIC's name, or the node itself


class Signal(StrEnum):
    """A kind of measurement. Each logged reason starts with one, so a restarted edge knows what clears it."""

    UNCORRECTED_ERRORS = auto()  # since the driver was loaded, not over the GPU's life
    REMAP_FAILED = auto()
    NEEDS_SERVICE = auto()
    MISSING = auto()  # 1: a GPU has left the bus. On the node, nothing says which.
    VENDOR_HEALTH = auto()  # 1 is healthy
    SLOWDOWN = auto()  # NVML's mask of clock event reasons
    TEMPERATURE = auto()
    JUNCTION_TEMPERATURE = auto()
    MEMORY_TEMPERATURE = auto()
    THERMAL_MARGIN = auto()  # degrees below the GPU's own slowdown threshold
    PORT_ACTIVE = auto()
    UTILIZATION = auto()  # in percent; it bears on a run, and on no verdict
    # Counters: only their rates matter.
    CORRECTED_ERRORS = auto()
    PCIE_REPLAYS = auto()
    NVLINK_ERRORS = auto()
    RECEIVE_ERRORS = auto()
    LINK_DOWNS = auto()
    # Lists, each kept in its own field of `Reading`.
    XID = auto()
    KERNEL_XIDS = auto()
    CONDITIONS = auto()


class Reading(Struct, frozen=True):
    node: str | None
    device: Device
    values: dict[Signal, float] = field(default_factory=dict)
    last_xids: tuple[int, ...] | None = None  # of the GPU and its MIG instances; 0 is none
    kernel_xids: tuple[int, ...] | None = None
    conditions: tuple[str, ...] | None = None  # such as `Ready=False`
    bus: str | None = None  # a GPU's PCI address, such as `0000:9b:00`
    uuid: str | None = None
    usable: bool = True  # False: the device is listed, but every value is blank
