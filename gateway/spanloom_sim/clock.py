"""A virtual clock, which jumps from one scheduled action to the next."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count


class Clock:
    def __init__(self) -> None:
        self.now_s: float = 0
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()
        self._cancelled: set[int] = set()

    def at(self, time_s: float, action: Callable[[], None]) -> int:
        """Schedules an action. Actions for one instant run in the order in which they were scheduled."""
        heappush(self._timers, (time_s, timer := next(self._order), action))
        return timer

    def cancel(self, timer: int) -> None:
        """Drops an action that has yet to run, by the number that `at` returned."""
        self._cancelled.add(timer)

    def next_s(self) -> float | None:
        while self._timers and self._timers[0][1] in self._cancelled:
            self._cancelled.remove(heappop(self._timers)[1])
        return self._timers[0][0] if self._timers else None

    def advance_to(self, time_s: float) -> None:
        """Moves the clock forward and runs every action that is then due."""
        self.now_s = max(self.now_s, time_s)
        while (next_s := self.next_s()) is not None and next_s <= self.now_s:
            heappop(self._timers)[2]()
