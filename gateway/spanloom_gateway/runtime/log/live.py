"""The live log, which applies entries in stream order. The gateway's state changes nowhere else."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterator
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct

from spanloom_gateway.core.evolve.steps import Steps, take_all
from spanloom_gateway.fold.archive import ARCHIVE_ERRORS, Archive
from spanloom_gateway.fold.fold import Fold, decode_snapshot, tip_of
from spanloom_gateway.runtime.log.connection import RETRY_AFTER_S, TRANSIENT_ERRORS, Connection
from spanloom_gateway.runtime.log.reader import follow_log, read_entry
from spanloom_gateway.runtime.log.reserve import Reserve
from spanloom_gateway.runtime.log.snapshot_store import load_snapshot
from spanloom_gateway.runtime.log.stream import ensure_stream, missing_records_message
from spanloom_gateway.runtime.process.errors import GatewayError, UnavailableError
from spanloom_gateway.runtime.process.tasks import TimeBudget, run_in_turns
from spanloom_schemas.log.chain import ORIGIN, BrokenLogError, Head, Tip
from spanloom_schemas.log.records import Entry
from spanloom_schemas.wire.subjects import Subjects

T = TypeVar("T")


class Retention(Struct, frozen=True):
    """How much of the log a gateway keeps in memory, in the stream and in the archive."""

    archive: Path | None = None  # this gateway's own, or shared. With none, nothing is purged.
    snapshot_every: int = 10_000  # events. The stream keeps as many records before it, for slow readers.
    max_finished_jobs: int = 10_000  # in memory. The log has the rest.


_logger = logging.getLogger(__name__)


class LogPosition(Struct, frozen=True):
    """A point in the log, by its sequence and by the count of events up to it."""

    sequence: int
    events: int


class Log:
    """Follows the region's stream, and keeps `fold` up to date with it."""

    def __init__(self, connection: Connection, subjects: Subjects, retention: Retention) -> None:
        self.connection = connection
        self.subjects = subjects
        self.retention = retention
        self.archive = Archive(retention.archive) if retention.archive else None
        self.fold = Fold(retention.max_finished_jobs)
        self.reserve = Reserve(connection, subjects, self.fold)
        self.archived = 0  # the last sequence that the archive is known to hold
        self.last_snapshot = self.position()  # of the last one that this gateway loaded or stored
        self.on_applied: list[Callable[[], None]] = []
        self.on_entry: list[Callable[[Entry], None]] = []  # called as each one is applied
        self._applied = asyncio.Event()
        self.is_midway = False  # through a long record, so that the state is between two sequences
        self._record_ended = asyncio.Event()
        self._pauses: list[asyncio.Event] = []

    async def open(self, replicas: int) -> int:
        """Opens the stream, loads any snapshot, and returns the last sequence. Call it before `run`."""
        archived = await self._archived_through()
        stored = await ensure_stream(self.connection, self.subjects, replicas, archived)
        try:
            await self._load_snapshot()
        except (ValueError, *TRANSIENT_ERRORS) as error:
            _logger.warning(
                "the snapshot is ignored, and the whole log is read: %s", str(error) or repr(error)
            )
        if stored.first_seq > max(self.fold.sequence, archived) + 1:
            raise GatewayError(missing_records_message(self.subjects, stored))
        return stored.last_seq

    async def run(self) -> None:
        async with contextlib.aclosing(self._read(self.fold.sequence)) as batches:
            async for entries in batches:
                if entries:
                    await self._apply(entries)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Begins no entry until the block ends, so that the state stays as it is."""
        self._pauses.append(pause := asyncio.Event())
        try:
            yield
        finally:
            self._pauses.remove(pause)
            pause.set()

    async def wait_until_whole(self) -> None:
        """Waits out a record that is half applied. Call it just before reading jobs, gangs or tenants."""
        while self.is_midway:
            await self._record_ended.wait()

    def between_records(self, work: Coroutine[Any, Any, T]) -> Awaitable[T]:
        """Awaits the work, and lets it begin or resume only while the state is whole.

        That does not hold for the tasks that it starts.
        """
        return run_in_turns(work, lambda: self.wait_until_whole() if self.is_midway else None)

    async def catch_up(self) -> None:
        """Waits until all that the stream holds now is applied, however long NATS is away."""
        while True:
            await self.connection.wait_until_up()
            with contextlib.suppress(*TRANSIENT_ERRORS):
                stored = await self.connection.jetstream.stream_info(self.subjects.stream)
                return await self.wait_for_sequence(stored.state.last_seq)
            await asyncio.sleep(RETRY_AFTER_S)

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        """Waits until `condition` is true, testing it after each batch of entries is applied."""
        while not condition():
            await self._applied.wait()

    async def wait_for_sequence(self, sequence: int) -> None:
        await self.wait_until(lambda: self.fold.sequence >= sequence)

    async def read_after(self, after: int) -> AsyncGenerator[list[Entry], None]:
        """Yields the entries after a sequence at the caller's pace, never ahead of what is applied.

        Raises UnavailableError, rather than waiting, if the connection is lost.
        """
        async with contextlib.aclosing(self._read(after)) as batches:
            async for entries in batches:
                if entries:
                    await self.wait_for_sequence(entries[-1].sequence)
                yield entries
                self.connection.require()

    def position(self) -> LogPosition:
        return LogPosition(self.fold.sequence, self.fold.events)

    async def contains(self, tip: Tip) -> bool:
        """Returns whether the stream holds the entry that `tip` ends at."""
        entry = await read_entry(self.connection, self.subjects.stream, tip.head.sequence)
        return entry is not None and tip.matches_entry(entry)

    async def head_before(self, sequence: int) -> Head:
        """Returns the nearest known head at or before `sequence`, from which to compute hashes."""
        if self.fold.chain.remembers(sequence):
            return Head(sequence, self.fold.chain.hash_at(sequence))
        if self.archive and sequence:
            with contextlib.suppress(*ARCHIVE_ERRORS):
                return await asyncio.to_thread(self.archive.head_before, sequence)
        return ORIGIN

    async def earliest_readable(self) -> int:
        """Returns the lowest sequence that `read_after` can start from. Raises UnavailableError."""
        self.connection.require()
        try:
            purged = (await self.connection.jetstream.stream_info(self.subjects.stream)).state.first_seq - 1
        except TRANSIENT_ERRORS as error:
            raise UnavailableError(f"the stream does not answer ({error!r}); try again shortly") from None
        if purged > 0 and self.archive and await self._archived_through() >= purged:
            return min(self.archive.starts()[0] - 1, purged)
        return max(purged, 0)

    async def _archived_through(self) -> int:
        """Returns the archive's last sequence, or 0 if it is unreadable: a region can run without it."""
        if self.archive is None:
            return 0
        try:
            return (await asyncio.to_thread(self.archive.head)).sequence
        except ARCHIVE_ERRORS as error:
            _logger.warning("the archive in %s cannot be read: %s", self.archive.folder, error)
            return 0

    async def _load_snapshot(self) -> None:
        if (data := await load_snapshot(self.connection, self.subjects)) is None:
            return
        snapshot = decode_snapshot(data)
        if not await self.contains(tip_of(snapshot)):
            raise ValueError(f"the stream does not hold the record that it ends at, {snapshot.head.sequence}")
        self.fold.resume(snapshot)
        self.last_snapshot = self.position()
        _logger.info("starting from the snapshot at record %d", self.fold.sequence)

    def _read(self, after: int) -> AsyncGenerator[list[Entry], None]:
        return follow_log(self.connection, self.subjects.stream, self.archive, after)

    async def _apply(self, entries: list[Entry]) -> None:
        """Applies a batch and only then wakes the waiters, so that the next round sees all of it."""
        budget = TimeBudget()
        for entry in entries:
            await budget.yield_if_spent()
            while self._pauses:
                await self._pauses[0].wait()
            steps = self._steps_of(entry)
            for _ in steps:  # most entries have none
                await self._finish_record(steps, budget)
        await budget.yield_if_spent()  # what the waiters do next may be long too
        self._applied.set()  # wakes only the current waiters
        self._applied.clear()
        for callback in self.on_applied:
            callback()

    def _steps_of(self, entry: Entry) -> Steps:
        try:
            yield from self.fold.apply_in_steps(entry)
        except BrokenLogError as error:
            raise GatewayError(f"cannot read on in stream {self.subjects.stream}: {error}") from None
        for watcher in self.on_entry:
            watcher(entry)

    async def _finish_record(self, steps: Steps, budget: TimeBudget) -> None:
        self.is_midway = True
        try:
            await budget.yield_if_spent()
            for _ in steps:
                await budget.yield_if_spent()
        except asyncio.CancelledError:
            take_all(steps)  # requests are answered for a moment yet
            raise
        finally:
            self.is_midway = False
            self._record_ended.set()
            self._record_ended.clear()
        await asyncio.sleep(0)  # those that waited go first, or a run of long records would starve them
