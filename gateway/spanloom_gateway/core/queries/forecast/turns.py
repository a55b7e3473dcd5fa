"""The order in which waiting jobs get their turns. It is the scheduler's, with shares counted in GPUs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from heapq import heapify, heappop, heapreplace, merge
from operator import attrgetter

from spanloom_gateway.core import effort
from spanloom_gateway.core.state.accounts import ROOT, Account
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.queue import Queue
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.resources import Amounts, add
from spanloom_schemas.values import to_milli

_BUCKETS_PER_STEP = 16
_Key = tuple[bool, int, list[tuple[float, str]]]


def line_of(queue: Queue, leaf: Account) -> Iterator[Job]:
    """Yields one tenant's waiting jobs in order, and visits only as many as are taken."""
    buckets = queue.by_leaf.get(leaf, {})
    effort.spend(1 + len(buckets) // _BUCKETS_PER_STEP)
    return merge(*(bucket.jobs for bucket in buckets), key=attrgetter("queue_key"))


def holders(state: RegionState) -> list[Job]:
    """Returns the jobs that go first: those that a fault has put out, and the holders of reservations."""
    held = (each.job for each in state.reservations.by_key.values() if each.tenant == ROOT)
    return list(dict.fromkeys((*state.reservations.recovering, *held)))


class Shares:
    """What each tenant uses, as jobs are imagined to start and end."""

    def __init__(self, state: RegionState) -> None:
        effort.spend(len(state.accounts) // _BUCKETS_PER_STEP)
        self._accounts = state.accounts
        self._used = defaultdict[Account, Amounts](dict)
        self._used.update((account, dict(account.active)) for account in state.accounts.values())

    def charge(self, job: Job, amounts: Amounts, times: int = 1) -> None:
        for account in self._accounts[job.tenant].lineage:
            add(self._used[account], amounts, times)

    def passes_ceiling(self, job: Job, amounts: Amounts) -> bool:
        leaf = self._accounts[job.tenant]
        return leaf.has_ceiling and any(
            resource in amounts and self._used[account].get(resource, 0) + amounts[resource] > ceiling
            for account in leaf.lineage
            for resource, ceiling in account.ceiling.items()
        )

    def fits_floor(self, job: Job) -> bool:
        leaf = self._accounts[job.tenant]
        return self._used[leaf].get("gpus", 0) + to_milli(job.sizes[0]) <= leaf.floor.get("gpus", -1)

    def in_turn(self, lines: Mapping[Account, Iterator[Job]]) -> Iterator[Job]:
        """Merges the tenants' lines. A job may be charged when it is yielded, which moves the rest back."""
        firsts = (next(line, None) for line in lines.values())
        heap = [(self._key(job), job) for job in firsts if job]  # keys end in paths, so no two are equal
        heapify(heap)
        while heap:
            key, job = heap[0]
            if (present := self._key(job)) > key:
                heapreplace(heap, (present, job))
                continue
            yield job
            if following := next(lines[self._accounts[job.tenant]], None):
                heapreplace(heap, (self._key(following), following))
            else:
                heappop(heap)

    def _key(self, job: Job) -> _Key:
        branches = self._accounts[job.tenant].lineage[-2::-1]
        shares = [(self._used[each].get("gpus", 0) / each.weight, each.path) for each in branches]
        return not self.fits_floor(job), -job.class_rank, shares
