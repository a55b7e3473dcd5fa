"""Runs slow work on a frozen copy of the state, while the gateway goes on deciding.

A fork copies a process in a few milliseconds, and shares its memory until either side writes to it.
"""

import asyncio
import contextlib
import gc
import os
import pickle
import signal
import socket
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, TypeVar

from spanloom_gateway.runtime.process.errors import GatewayError

_PATIENCE_S = 600
_CHUNK_BYTES = 256 * 1024
_STANDARD_STREAMS = (0, 1, 2)

T = TypeVar("T")


async def run_in_fork(work: Callable[[], T]) -> T:
    """`work` sees the process as it is now, and can change nothing in it. Raises GatewayError.

    It must only compute: the copy has no event loop, no open files and no other threads.
    """
    try:
        async with asyncio.timeout(_PATIENCE_S):
            result, fault = pickle.loads(await _answer_of_fork(work))
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise GatewayError(
            f"a forked process gave no answer, perhaps for lack of memory: {error!r}"
        ) from None
    if fault:
        raise GatewayError(f"a forked process failed: {fault}")
    return result  # type: ignore[no-any-return]


async def _answer_of_fork(work: Callable[[], object]) -> bytearray:
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            if not (pid := os.fork()):
                _answer_and_exit(work, theirs)
        try:
            ours.setblocking(False)
            answer = bytearray()
            while chunk := await asyncio.get_running_loop().sock_recv(ours, _CHUNK_BYTES):
                answer += chunk
            return answer
        finally:
            os.kill(pid, signal.SIGKILL)
            await asyncio.to_thread(os.waitpid, pid, 0)


def _answer_and_exit(work: Callable[[], object], channel: socket.socket) -> NoReturn:
    try:
        gc.disable()  # a collection writes to every object, and so would copy them all
        signal.set_wakeup_fd(-1)
        _close_all_but(channel.fileno())
        try:
            answer = pickle.dumps((work(), None))
        except Exception:
            answer = pickle.dumps((None, traceback.format_exc()))
        channel.sendall(answer)
    finally:
        os._exit(0)


def _close_all_but(kept: int) -> None:
    """Or a gateway that is killed would seem to NATS to be alive, and its port would stay taken."""
    for descriptor in {int(path.name) for path in Path("/dev/fd").iterdir()} - {kept, *_STANDARD_STREAMS}:
        with contextlib.suppress(OSError):  # the listing's own
            os.close(descriptor)
