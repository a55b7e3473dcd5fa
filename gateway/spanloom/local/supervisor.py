"""Keeps child processes running, and makes sure that none outlives this one."""

import ctypes
import functools
import logging
import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from spanloom.errors import CommandError

_MAX_RESTARTS = 5
_RESTART_WINDOW_S = 60
_STOP_TIMEOUT_S = 20
_POLL_S = 0.1
_LOG_TAIL_BYTES = 4096
_LOG_TAIL_LINES = 8
_PR_SET_PDEATHSIG = 1

_log = logging.getLogger(__name__)


class StopRequestedError(Exception):
    """A signal asked for a clean stop."""


class _Child:
    def __init__(self, name: str, spawn: Callable[..., subprocess.Popen[bytes]], log: Path) -> None:
        self.name = name
        self._spawn = spawn
        self._log = log
        self._restarts_s: deque[float] = deque(maxlen=_MAX_RESTARTS)
        self._start()

    def _start(self) -> None:
        if self._log.exists():
            self._log.replace(self._log.with_suffix(".previous.log"))
        with self._log.open("ab") as output:
            self.process = self._spawn(stdout=output, stderr=output)

    def restart(self) -> None:
        now_s = time.monotonic()
        if len(self._restarts_s) == _MAX_RESTARTS and now_s - self._restarts_s[0] < _RESTART_WINDOW_S:
            raise CommandError(f"{self.name} keeps stopping. This time it {self.describe_exit()}")
        _log.warning("Restarting %s, which %s", self.name, self.describe_exit())
        self._restarts_s.append(now_s)
        self._start()

    def describe_exit(self) -> str:
        code = self.process.returncode
        how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        return f"{how}.{self._log_tail()}"

    def _log_tail(self) -> str:
        with self._log.open("rb") as file:
            file.seek(max(self._log.stat().st_size - _LOG_TAIL_BYTES, 0))
            lines = file.read().decode(errors="replace").splitlines()[-_LOG_TAIL_LINES:]
        return "\n  ".join([f" The end of {self._log}:", *lines]) if lines else ""


class Supervisor:
    """Starts child processes in stages, restarts those that exit, and stops the stages in reverse order."""

    def __init__(self, logs: Path, lock_descriptor: int) -> None:
        self._logs = logs
        self._lock_descriptor = lock_descriptor
        self._stages: list[list[_Child]] = []
        self._stop_requested = False

    def __enter__(self) -> "Supervisor":
        hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # as by nohup
        for number in (signal.SIGINT, signal.SIGTERM, *hangup):
            signal.signal(number, self._request_stop)
        return self

    def __exit__(self, *_: object) -> None:
        for stage in reversed(self._stages):
            _stop([child.process for child in stage])

    def start_stage(self, commands: Mapping[str, Sequence[str | Path]], env: Mapping[str, str]) -> None:
        self._stages.append([])
        self.add_to_stage(commands, env)

    def add_to_stage(self, commands: Mapping[str, Sequence[str | Path]], env: Mapping[str, str]) -> None:
        """Starts more children in the last stage."""
        for name, command in commands.items():
            spawn = functools.partial(
                _spawn, command, env={**os.environ, **env}, pass_fds=[self._lock_descriptor]
            )
            self._stages[-1].append(_Child(name, spawn, self._logs / f"{name}.log"))

    def remove_from_stage(self, names: Collection[str]) -> None:
        """Stops these children of the last stage, and does not restart them."""
        _stop([child.process for child in self._stages[-1] if child.name in names])
        self._stages[-1] = [child for child in self._stages[-1] if child.name not in names]

    def wait_until(self, condition: Callable[[], bool], what: str, within_s: float) -> None:
        """Waits for a condition during start-up. A child that exits meanwhile is an error, not restarted."""
        deadline_s = time.monotonic() + within_s
        while True:
            for child in self._poll():
                raise CommandError(f"{child.name} could not start: it {child.describe_exit()}")
            if condition():
                return
            if time.monotonic() > deadline_s:
                raise CommandError(f"{what} was not ready after {within_s} s. The logs are in {self._logs}")

    def keep_running(self, adjust: Callable[[], None]) -> None:
        """Restarts children until a signal comes. Each poll calls `adjust`, which may add or remove some."""
        while True:
            adjust()
            for child in self._poll():
                child.restart()

    def _poll(self) -> list[_Child]:
        """Sleeps for one interval, and returns the children that have exited."""
        time.sleep(_POLL_S)
        ended = [child for stage in self._stages for child in stage if child.process.poll() is not None]
        if self._stop_requested:
            raise StopRequestedError
        return ended

    def _request_stop(self, *_: object) -> None:
        self._stop_requested = True


def _spawn(command: Sequence[str | Path], **options: Any) -> subprocess.Popen[bytes]:
    if sys.platform == "linux":
        # In a session of its own, a child misses a signal to our group, and so can be stopped in its turn.
        # Elsewhere it stays in the group, since nothing else would end it after a SIGKILL.
        prctl = ctypes.CDLL(None).prctl
        options |= {
            "start_new_session": True,
            "preexec_fn": functools.partial(_die_with_parent, os.getpid(), prctl),
        }
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, **options)


def _die_with_parent(parent: int, prctl: Callable[[int, int], int]) -> None:
    prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # the parent died before the line above
        os._exit(1)


def _stop(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        process.terminate()
    deadline_s = time.monotonic() + _STOP_TIMEOUT_S
    for process in processes:
        try:
            process.wait(max(deadline_s - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
