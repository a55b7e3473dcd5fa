"""Events about clusters that are out of reach."""

from spanloom_gateway.core.evolve import gangs, restores
from spanloom_gateway.core.state import RegionState
from spanloom_schemas.log.decisions import ClusterFellSilent, ClusterHeard, ClusterLost, PartGivenUp
from spanloom_schemas.log.observations import PartEnded


def fell_silent(state: RegionState, event: ClusterFellSilent | ClusterLost) -> None:
    state.federation.health_changes += 1
    state.silent.add(event.cluster)
    state.silent_since_s.setdefault(event.cluster, event.at_s)
    _time_losses(state)


def heard(state: RegionState, event: ClusterHeard) -> None:
    state.federation.health_changes += 1
    state.silent.discard(event.cluster)
    state.silent_since_s.pop(event.cluster, None)
    _time_losses(state)


def lost(state: RegionState, event: ClusterLost) -> None:
    fell_silent(state, event)
    restores.write_off(state, event.cluster)
    message = f"{event.actor} declared the cluster lost"
    for attempt in list(state.attempts):
        gangs.apply(state, PartEnded(event.cluster, attempt, "lost", message), gangs.part_gone)


def part_given_up(state: RegionState, event: PartGivenUp) -> None:
    ending = PartEnded(event.cluster, event.attempt, "lost", "it was silent for the job's `lost_after_s`")
    gangs.apply(state, ending, gangs.part_gone)


def _time_losses(state: RegionState) -> None:
    for attempt in state.attempts.values():
        if attempt.job.spec.lost_after_s is not None:
            gangs.time_loss(state, attempt)
            state.file(attempt.job)
