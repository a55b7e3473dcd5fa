"""Events about lost contact: a gateway's outage, a silent cluster, and a log restored from its archive.

A restored log may not know all that is running. `state.contact.unknown_parts` has an entry, if only an
empty one, for each cluster that has been accounted for since.
"""

from msgspec.structs import replace

from spanloom_gateway.core.evolve import gangs
from spanloom_gateway.core.evolve.steps import Steps
from spanloom_gateway.core.state.job import Attempt, Phase
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.vetting import answer_within_s
from spanloom_schemas.log.decisions import (
    ClusterFellSilent,
    ClusterHeard,
    ClusterLost,
    LogRestored,
    PartGivenUp,
    WriterResumed,
    WriterStarted,
)
from spanloom_schemas.log.observations import PartEnded, UnknownPart, UnknownPartsReported


def is_starting(attempt: Attempt) -> bool:
    """Whether the gateway waits, until a deadline, for the edges to hold the gang or to start it."""
    return attempt.phase in (Phase.HOLDING, Phase.COMMITTED) and attempt.deadline_s is not None


def renew_deadlines(state: RegionState, event: WriterStarted | WriterResumed | LogRestored) -> None:
    """Gives each starting gang and question its whole time again, since its edges may not have been told."""
    answer_by_s = event.at_s + answer_within_s(state.config.policy)
    for key, question in state.vetting.questions.items():
        state.vetting.questions[key] = replace(question, answer_by_s=answer_by_s)
    for attempt in filter(is_starting, state.attempts.values()):
        is_held = attempt.phase is Phase.COMMITTED
        timeout_s = attempt.job.spec.start_within_s if is_held else state.config.policy.hold_timeout_s
        attempt.deadline_s = max(attempt.deadline_s or 0, event.at_s + timeout_s)
        state.reindex(attempt.job)


def fell_silent(state: RegionState, event: ClusterFellSilent | ClusterLost) -> None:
    state.silent.add(event.cluster)
    state.contact.silent_since_s.setdefault(event.cluster, event.at_s)
    _silence_changed(state)


def heard(state: RegionState, event: ClusterHeard) -> None:
    state.silent.discard(event.cluster)
    state.contact.silent_since_s.pop(event.cluster, None)
    _silence_changed(state)


def _silence_changed(state: RegionState) -> None:
    state.federation.health_changes += 1
    for attempt in state.attempts.values():
        gangs.note_silence(state, attempt)
        if attempt.job.spec.lost_after_s is not None or attempt.stalled_parts:
            state.reindex(attempt.job)


def lost(state: RegionState, event: ClusterLost) -> Steps:
    fell_silent(state, event)
    if state.log.incarnation > 1:
        _set_unknown_parts(state, event.cluster, ())
    message = f"{event.actor} declared the cluster lost"
    for attempt in list(state.attempts):
        gangs.apply(state, PartEnded(event.cluster, attempt, "lost", message), gangs.part_gone)
        yield


def part_given_up(state: RegionState, event: PartGivenUp) -> None:
    ending = PartEnded(event.cluster, event.attempt, "lost", "it was silent for the job's `lost_after_s`")
    gangs.apply(state, ending, gangs.part_gone)


def log_restored(state: RegionState, event: LogRestored) -> None:
    state.fabric.confirmed = 0  # the driver may have been told more since
    for cluster in list(state.contact.unknown_parts):
        _set_unknown_parts(state, cluster, ())
    state.contact.unknown_parts.clear()
    # Only now, since setting a cluster's parts counts it as confirmed.
    state.log.incarnation = event.incarnation
    state.contact.unconfirmed = set(state.clusters) & set(state.config.clusters)
    for attempt in list(state.attempts.values()):
        if attempt.run is None and attempt.phase is not Phase.ABORTED:
            # It may have been committed since. As a claim, it is dropped with no edge told to stop it.
            attempt.phase = Phase.CLAIMED
            gangs.abandon(state, attempt)
    renew_deadlines(state, event)


def unknown_parts_reported(state: RegionState, event: UnknownPartsReported) -> None:
    """Only a cluster's first report adds parts, so that a late one cannot bring back what was written off."""
    if event.incarnation == state.log.incarnation:
        listed = state.unknown_attempts(event.cluster)
        parts = tuple(part for part in event.parts if listed is None or part.attempt in listed)
        _set_unknown_parts(state, event.cluster, parts)


def _set_unknown_parts(state: RegionState, cluster: str, parts: tuple[UnknownPart, ...]) -> None:
    contact = state.contact
    contact.unconfirmed.discard(cluster)
    affected, masks = list(parts), dict[str, int]()
    for name, gpus in (item for part in parts for item in part.gpus.items()):
        masks[name] = masks.get(name, 0) | gpus
    if cluster in contact.unknown_parts:
        report, earlier_masks = contact.unknown_parts[cluster]
        affected += report.parts
        _mark_gpus(state, cluster, dict.fromkeys(earlier_masks, 0))
    _mark_gpus(state, cluster, masks)
    contact.unknown_parts[cluster] = (UnknownPartsReported(cluster, state.log.incarnation, parts), masks)
    running = {part.attempt.job for report, _ in contact.unknown_parts.values() for part in report.parts}
    for job in filter(None, (state.jobs.get(part.attempt.job) for part in affected)):
        job.runs_unknown = job.id in running
        state.reindex(job)


def _mark_gpus(state: RegionState, cluster: str, masks: dict[str, int]) -> None:
    """Marks GPUs as taken by unknown work, which the federation's counts of free GPUs then overstate.

    They are not booked, because a GPU takes only two bookings and may lie in a slice that is being resized.
    """
    nodes = state.clusters[cluster].nodes if cluster in state.clusters else {}
    for name in filter(nodes.__contains__, masks):
        nodes[name].set_unknown(masks[name] & nodes[name].type.all_gpus)
    state.federation.health_changes += 1  # so that slices look at their GPUs again
