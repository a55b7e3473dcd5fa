"""Reads the log with no gap: from the stream, and from the archive where the stream has been purged."""

import asyncio
import contextlib
from bisect import bisect_right
from collections.abc import AsyncGenerator

from spanloom_gateway.audit.archive import ARCHIVE_ERRORS, Archive
from spanloom_gateway.runtime.connection import Connection
from spanloom_gateway.runtime.errors import GatewayError
from spanloom_gateway.runtime.reader import follow
from spanloom_schemas.records import Entry

_MAX_ENTRIES = 512  # between two turns of the event loop


async def read_whole(
    connection: Connection, stream: str, archive: Archive | None, after: int
) -> AsyncGenerator[list[Entry], None]:
    """Yields the entries after a sequence, for ever. An empty list means that nothing came for a while."""
    async with contextlib.aclosing(follow(connection, stream, after)) as batches:
        async for entries in batches:
            unbroken = _after_last_gap(entries)
            if unbroken and (through := unbroken[0].sequence - 1) > after:
                async with contextlib.aclosing(_read_archive(archive, after, through)) as purged:
                    async for earlier in purged:
                        yield earlier
            if unbroken:
                after = unbroken[-1].sequence
            yield unbroken


def _after_last_gap(entries: list[Entry]) -> list[Entry]:
    """A purge may overtake a reader in the middle of a batch."""
    first = len(entries) - 1
    while first > 0 and entries[first - 1].sequence == entries[first].sequence - 1:
        first -= 1
    return entries[first:]


async def _read_archive(
    archive: Archive | None, after: int, through: int
) -> AsyncGenerator[list[Entry], None]:
    while after < through:
        try:
            found = await asyncio.to_thread(_next_entries, archive, after, through) if archive else []
        except ARCHIVE_ERRORS as error:
            raise GatewayError(
                f"record {after + 1} is purged, and the archive cannot be read: {error}"
            ) from None
        if not found:
            raise GatewayError(
                f"record {after + 1} is missing: it is no longer in the stream, and this gateway has no "
                "archive that holds it. Give every gateway of the region the same --archive"
            )
        for at in range(0, len(found), _MAX_ENTRIES):
            yield found[at : at + _MAX_ENTRIES]
            await asyncio.sleep(0)
        after = found[-1].sequence


def _next_entries(archive: Archive, after: int, through: int) -> list[Entry]:
    """Those that one file holds."""
    starts = archive.starts()
    at = bisect_right(starts, after + 1)
    lines = archive.lines(starts[at - 1]) if at else []
    return [line.entry for line in lines if after < line.sequence <= through]
