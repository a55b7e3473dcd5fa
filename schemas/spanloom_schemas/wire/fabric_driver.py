"""The HTTP protocol between the gateway and the driver that sets up circuits and partitions."""

from msgspec import Struct

from spanloom_schemas.log.fabric import Circuit, Partition
from spanloom_schemas.values import Count


class DriverAddress(Struct, frozen=True):
    url: str
    token: str | None = None


class DesiredFabric(Struct, frozen=True):
    """The body of the driver's one request: the fabric's whole desired state, as of a version."""

    region: str
    log: str
    incarnation: int
    version: int
    circuits: list[Circuit]
    partitions: list[Partition]


class DriverReply(Struct, frozen=True):
    applied: Count  # the newest version of the request's incarnation that is wholly in effect, or 0
