"""The capacity index for one worker shape in one cluster: how many workers fit in each domain."""

from collections.abc import Sequence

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
        sums = [[0] * len(level.paths) for level in tree.levels]  # before rounding to a multiple
        parents = [level.parents for level in tree.levels]
        self._leaf_sums = sums[-1]
        self._upwards = [
            *zip(self.slots, sums, self.domains_by_slots, shape.multiples, parents, strict=False)
        ][::-1]
        self._fits: dict[Availability, Fit] = {}
        self.refresh()

    def max_per_node(self) -> int:
        return max(map(SLOTS.__and__, self.leaves_by_fit), default=0)

    def refresh(self) -> None:
        """Recounts the leaves in `stale`. It is one flat loop because every search starts here."""
        fits, leaves_by_fit, leaf_sums = self._fits, self.leaves_by_fit, self._leaf_sums
        gains = {}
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
            for fit in old_fits.keys() ^ nodes_by_fit.keys():
                toggle(leaves_by_fit, fit, 1 << leaf)
            if total != leaf_sums[leaf]:
                gains[leaf] = total - leaf_sums[leaf]
        self.stale.clear()
        if gains:
            self._update_domains(gains)

    def _cache_fit(self, availability: Availability) -> Fit:
        if len(self._fits) >= _MAX_CACHED_FITS:
            self._fits.clear()
        fit = self._fits[availability] = fit_of(self.shape, availability)
        return fit

    def _update_domains(self, gains: dict[int, int]) -> None:
        """Moves the leaves that have gained or lost slots, and then their ancestors, to their new buckets."""
        for slots, sums, buckets, multiple, parents in self._upwards:
            gains_above: dict[int, int] = {}
            for domain, gain in gains.items():
                total = sums[domain] = sums[domain] + gain
                old, new = slots[domain], total - total % multiple
                if old == new:
                    continue
                slots[domain], bit, parent = new, 1 << domain, parents[domain]
                if old and (others := buckets.pop(old) ^ bit):
                    buckets[old] = others
                if new:
                    buckets[new] = buckets.get(new, 0) | bit
                gains_above[parent] = gains_above.get(parent, 0) + new - old
            gains = gains_above
        self.total = self.slots[0][0]
