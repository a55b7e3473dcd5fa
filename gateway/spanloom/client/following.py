"""Following the log or one job, without the I/O."""

import time
from typing import Any, get_args

import msgspec

from spanloom.errors import ClientError
from spanloom_schemas.api.jobs import JobRecord, JobState
from spanloom_schemas.errors import InputError, describe_unknown

_ENDED_STATES = ("succeeded", "failed", "cancelled")
_FIRST_POLL_S = 0.05
_SLOWEST_POLL_S = 1.0


class LogEntry(msgspec.Struct, frozen=True):
    """Events that were recorded together."""

    sequence: int
    events: list[dict[str, Any]]  # each has a `type`; plain, so that a newer gateway may add kinds


class EntryReader:
    """Reads one connection's server-sent events. A message that is cut short is never given out."""

    def __init__(self) -> None:
        self._unfinished = b""

    def feed(self, chunk: bytes) -> list[LogEntry]:
        *lines, self._unfinished = (self._unfinished + chunk).split(b"\n")
        data = (line.removeprefix(b"data:") for line in lines if line.startswith(b"data:"))
        try:
            return [msgspec.json.decode(each, type=LogEntry) for each in data]
        except ValueError as error:
            raise ClientError(
                "bad_answer", f"the event stream is not a Spanloom gateway's: {error}"
            ) from error


class Watch:
    """Paces the polling of one job: quickly after a change, and more slowly while there is none."""

    def __init__(self, timeout_s: float | None) -> None:
        self._timeout_s = timeout_s
        self._began_s = time.monotonic()
        self._pause_s = _FIRST_POLL_S
        self._seen: object = None

    def is_news(self, job: JobRecord) -> bool:
        # Not the reason's message, which may count the seconds.
        seen = (job.state, job.reason and job.reason.code, job.runs and job.runs[-1].attempt)
        before, self._seen = self._seen, seen
        self._pause_s = _FIRST_POLL_S if before != self._seen else min(2 * self._pause_s, _SLOWEST_POLL_S)
        return before != self._seen

    def pause_s(self, job: JobRecord) -> float:
        """Raises TimeoutError once the time is up."""
        if self._timeout_s is None:
            return self._pause_s
        if (left_s := self._began_s + self._timeout_s - time.monotonic()) <= 0:
            cause = f": {job.reason.message}" if job.reason else ""
            raise TimeoutError(
                f"{job.name} ({job.id}) is still {job.state} after {self._timeout_s:g} s{cause}"
            )
        return min(self._pause_s, left_s)


def check_states(states: tuple[JobState, ...]) -> None:
    """A misspelt one would be waited for until the job ended."""
    for state in states:
        if state not in get_args(JobState):
            raise InputError(describe_unknown("state", str(state), get_args(JobState)), source="states")


def has_ended(job: JobRecord) -> bool:
    return job.state in _ENDED_STATES
