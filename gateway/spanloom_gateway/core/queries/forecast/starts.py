"""Estimates when waiting jobs start, by playing the queues forward as time limits let jobs end.

The play has nodes, ceilings, turns, reservations, backfill, dependencies and the calendar. It has no
evictions, arrivals or faults.
"""

from collections import Counter
from collections.abc import Hashable, Set
from math import inf
from operator import itemgetter

from spanloom_gateway.core import effort
from spanloom_gateway.core.queries.forecast.future import NODES_PER_STEP, Future, paused_jobs
from spanloom_gateway.core.queries.forecast.lengths import limit_s
from spanloom_gateway.core.queries.forecast.lines import Line
from spanloom_gateway.core.queries.forecast.pools import Pool, Reserved
from spanloom_gateway.core.queries.forecast.turns import holders
from spanloom_gateway.core.queries.forecast.ways import Closed, Way, is_modelled, ways_of
from spanloom_gateway.core.state.accounts import Account
from spanloom_gateway.core.state.calendar import Entry
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.queue import Bucket
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.saving import cannot_save, saves
from spanloom_gateway.core.state.slices import slice_of
from spanloom_gateway.core.topology.node import Node
from spanloom_schemas.values import to_milli

_HORIZON_S = 30 * 86400
_MAX_TRIES = 40_000  # of a job or a node, after which the rest of the queue gets no estimate
_NODES_PER_TRY = 32
_NO_NODES: Set[Node] = frozenset()


def estimate_starts(state: RegionState, now_s: float) -> dict[str, float]:
    """Returns times by job id, for the waiting jobs that have an estimate. Changes nothing."""
    now_s = max(now_s, state.now_s)
    effort.spend((len(state.attempts) + sum(map(len, state.slices.by_tenant.values()))) // _NODES_PER_TRY)
    paused = paused_jobs(state, now_s)
    slices = [each for each in state.slices.all() if each.is_open and each.members]
    wait_elsewhere = bool(paused or state.jobs.dependants or any(each.queue for each in slices))
    will_change = paused or state.calendar or any(limit_s(gang.job) < inf for gang in state.attempts.values())
    if state.contact.unconfirmed or not ((state.queue or wait_elsewhere) and will_change):
        return {}
    return _Play(state, Future(state, slices, now_s)).run(is_more_to_come=wait_elsewhere)


def _share(leaf: Account, more_gpus: int) -> float:
    return (leaf.active.get("gpus", 0) + to_milli(more_gpus)) / leaf.weight


def _closed(reserved: Reserved | None, end_s: float) -> Set[Node]:
    """A place with no time to go by is closed whatever the job's limit."""
    return reserved.nodes if reserved and not end_s <= reserved.until_s < inf else _NO_NODES


class _Play:
    def __init__(self, state: RegionState, future: Future) -> None:
        self._state = state
        self._future = future
        self._ways: dict[Hashable, list[Way]] = {}
        self._holders: dict[Job, dict[Pool, Reserved]] = {job: {} for job in holders(state)}
        self._places = self._holders  # as the round before left them
        self._unexplained: set[Bucket] = set()  # they fit now, so what keeps them waiting is not in the play
        self._starts_s: dict[str, float] = {}
        self._savers_gpus = Counter[Account]()
        for gang in state.attempts.values():
            if gang.is_active and saves(gang.job) and not state.tenancy.is_protected(gang):
                self._savers_gpus[state.accounts[gang.job.tenant]] += gang.gpus

    def run(self, *, is_more_to_come: bool) -> dict[str, float]:
        """Plays until the region's queue is empty or, if jobs wait elsewhere, until nothing changes."""
        future, until_s = self._future, self._future.now_s + _HORIZON_S
        self._round(is_present=True)
        while (future.lines or is_more_to_come) and future.tries < _MAX_TRIES and future.advance(until_s):
            self._round(is_present=False)
        return self._starts_s

    def _round(self, *, is_present: bool) -> None:
        future = self._future
        future.spend(1 + len(self._state.calendar) // NODES_PER_STEP)
        for entry in self._state.calendar.values():
            if entry.tenant and entry.spec.from_s <= future.now_s < entry.spec.to_s:
                self._fill_booking(entry, is_present)
        self._fill_region(is_present)
        for host in future.changed_slices:
            if host in future.slice_lines:
                self._fill_slice(future.slice_lines[host], is_present)
        future.changed_slices.clear()

    def _fill_region(self, is_present: bool) -> None:
        future, lines = self._future, self._future.lines
        reserved: dict[Pool, Reserved] = {}
        self._places, self._holders = dict(map(self._handed_on, self._holders)), {}
        for job in self._places:
            self._try(job, reserved, is_present)
        future.spend(len(lines))
        for job in future.shares.in_turn({leaf: iter(line.window) for leaf, line in lines.items()}):
            if job not in self._places and self._try(job, reserved, is_present):
                lines[self._state.accounts[job.tenant]].widen()  # in time for this round
            elif self._holders and not any(pool.free_gpus for pool in future.pools.values()):
                break
            if future.tries >= _MAX_TRIES:
                break
        for leaf, line in list(lines.items()):
            line.drop(future.started)
            if not line.window:
                del lines[leaf]

    def _handed_on(self, holder: Job) -> tuple[Job, dict[Pool, Reserved]]:
        """Returns a holder and its place. A job that has joined its line ahead of it takes its turn."""
        line = self._future.lines.get(self._state.accounts[holder.tenant])
        first = line.window[0] if line else holder
        is_overtaken = not first.is_waiting and first.queue_key < holder.queue_key
        return (first, {}) if is_overtaken else (holder, self._holders[holder])

    def _fill_booking(self, entry: Entry, is_present: bool) -> None:
        """Its tenant's jobs go first on its nodes, whoever holds a reservation."""
        line = self._future.lines.get(self._state.accounts[entry.tenant or ""])
        for job in line.window if line else ():
            for way in self._open_ways(job):
                if way.has_gpus():
                    self._future.spend(sum(len(pool.idle_from_s) for pool in way.pools) // _NODES_PER_TRY)
                    own = entry.nodes.keys() - self._closed_by_calendar(job)
                    closed: Closed = {pool: pool.idle_from_s.keys() - own for pool in way.pools}
                    if self._start(job, way, closed, is_present, is_booked=True):
                        break

    def _fill_slice(self, line: Line, is_present: bool) -> None:
        """The first job that is blocked holds back the rest. Any that passed it would be evicted."""
        for job in line.window:
            ways = self._open_ways(job)
            if ways and not self._start(job, ways[0], dict.fromkeys(ways[0].pools, _NO_NODES), is_present):
                break
            if self._future.tries < _MAX_TRIES:
                line.widen()
        line.drop(self._future.started)

    def _try(self, job: Job, reserved: dict[Pool, Reserved], is_present: bool) -> bool:
        """Starts the job if it may, and otherwise gives it any reservation that is still to be had."""
        if not (ways := self._open_ways(job)):
            return False
        end_s = self._future.now_s + limit_s(job)
        passes = not cannot_save(job) or self._future.shares.fits_floor(job)
        booked = self._closed_by_calendar(job) if self._state.calendar else _NO_NODES
        for way in ways:
            if not way.has_gpus():
                continue
            closed = {pool: _NO_NODES if passes else _closed(reserved.get(pool), end_s) for pool in way.pools}
            if booked:
                closed = {pool: nodes | booked for pool, nodes in closed.items()}
            if self._start(job, way, closed, is_present):
                return True
            if is_present and self._state.queue.bucket_of[job] in self._unexplained:
                return False
        is_first = not any(pool in reserved for way in ways for pool in way.pools)
        if is_first and not (booked and self._is_shut_out(ways, booked)):
            self._holders[job] = self._places.get(job) or self._reserve(ways, booked)
            reserved |= self._holders[job]
        return False

    def _open_ways(self, job: Job) -> list[Way]:
        """Returns the job's ways that its tenant's floor and ceilings allow, unless it is paused."""
        self._future.spend(1)
        back_off, shares = job.retries.back_off, self._future.shares
        if job in self._future.started or (back_off and self._future.now_s < back_off.until_s):
            return []
        if not job.is_charged:
            return self._ways_of(job)
        if not (job.spec.preemptible or shares.fits_floor(job)):
            return []
        return [way for way in self._ways_of(job) if not shares.passes_ceiling(job, way.charge)]

    def _ways_of(self, job: Job) -> list[Way]:
        if (key := (job.demand, job.sizes[0], job.membership.slice)) not in self._ways:
            self._future.spend(16)
            self._ways[key] = ways_of(self._state.federation, self._future.pools, job)
        return self._ways[key]

    def _closed_by_calendar(self, job: Job) -> Set[Node]:
        state, now_s = self._state, self._future.now_s
        entries = [
            entry
            for entry in state.calendar.values()
            if now_s < entry.spec.to_s and not entry.admits(job, state.grace_s(job), now_s)
        ]
        self._future.spend(len(state.calendar) + sum(len(entry.nodes) for entry in entries) // _NODES_PER_TRY)
        return set[Node]().union(*(entry.nodes for entry in entries))

    def _is_shut_out(self, ways: list[Way], booked: Set[Node]) -> bool:
        """Whether the calendar leaves too few GPUs for the job, so that a reservation would be of no use."""
        self._future.spend(sum(len(pool.idle_from_s) for way in ways for pool in way.pools) // _NODES_PER_TRY)
        return all(
            sum(node.type.gpus for pool in way.pools for node in pool.idle_from_s.keys() - booked)
            < way.workers * way.worker_gpus
            for way in ways
        )

    def _reserve(self, ways: list[Way], booked: Set[Node]) -> dict[Pool, Reserved]:
        """Returns the place that is free first. A job that spans has all of its pools."""
        places = []
        for way in ways:
            self._future.spend(sum(len(pool.idle_from_s) for pool in way.pools) // _NODES_PER_TRY)
            place = {
                pool: pool.reserve(way.workers, way.worker_gpus, booked, way.domain_of) for pool in way.pools
            }
            places.append((max((each.until_s for each in place.values()), default=inf), place))
        others = {pool: Reserved(_NO_NODES, inf) for way in ways for pool in way.pools}
        return others | min(places, key=itemgetter(0))[1]

    def _start(
        self, job: Job, way: Way, closed: Closed, is_present: bool, *, is_booked: bool = False
    ) -> bool:
        """Starts the job, if there is room outside these nodes."""
        if way.domain_of:
            self._future.spend(sum(len(pool.idle_from_s) for pool in way.pools) // NODES_PER_STEP)
        if (kept_off := way.room(closed)) is None:
            return False
        slice_ = slice_of(job)
        bucket = (slice_.queue if slice_ else self._state.queue).bucket_of.get(job)
        if is_present and bucket:
            self._unexplained.add(bucket)
            return False
        if bucket in self._unexplained or not self._is_credible(job, is_booked):
            self._future.doubtful.add(job)
        elif job.attempt is None:
            for job_id in filter(None, (job.id, job.array_id)):  # an array starts with its first job
                self._starts_s.setdefault(job_id, self._future.now_s)
        self._future.start(job, way, kept_off)
        return True

    def _is_credible(self, job: Job, is_booked: bool) -> bool:
        pools = (pool for way in self._ways_of(job) for pool in way.pools)
        return (
            is_modelled(job)
            and job not in self._future.doubtful
            and (is_booked or all(pool.is_predictable for pool in pools))
            and not (job.is_charged and self._may_evict(job))
        )

    def _may_evict(self, job: Job) -> bool:
        """Whether richer tenants hold enough GPUs in jobs that save, which fair share soon stops."""
        gpus = job.sizes[0]
        self._future.spend(len(self._savers_gpus) // _NODES_PER_TRY)
        share = _share(self._state.accounts[job.tenant], gpus)
        richer = [held for other, held in self._savers_gpus.items() if _share(other, 0) > share]
        return 0 < gpus <= sum(richer)
