"""Asks a local replica whether it can take requests, as a kubelet's probe would."""

import asyncio
from collections.abc import Callable
from http import HTTPStatus

import aiohttp

from spanloom_schemas.log.observations import Endpoint
from spanloom_schemas.spec.job import Readiness

# A surge is waiting, so the first checks come quickly and slow down to the period.
_FIRST_PAUSE_S, _SLOWING = 0.05, 1.3


async def watch(endpoint: Endpoint, check: Readiness, report: Callable[[Endpoint | None], None]) -> None:
    """Runs until cancelled. It reports nothing until the first pass."""
    assert check.port is not None
    pause_s, failures = _FIRST_PAUSE_S, check.failures
    while True:
        await asyncio.sleep(min(pause_s, check.period_s))
        if await _passes(endpoint.address, endpoint.ports[check.port], check):
            pause_s, failures = check.period_s, 0
            report(endpoint)
        else:
            pause_s, failures = min(pause_s * _SLOWING, check.period_s), failures + 1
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
