"""When a search for victims that has failed is worth making again."""

from collections.abc import Callable

from spanloom_gateway.core.decide.memory import FailedSearch, LeaderMemory
from spanloom_gateway.core.decide.preemption.candidates import overdue_at_s
from spanloom_gateway.core.decide.preemption.fair_share import next_min_run_end_s
from spanloom_gateway.core.decide.preemption.price import NODE_GPUS
from spanloom_gateway.core.decide.transaction import Nomination, Transaction
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.queue import Bucket
from spanloom_gateway.core.state.region import RegionState

_FEW_GANGS, _PAUSE_PER_GANG_S, _MAX_PAUSE_S = 64, 0.25, 180
_MANY_GPUS = 64


def pause_s(state: RegionState) -> float:
    """Returns how long a fruitless search for optional stops is not repeated, since each reads many gangs."""
    gangs = len(state.attempts)
    return min(gangs * _PAUSE_PER_GANG_S, _MAX_PAUSE_S) if gangs > _FEW_GANGS else 0


class VictimSearches:
    """One round's searches. It skips each that has only just failed, or has failed and would fail again."""

    def __init__(self, tx: Transaction, memory: LeaderMemory) -> None:
        self._tx = tx
        self._memory = memory
        self._failures: dict[tuple[Bucket, bool], FailedSearch] = {}

    def run(
        self, job: Job, search: Callable[[], Nomination | None], *, fits_floor: bool, behind: object
    ) -> Nomination | None:
        """`behind` stands for the reservations that the job must keep clear of."""
        tx, state = self._tx, self._tx.state
        bucket = state.queue.bucket_of[job]
        failed = self._memory.no_victims.get((bucket, fits_floor))
        if failed and self._is_paused(job, failed):
            if failed.version != state.version:
                tx.wake_at(failed.paused_until_s)
        elif (inputs := (self._inputs(bucket, job), behind)) and not (failed and self._holds(failed, inputs)):
            events, found = len(tx.events), search()
            if found or len(tx.events) > events:  # a holder's place was chosen, which a later search must see
                return found
            is_owed = fits_floor or state.tenancy.runs_class_below(job.class_rank)
            is_owed = is_owed or any(rank < job.rank for rank in bucket.account.gangs_by_rank)
            until_s, postponed = tx.now_s + (0 if is_owed else pause_s(state)), tx.postponed.get(job.id)
            pays_at_s = postponed.pays_at_s if postponed else None
            failed = FailedSearch(inputs, state.version, state.reports, tx.available_gpus, until_s, pays_at_s)
        assert failed is not None
        self._failures[bucket, fits_floor] = failed
        if failed.pays_at_s is not None:
            tx.wake_at(max(failed.pays_at_s, failed.paused_until_s))
            tx.await_saves(failed.paused_until_s)
        if state.reservations.has_any(job):
            tx.wake_at(overdue_at_s(state, job))
        return None

    def _is_paused(self, job: Job, failed: FailedSearch) -> bool:
        """A wide job looks again as soon as much has come free, or another wide job would take that first."""
        gained = self._tx.available_gpus - failed.available_gpus
        return self._tx.now_s < failed.paused_until_s and gained < max(job.sizes[0] // 8, _MANY_GPUS)

    def _holds(self, failed: FailedSearch, inputs: object) -> bool:
        tx = self._tx
        is_early = failed.pays_at_s is None or (
            tx.now_s < failed.pays_at_s and tx.state.reports == failed.reports
        )
        return is_early and not tx.handled and inputs == failed.inputs

    def _inputs(self, bucket: Bucket, job: Job) -> object:
        """Returns all that the answer depends on, but for the time and the checkpoints."""
        state, now_s = self._tx.state, self._tx.now_s
        starts_s, followers = state.attempts.recent_starts_s, NODE_GPUS // (job.spec.gpus or NODE_GPUS)
        return (
            (
                state.capacity_version,
                state.attempts.placements,
                len(starts_s),
                starts_s[-1:],
                len(self._tx.handled),
            ),
            (
                next_min_run_end_s(state, now_s),
                now_s >= overdue_at_s(state, job),
                min(len(bucket.jobs), followers),
            ),
            (job, job.id in state.jobs.preempted_peers, [held.since for held in state.reservations.of(job)]),
        )

    def finish(self, *, is_cut_short: bool) -> None:
        """Remembers the searches that failed, and forgets those that a whole round no longer makes."""
        earlier, now_s = self._memory.no_victims.items(), self._tx.now_s
        kept = {key: failed for key, failed in earlier if is_cut_short or now_s < failed.paused_until_s}
        self._memory.no_victims = kept | self._failures
