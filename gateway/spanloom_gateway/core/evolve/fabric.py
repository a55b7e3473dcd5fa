"""Events about circuits and partitions, and the gate that keeps a gang from its commit until it has them."""

from spanloom_gateway.core.state.fabric import (
    circuits_needed,
    has_partition,
    is_among,
    is_live,
    switched_links,
)
from spanloom_gateway.core.state.job import Attempt, Phase
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.slices import slice_of
from spanloom_schemas.errors import join_words
from spanloom_schemas.log.fabric import (
    CircuitsChanged,
    FabricConfirmed,
    FabricFailed,
    Partition,
    PartitionRemoved,
    PartitionSet,
)
from spanloom_schemas.log.reasons import FabricFailure, Reason


def circuits_changed(state: RegionState, event: CircuitsChanged) -> None:
    fabric = state.fabric
    fabric.version = event.version
    for circuit in event.disconnected:
        del fabric.circuits[circuit]
    fabric.circuits.update(dict.fromkeys(event.connected, event.version))
    _update_gates(state)


def partition_set(state: RegionState, event: PartitionSet) -> None:
    state.fabric.version = event.version
    state.fabric.set_partition(Partition(event.job, event.key, event.members), event.version)
    _update_gates(state)


def partition_removed(state: RegionState, event: PartitionRemoved) -> None:
    state.fabric.version = event.version
    state.fabric.remove_partition(event.job)
    _update_gates(state)


def confirmed(state: RegionState, event: FabricConfirmed) -> None:
    fabric = state.fabric
    fabric.confirmed = max(fabric.confirmed, event.version)
    if fabric.failure is not None and fabric.failure.version <= fabric.confirmed:
        fabric.failure = None
    _update_gates(state)


def failed(state: RegionState, event: FabricFailed) -> None:
    state.fabric.failure = event
    for attempt in state.fabric.users:
        if attempt.awaits_fabric is not None:
            attempt.awaits_fabric = FabricFailure(event.message).reason()
            attempt.deadline_s = event.at_s
            state.reindex(attempt.job)


def configured(state: RegionState) -> None:
    state.fabric.is_configured = bool(state.config.switches or state.config.partition_keys)
    for attempt in state.attempts.values():
        track(state, attempt)
    _update_gates(state)


def track(state: RegionState, attempt: Attempt) -> None:
    """Updates the fabric's users after any change to an attempt."""
    fabric = state.fabric
    is_user = fabric.is_used_by(attempt)
    if attempt.awaits_fabric and not (is_user and attempt.phase is Phase.HOLDING):
        _set_gate(state, attempt, None)
    if is_user:
        if attempt.phase is Phase.HOLDING and not fabric.users.get(attempt):
            # The driver confirms whole versions, so any switch may be the one that a gang waits for.
            slowest_s = max((switch.reconfigure_s for switch in state.config.switches), default=0)
            attempt.deadline_s = (attempt.deadline_s or 0) + slowest_s
        if fabric.users.get(attempt) != is_live(attempt):
            fabric.users[attempt] = is_live(attempt)
            _update_gates(state)
    elif attempt in fabric.users:
        del fabric.users[attempt]
        _update_gates(state)


def _update_gates(state: RegionState) -> None:
    """Opens or shuts the gate of each gang that has yet to commit."""
    fabric = state.fabric
    fabric.changes += 1
    short = circuits_needed(fabric.live_users()) - fabric.working_circuits()
    for attempt in fabric.users:
        has_failed = attempt.awaits_fabric is not None and attempt.awaits_fabric.code == "fabric_failed"
        if attempt.phase is Phase.HOLDING and not has_failed:
            slice_ = slice_of(attempt.job)
            user = slice_.backing if slice_ and slice_.backing else attempt
            ends = [link.between for link in switched_links(user) if link.between in short]
            missing = [f"the circuits between {one} and {other}" for one, other in ends]
            missing += _missing_partition(state, user)
            wait = Reason("awaiting_fabric", f"waiting for {join_words(missing, 'and')}") if missing else None
            _set_gate(state, attempt, wait)


def _set_gate(state: RegionState, attempt: Attempt, wait: Reason | None) -> None:
    if attempt.awaits_fabric != wait:
        attempt.awaits_fabric = wait
        state.reindex(attempt.job)


def _missing_partition(state: RegionState, attempt: Attempt) -> list[str]:
    fabric = state.fabric
    if state.config.partition_keys is None or not has_partition(attempt):
        return []
    if attempt.job.id not in fabric.partitions:
        return ["a free partition key"]
    is_ready = is_among(attempt, fabric.working_members(attempt.job.id))
    return [] if is_ready else [f"partition {fabric.key_of(attempt.job.id):#06x}"]
