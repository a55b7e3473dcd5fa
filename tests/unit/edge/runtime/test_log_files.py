"""What is kept of workers' output, and how it is read."""

import shutil
import time

import pytest

from spanloom_edge.runtime.logs import files as module
from spanloom_edge.runtime.logs.files import KEEP_S, SEGMENT_BYTES, LogFiles
from spanloom_schemas.wire.assignments import LogRequest
from tests.support.edge_parts import attempt

MIB = 2**20


def read(files, job, worker=0, tail=None):
    reply = files.read(LogRequest(attempt(job), worker, tail=tail))
    if reply is None:
        return None
    text = b""
    while reply.data:
        text += reply.data
        reply = files.read(LogRequest(attempt(job), worker, reply.offset + len(reply.data)))
    return text


def flood(files, job, mib):
    for _ in range(mib * 16):
        files.append(attempt(job), 0, [(1, b"x" * 65535 + b"\n")], 0)


def on_disk(folder):
    return sum(path.stat().st_size for path in folder.glob("*/*"))


def test_a_flood_loses_its_own_beginning_and_nobody_elses_output(tmp_path):
    files = LogFiles(tmp_path, 2 * MIB)
    files.append(attempt("quiet"), 0, [(1, b"old\n")], 0)
    files.append(attempt("loud"), 1, [(1, b"peer\n")], 0)
    flood(files, "loud", 6)
    files.append(attempt("loud"), 0, [(2, b"last\n")], 0)
    assert on_disk(tmp_path) <= 2 * MIB + 65536
    for each in (files, LogFiles(tmp_path, 2 * MIB)):
        assert (read(each, "quiet"), read(each, "loud", 1)) == (b"old\n", b"peer\n")
        assert each.read(LogRequest(attempt("loud"), 0)).offset + len(read(each, "loud")) == 6 * MIB + 5


def test_logs_leave_half_of_the_disks_room_free(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=2 * MIB - on_disk(tmp_path)))
    flood(LogFiles(tmp_path, 2**40), "loud", 3)
    assert MIB // 2 < on_disk(tmp_path) < MIB + 2 * 65536


def test_among_small_jobs_the_oldest_makes_way(tmp_path):
    files = LogFiles(tmp_path, 300 * 100)
    for job in range(310):
        files.append(attempt(f"j{job}"), 0, [(1, b"x" * 84)], job)
    assert [job for job in range(310) if read(files, f"j{job}") is None] == list(range(9))


def test_of_too_many_logs_the_run_that_is_longest_unused_goes(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_MAX_LOGS", 4)
    files = LogFiles(tmp_path, MIB)
    for number in range(1, 10):
        files.append(attempt("printing"), 0, [(1, b"x")], number)
        files.touch(attempt(f"empty{number}"), 0, number)
        files.touch(attempt("retried", number), 0, number)
    kept = {"printing.1.1", "retried.1.8", "empty9.1.1", "retried.1.9"}
    assert {path.name for path in tmp_path.iterdir()} == kept
    assert (read(files, "printing"), read(files, "empty8")) == (b"x" * 9, None)
    files.expire((), 2 * KEEP_S)
    assert not any(tmp_path.iterdir())


def test_a_jobs_logs_go_once_it_has_not_run_for_long(tmp_path):
    files, now_s = LogFiles(tmp_path, MIB), time.time()
    for job, age_s in {"old": KEEP_S + 1, "recent": KEEP_S - 1, "running": 2 * KEEP_S}.items():
        files.touch(attempt(job), 0, now_s - age_s)
    files.expire({"running"}, now_s)
    assert {path.name.partition(".")[0] for path in tmp_path.iterdir()} == {"recent", "running"}


@pytest.mark.parametrize("ending", [b"", b"open"])
@pytest.mark.parametrize("tail", [0, 1, 2, 3, 4, 9])
def test_a_tail_crosses_segments(tmp_path, tail, ending):
    files = LogFiles(tmp_path, 8 * MIB)
    lines = [
        b"a\n",
        b"b" * SEGMENT_BYTES + b"\n",
        b"\n",
        b"d" * SEGMENT_BYTES + b"\n",
        *filter(None, [ending]),
    ]
    for line in lines:
        files.append(attempt("j"), 0, [(1, line)], 0)
    assert read(files, "j", tail=tail) == b"".join(lines[-tail:] if tail else [])


def test_times_are_kept_with_the_bytes(tmp_path):
    pieces = [(10**9, b"one\n"), (2 * 10**9, b"tw"), (2 * 10**9, b"o\n")]
    LogFiles(tmp_path, MIB).append(attempt("j"), 0, pieces, 0)
    files = LogFiles(tmp_path, MIB)
    assert files.read(LogRequest(attempt("j"), 0, 1)).times == ((0, 1), (3, 2), (5, 2))
    assert files.last_moment(attempt("j"), 0) == (2 * 10**9, 4)


def test_a_plain_file_with_no_times_is_a_log(tmp_path):
    LogFiles(tmp_path, MIB).touch(attempt("j"), 0, 0)
    next(tmp_path.glob("*/0.log")).write_bytes(text := b"x\n" * SEGMENT_BYTES)
    assert read(LogFiles(tmp_path, MIB), "j") == text
