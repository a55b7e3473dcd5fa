"""Tries the waiting jobs in order: floors first, then by class, then by hierarchical DRF."""

from functools import reduce
from operator import or_

from spanloom_gateway.core.booking import AtCeiling
from spanloom_gateway.core.fairness.queue import Line
from spanloom_gateway.core.job import Job
from spanloom_gateway.core.placement.search import Miss
from spanloom_gateway.core.preemption.fair_share import next_ripe_s
from spanloom_gateway.core.scheduling.board import Board, Start
from spanloom_gateway.core.scheduling.insisting import neediest_leaves, reassess_unsettled_leaves
from spanloom_gateway.core.scheduling.reserving import Reserving
from spanloom_gateway.core.scheduling.starting import (
    FloorClaim,
    by_defragmenting,
    by_evicting,
    floor_claim,
    in_free_room,
    is_only_fragmented,
)
from spanloom_gateway.core.scheduling.tier import Tier
from spanloom_gateway.core.state import RegionState

# These keep a round short. The next one follows as soon as this one is in the log.
_MAX_JOBS_PER_ROUND = 64
_FOLLOWERS_PER_JOB = 4  # that cost as much, having no search for victims of their own
_MAX_FRUITLESS_SEARCHES = 128  # floors and reservations are tried regardless
_NO_ROOM = Miss("no_room")


def try_waiting_jobs(board: Board) -> bool:
    """False if it stopped early, and left the rest to the next round."""
    reassess_unsettled_leaves(board.state)
    return _Walk(board).try_all()


def _moment(state: RegionState, now_s: float) -> object:
    """It changes when room may have come free, or a gang has been placed, has started or has ripened."""
    starts_s = state.recent_starts_s
    return (state.easings, state.placements, len(starts_s), starts_s[-1:], next_ripe_s(state, now_s))


def _standing_of(state: RegionState, job: Job) -> tuple[object, ...]:
    return (job, job.id in state.took_a_turn, [each.since for each in state.reservations.of(job)])


class _Walk:
    def __init__(self, board: Board) -> None:
        self._board = board
        self._reserving = Reserving(board)
        self._moment = _moment(board.state, board.now_s)
        self._fruitless = 0
        self._may_move = False
        self._holding = 0  # a mask of leaves
        for job in (
            *(each.job for each in board.state.reservations.by_place.values()),
            *board.state.recovering,
        ):
            self._holding |= board.state.accounts[job.tenant].leaves
        self._jobs_left = _MAX_JOBS_PER_ROUND
        self._only_replicas = False

    def try_all(self) -> bool:
        board, tenancy = self._board, self._board.state.tenancy
        classes = sorted(board.state.queue.needs_by_class.items(), reverse=True)
        for class_rank, _ in classes if tenancy.claiming_floor else ():
            if not self._walk(Tier(board, class_rank, [], tenancy.claiming_floor), inside_floor=True):
                return False
        for class_rank, needs in classes:
            waiting = reduce(or_, (need.leaves for need in needs.values()))
            insistent = waiting
            if not tenancy.runs_class_below(class_rank):
                insistent = tenancy.outranking | self._holding | neediest_leaves(board.state, needs.values())
            if not self._walk(
                Tier(board, class_rank, list(needs.values()), insistent & waiting), inside_floor=False
            ):
                return False
        return not self._only_replicas

    def _walk(self, tier: Tier, *, inside_floor: bool) -> bool:
        board = self._board
        while turn := tier.next(self._reserving.next_for_a_model()):
            line, job = turn
            if self._only_replicas and job.as_replica is None:
                return False
            start = self._try(tier, line, job, inside_floor)
            if start is None:
                tier.close(line)
                continue
            board.start(job, start)
            if start.oustings:
                tier.shares_changed()
            elif not board.unkept_gpus and job.spec.gpus and not start.is_claim:
                return False  # the rest would need evictions, which the next round would look for anyway
            # A gang that is moved or shrunk can give way again only once its new place is in the state.
            # Only a surge goes on, so that it takes all that it needs in one record.
            self._only_replicas |= any(each.successor for each in start.oustings)
            self._jobs_left -= 1 + (
                len(start.followers) // _FOLLOWERS_PER_JOB if job.as_replica else len(start.oustings)
            )
            is_surge = job.as_replica is not None and (start.is_claim or self._only_replicas)
            if self._jobs_left <= 0 or ((self._only_replicas or board.is_spent) and not is_surge):
                return False
        return True

    def _try(self, tier: Tier, line: Line, job: Job, inside_floor: bool) -> Start | None:
        board, account = self._board, line.account
        claim = floor_claim(board.state, account, job) if inside_floor else None
        if claim is None and (inside_floor or not line.preemptible):
            return None
        found: Start | Miss | AtCeiling = _NO_ROOM
        if inside_floor or account.has_ceiling or tier.may_fit(line.need):
            found = in_free_room(board, account, job, claim)
            if isinstance(found, Miss) and not (inside_floor or account.has_ceiling):
                tier.close_need(line.need)
        if isinstance(found, Start):
            return found
        places = self._reserving.places(job, found)
        if start := self._by_force(tier, line, job, claim, self._reserving.is_next(job, places)):
            return start
        board.events += self._reserving.blocked(job, places)
        return None

    def _by_force(
        self, tier: Tier, line: Line, job: Job, claim: FloorClaim | None, is_next: bool
    ) -> Start | None:
        board = self._board
        start = self._by_evicting(line, job, claim) if is_next or tier.insists(line.account) else None
        if start is None and claim is None:
            self._fruitless += 1
            if self._fruitless >= _MAX_FRUITLESS_SEARCHES:
                tier.insist_only(self._holding)
            if is_next and is_only_fragmented(board, job):
                return self._by_defragmenting(job)
        return start

    def _by_evicting(self, line: Line, job: Job, claim: FloorClaim | None) -> Start | None:
        """A search that failed is not repeated while only arrivals and reports have come."""
        board = self._board
        if board.busy:  # this round has changed things
            return by_evicting(board, job, claim)
        circumstances, is_claim = (self._moment, *_standing_of(board.state, job)), claim is not None
        if line.found_no_victims_in.get(is_claim) == circumstances:
            return None
        if (start := by_evicting(board, job, claim)) is None:
            line.found_no_victims_in[is_claim] = circumstances
        return start

    def _by_defragmenting(self, job: Job) -> Start | None:
        """The pause that a failure starts spares this round's other holders, or they would never look."""
        board, moves = self._board, self._board.state.moves
        self._may_move = self._may_move or moves.may_look(board.now_s)
        start = by_defragmenting(board, job) if self._may_move else None
        if start is None and self._may_move:
            moves.looked_in_vain(board.now_s)
        return start
