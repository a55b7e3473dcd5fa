"""Moves a job on when its edges have answered or a deadline has passed: commit, abort, stop, retry."""

from spanloom_gateway.core.circuits.driving import why_given_up
from spanloom_gateway.core.job import Attempt, Job, Phase, Run
from spanloom_gateway.core.services.replicas import OWN_ENDINGS, failures_before
from spanloom_gateway.core.slices.book import Slice
from spanloom_gateway.core.state import RegionState
from spanloom_schemas.log.decisions import (
    BackOffEnded,
    Decision,
    GangAborted,
    GangCommitted,
    GangReleased,
    GangStopped,
    GraceExpired,
    JobBackedOff,
    JobFailed,
    JobSucceeded,
    PartGivenUp,
)
from spanloom_schemas.log.gang import EndedBy
from spanloom_schemas.log.observations import PartRefused
from spanloom_schemas.log.reasons import Reason

_FIRST_BACK_OFF_S = 1
_LONGEST_BACK_OFF_S = 300
_EXITED = Reason("exited", "its workers exited, and a replica is meant to run on")
_SUSPENDED = Reason("suspended", "the job was suspended")
_DISPLACED = Reason("displaced", "its slice gave up these GPUs")


def progress(state: RegionState, job: Job, now_s: float) -> list[Decision]:
    """The next step of a job that is due. There is always one, or the job would stay due for ever."""
    attempt = job.attempt
    if (expiry := job.as_slice and job.as_slice.expiry()) and expiry[0] <= now_s:
        return _expire(job, expiry[1], now_s)
    pause_end_s = job.as_slice.pause_end_s() if job.as_slice else None
    if attempt is None or (pause_end_s is not None and pause_end_s <= now_s):
        return [BackOffEnded(now_s, job.id)]
    if attempt.give_up is not None and attempt.give_up[0] <= now_s:
        return [PartGivenUp(now_s, attempt.id, attempt.give_up[1])]
    if attempt.run is None:
        return _before_commit(attempt, now_s)
    if attempt.phase is Phase.COMMITTED and not (attempt.all_gone and attempt.first_setback() is None):
        return [_stop(state, attempt, now_s)]
    if attempt.can_be_released:
        return _release(attempt, attempt.run, now_s)
    return [GraceExpired(now_s, attempt.id)]


def _expire(job: Job, key: str, now_s: float) -> list[Decision]:
    reason = Reason("slice_expired", f"the slice reached its `{key}` of {getattr(job.spec, key):g} s")
    events: list[Decision] = [JobSucceeded(now_s, job.id, reason)]
    if job.attempt is not None and job.attempt.phase is Phase.COMMITTED:
        events.append(GangStopped(now_s, job.attempt.id, "time_limit", reason))
    return events


def _displace(state: RegionState, attempt: Attempt, own: Slice, now_s: float) -> GangStopped:
    """It has no longer to save than its slice has, for others may be waiting for these GPUs."""
    save_by_s = now_s + min(state.grace_s(attempt.job), state.grace_s(own.job))
    run = own.ground.run if own.ground else None
    if run is None or run.reason is None:
        return GangStopped(now_s, attempt.id, "migrated", _DISPLACED, save_by_s)
    reason = Reason(_DISPLACED.code, f"slice {own.job.spec.name}: {run.reason.message}")
    ended_by: EndedBy = "preempted" if run.preempted_by else "migrated"
    ended_by = "cancelled" if attempt.job.outcome else ended_by
    return GangStopped(now_s, attempt.id, ended_by, reason, save_by_s, run.preempted_by)


def _before_commit(attempt: Attempt, now_s: float) -> list[Decision]:
    job = attempt.job
    if job.suspended or attempt.fault:
        return [GangAborted(now_s, attempt.id, attempt.fault or _SUSPENDED)]
    if attempt.is_displaced:
        return [GangAborted(now_s, attempt.id, _DISPLACED)]
    report = next(iter(attempt.gone.values()), None)
    if report is None and attempt.awaits_fabric:
        reason = why_given_up(attempt.awaits_fabric)
        pause = JobBackedOff(now_s, job.id, reason, now_s + back_off_s(job.setbacks))
        return [GangAborted(now_s, attempt.id, reason), pause]
    if report is None and attempt.all_held:
        commit = GangCommitted(now_s, attempt.id, now_s + job.spec.start_timeout_s, attempt.rendezvous)
        has_retreated = job.as_slice is not None and attempt.gpus < job.spec.gpus
        return [commit, BackOffEnded(now_s, job.id)] if job.back_off and not has_retreated else [commit]

    clusters: list[str] = []
    nodes: list[tuple[str, str]] = []
    if isinstance(report, PartRefused):
        reason = Reason(report.reason.code, f"{report.cluster} refused its part: {report.reason.message}")
        if report.lasting and job.as_replica is None:
            return [GangAborted(now_s, attempt.id, reason), JobFailed(now_s, job.id, reason)]
        nodes = [(report.cluster, node) for node in report.nodes]
        clusters = [] if nodes else [report.cluster]
    elif report is not None:
        reason = Reason(
            "hold_lost", f"{report.cluster} let go of its part: {report.message or report.outcome}"
        )
        clusters = [report.cluster]
    else:
        clusters = [cluster for cluster in attempt.clusters if cluster not in attempt.held]
        reason = Reason("hold_timeout", f"{', '.join(clusters)} did not answer in time")
    if job.back_off is not None:  # or two bad places would take turns
        clusters += job.back_off.clusters
        nodes += job.back_off.nodes
    until_s = now_s + back_off_s(job.setbacks)
    back_off = JobBackedOff(
        now_s, job.id, reason, until_s, False, tuple(sorted({*clusters})), tuple(sorted({*nodes}))
    )
    return [GangAborted(now_s, attempt.id, reason), back_off]


def _stop(state: RegionState, attempt: Attempt, now_s: float) -> GangStopped:
    spec = attempt.job.spec
    report = attempt.first_setback()
    if attempt.fault:
        return GangStopped(now_s, attempt.id, "fault", attempt.fault)
    if isinstance(report, PartRefused):
        return GangStopped(now_s, attempt.id, "failed", report.reason)
    if report is not None:
        ended_by: EndedBy = "failed" if report.outcome == "failed" else "fault"
        code = "worker_failed" if report.outcome == "failed" else "part_lost"
        return GangStopped(
            now_s,
            attempt.id,
            ended_by,
            Reason(code, f"in {report.cluster}: {report.message or report.outcome}"),
        )
    if attempt.is_displaced and attempt.job.in_slice is not None:
        return _displace(state, attempt, attempt.job.in_slice, now_s)
    save_by_s = now_s + state.grace_s(attempt.job)
    if attempt.job.suspended:
        return GangStopped(now_s, attempt.id, "cancelled", _SUSPENDED, save_by_s)
    if attempt.deadline_s is not None and attempt.deadline_s <= now_s:
        late = [cluster for cluster in attempt.clusters if cluster not in attempt.started]
        message = (
            f"the workers in {', '.join(late)} were not running {spec.start_timeout_s:g} s after the commit"
        )
        # A cluster that is out of reach is not the job's fault, so it costs no retry.
        ended_by = "fault" if state.silent.issuperset(late) else "failed"
        return GangStopped(now_s, attempt.id, ended_by, Reason("start_timeout", message))
    reason = Reason("time_limit", f"the run reached its time limit of {spec.time_limit_s:g} s")
    return GangStopped(now_s, attempt.id, "time_limit", reason, save_by_s)


def _release(attempt: Attempt, run: Run, now_s: float) -> list[Decision]:
    job = attempt.job
    finished = attempt.first_setback() is None and job.outcome is None
    ended_by = "finished" if finished else run.ended_by or "cancelled"
    release = GangReleased(now_s, attempt.id, ended_by)
    if job.as_replica is not None and job.outcome is None and ended_by in OWN_ENDINGS:
        until_s = now_s + back_off_s(failures_before(job, run, now_s))
        return [release, JobBackedOff(now_s, job.id, run.reason or _EXITED, until_s, uses_retry=True)]
    if finished:
        return [release, JobSucceeded(now_s, job.id)]
    if job.outcome is not None or run.reason is None:
        return [release]
    if run.reason.code == "part_lost" and ended_by == "fault" and not attempt.all_started:
        # No fault is on record to keep it off these nodes, so the same could happen again at once.
        return [release, JobBackedOff(now_s, job.id, run.reason, now_s + back_off_s(job.setbacks))]
    if ended_by not in ("failed", "time_limit"):
        return [release]
    if ended_by == "failed" and job.retries_used < job.spec.retries:
        until_s = now_s + back_off_s(job.retries_used)
        return [release, JobBackedOff(now_s, job.id, run.reason, until_s, uses_retry=True)]
    return [release, JobFailed(now_s, job.id, run.reason)]


def back_off_s(earlier: int) -> int:
    return min(_FIRST_BACK_OFF_S << min(earlier, 16), _LONGEST_BACK_OFF_S)
