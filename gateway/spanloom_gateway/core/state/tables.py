"""The tables of jobs and attempts, with the indexes that spare a round from scanning them.

Dictionaries with no values serve as ordered sets, so that no decision depends on a hash seed.
"""

from bisect import bisect_left, bisect_right, insort
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from heapq import heapify, heapreplace
from math import inf
from operator import attrgetter

import msgspec

from spanloom_gateway.core.state.job import Attempt, Job
from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.spec.job import JobSpec

_RECENT_RESIZES = 19
_MAX_RUNS = 1000
_BYTES_PER_VALUE = 64  # what a Python object takes beyond its text
_BYTES_PER_FINISHED_JOB = 16_384  # a larger one counts as several
_HOUR_S = 3600
_STRETCH = 512  # jobs
_NUMBER = attrgetter("number")


def memory_bytes(spec: JobSpec) -> int:
    """Estimates the memory that a spec takes."""
    json = msgspec.json.encode(spec)
    return len(json) + _BYTES_PER_VALUE * (json.count(b",") + json.count(b"{") + json.count(b"["))


def _parents(job: Job) -> Iterable[Job]:
    return filter(None, (job.membership.slice, job.membership.array))


class JobTable(dict[str, Job]):
    """Jobs by id. Beyond `max_finished`, some that have ended are forgotten; the log still has them."""

    def __init__(self, max_finished: int | None) -> None:
        self.max_finished = max_finished
        self.submissions = 0
        self.by_age: list[Job] = []
        self.unfinished = Counter[str]()  # by tenant, not counting arrays as wholes
        self.unfinished_bytes = Counter[str]()
        self.finished: dict[Job, int] = {}  # in the order that they ended, with how many jobs each counts as
        self.unqueued: dict[Job, bool] = {}  # neither waiting nor over; True if it simply runs
        self.request_keys: dict[tuple[str, str], str] = {}  # job ids, by actor and idempotency key
        self.preempted_peers: set[str] = set()  # ids of those that have done so since the last outside event
        self.dependants: dict[str, dict[Job, None]] = {}  # by the id of the job that they await
        self._newest: dict[tuple[str, str, str | None], Job] = {}  # by tenant, name and perhaps submitter
        self._named = 0  # how many of `by_age` that covers
        self._finished_weight = 0
        self._children = Counter[Job]()  # how many of the jobs are in each slice and array

    def add(self, job: Job) -> None:
        self[job.id] = job
        self.by_age.append(job)
        for parent in _parents(job):
            self._children[parent] += 1
        self.unfinished[job.tenant] += job.kind.name != "array"
        if (key := job.submission.request_key) is not None:
            self.request_keys[job.submission.actor, key] = job.id

    def newest_named(self, tenant: str, name: str, actor: str) -> Job | None:
        """Returns the actor's newest job of this name, or else the tenant's. Only a look-up indexes names."""
        for job in self.by_age[self._named :]:
            for submitter in (job.submission.actor, None):
                self._newest[job.tenant, job.spec.name, submitter] = job
        self._named = len(self.by_age)
        return self._newest.get((tenant, name, actor)) or self._newest.get((tenant, name, None))

    def set_size(self, job: Job, size_bytes: int) -> None:
        """Counts an unfinished job's memory against its tenant."""
        self.unfinished_bytes[job.tenant] += size_bytes - job.size_bytes
        job.size_bytes = size_bytes

    def finish(self, job: Job) -> None:
        self.unfinished[job.tenant] -= job.kind.name != "array"
        self.unfinished_bytes[job.tenant] -= job.size_bytes
        workers = sum([len(part.workers) for run in job.runs for part in run.placement.parts])
        self.finished[job] = 1 + (job.size_bytes + _BYTES_PER_VALUE * workers) // _BYTES_PER_FINISHED_JOB
        self._finished_weight += self.finished[job]

    def forget_finished(self, attempts: Iterable[Attempt]) -> None:
        """Forgets finished jobs a batch at a time, so that the work for each job is constant."""
        limit = self.max_finished
        if limit is None or self._finished_weight <= limit + max(limit, len(self) // 10) // 10:
            return
        oldest = self._oldest_of_largest_tenants(self._finished_weight - limit)
        for attempt in attempts:
            oldest.pop(attempt.job, None)
        # A slice or an array stays as long as its jobs, or a snapshot could not join them to it again.
        going = Counter(parent for job in oldest for parent in _parents(job))
        for parent in [job for job in oldest if self._children.get(job, 0) > going.get(job, 0)]:
            del oldest[parent]
        self._children -= Counter(parent for job in oldest for parent in _parents(job))
        for job in oldest:
            self._finished_weight -= self.finished.pop(job)
            del self[job.id]
            actor, key = job.submission.actor, job.submission.request_key
            if key is not None and self.request_keys.get((actor, key)) == job.id:
                del self.request_keys[actor, key]
        self._drop_from_by_age(oldest)
        self._newest, self._named = {}, 0

    def _drop_from_by_age(self, gone: dict[Job, None]) -> None:
        """Visits only the stretches that hold one. After a fork, each job that is visited costs a page."""
        jobs = self.by_age
        stretches = {bisect_left(jobs, job.number, key=_NUMBER) // _STRETCH for job in gone}
        for stretch in sorted(stretches, reverse=True):
            span = slice(stretch * _STRETCH, (stretch + 1) * _STRETCH)
            jobs[span] = [job for job in jobs[span] if job not in gone]

    def _oldest_of_largest_tenants(self, weight: int) -> dict[Job, None]:
        """Always takes from the tenant with the most, so that none can push out another's jobs and keys."""
        by_tenant: dict[str, deque[Job]] = defaultdict(deque)
        for job in self.finished:
            by_tenant[job.tenant].append(job)
        largest = [(-sum(map(self.finished.__getitem__, jobs)), tenant) for tenant, jobs in by_tenant.items()]
        heapify(largest)
        taken: dict[Job, None] = {}
        while weight > 0:
            held, tenant = largest[0]
            taken[job := by_tenant[tenant].popleft()] = None
            weight -= self.finished[job]
            heapreplace(largest, (held + self.finished[job], tenant))
        return taken

    def forget_old_runs(self, job: Job) -> None:
        """Thins out a long list of runs, and a slice's series of resizes. The first stays, to date each."""
        if self.max_finished is None:
            return
        old = job.runs[-_RECENT_RESIZES - 2 : -_RECENT_RESIZES]
        if job.kind.name == "slice" and [run.ended_by for run in old] == ["resized", "resized"]:
            job.runs.remove(old[1])
        del job.runs[1 : 1 - _MAX_RUNS]


class AttemptTable(dict[AttemptId, Attempt]):
    """The attempts that hold anything, by id."""

    def __init__(self) -> None:
        self.placements = 0  # so far, which numbers their serials
        self.gpuless_workers = Counter[tuple[str, str | None]]()  # by tenant, and the slice that they are in
        self.claims: dict[Attempt, None] = {}
        self.leaving: dict[Attempt, None] = {}
        self.shrunk: dict[Attempt, None] = {}  # running below their full size
        self.throttled: dict[Attempt, float | None] = {}  # on throttled GPUs, and since when
        self.on_drained_nodes: dict[Attempt, None] = {}
        self.undated: dict[Attempt, bool] = {}  # with a report that has no time yet; True for a checkpoint
        self.changed: dict[AttemptId, None] = {}  # since the assignments were last projected
        self.recent_starts_s: list[float] = []  # of the runs that may be younger than `min_run_s`
        self.recent_moves: deque[tuple[float, int]] = deque()  # when each expires, and its GPUs

    def count_workers(self, attempt: Attempt, times: int) -> None:
        if workers := attempt.job.demand.workers:
            key = (attempt.job.tenant, attempt.job.submission.slice)
            self.gpuless_workers[key] += times * workers
            if not self.gpuless_workers[key]:
                del self.gpuless_workers[key]

    def count_move(self, at_s: float, gpus: int) -> None:
        """Counts a move against the policy's `defrag_gpus_per_hour`."""
        while self.recent_moves and self.recent_moves[0][0] <= at_s:
            self.recent_moves.popleft()
        self.recent_moves.append((at_s + _HOUR_S, gpus))


class Deadlines:
    """The jobs that need a decision at a known time, in order of that time."""

    def __init__(self) -> None:
        self._entries: list[tuple[float, int, Job]] = []  # sorted; numbers differ, so jobs are never compared
        self._due_s: dict[Job, float] = {}

    def update(self, job: Job) -> None:
        before, due_s = self._due_s.get(job), job.due_s()
        if due_s == before:
            return
        if before is not None:
            del self._entries[bisect_left(self._entries, (before, job.number))]
            del self._due_s[job]
        if due_s is not None:
            insort(self._entries, (due_s, job.number, job))
            self._due_s[job] = due_s

    def due(self, now_s: float) -> list[Job]:
        return [job for _, _, job in self._entries[: bisect_right(self._entries, (now_s, inf))]]

    def next_s(self) -> float | None:
        return self._entries[0][0] if self._entries else None
