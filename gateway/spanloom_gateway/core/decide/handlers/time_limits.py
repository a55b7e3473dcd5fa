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
        raise RefusedError("conflict", f"{job.spec.name} has reached its time limit, and is being stopped")
    for member in (job, *job.kind.members):
        for gang in filter(None, (member.attempt, member.successor)):
            if not gang.is_leaving:
                _check_gang(state, gang, limit_s or inf, now_s)


def _check_calendar(state: RegionState, gang: Attempt, start_s: float, limit_s: float) -> None:
    job, nodes = gang.job, gang.footprint.all_nodes()
    starts_s = [
        entry.spec.from_s
        for entry in state.calendar.values()
        if entry.tenant != job.tenant and not nodes.isdisjoint(entry.nodes)
    ]
    longest_s = max(min(starts_s, default=inf) - start_s - state.grace_s(job), job.spec.time_limit_s or 0)
    if limit_s > longest_s:
        raise RefusedError(
            "conflict",
            f"time_limit_s: {job.spec.name} runs on nodes that are booked or due for maintenance, and could "
            f"not make way; its limit can be at most {int(longest_s):,} s",
        )


def _check_gang(state: RegionState, gang: Attempt, limit_s: float, now_s: float) -> None:
    job, start_s = gang.job, gang.run.start_s if gang.run else now_s
    if start_s + limit_s <= now_s:
        raise RefusedError(
            "conflict",
            f"time_limit_s: {job.spec.name} has run for {now_s - start_s:,.0f} s, so this would fail it at "
            "once; to stop it, suspend or cancel it",
        )
    if limit_s > (job.spec.time_limit_s or inf) and not can_make_way(job):
        _check_calendar(state, gang, start_s, limit_s)
    if limit_s <= (job.spec.time_limit_s or inf) or not cannot_save(job):
        return
    # Or a short limit would get a job past a reservation, and a longer one then keep the holder waiting.
    for reservation in state.reservations.by_key.values():
        place = reservation.place
        if place and place.start_by_s and gang.serial > reservation.since and place.overlaps(gang.placement):
            longest_s = max(place.start_by_s - start_s - state.grace_s(job), job.spec.time_limit_s or 0)
            if limit_s > longest_s:
                raise RefusedError(
                    "conflict",
                    f"time_limit_s: {job.spec.name} started on GPUs that are reserved for another job, "
                    f"because it would end in time; its limit can be at most {int(longest_s):,} s",
                )
