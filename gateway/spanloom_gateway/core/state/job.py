"""A job, its attempts to start, and the runs that those attempts became."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from enum import Enum
from math import inf
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.elasticity import sizes_of
from spanloom_gateway.core.topology.footprint import Footprint
from spanloom_schemas.log.decisions import JobBackedOff, JobSubmitted
from spanloom_schemas.log.gang import AttemptId, EndedBy, Placement, Rendezvous
from spanloom_schemas.log.gpu_time import JobTimeAccount
from spanloom_schemas.log.observations import (
    ObservedWorker,
    PartEnded,
    PartRefused,
    ProgressChanged,
    WorkerFailed,
)
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.log.saved_state import Dependencies, Saving
from spanloom_schemas.log.services import Replica
from spanloom_schemas.spec.job import JobSpec
from spanloom_schemas.spec.region import CLASSES

JobOutcome = Literal["succeeded", "failed", "cancelled"]
_DAY_S = 86_400
_MAX_UNPROVEN_A_DAY = 10  # failures that a checkpoint with no step can excuse
STALLED = "stalled"  # the code of a run that shows no progress


class Phase(Enum):
    CLAIMED = "claimed"  # booked on GPUs that others have yet to leave; no edge knows of it
    HOLDING = "holding"  # the edges are asked to hold their parts
    COMMITTED = "committed"
    CHECKPOINTING = "checkpointing"
    STOPPING = "stopping"
    ABORTED = "aborted"  # its job has moved on, and it lasts only until the edges let go

    def __init__(self, name: str) -> None:
        # Looking a member up in its class is slow, so the questions that every event asks are answered here.
        self.is_claimed = name == "claimed"
        self.is_committed = name == "committed"
        self.is_leaving = name in ("checkpointing", "stopping", "aborted")


class Run(Struct, eq=False):
    """The lasting record of an attempt that was committed."""

    attempt: AttemptId
    placement: Placement
    start_s: float
    end_s: float | None = None
    ended_by: EndedBy | None = None  # set as soon as it is asked to stop
    reason: Reason | None = None
    preempted_by: str | None = None
    charge: dict[str, int] = field(default_factory=dict)  # while it lasts
    exit_codes: dict[int, int] = field(default_factory=dict)
    seen: dict[int, ObservedWorker] = field(default_factory=dict)
    failed_worker: int | None = None
    saved_path: str | None = None  # of its last checkpoint, like the next
    saved_step: int | None = None
    last_step: int | None = None  # the highest
    redone_s: float | None = None  # None if it has no work to lose
    overhead_s: float = 0
    is_unreported: bool = False  # `redone_s` is only an upper bound


class Attempt(Struct, eq=False):
    """One gang of a job, from its placement until all that it held is free."""

    id: AttemptId
    job: Job
    placement: Placement
    footprint: Footprint  # a cluster leaves `footprint.nodes` when its part is freed
    charge: dict[str, int]
    phase: Phase
    deadline_s: float | None  # of the phase: to hold, to start or to save
    gpus: int
    serial: int  # its place among all placements; a gang that shrinks or moves keeps the one it had
    is_active: bool = True  # it counts towards its tenant's share: it is neither leaving nor in a slice
    held: dict[str, str] = field(default_factory=dict)  # the name of each cluster's hold
    started: set[str] = field(default_factory=set)
    gone: dict[str, PartEnded | PartRefused] = field(default_factory=dict)
    fault: Reason | None = None  # its hardware failed
    eviction: Reason | None = None  # Kubernetes wants one of its nodes back
    rendezvous: Rendezvous | None = None
    polls: bool = False
    has_saved: bool = False
    saved_s: float = 0  # when it started or last reported a checkpoint
    unsaved_since_s: float = inf  # the same, if a stop would destroy its work since then
    asked_s: float | None = None  # when it was asked to save
    is_restarting: bool = False  # its first poll has yet to be dated
    silent: tuple[str, ...] = ()  # of its run's clusters
    give_up: tuple[float, str] | None = None  # when to give up the part in which silent cluster
    run: Run | None = None
    awaits_fabric: Reason | None = None  # why its circuits or partition keep it from its commit
    is_displaced: bool = False  # its slice is giving up GPUs that it uses
    addresses: dict[str, tuple[str, ...]] = field(default_factory=dict)  # of its pods, if it is in a slice
    crash: WorkerFailed | None = None  # the first in any cluster
    stalled_parts: tuple[ProgressChanged, ...] = ()  # those that are quiet or idle
    stall: Reason | None = None  # what it is flagged for

    @property
    def clusters(self) -> list[str]:
        return [part.cluster for part in self.placement.parts]

    @property
    def is_leaving(self) -> bool:
        return self.phase.is_leaving

    @property
    def is_running(self) -> bool:
        return self.phase.is_committed and len(self.started) == len(self.placement.parts)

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
    def needs_proof(self) -> bool:
        """Whether its job must not run again until it is known to have stopped, if all its nodes are cut off.

        Both runs would write the same checkpoint. A replica has none, and a gang halts without a peer.
        """
        if self.run is None or len(self.placement.parts) > 1:
            return False
        job, spec = self.job, self.job.spec
        has_program = bool(spec.image or spec.command or spec.template or spec.roles or spec.per_cluster)
        return has_program and not (spec.lost_after_s or job.membership.replica or job.outcome)

    @property
    def can_be_released(self) -> bool:
        """Whether every part has gone and, for a slice, the jobs on its GPUs have too."""
        return self.all_gone and not (self.phase.is_leaving and self.footprint.nodes)

    def first_failure(self) -> PartEnded | PartRefused | None:
        """Returns the report of the first part that went without finishing its work."""
        for report in self.gone.values():
            if isinstance(report, PartRefused) or report.outcome != "finished":
                return report
        return None

    def first_cause(self) -> WorkerFailed | PartEnded | PartRefused | None:
        """Returns the report of the first failure. A part's end knows best which of its workers that was."""
        if self.crash is None:
            return self.first_failure()
        ending = self.gone.get(self.crash.cluster)
        return ending if isinstance(ending, PartEnded) and ending.outcome == "failed" else self.crash

    def stall_found(self) -> Reason | None:
        """Returns why the run counts as stalled, if every part that has yet to finish says the same."""
        parts = [part for part in self.stalled_parts if part.cluster not in self.gone]
        if not parts or len(parts) + len(self.gone) < len(self.placement.parts):
            return None
        if any(part.cluster in self.silent for part in parts):  # it may have shown progress since
            return None
        if quiet_s := min(part.quiet_s or 0 for part in parts):
            return Reason(STALLED, f"it has shown no step, checkpoint or output for {quiet_s:g} s")
        if idle_s := min(part.idle_s or 0 for part in parts):
            return Reason("gpus_idle", f"its GPUs have been idle for {idle_s:g} s")
        return None

    def next_step_s(self) -> float | None:
        """Returns when it must be committed, aborted, stopped or released. 0 means at once."""
        if self.gone and self.can_be_released:
            return 0
        if self.phase.is_leaving:
            return self.deadline_s
        if self.job.suspended or self.fault or self.eviction or self.is_displaced:
            return 0
        if self.gone and (self.run is None or self.first_failure()):
            return 0
        if self.stalled_parts and self.stall_found() not in (None, self.stall):
            return 0
        if self.run is None:
            return 0 if self.all_held and not self.awaits_fabric else self.deadline_s
        if (limit_s := self.job.spec.time_limit_s) is None:
            return self.deadline_s
        return earliest(self.deadline_s, self.run.start_s + limit_s)


class Kind:
    """What shared code asks of a job's kind. These answers are a plain job's.

    `slices.Slice`, `services.ServiceKind` and `arrays.Array` override them.
    """

    name: Literal["job", "slice", "service", "array"] = "job"
    members: Collection[Job] = ()  # a slice's jobs, a service's replicas or an array's copies, until they end
    gets_grace = True  # a stop gives it time to checkpoint

    @property
    def can_queue(self) -> bool:
        return True

    def due_s(self, step_s: float | None) -> float | None:
        """Returns when the job next needs a decision, given when its gang does."""
        return step_s

    def started_s(self, run: Run) -> float:
        """Returns the time from which `min_run_s` protects the run."""
        return run.start_s

    def hosted_by(self, attempt: Attempt) -> Collection[Attempt]:
        """Returns the attempts of the other jobs that run on this one's GPUs."""
        return ()

    def hosted_footprint(self, whole: Footprint) -> Footprint:
        """Returns the part of one of its own footprints that those jobs use."""
        return replace(whole, nodes={})

    def clusters_in_use(self) -> set[str]:
        """Returns the clusters in which its next attempt must wait out a silence, and not be given up."""
        return set()

    def shrinks_in_place(self, claim: Attempt) -> bool:
        """Whether the claim is only on GPUs that the job has, and keeps between its runs."""
        return False

    def has_expired(self, now_s: float) -> bool:
        return False


_PLAIN = Kind()


class Membership(Struct):
    """The larger things that a job is part of. An array's copy may also run in a slice."""

    slice: Job | None = None
    array: Job | None = None
    array_index: int = 0
    replica: Replica | None = None


class Placements(Struct, gc=False):
    """What a job's next attempt needs to know of the ones before."""

    count: int = 0
    last_gpus: int = 0
    last_serial: int = 0
    inherited_serial: int | None = None  # of the oldest peer that the next attempt preempts


class Retries(Struct, gc=False):
    back_off: JobBackedOff | None = None
    failed_starts: int = 0  # back-offs since it last finished starting
    used: int = 0  # of the spec's `retries`, since a run last made progress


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
    involves_slice: bool  # it is one, or was submitted to one
    is_charged: bool  # its gangs count against its tenant; a slice is charged in place of its jobs
    kind: Kind = _PLAIN
    membership: Membership = field(default_factory=Membership)
    size_bytes: int = 0  # its memory, as counted against its tenant
    suspended: bool = False
    runs_unknown: bool = False  # an edge runs an attempt that a restored log has lost
    outcome: JobOutcome | None = None
    reason: Reason | None = None  # for the outcome
    attempt: Attempt | None = None
    successor: Attempt | None = None  # a claim that takes over when `attempt` is released
    runs: list[Run] = field(default_factory=list)
    resume_from: str | None = None
    dependencies: Dependencies | None = None  # an array's copies share its own
    placements: Placements = field(default_factory=Placements)
    retries: Retries = field(default_factory=Retries)
    saving: Saving = field(default_factory=Saving)
    gpu_time: JobTimeAccount = field(default_factory=JobTimeAccount)

    @classmethod
    def submitted(cls, event: JobSubmitted, number: int, demand: Demand) -> Job:
        spec = event.spec
        rank, sizes = CLASSES.index(spec.job_class), sizes_of(spec)
        is_hosted = event.slice is not None
        return cls(
            event,
            event.job,
            spec,
            event.tenant,
            rank,
            number,
            spec.priority,
            demand,
            sizes,
            involves_slice=is_hosted or spec.kind == "slice",
            is_charged=not is_hosted,
        )

    @property
    def rank(self) -> tuple[int, int]:
        """Its class and priority. Inside a tenant, higher goes first."""
        return (self.class_rank, self.priority)

    @property
    def queue_key(self) -> tuple[int, int, int]:
        """Sorts one tenant's jobs into the order in which they run."""
        return (-self.class_rank, -self.priority, self.number)

    @property
    def slice_name(self) -> str | None:
        """The name of the slice that it runs in, for which its spec may give an id."""
        return self.membership.slice.spec.name if self.membership.slice else self.spec.slice

    @property
    def array_id(self) -> str | None:
        return self.membership.array.id if self.membership.array else None

    @property
    def was_hit_by_fault(self) -> bool:
        """Whether the last run to end did so through no fault of the job's."""
        return next((run.ended_by for run in reversed(self.runs) if run.end_s is not None), None) == "fault"

    @property
    def waiting_since_s(self) -> float:
        if self.runs:
            return self.runs[-1].end_s or 0
        return self.dependencies.met_s if self.dependencies else self.submission.at_s

    @property
    def has_finished(self) -> bool:
        """Whether its last run did all its work, so that the record which releases it ends the job."""
        return bool(self.runs) and self.runs[-1].ended_by == "finished" and self.membership.replica is None

    @property
    def is_waiting(self) -> bool:
        """Whether it would start now, given room."""
        back_off = self.retries.back_off
        is_paused = back_off is not None and not (back_off.clusters or back_off.nodes or back_off.role_nodes)
        return (
            self.outcome is None
            and self.attempt is None
            and not (self.suspended or is_paused or self.runs_unknown)
            and self.kind.can_queue
            and not (self.dependencies and self.dependencies.awaited)
            and not (self.runs and self.has_finished)
        )

    def made_progress(self, run: Run) -> bool:
        """Returns whether a run got further than all before it. Output says nothing of that."""
        if run.last_step is None and run.saved_path is None:
            return False
        others = [other for other in self.runs if other.attempt != run.attempt]
        if (run.last_step or 0) > max((other.last_step or 0 for other in others), default=0):
            return True
        if run.saved_step is not None:
            return run.saved_step > max((other.saved_step or 0 for other in others), default=0)
        # A new path alone proves little: a job may save under the time or its attempt, and then crash.
        lately = sum(other.ended_by == "failed" and other.start_s > run.start_s - _DAY_S for other in others)
        is_new = run.saved_path is not None and all(other.saved_path != run.saved_path for other in others)
        return is_new and lately < _MAX_UNPROVEN_A_DAY

    def due_s(self) -> float | None:
        """Returns when the gateway must next act on it: 0 for at once, None if only an event can say."""
        attempt, back_off = self.attempt, self.retries.back_off
        if attempt is None:
            if self.dependencies and self.dependencies.failure and self.outcome is None:
                return None if self.membership.array else 0  # copies end with their array
            return self.kind.due_s(back_off.until_s if back_off and self.outcome is None else None)
        step_s = attempt.next_step_s()
        if attempt.give_up is not None:
            return earliest(step_s, attempt.give_up[0])
        return step_s if self.kind is _PLAIN else self.kind.due_s(step_s)


def earliest(one_s: float | None, other_s: float | None) -> float | None:
    return one_s if other_s is None or (one_s is not None and one_s < other_s) else other_s
