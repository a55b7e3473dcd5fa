"""Two small pieces of asyncio that the runtime's loops share."""

import asyncio
import contextlib
import time
from collections.abc import Coroutine
from typing import Any, TypeVar

_CANCEL_AGAIN_AFTER_S = 0.5

T = TypeVar("T")


async def run_until_first_done(*loops: Coroutine[Any, Any, T]) -> T:
    """Runs the loops until one ends, then stops the rest and gives its result, or its error as it is."""
    tasks = [asyncio.create_task(loop) for loop in loops]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        # nats-py swallows a cancellation that arrives while it flushes, which would hang a TaskGroup.
        while running := [task for task in tasks if task.cancel()]:
            await asyncio.wait(running, timeout=_CANCEL_AGAIN_AFTER_S)
        await asyncio.gather(*tasks, return_exceptions=True)


async def wait_for_event(event: asyncio.Event, timeout_s: float | None) -> None:
    """Returns, with the event cleared, once it is set or the time is up."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
    event.clear()


_TURN_S = 0.005


class TimeBudget:
    """Make one as the work begins."""

    def __init__(self) -> None:
        self._until_s = time.monotonic() + _TURN_S

    @property
    def is_spent(self) -> bool:
        """Whether the work has had its turn."""
        return time.monotonic() > self._until_s

    async def yield_if_spent(self) -> None:
        """Lets others run, if the work has had its turn."""
        if self.is_spent:
            await asyncio.sleep(0)
            self._until_s = time.monotonic() + _TURN_S
