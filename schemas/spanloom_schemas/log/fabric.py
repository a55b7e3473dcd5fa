"""Optical circuits and RDMA partitions, and the decisions that change them."""

from spanloom_schemas.values import Message


class Circuit(Message, frozen=True, order=True):
    switch: str
    between: tuple[str, str]
    ports: tuple[int, int]  # the port at each end, counted from 0


class PartitionMembers(Message, frozen=True, order=True):
    """Nodes of one cluster on which a slice has the same NICs."""

    cluster: str
    nics: tuple[str, ...]
    nodes: tuple[str, ...]


class Partition(Message, frozen=True):
    slice: str  # its job id
    key: int
    members: tuple[PartitionMembers, ...]


class _FabricEvent(Message, frozen=True, tag_field="type"):
    at_s: float
    version: int  # of the fabric's desired state; each change raises it by one


class CircuitsChanged(_FabricEvent, frozen=True, tag="circuits.changed.v1"):
    """The circuits to connect and disconnect, as a new version of the fabric."""

    connected: tuple[Circuit, ...] = ()
    disconnected: tuple[Circuit, ...] = ()


class PartitionSet(_FabricEvent, frozen=True, tag="partition.set.v1"):
    """A slice gets its partition key, or the partition's members change."""

    job: str
    key: int
    members: tuple[PartitionMembers, ...]


class PartitionRemoved(_FabricEvent, frozen=True, tag="partition.removed.v1"):
    """A slice's partition key is free again."""

    job: str
    key: int


class FabricConfirmed(_FabricEvent, frozen=True, tag="fabric.confirmed.v1"):
    """The driver says that this version is in effect."""


class FabricFailed(_FabricEvent, frozen=True, tag="fabric.failed.v1"):
    """The driver could not apply this version, so the gangs that wait for it give up their start."""

    message: str


FabricEvent = CircuitsChanged | PartitionSet | PartitionRemoved | FabricConfirmed | FabricFailed
