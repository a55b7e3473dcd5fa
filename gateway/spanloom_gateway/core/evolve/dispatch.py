"""Sends each event to the function that applies it. Every recorded fact is accepted, however stale."""

from collections.abc import Callable
from types import GeneratorType
from typing import Any

from spanloom_gateway.core.evolve import (
    calendar,
    fabric,
    gangs,
    jobs,
    recovery,
    region,
    saving,
    services,
    vetting,
)
from spanloom_gateway.core.evolve.steps import Steps, take_all
from spanloom_gateway.core.state.region import RegionState
from spanloom_schemas.log import decisions, observations
from spanloom_schemas.log.fabric import (
    CircuitsChanged,
    FabricConfirmed,
    FabricFailed,
    PartitionRemoved,
    PartitionSet,
)

_APPLY: dict[type, Callable[[RegionState, Any], object]] = {
    decisions.LogOpened: region.log_opened,
    decisions.RegionConfigured: region.configured,
    decisions.FormatFinalised: region.format_finalised,
    decisions.TokenIssued: lambda state, event: state.tokens.update({event.token: event}),
    decisions.TokenRenewed: region.token_renewed,
    decisions.TokenRevoked: lambda state, event: state.tokens.pop(event.token, None),
    decisions.SessionOpened: lambda state, event: None,  # it is there to be audited
    decisions.NodesDrained: region.nodes_drained,
    decisions.NodeBlamed: region.node_blamed,
    decisions.NodeJudged: region.node_judged,
    decisions.EntryAdded: calendar.added,
    decisions.EntryMoved: calendar.moved,
    decisions.EntryBegan: calendar.began,
    decisions.EntryEnded: calendar.ended,
    observations.InventoryReported: region.inventory_reported,
    observations.SpineReported: region.spine_reported,
    observations.NodesRestricted: region.nodes_restricted,
    observations.HealthChanged: region.health_changed,
    observations.NicHealthChanged: region.nic_health_changed,
    decisions.WriterStarted: recovery.renew_deadlines,
    decisions.WriterResumed: recovery.renew_deadlines,
    decisions.LogRestored: recovery.log_restored,
    decisions.ClusterFellSilent: recovery.fell_silent,
    decisions.ClusterHeard: recovery.heard,
    decisions.ClusterLost: recovery.lost,
    decisions.PartGivenUp: recovery.part_given_up,
    observations.UnknownPartsReported: recovery.unknown_parts_reported,
    decisions.JobSubmitted: jobs.submitted,
    decisions.JobChanged: jobs.changed,
    decisions.JobCancelled: jobs.cancelled,
    decisions.SliceJobsCancelled: jobs.slice_jobs_cancelled,
    decisions.JobFailed: jobs.failed,
    decisions.JobSucceeded: jobs.succeeded,
    decisions.JobBackedOff: jobs.backed_off,
    decisions.BackOffEnded: jobs.back_off_ended,
    decisions.VettingBegan: vetting.began,
    observations.PartVetted: vetting.answered,
    decisions.VettingEnded: vetting.ended,
    decisions.ClusterRuledOut: vetting.cluster_ruled_out,
    decisions.JobReserved: jobs.reserved,
    decisions.ReservationLapsed: jobs.reservation_lapsed,
    decisions.ServiceChanged: services.changed,
    decisions.ServiceUpdated: services.updated,
    decisions.ServiceScheduled: services.scheduled,
    decisions.RolloutHalted: services.halted,
    decisions.ReplicasAdded: services.replicas_added,
    decisions.ReplicaRetired: services.replica_retired,
    decisions.ReportsDated: saving.reports_dated,
    decisions.GangPlaced: gangs.placed,
    CircuitsChanged: fabric.circuits_changed,
    PartitionSet: fabric.partition_set,
    PartitionRemoved: fabric.partition_removed,
    FabricConfirmed: fabric.confirmed,
    FabricFailed: fabric.failed,
}
_APPLY_TO_ATTEMPT: dict[type, gangs.Step] = {
    decisions.ClaimCleared: gangs.cleared,
    decisions.GangCommitted: gangs.committed,
    decisions.GangAborted: gangs.aborted,
    decisions.RunStalled: gangs.stalled,
    observations.ProgressChanged: gangs.progress_changed,
    decisions.GangStopped: gangs.stopped,
    decisions.GraceExpired: gangs.end_grace,
    decisions.GangReleased: gangs.released,
    observations.RendezvousFound: gangs.rendezvous_found,
    observations.AddressesFound: gangs.addresses_found,
    observations.PartHeld: gangs.part_held,
    observations.PartRefused: gangs.part_gone,
    observations.PartStarted: gangs.part_started,
    observations.PartEvicted: gangs.part_evicted,
    observations.WorkerFailed: gangs.worker_failed,
    observations.PartEnded: gangs.part_gone,
    observations.ReadinessChanged: services.readiness_changed,
    observations.CheckpointPolled: gangs.checkpoint_polled,
    observations.CheckpointSaved: gangs.checkpoint_saved,
}
# After any other event, a search that failed may succeed.
_FREES_NOTHING = {
    decisions.NodeBlamed,
    decisions.SessionOpened,
    decisions.SliceJobsCancelled,
    decisions.JobSubmitted,
    decisions.JobReserved,
    decisions.VettingBegan,
    decisions.GangPlaced,
    decisions.ClaimCleared,
    decisions.GangCommitted,
    observations.AddressesFound,
    observations.PartHeld,
    observations.PartStarted,
    observations.WorkerFailed,
    observations.ProgressChanged,
    decisions.RunStalled,
    observations.CheckpointPolled,
    observations.CheckpointSaved,
    decisions.ReportsDated,
    observations.ReadinessChanged,
}
# Events that preemption cannot itself cause again and again. After one, a job may preempt a peer once more.
_OUTSIDE_EVENTS = {
    decisions.RegionConfigured,
    decisions.NodesDrained,
    decisions.NodeJudged,
    decisions.EntryBegan,
    decisions.EntryEnded,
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
    observations.NicHealthChanged,
}

# One look-up for each event: its function, whether that takes an attempt, and the two sets' answers.
_RULES: dict[type, tuple[Callable[..., Any], bool, bool, bool]] = {
    kind: (apply, kind in _APPLY_TO_ATTEMPT, kind not in _FREES_NOTHING, kind in _OUTSIDE_EVENTS)
    for kind, apply in (_APPLY | _APPLY_TO_ATTEMPT).items()
}


def evolve(
    state: RegionState,
    event: decisions.Decision | observations.Observation,
    finish: Callable[[Steps], None] = take_all,
) -> None:
    """Applies one event. Events must come in the log's order.

    `finish` is given any steps that are left. They must be taken before the next event.
    """
    apply, is_step, may_free, is_outside = _RULES[type(event)]
    if (at_s := getattr(event, "at_s", None)) is not None:
        state.now_s = at_s
        state.ledger.advance(at_s)
    state.version += 1
    if may_free:
        state.capacity_version += 1
    if is_outside:
        state.jobs.preempted_peers.clear()
    if is_step:
        gangs.apply(state, event, apply)
    elif isinstance(steps := apply(state, event), GeneratorType):
        finish(steps)
    if at_s is not None:  # new hardware counts from the next decision, since its report has no time
        state.ledger.built_gpus = state.federation.built_gpus
