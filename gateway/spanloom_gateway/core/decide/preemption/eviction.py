"""Makes room for one job, or a surge of replicas, and finds new places for victims that move or shrink."""

from bisect import bisect_left
from collections import defaultdict
from functools import partial, reduce
from operator import or_
from typing import TypeVar

from msgspec.structs import replace

from spanloom_gateway.core.decide.booking import Booking
from spanloom_gateway.core.decide.containment import blaming
from spanloom_gateway.core.decide.preemption.candidates import UNCONDITIONAL, Candidates
from spanloom_gateway.core.decide.preemption.order import Scope, VictimOrder, scopes_of
from spanloom_gateway.core.decide.preemption.price import Action, Pricing, Victim, expected_at_s, pays_at_s
from spanloom_gateway.core.decide.preemption.victims import VictimSet, choose_victims, remove_until_it_fits
from spanloom_gateway.core.decide.spreading import Spread
from spanloom_gateway.core.decide.transaction import Nomination, Postponement, Stop, Transaction
from spanloom_gateway.core.decide.trial import Trial
from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.elasticity import resized, sizes_to_try
from spanloom_gateway.core.state.accounts import Account
from spanloom_gateway.core.state.job import Attempt, Job
from spanloom_gateway.core.state.resources import Amounts
from spanloom_schemas.log.reasons import Eviction, JobRef, Reason

_MAX_TRIES = 8  # sets of gangs to move
_MAX_FOLLOWERS = 1024  # whose placements fit in a record
_MAX_FOLLOWERS_AMONG_RIVALS = 15  # after which it may be another tenant's turn
_SHARE_READINGS = 16  # in one surge; each sorts the victims anew

_Holder = TypeVar("_Holder", Booking, Victim)


def make_room(tx: Transaction, candidates: Candidates, demand: Demand) -> Nomination | None:
    """Returns None unless the job then fits, the stops pay, and every gang that is moved has a new place."""
    for _ in range(_MAX_TRIES):
        with tx.once_vacated() as trial:
            eviction = _Eviction(tx, trial, candidates)
            nomination = eviction.nominate(demand)
        if eviction.stuck is None:
            return nomination
        candidates.exclude(eviction.stuck)
    return None


class _Eviction:
    """The stops that one preemptor causes, tried out on a trial."""

    def __init__(self, tx: Transaction, trial: Trial, candidates: Candidates) -> None:
        self.pricing = Pricing(tx.state, candidates, tx.now_s, looks_ahead=tx.looks_ahead)
        self.stuck: Attempt | None = None  # a victim that had to go on elsewhere, and found no place
        self._tx = tx
        self._trial = trial
        self._preemptor = candidates.preemptor
        self._pieces: dict[Attempt, list[Victim]] = defaultdict(list)  # an elastic gang may be taken in two
        self._stops: list[Stop] = []

    def nominate(self, demand: Demand) -> Nomination | None:
        tx, preemptor = self._tx, self._preemptor
        chosen = self._choose(preemptor.account, demand)
        if too_early := self.pricing.too_early:
            tx.postpone(preemptor.job, Postponement(min(too_early.values()), ()))
        if chosen is None:
            return None
        terms = (tx.state, preemptor, chosen.victims, chosen.taken_gpus, tx.now_s)
        if (at_s := expected_at_s(*terms) if tx.looks_ahead else pays_at_s(*terms)[0]) > tx.now_s:
            tx.postpone(preemptor.job, Postponement(at_s, {victim.attempt for victim in chosen.victims}))
            return None
        if spread := tx.spread_of(preemptor.job):
            booking, followers = self._surge(chosen, demand, spread.copy())
        elif _needs_no_more_searches(chosen, demand):
            reason = self._reason("preempted")
            return Nomination(
                chosen.booking,
                True,
                tuple([Stop(victim.attempt, "preempted", reason) for victim in chosen.victims]),
            )
        else:
            booking, followers = self._take_place_of(chosen, preemptor.account, demand), []
        return (
            Nomination(booking, True, tuple(self._stops), tuple(followers))
            if self._relocate_victims()
            else None
        )

    def _choose(self, account: Account, demand: Demand) -> VictimSet | None:
        scopes = scopes_of(self._tx.state.federation, demand)
        return choose_victims(self.pricing, scopes, partial(self._tx.book_any, account, demand))

    def _take_place_of(
        self, chosen: VictimSet, account: Account, demand: Demand, spread: Spread | None = None
    ) -> Booking:
        for victim in chosen.victims:
            self._pieces[victim.attempt].append(victim)
            self.pricing.priced[victim.attempt] = []
            self._trial.release(victim.footprint)
            self._trial.charge(victim.account, victim.charge, -1)
        booking = self._take(account, self._tx.try_book(account, demand, spread) or chosen.booking)
        if spread:
            spread.add(booking.footprint)
        return booking

    def _surge(
        self, cheapest: VictimSet, demand: Demand, spread: Spread
    ) -> tuple[Booking, list[tuple[Job, Nomination]]]:
        """Places the replica and its waiting siblings, on victims taken so that they spread over racks.

        An elastic victim is sized anew only afterwards, so that it restarts once.
        """
        tx, account = self._tx, self._preemptor.account
        jobs = [self._preemptor.job, *self._siblings(cheapest)]
        order = VictimOrder(self.pricing, _whole_region(tx, demand, cheapest.booking), spread=spread)
        bundles, book, bookings = iter(order), partial(tx.book_any, account, demand), list[Booking]()
        for count in range(1, len(jobs) + 1):
            order.shortfall = order.scope.gpus
            if left_over := book():
                chosen: VictimSet | None = VictimSet(order.scope, left_over, [], 0, cheapest.cost)
            else:
                chosen = remove_until_it_fits(self.pricing, order, bundles, book)
            if count == 1 and (chosen is None or chosen.cost[:2] > cheapest.cost[:2]):
                chosen = cheapest
            if chosen is None or (count > 1 and not self._may_follow(chosen, cheapest, count)):
                break
            bookings.append(self._take_place_of(chosen, account, demand, spread))
            for victim in (victim for victim in chosen.victims if victim.right in UNCONDITIONAL):
                self._trial.add_active(
                    victim.account, victim.charge, -1
                )  # another tenant may be the richest now
            if count % (len(jobs) // _SHARE_READINGS + 1) == 0:
                self.pricing.shares_changed()
        return bookings[0], [
            (job, Nomination(booking, True)) for job, booking in zip(jobs[1:], bookings[1:], strict=False)
        ]

    def _siblings(self, first: VictimSet) -> list[Job]:
        """Returns the other replicas of the job's service that wait for just what it does, oldest first."""
        tx, job = self._tx, self._preemptor.job
        if (bucket := tx.state.queue.bucket_of.get(job)) is None or job.membership.replica is None:
            return []
        replicas = tx.state.services.live[job.membership.replica.service].kind.members
        alike = [
            other
            for other in bucket.jobs
            if other is not job and other in replicas and other not in tx.handled
        ]
        return alike[: self._max_followers(first.booking.charge)]

    def _max_followers(self, charge: Amounts) -> int:
        """Keeps a surge from taking the turn of another tenant that waits in its class."""
        tx, preemptor, candidates = self._tx, self._preemptor, self.pricing.candidates
        requests = tx.state.queue.requests_by_class[preemptor.job.class_rank].values()
        rivals = reduce(or_, (request.leaves for request in requests)) & ~preemptor.account.leaves
        if not rivals:
            return _MAX_FOLLOWERS
        if rivals & tx.claiming_floor or not preemptor.fits_floor:
            return _MAX_FOLLOWERS_AMONG_RIVALS
        # Their turn comes only after the floors', and each further search would price every victim again.
        counts = range(2, _MAX_FOLLOWERS + 2)
        inside = bisect_left(counts, True, key=lambda count: not candidates.floor_covers(count, charge))
        return max(inside, _MAX_FOLLOWERS_AMONG_RIVALS)

    def _may_follow(self, chosen: VictimSet, first: VictimSet, count: int) -> bool:
        """Whether this many replicas have the first one's right to these victims, of no higher tier."""
        victims = [*chosen.victims, *first.victims]
        if chosen.cost[0] > first.cost[0] or any(victim.action is Action.MOVE for victim in victims):
            return False
        if any(
            victim.right not in UNCONDITIONAL for victim in chosen.victims
        ):  # each such stop must pay for itself
            return False
        return all(
            self.pricing.candidates.holds_for(count, victim.attempt, first.booking.charge)
            for victim in victims
        )

    def _relocate_victims(self) -> bool:
        """Decides what becomes of each victim. Those that must have a place choose first, by size."""
        pieces, self._pieces = self._pieces, defaultdict(list)
        is_moved = {gang: own[0].action is Action.MOVE for gang, own in pieces.items()}
        for gang in sorted(pieces, key=lambda gang: (not is_moved[gang], -gang.gpus, gang.job.number)):
            with blaming(gang.job), self._tx.minding_calendar(gang.job):
                stop = self._move(gang) if is_moved[gang] else self._shrink_or_stop(gang, pieces[gang])
            if stop is None:
                self.stuck = gang
                return False
            self._stops.append(stop)
        return True

    def _shrink_or_stop(self, gang: Attempt, pieces: list[Victim]) -> Stop | None:
        job, account, protected_gpus = gang.job, pieces[0].account, pieces[0].protected_gpus
        if pieces[0].footprint is not gang.footprint:  # only now is the rest of the gang let go
            for piece in pieces:
                self._take(account, piece)
            self._trial.vacate(gang)
        largest = min(
            self._largest_after_shrinking(gang, protected_gpus), self._tx.state.federation.all_unbooked_gpus()
        )
        for gpus in sizes_to_try(job.sizes, protected_gpus, largest):
            if successor := self._tx.try_book(account, resized(job.demand, gpus)):
                return Stop(
                    gang, "resized", self._reason("shrunk", gang.gpus, gpus), self._take(account, successor)
                )
        return None if protected_gpus else Stop(gang, "preempted", self._reason("preempted"))

    def _largest_after_shrinking(self, gang: Attempt, protected_gpus: int) -> int:
        """Doubles what a job gives up if it was shrunk only lately, so that a ramp restarts it seldom."""
        job, run = gang.job, gang.run
        is_recent = (
            run is not None and self._tx.now_s < run.start_s + self._tx.state.config.policy.grow_after_s
        )
        if is_recent and len(job.runs) > 1 and job.runs[-2].ended_by == "resized":
            halved = max(2 * gang.gpus - job.spec.gpus, gang.gpus // 2, protected_gpus, job.sizes[0])
            return min(halved, gang.gpus - 1)
        return gang.gpus - 1

    def _move(self, gang: Attempt) -> Stop | None:
        """For a floor, a gang that is moved may evict in its turn, but moves nobody."""
        account, demand = self._tx.state.accounts[gang.job.tenant], resized(gang.job.demand, gang.gpus)
        if successor := self._tx.try_book(account, demand):
            self._take(account, successor)
        elif self._preemptor.fits_floor:
            self.pricing.priced |= {other: [] for other in self.pricing.candidates.movable}
            if chosen := self._choose(account, demand):
                successor = self._take_place_of(chosen, account, demand)
                successor = successor if self._relocate_victims() else None
        code = "moved_for_floor" if self._preemptor.fits_floor else "defragmented"
        return Stop(gang, "migrated", self._reason(code), successor) if successor else None

    def _take(self, account: Account, holder: _Holder) -> _Holder:
        self._trial.take(holder.footprint)
        self._trial.charge(account, holder.charge)
        return holder

    def _reason(self, code: str, from_gpus: int | None = None, to_gpus: int | None = None) -> Reason:
        job = self._preemptor.job
        return Eviction(code, JobRef(job.id, job.spec.name, job.tenant), from_gpus, to_gpus).reason()


def _needs_no_more_searches(chosen: VictimSet, demand: Demand) -> bool:
    """Whether every victim simply stops, and the quick search has already found the best place."""
    is_plain = not (demand.model or any(demand.host) or chosen.scope.variant.is_priced)
    return is_plain and all(
        victim.action is Action.STOP and len(victim.attempt.job.sizes) == 1 for victim in chosen.victims
    )


def _whole_region(tx: Transaction, demand: Demand, like: Booking) -> Scope:
    """Returns one scope with every cluster that could hold a replica on the booking's model."""
    scopes = [
        scope
        for scope in scopes_of(tx.state.federation, demand)
        if scope.variant.model == like.placement.model
    ]
    sites = {cluster: site for scope in scopes for cluster, site in scope.sites.items()}
    return replace(scopes[0], sites=sites, min_shortfall=min(scope.min_shortfall for scope in scopes))
