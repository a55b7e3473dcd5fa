"""Where a job may start past a reservation or a calendar entry: only where it need not be killed for it."""

from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

from msgspec.structs import replace

from spanloom_gateway.core.decide.booking import AtCeiling, Booking, within_ceilings
from spanloom_gateway.core.decide.preemption.candidates import overdue_at_s
from spanloom_gateway.core.decide.scheduler.reservations import Reserver
from spanloom_gateway.core.decide.transaction import Nomination, Transaction, named_nodes
from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.elasticity import resized
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.queue import Request
from spanloom_gateway.core.state.region import RegionState
from spanloom_schemas.log.gang import Place

_Obstacle = TypeVar("_Obstacle")
_Found = TypeVar("_Found")


class Backfill:
    """One job's turn behind the calendar's entries and, if it cannot save, the holders of reservations."""

    def __init__(
        self, tx: Transaction, reserver: Reserver, job: Job, *, is_behind_holders: bool = True
    ) -> None:
        self.ceiling: AtCeiling | None = None  # that has held it back
        self._tx = tx
        self._reserver = reserver
        self._job = job
        self.holders = reserver.holders_ahead(job) if is_behind_holders else {}
        self.entries = tx.state.entries_closed_to(job, tx.now_s) if tx.state.calendar else []
        self._places: list[Place] | None = None

    @property
    def is_shut_out(self) -> bool:
        """Whether an entry leaves too few GPUs for the job, so that a reservation would be of no use."""
        built = self._tx.state.federation.built_gpus
        return any(self._job.sizes[0] > built - entry.gpus for entry in self.entries)

    def place(self, find: Callable[[Job], Nomination | _Obstacle]) -> Nomination | _Obstacle | None:
        """Calls `find` outside the holders' places. None means that a holder is why it found nothing."""
        if not (self.holders or self.entries):
            return find(self._job)
        known = self.places()
        found = outside = self._find_outside(known, find)
        if not isinstance(found, Nomination):
            is_own_ceiling = isinstance(found, AtCeiling) and not self.holders
            return None if known and not is_own_ceiling else found
        if any(names for place in known for names in place.nodes.values()):
            # With its nodes hidden, a place's racks look fuller than they are, and best fit is drawn to them.
            found = find(self._in_other_clusters(known))
        places = self.places(may_choose=True)
        if not isinstance(found, Nomination) or any(
            place.overlaps(found.booking.placement) for place in places
        ):
            found = outside if places == known else self._find_outside(places, find)
        if not isinstance(found, Nomination):
            return None
        self.ceiling = self._ceiling_in_the_way(found.booking)
        return None if self.ceiling else found

    def exempt_leaves(self, request: Request) -> int:
        """Returns a mask of the tenants whose jobs of this request may get past, though this job cannot.

        Such a job goes before a holder, has booked the place, can save, ends in time, or is older than a
        holder and overdue.
        """
        tx, state, leaves = self._tx, self._tx.state, self._reserver.holding_leaves()
        for tenant in filter(None, (entry.tenant for entry in self.entries)):
            leaves |= state.accounts[tenant].leaves
        start_by_s = max([place.start_by_s or 0 for place in self.places()], default=0)
        for pins_for_s, waiting in request.leaves_by_pin_s.items():
            if not pins_for_s or tx.now_s + pins_for_s <= start_by_s:
                leaves |= waiting
        youngest_s = max([holder.waiting_since_s for holder in self.holders], default=0)
        for job in request.by_wait:
            if job.waiting_since_s >= youngest_s:
                break
            if tx.now_s < (at_s := overdue_at_s(state, job)):
                tx.wake_at(at_s)
                break
            leaves |= state.accounts[job.tenant].leaves
        return leaves

    def places(self, *, may_choose: bool = False) -> list[Place]:
        """Returns the places to keep out of, except those that its time limit lets it leave in time."""
        if self._places is not None and not may_choose:
            return self._places
        tx, places = self._tx, [entry.place for entry in self.entries] if self.entries else []
        for holder, keys in self.holders.items():
            place = self._reserver.place_of(holder, keys, may_choose=may_choose)
            if place and not _ends_before(tx.state, self._job, place, tx.now_s):
                places.append(place)
        self._places = places
        return places

    def _find_outside(self, places: list[Place], find: Callable[[Job], _Found]) -> _Found:
        with self._tx.avoiding(named_nodes(places)):
            return find(self._in_other_clusters(places))

    def _in_other_clusters(self, places: list[Place]) -> Job:
        """Returns the job, kept out of the clusters that are reserved whole."""
        job = self._job
        whole = [cluster for place in places for cluster, names in place.nodes.items() if names is None]
        return replace(job, demand=_without_clusters(job.demand, tuple(whole))) if whole else job

    def _ceiling_in_the_way(self, booking: Booking) -> AtCeiling | None:
        """Returns a ceiling under which a holder waits for what the booking would take."""
        state = self._tx.state
        for holder, keys in self.holders.items() if state.tenancy.with_ceilings else ():
            least = resized(holder.demand, holder.sizes[0])
            found = within_ceilings(state.federation, state.accounts[holder.tenant], least)
            if (
                isinstance(found, AtCeiling)
                and (found.account.path, None) in keys
                and found.resource in booking.charge
            ):
                return found
        return None


@lru_cache(maxsize=1024)
def _without_clusters(demand: Demand, clusters: tuple[str, ...]) -> Demand:
    """Returns one object for equal demands, which look-ups then match by identity."""
    return replace(demand, excluded_clusters=demand.excluded_clusters + clusters)


def _ends_before(state: RegionState, job: Job, place: Place, now_s: float) -> bool:
    limit_s = job.spec.time_limit_s
    return bool(limit_s and now_s + limit_s + state.grace_s(job) <= (place.start_by_s or 0))
