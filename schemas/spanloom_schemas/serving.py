"""What a service asks for beyond a job, and what the gateway and an edge say of its replicas."""

from typing import Annotated, Literal

from msgspec import Meta

from spanloom_schemas.values import Amount, Count, Document, Message, Name, PositiveAmount, PositiveCount

MAX_REPLICAS = 10_000

ReplicaCount = Annotated[int, Meta(ge=0, le=MAX_REPLICAS)]
# Kubernetes' rule for a container's port: a letter somewhere, and no hyphen at an end or beside another.
PortName = Annotated[str, Meta(pattern=r"^(?=.*[a-z])[a-z0-9]+(-[a-z0-9]+)*\Z", max_length=15)]
Ports = Annotated[dict[PortName, Annotated[int, Meta(ge=1, le=65535)]], Meta(max_length=32)]
Day = Literal["mon", "tue", "wed", "thu", "fri", "sat", "sun"]


class Readiness(Document, frozen=True):
    """How an edge tells that a replica's worker 0 can take requests."""

    # A GET must answer 200 to 399. None: the port need only accept a connection.
    path: Annotated[str, Meta(pattern=r"^/[!-~]*\Z", max_length=1024)] | None = None
    port: PortName | None = None  # None: the first
    period_s: Annotated[float, Meta(ge=0.1, le=3600)] = 2
    timeout_s: Annotated[float, Meta(ge=0.1, le=3600)] = 1
    failures: Annotated[int, Meta(ge=1, le=1000)] = 3  # in a row, before a ready replica is unready


class Window(Document, frozen=True):
    """A part of the day with at least this many replicas. It may run past midnight."""

    start: Name  # HH:MM
    end: Name
    replicas: ReplicaCount
    days: Annotated[tuple[Day, ...], Meta(min_length=1)] | None = None  # on which it starts; None: all


class Schedule(Document, frozen=True):
    windows: Annotated[tuple[Window, ...], Meta(max_length=96)] = ()
    time_zone: Name = "UTC"
    lead_s: Annotated[float, Meta(ge=0, le=86400)] = 0  # each window's replicas are asked for this early


class Rollout(Document, frozen=True):
    extra: PositiveCount | None = None  # new replicas that start at a time; None: a quarter, rounded up
    unavailable: Count = 0  # old replicas that may go before their replacements are ready
    settle_s: Amount = 10  # that a new replica must have run before it takes an old one's place
    ready_within_s: PositiveAmount = 900  # or the rollout halts


class Serving(Message, frozen=True):
    """What an edge needs to run a gang as a replica."""

    service: str  # its job id
    name: str
    revision: int
    ports: dict[str, int]
    readiness: Readiness | None = None  # with its port named; None if there are no ports
    replica: int = 0  # the lowest index that no other replica of the service had when it was made
