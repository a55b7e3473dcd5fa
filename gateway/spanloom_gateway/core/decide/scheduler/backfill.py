"""Where a job that cannot save may start past a reservation: only where the holder need not kill it."""

from collections.abc import Callable
from math import inf
from typing import TypeVar

from msgspec.structs import replace

from spanloom_gateway.core.decide.booking import AtCeiling, Booking, within_ceilings
from spanloom_gateway.core.decide.scheduler.reservations import Reserver
from spanloom_gateway.core.decide.transaction import Nomination, Transaction
from spanloom_gateway.core.elasticity import resized
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_schemas.log.gang import Place

_Obstacle = TypeVar("_Obstacle")


class Backfill:
    """One job's turn behind the holders of reservations."""

    def __init__(self, tx: Transaction, reserver: Reserver, job: Job) -> None:
        self.ceiling: AtCeiling | None = None  # that has held it back
        self._tx = tx
        self._reserver = reserver
        self._job = job
        self.holders = reserver.holders_ahead(job)

    def place(self, find: Callable[[Job], Nomination | _Obstacle]) -> Nomination | _Obstacle | None:
        """Calls `find` outside the holders' places. None means that a holder is why it found nothing."""
        if not self.holders:
            return find(self._job)
        known = self._places(may_choose=False)
        found = find(self._outside(known))  # hiding single nodes takes time, and is seldom needed
        if not isinstance(found, Nomination):
            return None if known else found
        places = self._places(may_choose=True)
        if any(_is_in(place, found.booking) for place in places):
            clusters = self._tx.state.clusters
            named = (
                clusters[cluster].nodes[name]
                for place in places
                for cluster, names in place.nodes.items()
                for name in names or ()
            )
            with self._tx.avoiding(named):
                found = find(self._outside(places))
        if not isinstance(found, Nomination):
            return None
        self.ceiling = self._ceiling_in_the_way(found.booking)
        return None if self.ceiling else found

    def _places(self, *, may_choose: bool) -> list[Place]:
        """Returns the holders' places, except those that the job's time limit lets it leave in time."""
        places = (
            self._reserver.place_of(holder, keys, may_choose=may_choose)
            for holder, keys in self.holders.items()
        )
        return [
            place
            for place in places
            if place and not _ends_before(self._tx.state, self._job, place, self._tx.now_s)
        ]

    def _outside(self, places: list[Place]) -> Job:
        job, whole = (
            self._job,
            [cluster for place in places for cluster, nodes in place.nodes.items() if nodes is None],
        )
        return (
            replace(
                job, demand=replace(job.demand, excluded_clusters=(*job.demand.excluded_clusters, *whole))
            )
            if whole
            else job
        )

    def _ceiling_in_the_way(self, booking: Booking) -> AtCeiling | None:
        """Returns a ceiling under which a holder waits for what the booking would take."""
        state = self._tx.state
        for holder, keys in self.holders.items():
            least = resized(holder.demand, holder.sizes[0])
            found = within_ceilings(state.federation, state.accounts[holder.tenant], least)
            if (
                isinstance(found, AtCeiling)
                and (found.account.path, None) in keys
                and found.resource in booking.charge
            ):
                return found
        return None


def _ends_before(state: RegionState, job: Job, place: Place, now_s: float) -> bool:
    return now_s + (job.spec.time_limit_s or inf) + state.grace_s(job) <= (place.start_by_s or 0)


def _is_in(place: Place, booking: Booking) -> bool:
    for part in booking.placement.parts:
        names = place.nodes.get(part.cluster, ())
        if names is None or not set(names).isdisjoint(part.nodes):
            return True
    return False
