"""One round's placements and stops: the events so far, and their effects tried out on the state."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from math import inf
from typing import Self

from msgspec import Struct

from spanloom_gateway.core.decide.booking import AtCeiling, Booking, find_booking, within_ceilings
from spanloom_gateway.core.decide.containment import JobError
from spanloom_gateway.core.decide.spreading import Spread, sibling_footprints
from spanloom_gateway.core.decide.trial import Trial
from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.placement.search import Choice, Miss, Search, find_any_placement
from spanloom_gateway.core.state.accounts import Account
from spanloom_gateway.core.state.job import Attempt, Job, Phase
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.resources import Amounts
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.footprint import Footprint
from spanloom_schemas.log.decisions import Decision, GangAborted, GangPlaced, GangStopped
from spanloom_schemas.log.gang import AttemptId, EndedBy, Place
from spanloom_schemas.log.reasons import Reason

_MAX_WORKERS_PER_ROUND = 3000

# The numbers of events and of leaving gangs, the placements not yet taken, and the trial's own.
_Savepoint = tuple[int, int, list[Footprint], int]


class Stop(Struct, frozen=True):
    """A gang that must checkpoint and stop, and where its job goes on, if anywhere."""

    attempt: Attempt
    ended_by: EndedBy
    reason: Reason
    successor: Booking | None = None


class Nomination(Struct, frozen=True):
    """Where a waiting job is to run, and which gangs must stop for it."""

    booking: Booking
    is_claim: bool  # on what others have yet to leave
    victims: tuple[Stop, ...] = ()
    followers: tuple[tuple[Job, "Nomination"], ...] = ()  # replicas of the same service, from the same search


class Postponement(Struct, frozen=True):
    """Stops that would make room for a waiting job, and do not pay yet."""

    pays_at_s: float  # or sooner, if a victim saves
    victims: Collection[Attempt]


class Transaction:
    """Each step sees the region as the earlier ones left it. The `with` block's end rolls all of it back."""

    def __init__(self, state: RegionState, now_s: float, search: Search) -> None:
        self.state = state
        self.now_s = now_s
        self.events: list[Decision] = []
        self.handled: set[Job] = set()  # jobs that this round has decided for, and must now leave alone
        self.errors: dict[Job, Exception] = {}  # of the jobs that must fail
        self.postponed: dict[str, Postponement] = {}  # by the waiting job's id
        self.looks_ahead = False  # whether to find whole sets of victims whose stops will pay only later
        self.claiming_floor = -1  # a mask of the tenants whose waiting jobs may fit their floors
        self.wake_s = inf  # when time alone may change what a round decides
        self.awaits_saves_from_s = inf  # from when a reported checkpoint may
        self._gpuless_workers: dict[tuple[str, str | None], int] = defaultdict(int)  # by tenant and slice
        self._workers_handled = 0  # placed, or tried as gone
        self._search = search
        self._trial = Trial(state.tenancy)
        self._leaving = _leaving_gangs(state) if state.attempts.leaving else []
        # These are applied only when something reads the state, so a round's last step never pays for them.
        self._placed: list[Footprint] = []
        self._uncounted: list[tuple[Attempt, int]] = []  # gangs that are placed (1) or stopped (-1)
        self._misses: dict[Demand, Miss] = {}
        self._hidden: Mapping[str, tuple[str, ...]] = {}
        self._spreads: dict[tuple[str, int], Spread] = {}  # by service and revision

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._trial.roll_back(0)

    def containing(self, job: Job) -> "_Turn":
        """Marks one job's turn. If it raises, it is undone, the job fails, and the round goes on."""
        if self._uncounted:
            self.count_gangs()
        return _Turn(
            self, job, (len(self.events), len(self._leaving), self._placed.copy(), self._trial.savepoint())
        )

    def fail_turn(self, job: Job, error: Exception, savepoint: _Savepoint) -> None:
        events, leaving, placed, in_trial = savepoint
        self._trial.roll_back(in_trial)
        del self.events[events:], self._leaving[leaving:]
        self._placed, self._uncounted = placed, []
        at_fault = error.job if isinstance(error, JobError) else job
        self.errors[at_fault] = error
        self.handled |= {job, at_fault}

    def wake_at(self, time_s: float) -> None:
        if self.now_s < time_s < self.wake_s:
            self.wake_s = time_s

    def await_saves(self, from_s: float = 0) -> None:
        self.awaits_saves_from_s = min(self.awaits_saves_from_s, from_s)

    def postpone(self, job: Job, postponement: Postponement) -> None:
        earlier = self.postponed.get(job.id, postponement)
        self.postponed[job.id] = min(earlier, postponement, key=lambda each: each.pays_at_s)

    def has_workers_left(self, job: Job) -> bool:
        """Whether the job is within its tenant's limit on workers with no GPUs."""
        if job.demand.workers is None:
            return True
        placed = self._gpuless_workers[job.tenant, job.submission.slice]
        return placed + job.demand.workers <= self.state.gpuless_workers_left(job)

    @property
    def available_gpus(self) -> int:
        """The GPUs that are free or being vacated. No larger job can start without an eviction."""
        if self._uncounted:
            self.count_gangs()
        return self.state.federation.built_gpus - self.state.tenancy.root.active.get("gpus", 0) // 1000

    @property
    def is_full(self) -> bool:
        """Whether the round has done so much that the rest must wait for the next."""
        is_long = self._workers_handled >= _MAX_WORKERS_PER_ROUND
        return is_long and bool(self.events)  # or there would be no next

    def spread_of(self, job: Job) -> Spread | None:
        """Returns where the other replicas of the job's revision are, or None if it is no replica."""
        if (replica := job.membership.replica) is None:
            return None
        if (key := (replica.service, replica.revision)) not in self._spreads:
            self._spreads[key] = Spread(self.state.federation, sibling_footprints(self.state, replica))
        return self._spreads[key]

    def search(self, federation: Federation, demand: Demand) -> Choice | Miss:
        self._take_pending()
        return self._search(federation, demand)

    def book(
        self, account: Account, demand: Demand, spread: Spread | None = None
    ) -> Booking | Miss | AtCeiling:
        """Finds the best place on what is free now."""
        self._take_pending()
        search = partial(spread.search, self.search) if spread else self._search
        return find_booking(self.state.federation, account, demand, search)

    def try_book(self, account: Account, demand: Demand, spread: Spread | None = None) -> Booking | None:
        found = self.book(account, demand, spread)
        return found if isinstance(found, Booking) else None

    def book_any(self, account: Account, demand: Demand) -> Booking | None:
        """Finds any place on what is free now, which is quick enough to try for many sets of victims."""
        self._take_pending()
        found = find_booking(self.state.federation, account, demand, find_any_placement)
        return found if isinstance(found, Booking) else None

    def find_room(
        self, account: Account, demand: Demand, spread: Spread | None = None
    ) -> Nomination | Miss | AtCeiling:
        """Finds a place on free GPUs or else on those being vacated, with no eviction."""
        if not account.has_ceiling and (miss := self._misses.get(demand)):
            return miss
        found = self.book(account, demand, spread)
        if isinstance(found, Booking):
            return Nomination(found, is_claim=False)
        if self._leaving and demand.gpus <= self.available_gpus:
            if isinstance(found, AtCeiling) and (ceiling := self._ceiling_once_vacated(account, demand)):
                return ceiling
            with self.once_vacated():
                found = self.book(account, demand, spread)
        if isinstance(found, Booking):
            return Nomination(found, is_claim=True)
        if isinstance(found, Miss) and not account.has_ceiling:
            self._misses[demand] = found
        return found

    def _ceiling_once_vacated(self, account: Account, demand: Demand) -> AtCeiling | None:
        """Tests the ceilings alone, since it costs far more to free the nodes of every leaving gang."""
        top = next(each for each in reversed(account.lineage) if each.ceiling)
        with Trial(self.state.tenancy) as trial:
            for _, owner, charge in self._leaving:
                if top in owner.lineage:
                    trial.charge(owner, charge, -1)
            found = within_ceilings(self.state.federation, account, demand)
        return found if isinstance(found, AtCeiling) else None

    @contextmanager
    def once_vacated(self) -> Iterator[Trial]:
        """Shows the region as it will be when the gangs that are leaving have gone."""
        self._take_pending()
        with Trial(self.state.tenancy) as trial:
            for footprint, account, charge in self._leaving:
                trial.release(footprint)
                trial.charge(account, charge, -1)
                self._workers_handled += _count_workers(footprint)
            yield trial

    @contextmanager
    def avoiding(self, nodes: Mapping[str, tuple[str, ...]]) -> Iterator[None]:
        """Hides just these nodes, named by cluster, from searches."""
        before, misses, self._misses = self._hidden, self._misses, {}
        try:
            self._hide(nodes)
            yield
        finally:
            self._misses = misses
            self._hide(before)

    def _hide(self, nodes: Mapping[str, tuple[str, ...]]) -> None:
        for cluster in {**self._hidden, **nodes}:
            self.state.clusters[cluster].hide(nodes.get(cluster, ()))
        self._hidden = nodes

    def minding_calendar(self, job: Job) -> AbstractContextManager[None]:
        """Hides just the nodes that the calendar closes to the job."""
        if not self.state.calendar:
            return nullcontext()
        entries = self.state.entries_closed_to(job, self.now_s)
        return self.avoiding(named_nodes(entry.place for entry in entries))

    def set_aside(self, nomination: Nomination) -> None:
        """Keeps the rest of the round off a nomination's nodes and victims."""
        self._take_pending()
        self.handled.update(victim.attempt.job for victim in nomination.victims)
        for node in nomination.booking.footprint.all_nodes():
            self._trial.exclude(node)
        for _, follower in nomination.followers:
            self.set_aside(follower)

    def admit(self, job: Job, nomination: Nomination, replaces: AttemptId | None = None) -> None:
        """Stops the victims, places the job, and then places the victims that go on elsewhere."""
        for victim in nomination.victims:
            self.stop(victim, job.id)
        self._place(job, nomination.booking, replaces, nomination.is_claim)
        for victim in nomination.victims:
            self._place_successor(victim.attempt, victim.successor)
        for follower in nomination.followers:
            self.admit(*follower)

    def relocate(self, stop: Stop, victims: tuple[Stop, ...] = ()) -> None:
        """Stops a gang for its own sake, or the hardware's. Its next place may be one that victims leave."""
        for victim in victims:
            self.stop(victim, stop.attempt.job.id)
        self.stop(stop, None)
        for stopped in (stop, *victims):
            self._place_successor(stopped.attempt, stopped.successor)

    def replace_stopped(self, attempt: Attempt, successor: Booking | None) -> None:
        """Books the next place of a gang whose stop an earlier step of the round has decided."""
        self._trial.count_gang(attempt, -1)
        self._leaving.append((attempt.footprint, self.state.accounts[attempt.job.tenant], attempt.charge))
        self._place_successor(attempt, successor)

    def stop(self, stop: Stop, preempted_by: str | None) -> None:
        """Asks a running gang to checkpoint, or aborts one that has not been committed."""
        attempt, job = stop.attempt, stop.attempt.job
        account = self.state.accounts[job.tenant]
        self._misses.clear()
        self.handled.add(job)
        if job.is_charged:
            self._uncounted.append((attempt, -1))
        if attempt.run is not None:
            save_by_s = self.now_s + self.state.grace_s(job)
            self.events.append(
                GangStopped(self.now_s, attempt.id, stop.ended_by, stop.reason, save_by_s, preempted_by)
            )
            self._leaving.append((attempt.footprint, account, attempt.charge))
            return
        self.events.append(GangAborted(self.now_s, attempt.id, stop.reason, preempted_by))
        self._trial.charge(account, attempt.charge, -1)
        if attempt.phase is not Phase.CLAIMED:
            self._leaving.append((attempt.footprint, account, {}))
            return
        self._take_pending()
        self._trial.release(attempt.footprint)
        if job.kind.hosted_by(attempt):
            self._trial.take(still_used := job.kind.hosted_footprint(attempt.footprint))
            self._leaving.append((still_used, account, {}))

    def _place_successor(self, attempt: Attempt, successor: Booking | None) -> None:
        if successor is not None:
            self._place(attempt.job, successor, attempt.id, is_claim=True)

    def _place(self, job: Job, booking: Booking, replaces: AttemptId | None, is_claim: bool) -> None:
        state, placement, footprint = self.state, booking.placement, booking.footprint
        attempt_id = state.next_attempt_id(job)
        hold_by_s = None if is_claim else self.now_s + state.config.policy.hold_timeout_s
        self.events.append(GangPlaced(self.now_s, attempt_id, placement, hold_by_s, replaces))
        self.handled.add(job)
        self._placed.append(footprint)
        self._workers_handled += _count_workers(footprint)
        if job.demand.workers:
            self._gpuless_workers[job.tenant, job.submission.slice] += job.demand.workers
        if spread := self.spread_of(job):
            spread.add(footprint)
        if job.is_charged:
            self._trial.charge(state.accounts[job.tenant], booking.charge)
            gang = Attempt(
                attempt_id, job, placement, footprint, booking.charge, Phase.CLAIMED, None, footprint.gpus, 0
            )
            self._uncounted.append((gang, 1))

    def _take_pending(self) -> None:
        if self._uncounted:
            self.count_gangs()
        while self._placed:
            self._trial.take(self._placed.pop())

    def count_gangs(self) -> None:
        """Brings the tenants' shares up to date. A job's turn, a search and `available_gpus` all do so."""
        uncounted, self._uncounted = self._uncounted, []
        for gang, times in uncounted:
            self._trial.count_gang(gang, times)


class _Turn:
    """Undoes one job's turn if it raises. It is a class because a generator costs three times as much."""

    __slots__ = ("_job", "_savepoint", "_tx")

    def __init__(self, tx: Transaction, job: Job, savepoint: _Savepoint) -> None:
        self._tx = tx
        self._job = job
        self._savepoint = savepoint

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        self._tx.fail_turn(self._job, error, self._savepoint)
        return True


def _leaving_gangs(state: RegionState) -> list[tuple[Footprint, Account, Amounts]]:
    root = state.tenancy.root  # an aborted gang is charged nothing, so its tenant may be gone
    return [
        (attempt.footprint, state.accounts.get(attempt.job.tenant, root), attempt.charge)
        for attempt in state.attempts.leaving
        if state.is_reachable(attempt)
    ]


def named_nodes(places: Iterable[Place]) -> dict[str, tuple[str, ...]]:
    """Returns the nodes that the places name, which leaves out the clusters that they take whole."""
    named: dict[str, tuple[str, ...]] = {}
    for place in places:
        for cluster, names in place.nodes.items():
            if names:
                named[cluster] = named.get(cluster, ()) + names
    return named


def _count_workers(footprint: Footprint) -> int:
    return sum([len(allocation.nodes) for allocation in footprint.nodes.values()])
