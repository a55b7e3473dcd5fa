"""Asyncio helpers that the runtime's loops share."""

import asyncio
import contextlib
import time
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any, TypeVar

_CANCEL_AGAIN_AFTER_S = 0.5
_BUDGET_S = 0.005
_AN_INSTANT_S = 1e-9

T = TypeVar("T")


async def run_until_first_done(*loops: Coroutine[Any, Any, T]) -> T:
    """Runs the loops until one ends, cancels the rest, and returns its result or raises its error."""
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
    """Waits until the event is set or the timeout passes, then clears the event."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
    event.clear()


@types.coroutine
def run_in_turns(
    work: Coroutine[Any, Any, T],
    before: Callable[[], Awaitable[None] | None],
    after: Callable[[], None] = lambda: None,
) -> Generator[Any, Any, T]:
    """Awaits the work, with a call before and after each time that it holds the thread.

    If `before` returns something to await, the work waits for that first.
    """
    error: BaseException | None = None
    while True:
        try:
            if delay := before():
                yield from delay.__await__()
        except asyncio.CancelledError as cancelled:
            error = cancelled  # it waits too, since the work may catch it and run on
            continue
        try:
            awaited = work.send(None) if error is None else work.throw(error)
        except StopIteration as done:
            return done.value  # type: ignore[no-any-return]
        finally:
            error = None
            after()
        try:
            yield awaited
        except BaseException as thrown:
            error = thrown


class TimeBudget:
    """Limits how long one task holds the event loop, which the API and the leader's probes share."""

    def __init__(self) -> None:
        self._until_s = time.monotonic() + _BUDGET_S

    @property
    def is_spent(self) -> bool:
        return time.monotonic() > self._until_s

    async def yield_if_spent(self) -> None:
        """Lets other tasks run if the budget is spent, and then renews it."""
        if self.is_spent:
            # A timer or a request needs two passes of the loop to reach its task. With `sleep(0)`, which
            # takes one, the next long turn would overtake them.
            await asyncio.sleep(_AN_INSTANT_S)
            self._until_s = time.monotonic() + _BUDGET_S
