"""Archives the log, takes snapshots, and purges from the stream what both of those cover."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable

from spanloom_gateway.fold.archive import ARCHIVE_ERRORS, Archive
from spanloom_gateway.fold.snapshots import encode_snapshot
from spanloom_gateway.runtime.log.connection import TRANSIENT_ERRORS
from spanloom_gateway.runtime.log.live import Log
from spanloom_gateway.runtime.log.snapshot_store import store_snapshot
from spanloom_gateway.runtime.process.errors import GatewayError, UnavailableError
from spanloom_gateway.runtime.process.forks import run_in_fork
from spanloom_gateway.runtime.process.tasks import run_until_first_done
from spanloom_schemas.log.chain import ORIGIN, Head
from spanloom_schemas.log.records import Entry

_EVERY_S = 1.0
_AFTER_FAILURE_S = 15.0
_JOBS_PER_EVENT = 8  # the most that snapshots may have to save, for each event between them
_REST_PER_SNAPSHOT = 9  # times as long as it took, so that snapshots use a tenth of a core at most
_MAX_APPENDED_BYTES = 4 * 1024 * 1024

_logger = logging.getLogger(__name__)


class Compactor:
    """For the gateway that decides. A failure here loses nothing: the stream grows until it is mended."""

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
        if fold.events - log.covered.events >= max(
            log.retention.snapshot_every, unfinished // _JOBS_PER_EVENT
        ):
            log.connection.require()
            covered, began_s = log.coverage(), time.monotonic()
            data = await run_in_fork(lambda: encode_snapshot(fold.save()))
            took_s = time.monotonic() - began_s
            await store_snapshot(log.connection, log.subjects, data)
            log.covered = covered
            await asyncio.sleep(_REST_PER_SNAPSHOT * took_s)

    async def _archive(self, archive: Archive) -> None:
        log = self._log
        tip = await asyncio.to_thread(archive.tip)
        head = tip.head if tip else ORIGIN
        if head.sequence == log.fold.sequence and self._purgeable(head) <= self._purged_before:
            return
        log.connection.require()
        if tip and not await log.holds(tip):
            raise GatewayError(
                f"the stream does not hold the archive's last record, {head.sequence}: the folder is another "
                "log's, or the region's gateways do not share it"
            )
        head = await self._catch_up(archive, head)
        if (before := self._purgeable(head)) > self._purged_before:
            await log.connection.jetstream.purge_stream(log.subjects.stream, seq=before)
            self._purged_before = before

    async def _catch_up(self, archive: Archive, head: Head) -> Head:
        through = self._log.fold.sequence
        if head.sequence >= through:
            return head
        waiting: list[Entry] = []
        size = 0
        async with contextlib.aclosing(self._log.read_after(head.sequence)) as batches:
            async for entries in batches:
                waiting += entries
                size += sum(len(entry.data) for entry in entries)
                if waiting and (size >= _MAX_APPENDED_BYTES or waiting[-1].sequence >= through):
                    head = await asyncio.to_thread(archive.append, head, waiting)
                    waiting, size = [], 0
                if head.sequence >= through:
                    break
        return head

    def _purgeable(self, archived: Head) -> int:
        """The first sequence to keep. The last decision is the fence, so it stays."""
        log = self._log
        kept = min(archived.sequence, log.covered.sequence - log.retention.snapshot_every, log.fold.fence)
        return kept if kept > 1 else 0  # to NATS, zero would mean everything


async def _repeat(what: str, step: Callable[[], Awaitable[None]]) -> None:
    while True:
        await asyncio.sleep(_EVERY_S)
        try:
            await step()
        except UnavailableError:
            continue  # the connection has said so
        except (GatewayError, *ARCHIVE_ERRORS, *TRANSIENT_ERRORS) as error:
            _logger.warning("cannot %s, so the stream is not purged: %s", what, error)
            await asyncio.sleep(_AFTER_FAILURE_S)
