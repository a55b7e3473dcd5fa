"""The waiting jobs, and the reservations that keep the first blocked ones from starving."""

from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from itertools import islice
from math import inf
from typing import Any, TypeVar

from msgspec import Struct, field
from msgspec.structs import replace

from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.state.accounts import ROOT, Account
from spanloom_gateway.core.state.job import Attempt, Job
from spanloom_gateway.core.state.resources import resources_of
from spanloom_gateway.core.state.saving import cannot_save
from spanloom_gateway.core.topology.bits import toggle
from spanloom_schemas.log.decisions import JobReserved
from spanloom_schemas.log.gang import Place

QUEUE_DEPTH = 64  # how many of one tenant's different requests a round looks at

_Outer = TypeVar("_Outer")
_Inner = TypeVar("_Inner")
_Value = TypeVar("_Value")

# What a reservation is on: the root's path with a GPU model, or a tenant at its ceiling with no model.
ReservationKey = tuple[str, str | None]


class Request(Struct, eq=False, weakref=True):
    """What some jobs of one class ask for, whatever their tenants. One failed search answers for them all."""

    demand: Demand
    sizes: Sequence[int]
    resources: frozenset[str]
    leaves: int = 0  # a mask of the tenants that have such a job
    # These two find the jobs that a reservation may not hold back, though it holds back the rest.
    leaves_by_pin_s: dict[float, int] = field(default_factory=dict)  # by their buckets' `pins_for_s`
    by_wait: list[Job] = field(default_factory=list)  # the longest wait first


class Bucket(Struct, eq=False):
    """Waiting jobs that differ only in age."""

    account: Account
    class_rank: int
    priority: int
    preemptible: bool
    pins_for_s: float  # how long it may keep a reservation's holder off its GPUs: 0 if it can save
    request: Request
    jobs: list[Job]  # oldest first; never empty
    shape: Hashable  # all but the priority: if a bucket is blocked, so are the lower ones of its shape


def age(job: Job) -> int:
    return job.number


def _wait_key(job: Job) -> tuple[float, int]:
    return job.waiting_since_s, job.number


def _bucket_key(job: Job) -> tuple[int, bool, float]:
    return job.priority, job.spec.preemptible, (job.spec.time_limit_s or inf) if cannot_save(job) else 0


class Queue:
    """The jobs that wait in the region, or in one slice."""

    def __init__(self) -> None:
        self.bucket_of: dict[Job, Bucket] = {}
        self.by_leaf: dict[Account, dict[Bucket, None]] = {}
        self.requests_by_class: dict[int, dict[tuple[Demand, Sequence[int]], Request]] = {}
        self._cached_fronts: dict[Account, dict[Bucket, None]] = {}
        self._buckets: dict[tuple[Account, Request], dict[tuple[int, bool, float], Bucket]] = {}

    def __len__(self) -> int:
        return len(self.bucket_of)

    def front(self, account: Account) -> Collection[Bucket]:
        """Returns the buckets of the tenant's first QUEUE_DEPTH requests, to keep a round short."""
        buckets = self.by_leaf.get(account, ())
        if len(buckets) <= QUEUE_DEPTH:
            return buckets
        if account not in self._cached_fronts:
            ordered = sorted(buckets, key=lambda bucket: bucket.jobs[0].queue_key)
            first = set(islice(dict.fromkeys(bucket.request for bucket in ordered), QUEUE_DEPTH))
            self._cached_fronts[account] = {bucket: None for bucket in ordered if bucket.request in first}
        return self._cached_fronts[account]

    def add(self, job: Job, account: Account) -> None:
        """Files the job by its age, so one that comes back gets its old place."""
        requests, asked = self.requests_by_class.setdefault(job.class_rank, {}), (job.demand, job.sizes)
        request = requests.get(asked) or requests.setdefault(asked, Request(*asked, resources_of(job.demand)))
        buckets = self._buckets.setdefault((account, request), {})
        key = _bucket_key(job)
        bucket = buckets.get(key)
        if bucket is None:
            shape = (account, request, *key[1:])
            bucket = buckets[key] = Bucket(account, job.class_rank, *key, request, [], shape)
            self.by_leaf.setdefault(account, {})[bucket] = None
            request.leaves |= account.leaves
            by_pin_s = request.leaves_by_pin_s
            by_pin_s[bucket.pins_for_s] = by_pin_s.get(bucket.pins_for_s, 0) | account.leaves
        _insert(request.by_wait, job, _wait_key)
        _insert(bucket.jobs, job, age)
        self.bucket_of[job] = bucket
        self._cached_fronts.pop(account, None)

    def remove(self, job: Job) -> None:
        if bucket := self.bucket_of.pop(job, None):
            jobs, by_wait = bucket.jobs, bucket.request.by_wait  # it is most often the first of each
            del jobs[0 if jobs[0] is job else bisect_left(jobs, job.number, key=age)]
            del by_wait[0 if by_wait[0] is job else bisect_left(by_wait, _wait_key(job), key=_wait_key)]
            self._cached_fronts.pop(bucket.account, None)
            if not bucket.jobs:
                self._drop(bucket)

    def _drop(self, bucket: Bucket) -> None:
        account, request = bucket.account, bucket.request
        _delete_nested(self.by_leaf, account, bucket)
        key = (bucket.priority, bucket.preemptible, bucket.pins_for_s)
        if was_last := _delete_nested(self._buckets, (account, request), key):
            request.leaves &= ~account.leaves
        if was_last or all(pin_s != bucket.pins_for_s for _, _, pin_s in self._buckets[account, request]):
            toggle(request.leaves_by_pin_s, bucket.pins_for_s, account.leaves)
        if not request.leaves:
            _delete_nested(self.requests_by_class, bucket.class_rank, (request.demand, request.sizes))


def _insert(jobs: list[Job], job: Job, key: Callable[[Job], Any]) -> None:
    """Keeps the list sorted. A new job goes last, which takes no search to tell."""
    if jobs and key(job) < key(jobs[-1]):
        insort(jobs, job, key=key)
    else:
        jobs.append(job)


def _delete_nested(table: dict[_Outer, dict[_Inner, _Value]], outer: _Outer, inner: _Inner) -> bool:
    """Deletes an entry, and its inner dictionary if that is then empty. Returns whether it was."""
    del table[outer][inner]
    if table[outer]:
        return False
    del table[outer]
    return True


class DormantJobs(dict[Job, Hashable]):
    """The unfinished jobs that hold nothing and are in no queue, with the buckets that they would join.

    They are suspended, paused or await others. Each may join a queue at a time when it cannot be refused.
    """

    def __init__(self) -> None:
        self.buckets_by_tenant = defaultdict[str, Counter[Hashable]](Counter)

    def file(self, job: Job, *, is_dormant: bool) -> None:
        buckets = self.buckets_by_tenant[job.tenant]
        if before := self.pop(job, None):
            buckets[before] -= 1
            if not buckets[before]:
                del buckets[before]
        if is_dormant and job.kind.name != "array":  # whose copies count
            self[job] = (job.submission.slice, job.class_rank, job.demand, job.sizes, *_bucket_key(job))
            buckets[self[job]] += 1


class Reservation(Struct, frozen=True):
    """A blocked job's right to start next. It starts wherever room appears first, in its place or not."""

    job: Job
    tenant: str
    since: int  # gangs with a later serial are backfill
    backfill: dict[Attempt, None]  # those of them that are active; not tracked under a ceiling
    place: Place | None  # which jobs that cannot save keep out of


class Reservations:
    def __init__(self) -> None:
        self.by_key: dict[ReservationKey, Reservation] = {}
        self.recovering: dict[Job, None] = {}  # a fault ended their last run, so they go before the holders
        self._keys: dict[Job, list[ReservationKey]] = {}

    def of(self, job: Job) -> list[Reservation]:
        return [self.by_key[key] for key in self._keys.get(job, ())]

    def has_any(self, job: Job) -> bool:
        return bool(self._keys.get(job))

    def make(self, job: Job, event: JobReserved, serial: int) -> None:
        for model in event.models or (None,):
            key, made = (event.tenant, model), Reservation(job, event.tenant, serial, {}, event.place)
            if before := self.by_key.get(key):
                self._keys[before.job].remove(key)
                if before.job.tenant == job.tenant:  # a tenant that reorders its own jobs keeps its turn
                    made = replace(before, job=job, place=event.place)
            self.by_key[key] = made
            self._keys.setdefault(job, []).append(key)

    def count_backfill(self, attempt: Attempt, times: int) -> None:
        """Counts a gang that has just been placed (1), or has just begun to leave (-1)."""
        for reservation in self.by_key.values():
            if reservation.tenant == ROOT and attempt.serial > reservation.since:
                if times > 0:
                    reservation.backfill[attempt] = None
                else:
                    del reservation.backfill[attempt]

    def drop(self, job: Job) -> None:
        for key in self._keys.pop(job, ()):
            del self.by_key[key]
