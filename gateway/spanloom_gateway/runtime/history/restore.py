"""Rebuilds a region's stream from its archive.

No entries are copied back. The new stream begins as a purged one would: with one record, which follows the
archive's last and becomes the fence, and a snapshot that covers it.
"""

import time

from msgspec import Struct
from nats.js.api import StreamInfo

from spanloom_gateway.core.commands import OPERATOR
from spanloom_gateway.fold.archive import Archive
from spanloom_gateway.fold.fold import Fold, encode_snapshot
from spanloom_gateway.runtime.log.connection import TRANSIENT_ERRORS, Connection
from spanloom_gateway.runtime.log.reader import read_entry
from spanloom_gateway.runtime.log.snapshot_store import store_snapshot
from spanloom_gateway.runtime.log.stream import check_server, find_stream, stream_config
from spanloom_gateway.runtime.process.errors import GatewayError
from spanloom_schemas.log.chain import Tip
from spanloom_schemas.log.decisions import Decision, LogRestored
from spanloom_schemas.log.records import Body, Entry, encode_record, make_record
from spanloom_schemas.wire.subjects import Subjects


class StreamInTheWayError(GatewayError):
    """The region's stream holds records that a restore might lose."""


class Restored(Struct, frozen=True):
    region: str
    sequence: int  # of the LogRestored record
    incarnation: int
    archived_s: float  # when the archive's last decision was made
    running_jobs: int
    waiting_jobs: int


async def restore(connection: Connection, archive: Archive, fold: Fold, replicas: int) -> Restored:
    """Rebuilds the stream from `fold`, a replay of the whole archive. It is safe to run again."""
    state, subjects = fold.state, Subjects(fold.state.config.name)
    archived_s = state.now_s
    check_server(connection)
    try:
        if found := await find_stream(connection, subjects):
            await _check_disposable(connection, found, archive, subjects)
            await connection.jetstream.delete_stream(subjects.stream)
        entry = _restore_entry(fold, subjects)
        # Waiting edges must not publish before the fence, so their subjects are added last.
        config = stream_config(subjects, replicas)
        await connection.jetstream.add_stream(config.evolve(subjects=[subjects.decisions]))
        # Not the `first_seq` setting, under which nats-server 2.10 empties the stream at its next start.
        await connection.jetstream.purge_stream(subjects.stream, seq=entry.sequence)
        archive.append(fold.chain.head, [entry])
        fold.apply(entry)
        stored = await connection.jetstream.publish(entry.subject, entry.data)
        if stored.seq != entry.sequence:
            raise GatewayError("a gateway wrote to the new stream. Stop every gateway, and restore again")
        await store_snapshot(connection, subjects, encode_snapshot(fold.save()))
        await connection.jetstream.update_stream(config)
    except TRANSIENT_ERRORS as error:
        raise GatewayError(f"cannot rebuild stream {subjects.stream}: {error}. Restore again") from None
    unfinished = [job for job in state.jobs.by_age if job.outcome is None]
    running = sum(job.attempt is not None for job in unfinished)
    return Restored(
        subjects.region, entry.sequence, state.log.incarnation, archived_s, running, len(unfinished) - running
    )


async def _check_disposable(
    connection: Connection, stream: StreamInfo, archive: Archive, subjects: Subjects
) -> None:
    stored, is_half_restored = stream.state, stream.config.subjects == [subjects.decisions]
    if not stored.messages or is_half_restored:
        return
    if not await _is_behind(connection, subjects.stream, stored.last_seq, archive):
        raise StreamInTheWayError(
            f"stream {subjects.stream} exists, and holds records {stored.first_seq} to {stored.last_seq}, "
            "which the archive may lack"
        )


async def _is_behind(connection: Connection, stream: str, last: int, archive: Archive) -> bool:
    """Returns whether the stream is an older copy of the archive's log, so that it has nothing to lose."""
    if last >= archive.head().sequence:
        return False
    entry = await read_entry(connection, stream, last)
    tip = Tip(archive.head_before(last - 1), archive.head_before(last))
    return entry is not None and tip.matches_entry(entry)


def _restore_entry(fold: Fold, subjects: Subjects) -> Entry:
    now_s = time.time()
    # A stale archive cannot know how often the log has been restored since. The time exceeds any count.
    incarnation = max(fold.state.log.incarnation + 1, int(now_s))
    events: list[Decision] = [LogRestored(now_s, OPERATOR, incarnation)]
    body = Body(fold.state.log.format, incarnation, fold.epoch + 1, fold.sequence, events)
    return Entry(
        fold.sequence + 1, subjects.decisions, encode_record(make_record(body, fold.chain.head.hash))
    )
