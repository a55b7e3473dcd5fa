"""What a change to a job's time limit must satisfy."""

from math import inf

from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.core.decide.validation import invalid_job
from spanloom_gateway.core.state.calendar import can_make_way
from spanloom_gateway.core.state.job import Attempt, Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.saving import cannot_save


def check_time_limit(state: RegionState, job: Job, limit_s: float, now_s: float) -> None:
    """Raises RefusedError unless the job, or each of an array's, may have this limit. 0 is none."""
    if job.spec.kind != "job":
        raise invalid_job("time_limit_s", f"that of a {job.spec.kind} cannot be changed")
    if job.attempt and job.attempt.run and job.attempt.run.ended_by == "time_limit":
        raise RefusedError(
            "conflict",
            f"{job.spec.name} has reached its time limit, and is being stopped; resubmit it with more",
        )
    for member in (job, *job.kind.members):
        for gang in filter(None, (member.attempt, member.successor)):
            if not gang.is_leaving:
                _check_gang(state, gang, limit_s or inf, now_s)


def _check_gang(state: RegionState, gang: Attempt, limit_s: float, now_s: float) -> None:
    job, start_s = gang.job, gang.run.start_s if gang.run else now_s
    if start_s + limit_s <= now_s:
        raise RefusedError(
            "conflict",
            f"time_limit_s: {job.spec.name} has run for {now_s - start_s:,.0f} s, so this would fail it at "
            "once; to stop it, suspend or cancel it",
        )
    if limit_s <= (job.spec.time_limit_s or inf):
        return
    longest_s = max(_leave_by_s(state, gang) - start_s - state.grace_s(job), job.spec.time_limit_s or 0)
    if limit_s > longest_s:
        raise RefusedError(
            "conflict",
            f"time_limit_s: {job.spec.name} is on GPUs that are reserved for other work, and cannot make "
            f"way; its limit can be at most {int(longest_s):,} s",
        )


def _leave_by_s(state: RegionState, gang: Attempt) -> float:
    """Returns when a gang that was let into a reserved place for its short limit must be gone."""
    job = gang.job
    passed = (each.place for each in state.reservations.by_key.values() if gang.serial > each.since)
    places = [place for place in passed if place and cannot_save(job)]
    if not can_make_way(job):
        places += [entry.place for entry in state.calendar.values() if entry.tenant != job.tenant]
    starts_s = (place.start_by_s for place in places if place.overlaps(gang.placement))
    return min((start_s for start_s in starts_s if start_s is not None), default=inf)
