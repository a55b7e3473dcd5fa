"""Shrinks, grows and mends a running slice, so that the jobs in it keep all the GPUs that they can."""

from collections import Counter
from collections.abc import Collection, Iterator

from msgspec.structs import replace

from spanloom_gateway.core.booking import Booking
from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.elasticity import resized, sizes_to_try
from spanloom_gateway.core.job import Attempt, Job
from spanloom_gateway.core.scheduling.board import Board, Ousting
from spanloom_gateway.core.scheduling.starting import by_evicting, floor_claim
from spanloom_gateway.core.slices.book import Slice
from spanloom_gateway.core.slices.filling import turn_of
from spanloom_gateway.core.slices.layout import Worker, booking_of, can_join, gpus_of, workers_in
from spanloom_gateway.core.slices.pool import seats_of
from spanloom_gateway.core.state import RegionState
from spanloom_gateway.core.topology.bits import mask_of, members
from spanloom_gateway.core.topology.node import Node
from spanloom_gateway.core.trial import Trial
from spanloom_schemas.log.reasons import Reason


def shrink_slices(board: Board) -> None:
    for own, attempt in _misfits(board):
        if attempt.gpus > own.job.spec.gpus:
            kept = _worth_most(board.state, own, attempt, own.job.spec.gpus)
            _change_to(board, attempt, booking_of(board.state, attempt, kept))


def grow_slices(board: Board) -> None:
    state = board.state
    if state.slices.easings == state.easings:
        return
    for own, attempt in _misfits(board):
        if attempt.gpus < own.job.spec.gpus and _grow(board, own, attempt):
            return  # the next round follows at once
    if not board.busy:
        state.slices.easings = state.easings


def mended(board: Board, attempt: Attempt) -> Booking | None:
    """Its sound GPUs, with the nearest spares for the rest or, if it may run smaller, without."""
    state, job = board.state, attempt.job
    sound = [
        (node, devices)
        for node, devices in workers_in(state, attempt.placement)
        if node.can_run(mask_of(devices.gpus)) and not node.drained
    ]
    if not sound:
        return None
    with board.once_vacated() as trial:
        trial.charge(state.accounts[job.tenant], attempt.charge, -1)
        trial.charge(state.accounts[job.tenant], booking_of(state, attempt, sound).charge)
        whole = _with_more(board, attempt, sound, attempt.gpus - gpus_of(sound))
    return whole or (booking_of(state, attempt, sound) if gpus_of(sound) >= job.sizes[0] else None)


def _misfits(board: Board) -> Iterator[tuple[Slice, Attempt]]:
    for own in board.state.slices.misfits:
        attempt = own.ground
        is_free = own.is_open and own.job not in board.busy
        if attempt and is_free and board.state.silent.isdisjoint(attempt.clusters):
            yield own, attempt


def growth_of(attempt: Attempt) -> Job:
    """The GPUs that the slice lacks, as a job of their own."""
    job, missing = attempt.job, attempt.job.spec.gpus - attempt.gpus
    demand = _more(job, missing, attempt.clusters)
    return replace(job, spec=replace(job.spec, gpus=missing), demand=demand, sizes=(missing,))


def _more(job: Job, gpus: int, clusters: Collection[str]) -> Demand:
    """Its tenant may since have lost the use of a cluster that it is in."""
    allowed = tuple(cluster for cluster in job.demand.clusters if cluster in clusters)
    return replace(resized(job.demand, gpus), clusters=allowed)


def _grow(board: Board, own: Slice, attempt: Attempt) -> bool:
    """Into free room beside it; or by a move; or by taking back its tenant's floor."""
    state, job = board.state, attempt.job
    account, workers = state.accounts[job.tenant], workers_in(state, attempt.placement)
    extra = growth_of(attempt)
    claim = floor_claim(state, account, extra)
    if (claim is None and not job.spec.preemptible) or own.is_pausing:
        return False
    for gpus in sizes_to_try(job.sizes, attempt.gpus + 1, attempt.gpus + board.unkept_gpus):
        if larger := _with_more(board, attempt, workers, gpus - attempt.gpus):
            return _change_to(board, attempt, larger)
    may_move = job.back_off is None and all(gang.job.spec.preemptible for gang in own.attempts)
    if may_move and attempt.gpus < job.sizes[0] <= attempt.gpus + board.unkept_gpus:
        with board.once_vacated() as trial:
            trial.release(attempt.footprint)
            trial.charge(account, attempt.charge, -1)
            moved = board.book(account, resized(job.demand, job.sizes[0]))
        if isinstance(moved, Booking):
            return _change_to(board, attempt, moved)
    board.busy.add(job)  # so that it is not its own victim
    start = by_evicting(board, extra, claim) if claim else None
    board.busy.discard(job)
    if start is None:
        return False
    larger = _joined(state, attempt, workers, start.booking)
    return larger is not None and _change_to(board, attempt, larger, start.oustings)


def _change_to(board: Board, attempt: Attempt, booking: Booking, victims: tuple[Ousting, ...] = ()) -> bool:
    reason = Reason("resized", f"resized from {attempt.gpus} to {booking.footprint.gpus} GPUs")
    board.relocate(Ousting(attempt, "resized", reason, booking), victims)
    return True


def _with_more(board: Board, attempt: Attempt, workers: list[Worker], gpus: int) -> Booking | None:
    """Tries the slice's own nodes first, and then ever wider domains around them."""
    state, job = board.state, attempt.job
    if not gpus:
        return booking_of(state, attempt, workers)
    demand = _more(job, gpus, {node.cluster for node, _ in workers})
    near = {
        place[:depth] for node, _ in workers for place in [_place(state, node)] for depth in _depths(place)
    }
    distances = {
        node: sum(place[:depth] not in near for depth in _depths(place))
        for cluster in demand.clusters
        for node in state.clusters[cluster].nodes.values()
        if node.leaf is not None and node.free_gpus
        for place in [_place(state, node)]
    }
    for reach in sorted(set(distances.values())):
        with Trial() as trial:
            for node in (node for node, distance in distances.items() if distance > reach):
                trial.shun(node)
            found = board.book(state.accounts[job.tenant], demand)
        if isinstance(found, Booking):
            return _joined(state, attempt, workers, found)
    return None


def _joined(state: RegionState, attempt: Attempt, workers: list[Worker], more: Booking) -> Booking | None:
    together = workers + workers_in(state, more.placement)
    return booking_of(state, attempt, together) if can_join(state, attempt, together) else None


def _worth_most(state: RegionState, own: Slice, attempt: Attempt, gpus: int) -> list[Worker]:
    """The workers under the first jobs that fit, and then those where the slice is densest."""
    workers = workers_in(state, attempt.placement)
    at = {(node.cluster, node.name, gpu): i for i, (node, each) in enumerate(workers) for gpu in each.gpus}
    wanted, kept = gpus * len(workers) // attempt.gpus, set[int]()
    running = (gang for gang in own.attempts if not gang.is_leaving)
    for gang in sorted(running, key=lambda gang: (gang.job.spec.preemptible, turn_of(gang.job))):
        under = {
            at[cluster, node, gpu]
            for (cluster, node), mask in seats_of(gang.placement).items()
            for gpu in members(mask)
        }
        if len(kept) + len(under - kept) <= wanted:
            kept |= under
    places = [_place(state, node) for node, _ in workers]
    weights = Counter[tuple[str, ...]]()
    for index, place in enumerate(places):
        for depth in _depths(place):
            weights[place[:depth]] += len(workers) if index in kept else 1

    def densest_first(index: int) -> list[tuple[int, tuple[str, ...]]]:
        return [(-weights[places[index][:depth]], places[index][:depth]) for depth in _depths(places[index])]

    kept.update(sorted(set(range(len(workers))) - kept, key=densest_first)[: wanted - len(kept)])
    return [workers[index] for index in sorted(kept)]


def _place(state: RegionState, node: Node) -> tuple[str, ...]:
    path = state.clusters[node.cluster].tree.levels[-1].paths[node.leaf.index] if node.leaf else ()
    return (node.cluster, *path, node.name)


def _depths(place: tuple[str, ...]) -> range:
    return range(1, len(place) + 1)
