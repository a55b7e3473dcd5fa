"""Keeps this gateway's archive whole: from the stream, and from other gateways for what has been purged.

Every gateway archives, to a folder of its own or to one that they share.
"""

import asyncio
import contextlib
import logging

import msgspec
from nats.aio.msg import Msg

from spanloom_gateway.fold.archive import Archive, ArchiveBusyError
from spanloom_gateway.runtime.leader.peers import Peers
from spanloom_gateway.runtime.log.connection import TRANSIENT_ERRORS
from spanloom_gateway.runtime.log.live import Log
from spanloom_gateway.runtime.process.errors import GatewayError
from spanloom_schemas.log.chain import Head
from spanloom_schemas.log.packing import MAX_MESSAGE_BYTES
from spanloom_schemas.log.records import Entry
from spanloom_schemas.wire.gateways import ArchiveRequest
from spanloom_schemas.wire.subjects import archive_subject

_MAX_APPENDED_BYTES = 4 * 1024 * 1024
_PAGE_TIMEOUT_S = 10.0

_logger = logging.getLogger(__name__)


class Archiver:
    def __init__(self, log: Log, archive: Archive, peers: Peers) -> None:
        self._log = log
        self._archive = archive
        self._peers = peers

    async def listen(self) -> None:
        """Lets the other gateways copy from this archive."""
        subject = archive_subject(self._log.subjects, self._peers.own_beacon().gateway)
        await self._log.connection.client.subscribe(subject, cb=self._send_page)

    async def catch_up(self) -> None:
        """Archives all that is applied, and notes in `Log.archived` how far the archive is known to reach."""
        try:
            await self._catch_up()
        except ArchiveBusyError:
            pass  # a gateway that shares the folder is doing the same
        except Exception:
            self._log.archived = 0
            raise

    async def _catch_up(self) -> None:
        log = self._log
        head = await asyncio.to_thread(self._archive.head)
        if head.sequence == log.archived == log.fold.sequence:
            return
        log.connection.require()
        log.archived = min(log.archived, head.sequence)
        first = (await log.connection.jetstream.stream_info(log.subjects.stream)).state.first_seq
        while first > max(head.sequence, 1):
            head = await self._copy_next_file(head)
        tip = await asyncio.to_thread(self._archive.tip)
        if tip and not await log.contains(tip):
            raise GatewayError(
                f"the stream does not hold the archive's last record, {tip.head.sequence}: the folder is "
                "another log's"
            )
        log.archived = head.sequence
        log.archived = (await self._append_new_entries(head)).sequence

    async def _append_new_entries(self, head: Head) -> Head:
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
                    head = await asyncio.to_thread(self._archive.append, head, pending)
                    pending, size = [], 0
                if head.sequence >= through:
                    break
        return head

    async def _copy_next_file(self, head: Head) -> Head:
        await self._peers.wait_until_all_heard()
        source = max(self._peers.others(), key=lambda peer: peer.archived, default=None)
        if source is None or source.archived <= head.sequence:
            raise GatewayError(
                f"record {head.sequence + 1} is purged, and no live gateway has archived it. Start one that "
                "has, or copy its archive here"
            )
        subject, file = archive_subject(self._log.subjects, source.gateway), b""
        while True:
            request = msgspec.json.encode(ArchiveRequest(head.sequence + 1, len(file)))
            page = (await self._log.connection.request(subject, request, _PAGE_TIMEOUT_S)).data
            file += page
            if len(page) < MAX_MESSAGE_BYTES:
                return await asyncio.to_thread(self._archive.append_file, head, file)

    async def _send_page(self, message: Msg) -> None:
        try:
            request = msgspec.json.decode(message.data, type=ArchiveRequest)
            file = await asyncio.to_thread(self._archive.file_with, request.sequence)
            await message.respond(file[request.offset : request.offset + MAX_MESSAGE_BYTES])
        except (ValueError, *TRANSIENT_ERRORS) as error:
            _logger.warning("cannot send another gateway a part of the archive: %s", error)
