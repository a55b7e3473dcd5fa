"""What a reader may see, and how stored reasons and events are filtered for one.

A member sees its own subtrees whole, and the tenants above them and the hardware as totals. It gets no name
and no id of any other tenant or its jobs.

The log stores a reason as a code and a finished message. A member never gets a stored message that could name
another job: its cause is rebuilt from typed fields, without what the member may not see, and worded afresh.
"""

from collections.abc import Iterable
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from spanloom_gateway.core import faults
from spanloom_gateway.core.state.job import Job, Run
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.services import as_service, revision_of
from spanloom_schemas.api.jobs import HIDDEN_ID
from spanloom_schemas.log import decisions, observations
from spanloom_schemas.log.decisions import subject_of
from spanloom_schemas.log.reasons import (
    EVICTION_CODES,
    Displacement,
    Eviction,
    FabricFailure,
    JobRef,
    LateReplica,
    Reason,
    RolloutHalt,
)
from spanloom_schemas.spec.job import Rollout

_Event = decisions.Decision | observations.Observation
_MAX_REPLICAS_SEARCHED = 10_000
# These name no job and no tenant.
_HARDWARE_EVENTS = (
    decisions.ClusterFellSilent,
    decisions.ClusterHeard,
    decisions.ClusterLost,
    decisions.LogRestored,
    decisions.NodeJudged,
    decisions.NodesDrained,
    observations.HealthChanged,
    observations.NicHealthChanged,
    observations.SpineReported,
)


class Reader(Struct, frozen=True):
    """Who a query is answered for."""

    subtrees: tuple[str, ...] | None  # of which it is a member; None if it may see every tenant

    @property
    def sees_all(self) -> bool:
        return self.subtrees is None

    def sees(self, tenant: str) -> bool:
        return self.subtrees is None or any(is_within(tenant, subtree) for subtree in self.subtrees)

    def sees_job(self, state: RegionState, job_id: str) -> bool:
        return self.sees_all or (job_id in state.jobs and self.sees(state.jobs[job_id].tenant))

    def job_id(self, state: RegionState, job_id: str) -> str:
        """Returns the id, or HIDDEN_ID if the reader may not see the job."""
        return job_id if self.sees_job(state, job_id) else HIDDEN_ID

    def job_ref(self, job: JobRef | None) -> JobRef | None:
        """Returns the reference, or None if the reader may not see the job."""
        return job if job and self.sees(job.tenant) else None


AUDITOR = Reader(None)


class StoredReason(Struct, frozen=True, omit_defaults=True):
    """A reason from the log, with the typed fields that were stored beside it."""

    reason: Reason
    attempt: int | None = None  # the number of the attempt that it ended
    preemptor: JobRef | None = None
    back_to: int = 0  # of a halted rollout


def is_within(path: str, subtree: str) -> bool:
    """Returns whether a tenant is the subtree's root, or lies beneath it."""
    return f"{path}/".startswith(f"{subtree}/")


def job_ref(state: RegionState, job_id: str) -> JobRef:
    job = state.jobs.get(job_id)
    return JobRef(job_id, job.spec.name, job.tenant, job.submission.actor) if job else JobRef(job_id)


def reason_in_event(state: RegionState, event: _Event) -> StoredReason | None:
    if isinstance(event, decisions.RolloutHalted):
        return StoredReason(event.halt.reason, back_to=event.halt.back_to)
    if isinstance(event, decisions.GangStopped | decisions.GangAborted):
        return _reason_for_ending(state, event)
    reason = getattr(event, "reason", None)
    return StoredReason(reason) if reason else None


def run_reason(state: RegionState, job: Job, run: Run, reader: Reader) -> Reason | None:
    """Returns why a run was stopped, as the reader may see it."""
    stored = _reason_for_ending(state, run)
    return visible_reason(state, job, stored, reader) if stored else None


def visible_reason(state: RegionState, job: Job, stored: StoredReason, reader: Reader) -> Reason:
    """Returns a stored reason of a job that the reader sees, without what the reader may not see."""
    if reader.sees_all:
        return stored.reason
    try:
        return _rebuilt_reason(state, job, stored, reader)
    except Exception as error:
        faults.report(job.id, error)
        return faults.DEGRADED


def _rebuilt_reason(state: RegionState, job: Job, stored: StoredReason, reader: Reader) -> Reason:
    code = stored.reason.code
    if code in EVICTION_CODES:
        return _eviction(job, stored, reader).reason()
    if code == "fabric_failed":
        return FabricFailure(None).reason()
    # A stop with no preemptor was for the slice's own sake, so the reason that it quotes names no other job.
    if code == "displaced" and (stored.attempt is None or stored.preemptor):
        return _displacement(state, job, stored.reason, reader).reason()
    if code == "rollout_halted" and not job.membership.replica:  # a retired replica's has fixed words
        return RolloutHalt(_late_replica(state, job, stored, reader), stored.back_to).reason()
    return stored.reason


def visible_events(state: RegionState, events: Iterable[_Event], reader: Reader) -> list[_Event]:
    """Returns the events for a reader: for a member, the hardware's and those of its jobs in the state."""
    if reader.sees_all:
        return list(events)
    visible: list[_Event] = []
    for event in events:
        if isinstance(event, _HARDWARE_EVENTS):
            visible.append(event)
        elif (job := state.jobs.get(subject_of(event) or "")) and reader.sees(job.tenant):
            visible.append(_visible_event(state, job, event, reader))
    return visible


def _visible_event(state: RegionState, job: Job, event: _Event, reader: Reader) -> _Event:
    changes: dict[str, object] = {}
    if preemptor := getattr(event, "preempted_by", None):
        changes["preempted_by"] = reader.job_id(state, preemptor)
    if stored := reason_in_event(state, event):
        reason = visible_reason(state, job, stored, reader)
        if isinstance(event, decisions.RolloutHalted):
            changes["halt"] = replace(event.halt, reason=reason)
        else:
            changes["reason"] = reason
    return replace(event, **changes)


def _reason_for_ending(
    state: RegionState, ending: Run | decisions.GangStopped | decisions.GangAborted
) -> StoredReason | None:
    if ending.reason is None:
        return None
    preemptor = job_ref(state, ending.preempted_by) if ending.preempted_by else None
    return StoredReason(ending.reason, ending.attempt.number, preemptor)


# The log does not say which reason another one quotes, or to what size a gang was shrunk. The functions below
# word each candidate in the state, and take the one that gives the stored reason. If none does, the detail is
# left out.


def _eviction(job: Job, stored: StoredReason, reader: Reader) -> Eviction:
    code, number = stored.reason.code, stored.attempt
    before = after = None
    if code == "shrunk" and number and (before := _gpus(job, number)):
        candidates = (Eviction(code, stored.preemptor, before, gpus) for gpus in job.sizes)
        matching = (match.to_gpus for match in candidates if match.reason() == stored.reason)
        after = _gpus(job, number + 1) or next(matching, None)  # its successor is the next attempt
    return Eviction(code, reader.job_ref(stored.preemptor), before, after, job.membership.slice is not None)


def _gpus(job: Job, number: int) -> int | None:
    """Returns the size of one of the job's attempts, if that has run or is still live."""
    for attempt in (job.attempt, job.successor):
        if attempt and attempt.id.number == number:
            return attempt.gpus
    for run in reversed(job.runs):
        if run.attempt.number == number:
            return run.placement.gpus
    return None


def _displacement(state: RegionState, job: Job, reason: Reason, reader: Reader) -> Displacement:
    if slice_job := job.membership.slice:
        for run in reversed(slice_job.runs):
            if Displacement(slice_job.spec.name, run.reason).reason() == reason:
                return Displacement(slice_job.spec.name, run_reason(state, slice_job, run, reader))
    return Displacement()


def _late_replica(state: RegionState, job: Job, stored: StoredReason, reader: Reader) -> LateReplica | None:
    if (service := as_service(job)) is None:
        return None
    ready_within_s = (service.spec.rollout or Rollout()).ready_within_s
    for number in islice(reversed(range(service.made)), _MAX_REPLICAS_SEARCHED):
        replica = state.jobs.get(f"{job.id}-{number}")
        if not (replica and replica.reason and replica.reason.code == "rollout_halted"):
            continue
        back_off = replica.retries.back_off
        for cause in {None, back_off.reason if back_off else None, *(run.reason for run in replica.runs)}:
            late = LateReplica(replica.spec.name, revision_of(replica), ready_within_s, cause)
            if RolloutHalt(late, stored.back_to).reason() == stored.reason:
                shown = visible_reason(state, replica, StoredReason(cause), reader) if cause else None
                return replace(late, cause=shown)
    return None
