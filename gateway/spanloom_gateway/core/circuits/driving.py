"""The core's side of the fabric driver: what to ask of it, and what to make of its answers."""

from spanloom_gateway.core.commands import ReportFabric
from spanloom_gateway.core.state import RegionState
from spanloom_schemas.log.decisions import Decision
from spanloom_schemas.log.fabric import FabricConfirmed, FabricFailed
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.wire.fabric_driver import DesiredFabric


def may_ask(state: RegionState) -> bool:
    """A restored log may not know of gangs that still use the fabric, and would take it from them."""
    unknown = (report.parts for report, _ in state.unknown_parts.values())
    # What the lost part of a log had set up must go, even if the rest never asked for anything.
    has_news = state.fabric.version > 0 or (state.incarnation > 1 and state.fabric.is_configured)
    return has_news and not state.unconfirmed and not any(unknown)


def desired_fabric(state: RegionState) -> DesiredFabric | None:
    fabric, config = state.fabric, state.config
    if not may_ask(state):
        return None
    partitions = [partition for partition, _ in fabric.partitions.values()]
    return DesiredFabric(
        config.name, state.log_id, state.incarnation, fabric.version, sorted(fabric.circuits), partitions
    )


def report(state: RegionState, command: ReportFabric, now_s: float) -> list[Decision]:
    """Only news is recorded: a later version than was confirmed, or a version's first failure."""
    fabric = state.fabric
    if not fabric.confirmed < command.version <= fabric.version:
        return []
    if command.failure is None:
        return [FabricConfirmed(now_s, command.version)]
    if fabric.failure is not None and fabric.failure.version >= command.version:
        return []
    return [FabricFailed(now_s, command.version, command.failure)]


def why_given_up(wait: Reason) -> Reason:
    """For a gang whose deadline has come while it awaits the fabric."""
    if wait.code == "awaiting_fabric":
        return Reason("fabric_timeout", f"it ran out of time {wait.message}")
    return wait
