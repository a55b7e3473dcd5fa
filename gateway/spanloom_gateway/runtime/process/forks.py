"""Runs slow work in a forked copy of the gateway, which goes on answering meanwhile.

A fork takes a few milliseconds, and shares its parent's memory until either side writes to it.
"""

import asyncio
import gc
import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TypeVar, cast

from spanloom_gateway.runtime.process.errors import GatewayError

_TIMEOUT_S = 600
_NICENESS = 5

T = TypeVar("T")


async def run_in_fork(work: Callable[[], T]) -> T:
    """Returns the result of `work`, run on a copy of the process as it is now. Raises GatewayError."""
    try:
        fork = Fork()
    except OSError as error:
        raise _no_answer(error) from None
    if fork.is_child:
        fork.answer(work)
    return cast(T, await fork.result())


def yield_the_cores() -> None:
    """Keeps a fork that nobody waits for from taking a core from the gateway, NATS or an edge."""
    os.nice(_NICENESS)


class Fork:
    """Splits the process in two, as it is made. The child must `answer` or `fail`, and the parent wait.

    The child must only compute: it has no event loop and no open files. It ends if the parent does.
    """

    def __init__(self) -> None:
        self._receiver, self._sender = multiprocessing.Pipe()
        self._pid = os.fork()
        self.is_child = not self._pid
        if not self.is_child:
            self._sender.close()
            return
        try:
            gc.disable()  # a collection writes to every object, and so would copy them all
            signal.set_wakeup_fd(-1)
            # An inherited socket would keep a killed gateway's port and NATS connection open.
            kept, last = self._sender.fileno(), max(int(path.name) for path in Path("/dev/fd").iterdir())
            os.closerange(3, kept)
            os.closerange(kept + 1, last + 1)
            threading.Thread(target=self._end_with_parent, daemon=True).start()
        except BaseException:
            self.fail()

    def _end_with_parent(self) -> None:
        try:
            self._sender.recv_bytes()  # the parent sends nothing, so this waits until its end is closed
        finally:
            os._exit(1)

    def answer(self, work: Callable[[], object]) -> NoReturn:
        """Sends the result of `work` to the parent, and ends the child."""
        try:
            self._sender.send((work(), None))
        except BaseException:
            self.fail()
        os._exit(0)

    def fail(self) -> NoReturn:
        """Sends the exception that is being handled, and ends the child."""
        try:
            self._sender.send((None, traceback.format_exc()))
        finally:  # even if the gateway has died
            os._exit(1)

    async def result(self, timeout_s: float = _TIMEOUT_S) -> Any:
        """Returns the child's answer. Raises GatewayError."""
        try:
            async with asyncio.timeout(timeout_s):
                result, failure = await asyncio.to_thread(self._receiver.recv)
        except (OSError, EOFError) as error:
            raise _no_answer(error) from None
        finally:
            os.kill(self._pid, signal.SIGKILL)
            await asyncio.to_thread(os.waitpid, self._pid, 0)
        if failure:
            raise GatewayError(f"a forked process failed: {failure}")
        return result


def _no_answer(error: Exception) -> GatewayError:
    return GatewayError(f"a forked process gave no answer, perhaps for lack of memory: {error!r}")
