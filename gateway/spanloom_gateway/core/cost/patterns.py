"""Counts a flow's transfers between sets of workers, without visiting workers or transfers.

Workers are numbered in the order of a layout, and a set of them is a bit mask. On a grid, all transfers
go one of a few distances, so those of one distance are found with a few shifts of masks.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import pairwise
from math import prod
from operator import or_

from msgspec import Struct

from spanloom_gateway.core.cost.traffic import Flow
from spanloom_gateway.core.grid import Axis
from spanloom_gateway.core.topology.bits import repeated

# A distance, how many transfers go that far from each of some workers, and the mask of those workers.
Shift = tuple[int, int, int]
_Counts = tuple[tuple[int, int], ...]  # each a count, and a mask of the workers that it applies to
_Pairs = dict[tuple[int, int], int]  # transfers between two workers of the block

_MAX_DISTANCES = 32  # along one axis of an all-to-all; in a longer one, each stands for those nearest to it


class Partition:
    """Sets of workers, no two of which overlap."""

    __slots__ = ("_digits", "_together", "_totals", "everyone", "sets")

    def __init__(self, sets: Iterable[int]) -> None:
        self.sets = merged = [*sets]
        # For each binary digit of a set's number, the workers whose sets have a one there.
        self._digits = []
        while len(merged) > 1:
            self._digits.append(sum(odd := merged[1::2]))
            merged = [*map(or_, merged[::2], [*odd, 0])]
        self.everyone = sum(merged)
        self._together: dict[int, int] = {}
        self._totals: dict[_Counts, list[int]] = {}

    def together(self, distance: int) -> int:
        """Returns the workers whose sets also hold the worker that is this far on."""
        if (found := self._together.get(distance)) is None:
            if distance < 0:
                found = self.together(-distance) << -distance
            else:
                found = self.everyone & self.everyone >> distance
                for digit in self._digits:
                    found ^= found & (digit ^ digit >> distance)
            self._together[distance] = found
        return found

    def totals(self, counts: _Counts) -> list[int]:
        """Adds up the counts of each set's workers."""
        if (totals := self._totals.get(counts)) is None:
            totals = self._totals[counts] = self.added([0] * len(self.sets), counts, 1)
        return totals

    def added(self, totals: list[int], counts: Sequence[tuple[int, int]], sign: int) -> list[int]:
        for count, workers in _by_digit(counts) if len(counts) > 2 else counts:
            if workers:
                count *= sign
                totals = [
                    total + count * (own & workers).bit_count()
                    for total, own in zip(totals, self.sets, strict=True)
                ]
        return totals


def _by_digit(counts: Sequence[tuple[int, int]]) -> Iterable[tuple[int, int]]:
    """Adds up all workers' counts at once, into a mask for each binary digit of the sums."""
    digits: dict[int, int] = {}
    for count, carry in counts:
        while carry:
            held = digits.get(count, 0)
            digits[count], carry, count = held ^ carry, held & carry, 2 * count
    return digits.items()


class Pattern:
    """The transfers of one call of a flow that go from one worker to another."""

    __slots__ = ("_both_ways", "_received", "_sent", "key", "shifts", "total")

    def __init__(self, key: str, shifts: list[Shift], sent: dict[int, int], received: dict[int, int]) -> None:
        """`sent` has the workers by their number of transfers, as has `received` unless it is the same."""
        self.key = key  # equal for equal patterns of one job, which a cache may have made twice
        self.shifts, self._sent, self._received = shifts, (*sent.items(),), (*received.items(),)
        self.total = sum([count * sources.bit_count() for _, count, sources in shifts])
        both_ways: dict[tuple[int, int], int] = defaultdict(int)
        for distance, count, sources in shifts:
            both_ways[abs(distance), sources if distance > 0 else sources >> -distance] += count
        self._both_ways = [(distance, count, lower) for (distance, lower), count in both_ways.items()]

    def leaving(self, domains: Partition) -> list[int]:
        """Returns the transfers out of each set or into it, whichever is more."""
        totals = domains.totals(self._sent)
        if self._received:
            totals = [*map(max, totals, domains.totals(self._received))]
        return domains.added(totals, self._staying(domains), -1)

    def inside(self, domains: Partition) -> int:
        """Returns the transfers that stay in one of these sets."""
        total, together = 0, domains.together
        for far, count, lower in self._both_ways:
            total += count * (lower & together(far)).bit_count()
        return total

    def crossing(self, domains: Partition) -> int:
        """Returns the transfers that leave one of these sets."""
        sent = 0
        for count, own in self._sent:
            sent += count * (own & domains.everyone).bit_count()
        return sent - self.inside(domains)

    def _staying(self, domains: Partition) -> list[tuple[int, int]]:
        together = domains.together
        return [(count, own) for far, count, lower in self._both_ways if (own := lower & together(far))]

    def between(self, senders: int, receivers: int) -> int:
        return sum(
            [
                count * (moved(senders & sources, distance) & receivers).bit_count()
                for distance, count, sources in self.shifts
            ]
        )

    def busiest(self, workers: int) -> tuple[int, int]:
        """Returns the most transfers that one of these workers sends or receives, and those that do."""
        busiest = 0, workers
        for total, mask in self._sent + self._received:
            if total > busiest[0] and mask & workers:
                busiest = total, mask & workers
        return busiest


def moved(workers: int, distance: int) -> int:
    return workers << distance if distance > 0 else workers >> -distance


def _by_total(counts: list[tuple[int, int]], everyone: int) -> dict[int, int]:
    """Adds up counts that each apply to a set of workers. Returns the workers with each total but zero."""
    by_total = {0: everyone}
    for count, workers in counts:
        before, by_total = by_total, {}
        for total, mask in before.items():
            for key, part in ((total + count, mask & workers), (total, mask & ~workers)):
                if part:
                    by_total[key] = by_total.get(key, 0) | part
    by_total.pop(0, None)
    return by_total


class _Line(Struct, frozen=True):
    """An axis as a layout numbers it."""

    size: int
    stride: int
    starts: int  # a mask of the first worker of each run through the axis

    def slab(self, start: int, end: int) -> int:
        """Returns the workers whose coordinate on the axis is in this range."""
        return (self.starts << end * self.stride) - (self.starts << start * self.stride)


@lru_cache(maxsize=256)
def _line(size: int, stride: int, workers: int) -> _Line:
    return _Line(size, stride, repeated(1, size * stride, workers))


def lower_half(axis: Axis, in_rank_order: tuple[Axis, ...]) -> int:
    """Returns the workers, numbered in rank order, that are in the lower half of an axis."""
    return _line(axis.size, axis.stride, prod([each.size for each in in_rank_order])).slab(0, axis.size // 2)


@lru_cache(maxsize=4096)
def pattern_of(flow: Flow, axes: tuple[Axis, ...]) -> Pattern:
    """Returns the flow's pattern, for workers numbered along these axes, the innermost first."""
    workers, stride = prod([axis.size for axis in axes]), 1
    block, lines = _line(1, workers, workers), {}
    for axis in axes:
        if axis.is_straddled:
            block = _line(axis.size, stride, workers)
        elif not axis.dimensions.isdisjoint(flow.dimensions):
            lines[axis.stride] = _line(axis.size, stride, workers)
        stride *= axis.size
    return _pattern(flow, block, tuple([lines[in_ranks] for in_ranks in sorted(lines)]), workers)


@lru_cache(maxsize=4096)  # many layouts number one flow's axes alike
def _pattern(flow: Flow, block: _Line, lines: tuple[_Line, ...], workers: int) -> Pattern:
    """`lines` are the flow's own axes outside the block, in rank order."""
    everyone = (1 << workers) - 1
    key = f"{flow.dimensions} {[(line.size, line.stride) for line in (block, *lines)]}"
    if flow.collective == "all-to-all":
        return Pattern(key, *_all_to_all(flow, block, lines, everyone), {})
    inside: _Pairs = defaultdict(int)
    onward: _Pairs = defaultdict(int)
    for path, groups in flow.paths.items():
        onward[path[-1], path[0]] += groups
        for pair in pairwise(dict.fromkeys(path)):
            inside[pair] += groups
    # A group goes on to its next block as an odometer does: an axis steps when those before it start again.
    moves, at_end, back = [], everyone, 0
    for line in lines:
        last = line.slab(line.size - 1, line.size)
        moves.append((line.stride - back, 1, at_end & ~last))
        at_end, back = at_end & last, back + (line.size - 1) * line.stride
    if flow.collective != "send":
        moves.append((-back, 1, at_end))
    shifts = _combined(block, inside, [(0, 1, everyone)]) + _combined(block, onward, moves)
    sent = _by_total([(count, sources) for _, count, sources in shifts], everyone)
    if flow.collective != "send":  # in a ring, a worker receives as much as it sends
        return Pattern(key, shifts, sent, {})
    received = _by_total([(count, moved(own, far)) for far, count, own in shifts], everyone)
    return Pattern(key, shifts, sent, received)


def _combined(block: _Line, pairs: _Pairs, moves: list[Shift]) -> list[Shift]:
    """Returns the transfers that go between a pair of workers of a block while making a move of blocks."""
    alike: dict[tuple[int, int], int] = defaultdict(int)
    for (source, target), count in pairs.items():
        alike[(target - source) * block.stride, count] |= block.slab(source, source + 1)
    return [
        (near + far, count * times, sources & movers)
        for (near, count), sources in alike.items()
        for far, times, movers in moves
        if near + far
    ]


def _all_to_all(
    flow: Flow, block: _Line, lines: tuple[_Line, ...], everyone: int
) -> tuple[list[Shift], dict[int, int]]:
    """Returns the shifts, and the workers by their number of transfers."""
    pairs: _Pairs = defaultdict(int)
    totals: dict[int, int] = defaultdict(int)
    for path, groups in flow.paths.items():
        ranks = list(Counter(path).items())
        for worker, own in ranks:
            totals[worker] += groups * own * (flow.ranks - own)
        for distance, times in _distances(len(ranks)):
            ends = zip(ranks[max(-distance, 0) :], ranks[max(distance, 0) :], strict=False)
            for (source, senders), (target, receivers) in ends:
                pairs[source, target] += groups * times * senders * receivers
    sent = _by_total([(total, block.slab(worker, worker + 1)) for worker, total in totals.items()], everyone)
    return _combined(block, pairs, _all_moves(lines, everyone)), sent


def _all_moves(lines: tuple[_Line, ...], everyone: int) -> list[Shift]:
    moves = [(0, 1, everyone)]
    for line in lines:
        along = [
            (distance * line.stride, times, line.slab(max(-distance, 0), line.size - max(distance, 0)))
            for distance, times in _distances(line.size)
        ]
        moves = [
            (near + far, count * times, sources & movers)
            for near, count, sources in moves
            for far, times, movers in along
        ]
    return moves


def _distances(size: int) -> list[tuple[int, int]]:
    """Returns the distances between points on a line, each with how many it stands for."""
    step = -(-(size - 1) // _MAX_DISTANCES) | 1
    whole = size - (size - 1) % step
    ahead = [(first + step // 2, step) for first in range(1, whole, step)]
    if whole < size:  # the rest, weighted so that the number of pairs stays right
        left = size - whole
        ahead.append((size - (left + 1) // 2, left) if left % 2 else (size - left // 2, left + 1))
    return [(0, 1), *ahead, *((-distance, times) for distance, times in ahead)]
