"""The links of a torus, and the routes over them. Every node is a switch, so they are held in arrays."""

from itertools import islice
from math import prod

import numpy as np
from numpy.typing import NDArray

from spanloom_schemas.spec.hardware import Inventory, Torus

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]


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

    def steps(self, ahead: Integers) -> Integers:
        """Turns differences of coordinates into steps along each axis, by the shorter way round."""
        if self.torus.wrap:
            return np.where(2 * abs(ahead) > self._sides, ahead - np.sign(ahead) * self._sides, ahead)
        return ahead

    def routes(
        self, sources: Integers, targets: Integers, counts: Integers
    ) -> tuple[Integers, Floats, Integers]:
        """Follows dimension-ordered routes, which each carry a count of transfers.

        Returns their links, of which some may repeat, all the transfers on each, and each route's hops.
        """
        start = self.coordinates.take(sources, axis=1)
        steps = self.steps(self.coordinates.take(targets, axis=1) - start)
        first = np.where(steps < 0, 2 * self.size + self._sides - 1 - start, start)
        first += self._ring_by_source.take(sources, axis=1) + self._ring_by_target.take(targets, axis=1)
        hops = abs(steps)
        first, lengths, weights = first.ravel(), hops.ravel(), np.concatenate([counts] * len(hops))
        ends, places = lengths.cumsum(), len(self._links)
        if ends[-1] < places:
            links = self._links[(first + lengths - ends).repeat(lengths) + np.arange(ends[-1])]
            transfers = np.bincount(links, weights.repeat(lengths))
            return links, transfers[links].astype(float, copy=False), hops.sum(axis=0)
        # With so many hops, it is less work to mark the ends of each run, and add up along the rings.
        marks = np.bincount(first, weights, places) - np.bincount(first + lengths, weights, places)
        transfers = np.bincount(self._links, marks.cumsum())
        links = transfers.nonzero()[0]
        return links, transfers[links].astype(float, copy=False), hops.sum(axis=0)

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
