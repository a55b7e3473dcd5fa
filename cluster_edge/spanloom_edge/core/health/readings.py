"""What a source says about one device, in the same terms whatever its format."""

from enum import StrEnum, auto

from msgspec import Struct, field

Device = int | str | None  # a GPU's index, a NIC's name, or the node itself


class Signal(StrEnum):
    """A reason begins with its signal's name, by which a restarted edge knows what would clear it."""

    UNCORRECTED_ERRORS = auto()  # since the driver was loaded, not over the GPU's life
    REMAP_FAILED = auto()
    NEEDS_SERVICE = auto()
    VENDOR_HEALTH = auto()  # 1 is healthy
    SLOWDOWN = auto()  # NVML's mask of clock event reasons
    TEMPERATURE = auto()
    JUNCTION_TEMPERATURE = auto()
    MEMORY_TEMPERATURE = auto()
    THERMAL_MARGIN = auto()  # degrees below the GPU's own slowdown threshold
    PORT_ACTIVE = auto()
    # Counters, whose totals mean nothing.
    CORRECTED_ERRORS = auto()
    PCIE_REPLAYS = auto()
    NVLINK_ERRORS = auto()
    RECEIVE_ERRORS = auto()
    LINK_DOWNS = auto()
    # Lists, which have fields of their own.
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
    usable: bool = True  # False: the device is listed, but every value is blank
