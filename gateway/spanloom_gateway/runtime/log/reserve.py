"""Keeps room in NATS's store, and gives it to the log when that is full, so that jobs can still be stopped.

A client cannot see a server's disk or its limit. So the room is held as real bytes, in a stream of its own,
and a small write to that stream finds a full store even while only the edges have something to record.
"""

import asyncio
import contextlib
import logging
import ssl
from collections.abc import Callable

from msgspec import Struct
from nats.js.api import StorageType, StreamInfo
from nats.js.errors import APIError, NotFoundError

from spanloom_gateway.fold.fold import Fold
from spanloom_gateway.runtime.log.connection import TRANSIENT_ERRORS, Connection
from spanloom_schemas.log.packing import MAX_MESSAGE_BYTES
from spanloom_schemas.wire.subjects import Subjects, reserve_stream, reserve_subject

_CHECK_EVERY_S = 5.0
_BASE_BYTES = 2 * MAX_MESSAGE_BYTES  # the record that finds the store full may take half of this
_BYTES_PER_GANG = 4096  # for the records that cancel, stop and release it
_CHUNK_BYTES = 256 * 1024
_PROBE_BYTES = 4096  # so that it needs a new block of the disk
_OVER_LIMIT_CODES = (10002, 10023, 10047)  # of the account, and two of the server
_DISK_FULL_WORDS = ("no space left", "quota exceeded")

_logger = logging.getLogger(__name__)


class AccountUse(Struct, frozen=True):
    """What the gateway's NATS account stores, over all replicas."""

    used_bytes: int
    limit_bytes: int | None


def is_out_of_room(error: Exception) -> bool:
    return isinstance(error, APIError) and (
        error.err_code in _OVER_LIMIT_CODES
        or any(words in (error.description or "") for words in _DISK_FULL_WORDS)
    )


class Reserve:
    def __init__(self, connection: Connection, subjects: Subjects, fold: Fold) -> None:
        self._connection = connection
        self._subjects = subjects
        self._fold = fold
        self.is_released = False  # from when the store is found full until it has room again
        self.use: AccountUse | None = None  # known only while this gateway leads
        self.on_restored: list[Callable[[], None]] = []

    async def run(self) -> None:
        """Keeps the reserve filled, and watches for a full store, during one term of leadership."""
        try:
            while True:
                await self._connection.wait_until_up()
                try:
                    await self._check()
                except TRANSIENT_ERRORS as error:
                    if self.is_released or is_out_of_room(error):
                        await self.release()
                    elif isinstance(error, APIError):  # the writer reports a server that does not answer
                        _logger.warning("cannot reserve room for when NATS's store is full: %s", error)
                await asyncio.sleep(_CHECK_EVERY_S)
        finally:
            self.use = None

    async def release(self) -> None:
        """Gives the reserve's room to the log. Call it whenever a write is refused for lack of room."""
        if not self.is_released:
            self.is_released = True
            _logger.error("NATS's store is full, so no job is taken or started until it has room")
        with contextlib.suppress(*TRANSIENT_ERRORS):
            await self._delete()

    async def _check(self) -> None:
        jetstream = self._connection.jetstream
        wanted = _BASE_BYTES + _BYTES_PER_GANG * len(self._fold.state.attempts)
        replicas = (await jetstream.stream_info(self._subjects.stream)).config.num_replicas or 1
        # After a release, the reserve's own room proves nothing: as much again must be free.
        proof = 2 * wanted if self.is_released else 0
        if not await self._account_has_room(replicas * (proof + MAX_MESSAGE_BYTES)):
            await self.release()
            return
        if proof:
            try:
                await self._fill(proof, replicas)
            finally:  # a gateway that stopped here would leave the disk too full to start again
                await self._delete()
        await self._fill(wanted, replicas)
        await jetstream.publish(reserve_subject(self._subjects, "probe"), ssl.RAND_bytes(_PROBE_BYTES))
        if proof:
            self.is_released = False
            _logger.info("NATS's store has room again")
            for callback in self.on_restored:
                callback()

    async def _account_has_room(self, size_bytes: int) -> bool:
        """An account refuses a large write while it still takes the probe, so its limit is read instead."""
        account = await self._connection.jetstream.account_info()
        limit = account.limits.max_storage
        self.use = AccountUse(account.storage, limit if limit > 0 else None)
        return limit <= 0 or account.storage + size_bytes <= limit

    async def _fill(self, size_bytes: int, replicas: int) -> None:
        held = (await self._open(replicas)).state.bytes
        for index in range(held // _CHUNK_BYTES, size_bytes // _CHUNK_BYTES + 1):
            # A file system may compress anything else. The kernel makes random bytes far more slowly.
            chunk = ssl.RAND_bytes(_CHUNK_BYTES)
            await self._connection.jetstream.publish(reserve_subject(self._subjects, str(index)), chunk)

    async def _open(self, replicas: int) -> StreamInfo:
        jetstream, name = self._connection.jetstream, reserve_stream(self._subjects)
        try:
            return await jetstream.stream_info(name)
        except NotFoundError:
            return await jetstream.add_stream(
                name=name,
                subjects=[reserve_subject(self._subjects, "*")],
                storage=StorageType.FILE,
                num_replicas=replicas,
                max_msgs_per_subject=1,
            )

    async def _delete(self) -> None:
        """Unlike a purge, this needs no room on the disk."""
        with contextlib.suppress(NotFoundError):
            await self._connection.jetstream.delete_stream(reserve_stream(self._subjects))
