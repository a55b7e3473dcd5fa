"""The one loop that starts waiting jobs, in the region and in each slice."""

from collections.abc import Callable, Collection, Iterable
from heapq import heappop, heapreplace
from typing import Protocol

from spanloom_gateway.core.decide.booking import AtCeiling
from spanloom_gateway.core.decide.transaction import Nomination, Transaction
from spanloom_gateway.core.decide.vetting import may_admit
from spanloom_gateway.core.placement.search import Miss
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.queue import Bucket


class QueuePolicy(Protocol):
    """The rules of one queue. `region.RegionPolicy` and `slices.jobs.SlicePolicy` are the two sets."""

    def next_job(self) -> Job | None:
        """Returns the job whose turn it is, or None when the round has no more to do here."""

    def may_try(self, job: Job) -> bool:
        """Whether the job belongs in this turn at all."""

    def find_room(self, job: Job) -> Nomination | Miss | AtCeiling:
        """Looks for a place that needs no eviction."""

    def make_room(self, job: Job, obstacle: Miss | AtCeiling) -> Nomination | None:
        """Looks for victims. If the job cannot be placed now, keeps its turn."""

    def admitted(self, job: Job, nomination: Nomination) -> None:
        """Counts a placement towards the round's limits."""

    def awaits_edges(self, job: Job) -> None:
        """Keeps the turn of a job that has found its victims, and that its edges have yet to accept."""

    def skip(self, job: Job) -> None:
        """Passes over a job that has not started, and its equals."""


def schedule(tx: Transaction, policy: QueuePolicy) -> None:
    while job := policy.next_job():
        with tx.containing(job):
            if tx.has_workers_left(job) and policy.may_try(job):
                found = policy.find_room(job)
                if nomination := found if isinstance(found, Nomination) else policy.make_room(job, found):
                    if may_admit(tx, job, nomination):
                        tx.admit(job, nomination)
                        policy.admitted(job, nomination)
                        continue
                    tx.set_aside(nomination)
                    policy.awaits_edges(job)
        policy.skip(job)


class JobOrder:
    """One tenant's waiting jobs, by class, priority and age, less those that have been `handled`."""

    def __init__(self, buckets: Iterable[Bucket], handled: Collection[Job]) -> None:
        self._handled = handled
        self._heap = sorted([(bucket.jobs[0].queue_key, 0, bucket) for bucket in buckets])

    def first(self, is_worth_trying: Callable[[Bucket], bool]) -> Job | None:
        """Returns the first job. A bucket that fails the test is dropped for good."""
        heap = self._heap
        while heap:
            _, at, bucket = heap[0]
            if not is_worth_trying(bucket):
                heappop(heap)
            elif bucket.jobs[at] not in self._handled:
                return bucket.jobs[at]
            elif at + 1 < len(bucket.jobs):
                heapreplace(heap, (bucket.jobs[at + 1].queue_key, at + 1, bucket))
            else:
                heappop(heap)
        return None
