"""One tenant's or one slice's waiting jobs in a forecast, which others may join as it is played."""

from bisect import insort
from collections.abc import Container, Iterator
from heapq import heappop, heappush
from operator import attrgetter

from spanloom_gateway.core.state.job import Job

_WINDOW = 64  # how many of its jobs are tried at each moment


class Line:
    """It visits only as many of the jobs as come into its `window`."""

    def __init__(self, waiting: Iterator[Job]) -> None:
        self.window: list[Job] = []
        self._waiting = waiting
        self._behind: list[tuple[tuple[int, int, int], bool, Job]] = []  # a heap; True for `waiting`'s next
        self._read_next()
        self.drop(())

    def join(self, job: Job) -> None:
        insort(self.window, job, key=attrgetter("queue_key"))
        if len(self.window) > _WINDOW:
            last = self.window.pop()
            heappush(self._behind, (last.queue_key, False, last))

    def widen(self) -> None:
        """Brings one more job into the window, if there is one."""
        if self._behind:
            _, was_next, job = heappop(self._behind)
            self.window.append(job)
            if was_next:
                self._read_next()

    def drop(self, started: Container[Job]) -> None:
        """Takes these jobs out of the window, and fills it again."""
        self.window[:] = [job for job in self.window if job not in started]
        while self._behind and len(self.window) < _WINDOW:
            self.widen()

    def _read_next(self) -> None:
        if job := next(self._waiting, None):
            heappush(self._behind, (job.queue_key, True, job))
