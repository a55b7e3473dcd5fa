"""Where the lives of slices, and of the jobs in them, differ from a plain job's."""

from spanloom_gateway.core.decide.booking import Booking
from spanloom_gateway.core.decide.lifecycle import DISPLACED, Lifecycle, back_off
from spanloom_gateway.core.decide.slices.resizing import book_workers, workers_in
from spanloom_gateway.core.decide.transaction import Transaction
from spanloom_gateway.core.state.job import Attempt, Job, Phase
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.slice_pool import gpu_masks, lies_within
from spanloom_gateway.core.state.slices import Slice, as_slice, slice_of
from spanloom_gateway.core.topology.bits import mask_of
from spanloom_schemas.log.decisions import (
    BackOffEnded,
    Decision,
    GangAborted,
    GangPlaced,
    GangStopped,
    JobBackedOff,
    JobFailed,
    JobSucceeded,
    SliceJobsCancelled,
)
from spanloom_schemas.log.gang import EndedBy
from spanloom_schemas.log.observations import PartRefused
from spanloom_schemas.log.reasons import Displacement, Reason

_MAX_ROLLBACKS = 4  # since its last run: an edge that refuses all of them will not have the slice
_MAX_CANCELLED = 512  # in one round


class SliceLifecycle(Lifecycle):
    """A slice expires, and runs on through the pause that follows an aborted resize."""

    def next_step(self) -> list[Decision]:
        job, now_s, slice_ = self.job, self.now_s, as_slice(self.job)
        assert slice_ is not None
        if (expiry := slice_.expiry()) and expiry[0] <= now_s:
            key = expiry[1]
            reason = Reason("slice_expired", f"the slice reached its `{key}` of {getattr(job.spec, key):g} s")
            events: list[Decision] = [JobSucceeded(now_s, job.id, reason)]
            if job.attempt is not None and job.attempt.phase is Phase.COMMITTED:
                events.append(GangStopped(now_s, job.attempt.id, "time_limit", reason))
            return events
        if (end_s := slice_.back_off_end_s()) is not None and end_s <= now_s:
            return [BackOffEnded(now_s, job.id)]
        return super().next_step()

    def commit(self, attempt: Attempt) -> list[Decision]:
        """Keeps the back-off of a slice that is below its size, so that it does not grow again at once."""
        events = super().commit(attempt)
        return events[:1] if attempt.gpus < self.job.spec.gpus else events


class HostedLifecycle(Lifecycle):
    """A job in a slice is stopped when the slice gives up its GPUs."""

    def stop(self, attempt: Attempt) -> GangStopped:
        if attempt.fault or attempt.first_failure() or not attempt.is_displaced:
            return super().stop(attempt)
        slice_ = slice_of(self.job)
        assert slice_ is not None
        # It has no longer to save than its slice has, for others may be waiting for these GPUs.
        save_by_s = self.now_s + min(self.state.grace_s(self.job), self.state.grace_s(slice_.job))
        run = slice_.backing.run if slice_.backing else None
        if run is None or run.reason is None:
            return GangStopped(self.now_s, attempt.id, "migrated", DISPLACED, save_by_s)
        reason = Displacement(slice_.job.spec.name, run.reason).reason()
        ended_by: EndedBy = (
            "cancelled" if self.job.outcome else "preempted" if run.preempted_by else "migrated"
        )
        return GangStopped(self.now_s, attempt.id, ended_by, reason, save_by_s, run.preempted_by)


def empty_ended_slice(state: RegionState, now_s: float) -> list[Decision]:
    """Cancels some of the jobs that are left in an ended slice.

    Applying this may forget jobs that have ended, so it must be the last event of its round.
    """
    oldest = min(state.slices.emptying, key=lambda slice_: slice_.job.number, default=None)
    return [SliceJobsCancelled(now_s, oldest.job.id, _MAX_CANCELLED)] if oldest else []


def roll_back_aborted(tx: Transaction, steps: list[Decision]) -> list[Decision]:
    """Takes each slice whose change these steps abort back to GPUs that it had, so that its jobs run on.

    They are booked in the record that aborts, or they would go to others.
    """
    state, now_s = tx.state, tx.now_s
    events: list[Decision] = []
    for step in steps:
        if not isinstance(step, GangAborted):
            continue
        attempt = state.attempts[step.attempt]
        job, slice_ = attempt.job, as_slice(attempt.job)
        if slice_ is None or slice_.backing is None or not _may_roll_back(job, steps):
            continue
        booking = None
        with tx.containing(job):
            booking = _previous_gpus(state, slice_, attempt)
        if booking:
            events.append(GangPlaced(now_s, state.next_attempt_id(job), booking.placement, None, attempt.id))
            if not _has(steps, job, JobBackedOff):  # or it could try the same change again at once, for ever
                events.append(back_off(job, step.reason, now_s))
    return events


def _has(steps: list[Decision], job: Job, *kinds: type[JobBackedOff | JobFailed | JobSucceeded]) -> bool:
    return any(isinstance(event, kinds) and event.job == job.id for event in steps)


def _may_roll_back(job: Job, steps: list[Decision]) -> bool:
    ends = _has(steps, job, JobFailed, JobSucceeded)
    return not (ends or job.suspended) and job.placements.count - job.runs[-1].attempt.number < _MAX_ROLLBACKS


def _previous_gpus(state: RegionState, slice_: Slice, attempt: Attempt) -> Booking | None:
    """Returns the usable GPUs that the attempt shares with the last run, if they are enough or host a job."""
    had = gpu_masks(slice_.job.runs[-1].placement)
    refusals = (report for report in attempt.gone.values() if isinstance(report, PartRefused))
    refused = {(report.cluster, node) for report in refusals for node in report.nodes}
    unreachable = state.silent - slice_.clusters_in_use()
    workers = []
    for node, devices in workers_in(state, attempt.placement):
        key, gpus = (node.cluster, node.name), mask_of(devices.gpus)
        is_usable = node.can_run(gpus) and key not in refused and node.cluster not in unreachable
        if is_usable and not gpus & ~had.get(key, 0):
            workers.append((node, devices))
    if not workers:
        return None
    booking = book_workers(state, attempt, workers)
    masks = gpu_masks(booking.placement)
    is_enough = masks == had or booking.footprint.gpus >= slice_.job.sizes[0]
    return (
        booking if is_enough or any(lies_within(gang.placement, masks) for gang in slice_.attempts) else None
    )
