"""Why a job is not running. Worked out from the state on demand, so that waiting adds nothing to the log."""

from collections.abc import Hashable

from spanloom_gateway.core.decide.admission import why_never
from spanloom_gateway.core.decide.booking import (
    AtCeiling,
    Booking,
    FloorClaim,
    find_booking,
    floor_claim,
    within_ceilings,
)
from spanloom_gateway.core.decide.claims import blockers
from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.elasticity import resized
from spanloom_gateway.core.placement.diagnosis.wording import describe_miss
from spanloom_gateway.core.placement.search import Miss, find_any_placement
from spanloom_gateway.core.queries.services import shortfall
from spanloom_gateway.core.queries.slice_waits import wait_in, wait_to_grow
from spanloom_gateway.core.state.accounts import Account
from spanloom_gateway.core.state.arrays import Array, as_array
from spanloom_gateway.core.state.job import Attempt, Job, Phase
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.services import as_service
from spanloom_gateway.core.state.slices import as_slice, slice_of
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.values import from_milli

_ABOUT_TO_START = Reason("about_to_start", "there is room, and the next round places it")


class Reasons:
    """Good for one reading of the state: jobs that are alike share a search."""

    def __init__(self, state: RegionState) -> None:
        self._state = state
        self._waits: dict[Hashable, Reason] = {}
        self._rooms: dict[Demand, bool] = {}

    def of(self, job: Job) -> Reason | None:
        if job.attempt is not None:
            return _attempt_reason(self._state, job.attempt)
        if job.outcome is not None:
            return job.reason
        if job.suspended:
            return Reason("suspended", "suspended until it is resumed")
        if array := as_array(job):
            return self._of_array(array)
        if service := as_service(job):
            return shortfall(job, service, self.of)
        if job.runs_unknown:
            return Reason("running_unknown", "an edge still runs an attempt that the restored log has lost")
        if unconfirmed := ", ".join(sorted(self._state.contact.unconfirmed)):
            return Reason("awaiting_edges", f"the log was restored, and {unconfirmed} must say what it runs")
        if job.retries.back_off is not None:
            return Reason(
                "backing_off", f"will try again after a pause: {job.retries.back_off.reason.message}"
            )
        return self._of_waiting(job)

    def _of_array(self, array: Array) -> Reason | None:
        return None if array.has_started else self.of(next(iter(array.members)))

    def _of_waiting(self, job: Job) -> Reason:
        if (own := slice_of(job)) is not None:
            inside = (own, job.demand, job.sizes, job.spec.preemptible)
            return self._waits.get(inside) or self._waits.setdefault(inside, wait_in(own, job))
        state, account = self._state, self._state.accounts[job.tenant]
        if job.spec.preemptible and not account.has_ceiling and self._has_room(job):
            return _ABOUT_TO_START  # what most submissions are told, so it is kept cheap
        claim = floor_claim(state, account, job)
        key = (job.tenant, job.demand, job.sizes, job.spec.preemptible, claim)
        if key not in self._waits:
            self._waits[key] = why_never(state, account, job.spec, job.demand) or _wait(
                state, account, job, claim
            )
        return self._waits[key]

    def _has_room(self, job: Job) -> bool:
        demand = resized(job.demand, job.sizes[0])
        if demand not in self._rooms:
            self._rooms[demand] = not isinstance(find_any_placement(self._state.federation, demand), Miss)
        return self._rooms[demand]


def _wait(state: RegionState, account: Account, job: Job, claim: FloorClaim | None) -> Reason:
    fits_floor = claim is not None
    demand = claim.demand if claim and not job.spec.preemptible else resized(job.demand, job.sizes[0])
    found = find_booking(state.federation, account, demand, find_any_placement)
    is_unreported = isinstance(found, Miss) and found.cause == "never_fits"
    if not (job.spec.preemptible or fits_floor or is_unreported):
        return Reason(
            "outside_floor", f"it is not preemptible, so it waits until it fits the floor of {account.path}"
        )
    if isinstance(found, Booking):
        return _ABOUT_TO_START
    reason = _describe_wait(state, account, demand, found)
    if fits_floor and isinstance(found, Miss) and not is_unreported:
        return Reason(
            "floor_blocked",
            f"it fits its floor, but no eviction that is allowed would make room; {reason.message}",
        )
    return reason


def _describe_wait(state: RegionState, account: Account, demand: Demand, found: Miss | AtCeiling) -> Reason:
    if isinstance(found, AtCeiling):
        owner, resource = found.account, found.resource
        used, ceiling = from_milli(owner.used.get(resource, 0)), from_milli(owner.ceiling[resource])
        return Reason(
            "at_ceiling",
            f"{owner.path} uses {used} of its ceiling of {ceiling} {resource}, which this job would pass",
        )
    unreported = [cluster for cluster in demand.clusters if cluster not in state.clusters]
    if found.cause == "never_fits" and unreported:
        return Reason("cluster_unreported", f"waiting for {', '.join(unreported)} to report")
    searched = within_ceilings(state.federation, account, demand)
    assert isinstance(searched, Demand), "a search that missed was inside the ceilings"
    return describe_miss(state.federation, searched, found)


def _attempt_reason(state: RegionState, attempt: Attempt) -> Reason | None:
    if silent := [cluster for cluster in attempt.footprint.nodes if cluster in state.silent]:
        return Reason("cluster_silent", f"nothing is heard from {', '.join(silent)}; its GPUs stay booked")
    if attempt.phase is Phase.CLAIMED:
        names = ", ".join(blocker.job.spec.name for blocker in (blockers(state, attempt) or [])[:10])
        return Reason(
            "awaiting_vacancy", f"its place is booked, and it starts when {names or 'the last job'} has left"
        )
    if (own := as_slice(attempt.job)) and own.is_open and attempt.gpus < own.job.spec.gpus:
        return wait_to_grow(state, own, attempt)
    return attempt.run.reason if attempt.run else attempt.awaits_fabric
