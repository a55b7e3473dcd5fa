"""A bounded wait that treats a timeout as normal."""

import asyncio
import contextlib
from collections.abc import Awaitable


async def wait_up_to(timeout_s: float | None, wait: Awaitable[object]) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await wait
