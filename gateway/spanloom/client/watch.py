"""Parses the event stream and paces the polling of a job, with no I/O. Both clients use it."""

import time
from typing import Any, get_args

import msgspec

from spanloom.errors import ClientError
from spanloom_schemas.api.jobs import JobRecord, JobState
from spanloom_schemas.errors import InputError, describe_unknown

_ENDED_STATES = ("succeeded", "failed", "cancelled")
_FIRST_POLL_S = 0.05
_MAX_POLL_S = 1.0


class LogEntry(msgspec.Struct, frozen=True):
    """Events that were recorded together."""

    sequence: int
    events: list[dict[str, Any]]  # each has a `type`; plain, so that a newer gateway may add kinds


class EntryReader:
    """Parses one connection's server-sent events, and holds back a message until it is complete."""

    def __init__(self) -> None:
        self._unfinished = b""

    def feed(self, chunk: bytes) -> list[LogEntry]:
        *lines, self._unfinished = (self._unfinished + chunk).split(b"\n")
        data = (line.removeprefix(b"data:") for line in lines if line.startswith(b"data:"))
        try:
            return [msgspec.json.decode(message, type=LogEntry) for message in data]
        except ValueError as error:
            raise ClientError(
                "bad_answer", f"the event stream is not a Spanloom gateway's: {error}"
            ) from error


class Poller:
    """Sets the interval at which one job is polled: short after a change, and longer while there is none."""

    def __init__(self, timeout_s: float | None) -> None:
        self._timeout_s = timeout_s
        self._start_s = time.monotonic()
        self._pause_s = _FIRST_POLL_S
        self._seen: object = None

    def has_changed(self, job: JobRecord) -> bool:
        # The reason's message is left out, since it may hold a time that changes every second.
        seen = (job.state, job.reason and job.reason.code, job.runs and job.runs[-1].attempt)
        before, self._seen = self._seen, seen
        self._pause_s = _FIRST_POLL_S if before != self._seen else min(2 * self._pause_s, _MAX_POLL_S)
        return before != self._seen

    def pause_s(self, job: JobRecord) -> float:
        """Returns how long to sleep before the next poll. Raises TimeoutError once the time is up."""
        if self._timeout_s is None:
            return self._pause_s
        if (left_s := self._start_s + self._timeout_s - time.monotonic()) <= 0:
            cause = f": {job.reason.message}" if job.reason else ""
            raise TimeoutError(
                f"{job.name} ({job.id}) is still {job.state} after {self._timeout_s:g} s{cause}"
            )
        return min(self._pause_s, left_s)


def check_states(states: tuple[JobState, ...]) -> None:
    """Raises InputError for an unknown state, which would otherwise be waited for until the job ended."""
    for state in states:
        if state not in get_args(JobState):
            raise InputError(describe_unknown("state", str(state), get_args(JobState)), source="states")


def has_ended(job: JobRecord) -> bool:
    return job.state in _ENDED_STATES
