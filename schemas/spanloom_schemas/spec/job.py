"""The job spec, which also describes slices and services, and the changes that it accepts."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from spanloom_schemas.spec.hardware import Machine, Vendor
from spanloom_schemas.spec.region import JobClass
from spanloom_schemas.values import (
    Amount,
    Argument,
    Count,
    Document,
    Name,
    PositiveAmount,
    PositiveCount,
    Priority,
    Token,
    VariableName,
)

# The largest gang whose placement is sure to fit in one log record.
MAX_WORKERS = 32768
MAX_ARRAY_JOBS = 1024  # one event makes them all, and the gateway does nothing else meanwhile
MAX_REPLICAS = 10_000
START_TIMEOUT_S = 1800  # for a job that states none. It allows for two rounds of image pulls.
# Holds worker 0's address in every container of a role, whatever the template makes of MASTER_ADDR.
MASTER_ADDRESS = "SPANLOOM_MASTER_ADDR"

Dimension = Literal["tensor", "context", "expert", "data", "pipeline"]  # in the default order of ranks
ReplicaCount = Annotated[int, Meta(ge=0, le=MAX_REPLICAS)]
# Kubernetes' rule for a container's port: a letter somewhere, and no hyphen at an end or beside another.
PortName = Annotated[str, Meta(pattern=r"^(?=.*[a-z])[a-z0-9]+(-[a-z0-9]+)*\Z", max_length=15)]
Ports = Annotated[dict[PortName, Annotated[int, Meta(ge=1, le=65535)]], Meta(max_length=32)]
Day = Literal["mon", "tue", "wed", "thu", "fri", "sat", "sun"]


class PerWorker(Document, frozen=True):
    cpus: Amount = 0
    memory_gib: Amount = 0
    rdma_gbps: Amount = 0


class Accelerator(Document, frozen=True):
    vendor: Vendor | None = None
    models: Annotated[tuple[Name, ...], Meta(min_length=1)] | None = None
    min_hbm_gib: Amount = 0


class Parallelism(Document, frozen=True):
    tensor: PositiveCount = 1
    pipeline: PositiveCount = 1
    data: PositiveCount | None = None  # None: whatever is left
    context: PositiveCount = 1
    expert: PositiveCount = 1
    order: tuple[Dimension, ...] = ()  # the rank order, fastest-changing first; empty: Megatron's


class Model(Document, frozen=True):
    """The network being trained."""

    parameters: Annotated[int, Meta(gt=0, le=10**18)]
    layers: PositiveCount | None = None
    hidden: PositiveCount | None = None
    sequence: PositiveCount | None = None
    global_batch: PositiveCount | None = None
    step_s: PositiveAmount | None = None
    micro_batch: PositiveCount = 1
    zero: Annotated[int, Meta(ge=0, le=3)] = 0  # the ZeRO stage; FSDP's full sharding is 3
    expert_parameters: Annotated[int, Meta(ge=0, le=10**18)] = 0  # the part of `parameters` in experts
    experts_per_token: PositiveCount = 2


class SecretRef(Document, frozen=True):
    secret: Name
    key: Name


Environment = dict[VariableName, Argument | SecretRef]


class ClusterOverride(Document, frozen=True):
    image: Name | None = None
    env: Environment = field(default_factory=dict)
    template: dict[str, Any] | None = None


class Role(Document, frozen=True):
    """A pod template for some of a gang's workers. Roles take the workers in order."""

    name: Token
    template: dict[str, Any]
    workers: PositiveCount | None = None  # the last role leaves it out, and has the rest
    group_size: PositiveCount | None = None  # its workers are numbered in groups, as a JobSet's are in Jobs
    gpus_per_worker: Count | None = None  # None: the job's
    per_worker: PerWorker | None = None  # None: the job's
    ends_job: bool = False  # once all such workers have exited with 0, the rest are stopped

    @property
    def has_own_size(self) -> bool:
        return self.gpus_per_worker is not None or self.per_worker is not None


class WorkerSet(Document, frozen=True):
    """Consecutive workers of one size, in a gang whose workers differ."""

    workers: PositiveCount
    gpus_per_worker: Count
    per_worker: PerWorker = PerWorker()


class Readiness(Document, frozen=True):
    """How an edge tells that a replica's worker 0 can take requests."""

    # A GET must answer 200 to 399. None: the port need only accept a connection.
    path: Annotated[str, Meta(pattern=r"^/[!-~]*\Z", max_length=1024)] | None = None
    port: PortName | None = None  # None: the first
    period_s: Annotated[float, Meta(ge=0.1, le=3600)] = 2
    timeout_s: Annotated[float, Meta(ge=0.1, le=3600)] = 1
    failures: Annotated[int, Meta(ge=1, le=1000)] = 3  # failed checks in a row that make a replica unready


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
    settle_s: Amount = 10  # how long a new replica must run before it replaces an old one
    ready_within_s: PositiveAmount = 900  # how long a new replica may take before the rollout halts


class JobSpec(Document, frozen=True):
    name: Name
    gpus: Count
    kind: Literal["job", "slice", "service"] = "job"
    tenant: Name | None = None
    job_class: JobClass = field(default="batch", name="class")
    priority: Priority = 0
    workers: PositiveCount | None = None
    min_gpus: PositiveCount | None = None
    sizes: Annotated[tuple[PositiveCount, ...], Meta(min_length=1)] | None = None
    gpus_per_worker: PositiveCount | None = None
    per_worker: PerWorker = PerWorker()
    local_nics: bool = False  # no path from a GPU to its NIC may cross sockets
    machine: Machine | None = None
    exclusive: bool = False  # it shares no node with another tenant
    accelerator: Accelerator = Accelerator()
    parallelism: Parallelism = Parallelism()
    clusters: Annotated[tuple[Name, ...], Meta(min_length=1)] | None = None
    storage: dict[Name, Name] = field(default_factory=dict)  # mount points, by volume
    within: Name | None = None
    groups_within: dict[Dimension, Name] = field(default_factory=dict)
    spine_gbps: PositiveAmount | None = None
    model: Model | None = None
    preemptible: bool = True
    checkpoint_on_request: bool = False
    checkpoint_every_s: PositiveAmount | None = None
    checkpoint_grace_s: Amount | None = None  # None: 600 if it saves on request, and otherwise 60
    after: tuple[Name, ...] = ()  # the names or ids of its tenant's jobs that must succeed first
    time_limit_s: PositiveAmount | None = None
    progress_timeout_s: PositiveAmount | None = None  # this long without progress is a hang
    retries: Count = 0  # of failures in a row without progress
    start_timeout_s: PositiveAmount | None = None  # the gateway fills in START_TIMEOUT_S
    lost_after_s: PositiveAmount | None = None
    array: Annotated[int, Meta(ge=1, le=MAX_ARRAY_JOBS)] | None = None  # this many copies, for a sweep
    slice: Name | None = None  # the name of the slice to run in
    lifetime_s: PositiveAmount | None = None  # how long a slice lasts, from its first start
    idle_timeout_s: PositiveAmount | None = None  # how long a slice lasts with no job in it
    replicas: ReplicaCount | None = None
    ports: Ports = field(default_factory=dict)
    readiness: Readiness | None = None
    schedule: Schedule | None = None
    rollout: Rollout | None = None
    image: Name | None = None
    command: Annotated[tuple[Argument, ...], Meta(min_length=1)] | None = None
    env: Environment = field(default_factory=dict)
    template: dict[str, Any] | None = None
    roles: tuple[Role, ...] = ()
    per_cluster: dict[Name, ClusterOverride] = field(default_factory=dict)
    worker_sets: tuple[WorkerSet, ...] = ()  # the gateway fills in each role's, since `roles` are private
    interactive: bool = False  # it ends with its first session, or if none comes

    @property
    def private_values(self) -> tuple[Any, ...]:
        """The values that the log seals."""
        return self.command, self.env, self.template, self.roles, self.per_cluster

    @property
    def start_within_s(self) -> float:
        """A stored job's start timeout. Log format 1 left it out where it was 900."""
        return self.start_timeout_s or 900


class JobChange(Document, frozen=True):
    """The body of a PATCH to a job, a slice or a service."""

    priority: Priority | None = None
    suspended: bool | None = None
    time_limit_s: Amount | None = None  # 0 removes the limit
    gpus: PositiveCount | None = None  # of a slice
    # The rest are a service's. From `image` on, they make a new revision.
    replicas: ReplicaCount | None = None
    schedule: Schedule | None = None
    rollout: Rollout | None = None
    image: Name | None = None
    command: Annotated[tuple[Argument, ...], Meta(min_length=1)] | None = None
    env: dict[VariableName, Argument | SecretRef | None] | None = None  # merged; None removes a variable
    template: dict[str, Any] | None = None
    roles: tuple[Role, ...] | None = None
    per_cluster: dict[Name, ClusterOverride] | None = None


class SliceChange(Document, frozen=True):
    gpus: PositiveCount


class RolePosition(Struct, frozen=True):
    """A worker's role, and its indices among that role's workers."""

    role: Role
    index: int  # in its group
    group: int  # among its role's groups
    gang_group: int  # among those of all roles


def role_position(roles: Sequence[Role], worker: int) -> RolePosition:
    """Returns the role and the indices of the gang's worker number `worker`."""
    groups_before = 0
    for role in roles:
        if role.workers is None or worker < role.workers:
            group, index = divmod(worker, role.group_size) if role.group_size else (0, worker)
            return RolePosition(role, index, group, groups_before + group)
        worker -= role.workers
        groups_before += -(-role.workers // (role.group_size or role.workers))
    raise ValueError("the last role must leave `workers` out")
