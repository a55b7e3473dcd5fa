"""Which replicas a service gives up, when it is scaled down or its ceiling is lowered."""

from collections import Counter
from collections.abc import Collection
from functools import cache

from spanloom_gateway.core.decide.transaction import Stop, Transaction
from spanloom_gateway.core.state.job import Attempt, Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.services import is_ready
from spanloom_gateway.core.topology.node import Leaf, Node
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.values import from_milli

_Island = tuple[Node, int]  # a mask of the node's GPUs


def shed_replicas_over_ceilings(tx: Transaction) -> None:
    """Stops the replicas that a lowered ceiling has no room for. Unlike jobs, they would never end."""
    state = tx.state
    for account in state.tenancy.with_ceilings if state.services.live else ():
        if all(account.active.get(resource, 0) <= ceiling for resource, ceiling in account.ceiling.items()):
            continue
        services = (
            job for job in state.services.live.values() if account in state.accounts[job.tenant].lineage
        )
        replicas = [
            replica for service in services for replica in service.kind.members if replica not in tx.handled
        ]
        in_order = sorted(first_to_retire(state, replicas, len(replicas)), key=lambda replica: replica.rank)
        gangs, used = (
            [job.attempt for job in in_order if job.attempt and job.attempt.is_active],
            Counter[str](),
        )
        for gang in gangs:
            used.update(gang.charge)
        for gang in filter(state.is_reachable, gangs):
            if over := [
                key for key, ceiling in account.ceiling.items() if key in gang.charge and used[key] > ceiling
            ]:
                message = (
                    f"the ceiling of {account.path} is now {from_milli(account.ceiling[over[0]])} {over[0]}"
                )
                tx.stop(Stop(gang, "migrated", Reason("ceiling_lowered", message)), None)
                used.subtract(gang.charge)


def first_to_retire(state: RegionState, replicas: Collection[Job], count: int) -> list[Job]:
    """Takes those with no place, then the unready, and then those whose leaving frees the most fabric."""
    if count <= 0:
        return []
    placed = {job: job.attempt for job in replicas if job.attempt and job.attempt.is_active}
    occupancy = _Occupancy(placed.values())
    unplaced = sorted((job for job in replicas if job not in placed), key=lambda job: -job.number)
    rest = sorted(
        placed, key=lambda job: (is_ready(job, state.silent), occupancy.rank(placed[job]), -job.number)
    )
    return [*unplaced, *rest][:count]


class _Occupancy:
    """How much of each island and rack the service's own gangs hold."""

    def __init__(self, gangs: Collection[Attempt]) -> None:
        self._in_island, self._in_leaf = Counter[_Island](), Counter[Leaf | None]()
        self._held_in = cache(_held_in)
        for gang in gangs:
            for island, gpus in _islands_of(gang).items():
                self._in_island[island] += gpus
                self._in_leaf[island[0].leaf] += gpus

    def rank(self, gang: Attempt) -> tuple[object, ...]:
        """Ranks lowest the gang that frees spine bandwidth, then the island soonest whole, then the rack.

        Neighbours rank side by side, so that they leave together.
        """
        islands = _islands_of(gang)
        held = {(node, mask): (node.held & mask).bit_count() for node, mask in islands}
        leaves = {node.leaf for node, _ in islands}
        first = next(iter(gang.footprint.nodes.values())).nodes[0]
        return (
            -sum(gang.footprint.links.mbps.values()),
            any(gpus > self._in_island[island] for island, gpus in held.items()),
            sum(held.values()) - islands.total(),
            any(self._held_in(leaf) > self._in_leaf[leaf] for leaf in leaves),
            sum(map(self._held_in, leaves)),
            (first.cluster, first.leaf.index if first.leaf else -1, first.position),
            [mask for _, mask in islands],
        )


def _islands_of(gang: Attempt) -> Counter[_Island]:
    """Counts the gang's GPUs in each island."""
    islands = Counter[_Island]()
    for allocation in gang.footprint.nodes.values():
        for node, gpus in allocation:
            islands.update(
                {(node, mask): (gpus & mask).bit_count() for mask in node.type.islands if gpus & mask}
            )
    return islands


def _held_in(leaf: Leaf | None) -> int:
    return sum(node.held.bit_count() for node in leaf.nodes) if leaf else 0
