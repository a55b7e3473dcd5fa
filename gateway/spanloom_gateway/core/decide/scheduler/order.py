"""The order of the region's queue: jobs that fit their floor, then by class, then by hierarchical DRF.

Sets of tenants are bit masks of leaves, so a full region costs little however many tenants wait.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import reduce
from itertools import islice
from math import inf
from operator import attrgetter, or_

from spanloom_gateway.core.decide.booking import floor_claim
from spanloom_gateway.core.decide.drf import DrfOrder, poorest_leaves
from spanloom_gateway.core.decide.memory import LeaderMemory
from spanloom_gateway.core.decide.preemption.price import NODE_GPUS
from spanloom_gateway.core.decide.scheduler.loop import JobOrder
from spanloom_gateway.core.decide.transaction import Transaction
from spanloom_gateway.core.state.accounts import Account
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.queue import Bucket, Request
from spanloom_gateway.core.state.region import RegionState

_LEAVES = attrgetter("leaves")
_RANK = attrgetter("class_rank", "priority")
_POOREST_LEAVES = 4  # for each sort of hardware, that may evict for fair share or get a reservation


class Tier:
    """The waiting jobs of one class, either inside or outside their floors.

    A job is tried if its request may still fit in free room, or if its tenant is among the `preempting`.
    """

    def __init__(
        self,
        tx: Transaction,
        memory: LeaderMemory,
        class_rank: int,
        requests: Iterable[Request],
        preempting: int,
        *,
        inside_floor: bool,
    ) -> None:
        self.inside_floor = inside_floor
        self.preempting = preempting
        self._tx = tx
        self._memory = memory
        self._class_rank = class_rank
        # The requests that may fit in free room, each with the tenants for which it may.
        self._open = {request: request.leaves for request in requests if request not in memory.no_room}
        self._drf = DrfOrder(tx.state.tenancy, tx.now_s, tx.state.config.policy.half_life_s)
        self._orders: dict[Account, JobOrder] = {}
        self._skipped: set[Hashable] = set()  # shapes
        self._exhausted = 0  # leaves with nothing more to try
        self._hopeful = -1
        self._counted: int | None = None  # the GPUs available when `_open_leaves` was worked out
        self._open_leaves = 0

    def next_job(self, holders: Callable[[], list[Job]]) -> Job | None:
        """Returns the next job. The tenant of a reservation's holder goes first, and then DRF decides."""
        while competing := self._competing():
            if not competing & (competing - 1):
                leaf = self._tx.state.tenancy.leaves[competing.bit_length() - 1]
            elif holder := self._first_holder(holders(), competing):
                leaf = holder
                self._drf.reset()
            else:
                leaf = self._drf.next(competing, self._saturated)
            if leaf not in self._orders:
                buckets = self._tx.state.queue.front(leaf)
                in_class = [bucket for bucket in buckets if bucket.class_rank == self._class_rank]
                self._orders[leaf] = JobOrder(in_class, self._tx.handled)
            if job := self._orders[leaf].first(self._is_worth_trying):
                return job
            self._exhausted |= leaf.leaves
        return None

    def skip(self, bucket: Bucket) -> None:
        self._skipped.add(bucket.shape)

    def found_no_room(self, request: Request) -> None:
        self._open.pop(request, None)
        self._counted = None
        if not self._tx.events:  # or it may be only this round's own placements that leave none
            self._memory.no_room.add(request)
            self._memory.has_missed.add(request)

    def has_rivals(self, bucket: Bucket) -> bool:
        """Whether the bucket's request is still open to other tenants."""
        return bool(self._open.get(bucket.request, 0) & ~bucket.account.leaves)

    def held_back(self, request: Request, exempt_leaves: int) -> None:
        """Closes a request that a reservation keeps from free room, to all but these tenants."""
        self._open[request] &= exempt_leaves
        self._counted = None

    def may_fit(self, bucket: Bucket) -> bool:
        """Whether to search. A new request gets one search whatever the counts say, to build its index."""
        if (leaves := self._open.get(bucket.request)) is None:
            return bucket.request not in self._memory.has_missed
        return bool(leaves & bucket.account.leaves)

    def shares_changed(self) -> None:
        self._drf.reset()

    def _is_worth_trying(self, bucket: Bucket) -> bool:
        hopeful = self.preempting | self._open.get(bucket.request, 0)
        return bool(bucket.account.leaves & hopeful) and bucket.shape not in self._skipped

    def _competing(self) -> int:
        if (available := self._tx.available_gpus) != self._counted:
            self._open = {each: leaves for each, leaves in self._open.items() if each.sizes[0] <= available}
            self._counted, self._open_leaves = available, reduce(or_, self._open.values(), 0)
        hopeful = self.preempting | self._open_leaves
        if hopeful != self._hopeful:
            self._hopeful = hopeful
            self._drf.reset()
        return hopeful & ~self._exhausted

    def _first_holder(self, holders: list[Job], competing: int) -> Account | None:
        for job in holders:
            bucket = self._tx.state.queue.bucket_of[job]
            is_here = bucket.class_rank == self._class_rank and bucket.shape not in self._skipped
            if is_here and bucket.account.leaves & competing:
                return bucket.account
        return None

    def _saturated(self) -> frozenset[str]:
        """Returns the resources that are used up, and that no job which may still fit has need of."""
        if not self._open_leaves:
            return frozenset()
        tenancy = self._tx.state.tenancy
        full = {key for key in tenancy.units if tenancy.root.active.get(key, 0) >= tenancy.capacity[key]}
        return frozenset(full.difference(*(each.resources for each, leaves in self._open.items() if leaves)))


def tiers(tx: Transaction, memory: LeaderMemory, holding: int) -> Iterator[Tier]:
    """Yields the tiers in order. `holding` has the tenants with a reservation, which may always preempt."""
    state = tx.state
    _assess_leaves(tx, memory)
    tx.claiming_floor = memory.claiming_floor
    classes = sorted(state.queue.requests_by_class.items(), reverse=True)
    for class_rank, _ in classes if memory.claiming_floor else ():
        yield Tier(tx, memory, class_rank, (), memory.claiming_floor, inside_floor=True)
    for class_rank, requests in classes:
        preempting = reduce(or_, map(_LEAVES, requests.values()))
        entitled = memory.outranking | holding
        if preempting & ~entitled and not state.tenancy.runs_class_below(class_rank):
            preempting &= entitled | _poorest_waiting(state, requests.values())
        yield Tier(tx, memory, class_rank, requests.values(), preempting, inside_floor=False)


def _assess_leaves(tx: Transaction, memory: LeaderMemory) -> None:
    """Notes which tenants have a job that fits their floor, and which one that outranks their own gangs."""
    for leaf in memory.leaves_to_assess:
        buckets = tx.state.queue.front(leaf)
        lowest = min(leaf.gangs_by_rank, default=None)
        outranks = lowest is not None and max(map(_RANK, buckets), default=lowest) > lowest
        outranks |= bool(buckets and leaf.elastic_gangs)  # an elastic gang's surplus goes to its equals too
        claims = bool(leaf.floor) and any(_fits_floor(tx, bucket) for bucket in buckets)
        memory.outranking = memory.outranking & ~leaf.leaves | leaf.leaves * outranks
        memory.claiming_floor = memory.claiming_floor & ~leaf.leaves | leaf.leaves * claims
    memory.leaves_to_assess.clear()


def _fits_floor(tx: Transaction, bucket: Bucket) -> bool:
    with tx.containing(bucket.jobs[0]):
        return floor_claim(tx.state, bucket.account, bucket.jobs[0]) is not None
    return True  # so that its turn comes, and its equals fail too


def _poorest_waiting(state: RegionState, requests: Iterable[Request]) -> int:
    """Returns the few tenants with the least share, among those that wait for each sort of hardware."""
    by_hardware: dict[object, int] = defaultdict(int)
    for request in requests:
        # A stop for part of a node may take days to pay, and must not hold up those for larger jobs.
        size = min(request.sizes[0], NODE_GPUS).bit_length()
        by_hardware[request.demand.vendor, request.demand.models, size] |= request.leaves
    found = 0
    for waiting in set(by_hardware.values()):
        if not waiting & (waiting - 1):
            found |= waiting * _may_take_more(state, state.tenancy.leaves[waiting.bit_length() - 1])
            continue
        poorest = poorest_leaves(state.tenancy, state.tenancy.root, waiting)
        hopeful = (leaf for leaf in poorest if _may_take_more(state, leaf))
        found |= sum(leaf.leaves for leaf in islice(hopeful, _POOREST_LEAVES))
    return found


def _may_take_more(state: RegionState, leaf: Account) -> bool:
    """Tests only the tenant's own ceiling: under one that it shares, it could take from its relatives."""
    room = leaf.ceiling.get("gpus", inf) - leaf.active.get("gpus", 0)
    buckets = state.queue.front(leaf)
    return any(bucket.preemptible and bucket.request.sizes[0] * 1000 <= room for bucket in buckets)
