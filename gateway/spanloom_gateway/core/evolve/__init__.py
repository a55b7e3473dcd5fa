"""Applies one recorded event. It accepts every fact, however stale, and decides nothing."""

from collections.abc import Callable
from typing import Any

from spanloom_gateway.core.evolve import fabric, gangs, jobs, outages, region, restores, services, silence
from spanloom_gateway.core.state import RegionState
from spanloom_schemas.log import decisions, observations

_APPLY: dict[type, Callable[[RegionState, Any], object]] = {
    decisions.LogOpened: region.log_opened,
    decisions.WriterStarted: lambda state, event: outages.renew_deadlines(state, event.at_s),
    decisions.WriterResumed: lambda state, event: outages.renew_deadlines(state, event.at_s),
    decisions.RegionConfigured: region.configured,
    decisions.LogRestored: restores.log_restored,
    observations.UnknownPartsReported: restores.unknown_parts_reported,
    decisions.FormatFinalised: region.format_finalised,
    decisions.TokenIssued: lambda state, event: state.tokens.update({event.token: event}),
    decisions.TokenRevoked: lambda state, event: state.tokens.pop(event.token, None),
    decisions.ClusterFellSilent: silence.fell_silent,
    decisions.ClusterHeard: silence.heard,
    decisions.ClusterLost: silence.lost,
    decisions.PartGivenUp: silence.part_given_up,
    observations.InventoryReported: region.inventory_reported,
    observations.SpineReported: region.spine_reported,
    observations.NodesRestricted: region.nodes_restricted,
    decisions.NodesDrained: region.nodes_drained,
    observations.HealthChanged: region.health_changed,
    decisions.JobSubmitted: jobs.submitted,
    decisions.JobChanged: jobs.changed,
    decisions.JobCancelled: jobs.cancelled,
    decisions.JobFailed: jobs.failed,
    decisions.JobSucceeded: jobs.succeeded,
    decisions.JobBackedOff: jobs.backed_off,
    decisions.BackOffEnded: jobs.back_off_ended,
    decisions.JobReserved: jobs.reserved,
    decisions.ReservationLapsed: jobs.reservation_lapsed,
    decisions.ServiceChanged: services.changed,
    decisions.ServiceUpdated: services.updated,
    decisions.ServiceScheduled: services.scheduled,
    decisions.RolloutHalted: services.halted,
    decisions.ReplicasAdded: services.replicas_added,
    decisions.ReplicaRetired: services.replica_retired,
    decisions.ReportsDated: gangs.news_dated,
    decisions.GangPlaced: gangs.placed,
    **fabric.APPLY,
}

_APPLY_TO_ATTEMPT: dict[type, gangs.Step] = {
    decisions.ClaimCleared: gangs.cleared,
    decisions.GangCommitted: gangs.committed,
    decisions.GangAborted: gangs.aborted,
    decisions.GangStopped: gangs.stopped,
    decisions.GraceExpired: gangs.grace_expired,
    decisions.GangReleased: gangs.released,
    observations.RendezvousFound: gangs.rendezvous_found,
    observations.AddressesFound: gangs.addresses_found,
    observations.PartHeld: gangs.part_held,
    observations.PartRefused: gangs.part_gone,
    observations.PartStarted: gangs.part_started,
    observations.PartEnded: gangs.part_gone,
    observations.ReadinessChanged: services.readiness_changed,
    observations.CheckpointPolled: gangs.checkpoint_polled,
    observations.CheckpointSaved: gangs.checkpoint_saved,
}

# After any other event, a search that failed may succeed.
_FREES_NOTHING = {
    decisions.JobSubmitted,
    decisions.JobReserved,
    decisions.GangPlaced,
    decisions.ClaimCleared,
    decisions.GangCommitted,
    observations.AddressesFound,
    observations.PartHeld,
    observations.PartStarted,
    observations.CheckpointPolled,
    observations.ReadinessChanged,
}

# What the gateway's own decisions cannot bring about again and again.
_NEWS_FROM_OUTSIDE = {
    decisions.RegionConfigured,
    decisions.NodesDrained,
    decisions.ClusterHeard,
    decisions.JobSubmitted,
    decisions.JobChanged,
    decisions.JobCancelled,
    decisions.JobFailed,
    decisions.JobSucceeded,
    decisions.ServiceChanged,
    decisions.ServiceScheduled,
    observations.InventoryReported,
    observations.SpineReported,
    observations.NodesRestricted,
    observations.HealthChanged,
}


def evolve(state: RegionState, event: decisions.Decision | observations.Observation) -> None:
    kind = type(event)
    state.now_s = getattr(event, "at_s", state.now_s)
    state.easings += kind not in _FREES_NOTHING
    if state.took_a_turn and kind in _NEWS_FROM_OUTSIDE:
        state.took_a_turn.clear()
    if step := _APPLY_TO_ATTEMPT.get(kind):
        gangs.apply(state, event, step)
    else:
        _APPLY[kind](state, event)
