"""The messages between the gateway and an edge: assignments, heartbeats and workers' logs."""

from enum import IntEnum
from typing import Any

from msgspec import field

from spanloom_schemas.log.gang import AttemptId, Devices, PlacedPart, Rendezvous
from spanloom_schemas.log.packing import FORMAT_VERSION
from spanloom_schemas.spec.job import START_TIMEOUT_S, Environment, PerWorker, Readiness, Role, WorkerSet
from spanloom_schemas.spec.region import STALLED_AFTER_S
from spanloom_schemas.values import Message

HEARTBEAT_INTERVAL_S = 1.0


class Step(IntEnum):
    """The desired phase of a part. It only rises, and may skip a phase."""

    HOLD = 1
    RUN = 2
    CHECKPOINT = 3
    STOP = 4


class Program(Message, frozen=True):
    """What the workers run, with this cluster's overrides applied."""

    image: str | None = None
    command: tuple[str, ...] | None = None
    env: Environment = field(default_factory=dict)
    template: dict[str, Any] | None = None
    roles: tuple[Role, ...] = ()  # in place of `template`


class Serving(Message, frozen=True):
    """What an edge needs to run a gang as a replica."""

    service: str  # its job id
    name: str
    revision: int
    ports: dict[str, int]
    readiness: Readiness | None = None  # with its port named; None if there are no ports
    replica: int = 0  # the lowest index that no other replica of the service had when it was made


class Gang(Message, frozen=True):
    """The facts about an attempt that never change, but for its grace, which its first poll may raise."""

    name: str
    tenant: str
    workers: int  # in all clusters
    sizes: dict[str, int]  # of each parallel dimension
    placed: PlacedPart
    devices: list[Devices]
    per_worker: PerWorker = PerWorker()
    program: Program | None = None  # None: it only holds its GPUs
    resume_from: str | None = None
    grace_s: float = 0
    lost_after_s: float | None = None  # a cut-off edge stops the part before this long has passed
    mounts: dict[str, str] = field(default_factory=dict)  # this cluster's claims, by mount point
    # The job id of the slice that this is, or runs in. A slice overlaps its jobs and its own next attempt.
    slice: str | None = None
    is_slice: bool = False
    array: tuple[int, int] | None = None  # a member's index, and the size of its array
    serving: Serving | None = None  # of a service's replica
    partition_key: int | None = None  # of the slice that a job runs in
    start_timeout_s: float = START_TIMEOUT_S
    workload: str | None = None  # the key under which this edge submitted pods that a controller creates
    worker_sets: tuple[WorkerSet, ...] = ()  # in place of `per_worker`, if its workers differ
    progress_timeout_s: float | None = None
    stalled_after_s: float = STALLED_AFTER_S
    interactive: bool = False  # it finishes with its first session

    @property
    def quiet_after_s(self) -> float:
        """How long a part may show no progress before its edge reports that."""
        return self.progress_timeout_s or self.stalled_after_s

    @property
    def gpus(self) -> int:
        """Its GPUs in all clusters."""
        in_sets = sum(each.workers * each.gpus_per_worker for each in self.worker_sets)
        return in_sets or self.workers * len(self.devices[0].gpus)

    def per_worker_of(self, worker: int) -> PerWorker:
        """Returns what is booked for a worker beside its GPUs."""
        for each in self.worker_sets:
            if (worker := worker - each.workers) < 0:
                return each.per_worker
        return self.per_worker


class Part(Message, frozen=True):
    """One cluster's share of an attempt, and the step that it should reach."""

    attempt: AttemptId
    step: Step
    gang: Gang
    seconds_left: float | None = None  # to hold or to checkpoint; relative, because clocks differ
    rendezvous: Rendezvous | None = None  # from RUN on
    polls: bool = False  # some worker, in any cluster, reads its checkpoint URL
    hold: str = ""  # from RUN on: the hold that the commit counted on
    trace: dict[str, str] = field(default_factory=dict)  # W3C trace context
    peers: tuple[str, ...] = ()  # for a slice: the addresses of its jobs' workers in other clusters
    seeks_fault: bool = False  # at STOP: a worker crashed, and the hardware of any part may be the cause
    needs_proof: bool = False  # if all its nodes are unreachable, it lasts until one is known to be off


class Assignments(Message, frozen=True):
    """One cluster's desired state as of a log sequence: all of it, or what changed since an earlier one.

    A part is listed until the log shows it refused or ended. A long list comes in pages, which share
    every field but `parts`, `gone`, `to_vet` and `page`.
    """

    log_id: str
    incarnation: int
    version: int
    since: int | None  # None: this is the whole state
    parts: list[Part]
    gone: list[AttemptId] = field(default_factory=list)
    page: int = 0
    pages: int = 1
    epoch: int = 0  # of the leader that sent it
    leader: str = ""  # that process's name. A rewound log reuses epochs, but never has the same leader.
    # After a restore, an edge spares the parts that the log has lost: all of them while the log has yet to
    # hear of them, and then those that it names. It names none in a cluster that was declared lost.
    unconfirmed: bool = False
    unknown: tuple[AttemptId, ...] = ()
    to_vet: list[Part] = field(default_factory=list)  # judged as holds, and answered each time they come


class Heartbeat(Message, frozen=True, omit_defaults=False):
    """An edge's periodic message, sent once its hardware is in the log.

    A stale `version` asks for the whole state. The answer is empty, or says why the edge is refused.
    """

    session: str
    version: int | None  # of the assignments that the edge has applied
    reported: int  # the log sequence of its hardware report
    format: int = FORMAT_VERSION  # the format that the edge writes
    incarnation: int = 1  # of that version, since a restored log reuses sequences


class LogRequest(Message, frozen=True):
    attempt: AttemptId
    worker: int
    offset: int = 0
    tail: int | None = None  # begin no earlier than this many lines from the end


class LogReply(Message, frozen=True):
    data: bytes = b""  # empty at the end of what is written so far
    error: str | None = None
    offset: int = 0  # of `data`, if that is beyond the request's
    times: tuple[
        tuple[int, float], ...
    ] = ()  # positions in `data`, and when the bytes from each were printed
