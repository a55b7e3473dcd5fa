"""Decides the changes that give gangs their optical circuits and RDMA partitions, and take back the rest."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import combinations, count

from spanloom_gateway.core.commands import RefusedError, ReportFabric
from spanloom_gateway.core.decide.memory import LeaderMemory
from spanloom_gateway.core.state.fabric import Fabric, circuits_needed, has_partition, is_live, members_needed
from spanloom_gateway.core.state.job import Attempt
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.topology.spine import Spine
from spanloom_schemas.log.decisions import Decision
from spanloom_schemas.log.fabric import (
    Circuit,
    CircuitsChanged,
    FabricConfirmed,
    FabricEvent,
    FabricFailed,
    PartitionRemoved,
    PartitionSet,
)
from spanloom_schemas.spec.region import RegionConfig


def plan_fabric(state: RegionState, memory: LeaderMemory, now_s: float) -> list[FabricEvent]:
    fabric = state.fabric
    is_planned = memory.fabric_planned_at == fabric.changes
    if is_planned and not (fabric.partitions and any(map(partial(_has_ended, state), fabric.partitions))):
        return []
    versions = count(fabric.version + 1)
    events: list[FabricEvent] = []
    wanted = _wanted_circuits(state.federation.spine, fabric)
    if wanted != fabric.circuits.keys():
        connected, disconnected = wanted - fabric.circuits.keys(), fabric.circuits.keys() - wanted
        events.append(CircuitsChanged(now_s, next(versions), (*sorted(connected),), (*sorted(disconnected),)))
    events += _partition_changes(state, now_s, versions)
    if not events:
        memory.fabric_planned_at = fabric.changes
    return events


def _wanted_circuits(spine: Spine, fabric: Fabric) -> set[Circuit]:
    """Returns the circuits to have. A claim keeps its own, unless a gang needs their ports now."""
    needed = circuits_needed(fabric.live_users())
    wanted = _add_circuits(spine, _oldest_circuits(fabric, circuits_needed(fabric.users)), needed)
    if needed - Counter(circuit.between for circuit in wanted):
        return _add_circuits(spine, _oldest_circuits(fabric, needed), needed)
    return wanted


def _oldest_circuits(fabric: Fabric, limits: Counter[tuple[str, str]]) -> list[Circuit]:
    """Returns the oldest of each link, so that one still being set up is dropped before one that works."""
    kept, taken = [], Counter[tuple[str, str]]()
    for circuit in fabric.circuits:
        taken[circuit.between] += 1
        if taken[circuit.between] <= limits[circuit.between]:
            kept.append(circuit)
    return kept


def _add_circuits(spine: Spine, kept: list[Circuit], needed: Counter[tuple[str, str]]) -> set[Circuit]:
    """Adds what is needed on the lowest free ports, as far as there are any."""
    used = {
        (circuit.switch, *end) for circuit in kept for end in zip(circuit.between, circuit.ports, strict=True)
    }
    free = {
        ports: [port for port in reversed(range(ports.count)) if (ports.switch, ports.end, port) not in used]
        for ports in spine.ports
    }
    wanted = set(kept)
    for between, missing in sorted((needed - Counter(circuit.between for circuit in kept)).items()):
        one, other = spine.links[between].ports
        for _ in range(min(missing, len(free[one]), len(free[other]))):
            wanted.add(Circuit(one.switch, between, (free[one].pop(), free[other].pop())))
    return wanted


def _partition_changes(state: RegionState, now_s: float, versions: Iterator[int]) -> Iterator[FabricEvent]:
    fabric, keys = state.fabric, state.config.partition_keys
    attempts: dict[str, list[Attempt]] = defaultdict(list)
    for attempt in filter(has_partition, fabric.users if keys else ()):
        attempts[attempt.job.id].append(attempt)
    taken = {partition.key for partition, _ in fabric.partitions.values()}
    free = (key for key in (range(keys.first, keys.last + 1) if keys else ()) if key not in taken)
    for slice_id in sorted(fabric.partitions.keys() | attempts.keys()):
        before, _ = fabric.partitions.get(slice_id, (None, 0))
        live = filter(is_live, attempts[slice_id])
        members = members_needed(live, attempts[slice_id], before.members if before else ())
        if before is None:
            if members and (key := next(free, None)):
                yield PartitionSet(now_s, next(versions), slice_id, key, members)
        elif not keys or (not members and (_has_ended(state, slice_id) or not state.jobs[slice_id].runs)):
            yield PartitionRemoved(now_s, next(versions), slice_id, before.key)
        elif members != before.members:  # a slice that has run keeps its key while it waits to run again
            yield PartitionSet(now_s, next(versions), slice_id, before.key, members)


def _has_ended(state: RegionState, slice_id: str) -> bool:
    return slice_id not in state.jobs or state.jobs[slice_id].outcome is not None


def report_fabric(state: RegionState, command: ReportFabric, now_s: float) -> list[Decision]:
    """Records the driver's answer if it is new: a later version confirmed, or a version's first failure."""
    fabric = state.fabric
    if not fabric.confirmed < command.version <= fabric.version:
        return []
    if command.failure is None:
        return [FabricConfirmed(now_s, command.version)]
    if fabric.failure is not None and fabric.failure.version >= command.version:
        return []
    return [FabricFailed(now_s, command.version, command.failure)]


def check_switches(state: RegionState, config: RegionConfig) -> None:
    """Refuses a configuration that would take away circuits in use. A switch may always gain ports."""
    spine = state.federation.spine
    switched = {
        between: (switch.name, switch.port_gbps)
        for switch in config.switches
        for between in combinations(sorted(switch.ports_by_end), 2)
    }
    for between, link in spine.links.items():
        if link.reserved_mbps and switched.get(between) != (
            link.switch and (link.switch.name, link.switch.port_gbps)
        ):
            raise RefusedError(
                "conflict",
                f"the link {' - '.join(between)} carries traffic, so how it is switched cannot change",
            )
    needed = Counter({(ports.switch, ports.end): ports.used for ports in spine.ports})
    for circuit in state.fabric.circuits:
        for end, port in zip(circuit.between, circuit.ports, strict=True):
            needed[circuit.switch, end] = max(needed[circuit.switch, end], port + 1)
    left = {
        (switch.name, end): ports for switch in config.switches for end, ports in switch.ports_by_end.items()
    }
    for ports in spine.ports:
        key = (ports.switch, ports.end)
        if left.get(key, 0) < (least := min(needed[key], ports.count)):
            raise RefusedError(
                "conflict",
                f"circuits are in use, so {ports.end} must keep {least} of its ports on {ports.switch}",
            )
