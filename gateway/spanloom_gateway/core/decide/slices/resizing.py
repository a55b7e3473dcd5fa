"""Shrinks, grows and repairs a running slice, so that the jobs in it keep all the GPUs that they can."""

from collections import Counter
from collections.abc import Collection, Iterator

from msgspec.structs import replace

from spanloom_gateway.core.decide.booking import Booking, booking_of, floor_claim
from spanloom_gateway.core.decide.memory import LeaderMemory
from spanloom_gateway.core.decide.scheduler.nomination import by_preempting
from spanloom_gateway.core.decide.transaction import Nomination, Stop, Transaction
from spanloom_gateway.core.decide.trial import Trial
from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.elasticity import resized, sizes_to_try
from spanloom_gateway.core.placement.selection.switched_groups import spine_after_resize
from spanloom_gateway.core.state.job import Attempt, Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.slice_pool import gpu_masks
from spanloom_gateway.core.state.slices import Slice, as_slice
from spanloom_gateway.core.topology.bits import mask_of, members
from spanloom_gateway.core.topology.node import Node
from spanloom_schemas.errors import count
from spanloom_schemas.log.gang import Devices, PlacedPart, Placement, SpineHold
from spanloom_schemas.log.reasons import Reason

SliceWorker = tuple[Node, Devices]
_Location = tuple[str, ...]  # a node's cluster, its domains from the widest, and its name


def shrink_slices(tx: Transaction) -> None:
    for slice_, attempt in _resizable(tx):
        if attempt.gpus > slice_.job.spec.gpus:
            with tx.containing(slice_.job):
                workers = _workers_to_keep(tx.state, slice_, attempt, slice_.job.spec.gpus)
                tx.relocate(_resize(attempt, book_workers(tx.state, attempt, workers)))


def grow_slices(tx: Transaction, memory: LeaderMemory) -> None:
    """Grows at most one slice. The next round follows at once."""
    if memory.no_slice_can_grow:
        return
    for slice_, attempt in _resizable(tx):
        with tx.containing(slice_.job), tx.minding_calendar(slice_.job):
            if attempt.gpus < slice_.job.spec.gpus and (larger := _larger(tx, slice_, attempt)):
                tx.relocate(_resize(attempt, larger.booking), larger.victims)
                return
    memory.no_slice_can_grow = not tx.handled


def repair_slice(tx: Transaction, attempt: Attempt) -> Booking | None:
    """Returns a slice's sound GPUs, with the nearest spares for the rest or, if it may run smaller, alone."""
    state, job = tx.state, attempt.job
    workers = workers_in(state, attempt.placement) if as_slice(job) else []
    entries = state.entries_closed_to(job, tx.now_s) if workers else []
    due = [entry for entry in entries if tx.now_s >= entry.ask_by_s(state.grace_s(job))]
    sound = [
        (node, devices)
        for node, devices in workers
        if node.can_run(mask_of(devices.gpus))
        and not (node.drained or any(node in each.nodes for each in due))
    ]
    if not sound:
        return None
    smaller = book_workers(state, attempt, sound)
    with tx.once_vacated() as trial:
        trial.charge(state.accounts[job.tenant], attempt.charge, -1)
        trial.charge(state.accounts[job.tenant], smaller.charge)
        missing = attempt.gpus - smaller.footprint.gpus
        whole = _extend(tx, attempt, sound, missing) if missing else smaller
    return whole or (smaller if smaller.footprint.gpus >= job.sizes[0] else None)


def growth_of(attempt: Attempt, gpus: int) -> Job:
    """Returns what the slice lacks to have this many GPUs, as a job of its own."""
    job, missing = attempt.job, gpus - attempt.gpus
    demand = _extra_demand(job, missing, attempt.clusters)
    return replace(job, spec=replace(job.spec, gpus=missing), demand=demand, sizes=(missing,))


def _resizable(tx: Transaction) -> Iterator[tuple[Slice, Attempt]]:
    for slice_ in tx.state.slices.resizing:
        attempt = slice_.backing
        is_free = slice_.is_open and slice_.job not in tx.handled
        if attempt and is_free and tx.state.silent.isdisjoint(attempt.clusters):
            yield slice_, attempt


def _resize(attempt: Attempt, booking: Booking) -> Stop:
    reason = Reason("resized", f"resized from {attempt.gpus} to {count(booking.footprint.gpus, 'GPU')}")
    return Stop(attempt, "resized", reason, booking)


def _extra_demand(job: Job, gpus: int, clusters: Collection[str]) -> Demand:
    """Asks for more GPUs in those of the slice's clusters that its tenant may still use."""
    allowed = tuple(cluster for cluster in job.demand.clusters if cluster in clusters)
    return replace(resized(job.demand, gpus), clusters=allowed)


def _larger(tx: Transaction, slice_: Slice, attempt: Attempt) -> Nomination | None:
    """Tries free room beside the slice, then a move, and then taking back its tenant's floor."""
    state, job, back_off = tx.state, attempt.job, attempt.job.retries.back_off
    account, workers = state.accounts[job.tenant], workers_in(state, attempt.placement)
    with Trial(state.tenancy) as trial:  # the floor must cover the whole slice, and not just what it gains
        trial.count_gang(attempt, -1)
        claim = floor_claim(state, account, job)
    covered = claim.demand.gpus if claim else 0
    largest = min(attempt.gpus + tx.available_gpus, job.spec.gpus if job.spec.preemptible else covered)
    # After a refusal that named only nodes, it may try others at once.
    is_paused = back_off is not None and (back_off.clusters or not back_off.nodes)
    if is_paused:
        return None
    for gpus in sizes_to_try(job.sizes, attempt.gpus + 1, largest):
        if larger := _extend(tx, attempt, workers, gpus - attempt.gpus):
            return Nomination(larger, is_claim=True)
    may_move = back_off is None and all(gang.job.spec.preemptible for gang in slice_.attempts)
    if may_move and attempt.gpus < job.sizes[0] <= largest:
        with tx.once_vacated() as trial:
            trial.vacate(attempt)
            if moved := tx.try_book(account, resized(job.demand, job.sizes[0])):
                return Nomination(moved, is_claim=True)
    if covered <= attempt.gpus:
        return None
    extra = growth_of(attempt, covered)
    tx.handled.add(job)  # so that it is not its own victim
    found = by_preempting(tx, extra, claim) if (claim := floor_claim(state, account, extra)) else None
    tx.handled.discard(job)
    larger = _join(state, attempt, workers, found.booking) if found else None
    return replace(found, booking=larger) if found and larger else None


def _extend(tx: Transaction, attempt: Attempt, workers: list[SliceWorker], gpus: int) -> Booking | None:
    """Adds free GPUs to these workers: on their own nodes first, and then in ever wider domains."""
    state, job = tx.state, attempt.job
    demand = _extra_demand(job, gpus, {node.cluster for node, _ in workers})
    near = {domain for node, _ in workers for domain in _domains(state, node)}
    distances = {
        node: sum(domain not in near for domain in _domains(state, node))
        for cluster in demand.clusters
        for node in state.clusters[cluster].nodes.values()
        if node.leaf is not None and node.free_gpus
    }
    for reach in sorted(set(distances.values())):
        with Trial(state.tenancy) as trial:
            for node in (node for node, distance in distances.items() if distance > reach):
                trial.exclude(node)
            found = tx.try_book(state.accounts[job.tenant], demand)
        if found:
            return _join(state, attempt, workers, found)
    return None


def _join(state: RegionState, attempt: Attempt, workers: list[SliceWorker], more: Booking) -> Booking | None:
    """Adds workers, unless they would break the slice's `within` or need a circuit that lacks ports."""
    together = workers + workers_in(state, more.placement)
    if _spine(state, attempt, together) is None or not _is_within(state, together, attempt.job.spec.within):
        return None
    return book_workers(state, attempt, together)


def _is_within(state: RegionState, workers: list[SliceWorker], within: str | None) -> bool:
    if within in (None, "region", "cluster"):  # new workers never add a cluster
        return True
    inventory = state.clusters[workers[0][0].cluster].inventory
    groups = {name: group for group in inventory.groups for name in group.names}

    def domains(node: Node, devices: Devices) -> set[object]:
        group = groups[node.name]
        if within in inventory.levels:
            return {group.path[: inventory.levels.index(within) + 1]}
        if within == "node":
            return {node}
        islands = (island for island in node.type.islands if island & mask_of(devices.gpus))
        return {group.nvlink_domain or (node, island) for island in islands}

    return len(set().union(*(domains(*worker) for worker in workers))) == 1


def _workers_to_keep(state: RegionState, slice_: Slice, attempt: Attempt, gpus: int) -> list[SliceWorker]:
    """Keeps the workers under the first jobs that fit, and then those where the slice is densest."""
    workers = workers_in(state, attempt.placement)
    index_of = {
        (node.cluster, node.name, gpu): index
        for index, (node, devices) in enumerate(workers)
        for gpu in devices.gpus
    }
    wanted, kept = gpus * len(workers) // attempt.gpus, set[int]()
    running = (gang for gang in slice_.attempts if not gang.is_leaving)
    for gang in sorted(running, key=lambda gang: (gang.job.spec.preemptible, gang.job.queue_key)):
        masks = gpu_masks(gang.placement).items()
        under = {index_of[cluster, node, gpu] for (cluster, node), mask in masks for gpu in members(mask)}
        if len(kept) + len(under - kept) <= wanted:
            kept |= under
    domains = [_domains(state, node) for node, _ in workers]
    weights = Counter[_Location]()
    for index, around in enumerate(domains):
        weights.update(dict.fromkeys(around, len(workers) if index in kept else 1))
    rest = set(range(len(workers))) - kept
    densest = sorted(rest, key=lambda index: [(-weights[domain], domain) for domain in domains[index]])
    return [workers[index] for index in sorted({*kept, *densest[: wanted - len(kept)]})]


def _domains(state: RegionState, node: Node) -> list[_Location]:
    """Returns every domain that the node is in, from its cluster down to itself."""
    path = state.clusters[node.cluster].tree.levels[-1].paths[node.leaf.index] if node.leaf else ()
    location = (node.cluster, *path, node.name)
    return [location[:depth] for depth in range(1, len(location) + 1)]


def workers_in(state: RegionState, placement: Placement) -> list[SliceWorker]:
    return [
        (state.clusters[part.cluster].nodes[node], placement.devices[at])
        for part in placement.parts
        for node, at in zip(part.nodes, part.devices, strict=True)
    ]


def book_workers(state: RegionState, attempt: Attempt, workers: list[SliceWorker]) -> Booking:
    """Returns the booking of a slice that has these workers in place of the attempt's."""
    numbers: dict[Devices, int] = {}
    parts: dict[str, PlacedPart] = {}
    for index, (node, devices) in enumerate(workers):
        part = parts.setdefault(node.cluster, PlacedPart(node.cluster, [], [], []))
        part.workers.append(index)
        part.nodes.append(node.name)
        part.devices.append(numbers.setdefault(devices, len(numbers)))
    placement = replace(
        attempt.placement,
        devices=list(numbers),
        parts=list(parts.values()),
        spine=_spine(state, attempt, workers) or (),
        spine_gbps=attempt.placement.spine_gbps if len(parts) > 1 else 0,
    )
    return booking_of(state.federation, placement, attempt.job.demand)


def _spine(state: RegionState, attempt: Attempt, workers: list[SliceWorker]) -> tuple[SpineHold, ...] | None:
    nodes = [node for node, _ in workers]
    return spine_after_resize(state.federation, attempt.job.demand, attempt.placement, nodes)
