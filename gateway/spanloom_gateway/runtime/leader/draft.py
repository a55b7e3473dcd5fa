"""Fills one record without overfilling it."""

from collections.abc import Callable, Iterator

import msgspec

from spanloom_schemas.log.decisions import Decision, GangPlaced, GangStopped
from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.log.packing import MAX_MESSAGE_BYTES
from spanloom_schemas.log.records import TraceContext

# Counted before compression. The rest is room for the record's own fields.
_BUDGET_BYTES = MAX_MESSAGE_BYTES - 4096
_SEAL_BYTES = 256  # a digest, a salt and their keys

_decoder = msgspec.json.Decoder(list[Decision])


class TooLargeError(Exception):
    """The events must commit together, and no record could hold them."""


class Draft:
    def __init__(self, fits_alone: Callable[[list[Decision]], bool]) -> None:
        self.events: list[Decision] = []
        self.traces: dict[str, TraceContext] = {}
        self._fits_alone = fits_alone
        self._bytes = 0

    def add(self, events: list[Decision], traces: dict[str, TraceContext]) -> bool:
        """Takes all of the events or none. False means that they belong in a later record."""
        json = msgspec.json.encode(events)
        _decoder.decode(json)  # A stored event that cannot be read would stop every reader, for ever.
        size = len(json) + len(msgspec.json.encode(traces)) + _SEAL_BYTES * len(events)
        if self._bytes + size > _BUDGET_BYTES:
            if self.events:
                return False
            if not self._fits_alone(events):
                raise TooLargeError
            traces = {}  # they were not measured
        self.events += events
        self.traces |= traces
        self._bytes += size
        return True


def inseparable(events: list[Decision]) -> Iterator[list[Decision]]:
    """Splits a round where it may be cut. What is cut off is decided again in the next round."""
    group: list[Decision] = []
    for event in events:
        if group and not _belong_together(group[-1], event):
            yield group
            group = []
        group.append(event)
    if group:
        yield group


def _belong_together(before: Decision, after: Decision) -> bool:
    """Victims stop only with the placement that they make room for, and a job takes its step whole."""
    if isinstance(before, GangStopped) and (before.preempted_by or isinstance(after, GangPlaced)):
        return True
    return _job_of(before) == _job_of(after)


def _job_of(event: Decision) -> str | None:
    attempt: AttemptId | None = getattr(event, "attempt", None)
    return attempt.job if attempt else getattr(event, "job", None)
