"""Appends records of decisions to the log, fenced so that only one gateway can.

Each write names the sequence of the last record of decisions, and the server refuses it if another has come
since. That is the fence, and it also makes a write safe to resend.
"""

import asyncio
import contextlib
import logging
import math
import os
import secrets
import socket
import time
from collections.abc import Callable

from nats.js.api import Header
from nats.js.errors import APIError, NotFoundError

from spanloom_gateway.runtime.log.connection import RETRY_AFTER_S, TRANSIENT_ERRORS
from spanloom_gateway.runtime.log.live import Log
from spanloom_gateway.runtime.log.reserve import is_out_of_room
from spanloom_gateway.runtime.process.errors import DeposedError, GatewayError
from spanloom_schemas.log.decisions import Decision, LogOpened, WriterStarted
from spanloom_schemas.log.packing import FORMAT_VERSION, MAX_MESSAGE_BYTES
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.log.records import Body, Record, encode_record, make_record
from spanloom_schemas.values import TraceContext

_FIRST_INCARNATION = 1
_CONFIRMED_FOR_S = 0.5  # well under the time that a follower waits for a leader that hangs
_RESEND_AFTER_S = 1.0
_STALLED_AFTER_S = 5.0
_CONFLICT_CODES = (10071, 10164)

_logger = logging.getLogger(__name__)

FirstDecisions = Callable[[float], list[Decision]]  # given the time, returns a term's opening events


class Writer:
    """Writes one record at a time. With two in flight, a deposed writer's second would be accepted."""

    def __init__(self, log: Log) -> None:
        self.name = f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(4)}"
        self._log = log
        self._epoch = 0
        self._has_won = False  # whether this writer took the fence for `_epoch`
        self._fence = 0  # the sequence of this writer's last record
        self._confirmed_s = -math.inf
        self._sent_s = math.inf  # when the record in flight was first sent
        self._send_error: Exception | None = None  # of that record's last send

    @property
    def leads(self) -> bool:
        """Whether this writer is the leader, according to the applied log."""
        return self._has_won and self._log.fold.epoch == self._epoch

    @property
    def is_confirmed(self) -> bool:
        """Whether the stream has recently shown that this writer leads."""
        return self.leads and time.monotonic() <= self._confirmed_s + _CONFIRMED_FOR_S

    def trouble(self) -> Reason | None:
        """Returns why nothing can be written, if a write or a leader's confirmation is overdue."""
        waited_s = time.monotonic() - min(self._sent_s, self._confirmed_s if self.leads else math.inf)
        if waited_s < _STALLED_AFTER_S:
            return None
        if self._send_error and is_out_of_room(self._send_error):
            cause = "NATS's store is full, and the room reserved for cancelling is used up. Give it more room"
        else:
            cause = "check that NATS has a majority of its servers, and lets the gateway write"
        return Reason("cannot_write", f"the log has confirmed nothing for {waited_s:.0f} s: {cause}")

    async def take_fence(self, epoch: int, first_decisions: FirstDecisions) -> bool:
        """Writes the first record of `epoch`, deposing its predecessor. Returns False if beaten to it."""
        await self._log.wait_until_whole()
        fold, now_s = self._log.fold, time.time()
        if epoch != fold.epoch + 1:
            return False
        events: list[Decision] = [WriterStarted(now_s, self.name), *first_decisions(now_s)]
        if not fold.state.log.id:
            events.insert(0, LogOpened(now_s, secrets.token_hex(16), _FIRST_INCARNATION, FORMAT_VERSION))
        self._epoch, self._fence, self._has_won = epoch, fold.fence, False
        if not self.fits(events):
            raise GatewayError("the region's configuration is too large for one record of the log")
        self._has_won = await self._write(self._record(events, {}))
        return self._has_won

    def check_fence(self) -> None:
        if self._log.fold.fence != self._fence:
            raise DeposedError

    async def confirm(self) -> None:
        """Waits until the stream has recently shown that this writer leads. Raises DeposedError.

        Call it before any action that the fence does not guard. After a pause, the applied log may not yet
        show a new leader.
        """
        while self.leads and not self.is_confirmed:
            await self._log.connection.wait_until_up()
            asked_s = time.monotonic()
            if (last := await self._last_stored()) is None:
                await asyncio.sleep(RETRY_AFTER_S)
            else:
                await self._log.wait_for_sequence(last)
                self._confirmed_s = max(self._confirmed_s, asked_s)
        if not self.leads:
            raise DeposedError

    async def wait_for_rival(self) -> None:
        """Returns once the stream holds another's record, applied or not. No write may be in flight."""
        while True:
            await asyncio.sleep(_CONFIRMED_FOR_S)
            await self._log.connection.wait_until_up()
            if (await self._last_stored() or 0) > self._fence:
                return

    def fits(self, events: list[Decision]) -> bool:
        return len(encode_record(self._record(events, {}))) <= MAX_MESSAGE_BYTES

    async def append(self, events: list[Decision], traces: dict[str, TraceContext]) -> None:
        """Writes events decided on the current state, and waits until they apply. Raises DeposedError."""
        await self._write(self._record(events, traces))
        self.check_fence()

    def _record(self, events: list[Decision], traces: dict[str, TraceContext]) -> Record:
        fold = self._log.fold
        incarnation = fold.state.log.incarnation or _FIRST_INCARNATION
        body = Body(fold.state.log.format, incarnation, self._epoch, fold.sequence, events, traces)
        return make_record(body, fold.chain.head.hash)

    async def _write(self, record: Record) -> bool:
        """Sends the record until the fence moves, and returns whether this record moved it.

        Only the log can tell: a timeout may hide a stored write, and a conflict may be with our own.
        """
        fold, data, sent_s = self._log.fold, encode_record(record), time.monotonic()
        self._sent_s = sent_s
        try:
            while fold.fence == self._fence:
                await self._send(data)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_RESEND_AFTER_S):
                        await self._log.wait_until(lambda: fold.fence != self._fence)
        finally:
            self._sent_s, self._send_error = math.inf, None
        if fold.fence_hash != record.hash:
            return False
        self._fence, self._confirmed_s = fold.fence, max(self._confirmed_s, sent_s)
        return True

    async def _send(self, data: bytes) -> None:
        connection = self._log.connection
        await connection.wait_until_up()
        headers = {Header.EXPECTED_LAST_SUBJECT_SEQUENCE.value: str(self._fence)}
        try:
            await connection.jetstream.publish(self._log.subjects.decisions, data, headers=headers)
        except TRANSIENT_ERRORS as error:
            self._send_error = error
            if is_out_of_room(error):
                await self._log.reserve.release()
            elif isinstance(error, APIError) and error.err_code in _CONFLICT_CODES:
                await self._check_fence_is_stored()
            else:
                _logger.warning("a write is unconfirmed (%s); if this lasts, check NATS's permissions", error)

    async def _check_fence_is_stored(self) -> None:
        """Raises GatewayError if the fence was purged, since no record would then explain a conflict."""
        if (last := await self._last_stored()) is not None and last < self._fence:
            raise GatewayError(
                f"stream {self._log.subjects.stream} no longer holds record {self._fence}: it was purged or "
                "replaced. Restore the NATS server's store, or run `spanloom restore`"
            )

    async def _last_stored(self) -> int | None:
        """Returns the sequence of the stream's last record of decisions, or None if NATS is silent."""
        subjects = self._log.subjects
        try:
            last = await self._log.connection.jetstream.get_last_msg(subjects.stream, subjects.decisions)
        except NotFoundError:
            return 0
        except TRANSIENT_ERRORS:
            return None
        return last.seq or 0
