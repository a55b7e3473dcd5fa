"""TODO: say what this module is for."""

from msgspec import Struct

from spanloom_schemas.log.fabric import Circuit, Partition
from spanloom_schemas.values import (
    Count,
)


class DriverAddress(Struct, frozen=True):
    url: str
    token: str | None = None


class DesiredFabric(Struct, frozen=True):
    """The body of the driver's one request: all that the region wants, as of a version."""

    region: str
    log: str
    incarnation: int
    version: int
    circuits: list[Circuit]
    partitions: list[Partition]


class DriverReply(Struct, frozen=True):
    applied: Count  # the newest version of the request's incarnation that is wholly in effect, or 0
