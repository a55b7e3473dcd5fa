"""A job, its attempts to start, and the runs that those made."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from enum import Enum
from typing import TYPE_CHECKING, Literal

from msgspec import Struct, field

from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.elasticity import sizes_of
from spanloom_gateway.core.fairness.resources import Amounts
from spanloom_gateway.core.topology.footprint import Footprint
from spanloom_schemas.log.decisions import JobBackedOff, JobSubmitted
from spanloom_schemas.log.gang import AttemptId, EndedBy, Placement, Rendezvous
from spanloom_schemas.log.observations import ObservedWorker, PartEnded, PartRefused
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.log.services import Replica, Service
from spanloom_schemas.spec.job import JobSpec
from spanloom_schemas.spec.region import CLASSES

if TYPE_CHECKING:
    from spanloom_gateway.core.slices.book import Slice


class Phase(Enum):
    CLAIMED = "claimed"  # booked, but others have yet to leave; no edge knows of it
    HOLDING = "holding"  # the edges are asked to hold their parts
    COMMITTED = "committed"
    CHECKPOINTING = "checkpointing"
    STOPPING = "stopping"
    ABORTED = "aborted"  # its job has moved on, and it lasts only until the edges let go


_LEAVING = (Phase.CHECKPOINTING, Phase.STOPPING, Phase.ABORTED)


class Run(Struct, eq=False):
    attempt: AttemptId
    placement: Placement
    start_s: float
    end_s: float | None = None
    ended_by: EndedBy | None = None  # set as soon as it is asked to stop
    reason: Reason | None = None
    preempted_by: str | None = None
    charge: Amounts = field(default_factory=dict)  # while it lasts
    exit_codes: dict[int, int] = field(default_factory=dict)
    seen: dict[int, ObservedWorker] = field(default_factory=dict)
    failed_worker: int | None = None


class Attempt(Struct, eq=False):
    id: AttemptId
    job: Job
    placement: Placement
    footprint: Footprint  # a cluster leaves `footprint.nodes` when its part is freed
    charge: Amounts
    phase: Phase
    deadline_s: float | None  # of the phase: to hold, to start or to save
    gpus: int
    serial: int  # its place among all placements; a gang that shrinks or moves keeps the one it had
    is_kept: bool = True  # it counts towards its tenant's share: it is neither leaving nor gone
    held: dict[str, str] = field(default_factory=dict)  # the name of each cluster's hold
    started: set[str] = field(default_factory=set)
    gone: dict[str, PartEnded | PartRefused] = field(default_factory=dict)
    fault: Reason | None = None  # its hardware failed
    rendezvous: Rendezvous | None = None
    polls: bool = False
    has_saved: bool = False
    saved_s: float = 0  # when it started or last reported a checkpoint
    give_up: tuple[float, str] | None = None  # when to give up the part in which silent cluster
    run: Run | None = None
    awaits_fabric: Reason | None = None  # why its circuits or partition keep it from its commit
    is_displaced: bool = False  # its slice is giving up GPUs that it uses
    addresses: dict[str, tuple[str, ...]] = field(default_factory=dict)  # of its pods, if it is in a slice

    @property
    def checkpoints(self) -> bool:
        return self.polls or self.has_saved

    @property
    def began_s(self) -> float | None:
        """When its run began or, if it is to follow a gang that is still saving, when that one's did."""
        run = self.job.runs[-1] if self is self.job.successor else self.run
        if run and self.job.as_slice:
            return self.job.as_slice.began_s
        return run.start_s if run else None

    @property
    def clusters(self) -> list[str]:
        return [part.cluster for part in self.placement.parts]

    @property
    def is_leaving(self) -> bool:
        return self.phase in _LEAVING

    @property
    def is_running(self) -> bool:
        return len(self.started) == len(self.placement.parts) and self.phase is Phase.COMMITTED

    @property
    def all_held(self) -> bool:
        return len(self.held) == len(self.placement.parts)

    @property
    def all_started(self) -> bool:
        return len(self.started) == len(self.placement.parts)

    @property
    def all_gone(self) -> bool:
        return len(self.gone) == len(self.placement.parts)

    @property
    def bears_jobs(self) -> bool:
        """Whether it is a slice's, with jobs on it."""
        own = self.job.as_slice
        return own is not None and own.ground is self and bool(own.attempts)

    @property
    def can_be_released(self) -> bool:
        """A slice's GPUs stay booked after its parts have gone, until the jobs on them have too."""
        return self.all_gone and not (self.is_leaving and self.footprint.nodes)

    def first_setback(self) -> PartEnded | PartRefused | None:
        """The first part that went without finishing its work."""
        for report in self.gone.values():
            if isinstance(report, PartRefused) or report.outcome != "finished":
                return report
        return None


class Array(Struct, eq=False):
    """The copies that one submission stands for."""

    job: Job  # the record of the whole, which never runs
    unfinished: dict[Job, None] = field(default_factory=dict)
    unsuccessful: int = 0

    @property
    def has_started(self) -> bool:
        """Whether any of its jobs holds GPUs just now."""
        return any(job.attempt for job in self.unfinished)


class Job(Struct, eq=False):
    submission: JobSubmitted
    id: str
    spec: JobSpec
    tenant: str
    class_rank: int
    number: int  # its place among all submissions, which is its age
    priority: int
    demand: Demand
    sizes: Sequence[int]  # in GPUs, ascending
    suspended: bool = False
    runs_unknown: bool = False  # an edge runs an attempt that a restored log has lost
    outcome: Literal["succeeded", "failed", "cancelled"] | None = None
    reason: Reason | None = None  # for the outcome
    attempt: Attempt | None = None
    successor: Attempt | None = None  # a claim that takes over when `attempt` is released
    attempts: int = 0
    last_gpus: int = 0  # of its latest attempt, like the serial
    last_serial: int = 0
    ousted_serial: int | None = None  # the oldest of the peers that its next gang displaces
    setbacks: int = 0  # back-offs since it last finished starting
    retries_used: int = 0
    back_off: JobBackedOff | None = None
    resume_from: str | None = None
    runs: list[Run] = field(default_factory=list)
    as_service: Service | None = None  # if it is one. Only its replicas queue and run
    replicas: Collection[Job] = ()  # those that have not ended
    as_replica: Replica | None = None  # if it is one
    as_slice: Slice | None = None  # if it is one
    in_slice: Slice | None = None
    as_array: Array | None = None
    in_array: tuple[Array, int] | None = None  # with its index

    @classmethod
    def submitted(cls, event: JobSubmitted, number: int, demand: Demand) -> Job:
        spec = event.spec
        rank = CLASSES.index(spec.job_class)
        return cls(event, event.job, spec, event.tenant, rank, number, spec.priority, demand, sizes_of(spec))

    @property
    def kind(self) -> Literal["job", "slice", "service", "array"]:
        return "array" if self.as_array else self.spec.kind

    @property
    def slice_name(self) -> str | None:
        """Of the one that it runs in. Its spec may give an id instead."""
        return self.in_slice.job.spec.name if self.in_slice else self.spec.slice

    @property
    def array_id(self) -> str | None:
        return self.in_array[0].job.id if self.in_array else None

    @property
    def was_hit_by_fault(self) -> bool:
        """Whether the last run to end did so through no fault of the job's."""
        return next((run.ended_by for run in reversed(self.runs) if run.end_s is not None), None) == "fault"

    @property
    def is_waiting(self) -> bool:
        """Whether it would start now, given room."""
        back_off = self.back_off
        paused = back_off is not None and not (back_off.clusters or back_off.nodes)
        return (
            self.outcome is None
            and self.attempt is None
            and self.as_service is None
            and not (self.suspended or paused or self.runs_unknown or self.as_array)
            and (self.as_slice is None or self.as_slice.ground is None)
        )

    def due_s(self) -> float | None:
        """When the gateway must next act on it: 0 for at once, None if only news can change that."""
        attempt = self.attempt
        if attempt is not None and attempt.give_up is not None:
            return _earliest(self.step_due_s(), attempt.give_up[0])
        if (own := self.as_slice) is not None:
            expiry = own.expiry()
            return _earliest(_earliest(self.step_due_s(), own.pause_end_s()), expiry[0] if expiry else None)
        return self.step_due_s()

    def step_due_s(self) -> float | None:
        attempt = self.attempt
        if attempt is None:
            return self.back_off.until_s if self.back_off and self.outcome is None else None
        if attempt.gone and attempt.can_be_released:
            return 0
        if attempt.is_leaving:
            return attempt.deadline_s
        if self.suspended or attempt.fault or attempt.is_displaced:
            return 0
        if attempt.gone and (attempt.run is None or attempt.first_setback()):
            return 0
        if attempt.run is None:
            return 0 if attempt.all_held and not attempt.awaits_fabric else attempt.deadline_s
        if (limit_s := self.spec.time_limit_s) is None:
            return attempt.deadline_s
        return _earliest(attempt.deadline_s, attempt.run.start_s + limit_s)


def _earliest(one_s: float | None, other_s: float | None) -> float | None:
    return one_s if other_s is None or (one_s is not None and one_s < other_s) else other_s
