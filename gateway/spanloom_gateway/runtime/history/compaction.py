"""Compacts the log: takes snapshots, archives entries, and purges from the stream what both cover."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from spanloom_gateway.fold.archive import ARCHIVE_ERRORS
from spanloom_gateway.fold.fold import Fold, encode_snapshot
from spanloom_gateway.runtime.history.archiver import Archiver
from spanloom_gateway.runtime.leader.peers import Peers
from spanloom_gateway.runtime.log.connection import TRANSIENT_ERRORS
from spanloom_gateway.runtime.log.live import Log
from spanloom_gateway.runtime.log.snapshot_store import store_snapshot
from spanloom_gateway.runtime.process.errors import GatewayError, UnavailableError
from spanloom_gateway.runtime.process.forks import run_in_fork, yield_the_cores
from spanloom_gateway.runtime.process.tasks import run_until_first_done

_EVERY_S = 1.0
_RETRY_AFTER_FAILURE_S = 15.0
_JOBS_PER_EVENT = 8  # at most this many jobs are saved for each event between snapshots
_REST_PER_SNAPSHOT = 9  # times a snapshot's duration, so that they use a tenth of a core at most

_logger = logging.getLogger(__name__)


class Compactor:
    """A failure loses nothing: the stream only grows until the cause is fixed."""

    def __init__(self, log: Log, peers: Peers) -> None:
        self._log = log
        self._peers = peers
        self._purged_before = 0

    async def archive(self) -> None:
        """Archives the log for ever. Every gateway that has an archive runs this."""
        if archive := self._log.archive:
            archiver = Archiver(self._log, archive, self._peers)
            await archiver.listen()
            await _repeat(f"archive to {archive.folder}", archiver.catch_up)
        await asyncio.Event().wait()

    async def run(self) -> None:
        """Takes snapshots and purges, for one term of leadership."""
        await run_until_first_done(
            _repeat("take a snapshot", self._take_snapshot), _repeat("purge", self._purge)
        )

    async def _take_snapshot(self) -> None:
        log, fold = self._log, self._log.fold
        if self._is_snapshot_due():
            await log.wait_until_whole()
            log.connection.require()
            position, began_s = log.position(), time.monotonic()
            data = await run_in_fork(lambda: _encode_in_background(fold))
            took_s = time.monotonic() - began_s
            await store_snapshot(log.connection, log.subjects, data)
            log.last_snapshot = position
            await asyncio.sleep(_REST_PER_SNAPSHOT * took_s)

    def _is_snapshot_due(self) -> bool:
        log, jobs = self._log, self._log.fold.state.jobs
        if log.reserve.is_released:  # the store is full, and a snapshot lets what is archived be purged
            return self._archived_by_all() > log.last_snapshot.sequence
        # A snapshot's cost grows with the jobs, so a long queue makes snapshots rarer.
        interval = max(log.retention.snapshot_every, (len(jobs) - len(jobs.finished)) // _JOBS_PER_EVENT)
        return log.fold.events - log.last_snapshot.events >= interval

    async def _purge(self) -> None:
        log = self._log
        await self._peers.wait_until_all_heard()
        kept_for_readers = 0 if log.reserve.is_released else log.retention.snapshot_every
        before = min(self._archived_by_all(), log.last_snapshot.sequence - kept_for_readers, log.fold.fence)
        if before > max(self._purged_before, 1):  # to NATS, zero would mean everything
            log.connection.require()
            await log.connection.jetstream.purge_stream(log.subjects.stream, seq=before)
            self._purged_before = before

    def _archived_by_all(self) -> int:
        return min(beacon.archived for beacon in (self._peers.own_beacon(), *self._peers.others()))


def _encode_in_background(fold: Fold) -> bytes:
    yield_the_cores()
    return encode_snapshot(fold.save())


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
