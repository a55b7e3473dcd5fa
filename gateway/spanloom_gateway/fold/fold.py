"""Applies log entries to the region's state.

The live gateway and offline replay share this code, so they cannot disagree.
"""

import logging
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Sequence

import msgspec

from spanloom_gateway.core import snapshot
from spanloom_gateway.core.commands import OPERATOR
from spanloom_gateway.core.evolve.dispatch import evolve
from spanloom_gateway.core.evolve.steps import Steps, take_all
from spanloom_gateway.core.state.region import RegionState
from spanloom_schemas.log.chain import Chain, Head, Tip
from spanloom_schemas.log.decisions import Decision, RegionConfigured
from spanloom_schemas.log.observations import Observation
from spanloom_schemas.log.records import Body, Entry, Record, decode_batch
from spanloom_schemas.log.snapshot import SNAPSHOT_FORMAT, SavedSequences, Snapshot
from spanloom_schemas.spec.region import RegionConfig
from spanloom_schemas.values import Message, TraceContext

Event = Decision | Observation

_STEP = 256  # events, or jobs that one event makes or ends: a few milliseconds
_MAX_SEQUENCES = 1000
_MAX_SESSIONS = 64  # per edge. Only a live session resends a batch, so old ones can be dropped.

_logger = logging.getLogger(__name__)


class SequenceTally:
    """Counts the sequence numbers added to it, and keeps the latest ones."""

    def __init__(self, count: int = 0, latest: Iterable[int] = ()) -> None:
        self._count = count
        self.latest = deque(latest, _MAX_SEQUENCES)

    def __len__(self) -> int:
        return self._count

    def add(self, sequence: int) -> None:
        self._count += 1
        self.latest.append(sequence)


class Fold:
    """All the state derived from a log's entries. Its size is bounded if `max_finished_jobs` is set."""

    def __init__(self, max_finished_jobs: int | None = None) -> None:
        self._max_finished_jobs = max_finished_jobs
        self.state = RegionState(max_finished_jobs)
        self.chain = Chain()
        self.events = 0  # measures the cost of replay, so an entry without events counts as one
        self.fence = 0  # the sequence of the last record of decisions
        self.fence_hash = ""  # that record's hash, by which its writer recognises it
        self.epoch = 0
        self.started_config: RegionConfig | None = None  # from the last region file that took effect
        self.traces: dict[str, TraceContext] = {}  # by job
        self.set_aside = SequenceTally()  # malformed observations
        self.repeated = SequenceTally()  # duplicate batches of observations
        self.watchers: list[Callable[[Sequence[Event]], None]] = []  # called after each entry is applied
        self._counters: dict[str, dict[str, int]] = {}  # last batch counter, by subject and session

    @property
    def sequence(self) -> int:
        return self.chain.sequence

    def apply(self, entry: Entry) -> None:
        """Applies the next entry. Raises BrokenLogError, and changes nothing, if it breaks the chain."""
        take_all(self.apply_in_steps(entry))

    def apply_in_steps(self, entry: Entry) -> Steps:
        """Does what `apply` does, but pauses now and then in a long record of decisions.

        At a pause the state is unfit to be read, and `sequence` has not moved.
        """
        decided = self.chain.verify(entry)
        events: Sequence[Event]
        if decided:
            events = decided[1].events
            yield from _evolve_in_steps(self.state, events)
        else:
            events = self._new_observations(entry)
            for event in events:
                evolve(self.state, event)
        self._advance(entry, decided, events)
        for watcher in self.watchers:
            watcher(events)

    def admit(self, entry: Entry) -> Sequence[Event]:
        """Adds the entry to the chain and returns its events, which the caller must all `evolve`."""
        decided = self.chain.verify(entry)
        events = decided[1].events if decided else self._new_observations(entry)
        self._advance(entry, decided, events)
        return events

    def _advance(self, entry: Entry, decided: tuple[Record, Body] | None, events: Sequence[Event]) -> None:
        self.chain.append(entry, decided[0] if decided else None)
        self.events += len(events) or 1
        if decided:
            record, body = decided
            self.fence, self.fence_hash, self.epoch = entry.sequence, record.hash, body.epoch
            for event in events:
                if isinstance(event, RegionConfigured) and event.actor == OPERATOR:
                    self.started_config = event.file or event.config
            if body.traces:
                self._add_traces(body.traces)

    def save(self) -> Snapshot:
        """Returns a snapshot that shares this fold's containers, so encode it before the next entry."""
        return Snapshot(
            format=SNAPSHOT_FORMAT,
            head=self.chain.head,
            earlier_hashes=list(self.chain.hashes)[:-1],
            events=self.events,
            fence=self.fence,
            fence_hash=self.fence_hash,
            epoch=self.epoch,
            started_config=self.started_config,
            traces=self.traces,
            set_aside=SavedSequences(len(self.set_aside), list(self.set_aside.latest)),
            repeated=SavedSequences(len(self.repeated), list(self.repeated.latest)),
            counters=self._counters,
            state=snapshot.save(self.state),
        )

    def resume(self, saved: Snapshot) -> None:
        """Loads a snapshot. Raises ValueError, and changes nothing, if it is inconsistent."""
        try:
            self.state = snapshot.restore(saved.state, self._max_finished_jobs)
        except LookupError as error:
            raise ValueError(f"it names {error}, which it does not hold") from None
        self.chain = Chain(saved.head, saved.earlier_hashes)
        self.events, self.started_config, self.traces = saved.events, saved.started_config, saved.traces
        self.fence, self.fence_hash, self.epoch = saved.fence, saved.fence_hash, saved.epoch
        self.set_aside = SequenceTally(saved.set_aside.count, saved.set_aside.latest)
        self.repeated = SequenceTally(saved.repeated.count, saved.repeated.latest)
        self._counters = saved.counters

    def _add_traces(self, traces: dict[str, TraceContext]) -> None:
        jobs = self.state.jobs
        if len(self.traces) > 2 * len(jobs):
            self.traces = {job: trace for job, trace in self.traces.items() if job in jobs}
        self.traces.update(traces)

    def _new_observations(self, entry: Entry) -> list[Observation]:
        """Returns an edge's batch of events, or none if the batch is malformed or a duplicate."""
        try:
            batch = decode_batch(entry)
            if batch.format > self.state.log.format:  # a gateway that is rolled back could not read it
                raise ValueError(f"it has format {batch.format}, which is not finalised")
        except ValueError as error:
            _logger.warning("record %d on %s is set aside: %s", entry.sequence, entry.subject, error)
            self.set_aside.add(entry.sequence)
            return []
        counters = self._counters.setdefault(entry.subject, {})
        if batch.session in counters and batch.counter <= counters[batch.session]:
            self.repeated.add(entry.sequence)
            return []
        counters.pop(batch.session, None)  # keeps the least recently heard session first
        counters[batch.session] = batch.counter
        if len(counters) > _MAX_SESSIONS:
            del counters[next(iter(counters))]
        return batch.events


def _evolve_in_steps(state: RegionState, events: Sequence[Event]) -> Steps:
    unfinished: list[Steps] = []
    done = 0
    for event in events:
        if done >= _STEP:
            done = 0
            yield
        evolve(state, event, unfinished.append)
        done += 1
        for _ in unfinished.pop() if unfinished else ():
            if (done := done + 1) > _STEP:
                done = 0
                yield


class _Versioned(Message, frozen=True):
    format: int


def encode_snapshot(snapshot: Snapshot) -> bytes:
    return zlib.compress(msgspec.json.encode(snapshot), zlib.Z_BEST_SPEED)


def decode_snapshot(data: bytes) -> Snapshot:
    """Returns the snapshot. Raises ValueError if it is damaged, or its format is too new."""
    try:
        json = zlib.decompress(data)
        version = msgspec.json.decode(json, type=_Versioned).format
        if not 1 <= version <= SNAPSHOT_FORMAT:
            raise ValueError(f"it has format {version}, but this Spanloom reads up to {SNAPSHOT_FORMAT}")
        snapshot = msgspec.json.decode(json, type=Snapshot)
    except (zlib.error, msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"it is damaged: {error}") from None
    if not snapshot.earlier_hashes:
        raise ValueError("it follows no record")
    return snapshot


def tip_of(snapshot: Snapshot) -> Tip:
    """Returns the chain's heads before and after the snapshot's last entry."""
    return Tip(Head(snapshot.head.sequence - 1, snapshot.earlier_hashes[-1]), snapshot.head)
