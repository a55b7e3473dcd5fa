"""Moves a job on when its edges have answered or a deadline has passed: commit, abort, stop, retry."""

from functools import partial

from msgspec.structs import replace

from spanloom_gateway.core.state.calendar import Entry
from spanloom_gateway.core.state.faults import fault_behind
from spanloom_gateway.core.state.job import STALLED, Attempt, Job, Phase, Run
from spanloom_gateway.core.state.region import RegionState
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
    RunStalled,
)
from spanloom_schemas.log.gang import EndedBy
from spanloom_schemas.log.observations import PartEnded, PartRefused, WorkerFailed
from spanloom_schemas.log.reasons import Displacement, Reason
from spanloom_schemas.wire.submissions import workload_key

_FIRST_BACK_OFF_S = 1
_LONGEST_BACK_OFF_S = 300
_SHORT_RUN_S = 60
_SUSPENDED = Reason("suspended", "the job was suspended")
DISPLACED = Displacement().reason()


class Lifecycle:
    """Decides the next step of a plain job that is due. Slices and services override parts of it."""

    def __init__(self, state: RegionState, job: Job, now_s: float) -> None:
        self.state = state
        self.job = job
        self.now_s = now_s

    def next_step(self) -> list[Decision]:
        """Returns at least one event, or the job would stay due for ever."""
        attempt, now_s = self.job.attempt, self.now_s
        if attempt is None:
            return [BackOffEnded(now_s, self.job.id)]
        if attempt.give_up is not None and attempt.give_up[0] <= now_s:
            return [PartGivenUp(now_s, attempt.id, attempt.give_up[1])]
        if attempt.run is None:
            return self._commit_or_abort(attempt)
        if attempt.phase is Phase.COMMITTED and not (attempt.all_gone and attempt.first_failure() is None):
            return self._flag_stall(attempt) or [self.stop(attempt)]
        if not attempt.can_be_released:
            return [GraceExpired(now_s, attempt.id)]
        return self._release(attempt, attempt.run)

    def _flag_stall(self, attempt: Attempt) -> list[Decision]:
        """Flags a run that has just stalled, and stops it if its job asks for that."""
        reason = attempt.stall_found()
        if reason is None or reason == attempt.stall:
            return []
        flag = RunStalled(self.now_s, attempt.id, reason)
        if reason.code != STALLED or self.job.spec.progress_timeout_s is None:
            return [flag]
        if attempt.fault or attempt.first_failure():
            return []
        return [flag, GangStopped(self.now_s, attempt.id, "failed", reason)]

    def _release(self, attempt: Attempt, run: Run) -> list[Decision]:
        is_finished = attempt.first_failure() is None and self.job.outcome is None
        release = GangReleased(
            self.now_s, attempt.id, "finished" if is_finished else run.ended_by or "cancelled"
        )
        # The parts that were stopped after a failure may have found its cause.
        if release.ended_by == "failed" and (fault := fault_behind(self.state, attempt)):
            run = replace(run, reason=fault)
            release = replace(release, ended_by="fault", reason=fault if self.state.log.format > 1 else None)
        return [release] if self.job.outcome else [release, *self.after_run(attempt, run, release.ended_by)]

    def commit(self, attempt: Attempt) -> list[Decision]:
        job, now_s = self.job, self.now_s
        commit = GangCommitted(now_s, attempt.id, now_s + job.spec.start_within_s, attempt.rendezvous)
        return [commit, BackOffEnded(now_s, job.id)] if job.retries.back_off else [commit]

    def fails_on(self, refusal: PartRefused) -> bool:
        return refusal.lasting

    def _commit_or_abort(self, attempt: Attempt) -> list[Decision]:
        job, now_s = self.job, self.now_s
        if job.suspended or attempt.fault:
            return [GangAborted(now_s, attempt.id, attempt.fault or _SUSPENDED)]
        if attempt.is_displaced:
            return [GangAborted(now_s, attempt.id, DISPLACED)]
        report = next(iter(attempt.gone.values()), None)
        if report is None and (reason := attempt.awaits_fabric):
            if reason.code == "awaiting_fabric":
                reason = Reason("fabric_timeout", f"it ran out of time {reason.message}")
            return [GangAborted(now_s, attempt.id, reason), back_off(job, reason, now_s)]
        if report is None and attempt.all_held:
            entry = self._entry_in_the_way(attempt) if self.state.calendar else None
            return [GangAborted(now_s, attempt.id, entry.reason)] if entry else self.commit(attempt)
        reason, clusters, nodes = _why_not_held(attempt, report)
        abort = GangAborted(now_s, attempt.id, reason)
        if isinstance(report, PartRefused) and self.fails_on(report):
            return [abort, JobFailed(now_s, job.id, reason)]
        role = report.role if isinstance(report, PartRefused) else None
        return [abort, keep_away(job, reason, clusters, nodes, now_s, role)]

    def _entry_in_the_way(self, attempt: Attempt) -> Entry | None:
        """Finds an entry that has closed the gang's nodes to it since it was placed."""
        job = self.job
        if not (job.is_charged and job.kind.name == "job") or job.membership.replica:
            return None
        closed = self.state.entries_closed_to(job, self.now_s)
        return next((entry for entry in closed if entry.place.overlaps(attempt.placement)), None)

    def stop(self, attempt: Attempt) -> GangStopped:
        """Stops a committed gang: at once if it has failed, and otherwise with time to save."""
        spec, report = self.job.spec, attempt.first_failure()
        stop = partial(GangStopped, self.now_s, attempt.id)
        if attempt.fault:
            return stop("fault", attempt.fault)
        save_by_s = self.now_s + self.state.grace_s(self.job)
        if attempt.eviction:  # whatever has become of its workers since
            return stop("migrated", attempt.eviction, save_by_s)
        if report is not None:
            return stop(*_blame(self.state, attempt, report))
        if self.job.suspended:
            return stop("cancelled", _SUSPENDED, save_by_s)
        if attempt.deadline_s is not None and attempt.deadline_s <= self.now_s:
            late = [cluster for cluster in attempt.clusters if cluster not in attempt.started]
            where, timeout_s = ", ".join(late), spec.start_within_s
            message = f"the workers in {where} were not running {timeout_s:g} s after the commit"
            # A cluster that is out of reach is not the job's fault, so it costs no retry.
            return stop(
                "fault" if self.state.silent.issuperset(late) else "failed", Reason("start_timeout", message)
            )
        reason = Reason("time_limit", f"the run reached its time limit of {spec.time_limit_s:g} s")
        return stop("time_limit", reason, save_by_s)

    def after_run(self, attempt: Attempt, run: Run, ended_by: EndedBy) -> list[Decision]:
        """Ends the job whose run is released, or pauses it. With no event, it queues again at once."""
        job, now_s = self.job, self.now_s
        if ended_by == "finished":
            return [JobSucceeded(now_s, job.id)]
        if run.reason is None:
            return []
        if run.reason.code == "part_lost" and ended_by == "fault" and not attempt.all_started:
            # No fault is on record to keep it off these nodes, so the same could happen again at once.
            return [back_off(job, run.reason, now_s)]
        if ended_by == "failed" and job.made_progress(run) and not _has_operator(job):
            # A pause could lose it its GPUs, so only a job that might spin gets one.
            return [back_off(job, run.reason, now_s)] if now_s - run.start_s < _SHORT_RUN_S else []
        # A job that sets `progress_timeout_s` has asked for a restart, whatever its `retries`.
        if ended_by == "failed" and job.retries.used < max(job.spec.retries, run.reason.code == STALLED):
            return [
                JobBackedOff(now_s, job.id, run.reason, now_s + back_off_s(job.retries.used), uses_retry=True)
            ]
        return [JobFailed(now_s, job.id, run.reason)] if ended_by in ("failed", "time_limit") else []


def _has_operator(job: Job) -> bool:
    """An applied workload that has failed has done so for good, by its operator's own count."""
    return workload_key(job.submission.actor, job.submission.request_key) is not None


def _blame(state: RegionState, attempt: Attempt, report: PartEnded | PartRefused) -> tuple[EndedBy, Reason]:
    """Returns what ends a run, given the first of its parts to go without finishing."""
    if isinstance(report, PartRefused):
        return "failed", report.reason
    if report.outcome != "failed":
        return "fault", Reason("part_lost", f"in {report.cluster}: {report.message or report.outcome}")
    if fault := fault_behind(state, attempt):
        return "fault", fault
    first = attempt.first_cause()
    assert isinstance(first, WorkerFailed | PartEnded)
    return "failed", Reason("worker_failed", f"in {first.cluster}: {first.message or 'failed'}")


def _why_not_held(
    attempt: Attempt, report: PartEnded | PartRefused | None
) -> tuple[Reason, set[str], set[tuple[str, str]]]:
    """Returns the reason, with the clusters and the nodes that the next attempt should avoid."""
    if report is None:
        late = [cluster for cluster in attempt.clusters if cluster not in attempt.held]
        return Reason("hold_timeout", f"{', '.join(late)} did not answer in time"), {*late}, set()
    if isinstance(report, PartEnded):
        message = f"{report.cluster} let go of its part: {report.message or report.outcome}"
        return Reason("hold_lost", message), {report.cluster}, set()
    return of_refusal(report.cluster, report.reason, report.nodes)


def of_refusal(
    cluster: str, reason: Reason, nodes: tuple[str, ...]
) -> tuple[Reason, set[str], set[tuple[str, str]]]:
    """Returns an edge's refusal in the job's words, with the clusters and the nodes that it blames."""
    worded = Reason(reason.code, f"{cluster} refused its part: {reason.message}")
    return worded, set() if nodes else {cluster}, {(cluster, node) for node in nodes}


def keep_away(
    job: Job,
    reason: Reason,
    clusters: set[str],
    nodes: set[tuple[str, str]],
    now_s: float,
    role: int | None = None,
) -> JobBackedOff:
    """Keeps a job off these clusters and nodes for a while. With a `role`, only that keeps off the nodes."""
    role_nodes = set[tuple[int, str, str]]()
    if role is not None and role < len(job.demand.sets):
        role_nodes, nodes = {(role, *node) for node in nodes}, set()
    if earlier := job.retries.back_off:  # or two bad places would take turns
        clusters, nodes = clusters.union(earlier.clusters), nodes.union(earlier.nodes)
        role_nodes.update(earlier.role_nodes)
    return replace(
        back_off(job, reason, now_s),
        clusters=tuple(sorted(clusters)),
        nodes=tuple(sorted(nodes)),
        role_nodes=tuple(sorted(role_nodes)),
    )


def back_off(job: Job, reason: Reason, now_s: float) -> JobBackedOff:
    """Pauses a job that failed to start through no fault of its own."""
    return JobBackedOff(now_s, job.id, reason, now_s + back_off_s(job.retries.failed_starts))


def back_off_s(earlier_failures: int) -> int:
    return min(_FIRST_BACK_OFF_S << min(earlier_failures, 16), _LONGEST_BACK_OFF_S)
