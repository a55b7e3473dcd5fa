"""The files that hold workers' output, and the rules by which they are deleted. For one thread only.

A worker's log is a row of segments, `WORKER.log` and then `WORKER.log.OFFSET`, which hold its exact bytes.
Beside each, a `.times` file says when they were printed. Nothing is kept open.
"""

import re
import shutil
import struct
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Container, Sequence
from pathlib import Path
from urllib.parse import quote, unquote

from msgspec import Struct, field

from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.wire.assignments import LogReply, LogRequest

KEEP_S = 30 * 86400
SEGMENT_BYTES = 256 * 1024  # also the most in one reply
_MAX_MARKS = 8192  # in one reply
_MAX_TAIL_BYTES = 16 * 2**20
_MAX_LOGS = 100_000  # even an empty one takes memory, and up to three of a 10 GiB volume's 650,000 inodes
_SHARES = 256  # a job with less than one such share of the room is not a flood
_MARK = struct.Struct("<Qq")  # an offset, and when the bytes from there on were printed
_SEGMENT = re.compile(r"([0-9]+)\.log(?:\.([0-9]+))?")
_RUN = re.compile(r"(.+)\.([0-9]+)\.([0-9]+)")

Piece = tuple[int, bytes]  # nanoseconds since 1970, and what was printed then


class _Log(Struct):
    first: Path
    starts: list[int] = field(default_factory=list)  # of its segments
    end: int = 0
    size: int = 0  # on disk

    def segment(self, start: int) -> Path:
        return self.first.with_name(f"{self.first.name}.{start}") if start else self.first

    def times(self, start: int) -> Path:
        return Path(f"{self.segment(start)}.times")

    def size_of(self, start: int) -> int:
        return sum(path.stat().st_size for path in (self.segment(start), self.times(start)) if path.exists())

    def marks(self, start: int) -> list[tuple[int, int]]:
        data = self.times(start).read_bytes() if self.times(start).exists() else b""
        return list(_MARK.iter_unpack(data[: len(data) - len(data) % _MARK.size]))


class LogFiles:
    def __init__(self, folder: Path, max_bytes: int) -> None:
        """Takes over what the folder holds. Its methods raise OSError, as this does."""
        self._folder, self._max_bytes = folder, max_bytes
        self._jobs = defaultdict[str, dict[tuple[AttemptId, int], _Log]](dict)
        self._sizes = Counter[str]()
        self._used_s: dict[str, float] = {}  # when each job last printed or ran
        self._runs = OrderedDict[AttemptId, list[int]]()  # with their workers; the longest unused first
        self._total = self._logs = 0
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for run in sorted(folder.iterdir(), key=lambda path: path.lstat().st_mtime):
            if (name := _RUN.fullmatch(run.name)) and run.is_dir():
                attempt = AttemptId(job=unquote(name[1]), incarnation=int(name[2]), number=int(name[3]))
                self._load(attempt, run)

    def touch(self, attempt: AttemptId, worker: int, now_s: float) -> None:
        """Makes the log if it is new, and restarts its job's age."""
        log = self._log(attempt, worker)
        self._used_s[attempt.job] = now_s
        while self._logs > _MAX_LOGS and (oldest := next(iter(self._runs))) != attempt:
            self._delete_run(oldest)
        log.first.parent.mkdir(exist_ok=True)
        log.starts = log.starts or [0]
        log.segment(log.starts[-1]).touch()

    def append(self, attempt: AttemptId, worker: int, pieces: Sequence[Piece], now_s: float) -> None:
        self._used_s[attempt.job] = now_s
        self._make_room()
        log = self._log(attempt, worker)
        if not log.starts:
            self.touch(attempt, worker, now_s)
        log.first.parent.mkdir(exist_ok=True)  # in case someone has cleared the disk
        if log.end - log.starts[-1] >= SEGMENT_BYTES:
            log.starts.append(log.end)
        start, marks, offset = log.starts[-1], bytearray(), log.end
        for time_ns, data in pieces:
            marks += _MARK.pack(offset, time_ns)
            offset += len(data)
        with log.segment(start).open("ab") as segment, log.times(start).open("ab") as times:
            # A write that failed midway may have left something.
            segment.truncate(log.end - start)
            times.truncate(times.tell() - times.tell() % _MARK.size)
            times.write(marks)
            segment.write(b"".join(data for _, data in pieces))
        self._count(attempt.job, log, offset - log.end + len(marks))
        log.end = offset

    def last_moment(self, attempt: AttemptId, worker: int) -> tuple[int, int]:
        """Returns when the log's last bytes were printed, and how many bytes have that time."""
        if (log := self._find(attempt, worker)) is None:
            return 0, 0
        last_ns, since = 0, log.end
        for start in reversed(log.starts):
            for offset, time_ns in reversed(log.marks(start)):
                if last_ns not in (0, time_ns):
                    return last_ns, log.end - since
                if offset < log.end:
                    last_ns, since = time_ns, offset
        return last_ns, log.end - since

    def read(self, request: LogRequest) -> LogReply | None:
        """Returns the next bytes that are still kept, or None if there is no such log."""
        log = self._find(request.attempt, request.worker)
        if not (log and log.starts):
            return None
        offset = max(request.offset, log.starts[0], 0 if request.tail is None else _tail(log, request.tail))
        if offset >= log.end:
            return LogReply(offset=offset)
        start = max(start for start in log.starts if start <= offset)
        marks = log.marks(start)
        earlier = [(offset, time_ns) for at, time_ns in marks if at <= offset]
        later = [mark for mark in marks if mark[0] > offset]
        end = min(log.end, offset + SEGMENT_BYTES, *(at for at, _ in later[_MAX_MARKS : _MAX_MARKS + 1]))
        with log.segment(start).open("rb") as segment:
            segment.seek(offset - start)
            data = segment.read(end - offset)
        times = tuple((at - offset, time_ns / 1e9) for at, time_ns in (*earlier[-1:], *later) if at < end)
        return LogReply(data, offset=offset, times=times)

    def expire(self, running: Container[str], now_s: float) -> None:
        for job, used_s in list(self._used_s.items()):
            if now_s > used_s + KEEP_S and job not in running:
                self._delete_job(job)

    def _make_room(self) -> None:
        """The job with the most output pays, from its longest log, so every log keeps its end the longest."""
        # Half of what is left stays free, since the event log may be on the same disk.
        room = min(self._max_bytes, (self._total + shutil.disk_usage(self._folder).free) // 2)
        while self._total > room:
            job = max(self._sizes, key=self._sizes.__getitem__)
            if self._sizes[job] > room // _SHARES:
                self._shorten(job, max(self._jobs[job].values(), key=lambda log: log.size))
            else:
                self._delete_job(min(self._used_s, key=self._used_s.__getitem__))

    def _shorten(self, job: str, log: _Log) -> None:
        if len(log.starts) == 1 and log.end > log.starts[0]:
            log.segment(log.end).touch()  # so that offsets go on from here, even after a restart
            log.starts.append(log.end)
        start = log.starts[0]
        freed = log.size_of(start)
        log.times(start).unlink(missing_ok=True)
        if len(log.starts) > 1:
            log.segment(log.starts.pop(0)).unlink(missing_ok=True)
        # With nothing but an empty segment left, the count is put right for files that others deleted.
        self._count(job, log, -log.size if log.starts == [log.end] else -freed)

    def _delete_job(self, job: str) -> None:
        for attempt in {attempt for attempt, _ in self._jobs.get(job, ())}:
            self._delete_run(attempt)
        self._used_s.pop(job, None)

    def _delete_run(self, attempt: AttemptId) -> None:
        job, logs = attempt.job, self._jobs[attempt.job]
        shutil.rmtree(self._run_folder(attempt), ignore_errors=True)
        for worker in self._runs.pop(attempt):
            log = logs.pop((attempt, worker))
            self._count(job, log, -log.size)
            self._logs -= 1
        if not logs:
            del self._jobs[job], self._sizes[job], self._used_s[job]

    def _count(self, job: str, log: _Log, size: int) -> None:
        log.size += size
        self._sizes[job] += size
        self._total += size

    def _find(self, attempt: AttemptId, worker: int) -> _Log | None:
        return self._jobs.get(attempt.job, {}).get((attempt, worker))

    def _log(self, attempt: AttemptId, worker: int) -> _Log:
        if (log := self._find(attempt, worker)) is None:
            log = self._jobs[attempt.job][attempt, worker] = _Log(self._run_folder(attempt) / f"{worker}.log")
            self._logs += 1
            self._runs.setdefault(attempt, []).append(worker)
        self._runs.move_to_end(attempt)
        return log

    def _run_folder(self, attempt: AttemptId) -> Path:
        return self._folder / f"{quote(attempt.job, safe='')}.{attempt.incarnation}.{attempt.number}"

    def _load(self, attempt: AttemptId, run: Path) -> None:
        names = filter(None, (_SEGMENT.fullmatch(path.name) for path in run.iterdir()))
        for worker, start in sorted((int(name[1]), int(name[2] or 0)) for name in names):
            log = self._log(attempt, worker)
            stat = log.segment(start).stat()
            log.starts.append(start)
            log.end = start + stat.st_size
            self._count(attempt.job, log, log.size_of(start))
            self._used_s[attempt.job] = max(self._used_s.get(attempt.job, 0), stat.st_mtime)


def _tail(log: _Log, lines: int) -> int:
    """Returns the offset of the log's last lines, of which it looks through at most _MAX_TAIL_BYTES."""
    floor, end = max(log.end - _MAX_TAIL_BYTES, log.starts[0]), log.end
    for start in reversed(log.starts):
        if not lines or end <= floor:
            break
        begin = max(start, floor)
        with log.segment(start).open("rb") as segment:
            segment.seek(begin - start)
            data = segment.read(max(min(end, log.end - 1) - begin, 0))  # the last byte begins no line
        if (found := data.count(b"\n")) >= lines:
            return begin + len(data.rsplit(b"\n", lines)[0]) + 1
        lines, end = lines - found, begin
    return end
