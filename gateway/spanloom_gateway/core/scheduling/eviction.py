"""Makes room for one job: chooses victims, and finds the moved and the shrunken their next places."""

from collections import Counter, defaultdict
from functools import partial

from spanloom_gateway.core.booking import Booking
from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.elasticity import resized, sizes_to_try
from spanloom_gateway.core.fairness.accounts import Account
from spanloom_gateway.core.job import Attempt
from spanloom_gateway.core.preemption.claimant import Claimant
from spanloom_gateway.core.preemption.clearing import Clearing, find_clearing
from spanloom_gateway.core.preemption.eligibility import Yield
from spanloom_gateway.core.preemption.orders import Scope, scopes_of
from spanloom_gateway.core.preemption.pricing import Pricing
from spanloom_gateway.core.preemption.victims import Victim
from spanloom_gateway.core.scheduling.board import Board, Ousting, Start
from spanloom_gateway.core.services.spreading import Crowd
from spanloom_gateway.core.trial import Trial
from spanloom_schemas.log.reasons import Reason

Pieces = dict[Attempt, list[Victim]]


def make_room(
    board: Board, claimant: Claimant, demand: Demand, owed: list[Yield], movable: list[Attempt]
) -> Start | None:
    """Nothing is evicted unless the job then fits, and every gang that is moved has a new place."""
    with board.once_vacated() as trial:
        eviction = Eviction(board, trial, claimant, owed)
        clearing = eviction.clear(claimant.account, demand, movable)
        booking = eviction.carry_out(claimant.account, demand, clearing) if clearing else None
        if booking is None:
            return None
        return Start(booking, is_claim=True, oustings=tuple(eviction.oustings.values()))


class Eviction:
    def __init__(self, board: Board, trial: Trial, claimant: Claimant, owed: list[Yield]) -> None:
        self.oustings: dict[Attempt, Ousting] = {}
        self._board = board
        self._trial = trial
        self._claimant = claimant
        self._owed = {each.attempt: each for each in owed}
        self._pricing = Pricing(board.state.tenancy, claimant, board.now_s)
        self._victims: list[Victim] = []  # of the last search

    def clear(self, account: Account, demand: Demand, movable: list[Attempt]) -> Clearing | None:
        gpus_at_hand = Counter[str]()
        for attempt in (*self._owed, *movable):
            for cluster, holds in attempt.footprint.nodes.items():
                # A gang that must stay in its cluster leaves no more room there by moving.
                if attempt in self._owed or attempt.job.demand.clusters != (cluster,):
                    gpus_at_hand[cluster] += holds.gpu_count
        # Counting rules out most hopeless cases, at a fraction of the cost of pricing.
        scopes = [
            scope
            for scope in self._scopes(demand)
            if sum(gpus_at_hand[cluster] for cluster in scope.sites) >= scope.least_short
        ]
        if not scopes:
            return None
        self._victims = [victim for each in self._owed.values() for victim in self._pricing.victims(each)]
        self._victims += map(self._pricing.mover, movable)
        return self._search(account, demand, scopes, self._victims)

    def carry_out(self, account: Account, demand: Demand, clearing: Clearing) -> Booking | None:
        """The demand's best place once the victims are gone, if all that must have a new place get one."""
        pieces = self._vacate(clearing)
        booking = self._book(account, demand) or clearing.booking
        self._take(account, booking)
        return booking if self._settle(pieces) else None

    def _scopes(self, demand: Demand) -> list[Scope]:
        return scopes_of(self._board.state.federation, demand)

    def _search(
        self, account: Account, demand: Demand, scopes: list[Scope], victims: list[Victim]
    ) -> Clearing | None:
        book = partial(self._board.book_roughly, account, demand)
        return find_clearing(self._board.state.tenancy, self._claimant, scopes, victims, book)

    def _vacate(self, clearing: Clearing) -> Pieces:
        pieces: Pieces = defaultdict(list)
        for victim in clearing.victims:
            pieces[victim.attempt].append(victim)
            self._count(victim, -1)
        return pieces

    def _settle(self, pieces: Pieces) -> bool:
        keeps = {attempt: self._owed.pop(attempt).keeps_gpus for attempt in pieces if attempt in self._owed}
        # Those that must have a place choose first, and large gangs before small.
        return all(
            self._shrink_or_stop(attempt, pieces[attempt], keeps[attempt])
            if attempt in keeps
            else self._move(attempt)
            for attempt in sorted(pieces, key=lambda each: (each in keeps, -each.gpus, each.job.number))
        )

    def _shrink_or_stop(self, attempt: Attempt, pieces: list[Victim], keeps_gpus: int) -> bool:
        job, account = attempt.job, pieces[0].account
        if pieces[0].footprint is not attempt.footprint:  # only now is the rest of the gang let go
            for piece in pieces:
                self._count(piece, 1)
            self._trial.release(attempt.footprint)
            self._trial.charge(account, attempt.charge, -1)
        most = min(
            self._largest_after_shrinking(attempt, keeps_gpus),
            self._board.state.federation.all_unbooked_gpus(),
        )
        for gpus in sizes_to_try(job.sizes, keeps_gpus, most):
            if successor := self._book(account, resized(job.demand, gpus)):
                self._take(account, successor)
                reason = self._reason("shrunk", f"shrunk from {attempt.gpus} to {gpus} GPUs")
                self.oustings[attempt] = Ousting(attempt, "resized", reason, successor)
                return True
        self.oustings[attempt] = Ousting(attempt, "preempted", self._reason("preempted", "stopped"))
        return not keeps_gpus

    def _largest_after_shrinking(self, attempt: Attempt, keeps_gpus: int) -> int:
        """A job that is shrunk again soon gives up as much again, so a ramp of claims restarts it seldom."""
        job, run = attempt.job, attempt.run
        is_recent = (
            run is not None and self._board.now_s < run.start_s + self._board.state.config.policy.grow_after_s
        )
        if is_recent and len(job.runs) > 1 and job.runs[-2].ended_by == "resized":
            halved = max(2 * attempt.gpus - job.spec.gpus, attempt.gpus // 2, keeps_gpus, job.sizes[0])
            return min(halved, attempt.gpus - 1)
        return attempt.gpus - 1

    def _move(self, attempt: Attempt) -> bool:
        job = attempt.job
        account, demand = self._board.state.accounts[job.tenant], resized(job.demand, attempt.gpus)
        if successor := self._book(account, demand):
            self._take(account, successor)
        elif self._claimant.fits_floor and (clearing := self.clear(account, demand, [])):
            successor = self.carry_out(account, demand, clearing)
        if successor is None:
            return False
        code = "moved_for_floor" if self._claimant.fits_floor else "defragmented"
        self.oustings[attempt] = Ousting(attempt, "migrated", self._reason(code, "moved"), successor)
        return True

    def _book(self, account: Account, demand: Demand, crowd: Crowd | None = None) -> Booking | None:
        found = self._board.book(account, demand, crowd)
        return found if isinstance(found, Booking) else None

    def _take(self, account: Account, booking: Booking) -> None:
        self._trial.take(booking.footprint)
        self._trial.charge(account, booking.charge)

    def _count(self, victim: Victim, times: int) -> None:
        (self._trial.take if times > 0 else self._trial.release)(victim.footprint)
        self._trial.charge(victim.account, victim.charge, times)

    def _reason(self, code: str, what: str) -> Reason:
        job = self._claimant.job
        return Reason(code, f"{what} to make room for {job.spec.name}, of tenant {job.tenant}")
