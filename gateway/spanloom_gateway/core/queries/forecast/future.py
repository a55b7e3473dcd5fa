"""The region as a forecast imagines it: what runs, what waits, and what is due to change either."""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from heapq import heappop, heappush
from itertools import count
from math import inf

from msgspec import Struct

from spanloom_gateway.core import effort
from spanloom_gateway.core.queries.forecast.lengths import Lengths
from spanloom_gateway.core.queries.forecast.lines import Line
from spanloom_gateway.core.queries.forecast.pools import Holding, Pool
from spanloom_gateway.core.queries.forecast.turns import Shares, line_of
from spanloom_gateway.core.queries.forecast.ways import Closed, Way
from spanloom_gateway.core.state.arrays import as_array
from spanloom_gateway.core.state.calendar import Entry
from spanloom_gateway.core.state.job import Attempt, Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.resources import Amounts
from spanloom_gateway.core.state.slice_pool import gpu_masks
from spanloom_gateway.core.state.slices import Slice
from spanloom_gateway.core.topology.node import OPEN, Node

_LONGEST_PAUSE_S = 300
_TRIES_PER_STEP = 2
NODES_PER_STEP = 8  # or gangs


class _Run(Struct, eq=False):
    job: Job
    charge: Amounts
    held: dict[Pool, Holding]
    end_s: float
    finishes: bool = True  # or else it is being stopped

    @property
    def is_standing(self) -> bool:
        return self.job.membership.replica is not None or self.job.spec.kind == "slice"


def paused_jobs(state: RegionState, now_s: float) -> list[Job]:
    due = state.deadlines.due(now_s + _LONGEST_PAUSE_S)
    return [job for job in due if job.retries.back_off and job.attempt is None and job.kind.can_queue]


class Future:
    def __init__(self, state: RegionState, slices: list[Slice], now_s: float) -> None:
        self._state = state
        self.now_s = now_s
        self.tries = 0  # of a job or a node
        self.shares = Shares(state)
        self._lengths = Lengths(state)
        self.pools: dict[tuple[str, str], Pool] = defaultdict(Pool)
        self.lines = {leaf: Line(line_of(state.queue, leaf)) for leaf in state.queue.by_leaf}
        self.slice_lines: dict[Job, Line] = {}
        self.changed_slices: dict[Job, None] = {}
        self.started: set[Job] = set()
        self.doubtful: set[Job] = set()  # their starts are not credible, nor are their dependants'
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._serials = count()
        self._runs: dict[_Run, None] = {}
        self._finished = Counter[Job]()  # of an array's copies
        self._met = Counter[Job]()  # of a job's dependencies
        self._left_s: dict[Job, float] = {}  # of the runs that the calendar has stopped
        self._set_up_region()
        for slice_ in slices:
            self._set_up_slice(slice_)
        for job in paused_jobs(state, now_s):
            self._at(job.due_s() or 0, partial(self._resume, job))
        for entry in state.calendar.values():
            self._at(entry.spec.from_s, partial(self._clear, entry))
            for time_s in (min(entry.lends_from_s, entry.spec.to_s), entry.spec.to_s):
                self._at(time_s, lambda: None)  # a round is all that these need

    def advance(self, until_s: float) -> bool:
        """Goes on to the next change, and returns whether there is one by then."""
        if not self._agenda or self._agenda[0][0] > until_s:
            return False
        self.now_s = self._agenda[0][0]
        while self._agenda and self._agenda[0][0] == self.now_s:
            heappop(self._agenda)[2]()
        return True

    def start(self, job: Job, way: Way, closed: Closed) -> None:
        held, workers = {}, way.workers
        for pool, nodes in closed.items():
            held[pool] = pool.take(workers, way.worker_gpus, nodes)
            workers -= sum([gpus for _, gpus in held[pool]]) // way.worker_gpus
            self.spend(len(held[pool]))
        self.started.add(job)
        self.shares.charge(job, way.charge)
        length_s = self._left_s.get(job) or self._lengths.expected_s(job)
        self._hold(_Run(job, way.charge, held, self.now_s + length_s))

    def _set_up_region(self) -> None:
        state = self._state
        effort.spend((state.federation.built_nodes + len(state.attempts) * 4) // NODES_PER_STEP)
        sound = {
            node: node.availability_if_idle()[1]
            for name, cluster in state.clusters.items()
            for node in (cluster.nodes.values() if name not in state.silent else ())
            if node.leaf and (node.condition == OPEN or node.in_maintenance)
        }
        gangs = [gang for gang in state.attempts.values() if gang.job.is_charged]
        self._fill(sound, gangs, lambda node: self.pools[node.cluster, node.type.profile.model])

    def _set_up_slice(self, slice_: Slice) -> None:
        state, job = self._state, slice_.job
        assert slice_.backing is not None
        effort.spend(1 + slice_.backing.gpus // NODES_PER_STEP)
        masks = gpu_masks(slice_.backing.placement)
        own = {state.clusters[cluster].nodes[name]: gpus for (cluster, name), gpus in masks.items()}
        self._fill(own, list(slice_.attempts), lambda _: self.pools[job.id, ""])
        self.slice_lines[job] = Line(line_of(slice_.queue, state.accounts[job.tenant]))
        self.changed_slices[job] = None

    def _fill(self, left: dict[Node, int], gangs: list[Attempt], pool_of: Callable[[Node], Pool]) -> None:
        """Gives each gang its part of these masks of GPUs, and puts the rest in the pools."""
        ends_s = {gang: self._lengths.end_s(gang, self.now_s) for gang in gangs}
        # The latest first, so that a claim has its GPUs and not the gang that is leaving them.
        for gang in sorted(ends_s, key=ends_s.__getitem__, reverse=True):
            held: dict[Pool, Holding] = defaultdict(list)
            for cluster, part in gang.footprint.nodes.items():
                nodes = self._state.clusters[cluster].nodes  # a slice's jobs are on copies of them
                for copy, gpus in part:
                    if own := left.get(node := nodes[copy.name], 0) & gpus:
                        left[node] ^= own
                        held[pool_of(node)].append((node, own.bit_count()))
            charge = gang.charge if gang.is_active else {}
            self._hold(_Run(gang.job, charge, held, ends_s[gang], finishes=not gang.is_leaving))
        for node, gpus in left.items():
            pool_of(node).add(node, gpus.bit_count())

    def _at(self, time_s: float, action: Callable[[], None]) -> None:
        if time_s < inf:
            heappush(self._agenda, (max(time_s, self.now_s), next(self._serials), action))

    def spend(self, tries: int) -> None:
        effort.spend((self.tries + tries) // _TRIES_PER_STEP - self.tries // _TRIES_PER_STEP)
        self.tries += tries

    def _hold(self, run: _Run) -> None:
        self._runs[run] = None
        self._at(run.end_s, partial(self._end, run))
        for pool, holding in run.held.items():
            pool.hold(holding, run.end_s, is_standing=run.is_standing)

    def _release(self, run: _Run) -> None:
        del self._runs[run]
        if run.charge:  # an aborted gang has none, and may outlive its tenant
            self.shares.charge(run.job, run.charge, -1)
        for pool, holding in run.held.items():
            pool.release(holding, run.end_s, is_standing=run.is_standing)
        if run.finishes:
            self.slice_lines.pop(run.job, None)
        if host := run.job.membership.slice:
            self.changed_slices[host] = None

    def _end(self, run: _Run) -> None:
        if run in self._runs:
            self._release(run)
            if run.finishes and self._state.jobs.dependants:
                self._succeed(run.job)

    def _succeed(self, job: Job) -> None:
        """Frees the jobs for which this one, or the array that it completes, is the last to wait for."""
        whole, dependants = job.membership.array, self._state.jobs.dependants.get(job.id, {})
        self.spend(len(dependants))
        if job in self.doubtful:
            self.doubtful.update(filter(None, (whole, *dependants)))
        if whole and (array := as_array(whole)):
            self._finished[whole] += 1
            if self._finished[whole] == len(array.members) and not array.unsuccessful:
                self._succeed(whole)
        for dependant in dependants:
            assert dependant.dependencies is not None
            self._met[dependant] += 1
            if self._met[dependant] == len(dependant.dependencies.awaited):
                freed = dependant.kind.members if as_array(dependant) else (dependant,)
                self.doubtful.update(freed if dependant in self.doubtful else ())
                for each in freed:
                    self._join(each)

    def _resume(self, job: Job) -> None:
        if not job.is_waiting:  # or else it only keeps off some nodes, and is in line already
            self._join(job)

    def _clear(self, entry: Entry) -> None:
        """Sends other tenants' jobs off an entry's nodes, and back into line with what they have left."""
        self.spend(len(self._runs) // NODES_PER_STEP)
        for run in list(self._runs) if self.now_s < entry.lends_from_s else ():
            job, nodes = run.job, (node for holding in run.held.values() for node, _ in holding)
            if job.is_charged and job.tenant != entry.tenant and not entry.nodes.keys().isdisjoint(nodes):
                self._release(run)
                if run.finishes:
                    self._left_s[job] = run.end_s - self.now_s
                    self.started.discard(job)
                    self._join(job)

    def _join(self, job: Job) -> None:
        self.spend(1)
        host, leaf = job.membership.slice, self._state.accounts[job.tenant]
        if job.suspended:
            return
        if host is None:
            (self.lines.get(leaf) or self.lines.setdefault(leaf, Line(iter(())))).join(job)
        elif host in self.slice_lines:
            self.slice_lines[host].join(job)
            self.changed_slices[host] = None
