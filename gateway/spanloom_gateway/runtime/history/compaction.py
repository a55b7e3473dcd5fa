"""Compacts the log: takes snapshots, archives entries, and purges from the stream what both cover."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable

from spanloom_gateway.fold.archive import ARCHIVE_ERRORS, Archive
from spanloom_gateway.fold.fold import encode_snapshot
from spanloom_gateway.runtime.log.connection import TRANSIENT_ERRORS
from spanloom_gateway.runtime.log.live import Log
from spanloom_gateway.runtime.log.snapshot_store import store_snapshot
from spanloom_gateway.runtime.process.errors import GatewayError, UnavailableError
from spanloom_gateway.runtime.process.forks import run_in_fork
from spanloom_gateway.runtime.process.tasks import run_until_first_done
from spanloom_schemas.log.chain import ORIGIN, Head
from spanloom_schemas.log.records import Entry

_EVERY_S = 1.0
_RETRY_AFTER_FAILURE_S = 15.0
_JOBS_PER_EVENT = 8  # at most this many jobs are saved for each event between snapshots
_REST_PER_SNAPSHOT = 9  # times a snapshot's duration, so that they use a tenth of a core at most
_MAX_APPENDED_BYTES = 4 * 1024 * 1024

_logger = logging.getLogger(__name__)


class Compactor:
    """Runs on the leader. A failure loses nothing: the stream only grows until the cause is fixed."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._purged_before = 0

    async def run(self) -> None:
        loops = [_repeat("take a snapshot", self._take_snapshot)]
        if archive := self._log.archive:
            loops.append(_repeat(f"archive to {archive.folder}", lambda: self._archive(archive)))
        await run_until_first_done(*loops)

    async def _take_snapshot(self) -> None:
        log, fold = self._log, self._log.fold
        # A snapshot's cost grows with the jobs, so a long queue makes snapshots rarer.
        unfinished = len(fold.state.jobs) - len(fold.state.jobs.finished)
        interval = max(log.retention.snapshot_every, unfinished // _JOBS_PER_EVENT)
        if fold.events - log.last_snapshot.events >= interval:
            log.connection.require()
            position, began_s = log.position(), time.monotonic()
            data = await run_in_fork(lambda: encode_snapshot(fold.save()))
            took_s = time.monotonic() - began_s
            await store_snapshot(log.connection, log.subjects, data)
            log.last_snapshot = position
            await asyncio.sleep(_REST_PER_SNAPSHOT * took_s)

    async def _archive(self, archive: Archive) -> None:
        log = self._log
        tip = await asyncio.to_thread(archive.tip)
        head = tip.head if tip else ORIGIN
        if head.sequence == log.fold.sequence and self._first_to_keep(head) <= self._purged_before:
            return
        log.connection.require()
        if tip and not await log.contains(tip):
            raise GatewayError(
                f"the stream does not hold the archive's last record, {head.sequence}: the folder is another "
                "log's, or the region's gateways do not share it"
            )
        head = await self._append_new_entries(archive, head)
        if (before := self._first_to_keep(head)) > self._purged_before:
            await log.connection.jetstream.purge_stream(log.subjects.stream, seq=before)
            self._purged_before = before

    async def _append_new_entries(self, archive: Archive, head: Head) -> Head:
        through = self._log.fold.sequence
        if head.sequence >= through:
            return head
        pending: list[Entry] = []
        size = 0
        async with contextlib.aclosing(self._log.read_after(head.sequence)) as batches:
            async for entries in batches:
                pending += entries
                size += sum(len(entry.data) for entry in entries)
                if pending and (size >= _MAX_APPENDED_BYTES or pending[-1].sequence >= through):
                    head = await asyncio.to_thread(archive.append, head, pending)
                    pending, size = [], 0
                if head.sequence >= through:
                    break
        return head

    def _first_to_keep(self, archived: Head) -> int:
        """Returns the first sequence that must stay in the stream. The fence always stays."""
        covered = self._log.last_snapshot.sequence - self._log.retention.snapshot_every
        kept = min(archived.sequence, covered, self._log.fold.fence)
        return kept if kept > 1 else 0  # to NATS, zero would mean everything


async def _repeat(what: str, step: Callable[[], Awaitable[None]]) -> None:
    while True:
        await asyncio.sleep(_EVERY_S)
        try:
            await step()
        except UnavailableError:
            continue  # the connection has logged it already
        except (GatewayError, *ARCHIVE_ERRORS, *TRANSIENT_ERRORS) as error:
            _logger.warning("cannot %s, so the stream is not purged: %s", what, error)
            await asyncio.sleep(_RETRY_AFTER_FAILURE_S)
