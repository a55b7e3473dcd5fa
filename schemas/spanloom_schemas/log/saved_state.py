"""The region's state in a snapshot. Derived state is left out, and field names are part of the format."""

from typing import Literal

from msgspec import Struct, field

from spanloom_schemas.log.decisions import (
    EntryAdded,
    JobBackedOff,
    JobSubmitted,
    NodeBlamed,
    NodeJudged,
    TokenIssued,
    VettingBegan,
)
from spanloom_schemas.log.fabric import Circuit, FabricFailed, Partition, PartitionMembers
from spanloom_schemas.log.gang import AttemptId, EndedBy, Place, Placement, Rendezvous
from spanloom_schemas.log.gpu_time import JobTimeAccount, SavedLedger
from spanloom_schemas.log.observations import (
    HealthChanged,
    NicHealthChanged,
    ObservedWorker,
    PartEnded,
    PartRefused,
    PartVetted,
    ProgressChanged,
    Restriction,
    UnknownPartsReported,
    WorkerFailed,
)
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.log.services import Replica, Service
from spanloom_schemas.spec.hardware import Inventory, Profile, SpineLink
from spanloom_schemas.spec.region import RegionConfig
from spanloom_schemas.values import Message

Amounts = dict[str, int]  # in thousandths


class SavedFabric(Message, frozen=True):
    """The fabric's desired state. Each circuit and partition has the version that last changed it."""

    version: int
    confirmed: int
    failure: FabricFailed | None
    circuits: list[tuple[Circuit, int]]
    partitions: list[tuple[Partition, int]]
    steady: dict[str, tuple[tuple[PartitionMembers, ...], int]] = field(default_factory=dict)


class SavedRun(Message, frozen=True):
    attempt: AttemptId
    placement: Placement
    start_s: float
    end_s: float | None
    ended_by: EndedBy | None
    reason: Reason | None
    preempted_by: str | None
    charge: Amounts
    exit_codes: dict[int, int]
    seen: dict[int, ObservedWorker]
    failed_worker: int | None = None
    saved_path: str | None = None
    saved_step: int | None = None
    last_step: int | None = None
    redone_s: float | None = None
    overhead_s: float = 0
    is_unreported: bool = False


class Saving(Struct, omit_defaults=True, gc=False):
    """What a job's runs have shown of how it saves."""

    answers: bool = False  # it has polled for a request, or acknowledged one
    overran: bool = False  # it used up the grace of its last request
    interval_s: float | None = None  # between its last two reports
    save_s: float | None = None
    restart_s: float | None = None


class Dependencies(Struct, omit_defaults=True, gc=False):
    """What has become of the jobs in a job's `after`."""

    awaited: list[str]  # the ids of those that have yet to succeed
    failure: Reason | None = None  # for the first that never will
    met_s: float = 0  # when the last one succeeded


class SavedJob(Message, frozen=True):
    submission: JobSubmitted
    runs: list[SavedRun]
    gpus: int  # the GPUs that it asks for now
    array: tuple[str, int] | None  # the array's id, and this job's index
    number: int
    priority: int
    suspended: bool
    outcome: Literal["succeeded", "failed", "cancelled"] | None
    reason: Reason | None
    attempts: int
    last_gpus: int
    last_serial: int
    setbacks: int
    retries_used: int
    back_off: JobBackedOff | None
    resume_from: str | None
    as_service: Service | None = None
    as_replica: Replica | None = None
    dependencies: Dependencies | None = None
    saving: Saving | None = None
    gpu_time: JobTimeAccount | None = None
    time_limit_s: float | None = None  # if it has been changed; 0 is none


class SavedAttempt(Message, frozen=True):
    id: AttemptId
    phase: Literal["claimed", "holding", "committed", "checkpointing", "stopping", "aborted"]
    booked: list[str]  # the clusters whose parts are not yet freed
    placement: Placement
    charge: Amounts
    deadline_s: float | None
    gpus: int
    serial: int
    is_kept: bool
    held: dict[str, str]
    started: set[str]
    gone: dict[str, PartEnded | PartRefused]
    fault: Reason | None
    rendezvous: Rendezvous | None
    polls: bool
    has_saved: bool
    saved_s: float
    awaits_fabric: Reason | None
    addresses: dict[str, tuple[str, ...]]
    eviction: Reason | None = None
    asked_s: float | None = None
    is_restarting: bool = False
    crash: WorkerFailed | None = None
    stalled_parts: tuple[ProgressChanged, ...] = ()
    stall: Reason | None = None


class SavedSlice(Message, frozen=True):
    job: str
    ground: AttemptId | None  # the slice's attempt whose GPUs its jobs run on
    idle_since_s: float


class SavedCluster(Message, frozen=True):
    inventory: Inventory
    departed: dict[str, Profile]  # nodes that have left the inventory, which old placements still name
    restrictions: list[Restriction]
    drained: list[str]


class SavedReservation(Message, frozen=True):
    job: str
    tenant: str
    model: str | None
    since: int
    place: Place | None = None


class SavedEntry(Message, frozen=True):
    added: EntryAdded  # with the nodes that it has now
    has_begun: bool


class SavedHistory(Message, frozen=True):
    running: Amounts
    average: Amounts
    as_of_s: float


class Question(Message, frozen=True):
    """A vetting that has begun and not ended."""

    began: VettingBegan
    awaited: tuple[str, ...]  # the clusters that have yet to answer
    answer_by_s: float
    refusal: PartVetted | None = None


class SavedVetting(Message, frozen=True):
    questions: list[Question] = field(default_factory=list)
    accepted: dict[str, list[tuple[int, str]]] = field(default_factory=dict)
    ruled_out: dict[str, tuple[str, ...]] = field(default_factory=dict)
    unasked_until_s: dict[str, float] = field(default_factory=dict)


class SavedState(Message, frozen=True):
    log_id: str
    incarnation: int
    format: int
    now_s: float
    config: RegionConfig
    tokens: list[TokenIssued]
    clusters: dict[str, SavedCluster]
    chunks: dict[str, list[Inventory]]  # of inventories that are still coming in
    links: list[tuple[str, str]]
    link_reports: dict[str, list[SpineLink]]
    verdicts: list[HealthChanged]
    silent_since_s: dict[str, float]
    jobs: list[SavedJob]
    finished: list[str]  # in the order in which they will be forgotten
    attempts: list[SavedAttempt]
    fabric: SavedFabric
    slices: list[SavedSlice]
    unsuccessful: dict[str, int]  # of the jobs in each array
    claims: list[AttemptId]
    leaving: list[AttemptId]
    slowed: list[tuple[AttemptId, float | None]]
    undated: list[tuple[AttemptId, bool]]
    reservations: list[SavedReservation]
    histories: dict[str, SavedHistory]
    moves: list[tuple[float, int]]
    submissions: int
    placements: int
    recent_starts_s: list[float]
    unconfirmed: list[str]
    unknown_parts: list[UnknownPartsReported]
    took_a_turn: list[str]
    nic_verdicts: list[NicHealthChanged] = field(default_factory=list)
    vetting: SavedVetting = field(default_factory=SavedVetting)
    ledger: SavedLedger | None = None
    blamed: list[NodeBlamed] = field(default_factory=list)
    judged: list[NodeJudged] = field(default_factory=list)
    calendar: list[SavedEntry] = field(default_factory=list)
