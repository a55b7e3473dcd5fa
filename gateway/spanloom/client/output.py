"""Turns workers' output into lines, in the order in which they were printed, with no I/O."""

import bisect
import heapq
from collections import deque
from collections.abc import Iterator

from msgspec import Struct, field

from spanloom.client import routes
from spanloom.client.request import Request
from spanloom.errors import RefusalError
from spanloom_schemas.api.jobs import JobRecord
from spanloom_schemas.api.workers import Output

_MAX_LINE_BYTES = 2**20  # a longer one is broken


class LogLine(Struct, frozen=True):
    worker: int
    time_s: float  # by the clock of the worker's machine
    data: bytes  # with its newline, if it has one


class _Worker(Struct):
    offset: int = 0
    has_read: bool = False
    unfinished: LogLine | None = None
    lines: deque[LogLine] = field(default_factory=deque)


class Interleaver:
    """Merges the logs of one run, and holds one answer for each worker at most.

    Give `feed` the answer to `wanted()` and take `lines()`, until it wants none.
    """

    def __init__(self, job: JobRecord, attempt: int | None, tail: int | None) -> None:
        runs = [run for run in job.runs if attempt in (None, run.attempt)]
        if not runs:
            which = "yet" if attempt is None else f"as attempt {attempt}"
            raise RefusalError("not_found", f"job {job.name} has not run {which}")
        self._job, self._attempt, self._tail = job, runs[-1].attempt, tail
        self._workers = [_Worker() for _ in runs[-1].workers]
        self._heads: list[tuple[float, int]] = []
        self.begin(is_last=True)

    def begin(self, *, is_last: bool) -> None:
        """Begins a pass over what is new. Only the last one gives the lines that have no end yet."""
        self._is_last, self._to_read = is_last, list(reversed(range(len(self._workers))))

    def wanted(self) -> Request[Output] | None:
        if not self._to_read:
            return None
        worker = self._workers[index := self._to_read[-1]]
        tail = None if worker.has_read else self._tail
        return routes.output(self._job, index, self._attempt, worker.offset, tail)

    def feed_refusal(self, error: RefusalError) -> None:
        """Passes over a worker that has no log, as when it never started. Raises if none has one."""
        is_final = self._is_last and len(self._to_read) == 1
        if error.code != "not_found" or (is_final and not any(each.has_read for each in self._workers)):
            raise error
        self.feed(None)

    def feed(self, output: Output | None) -> None:
        worker = self._workers[index := self._to_read[-1]]
        if output:
            worker.offset, worker.has_read = output.offset + len(output.data), True
            _split(worker, index, output)
        has_more = bool(output and output.data)
        if self._is_last and not has_more and worker.unfinished:
            worker.lines.append(worker.unfinished)
            worker.unfinished = None
        if worker.lines:
            heapq.heappush(self._heads, (worker.lines[0].time_s, index))
        if worker.lines or not has_more:
            self._to_read.pop()

    def lines(self) -> Iterator[LogLine]:
        while self._heads and not self._to_read:
            _, index = heapq.heappop(self._heads)
            lines = self._workers[index].lines
            line = lines.popleft()
            if lines:
                heapq.heappush(self._heads, (lines[0].time_s, index))
            else:
                self._to_read.append(index)
            yield line


def _split(worker: _Worker, index: int, output: Output) -> None:
    data, position = output.data, 0
    while position < len(data):
        end = data.find(b"\n", position) + 1 or len(data)
        marks = bisect.bisect_left(output.times, (end,))
        begun = worker.unfinished.data if worker.unfinished else b""
        line = LogLine(index, output.times[marks - 1][1] if marks else 0, begun + data[position:end])
        position, worker.unfinished = end, line
        if line.data.endswith(b"\n") or len(line.data) >= _MAX_LINE_BYTES:
            worker.lines.append(line)
            worker.unfinished = None
