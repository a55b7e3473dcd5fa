"""The events that the gateway records. Tags are pinned by hand: a changed meaning needs a new tag."""

from typing import Literal

from msgspec import field

from spanloom_schemas.log.fabric import FabricEvent
from spanloom_schemas.log.gang import AttemptId, EndedBy, Place, Placement, Rendezvous
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.log.services import Halt
from spanloom_schemas.spec.access import Grant, Renewal
from spanloom_schemas.spec.calendar import EntrySpec
from spanloom_schemas.spec.hardware import Standing, Vendor
from spanloom_schemas.spec.job import Accelerator, JobChange, JobSpec, PerWorker, Rollout, Schedule, WorkerSet
from spanloom_schemas.spec.region import RegionConfig
from spanloom_schemas.values import Message


class _Decision(Message, frozen=True, tag_field="type"):
    at_s: float


class LogOpened(_Decision, frozen=True, tag="log.opened.v1"):
    """The first decision of a log."""

    log_id: str
    incarnation: int
    format: int = 1  # that records may have, until a newer one is finalised


class WriterStarted(_Decision, frozen=True, tag="writer.started.v1"):
    """A gateway took the fence. Its record carries the new epoch."""

    gateway: str


class WriterResumed(_Decision, frozen=True, tag="writer.resumed.v1"):
    """The leader can reach the log again, after an outage of NATS or a pause of its own."""


class LogRestored(_Decision, frozen=True, tag="log.restored.v1"):
    """The stream was rebuilt from an archive, which may have been stale."""

    actor: str
    incarnation: int


class FormatFinalised(_Decision, frozen=True, tag="format.finalised.v1"):
    """From here on, records may be of this format, which older gateways cannot read."""

    actor: str
    format: int


class TokenIssued(_Decision, frozen=True, tag="token.issued.v1"):
    """An API token is issued."""

    actor: str
    token: str  # the token's id, which is not secret
    holder: str  # the actor recorded for the token's requests
    grants: tuple[Grant, ...]
    digest: str  # of its secret
    expires_s: float | None = None
    renewal: Renewal | None = None  # None: only an admin may renew it


class TokenRenewed(_Decision, frozen=True, tag="token.renewed.v1"):
    """An API token has a new expiry."""

    actor: str
    token: str
    expires_s: float


class TokenRevoked(_Decision, frozen=True, tag="token.revoked.v1"):
    """An API token is no longer accepted."""

    actor: str
    token: str


class SessionOpened(_Decision, frozen=True, tag="session.opened.v1"):
    """The job's owner is about to run a command in a worker. The command is private, and is not recorded."""

    actor: str
    attempt: AttemptId
    worker: int
    session: str
    terminal: bool = False


class ClusterLost(_Decision, frozen=True, tag="cluster.lost.v1"):
    """An operator declared that nothing runs in the cluster. If that is wrong, a job may run twice."""

    actor: str
    cluster: str


class PartGivenUp(_Decision, frozen=True, tag="part.given_up.v1"):
    """The cluster has been silent for the job's `lost_after_s`, by when its edge has stopped the part."""

    attempt: AttemptId
    cluster: str


class RegionConfigured(_Decision, frozen=True, tag="region.configured.v1"):
    """The clusters, tenants, storage and policy, whole."""

    actor: str
    config: RegionConfig
    file: RegionConfig | None = None  # the region file that was merged into `config`, where they differ


class ClusterFellSilent(_Decision, frozen=True, tag="cluster.silent.v1"):
    """No heartbeat came for `silent_after_s`, not counting time when the gateway was cut off or paused."""

    cluster: str


class ClusterHeard(_Decision, frozen=True, tag="cluster.heard.v1"):
    """A silent cluster's heartbeats are back."""

    cluster: str


class JobSubmitted(_Decision, frozen=True, tag="job.submitted.v1"):
    """A job is accepted."""

    actor: str
    job: str
    spec: JobSpec
    tenant: str
    vendor: Vendor | None = None  # the policy's default, where it applied
    request_key: str | None = None
    seal: str | None = None  # set by the codec: the salted digest of the spec's private fields
    slice: str | None = None  # the job id of the slice that the spec names
    after: tuple[str, ...] = ()  # the ids of the jobs that the spec names, less those that had succeeded


class JobChanged(_Decision, frozen=True, tag="job.changed.v1"):
    """A person changed the keys that are not None."""

    actor: str
    job: str
    priority: int | None = None
    suspended: bool | None = None
    gpus: int | None = None  # of a slice
    time_limit_s: float | None = None  # 0 removes the limit


class JobCancelled(_Decision, frozen=True, tag="job.cancelled.v1"):
    """A person ended the job."""

    actor: str
    job: str


class SliceJobsCancelled(_Decision, frozen=True, tag="slice.jobs_cancelled.v1"):
    """Cancels the oldest jobs that are left in a slice which ended with too many for one event."""

    job: str  # the slice
    count: int  # at most


class JobFailed(_Decision, frozen=True, tag="job.failed.v1"):
    """The job has ended, and will not be tried again."""

    job: str
    reason: Reason


class JobSucceeded(_Decision, frozen=True, tag="job.succeeded.v1"):
    """The job has ended well."""

    job: str
    reason: Reason | None = None  # why a slice ended


class JobBackedOff(_Decision, frozen=True, tag="job.backed_off.v1"):
    """Until `until_s` the job keeps off these clusters and nodes or, if none is named, does not start."""

    job: str
    reason: Reason
    until_s: float
    uses_retry: bool = False
    clusters: tuple[str, ...] = ()
    nodes: tuple[tuple[str, str], ...] = ()  # (cluster, node)
    role_nodes: tuple[tuple[int, str, str], ...] = ()  # (role, cluster, node): only that role keeps off


class BackOffEnded(_Decision, frozen=True, tag="job.back_off_ended.v1"):
    """The job's back-off is over."""

    job: str


class VettingBegan(_Decision, frozen=True, tag="vetting.began.v1"):
    """Others would be stopped to place a job here, so these clusters' edges must first accept it."""

    job: str
    placement: Placement  # nothing is booked
    clusters: tuple[str, ...]
    answer_by_s: float


class VettingEnded(_Decision, frozen=True, tag="vetting.ended.v1"):
    """An edge has refused the job, or time is up. The last acceptance ends a vetting with no such event."""

    job: str
    unasked_until_s: dict[str, float] = field(default_factory=dict)  # by cluster that did not answer


class ClusterRuledOut(_Decision, frozen=True, tag="job.cluster_ruled_out.v1"):
    """The cluster's edge will never run the job, which keeps to its other clusters."""

    job: str
    cluster: str
    reason: Reason


class JobReserved(_Decision, frozen=True, tag="job.reserved.v1"):
    """A blocked job is next in line for these models or, if none is named, under this tenant's ceiling."""

    job: str
    tenant: str
    models: tuple[str, ...]
    place: Place | None = None  # added by a second event, once another job could be in its way


class ReservationLapsed(_Decision, frozen=True, tag="job.reservation_lapsed.v1"):
    """The job is no longer next in line."""

    job: str


class ServiceChanged(_Decision, frozen=True, tag="service.changed.v1"):
    """A person changed a service's count, schedule or rollout."""

    actor: str
    job: str
    replicas: int | None = None
    schedule: Schedule | None = None
    rollout: Rollout | None = None


class ServiceUpdated(_Decision, frozen=True, tag="service.updated.v1"):
    """A service's program changed. That makes a new revision, unless an earlier one has the same program."""

    actor: str
    job: str
    change: JobChange
    back_to: int | None = None  # the earlier revision, if it is a rollback
    seal: str | None = None  # as in JobSubmitted
    per_worker: PerWorker | None = None  # this and the next two, where a new template changes them
    accelerator: Accelerator | None = None
    worker_sets: tuple[WorkerSet, ...] = ()


class ServiceScheduled(_Decision, frozen=True, tag="service.scheduled.v1"):
    """From now on, the service's schedule asks for at least this many replicas."""

    job: str
    replicas: int


class RolloutHalted(_Decision, frozen=True, tag="service.halted.v1"):
    """A rollout has stopped, because its new replicas fail."""

    job: str
    halt: Halt


class ReplicasAdded(_Decision, frozen=True, tag="replicas.added.v1"):
    """A service gains replicas. Each is a job, named and identified as the service plus `-NUMBER`."""

    job: str
    first: int  # the first one's number
    count: int
    revision: int


class ReplicaRetired(_Decision, frozen=True, tag="replica.retired.v1"):
    """A replica is cancelled. It stops at once, or has until `drain_by_s` to finish its requests."""

    job: str
    reason: Reason
    drain_by_s: float | None = None


class ReportsDated(_Decision, frozen=True, tag="news.dated.v1"):
    """Dates the checkpoints and throttling reported so far by the gateway's clock, not an edge's."""


class NodesDrained(_Decision, frozen=True, tag="nodes.drained.v1"):
    """Drained nodes take no new work, and their preemptible gangs checkpoint and leave."""

    actor: str
    cluster: str
    nodes: tuple[str, ...] | None  # None: all of the cluster's present nodes
    drained: bool


class EntryAdded(_Decision, frozen=True, tag="calendar.added.v1"):
    """A booking or maintenance enters the calendar."""

    actor: str
    spec: EntrySpec
    nodes: dict[str, tuple[str, ...]]  # by cluster


class EntryMoved(_Decision, frozen=True, tag="calendar.moved.v1"):
    """A booking has these nodes from now on."""

    name: str
    nodes: dict[str, tuple[str, ...]]


class EntryBegan(_Decision, frozen=True, tag="calendar.began.v1"):
    """The time of a booking or of maintenance has come."""

    name: str


class EntryEnded(_Decision, frozen=True, tag="calendar.ended.v1"):
    """A booking or maintenance is over. With an `actor`, it was cancelled."""

    name: str
    actor: str | None = None  # who cancelled it


class NodeBlamed(_Decision, frozen=True, tag="node.blamed.v1"):
    """A run's failure counts against the node on which it began."""

    attempt: AttemptId
    cluster: str
    node: str
    cause: Literal["fault", "crash"]
    tenant: str
    submitted_by: str
    name: str  # of the job, or of its array or service
    worker: int | None = None  # that crashed first, if it had peers on other nodes


class NodeJudged(_Decision, frozen=True, tag="node.judged.v1"):
    """A node's standing is set or confirmed, from the failures that count against it."""

    cluster: str
    node: str
    standing: Standing
    oldest_s: float = 0  # of those failures. It is judged again when that one expires.
    actor: str | None = None  # an operator, who has thereby cleared its failures


class GangPlaced(_Decision, frozen=True, tag="gang.placed.v1"):
    """An attempt is placed. With no `hold_by_s` it only claims GPUs that others are vacating."""

    attempt: AttemptId
    placement: Placement
    hold_by_s: float | None = None
    replaces: AttemptId | None = None  # the same job's gang that is stopped in order to shrink, grow or move


class ClaimCleared(_Decision, frozen=True, tag="gang.cleared.v1"):
    """A claim's GPUs are free, and the edges must hold them by `hold_by_s`."""

    attempt: AttemptId
    hold_by_s: float


class GangCommitted(_Decision, frozen=True, tag="gang.committed.v1"):
    """Every edge holds its part. A run begins."""

    attempt: AttemptId
    start_by_s: float
    rendezvous: Rendezvous | None = None


class GangAborted(_Decision, frozen=True, tag="gang.aborted.v1"):
    """The attempt is given up before its commit, so no run begins."""

    attempt: AttemptId
    reason: Reason
    preempted_by: str | None = None


class RunStalled(_Decision, frozen=True, tag="run.stalled.v1"):
    """Every part of a run is quiet, or idle. With `progress_timeout_s`, a quiet run is stopped next."""

    attempt: AttemptId
    reason: Reason  # `stalled` or `gpus_idle`


class GangStopped(_Decision, frozen=True, tag="gang.stopped.v1"):
    """The run must end: at once, or after it has had until `save_by_s` to checkpoint."""

    attempt: AttemptId
    ended_by: EndedBy
    reason: Reason | None = None
    save_by_s: float | None = None
    preempted_by: str | None = None


class GraceExpired(_Decision, frozen=True, tag="gang.grace_expired.v1"):
    """The run's time to checkpoint is over."""

    attempt: AttemptId


class GangReleased(_Decision, frozen=True, tag="gang.released.v1"):
    """Every part is gone. The job waits again, unless it has ended or is suspended."""

    attempt: AttemptId
    ended_by: EndedBy  # final, because a run that was asked to stop may have finished first
    reason: Reason | None = None  # if it ends by something other than what it was stopped for


Decision = (
    LogOpened
    | WriterStarted
    | WriterResumed
    | LogRestored
    | FormatFinalised
    | TokenIssued
    | TokenRenewed
    | TokenRevoked
    | SessionOpened
    | ClusterLost
    | PartGivenUp
    | RegionConfigured
    | ClusterFellSilent
    | ClusterHeard
    | JobSubmitted
    | JobChanged
    | JobCancelled
    | SliceJobsCancelled
    | JobFailed
    | JobSucceeded
    | JobBackedOff
    | BackOffEnded
    | VettingBegan
    | VettingEnded
    | ClusterRuledOut
    | JobReserved
    | ReservationLapsed
    | ServiceChanged
    | ServiceUpdated
    | ServiceScheduled
    | RolloutHalted
    | ReplicasAdded
    | ReplicaRetired
    | ReportsDated
    | NodesDrained
    | NodeBlamed
    | NodeJudged
    | EntryAdded
    | EntryMoved
    | EntryBegan
    | EntryEnded
    | GangPlaced
    | ClaimCleared
    | GangCommitted
    | GangAborted
    | RunStalled
    | GangStopped
    | GraceExpired
    | GangReleased
    | FabricEvent
)


def subject_of(event: Message) -> str | None:
    """Returns the id of the job that a decision or an observation is about, if any."""
    attempt = getattr(event, "attempt", None)
    return attempt.job if attempt else getattr(event, "job", None)
