"""Stores, reads and prunes the log files of local workers."""

import contextlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

from spanloom_edge.runtime.backend import MAX_LOG_REPLY_BYTES
from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.wire.assignments import LogReply, LogRequest

_KEEP_S = 7 * 86400
_MAX_KEPT_BYTES = 4 * 2**30  # of runs that have ended


def log_path(folder: Path, attempt: AttemptId, worker: int) -> Path:
    return _run_folder(folder, attempt) / f"{worker}.log"


def read_log(folder: Path, request: LogRequest) -> LogReply:
    try:
        with log_path(folder, request.attempt, request.worker).open("rb") as log:
            log.seek(request.offset)
            return LogReply(log.read(MAX_LOG_REPLY_BYTES))
    except FileNotFoundError:
        causes = "it has not started, runs no command, or ended so long ago that its log was deleted"
        return LogReply(error=f"worker {request.worker} has no log: {causes}")
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        return LogReply(error=f"cannot read worker {request.worker}'s log at byte {request.offset}: {cause}")


def note_end(folder: Path, attempt: AttemptId) -> None:
    """Touches the run's folder, so that retention counts from its end and not from its last output."""
    with contextlib.suppress(OSError):
        os.utime(_run_folder(folder, attempt))


def prune(folder: Path, running: Iterable[AttemptId], now_s: float) -> None:
    """Deletes the logs of ended runs that are too old, or beyond the limit on total size."""
    ended = []
    for run in set(folder.glob("*.*.*")) - {_run_folder(folder, attempt) for attempt in running}:
        with contextlib.suppress(OSError):
            stats = [path.stat() for path in (run, *run.iterdir())]
            ended.append((max(stat.st_mtime for stat in stats), sum(stat.st_size for stat in stats), run))
    newer_bytes = 0
    for changed_s, size, run in sorted(ended, reverse=True):
        if now_s > changed_s + _KEEP_S or newer_bytes > _MAX_KEPT_BYTES:
            shutil.rmtree(run, ignore_errors=True)
        newer_bytes += size


def _run_folder(folder: Path, attempt: AttemptId) -> Path:
    return folder / f"{quote(attempt.job, safe='')}.{attempt.incarnation}.{attempt.number}"
