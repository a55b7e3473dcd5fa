"""The capacity index for one worker shape in one cluster: how many workers fit in each domain."""

from collections.abc import Collection, Sequence

from spanloom_gateway.core.topology.bits import toggle
from spanloom_gateway.core.topology.node import Availability
from spanloom_gateway.core.topology.shape import SLOTS, Fit, WorkerShape, fit_of
from spanloom_gateway.core.topology.tree import DomainTree

_MAX_REMEMBERED_ROOMS = 4096


class CapacityIndex:
    """Domains are bucketed by their free slots, so a search reads buckets and never scans domains.

    Only leaves marked `stale` are counted again, when the gateway is idle or else when this shape
    is next asked for.
    """

    def __init__(
        self, tree: DomainTree, rooms: Sequence[dict[Availability, int]], shape: WorkerShape
    ) -> None:
        self.tree = tree
        self.shape = shape
        self.slots = [[0] * len(level.paths) for level in tree.levels]  # by depth and domain
        self.domains_by_slots: list[dict[int, int]] = [{} for _ in tree.levels]  # masks; none for zero
        self.nodes_by_fit: list[dict[Fit, int]] = [{} for _ in rooms]  # masks, for each leaf
        self.leaves_by_fit: dict[Fit, int] = {}
        self.total = 0
        self.stale = set(range(len(rooms)))
        self._rooms = rooms
        self._sums = [[0] * len(level.paths) for level in tree.levels]  # before rounding to a multiple
        self._fits: dict[Availability, Fit] = {}

    def most_per_node(self) -> int:
        return max(map(SLOTS.__and__, self.leaves_by_fit), default=0)

    def refresh(self) -> None:
        """Every search starts here, so this is one flat loop."""
        fits, leaves_by_fit, leaf_sums = self._fits, self.leaves_by_fit, self._sums[-1]
        changed = []
        for leaf in self.stale:
            nodes_by_fit: dict[Fit, int] = {}
            total = 0
            for room, nodes in self._rooms[leaf].items():
                fit = fits.get(room)
                if fit is None:
                    fit = self._learn(room)
                if fit:
                    nodes_by_fit[fit] = nodes_by_fit.get(fit, 0) | nodes
                    total += (fit & SLOTS) * nodes.bit_count()
            before, self.nodes_by_fit[leaf] = self.nodes_by_fit[leaf], nodes_by_fit
            for fit in before:
                if fit not in nodes_by_fit:
                    toggle(leaves_by_fit, fit, 1 << leaf)
            for fit in nodes_by_fit:
                if fit not in before:
                    leaves_by_fit[fit] = leaves_by_fit.get(fit, 0) | 1 << leaf
            if leaf_sums[leaf] != total:
                leaf_sums[leaf] = total
                changed.append(leaf)
        self.stale.clear()
        self._pass_up(changed)

    def _learn(self, room: Availability) -> Fit:
        if len(self._fits) >= _MAX_REMEMBERED_ROOMS:
            self._fits.clear()
        fit = self._fits[room] = fit_of(self.shape, room)
        return fit

    def _pass_up(self, changed: Collection[int]) -> None:
        """Move these leaves, and then their ancestors, to the buckets of their new sums."""
        depth = len(self.slots)
        while changed and depth:
            depth -= 1
            slots, sums, buckets = self.slots[depth], self._sums[depth], self.domains_by_slots[depth]
            multiple, parents = self.shape.multiples[depth], self.tree.levels[depth].parents
            affected = set()
            for domain in changed:
                before = slots[domain]
                now = slots[domain] = sums[domain] - sums[domain] % multiple
                if before:
                    toggle(buckets, before, 1 << domain)
                if now:
                    buckets[now] = buckets.get(now, 0) | 1 << domain
                if depth:
                    self._sums[depth - 1][parents[domain]] += now - before
                    affected.add(parents[domain])
            changed = affected
        self.total = self.slots[0][0]
