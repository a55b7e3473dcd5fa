"""The region as a round has left it so far: its decisions, and their effects tried out on the state."""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct

from spanloom_gateway.core.booking import AtCeiling, Booking, find_booking
from spanloom_gateway.core.claims import soon_gone
from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.fairness.accounts import Account
from spanloom_gateway.core.fairness.resources import Amounts
from spanloom_gateway.core.job import Attempt, Job, Phase
from spanloom_gateway.core.placement.cost.model import MAX_WORK
from spanloom_gateway.core.placement.search import Choice, Miss, Search, find_any_placement
from spanloom_gateway.core.services.replicas import revision_of
from spanloom_gateway.core.services.spreading import Crowd
from spanloom_gateway.core.state import RegionState
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.footprint import Footprint
from spanloom_gateway.core.trial import Trial
from spanloom_schemas.log.decisions import Decision, GangAborted, GangPlaced, GangStopped
from spanloom_schemas.log.gang import AttemptId, EndedBy
from spanloom_schemas.log.reasons import Reason

_MAX_WORKERS_PER_ROUND = 3000


class Ousting(Struct, frozen=True):
    """A gang that must checkpoint and stop, and where its job goes on, if anywhere."""

    attempt: Attempt
    ended_by: EndedBy
    reason: Reason
    successor: Booking | None = None


class Start(Struct, frozen=True):
    booking: Booking
    is_claim: bool  # on what others have yet to leave
    oustings: tuple[Ousting, ...] = ()
    followers: tuple[tuple[Job, "Start"], ...] = ()  # replicas of the same service, from the same search


class Board:
    def __init__(
        self, state: RegionState, now_s: float, search: Search, trial: Trial, busy: set[Job]
    ) -> None:
        self.state = state
        self.now_s = now_s
        self.events: list[Decision] = []
        self.busy = busy  # jobs that this round has dealt with
        self._workers_handled = 0  # placed, or tried as gone
        self._weighing_work = 0
        self._search = search
        self._trial = trial
        root = state.tenancy.root  # an aborted gang is charged nothing, so its tenant may be gone
        self._leaving: list[tuple[Footprint, Account, Amounts]] = [
            (attempt.footprint, state.accounts.get(attempt.job.tenant, root), attempt.charge)
            for attempt in soon_gone(state)
        ]
        self._untaken: list[Footprint] = []  # a round's last placement need never be tried out
        self._misses: dict[Demand, Miss] = {}
        self._crowds: dict[tuple[str, int], Crowd] = {}  # by service and revision

    @property
    def unkept_gpus(self) -> int:
        """No job larger than this can start without an eviction."""
        return self.state.federation.built_gpus - self.state.tenancy.root.kept.get("gpus", 0) // 1000

    @property
    def is_spent(self) -> bool:
        """Whether the round has held the thread so long that the rest must wait for the next."""
        is_long = self._workers_handled >= _MAX_WORKERS_PER_ROUND or 2 * self._weighing_work > MAX_WORK
        return is_long and bool(self.events)  # or there would be no next

    def leaving_gpus(self, cluster: str) -> int:
        return sum(footprint.gpus_in((cluster,)) for footprint, _, _ in self._leaving)

    def crowd_of(self, job: Job) -> Crowd | None:
        """For a replica: where the others of its revision are. The rest are to go."""
        if job.as_replica is None:
            return None
        service, revision = key = job.as_replica.service, job.as_replica.revision
        if key not in self._crowds:
            alike = (
                each for each in self.state.services.live[service].replicas if revision_of(each) == revision
            )
            gangs = (each.successor or each.attempt for each in alike)
            kept = (gang.footprint for gang in gangs if gang and gang.is_kept)
            self._crowds[key] = Crowd(self.state.federation, kept)
        return self._crowds[key]

    def book(
        self, account: Account, demand: Demand, crowd: Crowd | None = None
    ) -> Booking | Miss | AtCeiling:
        """On what is free just now, and away from the crowd."""
        self._catch_up()
        search = crowd.spreading(self._counted_search) if crowd else self._counted_search
        return find_booking(self.state.federation, account, demand, search)

    def book_roughly(self, account: Account, demand: Demand) -> Booking | None:
        """For trying many sets of victims."""
        self._catch_up()
        found = find_booking(self.state.federation, account, demand, find_any_placement)
        return found if isinstance(found, Booking) else None

    def find_room(
        self, account: Account, demand: Demand, crowd: Crowd | None = None
    ) -> Start | Miss | AtCeiling:
        """On free GPUs or else on those being vacated, with no eviction."""
        if not account.has_ceiling and (miss := self._misses.get(demand)):
            return miss
        found = self.book(account, demand, crowd)
        if isinstance(found, Booking):
            return Start(found, is_claim=False)
        if self._leaving and demand.gpus <= self.unkept_gpus:
            with self.once_vacated():
                found = self.book(account, demand, crowd)
        if isinstance(found, Booking):
            return Start(found, is_claim=True)
        if isinstance(found, Miss) and not account.has_ceiling:
            self._misses[demand] = found
        return found

    @contextmanager
    def once_vacated(self) -> Iterator[Trial]:
        """The region as it will be when the gangs that are leaving have gone."""
        self._catch_up()
        with Trial() as trial:
            for footprint, account, charge in self._leaving:
                trial.release(footprint)
                trial.charge(account, charge, -1)
                self._workers_handled += _workers(footprint)
            yield trial

    def start(self, job: Job, start: Start) -> None:
        for ousting in start.oustings:
            self._stop(ousting, job.id)
        self._place(job, start.booking, None, start.is_claim)
        for ousting in start.oustings:
            self._go_on(ousting)
        for follower in start.followers:
            self.start(*follower)

    def relocate(self, ousting: Ousting, victims: tuple[Ousting, ...] = ()) -> None:
        """Stop a gang for its own sake, or the hardware's. Its next place may be one that victims leave."""
        for victim in victims:
            self._stop(victim, ousting.attempt.job.id)
        self._stop(ousting, None)
        for each in (ousting, *victims):
            self._go_on(each)

    def follow_stop(self, attempt: Attempt, successor: Booking | None) -> None:
        """For a gang whose stop this round has decided already."""
        self._trial.leave(self.state.tenancy, attempt)
        self._leaving.append((attempt.footprint, self.state.accounts[attempt.job.tenant], attempt.charge))
        if successor is not None:
            self._place(attempt.job, successor, attempt, is_claim=True)

    def _stop(self, ousting: Ousting, for_job: str | None) -> None:
        attempt, state = ousting.attempt, self.state
        account = state.accounts[attempt.job.tenant]
        self._catch_up()
        self._misses.clear()
        self.busy.add(attempt.job)
        self._trial.leave(state.tenancy, attempt)
        if attempt.run is not None:
            save_by_s = self.now_s + state.grace_s(attempt.job)
            self.events.append(
                GangStopped(self.now_s, attempt.id, ousting.ended_by, ousting.reason, save_by_s, for_job)
            )
            self._leaving.append((attempt.footprint, account, attempt.charge))
            return
        self.events.append(GangAborted(self.now_s, attempt.id, ousting.reason, for_job))
        self._trial.charge(account, attempt.charge, -1)
        if attempt.phase is not Phase.CLAIMED:
            self._leaving.append((attempt.footprint, account, {}))
            return
        self._trial.release(attempt.footprint)
        if (own := attempt.job.as_slice) and attempt.bears_jobs:
            self._trial.take(still_used := own.under_jobs(attempt.footprint))
            self._leaving.append((still_used, account, {}))

    def _go_on(self, ousting: Ousting) -> None:
        if ousting.successor is not None:
            self._place(ousting.attempt.job, ousting.successor, ousting.attempt, is_claim=True)

    def _place(self, job: Job, booking: Booking, replaced: Attempt | None, is_claim: bool) -> None:
        state = self.state
        attempt_id = AttemptId(job.id, state.incarnation, job.attempts + 1)
        hold_by_s = None if is_claim else self.now_s + state.config.policy.hold_timeout_s
        self.events.append(
            GangPlaced(
                self.now_s, attempt_id, booking.placement, hold_by_s, replaced.id if replaced else None
            )
        )
        self.busy.add(job)
        self._untaken.append(booking.footprint)
        self._workers_handled += _workers(booking.footprint)
        if crowd := self.crowd_of(job):
            crowd.add(booking.footprint)
        self._trial.charge(state.accounts[job.tenant], booking.charge)
        footprint = booking.footprint
        tentative = Attempt(
            attempt_id,
            job,
            booking.placement,
            footprint,
            booking.charge,
            Phase.CLAIMED,
            None,
            footprint.gpus,
            0,
        )
        self._trial.join(state.tenancy, tentative)

    def _counted_search(self, federation: Federation, demand: Demand) -> Choice | Miss:
        found = self._search(federation, demand)
        if isinstance(found, Choice):
            self._weighing_work += found.work
        return found

    def _catch_up(self) -> None:
        while self._untaken:
            self._trial.take(self._untaken.pop())


def _workers(footprint: Footprint) -> int:
    return sum(len(holds.nodes) for holds in footprint.nodes.values())
