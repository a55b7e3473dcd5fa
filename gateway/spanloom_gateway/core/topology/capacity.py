"""The capacity index for one worker shape in one cluster: how many workers fit in each domain."""

from collections.abc import Collection, Sequence

from spanloom_gateway.core.topology.bits import toggle
from spanloom_gateway.core.topology.node import Availability
from spanloom_gateway.core.topology.shape import SLOTS, Fit, WorkerShape, fit_of
from spanloom_gateway.core.topology.tree import DomainTree

_MAX_CACHED_FITS = 4096


class CapacityIndex:
    """Buckets domains by their free slots, so that a search reads buckets and never scans domains."""

    def __init__(
        self,
        tree: DomainTree,
        by_leaf: list[dict[Availability, int]],
        shape: WorkerShape,
        hidden: Sequence[int] = (),
    ) -> None:
        """`hidden` has a mask for each leaf, of the nodes that do not count."""
        self.tree = tree
        self.shape = shape
        self.slots = [[0] * len(level.paths) for level in tree.levels]  # by depth and domain
        self.domains_by_slots: list[dict[int, int]] = [{} for _ in tree.levels]  # masks; none for zero
        self.nodes_by_fit: list[dict[Fit, int]] = [{} for _ in by_leaf]  # masks, for each leaf
        self.leaves_by_fit: dict[Fit, int] = {}
        self.total = 0
        self.stale = set(range(len(by_leaf)))
        self._availability_by_leaf = by_leaf
        self._hidden = hidden or [0] * len(by_leaf)
        self._sums = [[0] * len(level.paths) for level in tree.levels]  # before rounding to a multiple
        self._fits: dict[Availability, Fit] = {}
        self.refresh()

    def max_per_node(self) -> int:
        return max(map(SLOTS.__and__, self.leaves_by_fit), default=0)

    def refresh(self) -> None:
        """Recounts the leaves in `stale`. It is one flat loop because every search starts here."""
        fits, leaves_by_fit, leaf_sums = self._fits, self.leaves_by_fit, self._sums[-1]
        changed = []
        for leaf in self.stale:
            nodes_by_fit: dict[Fit, int] = {}
            total, shown = 0, ~self._hidden[leaf]
            for availability, nodes in self._availability_by_leaf[leaf].items():
                fit = fits.get(availability)
                if fit is None:
                    fit = self._cache_fit(availability)
                if fit and (nodes := nodes & shown):
                    nodes_by_fit[fit] = nodes_by_fit.get(fit, 0) | nodes
                    total += (fit & SLOTS) * nodes.bit_count()
            old_fits, self.nodes_by_fit[leaf] = self.nodes_by_fit[leaf], nodes_by_fit
            for fit in old_fits:
                if fit not in nodes_by_fit:
                    toggle(leaves_by_fit, fit, 1 << leaf)
            for fit in nodes_by_fit:
                if fit not in old_fits:
                    leaves_by_fit[fit] = leaves_by_fit.get(fit, 0) | 1 << leaf
            if leaf_sums[leaf] != total:
                leaf_sums[leaf] = total
                changed.append(leaf)
        self.stale.clear()
        self._update_domains(changed)

    def _cache_fit(self, availability: Availability) -> Fit:
        if len(self._fits) >= _MAX_CACHED_FITS:
            self._fits.clear()
        fit = self._fits[availability] = fit_of(self.shape, availability)
        return fit

    def _update_domains(self, changed: Collection[int]) -> None:
        """Moves the changed leaves, and then their ancestors, to the buckets for their new slots."""
        depth = len(self.slots)
        while changed and depth:
            depth -= 1
            slots, sums, buckets = self.slots[depth], self._sums[depth], self.domains_by_slots[depth]
            multiple, parents = self.shape.multiples[depth], self.tree.levels[depth].parents
            sums_above, affected = self._sums[depth - 1], set()
            for domain in changed:
                old, new = slots[domain], sums[domain] - sums[domain] % multiple
                if old == new:
                    continue
                slots[domain], bit = new, 1 << domain
                if old:
                    toggle(buckets, old, bit)
                if new:
                    buckets[new] = buckets.get(new, 0) | bit
                if depth:
                    sums_above[parent := parents[domain]] += new - old
                    affected.add(parent)
            changed = affected
        self.total = self.slots[0][0]
