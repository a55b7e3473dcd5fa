"""The placements in one cluster that are worth comparing: by its tree, its load, and its kind of network."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, compress, islice

from msgspec import Struct
from msgspec.structs import replace

from spanloom_gateway.core.placement.mapping import Parts, select_in_groups
from spanloom_gateway.core.placement.optimizer.boxes import free_boxes
from spanloom_gateway.core.placement.selection import domains
from spanloom_gateway.core.placement.selection.domains import Selection
from spanloom_gateway.core.placement.variants import Site, Variant, workers_are_independent
from spanloom_gateway.core.topology.bits import mask_of, members
from spanloom_gateway.core.topology.capacity import CapacityIndex
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.node import Node
from spanloom_gateway.core.topology.routing import FULL
from spanloom_gateway.core.topology.shape import accepts

_MAX_BOXES = 4
_MAX_RAIL_SETS = 8
_MAX_GROUP_CHAINS = 8
_LOAD_STEP = FULL // 20  # leaves whose loads differ by less are equally quiet

# A site that can hold the variant now, and the greatest depth at which one domain does.
FeasibleSite = tuple[Variant, Site, CapacityIndex, int]
Selected = tuple[FeasibleSite, Selection | None]  # with its plain choice, if that has been made


class Candidate(Struct, frozen=True):
    feasible: FeasibleSite
    parts: Parts
    nodes: Sequence[Node] = ()  # in place of `parts`, in an order that may break the job's bounds


def plain_choice(feasible: FeasibleSite) -> Selection:
    variant, _, capacity, depth = feasible
    return domains.select(capacity, variant.workers, depth, variant.layout.units)


def first_choices(
    federation: Federation, feasible: FeasibleSite, selection: Selection
) -> Iterator[Candidate]:
    """Yields what the kind of network suggests, and then the plain choice."""
    variant, site, capacity, _ = feasible
    network = site.cluster.routing.network
    if network.torus and workers_are_independent(site):
        boxes = free_boxes(federation, site.cluster, capacity, variant.workers)
        yield from (Candidate(feasible, [], nodes) for nodes in islice(boxes, _MAX_BOXES))
    if network.rails and variant.whole_node is None:
        yield from _on_rails(feasible)
    yield _like(feasible, selection)


def alternatives(feasible: FeasibleSite, selection: Selection) -> Iterator[Candidate]:
    """Yields the other domains that hold the gang. The roomiest differs most from the plain choice."""
    variant, _, capacity, depth = feasible
    first = capacity.tree.domain_at(depth, selection.leaves[0][0])
    *tightest, roomiest = domains.holders_of(capacity.domains_by_slots[depth], variant.workers)
    for domain in dict.fromkeys([roomiest, *tightest]):
        if domain != first:
            yield _like(
                feasible, domains.select_in(capacity, depth, domain, variant.workers, variant.layout.units)
            )


def _like(feasible: FeasibleSite, selection: Selection) -> Candidate:
    return Candidate(feasible, [(feasible[1], selection)])


def on_whole_islands(feasible: FeasibleSite) -> Iterator[Candidate]:
    """Yields the plain choice among the nodes on which one island holds a whole worker."""
    _, site, capacity, _ = feasible
    shape = capacity.shape
    if shape.gpus > shape.island_gpus and not shape.gpus % shape.island_gpus:
        matching = site.cluster.capacity(replace(shape, island_gpus=shape.gpus))
        if matching.total < capacity.total and (selection := _select(feasible, matching)):
            yield _like(feasible, selection)


def _select(feasible: FeasibleSite, matching: CapacityIndex) -> Selection | None:
    """Returns the plain choice among some of a site's nodes, if they hold the gang within its bounds."""
    variant, site, _, _ = feasible
    if matching.total < variant.workers:
        return None
    depth = domains.lowest_depth_holding(matching, variant.workers)
    return (
        domains.select(matching, variant.workers, depth, variant.layout.units)
        if depth >= site.min_depth
        else None
    )


def on_quiet_leaves(feasible: FeasibleSite, selection: Selection, *, anywhere: bool) -> Iterator[Candidate]:
    """Yields the leaves with the least load on their uplinks, and of those the roomiest.

    They lie under the same parents as the selection's, or else anywhere in its domain.
    """
    variant, site, capacity, depth = feasible
    tree, cluster, slots = capacity.tree, site.cluster, capacity.slots[-1]
    if (
        depth >= len(tree.levels) - 1 - anywhere
        or not cluster.inventory.levels
        or max(capacity.shape.multiples[:-2]) > 1
    ):
        return
    if anywhere and cluster.routing.network.dragonfly:  # there a gang takes the fewest groups
        return
    top = depth if anywhere else len(tree.levels) - 2
    below = list({tree.domain_at(top, leaf) for leaf, _ in selection.leaves})
    for level in tree.levels[top:-1]:
        below = members(sum(map(level.children.__getitem__, below)))
    by_load = sorted(
        (cluster.routing.uplink(cluster.leaves[leaf].path).load // _LOAD_STEP, -slots[leaf], leaf)
        for leaf in below
        if slots[leaf]
    )
    shares, left = [], variant.workers
    for *_, leaf in by_load:
        if left:
            shares.append((leaf, share := min(slots[leaf], left)))
            left -= share
    shares.sort(key=lambda each: (tree.ancestors[each[0]], each[0]))
    if dict(shares) != dict(selection.leaves):
        yield _like(feasible, replace(selection, leaves=shares))


def _on_rails(feasible: FeasibleSite) -> Iterator[Candidate]:
    """Yields candidates whose nodes all have the same GPU indices free, those in the fewest domains first."""
    variant, site, capacity, _ = feasible
    gpus, workers, found = capacity.shape.gpus, variant.workers, []
    rail_sets = dict.fromkeys(
        mask_of(kind.gpu_order[min(first, kind.gpus - gpus) :][:gpus])
        for kind in site.cluster.types
        if accepts(capacity.shape, kind) and kind.gpus >= gpus
        for first in range(0, kind.gpus, gpus)
    )
    for rails in islice(rail_sets, _MAX_RAIL_SETS):
        if selection := _select(feasible, site.cluster.capacity(replace(capacity.shape, rails=rails))):
            found.append(selection)
    for selection in sorted(found, key=lambda each: domains.rank_of(each, workers))[: _MAX_RAIL_SETS // 4]:
        yield _like(feasible, selection)


def group_chains(feasible: FeasibleSite) -> Iterator[Candidate]:
    """Yields chains of the fewest groups, each followed by the one with the most spare bandwidth to it."""
    variant, site, capacity, depth = feasible
    if (
        depth
        or not (site.cluster.routing.network.dragonfly and site.cluster.inventory.levels)
        or capacity.tree.depth_of(site.cluster.inventory.levels[0]) != 1
    ):
        return
    slots, paths, routing = capacity.slots[1], capacity.tree.levels[1].paths, site.cluster.routing
    largest_first = sorted(compress(range(len(slots)), slots), key=slots.__getitem__, reverse=True)
    fewest = 1 + bisect_left([*accumulate(map(slots.__getitem__, largest_first))], variant.workers)

    def could_join(chain: list[int], rest: list[int]) -> list[int]:
        """Returns the groups with which the largest of the rest can still complete the chain."""
        others = rest[: fewest - len(chain) - 1]
        min_slots = variant.workers - sum(map(slots.__getitem__, chain + others))
        return rest[: bisect_right(rest, -min_slots, key=lambda group: -slots[group])]

    for first in could_join([], largest_first)[:_MAX_GROUP_CHAINS]:
        chain, rest = [first], [group for group in largest_first if group != first]
        while len(chain) < fewest:
            joinable = could_join(chain, rest)
            spare = routing.spare_gbps(paths[chain[-1]][0], [paths[group][0] for group in joinable])
            chain.append(joinable[spare.index(max(spare))])
            rest.remove(chain[-1])
        yield Candidate(feasible, select_in_groups(variant, site, capacity, chain, variant.layout.units))
