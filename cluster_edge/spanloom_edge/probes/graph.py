"""Finds connected components, for islands of GPUs and domains of switches."""

from collections.abc import Hashable, Iterable
from typing import TypeVar

import rustworkx

_T = TypeVar("_T", bound=Hashable)


def connected(links: Iterable[tuple[_T, _T]]) -> list[set[_T]]:
    """Returns the connected components, ignoring the direction of links."""
    return _components(links, both_ways=True)


def strongly_connected(links: Iterable[tuple[_T, _T]]) -> list[set[_T]]:
    """Returns the components in which each member can reach every other."""
    return _components(links, both_ways=False)


def _components(links: Iterable[tuple[_T, _T]], *, both_ways: bool) -> list[set[_T]]:
    index: dict[_T, int] = {}
    edges = [(index.setdefault(a, len(index)), index.setdefault(b, len(index))) for a, b in links]
    graph: rustworkx.PyDiGraph[None, None] = rustworkx.PyDiGraph()
    graph.extend_from_edge_list(edges)
    find = rustworkx.weakly_connected_components if both_ways else rustworkx.strongly_connected_components
    members = list(index)
    return [{members[position] for position in component} for component in find(graph)]
