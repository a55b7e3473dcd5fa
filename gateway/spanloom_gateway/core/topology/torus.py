"""The links of a torus, and the routes over them. Every node is a switch, so they are held in arrays."""

from itertools import islice
from math import prod

import numpy as np
from numpy.typing import NDArray

from spanloom_schemas.spec.hardware import Inventory, Torus

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]

OFF_TORUS = 1 << 30  # the coordinates of a node that has no position
_BATCH = 4096  # routes, whose arrays fit the processor's cache
_PLACES_PER_HOP = 8  # following one hop takes as long as adding up this many places on the rings


class TorusLinks:
    """Links are numbered by axis, direction, ring, and then in the order in which traffic passes them."""

    def __init__(self, cluster: str, torus: Torus, inventory: Inventory) -> None:
        self.torus, self.size = torus, prod(torus.shape)
        self._cluster = cluster
        names = (name for group in inventory.groups for name in group.names)
        self.positions = {name: position for position, name in enumerate(islice(names, self.size))}
        self.loads = np.zeros(2 * len(torus.shape) * self.size, np.int64)  # as a channel's
        self.exposures = np.zeros_like(self.loads)  # of the gangs that each link limits, likewise
        # These have a row for each axis, and a column for each position.
        self._sides = sides = np.array(torus.shape)[:, None]
        strides, positions = self.size // sides.cumprod(axis=0), np.arange(self.size)
        self.coordinates: Integers = positions // strides % sides
        # A route's ring on one axis goes by the target's earlier coordinates and the source's later ones.
        # Rings are laid out twice over, so that a route which wraps is still a run of numbers.
        firsts = 4 * self.size * np.arange(len(sides))[:, None]
        self._ring_by_source = firsts + positions % strides * 2 * sides
        self._ring_by_target = positions // (strides * sides) * strides * 2 * sides
        rings = np.split(np.arange(len(self.loads)), len(sides))
        self._links = np.concatenate(
            [np.tile(own.reshape(-1, side), 2).ravel() for own, side in zip(rings, torus.shape, strict=True)]
        )
        ahead = np.arange(1 - (longest := max(torus.shape)), longest)
        # By axis and difference of coordinates, going the shorter way round.
        self._steps: Integers = ahead - np.sign(ahead) * sides * (2 * abs(ahead) > sides) * torus.wrap
        self._no_step = np.arange(longest - 1, self._steps.size, len(ahead))[:, None]
        self._hops, self._no_hop = np.pad(abs(self._steps).ravel(), 1), self._no_step + 1
        own_rings, backward = self._ring_by_source + self._ring_by_target, 2 * self.size + sides - 1
        self._leaving = self._links[
            np.concatenate([own_rings + self.coordinates, own_rings + backward - self.coordinates])
        ]

    def node_loads(self) -> Integers:
        """Returns the load of the busiest link that leaves each position."""
        loads: Integers = self.loads[self._leaving].max(axis=0)
        return loads

    def hops(self, ahead: Integers) -> Integers:
        """Turns differences of coordinates into hops along each axis, of which `OFF_TORUS` has none."""
        hops: Integers = self._hops.take(ahead + self._no_hop, mode="clip")
        return hops

    def routes(
        self, sources: Integers, targets: Integers, counts: Integers
    ) -> tuple[Integers, Floats, Integers]:
        """Follows dimension-ordered routes, which each carry a count of transfers.

        Returns their links, of which some may repeat, all the transfers on each, and each route's hops.
        """
        first, hops = self._runs(sources[:_BATCH], targets[:_BATCH])
        lengths, places = hops.ravel(), len(self._links)
        if len(sources) <= _BATCH and (ends := lengths.cumsum())[-1] < places // _PLACES_PER_HOP:
            links = self._links[(first.ravel() + lengths - ends).repeat(lengths) + np.arange(ends[-1])]
            transfers = np.bincount(links, np.concatenate([counts] * len(hops)).repeat(lengths))
            return links, transfers[links].astype(float, copy=False), hops.sum(axis=0)
        # With so many hops, it is less work to mark the ends of each run, and add up along the rings.
        marks, all_hops = np.zeros(places, np.int64), np.empty_like(sources)
        for start in range(0, len(sources), _BATCH):
            batch = slice(start, start + _BATCH)
            if start:
                first, hops = self._runs(sources[batch], targets[batch])
            weights, all_hops[batch] = np.concatenate([counts[batch]] * len(hops)), hops.sum(axis=0)
            np.add.at(marks, first.ravel(), weights)
            np.subtract.at(marks, (first + hops).ravel(), weights)
        by_axis = marks.cumsum(out=marks).reshape(len(hops), -1)
        laps = [own.reshape(-1, 2, side) for own, side in zip(by_axis, self.torus.shape, strict=True)]
        totals = np.concatenate([(own[:, 0] + own[:, 1]).ravel() for own in laps])
        links = (totals > 0).nonzero()[0]
        return links, totals[links].astype(float), all_hops

    def _runs(self, sources: Integers, targets: Integers) -> tuple[Integers, Integers]:
        """Returns each route's first place on the rings and its hops, in a row for each axis."""
        start = self.coordinates.take(sources, axis=1)
        steps = self._steps.take(self.coordinates.take(targets, axis=1) - start + self._no_step)
        first = np.where(steps < 0, 2 * self.size + self._sides - 1 - start, start)
        first += self._ring_by_source.take(sources, axis=1) + self._ring_by_target.take(targets, axis=1)
        return first, abs(steps)

    def name(self, link: int) -> str:
        shape = self.torus.shape
        (axis, is_backward), rest = divmod(link // self.size, 2), link % self.size
        ring, along = divmod(rest, shape[axis])
        others = [int(at) for at in np.unravel_index(ring, (*shape[:axis], 1, *shape[axis + 1 :]))]
        here = shape[axis] - 1 - along if is_backward else along
        one, other = (
            [*others[:axis], at % shape[axis], *others[axis + 1 :]]
            for at in (here, here + 1 - 2 * is_backward)
        )
        return f"the torus link from {one} to {other} in {self._cluster}"
