"""Reserves loopback ports for rendezvous and serving, and probes replicas for readiness."""

import asyncio
import contextlib
import socket
from collections import defaultdict
from collections.abc import Callable
from http import HTTPStatus

import aiohttp

from spanloom_edge.runtime.checkpoints import LOOPBACK
from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.log.observations import Endpoint
from spanloom_schemas.spec.job import Readiness


class Ports:
    """The reserved ports. Each stays bound until its gang starts, and reserved until its gang ends."""

    def __init__(self) -> None:
        self._holders: dict[int, AttemptId] = {}
        self._bound: defaultdict[AttemptId, list[socket.socket]] = defaultdict(list)

    def reserve(self, attempt: AttemptId) -> int:
        """Reserves a free port for the attempt. Raises OSError if there is none."""
        # The kernel cannot know of a gang that has yet to bind its port. A probe that lands on such a port
        # stays open meanwhile, so each is met at most once.
        with contextlib.ExitStack() as probes:
            while True:
                probe = probes.enter_context(socket.socket())
                probe.bind((LOOPBACK, 0))
                port: int = probe.getsockname()[1]
                if port not in self._holders:
                    self._bound[attempt].append(probe.dup())
                    self._holders[port] = attempt
                    return port

    def hand_over(self, attempt: AttemptId) -> None:
        for bound in self._bound.pop(attempt, ()):
            bound.close()

    def release(self, attempt: AttemptId) -> None:
        self.hand_over(attempt)
        self._holders = {port: holder for port, holder in self._holders.items() if holder != attempt}


# A scale-up is waiting, so the first probes come quickly and back off to the period.
_FIRST_PAUSE_S, _BACKOFF = 0.05, 1.3


async def probe_readiness(
    endpoint: Endpoint, check: Readiness, report: Callable[[Endpoint | None], None]
) -> None:
    """Probes a replica as a kubelet would, until cancelled. It reports nothing before the first success."""
    assert check.port is not None
    pause_s, failures = _FIRST_PAUSE_S, check.failures
    while True:
        await asyncio.sleep(min(pause_s, check.period_s))
        if await _passes(endpoint.address, endpoint.ports[check.port], check):
            pause_s, failures = check.period_s, 0
            report(endpoint)
        else:
            pause_s, failures = min(pause_s * _BACKOFF, check.period_s), failures + 1
            if failures == check.failures:
                report(None)


async def _passes(address: str, port: int, check: Readiness) -> bool:
    try:
        async with asyncio.timeout(check.timeout_s):
            if check.path is None:
                transport, _ = await asyncio.get_running_loop().create_connection(
                    asyncio.Protocol, address, port
                )
                transport.close()
                return True
            url = f"http://{address}:{port}{check.path}"
            async with aiohttp.request("GET", url, allow_redirects=False) as reply:
                return HTTPStatus.OK <= reply.status < HTTPStatus.BAD_REQUEST
    except (OSError, aiohttp.ClientError):
        return False
