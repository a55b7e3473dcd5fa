"""The gateway's one connection to NATS, which reconnects without limit."""

import asyncio
import contextlib
import logging
import ssl
from collections.abc import Callable

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg

from spanloom_gateway.runtime.process.errors import GatewayError, UnavailableError

REQUEST_TIMEOUT_S = 2.0
RETRY_AFTER_S = 0.1
# What a call may raise while a server restarts, or a stream elects its leader.
TRANSIENT_ERRORS = (nats.errors.Error, TimeoutError, OSError)

_CONNECT_TIMEOUT_S = 10.0
_PING_EVERY_S = 5
_NO_RESPONDER_RETRIES = 10

_logger = logging.getLogger(__name__)


class Connection:
    def __init__(self) -> None:
        self.client = Client()
        self.jetstream = self.client.jetstream(timeout=REQUEST_TIMEOUT_S)
        self.on_reconnect: list[Callable[[], None]] = []
        self._changed = asyncio.Event()

    async def open(self, url: str, *, waits: bool = False) -> None:
        """Connects, or raises GatewayError. If it `waits`, only a server that refuses it is an error."""
        address = url.rpartition("@")[2]  # what comes before is a password
        deadline, cause, is_open = asyncio.timeout(_CONNECT_TIMEOUT_S), "", False
        logged: set[type[Exception]] = set()

        async def on_error(error: Exception) -> None:
            nonlocal cause
            if self.client.is_connected:  # else it is only a failed attempt to connect
                _logger.warning("NATS: %s", error)
            cause = str(error) or "it does not answer"
            if waits and not is_open and _is_unreachable(error) and not deadline.expired():
                deadline.reschedule(asyncio.get_running_loop().time() + _CONNECT_TIMEOUT_S)
                if type(error) not in logged:
                    logged.add(type(error))
                    _logger.warning("waiting for NATS at %s: %s", address, cause)

        try:
            async with deadline:
                await self.client.connect(
                    url,
                    name="spanloom-gateway",
                    max_reconnect_attempts=-1,
                    reconnect_time_wait=RETRY_AFTER_S,  # type: ignore[arg-type]
                    ping_interval=_PING_EVERY_S,
                    error_cb=on_error,
                    disconnected_cb=self._on_disconnect,
                    reconnected_cb=self._on_reconnected,
                    closed_cb=self._on_close,
                )
        except TRANSIENT_ERRORS as error:
            raise GatewayError(f"cannot connect to NATS at {address}: {cause or error}") from None
        is_open = True

    async def close(self) -> None:
        with contextlib.suppress(*TRANSIENT_ERRORS):
            await asyncio.wait_for(self.client.close(), REQUEST_TIMEOUT_S)

    def require(self) -> None:
        """Raises UnavailableError if the connection is down."""
        if not self.client.is_connected:
            raise UnavailableError("the gateway cannot reach NATS; try again shortly")

    async def wait_until_up(self) -> None:
        while not self.client.is_connected:
            # After most errors that a server reports, nats-py closes for good.
            if self.client.is_closed:
                raise GatewayError(f"NATS closed the connection: {self.client.last_error}")
            self._changed.clear()
            await self._changed.wait()

    async def request(self, subject: str, data: bytes, timeout_s: float) -> Msg:
        """Sends a request, retrying briefly while nobody subscribes: the peer may be reconnecting."""
        for _ in range(_NO_RESPONDER_RETRIES):
            with contextlib.suppress(nats.errors.NoRespondersError):
                return await self.client.request(subject, data, timeout_s)
            await asyncio.sleep(RETRY_AFTER_S)
        return await self.client.request(subject, data, timeout_s)

    async def round_trip(self) -> bool:
        """Returns whether the server answers. If so, all that either side sent earlier has arrived."""
        try:
            await self.jetstream.account_info()
        except TRANSIENT_ERRORS:
            return False
        return True

    async def _on_disconnect(self) -> None:
        if not self.client.is_closed:
            _logger.warning("lost the connection to NATS; jobs run on, and changes wait")

    async def _on_reconnected(self) -> None:
        _logger.info("reconnected to NATS")
        self._changed.set()
        for callback in self.on_reconnect:
            callback()

    async def _on_close(self) -> None:
        self._changed.set()


def _is_unreachable(error: Exception) -> bool:
    """A proxy with no server behind it accepts the connection, and then closes it."""
    is_silent = isinstance(error, OSError) and not isinstance(error, ssl.SSLError)
    return is_silent or "empty response" in str(error)
