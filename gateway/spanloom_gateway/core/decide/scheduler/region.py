"""The rules of the region's queue: how each job is tried, and how much one round may do."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from spanloom_gateway.core.decide.booking import AtCeiling, FloorClaim, floor_claim
from spanloom_gateway.core.decide.memory import LeaderMemory
from spanloom_gateway.core.decide.scheduler.backfill import Backfill
from spanloom_gateway.core.decide.scheduler.nomination import (
    by_defragmenting,
    by_preempting,
    in_free_room,
    is_only_fragmented,
)
from spanloom_gateway.core.decide.scheduler.order import tiers
from spanloom_gateway.core.decide.scheduler.reservations import Reserver
from spanloom_gateway.core.decide.scheduler.searches import VictimSearches, pause_s
from spanloom_gateway.core.decide.transaction import Nomination, Transaction
from spanloom_gateway.core.placement.search import Miss
from spanloom_gateway.core.state.accounts import Account
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.vetting import program_key

# These keep a round short. The next one follows as soon as this one is in the log.
_MAX_JOBS_PER_ROUND = 64
_FOLLOWERS_PER_JOB = 4  # replicas that share one search for victims count as a quarter each
_MAX_FAILED_SEARCHES = 128  # floors and reservations are tried regardless
_DEFRAG_PAUSE_S = 60
_NO_ROOM = Miss("no_room")
_Obstacle = TypeVar("_Obstacle")


class RegionPolicy:
    """Tries each job in free room, then by preemption, then by defragmentation, and else reserves."""

    def __init__(self, tx: Transaction, memory: LeaderMemory) -> None:
        self.is_cut_short = False  # the rest of the queue is left to the next round
        self._tx = tx
        self._memory = memory
        self._reserver = Reserver(tx)
        self._holding = self._reserver.holding_leaves()
        self._tiers = tiers(tx, memory, self._holding)
        self._tier = next(self._tiers)
        self._claim: FloorClaim | None = None  # of the job being tried
        self._jobs_left = _MAX_JOBS_PER_ROUND
        self._unplaced = len(tx.state.queue)
        self._failed_searches = 0
        self._may_defragment = False
        self._only_surge = False
        self._has_evicted = False
        self._backfill: Backfill | None = None  # of the job being tried, if it could be in the way
        self._searches = VictimSearches(tx, memory)

    def next_job(self) -> Job | None:
        while self._unplaced and not self.is_cut_short:
            job = self._tier.next_job(self._reserver.untried_holders)
            if job is None:
                if (tier := next(self._tiers, None)) is None:
                    break
                self._tier = tier
            elif self._only_surge and not self._tx.spread_of(job):
                break
            else:
                return job
        self.is_cut_short |= self._only_surge
        return None

    def may_try(self, job: Job) -> bool:
        state, inside_floor = self._tx.state, self._tier.inside_floor
        self._claim = floor_claim(state, state.accounts[job.tenant], job) if inside_floor else None
        may_pin = self._claim is None and bool(state.queue.bucket_of[job].pins_for_s)
        self._backfill = None
        if may_pin or (state.calendar and state.entries_closed_to(job, self._tx.now_s)):
            self._backfill = Backfill(self._tx, self._reserver, job, is_behind_holders=may_pin)
        return self._claim is not None or (job.spec.preemptible and not inside_floor)

    def skip(self, job: Job) -> None:
        self._tier.skip(self._tx.state.queue.bucket_of[job])

    def find_room(self, job: Job) -> Nomination | Miss | AtCeiling:
        bucket = self._tx.state.queue.bucket_of[job]
        backfill, request = self._backfill, bucket.request
        if self._claim or bucket.account.has_ceiling:  # its request's answer is not its own
            return self._in_free_room(job) or (backfill and backfill.ceiling) or _NO_ROOM
        if not self._tier.may_fit(bucket):
            return _NO_ROOM
        is_known = backfill and self._memory.no_room_outside.get(request) == backfill.places()
        found = None if is_known else self._in_free_room(job)
        if isinstance(found, Miss):
            self._tier.found_no_room(request)
        elif found is None and backfill:
            if not (is_known or self._tx.events):
                self._memory.no_room_outside[request] = backfill.places()
            if self._tier.has_rivals(bucket):
                self._tier.held_back(request, backfill.exempt_leaves(request))
        return found or _NO_ROOM

    def _in_free_room(self, job: Job) -> Nomination | Miss | AtCeiling | None:
        return self._out_of_the_way(job, partial(in_free_room, self._tx, claim=self._claim))

    def _out_of_the_way(
        self, job: Job, find: Callable[[Job], Nomination | _Obstacle]
    ) -> Nomination | _Obstacle | None:
        return self._backfill.place(find) if self._backfill else find(job)

    def make_room(self, job: Job, obstacle: Miss | AtCeiling) -> Nomination | None:
        tx, tier, bucket = self._tx, self._tier, self._tx.state.queue.bucket_of[job]
        is_shut_out = self._backfill and self._backfill.entries and self._backfill.is_shut_out
        keys = [] if is_shut_out else self._reserver.keys_for(job, obstacle)
        is_next = self._reserver.is_next(job, keys)
        may_preempt = (is_next or bucket.account.leaves & tier.preempting) and self._may_have_victims(
            job, bucket.account
        )
        found = self._preempt(job) if may_preempt else None
        if found is None and self._claim is None:
            self._failed_searches += 1
            if self._failed_searches >= _MAX_FAILED_SEARCHES:
                tier.preempting &= self._holding
            if is_next and is_only_fragmented(tx, job):
                found = self._out_of_the_way(job, self._defragment)
        if found is None:
            self._reserver.reserve(job, keys)
        return found

    def admitted(self, job: Job, nomination: Nomination) -> None:
        tx, victims = self._tx, nomination.victims
        self._unplaced -= 1
        if victims:
            self._has_evicted = True
            self._tier.shares_changed()
        elif self._unplaced and not tx.available_gpus and job.spec.gpus and not nomination.is_claim:
            self.is_cut_short = True  # the rest would need evictions, which the next round looks for anyway
        # A gang that is moved or shrunk can be a victim again only once its new place is in the state.
        # Only a service's surge goes on, so that it takes all that it needs in one record.
        self._only_surge |= any(victim.successor for victim in victims)
        is_replica = tx.spread_of(job) is not None
        self._jobs_left -= 1 + (
            len(nomination.followers) // _FOLLOWERS_PER_JOB if is_replica else len(victims)
        )
        is_surge = is_replica and self._has_evicted and (nomination.is_claim or self._only_surge)
        self.is_cut_short |= self._jobs_left <= 0 or ((self._only_surge or tx.is_full) and not is_surge)

    def awaits_edges(self, job: Job) -> None:
        self._reserver.keep_turn(job)
        # An answer that comes before the next round then leaves the order of the queue as it was.
        self.is_cut_short |= program_key(job) not in self._tx.state.vetting.questions

    def finish(self) -> None:
        self._searches.finish(is_cut_short=self.is_cut_short)

    def _may_have_victims(self, job: Job, account: Account) -> bool:
        """Most jobs of a tenant that has the region to itself have none, which takes no search to tell."""
        state = self._tx.state
        return bool(
            len(account.gangs) < sum(state.tenancy.gangs_by_class)
            or self._claim
            or account.leaves & self._memory.outranking
            or state.reservations.has_any(job)
            or job in state.reservations.recovering
        )

    def _preempt(self, job: Job) -> Nomination | None:
        search = partial(self._out_of_the_way, job, partial(by_preempting, self._tx, claim=self._claim))
        behind = self._backfill and (self._backfill.holders, [each.spec for each in self._backfill.entries])
        return self._searches.run(job, search, fits_floor=self._claim is not None, behind=behind)

    def _defragment(self, job: Job) -> Nomination | None:
        timers, now_s = self._memory.timers, self._tx.now_s
        if not self._may_defragment:  # a pause that starts in this round spares its other holders
            timers.defrag_was_skipped = now_s < timers.defrag_paused_until_s
            self._may_defragment = not timers.defrag_was_skipped
        if self._may_defragment:
            if found := by_defragmenting(self._tx, job):
                return found
            timers.defrag_paused_until_s = now_s + _DEFRAG_PAUSE_S + pause_s(self._tx.state)
        self._tx.await_saves(timers.defrag_paused_until_s)  # a job on a timer can move just after one
        return None


def next_defrag_chance_s(state: RegionState, memory: LeaderMemory, now_s: float) -> float | None:
    """Returns when a pause that held back a search for moves ends, or else when a move stops counting."""
    timers = memory.timers
    if timers.defrag_was_skipped and now_s < timers.defrag_paused_until_s:
        return timers.defrag_paused_until_s
    return next((until_s for until_s, _ in state.attempts.recent_moves if until_s > now_s), None)
