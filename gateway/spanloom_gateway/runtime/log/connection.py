"""The gateway's one connection to NATS, which reconnects for ever."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

import nats.errors
from nats.aio.client import Client

from spanloom_gateway.runtime.process.errors import GatewayError, UnavailableError

REQUEST_TIMEOUT_S = 2.0
RETRY_AFTER_S = 0.1
# What a call may raise while a server restarts, or a stream elects its leader.
TRANSIENT_ERRORS = (nats.errors.Error, TimeoutError, OSError)

_FIRST_CONNECT_S = 10.0
_PING_EVERY_S = 5

_logger = logging.getLogger(__name__)


class Connection:
    def __init__(self) -> None:
        self.client = Client()
        self.jetstream = self.client.jetstream(timeout=REQUEST_TIMEOUT_S)
        self.on_reconnect: list[Callable[[], None]] = []
        self._changed = asyncio.Event()
        self._last_error: Exception | None = None

    async def open(self, url: str) -> None:
        address = url.rpartition("@")[2]  # what comes before is a password
        try:
            async with asyncio.timeout(_FIRST_CONNECT_S):
                await self.client.connect(
                    url,
                    name="spanloom-gateway",
                    max_reconnect_attempts=-1,
                    reconnect_time_wait=RETRY_AFTER_S,  # type: ignore[arg-type]
                    ping_interval=_PING_EVERY_S,
                    error_cb=self._note_error,
                    disconnected_cb=self._note_disconnect,
                    reconnected_cb=self._note_reconnect,
                    closed_cb=self._note_close,
                )
        except TRANSIENT_ERRORS as error:
            raise GatewayError(f"cannot connect to NATS at {address}: {self._last_error or error}") from None

    async def close(self) -> None:
        with contextlib.suppress(*TRANSIENT_ERRORS):
            await asyncio.wait_for(self.client.close(), REQUEST_TIMEOUT_S)

    def require(self) -> None:
        if not self.client.is_connected:
            raise UnavailableError("the gateway cannot reach NATS; try again shortly")

    async def wait_until_up(self) -> None:
        while not self.client.is_connected:
            # After most errors that a server reports, nats-py closes for good.
            if self.client.is_closed:
                raise GatewayError(f"NATS closed the connection: {self.client.last_error}")
            self._changed.clear()
            await self._changed.wait()

    async def answers(self) -> bool:
        """A round trip. If it succeeds, everything that the server sent earlier has arrived."""
        try:
            await self.jetstream.account_info()
        except TRANSIENT_ERRORS:
            return False
        return True

    async def _note_error(self, error: Exception) -> None:
        self._last_error = error
        if self.client.is_connected:  # else it is one more failed try to reconnect
            _logger.warning("NATS: %s", error)

    async def _note_disconnect(self) -> None:
        if not self.client.is_closed:
            _logger.warning("lost the connection to NATS; jobs run on, and changes wait")

    async def _note_reconnect(self) -> None:
        _logger.info("reconnected to NATS")
        self._changed.set()
        for callback in self.on_reconnect:
            callback()

    async def _note_close(self) -> None:
        self._changed.set()
