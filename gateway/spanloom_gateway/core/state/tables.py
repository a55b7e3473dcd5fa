"""The tables of jobs and attempts, with the indexes that spare a round from scanning them.

Dictionaries with no values serve as ordered sets, so that no decision depends on a hash seed.
"""

from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Iterable
from itertools import islice
from math import inf

from spanloom_gateway.core.state.job import Attempt, Job
from spanloom_schemas.log.gang import AttemptId

_RECENT_RUNS = 19
_HOUR_S = 3600


class JobTable(dict[str, Job]):
    """Jobs by id. Beyond `max_finished`, those that ended first are forgotten; the log still has them."""

    def __init__(self, max_finished: int | None) -> None:
        self.max_finished = max_finished
        self.submissions = 0
        self.by_age: list[Job] = []
        self.finished: dict[Job, None] = {}
        self.unqueued: dict[Job, bool] = {}  # neither waiting nor over; True if it simply runs
        self.request_keys: dict[tuple[str, str], str] = {}  # job ids, by actor and idempotency key
        self.preempted_peers: set[str] = set()  # ids of those that have done so since the last outside event

    def add(self, job: Job) -> None:
        self[job.id] = job
        self.by_age.append(job)
        if (key := job.submission.request_key) is not None:
            self.request_keys[job.submission.actor, key] = job.id

    def forget_finished(self, attempts: Iterable[Attempt]) -> None:
        """Forgets the oldest finished jobs a tenth at a time, so that the work for each job is constant."""
        limit = self.max_finished
        if limit is None or len(self.finished) <= limit + max(limit, len(self)) // 10:
            return
        oldest: dict[Job, None] = dict.fromkeys(islice(self.finished, len(self.finished) - limit))
        for attempt in attempts:
            oldest.pop(attempt.job, None)
        # A slice or an array stays as long as its jobs, or a snapshot could not join them to it again.
        for job in [job for job in self.by_age if job not in oldest]:
            for parent in filter(None, (job.membership.slice, job.membership.array)):
                oldest.pop(parent, None)
        for job in oldest:
            del self.finished[job], self[job.id]
            actor, key = job.submission.actor, job.submission.request_key
            if key is not None and self.request_keys.get((actor, key)) == job.id:
                del self.request_keys[actor, key]
        self.by_age = list(self.values())

    def forget_old_resizes(self, job: Job) -> None:
        """Thins out a long series of resizes, each of which is a run. The first stays, to date the series."""
        old = job.runs[-_RECENT_RUNS - 2 : -_RECENT_RUNS]
        if self.max_finished is not None and [run.ended_by for run in old] == ["resized", "resized"]:
            job.runs.remove(old[1])


class AttemptTable(dict[AttemptId, Attempt]):
    """The attempts that hold anything, by id."""

    def __init__(self) -> None:
        self.placements = 0  # so far, which numbers their serials
        self.claims: dict[Attempt, None] = {}
        self.leaving: dict[Attempt, None] = {}
        self.shrunk: dict[Attempt, None] = {}  # running below their full size
        self.throttled: dict[Attempt, float | None] = {}  # on throttled GPUs, and since when
        self.on_drained_nodes: dict[Attempt, None] = {}
        self.undated: dict[Attempt, bool] = {}  # with a report that has no time yet; True for a checkpoint
        self.changed: dict[AttemptId, None] = {}  # since the assignments were last projected
        self.recent_starts_s: list[float] = []  # of the runs that may be younger than `min_run_s`
        self.recent_moves: deque[tuple[float, int]] = deque()  # when each expires, and its GPUs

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
