"""Events that follow a restore from an archive, which may not know all that is running.

`state.unknown_parts` has an entry, if only an empty one, for each cluster that is accounted for since.
"""

from spanloom_gateway.core.evolve import gangs
from spanloom_gateway.core.evolve.outages import renew_deadlines
from spanloom_gateway.core.job import Phase
from spanloom_gateway.core.state import RegionState
from spanloom_schemas.log.decisions import LogRestored
from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.log.observations import UnknownPart, UnknownPartsReported


def log_restored(state: RegionState, event: LogRestored) -> None:
    """An attempt with no commit here may have had one since, so it is unlisted rather than stopped."""
    state.fabric.confirmed = 0  # the driver may have been told more since
    for cluster in list(state.unknown_parts):
        _book(state, cluster, ())
    state.unknown_parts.clear()
    # Only now, since booking counts a cluster as confirmed.
    state.incarnation, state.unconfirmed = event.incarnation, set(state.clusters) & set(state.config.clusters)
    for attempt in list(state.attempts.values()):
        if attempt.run is None and attempt.phase is not Phase.ABORTED:
            attempt.phase = Phase.CLAIMED
            gangs.abandon(state, attempt)
    renew_deadlines(state, event.at_s)


def unknown_parts_reported(state: RegionState, event: UnknownPartsReported) -> None:
    """Only a cluster's first report adds parts. A late one must not bring back what was written off."""
    if event.incarnation == state.incarnation:
        booked = _booked(state, event.cluster)
        parts = tuple(part for part in event.parts if booked is None or part.attempt in booked)
        _book(state, event.cluster, parts)


def write_off(state: RegionState, cluster: str) -> None:
    if state.incarnation > 1:
        _book(state, cluster, ())


def spared_attempts(state: RegionState, cluster: str) -> tuple[AttemptId, ...] | None:
    """What may run on in a cluster although the log has lost it. None if its edge has yet to say."""
    booked = _booked(state, cluster)
    return booked and tuple(attempt for attempt in booked if _is_spared(state, attempt.job))


def _is_spared(state: RegionState, job_id: str) -> bool:
    """A replica would never end, and its service makes another."""
    job, service = state.jobs.get(job_id), state.jobs.get(job_id.rpartition("-")[0])
    return not ((job and job.outcome == "cancelled") or (service and service.as_service))


def _booked(state: RegionState, cluster: str) -> tuple[AttemptId, ...] | None:
    if cluster in state.unknown_parts:
        return tuple(part.attempt for part in state.unknown_parts[cluster][0].parts)
    return None if state.incarnation > 1 else ()


def _book(state: RegionState, cluster: str, parts: tuple[UnknownPart, ...]) -> None:
    state.unconfirmed.discard(cluster)
    concerned, masks = list(parts), dict[str, int]()
    for name, gpus in (seat for part in parts for seat in part.gpus.items()):
        masks[name] = masks.get(name, 0) | gpus
    if cluster in state.unknown_parts:
        report, earlier_masks = state.unknown_parts[cluster]
        concerned += report.parts
        _mark(state, cluster, dict.fromkeys(earlier_masks, 0))
    _mark(state, cluster, masks)
    state.unknown_parts[cluster] = (UnknownPartsReported(cluster, state.incarnation, parts), masks)
    _hold_back(state, [part.attempt.job for part in concerned])


def _mark(state: RegionState, cluster: str, masks: dict[str, int]) -> None:
    """Not as bookings, of which a GPU takes only two: it may lie in a slice that is being resized.

    No pool's tally counts these GPUs, so a tally may only overstate what is free.
    """
    nodes = state.clusters[cluster].nodes if cluster in state.clusters else {}
    for name in filter(nodes.__contains__, masks):
        nodes[name].set_unknown(masks[name] & nodes[name].type.all_gpus)
    state.federation.health_changes += 1  # so that slices look at their GPUs again


def _hold_back(state: RegionState, jobs: list[str]) -> None:
    running = {part.attempt.job for report, _ in state.unknown_parts.values() for part in report.parts}
    for job in filter(None, map(state.jobs.get, jobs)):
        job.runs_unknown = job.id in running
        state.file(job)
