"""Decides the changes that give the gangs their circuits and partitions, and take back the rest."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import count

from spanloom_gateway.core.circuits.fabric import Fabric, is_live
from spanloom_gateway.core.circuits.needs import circuits_needed, members_needed
from spanloom_gateway.core.job import Attempt
from spanloom_gateway.core.state import RegionState
from spanloom_gateway.core.topology.spine import Spine
from spanloom_schemas.log.fabric import Circuit, CircuitsChanged, FabricEvent, PartitionRemoved, PartitionSet


def plan_fabric(state: RegionState, now_s: float) -> list[FabricEvent]:
    fabric = state.fabric
    if fabric.is_planned and not any(_has_ended(state, slice_id) for slice_id in fabric.partitions):
        return []
    versions = count(fabric.version + 1)
    events: list[FabricEvent] = []
    wanted = _wanted_circuits(state.federation.spine, fabric)
    if wanted != fabric.circuits.keys():
        connected, disconnected = wanted - fabric.circuits.keys(), fabric.circuits.keys() - wanted
        events.append(CircuitsChanged(now_s, next(versions), (*sorted(connected),), (*sorted(disconnected),)))
    events += _partition_changes(state, now_s, versions)
    fabric.is_planned = not events
    return events


def _wanted_circuits(spine: Spine, fabric: Fabric) -> set[Circuit]:
    """A claim keeps the circuits that it will need, unless a gang needs their ports now."""
    needed = circuits_needed(fabric.live_users())
    wanted = _compose(spine, _kept(fabric, circuits_needed(fabric.users)), needed)
    if needed - Counter(circuit.between for circuit in wanted):
        return _compose(spine, _kept(fabric, needed), needed)
    return wanted


def _kept(fabric: Fabric, most: Counter[tuple[str, str]]) -> list[Circuit]:
    """The oldest of each link, so that one which is still being set up goes before one that works."""
    kept, taken = [], Counter[tuple[str, str]]()
    for circuit in fabric.circuits:
        taken[circuit.between] += 1
        if taken[circuit.between] <= most[circuit.between]:
            kept.append(circuit)
    return kept


def _compose(spine: Spine, kept: list[Circuit], needed: Counter[tuple[str, str]]) -> set[Circuit]:
    """Adds what is needed on the lowest free ports, as far as there are any."""
    used = {(each.switch, *at) for each in kept for at in zip(each.between, each.ports, strict=True)}
    free = {
        ports: [at for at in reversed(range(ports.count)) if (ports.switch, ports.end, at) not in used]
        for ports in spine.ports
    }
    wanted = set(kept)
    for between, lacking in sorted((needed - Counter(each.between for each in kept)).items()):
        one, other = spine.links[between].ports
        for _ in range(min(lacking, len(free[one]), len(free[other]))):
            wanted.add(Circuit(one.switch, between, (free[one].pop(), free[other].pop())))
    return wanted


def _partition_changes(state: RegionState, now_s: float, versions: Iterator[int]) -> Iterator[FabricEvent]:
    fabric, keys = state.fabric, state.config.partition_keys
    attempts: dict[str, list[Attempt]] = defaultdict(list)
    for attempt in fabric.users if keys else ():
        if attempt.job.as_slice is not None:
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
