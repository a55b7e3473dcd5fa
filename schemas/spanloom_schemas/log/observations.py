"""The events that an edge records. Tags are pinned by hand: a changed meaning needs a new tag."""

from ipaddress import ip_address
from typing import Annotated, Literal

from msgspec import Meta

from spanloom_schemas.log.gang import AttemptId, Rendezvous
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.hardware import GpuCount, Health, Inventory, SpineLink
from spanloom_schemas.values import Amount, Count, Message, PositiveCount, Token

PartOutcome = Literal["finished", "failed", "stopped", "lost"]


class _Observation(Message, frozen=True, tag_field="type"):
    cluster: Token  # must match the subject that it was published on


class InventoryReported(_Observation, frozen=True, tag="inventory.reported.v1"):
    """One chunk of an inventory, which replaces the previous one once all chunks have come, in order."""

    inventory: Inventory
    chunk: Count = 0
    chunks: PositiveCount = 1


class SpineReported(_Observation, frozen=True, tag="spine.reported.v1"):
    """The state of all of the cluster's spine links."""

    links: tuple[SpineLink, ...]


class HealthChanged(_Observation, frozen=True, tag="health.changed.v1"):
    """A node or a GPU has a new verdict."""

    node: str
    health: Health | Literal["unknown"]  # unknown is shown, and counts as healthy
    gpu: Count | None = None  # None: the whole node, whose GPUs' own verdicts it replaces
    reasons: tuple[str, ...] = ()
    since_s: float | None = None  # by the edge's clock, for people only


class NicHealthChanged(_Observation, frozen=True, tag="nic_health.changed.v1"):
    """A NIC that is faulty or down is given to no worker. Its GPUs have verdicts of their own."""

    node: str
    nic: str
    health: Health
    reasons: tuple[str, ...] = ()
    since_s: float | None = None  # by the edge's clock, for people only


class Restriction(Message, frozen=True):
    """What keeps new work off a node without harming what runs there. The defaults mean no restriction."""

    node: str
    closed: str | None = None  # why it takes nothing, such as a cordon
    foreign_gpus: tuple[GpuCount, ...] = ()  # `foreign_*`: in use by workloads that are not Spanloom's
    foreign_cpus: Amount = 0
    foreign_memory_gib: Amount = 0
    missing_gpus: GpuCount = 0  # how many its device plugin has withdrawn, without saying which


class NodesRestricted(_Observation, frozen=True, tag="nodes.restricted.v1"):
    """Replaces the restrictions of the nodes that it names, which must be in the inventory."""

    restrictions: tuple[Restriction, ...]


class PartHeld(_Observation, frozen=True, tag="part.held.v1"):
    """The edge has set the part's GPUs aside, and awaits the commit."""

    attempt: AttemptId
    rendezvous: Rendezvous | None = None  # from the part that has worker 0
    hold: str = ""  # identifies this hold, because an attempt may be held again after an edge restarts
    traceparent: str = ""  # the edge's span of the phase that this ends, if it traces


class PartRefused(_Observation, frozen=True, tag="part.refused.v1"):
    """The edge holds nothing for this attempt, and will not."""

    attempt: AttemptId
    reason: Reason
    nodes: tuple[str, ...] = ()  # those at fault; none means the whole cluster
    lasting: bool = False  # waiting would not help
    traceparent: str = ""
    role: int | None = None  # the index of the only role that the nodes do not suit


class PartVetted(_Observation, frozen=True, tag="part.vetted.v1"):
    """Whether the edge would hold a waiting job's part, were its GPUs free. A refusal is as a hold's."""

    job: str
    reason: Reason | None = None  # None: it would
    nodes: tuple[str, ...] = ()
    lasting: bool = False
    role: int | None = None


class ObservedWorker(Message, frozen=True):
    """What a backend could observe of a running worker."""

    worker: int
    gpu_uuids: tuple[str, ...] = ()
    image_digest: str | None = None
    advisory: bool = False  # something else chose its GPUs, so they may not be those that were placed


class PartStarted(_Observation, frozen=True, tag="part.started.v1"):
    """The part's workers run."""

    attempt: AttemptId
    workers: tuple[ObservedWorker, ...] = ()
    traceparent: str = ""


class RendezvousFound(_Observation, frozen=True, tag="rendezvous.found.v1"):
    """Worker 0's address, from a backend that learns it only after the commit."""

    attempt: AttemptId
    rendezvous: Rendezvous


class Endpoint(Message, frozen=True):
    """Where a replica's worker 0 takes requests."""

    address: str
    ports: dict[str, int]  # by name; local replicas share loopback, so theirs are not the declared numbers


class ReadinessChanged(_Observation, frozen=True, tag="readiness.changed.v1"):
    """A replica became ready or unready, says the part with its worker 0. It may repeat after a restart."""

    attempt: AttemptId
    endpoint: Endpoint | None  # None: it is not ready


class AddressesFound(_Observation, frozen=True, tag="addresses.found.v1"):
    """The current pod addresses of a job in a slice, which the slice's other clusters must admit."""

    attempt: AttemptId
    addresses: tuple[str, ...]

    def __post_init__(self) -> None:
        for address in self.addresses:
            ip_address(address)  # raises, so that one edge's mistake cannot reach the others' policies


class PartEvicted(_Observation, frozen=True, tag="part.evicted.v1"):
    """Kubernetes wants a running part off a node, as when the node is drained."""

    attempt: AttemptId
    node: str


class ProgressChanged(_Observation, frozen=True, tag="progress.changed.v1"):
    """A running part has long shown no progress, or its GPUs have long been idle, or that is over.

    One quiet part means nothing, since often only one rank speaks.
    """

    attempt: AttemptId
    quiet_s: float | None = None  # it has shown no step, checkpoint or output for at least this long
    idle_s: float | None = None  # likewise, all its GPUs have been idle
    step: Count | None = None  # the highest so far


class WorkerFailed(_Observation, frozen=True, tag="worker.failed.v1"):
    """A part's first failure, sent at once. Its end follows when the hardware has been judged."""

    attempt: AttemptId
    worker: int | None
    message: str


class PartEnded(_Observation, frozen=True, tag="part.ended.v1"):
    """The part's workers are gone, and what it held is free.

    `finished`: all exited with 0. `failed`: one did not, or could not start. `stopped`: the gateway
    asked. `lost`: through no fault of the job, such as an edge's crash or a hold's lease running out.
    """

    attempt: AttemptId
    outcome: PartOutcome
    message: str = ""
    exit_codes: tuple[tuple[int, int], ...] = ()  # (worker, code); a signal is negative
    failed_worker: int | None = None  # the first; others may have died only of being stopped
    traceparent: str = ""
    step: Count | None = None  # the highest that its workers reported


class UnknownPart(Message, frozen=True):
    attempt: AttemptId
    gpus: dict[str, Annotated[int, Meta(ge=0)]]  # masks, by node


class UnknownPartsReported(_Observation, frozen=True, tag="parts.unknown.v1"):
    """The parts that the edge runs and a restored log does not list. It is sent even if there are none."""

    incarnation: int
    parts: tuple[UnknownPart, ...]


class CheckpointPolled(_Observation, frozen=True, tag="checkpoint.polled.v1"):
    """The run has polled its checkpoint URL for the first time, so a request needs no signal."""

    attempt: AttemptId


class CheckpointSaved(_Observation, frozen=True, tag="checkpoint.saved.v1"):
    """The run reported a checkpoint."""

    attempt: AttemptId
    path: str | None = None
    step: Count | None = None
    final: bool = False  # acknowledges a request


Observation = (
    InventoryReported
    | SpineReported
    | HealthChanged
    | NicHealthChanged
    | NodesRestricted
    | RendezvousFound
    | PartHeld
    | PartRefused
    | PartVetted
    | PartStarted
    | ReadinessChanged
    | AddressesFound
    | PartEvicted
    | ProgressChanged
    | WorkerFailed
    | PartEnded
    | UnknownPartsReported
    | CheckpointPolled
    | CheckpointSaved
)


class ObservationBatch(Message, frozen=True):
    """An edge's entry in the log. A batch counts once, however often it is sent."""

    format: int
    session: str  # new each time the edge starts
    counter: int  # rises within a session
    at_s: float  # by the edge's clock, for people only
    events: list[Observation]
