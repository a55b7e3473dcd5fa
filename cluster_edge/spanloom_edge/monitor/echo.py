"""Measures latency and loss between two edges with a UDP echo."""

import asyncio
import contextlib
import secrets
import time
from typing import Any

from spanloom_edge.monitor.fetch import ReadError
from spanloom_edge.monitor.sources import SourceStats
from spanloom_schemas.spec.telemetry import host_and_port

# A reply differs from a request, so that two edges cannot be set echoing each other.
_PING, _PONG = b"spanloom?", b"spanloom!"
_NONCE_BYTES = 16
_DATAGRAMS = 10
_REPLY_TIMEOUT_S = 1


class _Responder(asyncio.DatagramProtocol):
    transport: asyncio.DatagramTransport

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def datagram_received(self, data: bytes, address: tuple[str | Any, int]) -> None:
        if data.startswith(_PING) and len(data) == len(_PING) + _NONCE_BYTES:
            self.transport.sendto(_PONG + data.removeprefix(_PING), address)


class _Prober(asyncio.DatagramProtocol):
    def __init__(self) -> None:
        self.expected = b""
        self.answered = asyncio.Event()

    def datagram_received(self, data: bytes, _: object) -> None:
        if data == self.expected:
            self.answered.set()


async def serve(address: str, stats: SourceStats, retry_s: float) -> None:
    """Echoes probes until cancelled. If the port is taken it retries, since that should stop no job."""
    transport = None
    while transport is None:
        with stats.count_read():
            transport = await _listen(address)
        if transport is None:
            await asyncio.sleep(retry_s)
    with contextlib.closing(transport):
        await asyncio.Event().wait()


async def _listen(address: str) -> asyncio.DatagramTransport:
    loop = asyncio.get_running_loop()
    try:
        return (await loop.create_datagram_endpoint(_Responder, local_addr=host_and_port(address)))[0]
    except (OSError, UnicodeError) as error:
        raise ReadError(
            "unreachable", f"cannot listen on {address}, the `probe_listen` address: {error}"
        ) from None


async def probe(address: str, timeout_s: float) -> dict[str, float]:
    """Returns the latency and loss to a peer. Latency is half of the fastest round trip."""
    loop = asyncio.get_running_loop()
    try:
        async with asyncio.timeout(timeout_s):
            transport, prober = await loop.create_datagram_endpoint(
                _Prober, remote_addr=host_and_port(address)
            )
    except (OSError, UnicodeError) as error:
        raise ReadError("unreachable", f"cannot reach {address}: {error}") from None
    trips_s = []
    with contextlib.closing(transport):
        for _ in range(_DATAGRAMS):
            nonce = secrets.token_bytes(_NONCE_BYTES)
            prober.expected = _PONG + nonce
            prober.answered.clear()
            sent_s = time.perf_counter()
            transport.sendto(_PING + nonce)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(_REPLY_TIMEOUT_S, timeout_s / _DATAGRAMS)):
                    await prober.answered.wait()
                trips_s.append(time.perf_counter() - sent_s)
    if not trips_s:
        raise ReadError("unreachable", f"no answer from {address}; check the peer's `probe_listen`")
    return {"latency_us": min(trips_s) / 2 * 1e6, "loss": 1 - len(trips_s) / _DATAGRAMS}
