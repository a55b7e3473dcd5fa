"""The root of the state: one region, as the log has made it."""

from msgspec import Struct, field

from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.core.state.accounts import Account
from spanloom_gateway.core.state.arrays import array_of
from spanloom_gateway.core.state.calendar import Calendar, Entry, NodeNames
from spanloom_gateway.core.state.fabric import Fabric
from spanloom_gateway.core.state.gpu_time import Ledger
from spanloom_gateway.core.state.job import Attempt, Job
from spanloom_gateway.core.state.offenders import Offenders
from spanloom_gateway.core.state.queue import DormantJobs, Queue, Reservations
from spanloom_gateway.core.state.saving import asked_grace_s
from spanloom_gateway.core.state.services import Services
from spanloom_gateway.core.state.slices import Slice, Slices, slice_of
from spanloom_gateway.core.state.tables import AttemptTable, Deadlines, JobTable
from spanloom_gateway.core.state.tenancy import Tenancy
from spanloom_gateway.core.state.vetting import Vetting
from spanloom_gateway.core.topology.cluster import Cluster
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.node import Node
from spanloom_schemas.log.decisions import TokenIssued
from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.log.observations import HealthChanged, NicHealthChanged, UnknownPartsReported
from spanloom_schemas.log.packing import FORMAT_VERSION
from spanloom_schemas.spec.job import MAX_WORKERS
from spanloom_schemas.spec.region import RegionConfig

_UNCONFIGURED = RegionConfig("", (), ())
_GPULESS_WORKERS_PER_NODE = 256  # the most pods that Kubernetes services let a node run


class LogIdentity(Struct):
    id: str = ""
    incarnation: int = 0  # rises with each restore
    format: int = FORMAT_VERSION  # the newest that may be written. A log yet to be opened takes any.


class EdgeContact(Struct):
    """What is not known of the clusters, because they are silent or the log was restored."""

    silent_since_s: dict[str, float] = field(default_factory=dict)
    unconfirmed: set[str] = field(default_factory=set)  # yet to say what they run, after a restore
    # By cluster: the parts that it runs although the log lost them, and their GPU masks by node.
    unknown_parts: dict[str, tuple[UnknownPartsReported, dict[str, int]]] = field(default_factory=dict)


class RegionState:
    def __init__(self, max_finished_jobs: int | None = None) -> None:
        self.log = LogIdentity()
        self.now_s: float = 0  # of the latest decision
        self.version = 0  # counts the events applied to this object
        self.capacity_version = 0  # counts those of them that may have made room
        self.reports = 0  # counts those that only report or date a routine checkpoint
        self.config = _UNCONFIGURED
        self.tokens: dict[str, TokenIssued] = {}  # by id, until revoked
        # The hardware.
        self.federation = Federation()
        self.verdicts: dict[tuple[str, str, int | None], HealthChanged] = {}  # by cluster, node and GPU
        self.nic_verdicts: dict[tuple[str, str, str], NicHealthChanged] = {}  # by cluster, node and NIC
        self.offenders: dict[str, Offenders] = {}  # by cluster, from its first failure on
        self.fabric = Fabric()
        self.contact = EdgeContact()
        # The work.
        self.tenancy = Tenancy(_UNCONFIGURED)
        self.jobs = JobTable(max_finished_jobs)
        self.attempts = AttemptTable()
        self.deadlines = Deadlines()
        self.queue = Queue()
        self.dormant = DormantJobs()
        self.reservations = Reservations()
        self.calendar = Calendar()
        self.vetting = Vetting()
        self.slices = Slices()
        self.services = Services()
        self.ledger = Ledger()

    @property
    def accounts(self) -> dict[str, Account]:
        return self.tenancy.accounts

    @property
    def clusters(self) -> dict[str, Cluster]:
        return self.federation.clusters

    @property
    def silent(self) -> set[str]:
        return self.federation.silent

    def job(self, job_id: str) -> Job:
        """Returns the job that a user has named. Raises RefusedError if there is none."""
        if job_id not in self.jobs:
            raise RefusedError("not_found", f"there is no job {job_id!r}")
        return self.jobs[job_id]

    def next_attempt_id(self, job: Job) -> AttemptId:
        return AttemptId(job.id, self.log.incarnation, job.placements.count + 1)

    def is_reachable(self, attempt: Attempt) -> bool:
        """Whether every cluster in which the attempt still holds anything is heard from."""
        return self.federation.silent.isdisjoint(attempt.footprint.nodes)

    def unknown_attempts(self, cluster: str) -> tuple[AttemptId, ...] | None:
        """Returns what a cluster runs although a restored log has lost it, or None if it has yet to say."""
        if cluster in self.contact.unknown_parts:
            return tuple(part.attempt for part in self.contact.unknown_parts[cluster][0].parts)
        return None if self.log.incarnation > 1 else ()

    def count_waiting(self, leaf: Account) -> int:
        """Counts a tenant's waiting jobs, those in its slices included."""
        in_slices = sum(len(slice_.queue) for slice_ in self.slices.by_tenant.get(leaf.path, ()))
        return in_slices + sum(len(bucket.jobs) for bucket in self.queue.by_leaf.get(leaf, ()))

    def count_not_started(self, leaf: Account) -> int:
        """Counts a tenant's unfinished jobs that hold nothing: those that wait, pause or are suspended."""
        in_slices = sum(len(slice_.attempts) for slice_ in self.slices.by_tenant.get(leaf.path, ()))
        return self.jobs.unfinished[leaf.path] - len(leaf.gangs) - in_slices

    def max_gpuless_workers(self, slice_: Slice | None) -> int:
        """Returns how many workers with no GPUs a tenant may run. They may be charged for nothing."""
        nodes = slice_.job.spec.gpus if slice_ else self.federation.built_nodes
        return min(_GPULESS_WORKERS_PER_NODE * max(nodes, 1), 2 * MAX_WORKERS)

    def gpuless_workers_left(self, job: Job) -> int:
        running = self.attempts.gpuless_workers[job.tenant, job.submission.slice]
        return self.max_gpuless_workers(slice_of(job)) - running

    def grace_s(self, job: Job) -> float:
        """Returns the time that the job gets to checkpoint, which its tenant may cap."""
        tenancy = self.tenancy
        account = tenancy.accounts.get(job.tenant, tenancy.root)  # an aborted gang may outlive its tenant
        return min(asked_grace_s(job), account.max_grace_s)

    def nodes_named(self, names: NodeNames) -> dict[Node, None]:
        return {self.clusters[cluster].nodes[name]: None for cluster, own in names.items() for name in own}

    def entries_closed_to(self, job: Job, now_s: float) -> list[Entry]:
        """Returns the calendar's entries in whose places the job may not start now."""
        if not self.calendar:
            return []
        grace_s = self.grace_s(job)
        return [entry for entry in self.calendar.values() if not entry.admits(job, grace_s, now_s)]

    def reindex(self, job: Job) -> None:
        """Brings the queues and indexes up to date with a job that has changed."""
        self.deadlines.update(job)
        attempt = job.attempt
        is_waiting = is_dormant = False
        if attempt is not None:
            self.jobs.unqueued[job] = job.outcome is None and attempt.is_running
        elif job.outcome is not None or (is_waiting := job.is_waiting):
            self.jobs.unqueued.pop(job, None)
        else:
            self.jobs.unqueued[job], is_dormant = False, not job.has_finished
        # It waits for the region's GPUs until a run is committed.
        waits = job.is_charged and (is_waiting if attempt is None else attempt.run is None)
        if change := (job.spec.gpus if waits else 0) - job.gpu_time.asks_gpus:
            self.ledger.count_wait(job, change, self.jobs)
        if is_dormant or job in self.dormant:
            self.dormant.file(job, is_dormant=is_dormant)
        if job.involves_slice or job.spec.kind != "job" or job.membership.replica:
            self.services.reindex(job)
            self.slices.reindex(job, self.accounts)
            if (slice_ := slice_of(job)) and slice_.backing is None and slice_.has_yielded:
                self.reindex(slice_.job)
        if job.membership.array and (array := array_of(job)):
            array.reindex(job)
        if job.is_charged and (is_waiting or job in self.queue.bucket_of):
            self._requeue(job, is_waiting)

    def _requeue(self, job: Job, is_waiting: bool) -> None:
        account = self.tenancy.accounts[job.tenant]
        self.tenancy.changes.add(account)
        self.queue.remove(job)
        if not is_waiting:
            self.reservations.drop(job)
            self.reservations.recovering.pop(job, None)
            return
        self.queue.add(job, account)
        if job.runs and job.was_hit_by_fault:
            self.reservations.recovering[job] = None
