"""The fields of Nodes and ResourceSlices that discovery reads."""

from msgspec import Struct, field

from spanloom_schemas.spec.quantity import Quantity, parse_quantity


class _Object(Struct, frozen=True, rename="camel", gc=False):
    pass


class Metadata(_Object, frozen=True):
    name: str
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)
    deletion_timestamp: str | None = None


class Taint(_Object, frozen=True):
    key: str
    effect: str
    value: str = ""


class Condition(_Object, frozen=True):
    type: str
    status: str


class NodeSpec(_Object, frozen=True):
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()
    provider_id: str = field(default="", name="providerID")


class NodeStatus(_Object, frozen=True):
    capacity: dict[str, Quantity] = field(default_factory=dict)
    allocatable: dict[str, Quantity] = field(default_factory=dict)
    conditions: tuple[Condition, ...] = ()


class Node(_Object, frozen=True):
    metadata: Metadata
    spec: NodeSpec = NodeSpec()
    status: NodeStatus = field(default_factory=NodeStatus)

    def allocatable(self, resource: str) -> float:
        return parse_quantity(self.status.allocatable.get(resource, 0))

    def capacity(self, resource: str) -> float:
        return max(parse_quantity(self.status.capacity.get(resource, 0)), self.allocatable(resource))


class Attribute(_Object, frozen=True):
    string: str | None = None
    number: int | None = field(default=None, name="int")
    flag: bool | None = field(default=None, name="bool")


class Capacity(_Object, frozen=True):
    value: Quantity = 0


class Device(_Object, frozen=True):
    name: str = ""
    attributes: dict[str, Attribute] = field(default_factory=dict)
    capacity: dict[str, Capacity] = field(default_factory=dict)
    taints: tuple[Taint, ...] = ()
    basic: "Device | None" = None  # v1beta1 keeps all but the name in here


class Pool(_Object, frozen=True):
    name: str = ""
    generation: int = 0
    resource_slice_count: int = 1


class SliceSpec(_Object, frozen=True):
    driver: str
    node_name: str = ""
    pool: Pool = Pool()
    devices: tuple[Device, ...] = ()


class ResourceSlice(_Object, frozen=True):
    spec: SliceSpec
