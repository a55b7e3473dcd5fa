"""Makes room for one job: has victims chosen, and finds new places for those that are moved or shrunk."""

from collections import Counter, defaultdict
from functools import partial
from itertools import chain
from typing import TypeVar

from spanloom_gateway.core.decide.booking import Booking
from spanloom_gateway.core.decide.containment import blaming
from spanloom_gateway.core.decide.preemption.candidates import Candidate, Preemptor
from spanloom_gateway.core.decide.preemption.cost import Pricing, Victim
from spanloom_gateway.core.decide.preemption.victims import Scope, VictimSet, choose_victims, scopes_of
from spanloom_gateway.core.decide.transaction import Nomination, Stop, Transaction
from spanloom_gateway.core.decide.trial import Trial
from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.elasticity import resized, sizes_to_try
from spanloom_gateway.core.state.accounts import Account
from spanloom_gateway.core.state.job import Attempt
from spanloom_schemas.log import reasons

Pieces = dict[Attempt, list[Victim]]  # an elastic gang may be taken in two
_Holder = TypeVar("_Holder", Booking, Victim)


def make_room(
    tx: Transaction, preemptor: Preemptor, demand: Demand, candidates: list[Candidate], movable: list[Attempt]
) -> Nomination | None:
    """Returns None unless the job then fits, and every gang that is moved has a new place."""
    with tx.once_vacated() as trial:
        eviction = Eviction(tx, trial, preemptor, candidates)
        booking = eviction.evict_for(preemptor.account, demand, movable)
        return Nomination(booking, is_claim=True, victims=tuple(eviction.stops.values())) if booking else None


class Eviction:
    """The stops that one preemptor causes, tried out on a trial."""

    def __init__(
        self, tx: Transaction, trial: Trial, preemptor: Preemptor, candidates: list[Candidate]
    ) -> None:
        self.stops: dict[Attempt, Stop] = {}
        self._tx = tx
        self._trial = trial
        self._preemptor = preemptor
        self._candidates = {candidate.attempt: candidate for candidate in candidates}  # until they are taken
        self._pricing = Pricing(tx.state.tenancy, preemptor, tx.now_s)
        self._victims: list[Victim] = []  # of the last search

    def evict_for(self, account: Account, demand: Demand, movable: list[Attempt]) -> Booking | None:
        """Returns the demand's best place once the cheapest victims are gone."""
        if (chosen := self._choose(account, demand, movable)) is None:
            return None
        pieces = self._vacate(chosen)
        booking = self._take(account, self._tx.try_book(account, demand) or chosen.booking)
        return booking if self._rehouse(pieces) else None

    def _choose(self, account: Account, demand: Demand, movable: list[Attempt]) -> VictimSet | None:
        freeable = Counter[str]()
        for attempt in (*self._candidates, *movable):
            for cluster, allocation in attempt.footprint.nodes.items():
                # A gang that must stay in its cluster leaves no more room there by moving.
                if attempt in self._candidates or attempt.job.demand.clusters != (cluster,):
                    freeable[cluster] += allocation.gpu_count
        # Counting rules out most hopeless cases, at a fraction of the cost of pricing.
        scopes = [
            scope
            for scope in scopes_of(self._tx.state.federation, demand)
            if sum(freeable[cluster] for cluster in scope.sites) >= scope.min_shortfall
        ]
        if not scopes:
            return None
        self._victims = list(chain.from_iterable(map(self._pricing.victims, self._candidates.values())))
        self._victims += map(self._pricing.move, movable)
        return self._choose_among(account, demand, scopes, self._victims)

    def _choose_among(
        self, account: Account, demand: Demand, scopes: list[Scope], victims: list[Victim]
    ) -> VictimSet | None:
        book = partial(self._tx.book_any, account, demand)
        return choose_victims(self._tx.state.tenancy, self._preemptor, scopes, victims, book)

    def _vacate(self, chosen: VictimSet) -> Pieces:
        pieces: Pieces = defaultdict(list)
        for victim in chosen.victims:
            pieces[victim.attempt].append(victim)
            self._trial.release(victim.footprint)
            self._trial.charge(victim.account, victim.charge, -1)
        return pieces

    def _rehouse(self, pieces: Pieces) -> bool:
        """Decides what becomes of each victim. Returns False if one that must go on has no place."""
        taken = {attempt: self._candidates.pop(attempt) for attempt in pieces if attempt in self._candidates}
        # Those that must have a place choose first, and large gangs before small.
        for attempt in sorted(pieces, key=lambda gang: (gang in taken, -gang.gpus, gang.job.number)):
            with blaming(attempt.job):
                if attempt in taken:
                    has_place = self._shrink_or_stop(attempt, pieces[attempt], taken[attempt].protected_gpus)
                else:
                    has_place = self._move(attempt)
            if not has_place:
                return False
        return True

    def _shrink_or_stop(self, attempt: Attempt, pieces: list[Victim], protected_gpus: int) -> bool:
        job, account = attempt.job, pieces[0].account
        if pieces[0].footprint is not attempt.footprint:  # only now is the rest of the gang let go
            for piece in pieces:
                self._take(account, piece)
            self._trial.vacate(attempt)
        largest = min(
            self._largest_after_shrinking(attempt, protected_gpus),
            self._tx.state.federation.all_unbooked_gpus(),
        )
        for gpus in sizes_to_try(job.sizes, protected_gpus, largest):
            if successor := self._tx.try_book(account, resized(job.demand, gpus)):
                reason = self._reason("shrunk", attempt.gpus, gpus)
                self.stops[attempt] = Stop(attempt, "resized", reason, self._take(account, successor))
                return True
        self.stops[attempt] = Stop(attempt, "preempted", self._reason("preempted"))
        return not protected_gpus

    def _largest_after_shrinking(self, attempt: Attempt, protected_gpus: int) -> int:
        """Doubles what a job gives up if it was shrunk only lately, so that a ramp restarts it seldom."""
        job, run = attempt.job, attempt.run
        is_recent = (
            run is not None and self._tx.now_s < run.start_s + self._tx.state.config.policy.grow_after_s
        )
        if is_recent and len(job.runs) > 1 and job.runs[-2].ended_by == "resized":
            halved = max(2 * attempt.gpus - job.spec.gpus, attempt.gpus // 2, protected_gpus, job.sizes[0])
            return min(halved, attempt.gpus - 1)
        return attempt.gpus - 1

    def _move(self, attempt: Attempt) -> bool:
        job = attempt.job
        account, demand = self._tx.state.accounts[job.tenant], resized(job.demand, attempt.gpus)
        if successor := self._tx.try_book(account, demand):
            self._take(account, successor)
        elif self._preemptor.fits_floor:
            successor = self.evict_for(account, demand, [])
        if successor is None:
            return False
        code = "moved_for_floor" if self._preemptor.fits_floor else "defragmented"
        self.stops[attempt] = Stop(attempt, "migrated", self._reason(code), successor)
        return True

    def _take(self, account: Account, holder: _Holder) -> _Holder:
        self._trial.take(holder.footprint)
        self._trial.charge(account, holder.charge)
        return holder

    def _reason(self, code: str, from_gpus: int | None = None, to_gpus: int | None = None) -> reasons.Reason:
        job = self._preemptor.job
        return reasons.Eviction(
            code, reasons.JobRef(job.id, job.spec.name, job.tenant), from_gpus, to_gpus
        ).reason()
