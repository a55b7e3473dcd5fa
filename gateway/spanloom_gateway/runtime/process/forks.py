"""Runs slow work in a forked copy of the gateway, which goes on deciding meanwhile.

A fork takes a few milliseconds, and shares its parent's memory until either side writes to it.
"""

import asyncio
import contextlib
import gc
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar, cast

from spanloom_gateway.runtime.process.errors import GatewayError

_TIMEOUT_S = 600

T = TypeVar("T")


async def run_in_fork(work: Callable[[], T]) -> T:
    """Returns the result of `work`, run on a copy of the process as it is now. Raises GatewayError.

    `work` must only compute: the copy has no event loop, no open files and no other threads.
    """
    try:
        result, failure = await _fork_and_receive(work)
    except (OSError, EOFError) as error:
        raise GatewayError(
            f"a forked process gave no answer, perhaps for lack of memory: {error!r}"
        ) from None
    if failure:
        raise GatewayError(f"a forked process failed: {failure}")
    return cast(T, result)


async def _fork_and_receive(work: Callable[[], object]) -> Any:
    receiver, sender = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=_run_child, args=(work, sender), daemon=True)
    with sender:
        child.start()
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            return await asyncio.to_thread(receiver.recv)
    finally:
        child.kill()
        await asyncio.to_thread(child.join)


def _run_child(work: Callable[[], object], sender: Connection) -> None:
    gc.disable()  # a collection writes to every object, and so would copy them all
    signal.set_wakeup_fd(-1)
    # An inherited socket would keep a killed gateway's port and NATS connection open.
    os.closerange(3, sender.fileno())
    os.closerange(sender.fileno() + 1, max(int(path.name) for path in Path("/dev/fd").iterdir()) + 1)
    try:
        sender.send((work(), None))
    except Exception:
        with contextlib.suppress(OSError):  # the gateway has died
            sender.send((None, traceback.format_exc()))
