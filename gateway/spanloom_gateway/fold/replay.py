"""Replays a log event by event. Replay applies what was recorded, and never decides."""

import itertools
from collections.abc import Iterable, Iterator

from spanloom_gateway.core.evolve.dispatch import evolve
from spanloom_gateway.fold.export import open_export
from spanloom_gateway.fold.fold import Event, Fold
from spanloom_schemas.errors import InputError
from spanloom_schemas.log.chain import BrokenLogError
from spanloom_schemas.log.records import Entry, decode_batch, decode_public_body, decode_record

_MAX_FINISHED_JOBS = 1000  # so that a report on any log fits in memory


class Replay:
    """Applies a whole log to a new fold, one event at a time."""

    def __init__(self, entries: Iterator[Entry], max_finished_jobs: int | None = _MAX_FINISHED_JOBS) -> None:
        self.fold = Fold(max_finished_jobs)
        self.state = self.fold.state
        self._entries = entries

    def applied(self) -> Iterator[Event]:
        """Yields each event just after it is applied to the state."""
        for entry in self._entries:
            for event in self.fold.admit(entry):
                try:
                    evolve(self.state, event)
                except LookupError as error:
                    raise BrokenLogError(
                        entry.sequence, f"it names {error}, which the region lacks"
                    ) from None
                yield event
            self.state.attempts.changed.clear()  # only a live leader drains it

    def finish(self) -> None:
        for _ in self.applied():
            pass


def read_whole_log(lines: Iterable[bytes]) -> Iterator[Entry]:
    """Returns an export's checked entries. Raises InputError unless it begins at record 1."""
    chain, entries = open_export(lines)
    if chain.sequence:
        raise InputError(
            f"it begins at record {chain.sequence + 1}, but replay needs the whole log; "
            "export it without --since, or put the archive's earlier files back"
        )
    return entries


def until_time(entries: Iterator[Entry], time_s: float) -> Iterator[Entry]:
    """Yields the entries up to `time_s`.

    The first decision after that time ends the replay. An edge's clock may be wrong, so it only cuts the
    observations that come just before that decision.
    """
    observations: list[Entry] = []
    for entry in entries:
        if not entry.holds_decisions:
            observations.append(entry)
            continue
        if any(event.at_s > time_s for event in decode_public_body(decode_record(entry.data)).events):
            break
        yield from observations
        observations.clear()
        yield entry
    yield from itertools.takewhile(lambda entry: not _observed_after(entry, time_s), observations)


def _observed_after(entry: Entry, time_s: float) -> bool:
    try:
        return decode_batch(entry).at_s > time_s
    except ValueError:
        return False
