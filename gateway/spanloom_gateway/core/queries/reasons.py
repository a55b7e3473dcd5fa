"""Why a job is not running. It is worked out on demand, so that waiting adds nothing to the log."""

from collections.abc import Hashable
from contextlib import suppress
from functools import partial

from spanloom_gateway.core import effort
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
from spanloom_gateway.core.decide.scheduler.nomination import by_preempting, in_free_room
from spanloom_gateway.core.decide.transaction import Nomination, Transaction
from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.elasticity import resized
from spanloom_gateway.core.placement.diagnosis.wording import describe_miss
from spanloom_gateway.core.placement.search import Miss, find_any_placement
from spanloom_gateway.core.queries.calendar import why_kept_out
from spanloom_gateway.core.queries.outlook import BEHIND_RESERVATION, is_held_back
from spanloom_gateway.core.queries.services import service_reason
from spanloom_gateway.core.queries.slices import why_not_growing, why_waiting_in
from spanloom_gateway.core.queries.visibility import Reader, StoredReason, job_ref, run_reason, visible_reason
from spanloom_gateway.core.state.accounts import Account
from spanloom_gateway.core.state.arrays import as_array
from spanloom_gateway.core.state.faults import awaited_nodes
from spanloom_gateway.core.state.job import Attempt, Job, Phase
from spanloom_gateway.core.state.queue import QUEUE_DEPTH
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.saving import cannot_save
from spanloom_gateway.core.state.services import as_service
from spanloom_gateway.core.state.slices import YIELDED, as_slice, slice_of
from spanloom_schemas.errors import count, first_few
from spanloom_schemas.log.reasons import JobRef, Reason
from spanloom_schemas.values import from_milli

_ABOUT_TO_START = Reason("about_to_start", "there is room, and the next round places it")
_ABOUT_TO_CLAIM = Reason("about_to_start", "it fits its floor, and the next round makes room for it")
_MAX_BLOCKERS_NAMED = 10
_STANDS_ASIDE = Reason(
    YIELDED, "its jobs await others that needed its GPUs; it queues again when it has a job to run"
)


class Reasons:
    """Finds jobs' reasons, with one search for all jobs that are alike. Valid until the state changes."""

    def __init__(self, state: RegionState, *, is_thorough: bool = False) -> None:
        self._state = state
        self._is_thorough = is_thorough  # or else a long search for victims is given up
        self._waits: dict[Hashable, Reason] = {}  # these name no other job, so all readers share them
        self._rooms: dict[Demand, bool] = {}

    def of(self, job: Job, reader: Reader) -> Reason | None:
        """Returns why the job waits, is stopping or has ended, or None if there is nothing to explain."""
        state = self._state
        if job.attempt is not None:
            return _attempt_reason(state, job.attempt, reader)
        if job.outcome is not None:
            return visible_reason(state, job, StoredReason(job.reason), reader) if job.reason else None
        if job.suspended:
            return Reason("suspended", "suspended until it is resumed")
        if array := as_array(job):
            return None if array.has_started else self.of(next(iter(array.members)), reader)
        if service := as_service(job):
            return service_reason(state, job, service, reader, partial(self.of, reader=reader))
        return self._of_waiting(job, reader)

    def _of_waiting(self, job: Job, reader: Reader) -> Reason:
        state = self._state
        if job.dependencies and (awaited := job.dependencies.awaited):
            if job.dependencies.failure:
                return job.dependencies.failure
            names = first_few([state.jobs[job_id].spec.name for job_id in awaited])
            return Reason("awaiting_dependency", f"it starts after {names}, which must succeed first")
        if (own := as_slice(job)) and own.stands_aside:
            return _STANDS_ASIDE
        if job.runs_unknown:
            return Reason("running_unknown", "an edge still runs an attempt that the restored log has lost")
        if unconfirmed := ", ".join(sorted(state.contact.unconfirmed)):
            return Reason("awaiting_edges", f"the log was restored, and {unconfirmed} must say what it runs")
        if back_off := job.retries.back_off:
            cause = visible_reason(state, job, StoredReason(back_off.reason), reader)
            return Reason("backing_off", f"will try again after a pause: {cause.message}")
        if reason := self._at_a_limit(job):
            return reason
        if slice_ := slice_of(job):
            key = (slice_, job.demand, job.sizes, job.spec.preemptible, cannot_save(job))
            return self._waits.get(key) or self._waits.setdefault(key, why_waiting_in(slice_, job))
        reason = self._of_queued(job)
        return self._despite_room(job) if reason is _ABOUT_TO_START else reason

    def _despite_room(self, job: Job) -> Reason:
        state, reason = self._state, _ABOUT_TO_START
        bucket = state.queue.bucket_of.get(job)
        if entries := state.entries_closed_to(job, state.now_s):
            if (alike := (bucket, *entries)) not in self._waits:
                self._waits[alike] = why_kept_out(state, job, entries) or reason
            if self._waits[alike] is not reason:
                return self._waits[alike]
        if bucket not in self._waits:
            self._waits[bucket] = BEHIND_RESERVATION if is_held_back(state, job) else reason
        return self._waits[bucket]

    def _at_a_limit(self, job: Job) -> Reason | None:
        state, slice_ = self._state, slice_of(job)
        if job.demand.workers and state.clusters and job.demand.workers > state.gpuless_workers_left(job):
            limit = state.max_gpuless_workers(slice_)
            return Reason(
                "too_many_workers", f"{job.tenant} may run {count(limit, 'worker')} with no GPUs at a time"
            )
        queue = slice_.queue if slice_ else state.queue
        if (bucket := queue.bucket_of.get(job)) and bucket not in queue.front(bucket.account):
            return Reason(
                "deep_in_queue", f"jobs of {QUEUE_DEPTH} other shapes are ahead of it in its tenant"
            )
        return None

    def _of_queued(self, job: Job) -> Reason:
        state, account = self._state, self._state.accounts[job.tenant]
        if job.spec.preemptible and not account.has_ceiling and self._has_room(job):
            return _ABOUT_TO_START  # the usual answer to a submission, so it skips the floor test
        claim = floor_claim(state, account, job)
        key = (job.tenant, job.demand, job.sizes, job.spec.preemptible, claim, claim and job.rank)
        if key not in self._waits:
            self._waits[key] = why_never(state, account, job.spec, job.demand) or _why_queued(
                state, account, job, claim, self._is_thorough
            )
        return self._waits[key]

    def _has_room(self, job: Job) -> bool:
        demand = resized(job.demand, job.sizes[0])
        if demand not in self._rooms:
            self._rooms[demand] = not isinstance(find_any_placement(self._state.federation, demand), Miss)
        return self._rooms[demand]


def _why_queued(
    state: RegionState, account: Account, job: Job, claim: FloorClaim | None, is_thorough: bool
) -> Reason:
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
    reason = _why_unbooked(state, account, demand, found)
    if not (claim and isinstance(found, Miss)) or is_unreported:
        return reason
    if is_thorough:
        return _why_floor_waits(state, job, claim, reason)
    with suppress(effort.TooLong), effort.Limit():
        return _why_floor_waits(state, job, claim, reason)
    return Reason(reason.code, f"it fits its floor, so it evicts others if that makes room; {reason.message}")


def _why_floor_waits(state: RegionState, job: Job, claim: FloorClaim, miss: Reason) -> Reason:
    """Looks for victims as a round would, since the job may be asked about before its first round."""
    effort.spend(len(state.attempts))
    with Transaction(state, state.now_s, find_any_placement) as tx, tx.minding_calendar(job):
        if isinstance(in_free_room(tx, job, claim), Nomination) or by_preempting(tx, job, claim):
            return _ABOUT_TO_CLAIM
    return Reason(
        "floor_blocked", f"it fits its floor, but no eviction that is allowed would make room; {miss.message}"
    )


def _why_unbooked(state: RegionState, account: Account, demand: Demand, found: Miss | AtCeiling) -> Reason:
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


def _attempt_reason(state: RegionState, attempt: Attempt, reader: Reader) -> Reason | None:
    if silent := [cluster for cluster in attempt.footprint.nodes if cluster in state.silent]:
        return Reason("cluster_silent", f"nothing is heard from {', '.join(silent)}; its GPUs stay booked")
    slice_ = as_slice(attempt.job)  # it cannot be repaired until its jobs have left the node
    for gang in (attempt, *(slice_.attempts if slice_ else ())):
        if nodes := awaited_nodes(state, gang):
            return _awaiting_proof(nodes, gang.clusters[0])
    if attempt.phase is Phase.CLAIMED:
        leaving = (blockers(state, attempt) or [])[:_MAX_BLOCKERS_NAMED]
        return _awaiting_vacancy([reader.job_ref(job_ref(state, gang.job.id)) for gang in leaving])
    if reason := why_not_growing(state, attempt, reader):
        return reason
    if attempt.phase is Phase.COMMITTED and (crash := attempt.crash):
        message = (
            f"in {crash.cluster}: {crash.message}; its edge is checking whether the hardware is to blame"
        )
        return Reason("awaiting_verdict", message)
    if attempt.run:
        flag = None if attempt.is_leaving else attempt.stall
        return flag or run_reason(state, attempt.job, attempt.run, reader)
    wait = attempt.awaits_fabric
    return visible_reason(state, attempt.job, StoredReason(wait), reader) if wait else None


def _awaiting_proof(nodes: list[str], cluster: str) -> Reason:
    return Reason(
        "node_unreachable",
        f"its workers may still run on {first_few(nodes)} in {cluster}, which Kubernetes cannot reach; "
        "it waits until the node is back, is deleted, or has the taint node.kubernetes.io/out-of-service",
    )


def _awaiting_vacancy(leaving: list[JobRef | None]) -> Reason:
    """Words a claim's wait for these jobs. None stands for a job that the reader may not see."""
    names = ", ".join(job.name for job in leaving if job)
    if None not in leaving:
        when = f"{names or 'the last job'} has left"
    else:
        when = f"{names} and the other jobs there have left" if names else "the jobs there have left"
    return Reason("awaiting_vacancy", f"its place is booked, and it starts when {when}")
