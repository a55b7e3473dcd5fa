"""The region, as the log has made it. Only `evolve` changes it for good."""

from itertools import islice

from spanloom_gateway.core.agenda import Agenda
from spanloom_gateway.core.circuits.fabric import Fabric
from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.core.fairness.accounts import Account
from spanloom_gateway.core.fairness.queue import Queue
from spanloom_gateway.core.fairness.tenancy import Tenancy
from spanloom_gateway.core.job import Attempt, Job
from spanloom_gateway.core.moves import Moves
from spanloom_gateway.core.reservations import Reservations
from spanloom_gateway.core.services.index import Services
from spanloom_gateway.core.slices.book import Slices
from spanloom_gateway.core.topology.cluster import Cluster
from spanloom_gateway.core.topology.federation import Federation
from spanloom_schemas.log.decisions import TokenIssued
from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.log.observations import HealthChanged, UnknownPartsReported
from spanloom_schemas.spec.region import RegionConfig

_UNCONFIGURED = RegionConfig("", (), ())
_RECENT_RUNS = 19


class RegionState:
    def __init__(self, max_finished_jobs: int | None = None) -> None:
        """Beyond `max_finished_jobs`, the jobs that ended first are forgotten. The log still has them."""
        self._max_finished_jobs = max_finished_jobs
        self.log_id = ""
        self.incarnation = 0
        self.format = 1  # the newest that may be written
        self.tokens: dict[str, TokenIssued] = {}  # by id, until revoked
        self.silent_since_s: dict[str, float] = {}
        self.unconfirmed: set[str] = set()  # clusters yet to say what they run, after a restore
        # By cluster: its report, and the masks of the GPUs in it, by node.
        self.unknown_parts: dict[str, tuple[UnknownPartsReported, dict[str, int]]] = {}
        self.config = _UNCONFIGURED
        self.federation = Federation()
        self.fabric = Fabric()
        self.now_s: float = 0  # of the latest decision
        self.tenancy = Tenancy(_UNCONFIGURED)
        self.verdicts: dict[tuple[str, str, int | None], HealthChanged] = {}  # by cluster, node and GPU
        self.jobs: dict[str, Job] = {}
        self.jobs_by_age: list[Job] = []
        self.finished: dict[Job, None] = {}
        self.submissions = 0
        self.request_keys: dict[tuple[str, str], str] = {}  # job ids, by actor and idempotency key
        self.queue = Queue()
        self.outside_queue: dict[Job, bool] = {}  # neither waiting nor over; True if it simply runs
        self.slices = Slices()
        self.agenda = Agenda()
        self.reservations = Reservations()
        self.moves = Moves()
        self.services = Services()
        self.placements = 0
        self.easings = 0  # events that may have made room
        self.recent_starts_s: list[float] = []  # of the runs that may be younger than `min_run_s`
        # Dictionaries serve as ordered sets, so that no decision depends on a hash seed.
        self.attempts: dict[AttemptId, Attempt] = {}  # all that hold anything
        self.claims: dict[Attempt, None] = {}
        self.leaving: dict[Attempt, None] = {}
        self.shrunken: dict[Attempt, None] = {}  # running below their full size
        self.slowed: dict[Attempt, float | None] = {}  # on throttled GPUs, and since when
        self.on_drained_nodes: dict[Attempt, None] = {}
        self.undated: dict[Attempt, bool] = {}  # with news that has no time yet; True for a checkpoint
        self.recovering: dict[Job, None] = {}  # waiting because a fault ended their last run
        self.took_a_turn: set[str] = set()  # jobs that have evicted a peer since the last news from outside
        self.changed: dict[AttemptId, None] = {}  # since the assignments were last projected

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
        if job_id not in self.jobs:
            raise RefusedError("not_found", f"there is no job {job_id!r}")
        return self.jobs[job_id]

    def add(self, job: Job) -> None:
        self.jobs[job.id] = job
        self.jobs_by_age.append(job)
        if (key := job.submission.request_key) is not None:
            self.request_keys[job.submission.actor, key] = job.id

    def forget_finished(self) -> None:
        """A tenth at a time, so that the work for each job is constant."""
        most = self._max_finished_jobs
        if most is None or len(self.finished) <= most + max(most, len(self.jobs)) // 10:
            return
        oldest = dict.fromkeys(islice(self.finished, len(self.finished) - most))
        for attempt in self.attempts.values():
            oldest.pop(attempt.job, None)
        # A slice or an array stays as long as its jobs, or a snapshot could not join them to it again.
        for job in [job for job in self.jobs_by_age if job not in oldest]:
            if job.in_slice:
                oldest.pop(job.in_slice.job, None)
            if job.in_array:
                oldest.pop(job.in_array[0].job, None)
        for job in oldest:
            del self.finished[job], self.jobs[job.id]
            actor, key = job.submission.actor, job.submission.request_key
            if key is not None and self.request_keys.get((actor, key)) == job.id:
                del self.request_keys[actor, key]
        self.jobs_by_age = list(self.jobs.values())

    def forget_old_runs(self, slice_job: Job) -> None:
        """Each resize is a run, and a slice may last for years. The first of a series stays, to date it."""
        old = slice_job.runs[-_RECENT_RUNS - 2 : -_RECENT_RUNS]
        if self._max_finished_jobs is not None and [run.ended_by for run in old] == ["resized", "resized"]:
            slice_job.runs.remove(old[1])

    def count_waiting(self, leaf: Account) -> int:
        """With the jobs that wait in its slices."""
        inside = sum(len(own.queue.line_of) for own in self.slices.by_tenant.get(leaf.path, ()))
        return inside + sum(len(line.jobs) for line in self.queue.by_leaf.get(leaf, ()))

    def grace_s(self, job: Job) -> float:
        account = self.accounts.get(job.tenant, self.tenancy.root)  # an aborted gang may outlive its tenant
        return min(job.spec.checkpoint_grace_s, account.most_grace_s)

    def file(self, job: Job) -> None:
        """Bring the queue and the agenda up to date with a job that has changed."""
        self.agenda.file(job)
        attempt = job.attempt
        is_waiting = attempt is None and job.is_waiting
        if is_waiting or (attempt is None and job.outcome is not None):
            self.outside_queue.pop(job, None)
        else:
            self.outside_queue[job] = attempt is not None and job.outcome is None and attempt.is_running
        if job.as_service is not None or job.as_replica is not None:
            self.services.file(job)
        if job.as_slice is not None:
            self.slices.file(job.as_slice)
        if (own := job.in_slice) is not None:
            own.queue.remove(job)
            if is_waiting:
                own.queue.add(job, self.accounts[job.tenant])
            self.slices.stir(own)
        elif is_waiting or job in self.queue.line_of:
            self._requeue(job, is_waiting)

    def _requeue(self, job: Job, is_waiting: bool) -> None:
        account = self.tenancy.accounts[job.tenant]
        self.tenancy.unsettled[account] = None
        self.queue.remove(job)
        if is_waiting:
            self.queue.add(job, account)
            if job.runs and job.was_hit_by_fault:
                self.recovering[job] = None
        else:
            self.reservations.drop(job)
            self.recovering.pop(job, None)
