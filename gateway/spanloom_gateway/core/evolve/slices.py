"""Keeps a slice and the jobs in it in step: which of them must leave, and when its GPUs may be freed."""

from spanloom_gateway.core.job import Attempt, Phase
from spanloom_gateway.core.slices.book import Slice
from spanloom_gateway.core.slices.pool import lies_within, seats_of
from spanloom_gateway.core.state import RegionState


def mark_displaced(state: RegionState, own: Slice) -> None:
    """Marks the jobs on GPUs that the slice gives up."""
    lasting = _lasting(own)
    seats = seats_of(lasting.placement) if lasting and own.attempts else {}
    for attempt in own.attempts:
        is_displaced = not lies_within(attempt.placement, seats)
        if attempt.is_displaced != is_displaced:
            attempt.is_displaced = is_displaced
            state.file(attempt.job)


def let_go(own: Slice, ground: Attempt) -> None:
    """Once the displaced have gone, the other jobs stand on the slice's next place."""
    lasting = _lasting(own)
    if lasting and ground.all_gone and not any(each.is_displaced for each in own.attempts):
        own.ground = lasting
    elif ground.phase is Phase.ABORTED and ground.all_gone:
        # As a claim it may share its other GPUs with a leaving gang, and no GPU can have a third holder.
        ground.footprint.release()
        ground.footprint = own.under_jobs(ground.footprint)
        ground.footprint.take()


def is_needed_in(own: Slice, attempt: Attempt, cluster: str) -> bool:
    return own.ground is attempt and any(cluster in each.footprint.nodes for each in own.attempts)


def _lasting(own: Slice) -> Attempt | None:
    """The attempt that the slice will have when the changes under way are over."""
    if own.ground is None or own.ground.is_kept:
        return own.ground
    return next((each for each in (own.job.successor, own.job.attempt) if each and each.is_kept), None)
