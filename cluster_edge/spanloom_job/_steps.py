"""Reports a job's steps from a background thread, and has a process that hangs print its stacks."""

import atexit
import faulthandler
import math
import operator
import os
import signal
import threading
import time

from spanloom_job._url import is_refusal, post

_FIRST_RANK_EVERY_S, _OTHER_RANKS_EVERY_S = 1, 60  # so that thousands of ranks do not swamp their edge
_MAX_STEP = 10**12
_STDERR = 2


class _Stacks:
    """While armed, SIGTERM prints every thread's stack before it has its usual effect."""

    def __init__(self) -> None:
        self._is_armed = False
        self._handler: object = None

    def arm(self) -> None:
        if not self._is_armed:
            self._is_armed, self._handler = True, signal.getsignal(signal.SIGTERM)
            faulthandler.register(signal.SIGTERM, _STDERR, chain=True)

    def disarm(self) -> None:
        # Unregistering puts the earlier handler back, which would undo one that the job has set since.
        if self._is_armed and signal.getsignal(signal.SIGTERM) is self._handler:
            self._is_armed = False
            faulthandler.unregister(signal.SIGTERM)


class _Steps:
    """One process's latest step. The training loop only assigns, and the thread does the rest."""

    def __init__(self) -> None:
        self.latest: int | None = None
        self.calls = 0
        self.is_alive = False  # said so since that was last sent
        self._sent: int | None = None
        self._url = os.environ.get("SPANLOOM_CHECKPOINT_URL", "")
        if self._url:
            threading.Thread(target=self._watch, name="spanloom-steps", daemon=True).start()
            atexit.register(self._send)

    def _watch(self) -> None:
        timeout_s = float(os.environ.get("SPANLOOM_PROGRESS_TIMEOUT_S", math.inf))
        every_s = _FIRST_RANK_EVERY_S if os.environ.get("RANK", "0") == "0" else _OTHER_RANKS_EVERY_S
        stacks, calls, called_s = _Stacks(), 0, time.monotonic()
        while True:
            self._send()
            time.sleep(min(every_s, timeout_s / 8))
            if calls != self.calls:
                calls, called_s = self.calls, time.monotonic()
                stacks.disarm()
            # No sooner, since reading the stacks of running threads can crash a job that is about to save.
            elif time.monotonic() - called_s > timeout_s / 2:
                stacks.arm()

    def _send(self) -> None:
        if (latest := self.latest) != self._sent:
            error = post(self._url, {"step": latest})
            if error is None or is_refusal(error):
                self._sent = latest
        elif self.is_alive:
            self.is_alive = False
            post(self._url, {"alive": True})


_steps: _Steps | None = None


def _of_this_process() -> _Steps:
    global _steps
    _steps = _steps or _Steps()
    return _steps


def _forget() -> None:
    global _steps
    _steps = None


os.register_at_fork(after_in_child=_forget)  # a child has no thread


def step(number: int) -> None:
    """Reports that the job has done this many steps, counted across its runs. It returns at once.

    Call it on any or all ranks. Outside Spanloom it does nothing.
    """
    if not 0 <= (number := operator.index(number)) <= _MAX_STEP:
        raise ValueError(f"a step must be from 0 to {_MAX_STEP}, but it is {number}")
    steps = _steps or _of_this_process()
    steps.latest = number
    steps.calls += 1


def alive() -> None:
    """Reports work that is no step, such as a batch of an evaluation, so that it is not taken for a hang.

    It returns at once. Outside Spanloom it does nothing.
    """
    steps = _steps or _of_this_process()
    steps.is_alive = True
    steps.calls += 1


def note_loop() -> None:
    """Notes that the training loop has come round, so that a hang in it leaves its stacks."""
    (_steps or _of_this_process()).calls += 1
