"""The API's views of the region's gateways and edges, of upgrades, and of lost clusters."""

from msgspec import Struct


class GatewayView(Struct, frozen=True):
    name: str
    leads: bool
    format: int


class EdgeView(Struct, frozen=True):
    cluster: str
    silent: bool
    format: int | None  # None: this gateway has not heard it


class Processes(Struct, frozen=True):
    format: int  # that is written
    gateways: list[GatewayView]
    edges: list[EdgeView]


class Finalised(Struct, frozen=True):
    format: int
    changed: bool
    warnings: list[str]


class LostJob(Struct, frozen=True):
    id: str
    name: str
    tenant: str


class Loss(Struct, frozen=True):
    cluster: str
    jobs: list[LostJob]  # that had a part there
