"""How a gateway keeps its log: what it remembers, how often it takes a snapshot, and where it archives."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Callable
from pathlib import Path

from msgspec import Struct

from spanloom_gateway.fold.archive import ARCHIVE_ERRORS, Archive
from spanloom_gateway.fold.fold import Fold
from spanloom_gateway.fold.snapshots import decode_snapshot, tip_of
from spanloom_gateway.runtime.log.connection import TRANSIENT_ERRORS, Connection
from spanloom_gateway.runtime.log.reader import read_entry, read_whole
from spanloom_gateway.runtime.log.snapshot_store import load_snapshot
from spanloom_gateway.runtime.log.stream import ensure_stream, lacking
from spanloom_gateway.runtime.process.errors import GatewayError, UnavailableError
from spanloom_gateway.runtime.process.tasks import TimeBudget
from spanloom_schemas.log.chain import ORIGIN, BrokenLogError, Head, Tip
from spanloom_schemas.log.records import Entry
from spanloom_schemas.wire.subjects import Subjects


class Retention(Struct, frozen=True):
    archive: Path | None = None  # shared by all of a region's gateways. With none, nothing is purged.
    snapshot_every: int = 10_000  # events. The stream keeps as many records before it, for slow readers.
    max_finished_jobs: int = 10_000  # in memory. The log has the rest.


_logger = logging.getLogger(__name__)


class Coverage(Struct, frozen=True):
    """How much of the log a snapshot stands for."""

    sequence: int
    events: int


class Log:
    def __init__(self, connection: Connection, subjects: Subjects, retention: Retention) -> None:
        self.connection = connection
        self.subjects = subjects
        self.retention = retention
        self.archive = Archive(retention.archive) if retention.archive else None
        self.fold = Fold(retention.max_finished_jobs)
        self.covered = self.coverage()  # by the last snapshot that this gateway loaded or stored
        self.on_applied: list[Callable[[], None]] = []
        self._applied = asyncio.Event()

    async def open(self, replicas: int) -> int:
        """Comes before `run`. Starts from the snapshot, if there is one, and gives the last sequence."""
        archived = await self._archived()
        held = await ensure_stream(self.connection, self.subjects, replicas, archived)
        try:
            await self._resume()
        except (ValueError, *TRANSIENT_ERRORS) as error:
            _logger.warning(
                "the snapshot is ignored, and the whole log is read: %s", str(error) or repr(error)
            )
        if held.first_seq > max(self.fold.sequence, archived) + 1:
            raise GatewayError(lacking(self.subjects, held))
        return held.last_seq

    async def run(self) -> None:
        async with contextlib.aclosing(self._read(self.fold.sequence)) as batches:
            async for entries in batches:
                if entries:
                    await self._apply(entries)

    async def wait_until(self, holds: Callable[[], bool]) -> None:
        """For a condition on what has been applied."""
        while not holds():
            await self._applied.wait()

    async def wait_for_sequence(self, sequence: int) -> None:
        await self.wait_until(lambda: self.fold.sequence >= sequence)

    async def read_after(self, after: int) -> AsyncGenerator[list[Entry], None]:
        """Reads at the caller's own budget, and never ahead of what has been checked and applied.

        Raises UnavailableError, rather than waiting, if the connection is lost.
        """
        async with contextlib.aclosing(self._read(after)) as batches:
            async for entries in batches:
                if entries:
                    await self.wait_for_sequence(entries[-1].sequence)
                yield entries
                self.connection.require()

    def coverage(self) -> Coverage:
        return Coverage(self.fold.sequence, self.fold.events)

    async def holds(self, tip: Tip) -> bool:
        entry = await read_entry(self.connection, self.subjects.stream, tip.head.sequence)
        return entry is not None and tip.matches_entry(entry)

    async def head_before(self, sequence: int) -> Head:
        """The nearest known point, at or before this sequence, from which hashes can be worked out."""
        if self.fold.chain.remembers(sequence):
            return Head(sequence, self.fold.chain.hash_at(sequence))
        if self.archive and sequence:
            with contextlib.suppress(*ARCHIVE_ERRORS):
                return await asyncio.to_thread(self.archive.head_before, sequence)
        return ORIGIN

    async def earliest_readable(self) -> int:
        """The lowest sequence after which `read_after` finds everything. Raises UnavailableError."""
        self.connection.require()
        try:
            purged = (await self.connection.jetstream.stream_info(self.subjects.stream)).state.first_seq - 1
        except TRANSIENT_ERRORS as error:
            raise UnavailableError(f"the stream does not answer ({error!r}); try again shortly") from None
        if purged > 0 and self.archive and await self._archived() >= purged:
            return min(self.archive.starts()[0] - 1, purged)
        return max(purged, 0)

    async def _archived(self) -> int:
        """The archive's last sequence. A region can run without its archive, so damage is not fatal."""
        if self.archive is None:
            return 0
        try:
            return (await asyncio.to_thread(self.archive.head)).sequence
        except ARCHIVE_ERRORS as error:
            _logger.warning("the archive in %s cannot be read: %s", self.archive.folder, error)
            return 0

    async def _resume(self) -> None:
        if (data := await load_snapshot(self.connection, self.subjects)) is None:
            return
        snapshot = decode_snapshot(data)
        if not await self.holds(tip_of(snapshot)):
            raise ValueError(f"the stream does not hold the record that it ends at, {snapshot.head.sequence}")
        self.fold.resume(snapshot)
        self.covered = self.coverage()
        _logger.info("starting from the snapshot at record %d", self.fold.sequence)

    def _read(self, after: int) -> AsyncGenerator[list[Entry], None]:
        return read_whole(self.connection, self.subjects.stream, self.archive, after)

    async def _apply(self, entries: list[Entry]) -> None:
        """Those who wait are told at the end, so that the next round is decided on all of them."""
        budget = TimeBudget()
        for entry in entries:
            await budget.yield_if_spent()
            try:
                self.fold.apply(entry)
            except BrokenLogError as error:
                raise GatewayError(f"cannot read on in stream {self.subjects.stream}: {error}") from None
        self._applied.set()  # wakes those who wait now, and no others
        self._applied.clear()
        for callback in self.on_applied:
            callback()
