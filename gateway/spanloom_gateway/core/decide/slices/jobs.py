"""The rules of a slice's queue, and how a job is fitted to a slice that may hold only part of each node."""

from collections.abc import Hashable, Sequence

from msgspec.structs import replace

from spanloom_gateway.core.decide.booking import AtCeiling, Booking
from spanloom_gateway.core.decide.memory import LeaderMemory
from spanloom_gateway.core.decide.preemption.price import waste
from spanloom_gateway.core.decide.scheduler.loop import JobOrder, schedule
from spanloom_gateway.core.decide.transaction import Nomination, Stop, Transaction
from spanloom_gateway.core.decide.trial import Trial
from spanloom_gateway.core.decide.vetting import is_vetted, must_ask
from spanloom_gateway.core.demand import Demand, host_resources, worker_sizes
from spanloom_gateway.core.elasticity import resized, sizes_to_try
from spanloom_gateway.core.placement.search import Choice, Miss, Search, has_room
from spanloom_gateway.core.state.job import Attempt, Job
from spanloom_gateway.core.state.queue import Bucket
from spanloom_gateway.core.state.saving import cannot_save, is_safe_to_stop, saves
from spanloom_gateway.core.state.slices import Slice, as_slice
from spanloom_gateway.core.topology.federation import Federation
from spanloom_schemas.log.reasons import Eviction, JobRef

_MAX_JOBS_PER_ROUND = 64


def schedule_slices(tx: Transaction, memory: LeaderMemory) -> None:
    """Runs the scheduler on each slice in which something has changed."""
    first, jobs = len(tx.events), tx.state.jobs
    for slice_id in [key for key in memory.slices_to_fill if jobs.get(key) not in tx.handled]:
        before, slice_ = len(tx.events), as_slice(jobs[slice_id]) if slice_id in jobs else None
        policy = SlicePolicy(tx, slice_) if slice_ and slice_.is_open and slice_.queue else None
        if policy:
            schedule(tx, policy)
        # After any event it is visited again, since the record may be too full.
        if len(tx.events) == before and not (policy and (policy.awaits_save or policy.awaits_answer)):
            del memory.slices_to_fill[slice_id]
        if len(tx.events) - first >= _MAX_JOBS_PER_ROUND:
            break


class SlicePolicy:
    """Jobs go by class, priority and age. The first that is blocked may evict those behind it.

    A slice has one tenant and is charged as a whole, so floors, ceilings and fair share do not apply.
    """

    def __init__(self, tx: Transaction, slice_: Slice) -> None:
        self.awaits_save = self.awaits_answer = False
        self._tx = tx
        self._slice = slice_
        self._placed: set[Job] = set()
        self._order = JobOrder(slice_.queue.front(tx.state.accounts[slice_.job.tenant]), self._placed)
        self._skipped: set[Hashable] = set()
        self._is_making_room = False
        self._is_blocked = False

    def next_job(self) -> Job | None:
        is_done = self._is_making_room or len(self._placed) == _MAX_JOBS_PER_ROUND
        return None if is_done else self._order.first(self._is_worth_trying)

    def _is_worth_trying(self, bucket: Bucket) -> bool:
        return bucket.shape not in self._skipped

    def may_try(self, job: Job) -> bool:
        """Only a job that can be evicted again with its work kept may start past a blocked one."""
        return not self._is_blocked or (job.spec.preemptible and not cannot_save(job))

    def skip(self, job: Job) -> None:
        self._skipped.add(self._slice.queue.bucket_of[job].shape)

    def find_room(self, job: Job) -> Nomination | Miss:
        if (choice := find_room_in(self._slice, job, self._tx.search)) is None:
            return Miss("no_room")
        placement = choice.as_placement()
        footprint = self._slice.pool.footprint_of(placement, job.demand.host)
        return Nomination(Booking(placement, footprint, {}), is_claim=False)

    def make_room(self, job: Job, obstacle: Miss | AtCeiling) -> None:
        """Stops the victims, but books nothing: the job is first in line when they have gone."""
        if self._is_blocked or not (demands := demands_in(self._slice, job.demand, job.sizes)):
            return
        self._is_blocked = True
        if (victims := self._choose_victims(job, demands[-1])) is not None:
            self._is_making_room = True  # which no job behind it may take
            if victims and not self._is_vetted(job, demands[-1], victims):
                self.awaits_edges(job)
                return
            reason = Eviction("preempted", JobRef(job.id, job.spec.name), in_slice=True).reason()
            for gang in victims:
                self._tx.stop(Stop(gang, "preempted", reason), job.id)

    def admitted(self, job: Job, nomination: Nomination) -> None:
        self._placed.add(job)

    def awaits_edges(self, job: Job) -> None:
        self.awaits_answer = True

    def _is_vetted(self, job: Job, demand: Demand, victims: list[Attempt]) -> bool:
        """Whether the edges accept the job where it would run once the victims had gone."""
        tx, slice_ = self._tx, self._slice
        assert slice_.backing is not None
        if not must_ask(tx, job, slice_.backing.placement):
            return True
        with Trial(tx.state.tenancy) as trial:
            for gang in (*victims, *(gang for gang in slice_.attempts if gang.is_leaving)):
                trial.release(gang.footprint)
            found = tx.search(slice_.pool.live, demand)
        return isinstance(found, Miss) or is_vetted(tx, job, found.as_placement())

    def _may_stop_equal(self, gang: Attempt) -> bool:
        """A job of the same rank is stopped only when that loses no work, such as just after a save."""
        if not (is_safe := is_safe_to_stop(gang, self._tx.now_s)) and saves(gang.job):
            self.awaits_save = True
            self._tx.await_saves()
        return is_safe

    def _choose_victims(self, job: Job, demand: Demand) -> list[Attempt] | None:
        """Returns the cheapest of the jobs behind this one that make room for it, or None if none do."""
        slice_, state, now_s = self._slice, self._tx.state, self._tx.now_s
        behind = [
            gang
            for gang in slice_.attempts
            if gang.job.queue_key > job.queue_key
            and gang.job.spec.preemptible
            and (gang.job.rank < job.rank or self._may_stop_equal(gang))
            and not (gang.is_leaving or gang.job in self._tx.handled)
            and state.is_reachable(gang)
        ]
        going = [*behind, *(gang for gang in slice_.attempts if gang.is_leaving)]
        assert slice_.backing is not None
        if slice_.backing.gpus - slice_.busy_gpus + sum(gang.gpus for gang in going) < demand.gpus:
            return None
        with Trial(state.tenancy) as trial:
            for gang in going:
                trial.release(gang.footprint)
            if not has_room(slice_.pool.live, demand):
                return None
            victims = []
            for gang in sorted(
                behind,
                key=lambda gang: (gang.job.rank, sum(waste(state, gang, now_s)), -gang.job.number),
                reverse=True,
            ):
                trial.take(gang.footprint)
                if not has_room(slice_.pool.live, demand):
                    trial.release(gang.footprint)
                    victims.append(gang)
            return victims


def find_room_in(slice_: Slice, job: Job, search: Search) -> Choice | None:
    """Places the job on an open slice's free GPUs, at the largest size that fits."""
    found = (search(slice_.pool.live, demand) for demand in demands_in(slice_, job.demand, job.sizes))
    return next((choice for choice in found if isinstance(choice, Choice)), None)


def demands_in(slice_: Slice, demand: Demand, sizes: Sequence[int]) -> list[Demand]:
    """Returns the job at each size that the open slice could hold were it idle, largest first."""
    assert slice_.backing is not None
    slice_.pool.refresh_indexes(slice_.backing.placement, host_resources(slice_.job.spec))
    idle = slice_.pool.idle
    unrestricted = replace(demand, excluded_clusters=(), excluded_nodes=())
    excluded_nodes = tuple(node for node in demand.excluded_nodes if node[0] in idle.clusters)
    return [
        replace(shaped, excluded_clusters=demand.excluded_clusters, excluded_nodes=excluded_nodes)
        for gpus in sizes_to_try(sizes, 0, slice_.backing.gpus)
        for shaped in idle.cached(_best_shape, resized(unrestricted, gpus))
    ]


def _best_shape(idle: Federation, demand: Demand) -> list[Demand]:
    """Returns the demand in one cluster if it can be, and with the fewest workers. Empty if nothing fits."""
    sizes = [demand.gpus_per_worker]
    if demand.gpus and demand.gpus_per_worker is None:
        sizes = [*worker_sizes(demand, max(kind.gpus for kind in idle.node_types()))]
    for within in ("cluster", "region") if demand.within is None else (demand.within,):
        for size in sizes:
            if has_room(idle, shaped := replace(demand, gpus_per_worker=size, within=within)):
                return [shaped]
    return []
