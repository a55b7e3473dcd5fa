"""Moves running gangs: off hardware that has failed, slowed or been drained, and back to their full size."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from spanloom_gateway.core.decide.booking import Booking, floor_claim_at
from spanloom_gateway.core.decide.preemption.price import waste
from spanloom_gateway.core.decide.scheduler.nomination import preempt
from spanloom_gateway.core.decide.transaction import Stop, Transaction
from spanloom_gateway.core.elasticity import resized, sizes_to_try
from spanloom_gateway.core.state.faults import awaited_nodes
from spanloom_gateway.core.state.job import Attempt
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.saving import is_safe_to_stop, saves
from spanloom_gateway.core.topology.cluster import Cluster
from spanloom_gateway.core.topology.node import OPEN, Node
from spanloom_gateway.core.topology.spine import Link
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.values import from_milli

# A kind's own way to replace the nodes that a gang loses. With None, the gang is placed as any other.
Repair = Callable[[Transaction, Attempt], Booking | None]


def repair_faulted(tx: Transaction, attempt: Attempt, repair: Repair) -> None:
    """Books the next place of a gang that this round stops, before the queue can take its sound nodes.

    Where no spare is free, it takes one from smaller jobs.
    """
    state, job = tx.state, attempt.job
    if not (attempt.is_active and state.silent.isdisjoint(attempt.clusters)):
        return
    is_held_up = job.suspended or awaited_nodes(state, attempt)  # its next place would stand idle
    is_wanted = state.config.policy.repair_in_place and not is_held_up
    successor = repair(tx, attempt) or replacement(tx, attempt) if is_wanted else None
    tx.replace_stopped(attempt, successor)
    if is_wanted and successor is None and job.kind.name == "job":
        claim = floor_claim_at(state, state.accounts[job.tenant], job, attempt.gpus)
        demand = claim.demand if claim else resized(job.demand, attempt.gpus)
        if (claim or job.spec.preemptible) and (
            found := preempt(tx, job, demand, fits_floor=claim is not None)
        ):
            tx.admit(job, found, attempt.id)


def leave_bad_hardware(tx: Transaction, repair: Repair) -> None:
    """Moves gangs off links that have shrunk, nodes that are drained, and nodes that stay throttled."""
    state = tx.state
    for link in state.federation.spine.links.values():
        if link.reserved_mbps > link.working_mbps:
            _shed_link(tx, link)
    for attempt in state.attempts.on_drained_nodes:
        if _can_be_moved(tx, attempt):
            reason = Reason("drained", "moved off a node that is being drained")
            with tx.containing(attempt.job), tx.minding_calendar(attempt.job):
                tx.relocate(
                    Stop(attempt, "migrated", reason, repair(tx, attempt) or replacement(tx, attempt))
                )
    for attempt in state.attempts.throttled:
        due_s = may_leave_throttled_at_s(state, attempt)
        is_due = (
            due_s is not None
            and due_s <= tx.now_s
            and _can_be_moved(tx, attempt)
            and _loses_nothing(tx, attempt)
        )
        with tx.containing(attempt.job), tx.minding_calendar(attempt.job):
            if is_due and (better := repair(tx, attempt) or replacement(tx, attempt, healthy_only=True)):
                reason = Reason("throttled", "moved off a node that stays throttled")
                tx.relocate(Stop(attempt, "migrated", reason, better))


def may_leave_throttled_at_s(state: RegionState, attempt: Attempt) -> float | None:
    """Returns None for a gang that does not checkpoint, which would lose more by a move than by staying."""
    since_s = state.attempts.throttled[attempt]
    if since_s is None or attempt.run is None or not saves(attempt.job):
        return None
    return max(since_s, attempt.run.start_s) + state.config.policy.throttled_for_s


def _shed_link(tx: Transaction, link: Link) -> None:
    """Stops the lowest-ranked gangs on a link that has shrunk, until the rest fit.

    A gang with unsaved work is only slowed, unless the link carries nothing at all.
    """
    state = tx.state
    across = (
        gang for leaf in state.tenancy.leaves for gang in leaf.gangs if link in gang.footprint.links.mbps
    )
    gangs = sorted(across, key=partial(_importance, state, tx.now_s))
    excess_mbps = sum(gang.footprint.links.mbps[link] for gang in gangs) - link.working_mbps
    message = f"link {' - '.join(link.between)} shrank to {from_milli(link.working_mbps)} Gb/s"
    for gang in gangs:
        if (
            excess_mbps > 0
            and gang.job not in tx.handled
            and (not link.working_mbps or _loses_nothing(tx, gang))
        ):
            tx.relocate(Stop(gang, "migrated", Reason("link_shrunk", message)))
        excess_mbps -= gang.footprint.links.mbps[link]


def _importance(state: RegionState, now_s: float, gang: Attempt) -> tuple[float, ...]:
    job = gang.job
    is_protected = state.tenancy.is_protected(gang)
    return (
        not job.spec.preemptible,
        is_protected,
        job.class_rank,
        job.priority,
        sum(waste(state, gang, now_s)),
        -job.number,
    )


def _loses_nothing(tx: Transaction, gang: Attempt) -> bool:
    """Whether the gang can move now with all its work. If not, its next checkpoint brings a round."""
    if not (is_safe := is_safe_to_stop(gang, tx.now_s)) and saves(gang.job):
        tx.await_saves()
    return is_safe


def _can_be_moved(tx: Transaction, attempt: Attempt) -> bool:
    is_free = tx.state.is_reachable(attempt) and attempt.job not in tx.handled
    return is_free and (attempt.job.spec.preemptible or attempt.run is None)


def replacement(tx: Transaction, attempt: Attempt, *, healthy_only: bool = False) -> Booking | None:
    """Finds a place on the gang's sound nodes and the nearest spares if that works, and else anywhere."""
    state, job = tx.state, attempt.job
    account, demand = state.accounts[job.tenant], resized(job.demand, attempt.gpus)
    with tx.once_vacated() as trial:
        trial.vacate(attempt)
        anywhere = tx.try_book(account, demand)
        if anywhere is None or (healthy_only and anywhere.has_throttled_node):
            return None
        for cluster in attempt.footprint.nodes:
            for node in _distant_spares(state.clusters[cluster], attempt):
                trial.exclude(node)
        elsewhere = tuple(cluster for cluster in demand.clusters if cluster not in attempt.footprint.nodes)
        in_place = tx.try_book(account, replace(demand, excluded_clusters=elsewhere))
        return (
            in_place if in_place and in_place.has_throttled_node <= anywhere.has_throttled_node else anywhere
        )


def _distant_spares(cluster: Cluster, attempt: Attempt) -> list[Node]:
    """Returns the nodes with room for a worker, less the gang's own and a near one for each worker lost."""
    allocation = attempt.footprint.nodes[cluster.name]
    current, gpus = set(allocation.nodes), max(map(int.bit_count, allocation.gpus))
    ranks = [(node, mask) for node, mask in allocation if mask or not gpus]  # a launcher needs no spare GPUs
    lost = [node for node, mask in ranks if node.condition != OPEN or not node.can_run(mask)]
    paths = cluster.tree.levels[-1].paths
    near = {paths[node.leaf.index] for node in (current - {*lost} or current) if node.leaf is not None}
    prefixes = {path[:depth] for path in near for depth in range(len(path) + 1)}
    spares = []
    for leaf in cluster.leaves:
        path = paths[leaf.index]
        distance = sum(path[:depth] not in prefixes for depth in range(len(path) + 1))
        for node in leaf.nodes:
            if node.free_gpus.bit_count() >= gpus and node not in current:
                is_other_model = gpus > 0 and node.type.profile.model != attempt.placement.model
                spares.append((node.condition != OPEN or is_other_model, distance, node))
    spares.sort(key=lambda spare: spare[:2])
    return [node for *_, node in spares[len(lost) :]]


def grow_elastic_jobs(tx: Transaction) -> None:
    """Grows shrunk jobs back, into room that no waiting job could use."""
    state = tx.state
    for attempt in state.attempts.shrunk:
        if tx.is_full:
            return
        is_due = may_grow_at_s(state, attempt) <= tx.now_s and attempt.job not in tx.handled
        with tx.containing(attempt.job), tx.minding_calendar(attempt.job):
            if (
                is_due
                and state.is_reachable(attempt)
                and _loses_nothing(tx, attempt)
                and (larger := _larger(tx, attempt))
            ):
                reason = Reason("grown", f"grown from {attempt.gpus} to {larger.footprint.gpus} GPUs")
                tx.relocate(Stop(attempt, "resized", reason, larger))


def may_grow_at_s(state: RegionState, attempt: Attempt) -> float:
    assert attempt.run is not None
    return attempt.run.start_s + state.config.policy.grow_after_s


def _larger(tx: Transaction, attempt: Attempt) -> Booking | None:
    job = attempt.job
    # Growing is a restart, which less than a quarter more is not worth, unless it is the last.
    smallest = min(attempt.gpus + attempt.gpus // 4 + 1, job.spec.gpus)
    largest = attempt.gpus + tx.available_gpus
    if largest < smallest:
        return None
    with tx.once_vacated() as trial:
        trial.vacate(attempt)
        for gpus in sizes_to_try(job.sizes, smallest, largest):
            if found := tx.try_book(tx.state.accounts[job.tenant], resized(job.demand, gpus)):
                return found
    return None
