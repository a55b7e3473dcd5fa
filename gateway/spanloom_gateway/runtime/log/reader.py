"""Reads the log in order and without gaps: from the stream, and from the archive for what was purged.

nats-py's ordered consumer drops messages under load and is slow to resume, so this pulls from an ephemeral
consumer, and replaces it on any error.
"""

import asyncio
import contextlib
import logging
from bisect import bisect_right
from collections.abc import AsyncGenerator

import msgspec
from nats.aio.msg import Msg
from nats.js.api import AckPolicy, ConsumerConfig, DeliverPolicy
from nats.js.errors import NotFoundError

from spanloom_gateway.fold.archive import ARCHIVE_ERRORS, Archive
from spanloom_gateway.runtime.log.connection import RETRY_AFTER_S, TRANSIENT_ERRORS, Connection
from spanloom_gateway.runtime.process.errors import GatewayError
from spanloom_schemas.log.records import Entry

# One pull is outstanding at a time, so these bound what a reader holds, however slow its caller is.
_MAX_ENTRIES = 512
_MAX_BYTES = 4 * 1024 * 1024
_PULL_S = 10
_HEARTBEAT_S = 0.5
_STALLED_AFTER_S = 3 * _HEARTBEAT_S
_CONSUMER_IDLE_S = 5  # then the server deletes a consumer that nobody pulls from
_PULL = msgspec.json.encode(
    {
        "batch": _MAX_ENTRIES,
        "max_bytes": _MAX_BYTES,
        "expires": int(_PULL_S * 1e9),
        "idle_heartbeat": int(_HEARTBEAT_S * 1e9),
    }
)

_logger = logging.getLogger(__name__)


class _ConsumerLostError(Exception):
    """The consumer lost a message or failed, and must be replaced. The stream is intact."""


async def follow_stream(connection: Connection, stream: str, after: int) -> AsyncGenerator[list[Entry], None]:
    """Yields the stream's entries after a sequence, for ever. A batch is empty after an idle spell.

    Gaps in the stream itself are passed on, for the caller to fill or refuse.
    """
    last: Entry | None = None
    while True:
        await connection.wait_until_up()
        try:
            if last:
                await _check_still_stored(connection, stream, last)
            async with contextlib.aclosing(_consume(connection, stream, after)) as batches:
                async for entries in batches:
                    if entries:
                        last, after = entries[-1], entries[-1].sequence
                    yield entries
        except NotFoundError:
            raise GatewayError(_rewound_message(stream, after)) from None
        except (_ConsumerLostError, *TRANSIENT_ERRORS) as error:
            _logger.debug("reading again after record %d: %r", after, error)
            await asyncio.sleep(RETRY_AFTER_S)
            yield []


async def _check_still_stored(connection: Connection, stream: str, entry: Entry) -> None:
    """Raises GatewayError if the stream's copy of `entry` changed, as when a server lost its store."""
    stored = await read_entry(connection, stream, entry.sequence)
    if stored is None:
        state = (await connection.jetstream.stream_info(stream)).state
        if state.messages and state.first_seq > entry.sequence:
            return  # purged, so only the hash chain can check what follows
    if stored != entry:
        raise GatewayError(_rewound_message(stream, entry.sequence))


async def read_entry(connection: Connection, stream: str, sequence: int) -> Entry | None:
    try:
        stored = await connection.jetstream.get_msg(stream, sequence)
    except NotFoundError:
        return None
    return Entry(sequence, stored.subject or "", stored.data or b"")


def _rewound_message(stream: str, sequence: int) -> str:
    return (
        f"stream {stream} no longer holds record {sequence} as it was read: it was deleted, purged or "
        "replaced. Restore the NATS server's store, or run `spanloom restore`, then start the gateway again"
    )


async def _consume(connection: Connection, stream: str, after: int) -> AsyncGenerator[list[Entry], None]:
    consumer = await connection.jetstream.add_consumer(
        stream,
        ConsumerConfig(
            deliver_policy=DeliverPolicy.BY_START_SEQUENCE,
            opt_start_seq=after + 1,
            ack_policy=AckPolicy.NONE,
            inactive_threshold=_CONSUMER_IDLE_S,
            mem_storage=True,
            num_replicas=1,
        ),
    )
    arrived: asyncio.Queue[Msg] = asyncio.Queue()  # holds one pull at most
    inbox = await connection.client.subscribe(connection.client.new_inbox(), cb=arrived.put)
    cursor = _Cursor(after)
    try:
        while True:
            if not cursor.remaining:
                cursor.remaining = _MAX_ENTRIES
                pull = f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{consumer.name}"
                await connection.client.publish(pull, _PULL, reply=inbox.subject)
            async with asyncio.timeout(_STALLED_AFTER_S):
                messages = [await arrived.get()]
            messages += (arrived.get_nowait() for _ in range(arrived.qsize()))
            entries = [entry for message in messages if (entry := cursor.take(message))]
            if entries or not cursor.remaining:
                yield entries
    finally:
        with contextlib.suppress(*TRANSIENT_ERRORS):
            await inbox.unsubscribe()


class _Cursor:
    """Counts one consumer's deliveries, to tell a message lost in transit from a gap in the stream."""

    def __init__(self, after: int) -> None:
        self.remaining = 0  # messages left in the outstanding pull
        self._sequence = after
        self._delivered = 0

    def take(self, message: Msg) -> Entry | None:
        if not message.reply:
            self._handle_status(message.headers or {})
            return None
        numbers = message.metadata.sequence
        self._delivered += 1
        if numbers.consumer != self._delivered or numbers.stream <= self._sequence:
            raise _ConsumerLostError(f"delivery {self._delivered} went missing")
        self._sequence = numbers.stream
        self.remaining -= 1
        return Entry(numbers.stream, message.subject, message.data)

    def _handle_status(self, headers: dict[str, str]) -> None:
        status, description = headers.get("Status"), headers.get("Description", "")
        if int(headers.get("Nats-Last-Consumer", self._delivered)) != self._delivered:
            raise _ConsumerLostError("the last delivery went missing")
        if status == "408" or "MaxBytes" in description or "Batch Completed" in description:
            self.remaining = 0
        elif status != "100":
            raise _ConsumerLostError(f"{status} {description}")


async def follow_log(
    connection: Connection, stream: str, archive: Archive | None, after: int
) -> AsyncGenerator[list[Entry], None]:
    """Like `follow_stream`, but fills gaps from the archive. Raises GatewayError if it cannot."""
    async with contextlib.aclosing(follow_stream(connection, stream, after)) as batches:
        async for entries in batches:
            contiguous = _after_last_gap(entries)
            if contiguous and (through := contiguous[0].sequence - 1) > after:
                async with contextlib.aclosing(_read_archive(archive, after, through)) as purged:
                    async for earlier in purged:
                        yield earlier
            if contiguous:
                after = contiguous[-1].sequence
            yield contiguous


def _after_last_gap(entries: list[Entry]) -> list[Entry]:
    """Returns the entries after the batch's last gap. A purge can overtake a reader within a batch."""
    first = len(entries) - 1
    while first > 0 and entries[first - 1].sequence == entries[first].sequence - 1:
        first -= 1
    return entries[first:]


async def _read_archive(
    archive: Archive | None, after: int, through: int
) -> AsyncGenerator[list[Entry], None]:
    while after < through:
        try:
            found = await asyncio.to_thread(_entries_in_next_file, archive, after, through) if archive else []
        except ARCHIVE_ERRORS as error:
            raise GatewayError(
                f"record {after + 1} is purged, and the archive cannot be read: {error}"
            ) from None
        if not found:
            raise GatewayError(
                f"record {after + 1} is missing: it is no longer in the stream, and this gateway has no "
                "archive that holds it. Start the gateway again, and it begins from the snapshot"
            )
        for at in range(0, len(found), _MAX_ENTRIES):
            yield found[at : at + _MAX_ENTRIES]
            await asyncio.sleep(0)
        after = found[-1].sequence


def _entries_in_next_file(archive: Archive, after: int, through: int) -> list[Entry]:
    """Returns the entries in (`after`, `through`] from the file that holds the first of them."""
    starts = archive.starts()
    at = bisect_right(starts, after + 1)
    lines = archive.lines(starts[at - 1]) if at else []
    return [line.entry for line in lines if after < line.sequence <= through]
