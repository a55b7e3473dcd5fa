"""Estimates when waiting jobs start, by playing the queue forward as time limits let jobs end.

The play has nodes, ceilings, turns, reservations and backfill. It has no evictions, arrivals or faults.
"""

from collections import Counter, defaultdict
from collections.abc import Set
from heapq import heappop, heappush
from itertools import count, islice
from math import inf
from operator import itemgetter

from msgspec import Struct

from spanloom_gateway.core import effort
from spanloom_gateway.core.decide.booking import min_charges
from spanloom_gateway.core.elasticity import resized
from spanloom_gateway.core.placement.options import options_for
from spanloom_gateway.core.queries.forecast.lengths import Lengths, limit_s
from spanloom_gateway.core.queries.forecast.pools import Holding, Pool, Reserved
from spanloom_gateway.core.queries.forecast.turns import Shares, holders, line_of
from spanloom_gateway.core.state.accounts import Account
from spanloom_gateway.core.state.job import Attempt, Job
from spanloom_gateway.core.state.queue import Bucket, Request
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.resources import Amounts
from spanloom_gateway.core.state.saving import cannot_save, saves
from spanloom_gateway.core.topology.node import OPEN, Node
from spanloom_schemas.values import to_milli

_HORIZON_S = 30 * 86400
_MAX_TRIES = 40_000  # of a job or a node, after which the rest of the queue gets no estimate
_TRIES_PER_STEP = 2
_NODES_PER_STEP = 8  # or gangs
_NODES_PER_TRY = 32
_NO_NODES: Set[Node] = frozenset()
_WINDOW = 64  # how many of a tenant's jobs are tried at each moment


class _Way(Struct, frozen=True):
    """One way to run a request: in one pool or, if it spans, in several."""

    pools: list[Pool]
    workers: int
    worker_gpus: int
    charge: Amounts


def estimate_starts(state: RegionState, now_s: float) -> dict[str, float]:
    """Returns times by job id, for the waiting jobs that have an estimate. Changes nothing."""
    if not state.queue or state.contact.unconfirmed:
        return {}
    now_s = max(now_s, state.now_s)
    effort.spend(len(state.attempts) // _NODES_PER_TRY)
    gangs = [gang for gang in state.attempts.values() if gang.job.is_charged]
    return _Play(state, gangs, now_s).run() if any(limit_s(gang.job) < inf for gang in gangs) else {}


def _share(leaf: Account, more_gpus: int) -> float:
    return (leaf.active.get("gpus", 0) + to_milli(more_gpus)) / leaf.weight


def _closed(reserved: Reserved | None, end_s: float) -> Set[Node]:
    """A place with no time to go by is closed whatever the job's limit."""
    return reserved.nodes if reserved and not end_s <= reserved.until_s < inf else _NO_NODES


def _is_modelled(job: Job) -> bool:
    """Whether counting nodes' free GPUs can tell when the job fits."""
    demand = job.demand
    is_bound = demand.within not in (None, "cluster", "region") or demand.groups_within
    return not (is_bound or demand.sets or demand.sole_tenant or job.retries.back_off)


class _Play:
    def __init__(self, state: RegionState, gangs: list[Attempt], now_s: float) -> None:
        self._state = state
        self._began_s = self._now_s = now_s
        self._tries = 0
        self._shares = Shares(state)
        self._pools: dict[tuple[str, str], Pool] = defaultdict(Pool)
        self._ways: dict[Request, list[_Way]] = {}
        self._ends: list[tuple[float, int, Job, Amounts, dict[Pool, Holding]]] = []
        self._serials = count()
        self._lines = {leaf: line_of(state, leaf) for leaf in state.queue.by_leaf}
        self._windows = {leaf: list(islice(line, _WINDOW)) for leaf, line in self._lines.items()}
        self._holders: dict[Job, dict[Pool, Reserved]] = {job: {} for job in holders(state)}
        self._places = self._holders  # as the round before left them
        self._started: set[Job] = set()
        self._unexplained: set[Bucket] = set()  # they fit now, so what keeps them waiting is not in the play
        self._savers_gpus = Counter[Account]()
        self._starts_s: dict[str, float] = {}
        self._lengths = Lengths(state)
        self._set_up({gang: self._lengths.end_s(gang, now_s) for gang in gangs})
        self._note_calendar()

    def _set_up(self, ends_s: dict[Attempt, float]) -> None:
        state = self._state
        effort.spend((state.federation.built_nodes + len(ends_s) * 4) // _NODES_PER_STEP)
        left: dict[Node, int] = {}  # a mask of each node's sound GPUs that no gang has been found on
        for name, cluster in state.clusters.items():
            for node in cluster.nodes.values() if name not in state.silent else ():
                if node.leaf and node.condition == OPEN:
                    left[node] = node.availability_if_idle()[1]
        # The latest first, so that a claim has its GPUs and not the gang that is leaving them.
        for gang in sorted(ends_s, key=ends_s.__getitem__, reverse=True):
            held: dict[Pool, Holding] = defaultdict(list)
            for cluster_name, part in gang.footprint.nodes.items():
                for node, gpus in part:
                    if own := left.get(node, 0) & gpus:
                        left[node] ^= own
                        held[self._pools[cluster_name, gang.placement.model]].append((node, own.bit_count()))
            self._hold(gang.job, gang.charge if gang.is_active else {}, held, ends_s[gang])
            if gang.is_active and saves(gang.job) and not state.tenancy.is_protected(gang):
                self._savers_gpus[state.accounts[gang.job.tenant]] += gang.gpus
        for node, gpus in left.items():
            self._pools[node.cluster, node.type.profile.model].add(node, gpus.bit_count())

    def _note_calendar(self) -> None:
        for entry in self._state.calendar.values():
            self._spend(len(entry.nodes) // _NODES_PER_STEP)
            for node in entry.nodes:
                pool = self._pools[node.cluster, node.type.profile.model]
                pool.changes_s = min(
                    pool.changes_s, entry.spec.to_s if entry.has_begun else entry.spec.from_s
                )

    def _hold(self, job: Job, charge: Amounts, held: dict[Pool, Holding], end_s: float) -> None:
        if end_s < inf:
            heappush(self._ends, (end_s, next(self._serials), job, charge, held))
        is_standing = job.membership.replica is not None or job.spec.kind == "slice"
        for pool, holding in held.items():
            pool.hold(holding, end_s, is_standing=is_standing)

    def run(self) -> dict[str, float]:
        self._round(is_present=True)
        while self._windows and self._ends and self._tries < _MAX_TRIES:
            self._now_s = self._ends[0][0]
            if self._now_s > self._began_s + _HORIZON_S:
                break
            while self._ends and self._ends[0][0] == self._now_s:
                _, _, job, charge, held = heappop(self._ends)
                self._shares.charge(job, charge, -1)
                for pool, holding in held.items():
                    pool.release(holding)
            self._round()
        return self._starts_s

    def _spend(self, tries: int) -> None:
        effort.spend((self._tries + tries) // _TRIES_PER_STEP - self._tries // _TRIES_PER_STEP)
        self._tries += tries

    def _round(self, *, is_present: bool = False) -> None:
        reserved: dict[Pool, Reserved] = {}
        self._places, self._holders = self._holders, {}
        for job in self._places:
            self._try(job, reserved, is_present)
        self._spend(len(self._windows))
        lines = {leaf: iter(window) for leaf, window in self._windows.items()}
        for job in self._shares.in_turn(lines):
            if job not in self._places and self._try(job, reserved, is_present):
                leaf = self._state.accounts[job.tenant]
                self._windows[leaf] += islice(self._lines[leaf], 1)  # in time for this round
            elif self._holders and not any(pool.free_gpus for pool in self._pools.values()):
                break
            if self._tries >= _MAX_TRIES:
                break
        self._close_windows()

    def _close_windows(self) -> None:
        for leaf, window in list(self._windows.items()):
            window[:] = [job for job in window if job not in self._started]
            window += islice(self._lines[leaf], max(_WINDOW - len(window), 0))
            if not window:
                del self._windows[leaf]

    def _try(self, job: Job, reserved: dict[Pool, Reserved], is_present: bool) -> bool:
        """Starts the job if it may, and otherwise gives it any reservation that is still to be had."""
        self._spend(1)
        if job in self._started:  # as a holder, before its window reached it
            return False
        request, shares = self._state.queue.bucket_of[job].request, self._shares
        in_floor = shares.fits_floor(job)
        ways = [way for way in self._ways_of(request) if not shares.passes_ceiling(job, way.charge)]
        if not (ways and (job.spec.preemptible or in_floor)):
            return False
        end_s, passes = self._now_s + limit_s(job), in_floor or not cannot_save(job)
        for way in ways:
            if sum([pool.free_gpus for pool in way.pools]) < way.workers * way.worker_gpus:
                continue
            closed = {pool: _NO_NODES if passes else _closed(reserved.get(pool), end_s) for pool in way.pools}
            if self._state.calendar:
                closed = {pool: nodes | self._closed_by_calendar(job) for pool, nodes in closed.items()}
            if sum([pool.slots(way.worker_gpus, nodes) for pool, nodes in closed.items()]) >= way.workers:
                if is_present:
                    self._unexplained.add(self._state.queue.bucket_of[job])
                    return False
                self._start(job, way, closed)
                return True
        if not any(pool in reserved for way in ways for pool in way.pools):
            self._holders[job] = self._places.get(job) or self._reserve(ways)
            reserved |= self._holders[job]
        return False

    def _closed_by_calendar(self, job: Job) -> Set[Node]:
        state, now_s = self._state, self._now_s
        entries = [
            entry
            for entry in state.calendar.values()
            if now_s < entry.spec.to_s and not entry.admits(job, state.grace_s(job), now_s)
        ]
        self._spend(len(state.calendar) + sum(len(entry.nodes) for entry in entries) // _NODES_PER_TRY)
        return set[Node]().union(*(entry.nodes for entry in entries))

    def _reserve(self, ways: list[_Way]) -> dict[Pool, Reserved]:
        """Returns the place that is free first. A job that spans has all of its pools."""
        places = []
        for way in ways:
            self._spend(sum(len(pool.idle_from_s) for pool in way.pools) // _NODES_PER_TRY)
            place = {pool: pool.reserve(way.workers, way.worker_gpus) for pool in way.pools}
            places.append((max(each.until_s for each in place.values()), place))
        others = {pool: Reserved(_NO_NODES, inf) for way in ways for pool in way.pools}
        return others | min(places, key=itemgetter(0))[1]

    def _start(self, job: Job, way: _Way, closed: dict[Pool, Set[Node]]) -> None:
        if self._is_credible(job):
            self._starts_s[job.id] = self._now_s
            self._starts_s.setdefault(
                job.array_id or job.id, self._now_s
            )  # an array starts with its first job
        held, workers = {}, way.workers
        for pool, nodes in closed.items():
            held[pool] = pool.take(workers, way.worker_gpus, nodes)
            workers -= sum([gpus for _, gpus in held[pool]]) // way.worker_gpus
            self._spend(len(held[pool]))
        self._started.add(job)
        self._shares.charge(job, way.charge)
        self._hold(job, way.charge, held, self._now_s + self._lengths.expected_s(job))

    def _is_credible(self, job: Job) -> bool:
        bucket = self._state.queue.bucket_of[job]
        return (
            _is_modelled(job)
            and bucket not in self._unexplained
            and all(
                pool.is_predictable(self._now_s) for way in self._ways[bucket.request] for pool in way.pools
            )
            and not self._may_evict(bucket)
        )

    def _may_evict(self, bucket: Bucket) -> bool:
        """Whether richer tenants hold enough GPUs in jobs that save, which fair share soon stops."""
        leaf, gpus = bucket.account, bucket.request.sizes[0]
        self._spend(len(self._savers_gpus) // _NODES_PER_TRY)
        share = _share(leaf, gpus)
        return gpus <= sum([held for other, held in self._savers_gpus.items() if _share(other, 0) > share])

    def _ways_of(self, request: Request) -> list[_Way]:
        """An elastic job is taken at its least size. One with no GPUs has no way, and so no estimate."""
        if request not in self._ways:
            self._spend(16)
            federation, demand = self._state.federation, resized(request.demand, request.sizes[0])
            options, charges = federation.cached(options_for, demand), federation.cached(min_charges, demand)
            choices = [(variant, [site]) for variant in options.local for site in variant.sites]
            choices += [(variant, list(variant.sites)) for variant in options.spanning]
            self._ways[request] = [
                _Way(
                    [self._pools[site.cluster.name, variant.model] for site in sites],
                    variant.workers,
                    -(-demand.gpus // variant.workers),
                    charges[variant.model, variant.workers],
                )
                for variant, sites in choices
                if demand.gpus
            ]
        return self._ways[request]
