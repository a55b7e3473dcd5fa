"""Gets gangs off hardware that has failed, slowed or been drained, and off links that have shrunk."""

from collections.abc import Iterator

from msgspec.structs import replace

from spanloom_gateway.core.booking import Booking
from spanloom_gateway.core.elasticity import resized
from spanloom_gateway.core.job import Attempt
from spanloom_gateway.core.scheduling.board import Board, Ousting
from spanloom_gateway.core.slices.reshaping import mended
from spanloom_gateway.core.state import RegionState
from spanloom_gateway.core.topology.cluster import Cluster
from spanloom_gateway.core.topology.node import OPEN, Node
from spanloom_gateway.core.topology.spine import Link
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.values import from_milli


def repair_faulted(board: Board, attempt: Attempt) -> None:
    """Books the next place of a gang that this round stops, before the queue can take its survivors."""
    state, job = board.state, attempt.job
    if attempt.is_kept and state.silent.isdisjoint(attempt.clusters):
        is_wanted = state.config.policy.repair_in_place and not job.suspended
        board.follow_stop(attempt, _replacement(board, attempt) if is_wanted else None)


def leave_drained(board: Board) -> None:
    for attempt in board.state.on_drained_nodes:
        if _can_be_moved(board, attempt):
            reason = Reason("drained", "moved off a node that is being drained")
            board.relocate(Ousting(attempt, "migrated", reason, _replacement(board, attempt)))


def may_leave_throttled_at_s(state: RegionState, attempt: Attempt) -> float | None:
    """A gang that does not checkpoint would lose more by a move than by staying."""
    since_s = state.slowed[attempt]
    if since_s is None or attempt.run is None or not attempt.checkpoints:
        return None
    return max(since_s, attempt.run.start_s) + state.config.policy.throttled_for_s


def leave_throttled(board: Board) -> None:
    for attempt in board.state.slowed:
        due_s = may_leave_throttled_at_s(board.state, attempt)
        if due_s is not None and due_s <= board.now_s and _can_be_moved(board, attempt):
            better = _replacement(board, attempt, healthy_only=True)
            if better is not None:
                reason = Reason("throttled", "moved off a node that stays throttled")
                board.relocate(Ousting(attempt, "migrated", reason, better))


def shed_links(board: Board) -> None:
    """On a link that has shrunk below its reservations, the lowest-ranked gangs leave until the rest fit."""
    state = board.state
    for link in state.federation.spine.links.values():
        if link.reserved_mbps <= link.working_mbps:
            continue
        gangs = sorted(_gangs_across(state, link), key=lambda gang: _rank(state, gang))
        excess_mbps = sum(gang.footprint.links.mbps[link] for gang in gangs) - link.working_mbps
        message = f"link {' - '.join(link.between)} shrank to {from_milli(link.working_mbps)} Gb/s"
        for gang in gangs:
            if excess_mbps > 0 and gang.job not in board.busy:
                board.relocate(Ousting(gang, "migrated", Reason("link_shrunk", message)))
            excess_mbps -= gang.footprint.links.mbps[link]


def _gangs_across(state: RegionState, link: Link) -> Iterator[Attempt]:
    for leaf in state.tenancy.leaves:
        yield from (gang for gang in leaf.gangs if link in gang.footprint.links.mbps)


def _rank(state: RegionState, gang: Attempt) -> tuple[bool, bool, int, int, int]:
    job = gang.job
    is_protected = gang in state.tenancy.protection(state.accounts[job.tenant]).protected_gpus
    return (not job.spec.preemptible, is_protected, job.class_rank, job.priority, -job.number)


def _can_be_moved(board: Board, attempt: Attempt) -> bool:
    is_in_reach = board.state.silent.isdisjoint(attempt.footprint.nodes)
    return (
        is_in_reach
        and attempt.job not in board.busy
        and (attempt.job.spec.preemptible or attempt.run is None)
    )


def _replacement(board: Board, attempt: Attempt, *, healthy_only: bool = False) -> Booking | None:
    """On the gang's sound nodes and the nearest spares if that works, and otherwise anywhere."""
    state, job = board.state, attempt.job
    if job.as_slice is not None and (booking := mended(board, attempt)):
        return booking
    account, demand = state.accounts[job.tenant], resized(job.demand, attempt.gpus)
    with board.once_vacated() as trial:
        trial.release(attempt.footprint)
        trial.charge(account, attempt.charge, -1)
        anywhere = board.book(account, demand)
        if not isinstance(anywhere, Booking) or (healthy_only and _has_throttled(anywhere)):
            return None
        for cluster in attempt.footprint.nodes:
            for node in _far_from_survivors(state.clusters[cluster], attempt):
                trial.shun(node)
        elsewhere = tuple(cluster for cluster in demand.clusters if cluster not in attempt.footprint.nodes)
        in_place = board.book(account, replace(demand, excluded_clusters=elsewhere))
        is_as_good = isinstance(in_place, Booking) and _has_throttled(in_place) <= _has_throttled(anywhere)
        return in_place if isinstance(in_place, Booking) and is_as_good else anywhere


def _has_throttled(booking: Booking) -> bool:
    return any(node.condition != OPEN for node in booking.footprint.all_nodes())


def _far_from_survivors(cluster: Cluster, attempt: Attempt) -> list[Node]:
    """The nodes with room for a worker, but for the gang's own and a near spare for each worker lost."""
    holds = attempt.footprint.nodes[cluster.name]
    own, gpus = set(holds.nodes), holds.gpus[0].bit_count()
    lost = [node for node, mask in holds if node.condition != OPEN or not node.can_run(mask)]
    paths = cluster.tree.levels[-1].paths
    near = {paths[node.leaf.index] for node in (own - {*lost} or own) if node.leaf is not None}
    prefixes = {path[:depth] for path in near for depth in range(len(path) + 1)}
    spares = []
    for leaf in cluster.leaves:
        path = paths[leaf.index]
        distance = sum(path[:depth] not in prefixes for depth in range(len(path) + 1))
        for node in leaf.nodes:
            if node.free_gpus.bit_count() >= gpus and node not in own:
                unfit = node.condition != OPEN or (
                    gpus > 0 and node.type.profile.model != attempt.placement.model
                )
                spares.append((unfit, distance, node))
    spares.sort(key=lambda spare: spare[:2])
    return [node for *_, node in spares[len(lost) :]]
