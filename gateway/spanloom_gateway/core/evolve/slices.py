"""Keeps a slice and the jobs in it in step: which of them must leave, and when its GPUs may be freed.

Only `footprint_for` is of use to a job that neither is a slice nor runs in one.
"""

from collections.abc import Collection, Iterable

from msgspec.structs import replace

from spanloom_gateway.core.cost.gangs import gang_footprint
from spanloom_gateway.core.state.job import Attempt, Job, Phase
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.slice_pool import gpu_masks, lies_within
from spanloom_gateway.core.state.slices import Slice, as_slice, slice_of
from spanloom_gateway.core.topology.footprint import Footprint, NodeAllocation
from spanloom_schemas.log.gang import Placement


def footprint_for(state: RegionState, job: Job, placement: Placement) -> Footprint:
    """Returns what a placement occupies: of its slice's pool for a job in a slice, or else of the region."""
    if job.involves_slice and (slice_ := slice_of(job)):
        return slice_.pool.footprint_of(placement, job.demand.host)
    return gang_footprint(state.federation, job.demand, placement)


def on_real_nodes(state: RegionState, job: Job, allocation: NodeAllocation) -> NodeAllocation:
    """Swaps a pool's copies of nodes for the region's, which know their health."""
    if job.membership.slice is None:
        return allocation
    return replace(
        allocation, nodes=[state.clusters[node.cluster].nodes[node.name] for node in allocation.nodes]
    )


def hosted_attempts(job: Job) -> Iterable[Attempt]:
    return slice_.attempts if (slice_ := as_slice(job)) else ()


def booked(attempt: Attempt) -> None:
    if (slice_ := slice_of(attempt.job)) and attempt.footprint.nodes:
        slice_.attempts[attempt] = None


def committed(state: RegionState, attempt: Attempt) -> None:
    job = attempt.job
    if slice_ := as_slice(job):
        slice_.backing = attempt
        state.capacity_version += attempt.gpus < job.spec.gpus  # it could not grow while it was starting


def displace_if_closed(state: RegionState, job: Job) -> None:
    """Handles a job whose slice closed between the search and the record of its placement."""
    if (slice_ := slice_of(job)) and not slice_.is_open:
        mark_displaced(state, slice_.job)


def mark_displaced(state: RegionState, job: Job) -> None:
    """Marks the jobs on GPUs that this slice gives up."""
    if not (slice_ := as_slice(job)):
        return
    final = _final_attempt(slice_)
    masks = gpu_masks(final.placement) if final and slice_.attempts else {}
    for attempt in slice_.attempts:
        is_displaced = final is None or not lies_within(attempt.placement, masks)
        if attempt.is_displaced != is_displaced:
            attempt.is_displaced = is_displaced
            state.reindex(attempt.job)


def hand_over(attempt: Attempt) -> Collection[str]:
    """Passes a slice's jobs from an ending attempt to its next, once the displaced ones have gone.

    Returns the clusters that the attempt has left but stays booked in, since jobs still run on it there.
    """
    slice_ = as_slice(attempt.job)
    if slice_ is None or slice_.backing is not attempt:
        return ()
    final = _final_attempt(slice_)
    if final and attempt.all_gone and not any(hosted.is_displaced for hosted in slice_.attempts):
        slice_.backing = final
    elif attempt.phase is Phase.ABORTED and attempt.all_gone:
        # As a claim it may share its other GPUs with a leaving gang, and no GPU can have a third holder.
        attempt.footprint.release()
        attempt.footprint = slice_.hosted_footprint(attempt.footprint)
        attempt.footprint.take()
    hosted_attempts = slice_.attempts if slice_.backing is attempt else ()
    return [
        cluster
        for cluster in attempt.footprint.nodes
        if cluster in attempt.gone and any(cluster in hosted.footprint.nodes for hosted in hosted_attempts)
    ]


def freed(attempt: Attempt) -> None:
    if (slice_ := as_slice(attempt.job)) and slice_.backing is attempt:
        slice_.backing = None


def job_is_leaving(attempt: Attempt) -> Attempt | None:
    """Drops a job's attempt from its slice once it is freed. Returns the slice's attempt, if it waits."""
    slice_ = slice_of(attempt.job)
    if slice_ and not attempt.footprint.nodes:
        slice_.attempts.pop(attempt, None)
    return leaving_backing(slice_)


def leaving_backing(slice_: Slice | None) -> Attempt | None:
    """Returns the attempt that the slice's jobs run on, if it is ending."""
    return slice_.backing if slice_ and slice_.backing and not slice_.backing.is_active else None


def _final_attempt(slice_: Slice) -> Attempt | None:
    """Returns the attempt that the slice will have when the changes under way are over."""
    if slice_.backing is None or slice_.backing.is_active:
        return slice_.backing
    attempts = (slice_.job.successor, slice_.job.attempt)
    return next((attempt for attempt in attempts if attempt and attempt.is_active), None)
