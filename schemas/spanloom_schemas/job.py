"""What a user asks for."""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from spanloom_schemas.hardware import Machine, Vendor
from spanloom_schemas.region import JobClass
from spanloom_schemas.roles import Role
from spanloom_schemas.serving import Ports, Readiness, ReplicaCount, Rollout, Schedule
from spanloom_schemas.values import Amount, Count, Document, Name, PositiveAmount, PositiveCount, Priority

# The largest gang whose placement is sure to fit in one log record.
MAX_WORKERS = 32768
MAX_ARRAY_JOBS = 1024  # one event makes them all, and the gateway does nothing else meanwhile

Dimension = Literal["tensor", "context", "expert", "data", "pipeline"]  # in the default order of ranks
# A process's arguments and environment cannot hold a NUL.
Argument = Annotated[str, Meta(pattern=r"^[^\x00]*\Z")]
VariableName = Annotated[str, Meta(pattern=r"^[^\x00=]+\Z")]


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
    order: tuple[Dimension, ...] = ()  # of ranks, where the first changes fastest; empty: Megatron's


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
    checkpoint_grace_s: Amount = 60
    time_limit_s: PositiveAmount | None = None
    retries: Count = 0
    start_timeout_s: PositiveAmount = 900
    lost_after_s: PositiveAmount | None = None
    array: Annotated[int, Meta(ge=1, le=MAX_ARRAY_JOBS)] | None = None  # this many copies, for a sweep
    slice: Name | None = None  # to run in
    lifetime_s: PositiveAmount | None = None  # of a slice, from its first start
    idle_timeout_s: PositiveAmount | None = None  # that a slice lasts with no job in it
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


class JobChange(Document, frozen=True):
    """The body of a PATCH."""

    priority: Priority | None = None
    suspended: bool | None = None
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
