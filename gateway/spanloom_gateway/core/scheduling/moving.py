"""Which gangs can be moved, and which are most worth moving."""

from collections.abc import Iterable
from functools import cache
from heapq import nsmallest

from spanloom_gateway.core.job import Attempt, Phase
from spanloom_gateway.core.scheduling.board import Board
from spanloom_gateway.core.topology.node import Leaf

_MAX_MOVABLE = 128


def movable_among(board: Board, gangs: Iterable[Attempt]) -> list[Attempt]:
    silent = board.state.silent
    return [
        gang
        for gang in gangs
        if gang.phase is Phase.COMMITTED
        and gang.is_kept
        and gang.job.spec.preemptible
        and gang.job not in board.busy
        and silent.isdisjoint(gang.footprint.nodes)
    ]


def loneliest(gangs: list[Attempt]) -> list[Attempt]:
    """Those on the emptiest nodes, and then in the emptiest leaves."""
    free_in = cache(_free_gpus)

    def crowding(gang: Attempt) -> tuple[int, int]:
        node = next(iter(gang.footprint.nodes.values())).nodes[0]
        return (-node.free_gpus.bit_count(), -free_in(node.leaf))

    return nsmallest(_MAX_MOVABLE, gangs, key=crowding)


def _free_gpus(leaf: Leaf | None) -> int:
    return (
        sum(room[1].bit_count() * nodes.bit_count() for room, nodes in leaf.nodes_by_availability.items())
        if leaf
        else 0
    )
