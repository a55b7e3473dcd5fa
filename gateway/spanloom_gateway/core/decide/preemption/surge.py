"""Makes room for many replicas of one service with one search for victims."""

from collections import Counter, defaultdict
from collections.abc import Callable
from operator import attrgetter

from msgspec.structs import replace

from spanloom_gateway.core.decide.booking import Booking
from spanloom_gateway.core.decide.preemption.candidates import Candidate, Preemptor, yields_to_all
from spanloom_gateway.core.decide.preemption.cost import Action, Cost, Pricing, TenantRank, Victim, fixed_cost
from spanloom_gateway.core.decide.preemption.eviction import Eviction
from spanloom_gateway.core.decide.preemption.victims import VictimSet, scopes_of
from spanloom_gateway.core.decide.spreading import Rack, Spread
from spanloom_gateway.core.decide.transaction import Nomination, Transaction
from spanloom_gateway.core.decide.trial import Trial
from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.state.accounts import Account
from spanloom_gateway.core.state.job import Job

_MAX_FOLLOWERS = 1024  # whose placements fit in a record
_MAX_FOLLOWERS_AMONG_RIVALS = 15  # after which it may be another tenant's turn
_MIN_SETS_PER_SEARCH = 16  # before a richer tenant with other sorts of victim is worth a new search

_Choose = Callable[[list[Victim]], VictimSet | None]


def make_room_for_surge(
    tx: Transaction, preemptor: Preemptor, demand: Demand, candidates: list[Candidate], spread: Spread
) -> Nomination | None:
    """Nominates the preemptor, followed by as many of its waiting siblings as the same search allows."""
    with tx.once_vacated() as trial:
        return _Surge(tx, trial, preemptor, candidates, demand, spread.copy()).nominate()


class _Surge(Eviction):
    def __init__(
        self,
        tx: Transaction,
        trial: Trial,
        preemptor: Preemptor,
        candidates: list[Candidate],
        demand: Demand,
        spread: Spread,
    ) -> None:
        super().__init__(tx, trial, preemptor, candidates)
        self._account = preemptor.account
        self._demand = demand
        self._spread = spread
        self._all_candidates = self._candidates.copy()
        self._siblings = _waiting_siblings(tx, preemptor.job)

    def nominate(self) -> Nomination | None:
        if (cheapest := self._choose(self._account, self._demand, [])) is None:
            return None
        if not cheapest.victims:  # others have left the room already
            return Nomination(self._book() or cheapest.booking, is_claim=True)
        if all(map(_is_independent, cheapest.victims)):
            return self._evict_one_by_one(cheapest)
        return self._fill_vacated(cheapest)

    def _fill_vacated(self, chosen: VictimSet) -> Nomination | None:
        """Takes all that the surge needs of an elastic gang's spare GPUs, before the gang is sized anew."""
        pieces, followers = self._vacate(chosen), []
        first = self._occupy(self._book() or chosen.booking)
        for count, job in enumerate(self._siblings[:_MAX_FOLLOWERS], 2):
            if not self._all_yield(chosen, first, count) or (booking := self._book()) is None:
                break
            followers.append((job, Nomination(self._occupy(booking), is_claim=True)))
        if not self._rehouse(pieces):
            return None
        return Nomination(first, True, tuple(self.stops.values()), tuple(followers))

    def _evict_one_by_one(self, cheapest: VictimSet) -> Nomination:
        """Gives each replica victims of its own, none of which cost more than the cheapest."""
        pool, followers = _EqualVictims(cheapest, self._victims, self._spread, self._pricing), []
        last = pool.take(self._choose_in_rack) or cheapest
        first = self._take_place_of(last)
        limit = _MAX_FOLLOWERS_AMONG_RIVALS if self._has_rivals() else _MAX_FOLLOWERS
        for count, job in enumerate(self._siblings[:limit], 2):
            left_over = self._tx.book_any(self._account, self._demand)  # by a large victim
            found = last if left_over else pool.take(self._choose_in_rack)
            if found is None or not self._all_yield(found, first.booking, count):
                break
            self._preemptor, last = replace(self._preemptor, job=job), found
            followers.append((job, self._take_place_of(VictimSet(left_over, [], ()) if left_over else found)))
        return replace(first, followers=tuple(followers))

    def _has_rivals(self) -> bool:
        """Whether another tenant waits in the same class, and so may want the same victims."""
        requests = self._tx.state.queue.requests_by_class[self._preemptor.job.class_rank]
        return any(request.leaves & ~self._account.leaves for request in requests.values())

    def _take_place_of(self, chosen: VictimSet) -> Nomination:
        pieces = self._vacate(chosen)
        booking = self._occupy(self._book() or chosen.booking)
        self._rehouse(pieces)  # they only stop, so this cannot fail
        for attempt in pieces:  # which may make another tenant the richest
            self._trial.count_gang(attempt, -1)
        return Nomination(booking, True, tuple(self.stops[attempt] for attempt in pieces))

    def _choose_in_rack(self, victims: list[Victim]) -> VictimSet | None:
        scopes = scopes_of(self._tx.state.federation, self._demand)
        return self._choose_among(self._account, self._demand, scopes, victims)

    def _all_yield(self, chosen: VictimSet, first: Booking, count: int) -> bool:
        tenancy = self._tx.state.tenancy
        return all(
            yields_to_all(tenancy, self._preemptor, self._all_candidates[victim.attempt], first.charge, count)
            for victim in chosen.victims
        )

    def _book(self) -> Booking | None:
        return self._tx.try_book(self._account, self._demand, self._spread)

    def _occupy(self, booking: Booking) -> Booking:
        self._spread.add(booking.footprint)
        return self._take(self._account, booking)


def _waiting_siblings(tx: Transaction, job: Job) -> list[Job]:
    """Returns the other replicas of the job's service that wait for just what it does, oldest first."""
    assert job.membership.replica is not None
    replicas = tx.state.services.live[job.membership.replica.service].kind.members
    alike = tx.state.queue.bucket_of[job].jobs
    return [other for other in alike if other is not job and other in replicas and other not in tx.handled]


def _is_independent(victim: Victim) -> bool:
    """Whether the victim simply stops, and taking it has no bearing on whether the next may be taken."""
    is_rigid = len(victim.attempt.job.sizes) == 1
    return is_rigid and victim.action is not Action.MOVE and not victim.for_fair_share


class _EqualVictims:
    """The victims that cost no more than the cheapest, handed out by tenant and then by rack."""

    def __init__(self, cheapest: VictimSet, victims: list[Victim], spread: Spread, pricing: Pricing) -> None:
        self._max_cost = fixed_cost(cheapest.cost)
        self._spread = spread
        self._pricing = pricing
        self._taken: list[VictimSet] = []
        ranks = {account: pricing.rank_tenant(account) for account in {victim.account for victim in victims}}
        chosen = [ranks[victim.account] for victim in cheapest.victims]
        richest, self._poorest = min(chosen), max(chosen)  # they differ where tenants share a node
        # The search has passed over any that are richer still.
        self._ranks = {account: rank for account, rank in ranks.items() if rank >= richest}
        self._by_branch: dict[Account, list[Account]] = defaultdict(list)
        for account in self._ranks:
            self._by_branch[pricing.branch_of(account)].append(account)
        self._by_rack: dict[Rack, list[Victim]] = defaultdict(list)
        sort_of = attrgetter("action", "attempt.job.class_rank")
        sorts = set(map(sort_of, cheapest.victims))
        for victim in filter(_is_independent, victims):
            if victim.account in self._ranks and sort_of(victim) in sorts and self._is_cheap(victim.cost):
                for rack in spread.racks_of(victim.footprint)[:1]:
                    self._by_rack[rack].append(victim)
        self._left = Counter(victim.account for in_rack in self._by_rack.values() for victim in in_rack)

    def take(self, choose: _Choose) -> VictimSet | None:
        """Takes from the richest tenant, in the least crowded rack. That is far quicker than a search."""
        self._rerank_last_victims()
        while self._left:
            richest = min(self._ranks[account] for account in self._left)
            if len(self._taken) >= _MIN_SETS_PER_SEARCH and min(self._ranks.values()) < richest:
                return None
            rack, victims = self._least_crowded(max(richest, self._poorest))
            found = self._choose_among(victims, choose)
            self._drop(rack, found.victims if found else self._by_rack[rack])
            if found is not None:
                self._taken.append(found)
                return found
        return None

    def _is_cheap(self, cost: Cost) -> bool:
        return fixed_cost(cost) <= self._max_cost

    def _rerank_last_victims(self) -> None:
        accounts = (victim.account for last in self._taken[-1:] for victim in last.victims)
        for branch in set(map(self._pricing.branch_of, accounts)):
            by_parent: dict[Account | None, TenantRank] = {}  # within a branch, siblings rank the same
            for account in self._by_branch[branch]:
                if account.parent not in by_parent:
                    by_parent[account.parent] = self._pricing.rank_tenant(account)
                self._ranks[account] = by_parent[account.parent]

    def _least_crowded(self, limit: TenantRank) -> tuple[Rack, list[Victim]]:
        return next(
            (rack, victims)
            for rack in sorted(self._by_rack, key=lambda rack: self._spread.crowding(*rack))
            if (victims := [victim for victim in self._by_rack[rack] if self._ranks[victim.account] <= limit])
        )

    def _choose_among(self, victims: list[Victim], choose: _Choose) -> VictimSet | None:
        first = min(victims, key=lambda victim: victim.cost)  # most often it is enough alone
        found = (choose([first]) if fixed_cost(first.cost) == self._max_cost else None) or choose(victims)
        return found if found and self._is_cheap(found.cost) else None

    def _drop(self, rack: Rack, victims: list[Victim]) -> None:
        self._left -= Counter(victim.account for victim in victims)
        self._by_rack[rack] = [victim for victim in self._by_rack[rack] if victim not in victims]
