"""Chooses the nodes of a calendar entry that is for a tenant, and says which gangs are in an entry's way.

It takes the smallest domain that costs no work. Bookings at different times share nodes only once half the
region, or part of the floors, would otherwise be in the calendar.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from enum import IntEnum
from itertools import accumulate

from msgspec import Struct

from spanloom_gateway.core import effort
from spanloom_gateway.core.decide.preemption.order import Scope, scopes_of
from spanloom_gateway.core.decide.preemption.price import waste
from spanloom_gateway.core.decide.scheduler.places import slots_if_idle
from spanloom_gateway.core.demand import demand_of
from spanloom_gateway.core.placement.selection.spanning import choose_span
from spanloom_gateway.core.state.calendar import Entry, NodeNames, notice_s
from spanloom_gateway.core.state.job import Attempt
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.saving import cannot_save, is_safe_to_stop, next_save_s
from spanloom_gateway.core.topology.node import SUSPECT, THROTTLED, Node
from spanloom_schemas.spec.calendar import TenantGpus
from spanloom_schemas.spec.job import Accelerator, JobSpec

_SILENCE_S = 600  # after which a cluster is no longer counted on


class Obstacle(IntEnum):
    """What keeps a gang from being gone, with all its work, when an entry begins. Higher is worse."""

    NONE = 0
    LATE = 1  # its grace is longer than the time that is left
    UNSAVED = 2
    PINNED = 3  # it may not be stopped


def gangs_on(state: RegionState, nodes: Iterable[Node]) -> list[Attempt]:
    on_node = state.tenancy.gang_index.by_node
    gangs = {gang for node in nodes for gang in on_node.get(node, ())}
    return sorted(gangs, key=lambda gang: (gang.job.number, gang.id.number))


def must_leave(state: RegionState, entry: Entry, gang: Attempt, now_s: float) -> bool:
    start_s = gang.run.start_s if gang.run else now_s
    return not entry.tolerates(gang.job, start_s, state.grace_s(gang.job), now_s)


def obstacle_of(state: RegionState, entry: Entry, gang: Attempt, now_s: float) -> Obstacle:
    job, grace_s = gang.job, state.grace_s(gang.job)
    if not must_leave(state, entry, gang, now_s):
        return Obstacle.NONE
    if not job.spec.preemptible:
        return Obstacle.PINNED
    saves_s = next_save_s(gang, now_s) if notice_s(job) and not job.membership.replica else None
    saves_too_late = saves_s is not None and saves_s > entry.ask_by_s(grace_s)
    if cannot_save(job) or (saves_too_late and not is_safe_to_stop(gang, now_s)):
        return Obstacle.UNSAVED
    return Obstacle.LATE if entry.comes_within(grace_s, now_s) else Obstacle.NONE


def as_job(asked: TenantGpus) -> JobSpec:
    """Returns a job that needs all the GPUs, so that they lie wherever such a job could run."""
    return JobSpec(
        name="booking",
        tenant=asked.tenant,
        gpus=asked.gpus,
        accelerator=Accelerator(models=asked.models),
        clusters=asked.clusters,
        within=asked.within,
    )


def names_of(nodes: Iterable[Node]) -> NodeNames:
    names: dict[str, list[str]] = defaultdict(list)
    for node in nodes:
        names[node.cluster].append(node.name)
    return {cluster: tuple(sorted(own)) for cluster, own in sorted(names.items())}


def nodes_in_use(state: RegionState, entry: Entry) -> set[Node]:
    """Returns the nodes on which an entry's tenant runs, once its time has begun."""
    on_node = state.tenancy.gang_index.by_node if entry.has_begun else {}
    return {node for node in entry.nodes for gang in on_node.get(node, ()) if gang.job.tenant == entry.tenant}


def gpus_short(state: RegionState, entry: Entry, now_s: float) -> int:
    """Returns how many of a tenant's GPUs its nodes now lack. Its jobs run on in a silent cluster."""
    lost = {name for name, since_s in state.contact.silent_since_s.items() if now_s >= since_s + _SILENCE_S}
    in_use = nodes_in_use(state, entry) if lost else set()
    heard = (node for node in entry.nodes if node.cluster not in lost or node in in_use)
    wanted = entry.spec.booking.gpus if entry.spec.booking else 0
    return max(wanted - sum(sound_gpus(entry, node) for node in heard), 0)


def _is_back_by_then(entry: Entry, node: Node) -> bool:
    """A node that is out for maintenance which ends first is expected back, whatever its health now."""
    return node.in_maintenance and not entry.has_begun


def sound_gpus(entry: Entry, node: Node) -> int:
    if _is_back_by_then(entry, node):
        return node.type.gpus
    return 0 if node.is_closed or node.leaf is None else node.availability_if_idle()[1].bit_count()


class _Cost(Struct, frozen=True, order=True):
    """Of taking one node or, summed, some nodes. The fields are in order of importance."""

    obstacle: Obstacle
    unsaved_gpu_s: float
    is_new: int  # to the entry
    is_unused: int  # by a tenant whose time has begun: a spare that its job has taken should become its own
    is_degraded: int  # throttled, or suspect
    is_unwanted: int  # for being, or for not being, also that of an entry at another time


class Planner:
    """Finds whole nodes for one entry. It keeps those that the entry has, as far as they will do."""

    def __init__(self, state: RegionState, entry: Entry, others: Iterable[Entry], now_s: float) -> None:
        self._state = state
        self._entry = entry
        self._now_s = now_s
        self._taken: set[Node] = set()
        self._shared: set[Node] = set()
        for other in others:
            (self._taken if other.overlaps(entry) else self._shared).update(other.nodes)
        # A later entry limits what an earlier one's tenant may start on the nodes that they share. But each
        # node in any entry is closed to work that cannot make way, which must keep its floors and much more.
        built, floors = state.federation.built_gpus, state.tenancy.root.full_floor.get("gpus", 0) // 1000
        wanted = entry.spec.booking.gpus if entry.spec.booking else 0
        closed = wanted + sum(node.type.gpus for node in self._taken | self._shared)
        self._prefers_shared = built - closed < max(floors, built // 2)
        self._costs: dict[Node, _Cost] = {}
        self._obstacles: dict[Attempt, tuple[Obstacle, float]] = {}

    def choose(self, worst: Obstacle) -> list[Node] | None:
        """Returns None if too few nodes will do. No node that is new to the entry has a worse obstacle."""
        state, asked = self._state, self._entry.spec.booking
        assert asked is not None
        effort.spend(len(state.attempts) + state.federation.built_nodes)
        demand = demand_of(as_job(asked), None, state.accounts[asked.tenant].clusters, state.config, "")
        choices = [
            (height, chosen)
            for scope in scopes_of(state.federation, demand)
            for height, nodes in _domains(scope)
            if (chosen := self._cheapest(scope, nodes, worst))
        ]
        return min(choices, key=lambda choice: self._rank(*choice))[1] if choices else None

    def _rank(self, height: float, nodes: list[Node]) -> tuple[float, ...]:
        costs = [self._cost(node) for node in nodes]
        worst = max(cost.obstacle for cost in costs)
        return (
            # Once it has begun, a spare that comes late is better than a move of the whole.
            Obstacle.NONE if worst is Obstacle.LATE and self._entry.has_begun else worst,
            sum(cost.unsaved_gpu_s for cost in costs),
            sum(cost.is_new for cost in costs) if self._entry.nodes else 0,
            sum(cost.is_degraded for cost in costs),
            height,
            sum(cost.is_unwanted for cost in costs),
        )

    def _cheapest(self, scope: Scope, nodes: list[Node], worst: Obstacle) -> list[Node] | None:
        """Equal nodes are taken in the order of their racks, which keeps them together."""
        slots = {
            node: count
            for node in nodes
            if node not in self._taken
            and (count := self._slots(scope, node))
            and (node in self._entry.nodes or self._cost(node).obstacle <= worst)
        }
        ordered, workers = sorted(slots, key=self._cost), scope.variant.workers
        totals = enumerate(accumulate(map(slots.__getitem__, ordered)), 1)
        chosen = ordered[: next((count for count, total in totals if total >= workers), 0)]
        by_cluster = Counter[str]()
        for node in chosen:
            by_cluster[node.cluster] += slots[node]
        spine, mbps = self._state.federation.spine, scope.variant.spine_mbps
        is_joined = len(by_cluster) == 1 or choose_span(spine, by_cluster, workers, mbps, as_built=True)
        return chosen if is_joined else None

    def _slots(self, scope: Scope, node: Node) -> int:
        site = scope.sites[node.cluster]
        return slots_if_idle(site, node, as_built=_is_back_by_then(self._entry, node))

    def _cost(self, node: Node) -> _Cost:
        if node not in self._costs:
            entry, gangs = self._entry, self._state.tenancy.gang_index.by_node.get(node, {})
            obstacles = [self._obstacle(gang) for gang in gangs]
            self._costs[node] = _Cost(
                max((obstacle for obstacle, _ in obstacles), default=Obstacle.NONE),
                sum(round(unsaved) for _, unsaved in obstacles),
                node not in entry.nodes,
                not (entry.has_begun and any(gang.job.tenant == entry.tenant for gang in gangs)),
                node.condition in (THROTTLED, SUSPECT),
                (node in self._shared) is not self._prefers_shared,
            )
        return self._costs[node]

    def _obstacle(self, gang: Attempt) -> tuple[Obstacle, float]:
        if gang not in self._obstacles:
            found = obstacle_of(self._state, self._entry, gang, self._now_s)
            unsaved = waste(self._state, gang, self._now_s)[0] if found is Obstacle.UNSAVED else 0
            self._obstacles[gang] = (found, unsaved)
        return self._obstacles[gang]


def _domains(scope: Scope) -> Iterator[tuple[float, list[Node]]]:
    """Yields the height and the nodes of every domain that the scope allows, and that is large enough."""
    # Jobs that cannot save gather in the small clusters, so those are taken last.
    site, *others = sites = sorted(scope.sites.values(), key=lambda site: -site.slots_if_empty)
    nodes = [node for site in sites for leaf in site.cluster.leaves for node in leaf.nodes]
    if others:
        yield float("inf"), nodes
        return
    empty = site.cluster.capacity_if_empty(site.shape)
    if empty.max_per_node() >= scope.variant.workers:
        yield from ((0, [node]) for node in nodes)
        return
    for depth in range(site.min_depth, len(empty.slots)):
        domains: dict[int, list[Node]] = defaultdict(list)
        for leaf in site.cluster.leaves:
            domains[empty.tree.domain_at(depth, leaf.index)] += leaf.nodes
        for domain, inside in domains.items():
            if empty.slots[depth][domain] >= scope.variant.workers:
                yield empty.tree.heights[depth], inside
