"""Chooses a gang's groups in a dragonfly, and its layout with them.

What crosses the global links follows from each group's share of the workers, so many chains and layouts
can be priced on those links alone before any node is picked.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate, compress, islice, permutations, starmap
from math import gcd

from spanloom_gateway.core.grid import Layout
from spanloom_gateway.core.placement.mapping import nodes_in_order, select_in_groups
from spanloom_gateway.core.placement.optimizer.candidates import Candidate, Ground
from spanloom_gateway.core.placement.optimizer.pricing import Draft
from spanloom_gateway.core.placement.selection.domains import divide

_MAX_CHAINS = 8
_MAX_GROUPS = 12  # no further chain is tried once the chains so far have this many
_MAX_LAYOUTS = 4
_NEAR_ENOUGH = 1.5  # a layout that is this much slower on the best nodes so far may still win on others


def in_group_chains(ground: Ground) -> Iterator[Candidate]:
    """Yields the chains whose global links cost less than the best placement so far, the cheapest first."""
    variant, routing, best, found = ground.variant, ground.site.cluster.routing, ground.best, []
    assert best is not None, "the plain choice comes first"
    limit_s, groups, units = best.to_beat_s, 0, variant.layout.units
    layouts: list[Layout] = []
    seen = set()
    # Each chain is priced in several layouts, so a small delay is worth none.
    for chain in islice(chains_of(ground), max(best.patience - 1, 0)):
        layouts = layouts or best.draft.likeliest(variant.layouts, best.price_s * _NEAR_ENOUGH)[:_MAX_LAYOUTS]
        shares = divide({group: ground.capacity.slots[1][group] for group in chain}, variant.workers, units)
        names = [ground.capacity.tree.levels[1].paths[group][0] for group in chain]
        spare = starmap(routing.spare_gbps, permutations(names, 2))
        if (likeness := (*shares.values(), *spare)) in seen:
            continue
        seen.add(likeness)
        by_name, whole = [*zip(names, shares.values(), strict=True)], gcd(*shares.values())
        drafts: dict[tuple[int, ...], Draft] = {}
        for layout in layouts:
            for kept in dict.fromkeys([variant.kept_units, layout.units]):
                # A unit that no share cuts leaves the order as it is, so many layouts share a draft.
                cut = tuple([unit for unit in kept if whole % unit])
                if cut not in drafts:
                    drafts[cut] = best.draft.on_mesh(by_name, cut, routing.global_route)
                if priced := drafts[cut].under(layout, limit_s):
                    limit_s = priced.to_beat_s
                    found.append((chain, layout, kept))
        if (groups := groups + len(chain)) >= _MAX_GROUPS:
            break
    for chain, layout, kept in reversed(found):
        parts = select_in_groups(variant, ground.site, ground.capacity, chain, units)
        yield Candidate(parts, layout, nodes_in_order(variant, parts, kept))


def chains_of(ground: Ground) -> Iterator[list[int]]:
    """Yields chains of the fewest groups, each followed by the one with the most spare bandwidth to it."""
    routing, capacity, workers = ground.site.cluster.routing, ground.capacity, ground.variant.workers
    if ground.plain.depth or not (routing.network.dragonfly and routing.levels):
        return
    if capacity.tree.depth_of(routing.levels[0]) != 1:
        return
    slots, names = capacity.slots[1], [path[0] for path in capacity.tree.levels[1].paths]
    numbers = {name: group for group, name in enumerate(names)}
    largest_first = sorted(compress(range(len(slots)), slots), key=slots.__getitem__, reverse=True)
    fewest = 1 + bisect_left([*accumulate(map(slots.__getitem__, largest_first))], workers)

    def could_join(chain: list[int], rest: list[int]) -> list[int]:
        """Returns the groups with which the largest of the rest can still complete the chain."""
        others = rest[: fewest - len(chain) - 1]
        min_slots = workers - sum(map(slots.__getitem__, chain + others))
        return rest[: bisect_right(rest, -min_slots, key=lambda group: -slots[group])]

    for first in could_join([], largest_first)[:_MAX_CHAINS]:
        chain, rest = [first], [group for group in largest_first if group != first]
        while len(chain) < fewest:
            chain.append(
                numbers[
                    routing.best_joined(names[chain[-1]], map(names.__getitem__, could_join(chain, rest)))
                ]
            )
            rest.remove(chain[-1])
        yield chain
