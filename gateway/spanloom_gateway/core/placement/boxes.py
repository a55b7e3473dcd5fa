"""Finds free boxes in a torus. A set of places is a bit mask, so one shift tests every corner at once."""

from collections.abc import Callable, Iterator
from itertools import product
from math import prod

from spanloom_gateway.core.topology.bits import lowest
from spanloom_schemas.hardware import Torus

_MAX_SHAPES_TRIED = 64


def free_boxes(torus: Torus, free: int, nodes: int) -> Iterator[list[int]]:
    """The places of the smallest and roundest free boxes that hold the nodes, each next to the one before."""
    strides = [prod(torus.shape[axis + 1 :]) for axis in range(len(torus.shape))]
    shifts = [_shift(torus, size, stride) for size, stride in zip(torus.shape, strides, strict=True)]
    shapes = sorted(_shapes(torus.shape, nodes), key=lambda sides: (prod(sides), sum(sides), sides))
    for sides in shapes[:_MAX_SHAPES_TRIED]:
        corners = free
        for side, shifted in zip(sides, shifts, strict=True):
            for _ in range(side - 1):
                corners &= shifted(corners)
        if corners:
            corner, places = lowest(corners), [0]
            for side, size, stride in reversed(list(zip(sides, torus.shape, strides, strict=True))):
                layers = [(corner // stride + at) % size * stride for at in range(side)]
                # Every other layer is walked backwards.
                places = [layer + place for at, layer in enumerate(layers) for place in places[:: (-1) ** at]]
            yield places[:nodes]


def _shapes(most: tuple[int, ...], nodes: int) -> Iterator[tuple[int, ...]]:
    """The sides of each box that holds the nodes, and would not if its first side were shorter."""
    for rest in product(*(range(1, min(side, nodes) + 1) for side in most[1:])):
        first = -(-nodes // prod(rest))
        if first <= most[0] and first * prod(rest) < 2 * nodes:
            yield first, *rest


def _shift(torus: Torus, size: int, stride: int) -> Callable[[int], int]:
    """From some places, to those whose next neighbour along this axis is one of them."""
    period = size * stride
    firsts = int(("1" * stride).zfill(period) * (prod(torus.shape) // period), 2)
    wrapping = firsts if torus.wrap else 0
    return lambda places: (places & ~firsts) >> stride | (places & wrapping) << (period - stride)
