"""Chooses where a reservation's holder will run, so that jobs which cannot save keep out of its way."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import lru_cache
from heapq import nlargest
from itertools import accumulate, chain, groupby
from math import inf
from operator import attrgetter, countOf, itemgetter

from msgspec import Struct
from msgspec.structs import replace

from spanloom_gateway.core.decide.preemption.candidates import Candidates, preemptor_of
from spanloom_gateway.core.decide.preemption.order import Scope, scopes_of
from spanloom_gateway.core.elasticity import resized
from spanloom_gateway.core.placement.variants import Site
from spanloom_gateway.core.state.job import Attempt, Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.saving import cannot_save
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.node import CLOSED, Availability, Node
from spanloom_gateway.core.topology.shape import SLOTS, fit_of
from spanloom_schemas.log.gang import Place

_DOMAINS_COMPARED = 8  # in each scope: those with the most free GPUs
_HEADROOM = 2  # a domain this many times the job's size empties far sooner than one that only just holds it
_MAX_NODES_NAMED = 4096  # in the log; a larger part of a cluster is reserved as all of it
_UNKNOWN_S = 1e18  # when a job with no time limit ends
_AVAILABILITY, _CONDITION, _FREE = attrgetter("availability"), attrgetter("condition"), itemgetter(1)
_KIND = attrgetter("cluster", "type")


class _Outlook(Struct, frozen=True):
    scope: Scope
    nodes: list[Node]
    start_s: float
    lacking: int  # workers for which jobs that cannot save must first end
    free_gpus: int


def choose_place(state: RegionState, holder: Job, now_s: float) -> Place:
    """Returns the domain in which the holder can start soonest, or no nodes if standing work fills all."""
    demand = resized(holder.demand, holder.sizes[0])
    preemptor = preemptor_of(state, holder, demand, False, now_s)
    ends_s = _EndTimes(state, Candidates(state, preemptor, now_s, ()) if preemptor else None, now_s)
    closed = {node for entry in state.entries_closed_to(holder, now_s) for node in entry.nodes}
    outlooks = [
        outlook
        for scope in map(_for_all_gpus, scopes_of(state.federation, demand))
        for nodes in nlargest(_DOMAINS_COMPARED, _open_parts(_domains(scope), closed), key=_free_gpus)
        if (outlook := _outlook(scope, nodes, ends_s))
    ]
    best = min(
        outlooks,
        key=lambda each: (each.start_s, each.lacking, -each.free_gpus, len(each.nodes)),
        default=None,
    )
    names: dict[str, list[str]] = defaultdict(list)
    for node in (best.nodes if demand.groups_within else _needed(best, ends_s)) if best else ():
        names[node.cluster].append(node.name)
    nodes = {
        cluster: None
        if len(own) >= min(state.clusters[cluster].types.total(), _MAX_NODES_NAMED)
        else tuple(own)
        for cluster, own in names.items()
    }
    return Place(nodes, best.start_s if best and best.start_s < _UNKNOWN_S else None)


def _for_all_gpus(scope: Scope) -> Scope:
    """Counts an unequal gang's smaller workers as a few more of its largest, so that its place holds them."""
    if not scope.other_gpus:
        return scope
    workers = scope.variant.workers + -(-scope.other_gpus // scope.worker_gpus)
    return replace(scope, variant=replace(scope.variant, workers=workers), gpus=workers * scope.worker_gpus)


def is_too_small(state: RegionState, holder: Job, place: Place) -> bool:
    """Whether the place has lost so much hardware that the holder could not run there."""
    federation = state.federation
    sound = 0
    for cluster, names in place.nodes.items():
        if cluster in federation.clusters and cluster not in federation.silent:
            sound += federation.cached(_sound_gpus, (cluster, names, federation.health_changes))
    return bool(place.nodes) and sound < holder.sizes[0]


def _sound_gpus(federation: Federation, asked: tuple[str, tuple[str, ...] | None, int]) -> int:
    by_name = federation.clusters[asked[0]].nodes
    nodes = map(by_name.__getitem__, asked[1] or by_name)
    return sum(node.type.gpus - node.faulty.bit_count() for node in nodes if not node.is_closed)


def _open_parts(domains: Iterator[list[Node]], closed: set[Node]) -> Iterator[list[Node]]:
    return ([node for node in nodes if node not in closed] for nodes in domains) if closed else domains


def _free_gpus(nodes: list[Node]) -> int:
    return sum(map(int.bit_count, map(_FREE, map(_AVAILABILITY, nodes))))


def _domains(scope: Scope) -> Iterator[list[Node]]:
    """Yields the nodes of each domain at the lowest level that holds the job with room to spare."""
    site, workers = next(iter(scope.sites.values())), scope.variant.workers
    empty = site.cluster.capacity_if_empty(site.shape)
    if len(scope.sites) > 1:
        yield [node for site in scope.sites.values() for leaf in site.cluster.leaves for node in leaf.nodes]
    elif empty.max_per_node() >= workers:
        degraded = site.cluster.degraded_nodes
        holds = {kind: _slots_with(site, kind.empty_availability) >= workers for kind in site.cluster.types}
        yield from (
            [node]
            for leaf in site.cluster.leaves
            for node in leaf.nodes
            if (slots_if_idle(site, node) >= workers if node in degraded else holds[node.type])
        )
    else:
        roomy = (at for at, slots in enumerate(empty.slots) if max(slots) >= _HEADROOM * workers)
        depth = max([site.min_depth, *roomy])
        needed = min(_HEADROOM * workers, max(empty.slots[depth])) if depth > site.min_depth else workers
        domains: dict[int, list[Node]] = defaultdict(list)
        for leaf in site.cluster.leaves:
            domains[empty.tree.domain_at(depth, leaf.index)] += leaf.nodes
        yield from (nodes for domain, nodes in domains.items() if empty.slots[depth][domain] >= needed)


def slots_if_idle(site: Site, node: Node, *, as_built: bool = False) -> int:
    """Returns how many workers the node would hold if it were idle."""
    is_whole = as_built or node not in site.cluster.degraded_nodes
    return _slots_with(site, node.type.empty_availability if is_whole else node.availability_if_idle())


def _slots_with(site: Site, availability: Availability) -> int:
    return _cached_fit(site.shape_with_throttled, availability) & SLOTS


_cached_fit = lru_cache(maxsize=1024)(fit_of)


class _EndTimes(dict[Attempt, float]):
    """When each gang will at the latest be out of the holder's way. Standing work never is."""

    def __init__(self, state: RegionState, candidates: Candidates | None, now_s: float) -> None:
        self.state = state
        self.now_s = now_s
        self.unsaved: set[Attempt] = set()  # those of them that cannot save
        self._candidates = candidates

    def __missing__(self, gang: Attempt) -> float:
        job, spec = gang.job, gang.job.spec
        start_s, limit_s = gang.run.start_s if gang.run else self.now_s, spec.time_limit_s or spec.lifetime_s
        if is_unsaved := cannot_save(job):
            self.unsaved.add(gang)
        if not is_unsaved and self._candidates and (self._candidates.of(gang) or (None, 1))[1] == 0:
            end_s = self.now_s
        elif limit_s:
            end_s = start_s + limit_s + self.state.grace_s(job)
        else:
            end_s = inf if job.membership.replica or spec.kind == "slice" else _UNKNOWN_S
        self[gang] = end_s
        return end_s


def _outlook(scope: Scope, nodes: list[Node], ends_s: _EndTimes) -> _Outlook | None:
    """Returns None if the domain will never have room. It leaves out nodes that free up too late."""
    workers, usable, unpinned = scope.variant.workers, [], 0
    for alike, gangs in _runs_of_alike(ends_s.state, nodes):
        node, last_s, standing, is_pinned = alike[0], -inf, 0, False
        slots = slots_if_idle(scope.sites[node.cluster], node)
        for gang, gpus in gangs.items():
            if (end_s := ends_s[gang]) == inf:
                standing += gpus
            elif end_s > last_s:
                last_s = end_s
            is_pinned = is_pinned or gang in ends_s.unsaved
        if standing:
            slots = min(slots, (node.type.gpus - standing) // (scope.worker_gpus or 1))
        if slots := slots * len(alike):
            usable.append((ends_s.now_s if last_s == -inf else last_s, slots, alike))
            unpinned += slots * (not is_pinned)
    usable.sort(key=itemgetter(0))
    for (start_s, _, _), total in zip(usable, accumulate(slots for _, slots, _ in usable), strict=True):
        if total >= workers:
            kept = [*chain.from_iterable(alike for end_s, _, alike in usable if end_s <= start_s)]
            is_whole = start_s == _UNKNOWN_S and len(kept) + _closed(nodes) == len(nodes)
            return _Outlook(
                scope, nodes if is_whole else kept, start_s, max(workers - unpinned, 0), _free_gpus(kept)
            )
    return None


def _runs_of_alike(state: RegionState, nodes: list[Node]) -> Iterator[tuple[list[Node], dict[Attempt, int]]]:
    """Yields each run of neighbours that have the same gangs and would hold the same if idle."""
    gangs = map(state.tenancy.gang_index.by_node.get, nodes)
    degraded = {node: node for cluster in state.clusters.values() for node in cluster.degraded_nodes}
    at = 0
    for (own, _, _), run in groupby(zip(gangs, map(_KIND, nodes), map(degraded.get, nodes), strict=True)):
        yield nodes[at : (at := at + len([*run]))], own or {}


def _needed(outlook: _Outlook, ends_s: _EndTimes) -> list[Node]:
    """Leaves out the idle nodes that the holder can do without, whichever gangs end first."""
    scope, on_node = outlook.scope, ends_s.state.tenancy.gang_index.by_node
    # A count does not say whether a job can be cut between clusters. And an idle node may save it a stop.
    if len(scope.sites) > 1 or outlook.start_s <= ends_s.now_s:
        return outlook.nodes
    (site,), freed = scope.sites.values(), Counter[frozenset[Attempt]]()
    for alike, gangs in _runs_of_alike(ends_s.state, outlook.nodes):
        in_the_way = frozenset(gang for gang in gangs if ends_s[gang] > ends_s.now_s)
        if any(ends_s[gang] == inf for gang in in_the_way):
            return outlook.nodes
        freed[in_the_way] += slots_if_idle(site, alike[0]) * len(alike)
    totals = 1 << freed.pop(frozenset(), 0)  # a bit for each number of workers that there may be room for
    for slots in freed.values():
        totals |= totals << slots
    enough = totals >> scope.variant.workers
    spare, needed = (enough & -enough).bit_length() - 1, []
    for node in outlook.nodes:
        if not on_node.get(node) and 0 < (slots := slots_if_idle(site, node)) <= spare:
            spare -= slots
        else:
            needed.append(node)
    return needed


def _closed(nodes: list[Node]) -> int:
    return countOf(map(_CONDITION, nodes), CLOSED)
