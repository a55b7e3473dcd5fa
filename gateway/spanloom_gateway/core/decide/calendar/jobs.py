"""Starts a tenant's jobs on the nodes that the calendar gives it, ahead of the region's queue."""

from spanloom_gateway.core.decide.booking import AtCeiling, floor_claim
from spanloom_gateway.core.decide.calendar.planning import gangs_on, names_of
from spanloom_gateway.core.decide.memory import LeaderMemory
from spanloom_gateway.core.decide.preemption.candidates import Candidates, Right, preemptor_of
from spanloom_gateway.core.decide.preemption.eviction import make_room
from spanloom_gateway.core.decide.scheduler.loop import JobOrder, schedule
from spanloom_gateway.core.decide.scheduler.nomination import in_free_room, is_inside_floor
from spanloom_gateway.core.decide.transaction import Nomination, Transaction
from spanloom_gateway.core.elasticity import resized, sizes_to_try
from spanloom_gateway.core.placement.search import Miss, find_placement
from spanloom_gateway.core.state.calendar import Entry, NodeNames
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.queue import Bucket
from spanloom_gateway.core.state.region import RegionState

_MAX_JOBS_PER_ROUND = 64


def schedule_entries(tx: Transaction, memory: LeaderMemory) -> None:
    state = tx.state
    for tenant in dict.fromkeys(entry.tenant for entry in state.calendar.values() if entry.has_begun):
        if tenant and state.accounts[tenant] in state.queue.by_leaf:
            schedule(tx, EntryPolicy(tx, memory, tenant))


class EntryPolicy:
    """One tenant's jobs, in their order. Each takes free room on its nodes, or else takes back what is lent.

    A job that finds none there still has its turn in the region.
    """

    def __init__(self, tx: Transaction, memory: LeaderMemory, tenant: str) -> None:
        self._tx = tx
        self._memory = memory
        self._account = tx.state.accounts[tenant]
        self._entries = list(tx.state.calendar.active_for(tenant))
        self._order = JobOrder(tx.state.queue.front(self._account), tx.handled)
        self._skipped: set[Bucket] = set()
        self._jobs_left = _MAX_JOBS_PER_ROUND
        self._hidden: dict[tuple[Entry, ...], NodeNames] = {}  # by the entries that are closed to a job

    def next_job(self) -> Job | None:
        if self._jobs_left <= 0 or self._tx.is_full:
            return None
        return self._order.first(lambda each: each not in self._skipped and each not in self._memory.no_room)

    def may_try(self, job: Job) -> bool:
        return job.spec.preemptible or floor_claim(self._tx.state, self._account, job) is not None

    def find_room(self, job: Job) -> Nomination | Miss | AtCeiling:
        claim = None if job.spec.preemptible else floor_claim(self._tx.state, self._account, job)
        with self._tx.avoiding(self._elsewhere(job)):
            return in_free_room(self._tx, job, claim)

    def make_room(self, job: Job, obstacle: Miss | AtCeiling) -> Nomination | None:
        tx, state = self._tx, self._tx.state
        gangs = gangs_on(state, (node for entry in self._entries for node in entry.nodes))
        borrowers = {gang for gang in gangs if gang.job.tenant != job.tenant}
        with tx.avoiding(self._elsewhere(job)):
            for gpus in sizes_to_try(job.sizes, 0, sum(entry.gpus for entry in self._entries)):
                demand = resized(job.demand, gpus)
                if preemptor := preemptor_of(state, job, demand, False, tx.now_s):
                    candidates = Candidates(
                        state, preemptor, tx.now_s, tx.handled, (Right.OWED,), (), borrowers
                    )
                    found = make_room(tx, candidates, demand) if candidates else None
                    if found and (job.spec.preemptible or is_inside_floor(state, job, found)):
                        return found
        if not (tx.events or tx.handled) and (bucket := state.queue.bucket_of.get(job)):
            self._memory.no_room.add(bucket)
        return None

    def admitted(self, job: Job, nomination: Nomination) -> None:
        self._jobs_left -= 1 + len(nomination.victims)
        if any(victim.successor for victim in nomination.victims):  # it is not yet in the index of gangs
            self._jobs_left = 0

    def awaits_edges(self, job: Job) -> None:
        self._tx.handled.add(job)  # or the region's queue would ask the edges again
        self._jobs_left = 0

    def skip(self, job: Job) -> None:
        self._skipped.add(self._tx.state.queue.bucket_of[job])

    def _elsewhere(self, job: Job) -> NodeNames:
        """Returns every node but the tenant's, and those of them that a later entry closes to the job."""
        state = self._tx.state
        if (closed := tuple(state.entries_closed_to(job, self._tx.now_s))) not in self._hidden:
            own = {node for entry in self._entries for node in entry.nodes}
            own.difference_update(*(entry.nodes for entry in closed))
            everywhere = (node for cluster in state.clusters.values() for node in cluster.nodes.values())
            self._hidden[closed] = names_of(node for node in everywhere if node not in own)
        return self._hidden[closed]


def try_own_nodes(state: RegionState, job: Job, now_s: float) -> Nomination | None:
    """Returns what a round would give the job on the nodes that are its tenant's for now, if it has any."""
    if not any(state.calendar.active_for(job.tenant)):
        return None
    with Transaction(state, now_s, find_placement) as tx:
        if not (policy := EntryPolicy(tx, LeaderMemory(), job.tenant)).may_try(job):
            return None
        found = policy.find_room(job)
        return found if isinstance(found, Nomination) else policy.make_room(job, found)
