"""The probe between two edges: a few small UDP datagrams, sent back as they came."""

import asyncio
import contextlib
import secrets
import time
from typing import Any

from spanloom_edge.monitor.fetch import ReadError
from spanloom_edge.monitor.tally import Tally
from spanloom_schemas.spec.telemetry import host_and_port

# An answer differs from a question, so that two edges cannot be set echoing each other.
_QUESTION, _ANSWER = b"spanloom?", b"spanloom!"
_NONCE_BYTES = 16
_DATAGRAMS = 10
_PATIENCE_S = 1


class _Responder(asyncio.DatagramProtocol):
    transport: asyncio.DatagramTransport

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def datagram_received(self, data: bytes, address: tuple[str | Any, int]) -> None:
        if data.startswith(_QUESTION) and len(data) == len(_QUESTION) + _NONCE_BYTES:
            self.transport.sendto(_ANSWER + data.removeprefix(_QUESTION), address)


class _Asker(asyncio.DatagramProtocol):
    def __init__(self) -> None:
        self.expected = b""
        self.answered = asyncio.Event()

    def datagram_received(self, data: bytes, _: object) -> None:
        if data == self.expected:
            self.answered.set()


async def answer(address: str, tally: Tally, retry_s: float) -> None:
    """Runs until cancelled. A port that is taken is tried again, since no job should stop for that."""
    transport = None
    while transport is None:
        with tally.reading():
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
        raise ReadError("unreachable", f"cannot listen on {address}: {error}") from None


async def probe(address: str, timeout_s: float) -> dict[str, float]:
    """Latency is half of the quickest round trip, since the slower ones waited for a busy edge."""
    loop = asyncio.get_running_loop()
    try:
        async with asyncio.timeout(timeout_s):
            transport, asker = await loop.create_datagram_endpoint(_Asker, remote_addr=host_and_port(address))
    except (OSError, UnicodeError) as error:
        raise ReadError("unreachable", f"cannot reach {address}: {error}") from None
    trips_s = []
    with contextlib.closing(transport):
        for _ in range(_DATAGRAMS):
            nonce = secrets.token_bytes(_NONCE_BYTES)
            asker.expected = _ANSWER + nonce
            asker.answered.clear()
            sent_s = time.perf_counter()
            transport.sendto(_QUESTION + nonce)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(_PATIENCE_S, timeout_s / _DATAGRAMS)):
                    await asker.answered.wait()
                trips_s.append(time.perf_counter() - sent_s)
    if not trips_s:
        raise ReadError("unreachable", f"no answer from {address}; check the peer's `probe_listen`")
    return {"latency_us": min(trips_s) / 2 * 1e6, "loss": 1 - len(trips_s) / _DATAGRAMS}
