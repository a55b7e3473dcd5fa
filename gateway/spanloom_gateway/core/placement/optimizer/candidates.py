"""The sources of the placements in one cluster that are worth comparing."""

from collections.abc import Iterator, Sequence
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from spanloom_gateway.core.grid import Layout
from spanloom_gateway.core.placement.mapping import Parts
from spanloom_gateway.core.placement.optimizer.pricing import Priced
from spanloom_gateway.core.placement.selection import domains
from spanloom_gateway.core.placement.selection.domains import Selection
from spanloom_gateway.core.placement.variants import Site, Variant, workers_are_independent
from spanloom_gateway.core.topology.bits import mask_of, members
from spanloom_gateway.core.topology.capacity import CapacityIndex
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.node import Node
from spanloom_gateway.core.topology.routing import FULL
from spanloom_gateway.core.topology.shape import accepts

_MAX_RAIL_SETS = 8
_LOAD_STEP = FULL // 20  # leaves whose loads differ by less are equally quiet

# A site that can hold the variant now, and the greatest depth at which one domain does.
FeasibleSite = tuple[Variant, Site, CapacityIndex, int]
Selected = tuple[FeasibleSite, Selection | None]  # with its plain choice, if that has been made


class Candidate(Struct, frozen=True):
    parts: Parts
    layout: Layout | None = None  # that it was made for
    nodes: Sequence[Node] = ()  # in place of `parts`, in an order that may break the job's bounds


class Ground(Struct):
    """What the sources draw on in one site."""

    federation: Federation
    variant: Variant
    site: Site
    capacity: CapacityIndex
    plain: Selection  # the first in the order of preference
    best: Priced | None = None  # so far, in sites of this kind

    def candidate(self, selection: Selection) -> Candidate:
        return Candidate([(self.site, selection)])

    def is_plain_ideal(self) -> bool:
        """Whether the plain choice is as good as an empty cluster could offer, but for its neighbours.

        Then the links are all alike, and at each level it takes only whole domains of the largest size.
        """
        network, tree = self.site.cluster.routing.network, self.capacity.tree
        if network.torus or (network.dragonfly and network.dragonfly.pairs) or not self.variant.whole_node:
            return False
        empty, touched = self.site.cluster.capacity_if_empty(self.capacity.shape), {*dict(self.plain.leaves)}
        for depth in range(len(tree.levels) - 1, self.plain.depth, -1):
            if len(touched) * max(empty.domains_by_slots[depth]) != self.variant.workers:
                return False
            touched = {tree.levels[depth].parents[domain] for domain in touched}
        return True


def ground_of(federation: Federation, feasible: FeasibleSite, plain: Selection | None) -> Ground:
    variant, site, capacity, depth = feasible
    plain = plain or domains.select(capacity, variant.workers, depth, variant.layout.units)
    return Ground(federation, variant, site, capacity, plain)


def in_boxes(ground: Ground) -> Iterator[Candidate]:
    if ground.site.cluster.routing.torus and workers_are_independent(ground.site):
        from spanloom_gateway.core.placement.optimizer.boxes import Boxes  # only a torus needs NumPy

        boxes = Boxes(ground.federation, ground.site.cluster, ground.capacity, ground.variant)
        for box in boxes.likeliest():
            yield Candidate([], box.fold.layout, boxes.nodes_in(box))


def on_rails(ground: Ground) -> Iterator[Candidate]:
    """Yields candidates whose nodes all have the same GPU indices free, those in the fewest domains first."""
    cluster, shape, workers = ground.site.cluster, ground.capacity.shape, ground.variant.workers
    if not cluster.routing.network.rails or ground.variant.whole_node:
        return
    rail_sets = dict.fromkeys(
        mask_of(kind.gpu_order[min(first, kind.gpus - shape.gpus) :][: shape.gpus])
        for kind in cluster.types
        if accepts(shape, kind) and kind.gpus >= shape.gpus
        for first in range(0, kind.gpus, shape.gpus)
    )
    indexes = (cluster.capacity(replace(shape, rails=rails)) for rails in islice(rail_sets, _MAX_RAIL_SETS))
    found = filter(None, (_select(ground, matching) for matching in indexes))
    for selection in sorted(found, key=lambda each: domains.rank_of(each, workers))[: _MAX_RAIL_SETS // 4]:
        yield ground.candidate(selection)


def plain_choice(ground: Ground) -> Iterator[Candidate]:
    yield ground.candidate(ground.plain)


def on_whole_islands(ground: Ground) -> Iterator[Candidate]:
    """Yields the plain choice among the nodes on which one island holds a whole worker."""
    shape = ground.capacity.shape
    if not ground.variant.demand.model or ground.site.has_equal_nodes:
        return
    if shape.gpus > shape.island_gpus and not shape.gpus % shape.island_gpus:
        matching = ground.site.cluster.capacity(replace(shape, island_gpus=shape.gpus))
        if matching.total < ground.capacity.total and (selection := _select(ground, matching)):
            yield ground.candidate(selection)


def _select(ground: Ground, matching: CapacityIndex) -> Selection | None:
    """Returns the plain choice among some of a site's nodes, if they hold the gang within its bounds."""
    variant = ground.variant
    if matching.total < variant.workers:
        return None
    if (depth := domains.lowest_depth_holding(matching, variant.workers)) < ground.site.min_depth:
        return None
    return domains.select(matching, variant.workers, depth, variant.layout.units)


def on_quiet_leaves_nearby(ground: Ground) -> Iterator[Candidate]:
    """Swaps the plain choice's busy leaves for others under the same parents."""
    if any(_load_of(ground, leaf) for leaf, _ in ground.plain.leaves):
        yield from _on_quiet_leaves(ground, len(ground.capacity.tree.levels) - 2)


def on_quiet_leaves_anywhere(ground: Ground) -> Iterator[Candidate]:
    """Looks through the plain choice's whole domain. In a dragonfly, that would take more groups."""
    depth = ground.plain.depth
    if depth < len(ground.capacity.tree.levels) - 2 and not ground.site.cluster.routing.network.dragonfly:
        yield from _on_quiet_leaves(ground, depth)


def _load_of(ground: Ground, leaf: int) -> int:
    cluster = ground.site.cluster
    uplink = cluster.routing.uplinks.get(cluster.leaves[leaf].path)
    return uplink.load // _LOAD_STEP if uplink else 0


def _on_quiet_leaves(ground: Ground, top: int) -> Iterator[Candidate]:
    """Yields the quietest leaves, and of those the roomiest, in the plain choice's domains at this depth."""
    capacity, plain, left = ground.capacity, ground.plain, ground.variant.workers
    tree, by_slots = capacity.tree, capacity.domains_by_slots[-1]
    if (
        plain.depth > top
        or not ground.site.cluster.inventory.levels
        or max(capacity.shape.multiples[:-2]) > 1
    ):
        return
    below = mask_of({tree.domain_at(top, leaf) for leaf, _ in plain.leaves})
    for level in tree.levels[top:-1]:
        below = sum(map(level.children.__getitem__, members(below)))
    ranked, quiet_slots = [], 0
    for slots in sorted(by_slots, reverse=True):
        for leaf in members(by_slots[slots] & below) if quiet_slots < left else ():
            ranked.append((load := _load_of(ground, leaf), -slots, leaf))
            quiet_slots += 0 if load else slots
    shares = []
    for _, fewer, leaf in sorted(ranked):
        if left:
            shares.append((leaf, share := min(-fewer, left)))
            left -= share
    shares.sort(key=lambda each: (tree.ancestors[each[0]], each[0]))
    if dict(shares) != dict(plain.leaves):
        yield ground.candidate(replace(plain, leaves=shares))


def in_other_domains(ground: Ground) -> Iterator[Candidate]:
    """Yields the other domains that hold the gang. The roomiest differs most from the plain choice."""
    variant, capacity, depth = ground.variant, ground.capacity, ground.plain.depth
    first = capacity.tree.domain_at(depth, ground.plain.leaves[0][0])
    *tightest, roomiest = domains.holders_of(capacity.domains_by_slots[depth], variant.workers)
    for domain in dict.fromkeys([roomiest, *tightest]):
        if domain != first:
            yield ground.candidate(
                domains.select_in(capacity, depth, domain, variant.workers, variant.layout.units)
            )
