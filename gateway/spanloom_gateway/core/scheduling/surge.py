"""Makes room for many replicas of one service with one search for victims."""

from msgspec.structs import replace

from spanloom_gateway.core.booking import Booking
from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.job import Job
from spanloom_gateway.core.preemption.claimant import Claimant
from spanloom_gateway.core.preemption.clearing import Clearing
from spanloom_gateway.core.preemption.eligibility import Yield, yields_to_all
from spanloom_gateway.core.preemption.peers import Peers, is_plain
from spanloom_gateway.core.preemption.victims import Victim
from spanloom_gateway.core.scheduling.board import Board, Start
from spanloom_gateway.core.scheduling.eviction import Eviction
from spanloom_gateway.core.services.spreading import Crowd
from spanloom_gateway.core.trial import Trial

_MAX_FOLLOWERS = 1024  # whose placements fit in a record
_MAX_FOLLOWERS_AMONG_RIVALS = 15  # after which it may be another tenant's turn


def make_room_for_surge(
    board: Board, claimant: Claimant, demand: Demand, owed: list[Yield], crowd: Crowd
) -> Start | None:
    """The claimant's start, followed by those of as many waiting siblings as that search allows."""
    with board.once_vacated() as trial:
        return _Surge(board, trial, claimant, owed, demand, crowd.copy()).start()


class _Surge(Eviction):
    def __init__(
        self, board: Board, trial: Trial, claimant: Claimant, owed: list[Yield], demand: Demand, crowd: Crowd
    ) -> None:
        super().__init__(board, trial, claimant, owed)
        self._account = claimant.account
        self._demand = demand
        self._crowd = crowd
        self._yields = self._owed.copy()  # which keeps those that have been taken
        self._siblings = _waiting_siblings(board, claimant.job)

    def start(self) -> Start | None:
        if (cheapest := self.clear(self._account, self._demand, [])) is None:
            return None
        if not cheapest.victims:  # others have left the room already
            return Start(self._find() or cheapest.booking, is_claim=True)
        return self._on_peers(cheapest) if all(map(is_plain, cheapest.victims)) else self._on_spares(cheapest)

    def _on_spares(self, clearing: Clearing) -> Start | None:
        """The surge takes all that it needs of an elastic gang's spare GPUs before the gang is sized anew."""
        pieces, followers = self._vacate(clearing), []
        first = self._occupy(self._find() or clearing.booking)
        for count, job in enumerate(self._siblings[:_MAX_FOLLOWERS], 2):
            if not self._all_yield(clearing, first, count) or (booking := self._find()) is None:
                break
            followers.append((job, Start(self._occupy(booking), is_claim=True)))
        if not self._settle(pieces):
            return None
        return Start(first, True, tuple(self.oustings.values()), tuple(followers))

    def _on_peers(self, cheapest: Clearing) -> Start:
        peers, followers = Peers(cheapest, self._victims, self._crowd, self._pricing), []
        last = peers.take(self._clear_among) or cheapest
        first = self._replace(last)
        most = _MAX_FOLLOWERS_AMONG_RIVALS if self._has_rivals() else _MAX_FOLLOWERS
        for count, job in enumerate(self._siblings[:most], 2):
            left_over = self._board.book_roughly(self._account, self._demand)  # by a large victim
            found = last if left_over else peers.take(self._clear_among)
            if found is None or not self._all_yield(found, first.booking, count):
                break
            self._claimant, last = replace(self._claimant, job=job), found
            followers.append((job, self._replace(Clearing(left_over, [], ()) if left_over else found)))
        return replace(first, followers=tuple(followers))

    def _has_rivals(self) -> bool:
        """Whether another tenant waits in the same class, and so may want the same victims."""
        needs = self._board.state.queue.needs_by_class[self._claimant.job.class_rank]
        return any(need.leaves & ~self._account.leaves for need in needs.values())

    def _replace(self, clearing: Clearing) -> Start:
        """Victims that only stop need no place, so they always settle."""
        pieces = self._vacate(clearing)
        booking = self._occupy(self._find() or clearing.booking)
        self._settle(pieces)
        for attempt in pieces:  # which may make another tenant the richest
            self._trial.leave(self._board.state.tenancy, attempt)
        return Start(booking, True, tuple(self.oustings[attempt] for attempt in pieces))

    def _clear_among(self, victims: list[Victim]) -> Clearing | None:
        return self._search(self._account, self._demand, self._scopes(self._demand), victims)

    def _all_yield(self, clearing: Clearing, first: Booking, count: int) -> bool:
        tenancy = self._board.state.tenancy
        return all(
            yields_to_all(tenancy, self._claimant, self._yields[victim.attempt], first.charge, count)
            for victim in clearing.victims
        )

    def _find(self) -> Booking | None:
        return self._book(self._account, self._demand, self._crowd)

    def _occupy(self, booking: Booking) -> Booking:
        self._take(self._account, booking)
        self._crowd.add(booking.footprint)
        return booking


def _waiting_siblings(board: Board, job: Job) -> list[Job]:
    """The other replicas of its service that wait for just what it does, oldest first."""
    service = job.as_replica and job.as_replica.service
    line = (
        each for each in board.state.queue.line_of[job].jobs if each is not job and each not in board.busy
    )
    return [each for each in line if each.as_replica and each.as_replica.service == service]
