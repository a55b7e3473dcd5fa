"""The API's views of jobs, slices and services, and its explanations. Every key is always present."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType, field

from spanloom_schemas.api.gpu_time import GpuTime, StopCost
from spanloom_schemas.log.gang import EndedBy, SpineHold
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.job import Schedule
from spanloom_schemas.spec.region import JobClass
from spanloom_schemas.values import Amount, Document, Priority

HIDDEN_ID = "hidden"  # stands for the id of a job that the reader may not see


class ServiceStatus(Struct, frozen=True):
    wanted: int  # the larger of `replicas` and what the schedule asks for
    running: int
    ready: int
    updated: int  # ready, and of the current revision
    revision: int
    image: str | None
    schedule: Schedule | None


class ReadyEndpoint(Struct, frozen=True):
    replica: str  # its job id
    revision: int
    cluster: str
    address: str
    ports: dict[str, int]


class Endpoints(Struct, frozen=True):
    endpoints: list[ReadyEndpoint]


JobState = Literal[
    "queued",
    "suspended",
    "starting",
    "running",
    "checkpointing",
    "stopping",
    "succeeded",
    "failed",
    "cancelled",
    "rejected",
]


class Worker(Struct, frozen=True, gc=False):
    cluster: str
    node: str
    gpus: tuple[int, ...]
    nics: tuple[str, ...]
    numa: tuple[int, ...]
    exit_code: int | None = None
    gpu_uuids: tuple[str, ...] | None = None
    image_digest: str | None = None
    advisory: bool = False  # the kubelet chose its GPUs


class Checkpoint(Struct, frozen=True):
    path: str | None
    step: int | None


class RunRecord(Struct, frozen=True):
    attempt: int
    start_s: float
    end_s: float | None
    ended_by: EndedBy | None
    reason: Reason | None
    preempted_by: str | None
    model: str
    workers: list[Worker]
    spine: tuple[SpineHold, ...]
    failed_worker: int | None = None  # the index of the one whose failure ended the run
    last_step: int | None = None  # the highest in the log, which has those of checkpoints, stalls and ends
    last_checkpoint: Checkpoint | None = None
    speed: float | UnsetType = UNSET  # its mean, in a simulation with `speed: modelled`; 1 is full speed


class JobRecord(Struct, frozen=True, rename={"job_class": "class"}):
    id: str
    name: str
    tenant: str
    job_class: JobClass
    priority: int
    gpus: int
    state: JobState
    reason: Reason | None
    submitted_s: float
    submitted_by: str
    runs: list[RunRecord]
    service: str | None = None  # of a replica: its service's name
    replicas: int | None = None  # of a service: as last set
    serving: ServiceStatus | None = None
    kind: Literal["job", "slice", "service", "array"] = "job"
    slice: str | None = None  # the name of the one that it runs in
    array: str | None = None  # the id of the one that it belongs to
    time_limit_s: float | None = None  # for each run, as last set


class Resubmission(Document, frozen=True):
    """What is to differ when a job is submitted again."""

    priority: Priority | None = None
    time_limit_s: Amount | None = None  # 0 removes the limit


class JobPage(Struct, frozen=True):
    jobs: list[JobRecord]
    next: str | None


class TakenGpus(Struct, frozen=True):
    """GPUs that a slice holds and cannot use, because a pod that is not Spanloom's has them."""

    cluster: str
    node: str
    gpus: tuple[int, ...]


class SliceView(Struct, frozen=True):
    id: str
    name: str
    tenant: str
    state: JobState
    reason: Reason | None
    gpus: int  # that it asks for
    held_gpus: int
    busy_gpus: int
    nodes: int
    running_jobs: int
    waiting_jobs: int
    expires_s: float | None
    taken: tuple[TakenGpus, ...] = ()


class SliceList(Struct, frozen=True):
    slices: list[SliceView]


class TrafficView(Struct, frozen=True):
    """One kind of exchange in a training step, as the cost model sees it."""

    dimension: str
    collective: str
    algorithm: str
    bytes_per_call: int
    calls: float
    seconds: float
    bottleneck: str
    bottleneck_gbps: float


class Estimate(Struct, frozen=True):
    """The communication in a training step, as the cost model estimates it. It is not measured."""

    communication_s: float  # in each step, with nothing overlapped and no link shared
    bubble: float  # the share of a step for which each pipeline stage is idle
    traffic: list[TrafficView]


class Contention(Struct, frozen=True):
    """What sharing links with other traffic costs, as the cost model estimates it."""

    link: str  # the shared one that matters most
    gbps: float
    load: float  # of the other traffic there; at 1, it would keep the link busy all the time
    delay_s: float  # that all its shared links add to a step
    slowdown: float  # the same, as a share of the step
    others_gpus: float  # whose time it costs the other jobs


class Analysis(Struct, frozen=True):
    """The figures behind an explanation: `ruled_out` and `nearest` if the job has no place, else the rest."""

    # By dimension and level: the most domains that one group touches.
    spread: dict[str, dict[str, int]] = field(default_factory=dict)
    estimate: Estimate | None = None  # needs the job's `model`
    ruled_out: dict[str, int] = field(default_factory=dict)  # nodes, by cause
    nearest: list[str] = field(default_factory=list)  # changes to the job, any one of which makes it fit
    contention: Contention | None = None  # if it shares a link now


class Plan(Struct, frozen=True):
    fits: bool
    workers: list[Worker]
    spine: tuple[SpineHold, ...]
    victims: list[str]
    reason: Reason | None
    explanation: list[str]  # sentences, for people
    analysis: Analysis = field(default_factory=Analysis)
    costs: dict[str, StopCost] = field(default_factory=dict)  # by id, of the victims that are not hidden


class Why(Struct, frozen=True):
    job: JobRecord
    explanation: list[str]  # sentences, for people
    place_in_line: int | None = None  # among its tenant's waiting jobs, from 1
    latest_start_s: float | None = None  # where time limits make it known
    analysis: Analysis = field(default_factory=Analysis)
    stop_expected_s: float | None = None  # when a waiting job is expected to take its GPUs
    gpu_time: GpuTime | None = None  # with that of the jobs in it, its copies or its replicas
    estimated_start_s: float | None = None  # of a waiting job, where one can be given
