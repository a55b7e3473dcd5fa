"""The console's compact views of a region, now or at a point of the log. Every key is always present."""

from typing import Literal

from msgspec import Struct

from spanloom_schemas.api.jobs import JobState, Why
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.region import JobClass

Condition = Literal["foreign", "closed", "drained", "throttled", "faulty", "down"]


class Position(Struct, frozen=True):
    """A point in the log."""

    sequence: int
    at_s: float  # of the last decision up to there


class MapGroup(Struct, frozen=True, gc=False):
    """Nodes of one type in one place."""

    path: tuple[str, ...]  # a domain for each of the cluster's levels
    nvlink_domain: str | None
    model: str
    gpus: int  # in each node
    nodes: tuple[str, ...]


class Trouble(Struct, frozen=True, gc=False):
    node: str
    condition: Condition
    gpus: tuple[int, ...] | None  # None: the whole node


class ClusterMap(Struct, frozen=True):
    name: str
    levels: tuple[str, ...]
    groups: list[MapGroup]
    troubles: list[Trouble]  # a node's are in order, the gravest last


class HeldPart(Struct, frozen=True, gc=False):
    """Two columns, with a row for each worker in one cluster."""

    cluster: str
    nodes: list[str]
    gpu_sets: list[int]  # indices into `Holding.gpu_sets`


class Holding(Struct, frozen=True, gc=False):
    """The GPUs that one job has. To a member, another tenant's has no id, name or tenant."""

    id: str | None
    name: str | None
    tenant: str | None
    kind: str
    state: JobState
    gpu_sets: list[tuple[int, ...]]  # each distinct set of a worker's GPUs, once
    parts: list[HeldPart]


class HoldingPage(Struct, frozen=True):
    holdings: list[Holding]  # oldest first, so a slice comes before the jobs in it
    next: str | None
    claims: list[Holding]  # GPUs that are booked for a job, which takes them once others have left


class Alarms(Struct, frozen=True):
    """How much is unwell, by the log alone. `GET /v1/health` has the particulars."""

    devices: int  # nodes, GPUs and NICs
    offenders: int
    stalled_jobs: int
    shrunken_links: list[tuple[str, ...]]  # the two ends of each
    silent_clusters: list[str]


class Parent(Struct, frozen=True):
    """The slice that a job runs in, or the array or service that made it."""

    id: str
    name: str
    kind: str


class JobSummary(Struct, frozen=True, rename={"job_class": "class"}):
    """A job record without its runs, which are large because they list every worker."""

    id: str
    name: str
    kind: str
    slice: str | None  # the name of the one that it runs in
    array: str | None  # the id of the one that it belongs to
    tenant: str
    job_class: JobClass
    priority: int
    gpus: int
    state: JobState
    reason: Reason | None
    place_in_line: int | None
    submitted_s: float
    submitted_by: str
    start_s: float | None  # of the latest run, like the two below
    end_s: float | None
    clusters: list[str]
    held_gpus: int | None = None  # while it is placed; an elastic job may have fewer than `gpus`
    parents: tuple[Parent, ...] = ()
    estimated_start_s: float | None = (
        None  # of a waiting job, where one can be given; never at an earlier point
    )


class Roster(Struct, frozen=True):
    jobs: list[JobSummary]
    next: str | None


class QueueView(Struct, frozen=True):
    jobs: list[JobSummary]  # the first, in the order of their turns
    waiting: int  # how many of the reader's jobs are in the queue


class JobDetail(Struct, frozen=True):
    why: Why
    sizes: list[tuple[str, int]]  # of the latest run's dimensions, in rank order: the first changes fastest
    held_gpus: int | None
    parents: tuple[Parent, ...]
    evictors: dict[str, str]  # the names of the jobs that its runs were stopped for, by id


class Moment(Struct, frozen=True):
    sequence: int
    at_s: float | None  # None for an edge's report, which the gateway's clock does not date
    type: str
    by: str  # the person who caused it, else `gateway` or the edge
    text: str


class JobStory(Struct, frozen=True):
    moments: list[Moment]
