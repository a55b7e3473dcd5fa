"""Takes a slice whose change is aborted back to GPUs that it had, so that the jobs on them run on."""

from collections.abc import Iterator

from spanloom_gateway.core.booking import Booking
from spanloom_gateway.core.job import Attempt, Job
from spanloom_gateway.core.progress import back_off_s
from spanloom_gateway.core.slices.book import Slice
from spanloom_gateway.core.slices.layout import booking_of, workers_in
from spanloom_gateway.core.slices.pool import lies_within, seats_of
from spanloom_gateway.core.state import RegionState
from spanloom_gateway.core.topology.bits import mask_of
from spanloom_schemas.log.decisions import (
    Decision,
    GangAborted,
    GangPlaced,
    JobBackedOff,
    JobFailed,
    JobSucceeded,
)
from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.log.observations import PartRefused

_MAX_TRIES = 4  # since its last run: an edge that refuses all of them will not have the slice


def retreats(state: RegionState, steps: list[Decision], now_s: float) -> Iterator[Decision]:
    """Each is booked in the record that aborts, or the GPUs would go to others."""
    for event in steps:
        if not isinstance(event, GangAborted):
            continue
        attempt = state.attempts[event.attempt]
        job, own = attempt.job, attempt.job.as_slice
        if own is None or own.ground is None or not _may_retreat(own, steps):
            continue
        if booking := _what_it_had(state, own, attempt):
            next_id = AttemptId(job.id, state.incarnation, job.attempts + 1)
            yield GangPlaced(now_s, next_id, booking.placement, None, attempt.id)
            if not _has(steps, job, JobBackedOff):  # or it could try the same change again at once, for ever
                yield JobBackedOff(now_s, job.id, event.reason, now_s + back_off_s(job.setbacks))


def _has(steps: list[Decision], job: Job, *kinds: type[JobBackedOff | JobFailed | JobSucceeded]) -> bool:
    return any(isinstance(event, kinds) and event.job == job.id for event in steps)


def _may_retreat(own: Slice, steps: list[Decision]) -> bool:
    job = own.job
    ends = _has(steps, job, JobFailed, JobSucceeded)
    return not (ends or job.suspended) and job.attempts - job.runs[-1].attempt.number < _MAX_TRIES


def _what_it_had(state: RegionState, own: Slice, attempt: Attempt) -> Booking | None:
    """Less than its least size is worth keeping only for the sake of a job."""
    had = seats_of(own.job.runs[-1].placement)
    refusals = (report for report in attempt.gone.values() if isinstance(report, PartRefused))
    refused = {(report.cluster, node) for report in refusals for node in report.nodes}
    left = state.silent - own.clusters_in_use()
    workers = [
        (node, devices)
        for node, devices in workers_in(state, attempt.placement)
        for seat, gpus in [((node.cluster, node.name), mask_of(devices.gpus))]
        if not gpus & ~had.get(seat, 0) and node.can_run(gpus)
        if seat not in refused and node.cluster not in left
    ]
    if not workers:
        return None
    booking = booking_of(state, attempt, workers)
    seats = seats_of(booking.placement)
    is_enough = seats == had or booking.footprint.gpus >= own.job.sizes[0]
    return booking if is_enough or any(lies_within(gang.placement, seats) for gang in own.attempts) else None
