"""The parent process of one worker, which ensures that nothing the worker started outlives it or the edge.

A process group is not enough, because torchrun puts each rank in its own session. So on Linux the supervisor
is a subreaper. It starts the worker itself, so a worker never runs unsupervised.

Starting Python costs far more than a fork, so this file runs once, as a fork server that needs only the
standard library. Its standard input is a socket, and it forks a supervisor for every three descriptors sent
there, which become that supervisor's standard streams. Input carries the command and environment as a line of
JSON; any further line asks for SIGTERM; and end of file, which the edge's death also causes, asks for
SIGKILL. Output carries lines of JSON: `error`, or `pid` and later `code`. Error is the worker's log.
Two more descriptors, if sent, are the command's own input and output, for a session.
"""

import contextlib
import ctypes
import fcntl
import json
import os
import re
import signal
import socket
import subprocess
import sys
import termios
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

_PR_SET_CHILD_SUBREAPER = 36


def main() -> None:
    # A service manager signals every process at once. SIG_IGN would be handed down to the worker.
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that supervisors need no reaping
    edge = socket.socket(fileno=0)
    while streams := socket.recv_fds(edge, 1, 5)[1]:
        if os.fork() == 0:
            try:
                _become_supervisor(streams)
            finally:
                os._exit(0)
        for stream in streams:
            os.close(stream)


def _become_supervisor(streams: Sequence[int]) -> None:
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for standard, stream in enumerate(streams[:3]):
        os.dup2(stream, standard)
        os.close(stream)
    _supervise(os.fdopen(0, "rb"), streams[3:])


def _supervise(requests: BinaryIO, own_streams: Sequence[int]) -> None:
    request = requests.readline()
    if not request.endswith(b"\n"):
        return
    command, environment = json.loads(request)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        _bind_to(environment.get("SPANLOOM_CPUS", ""))
    stdin, stdout = own_streams or (subprocess.DEVNULL, sys.stderr.fileno())
    is_terminal = bool(own_streams) and os.isatty(stdin)
    try:
        worker = subprocess.Popen(
            command,
            env=environment,
            stdin=stdin,
            stdout=stdout,
            stderr=stdout if is_terminal else None,
            start_new_session=True,
            preexec_fn=_take_terminal if is_terminal else None,
        )
        for stream in own_streams:
            os.close(stream)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        print(f"spanloom: cannot run {command[0]!r}: {cause}", file=sys.stderr, flush=True)
        _answer(error=cause)
        return
    try:
        threading.Thread(target=_forward_signals, args=(requests, worker.pid), daemon=True).start()
        _answer(pid=worker.pid)
        worker.returncode = _reap_until(worker.pid)
    finally:
        _kill_descendants(worker.pid)
    _answer(code=worker.returncode)


def _take_terminal() -> None:
    """Lets the terminal signal the command, even if the edge was started with those signals ignored."""
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def signal_group(group: int, number: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


def _bind_to(cpu_list: str) -> None:
    """Sets the CPU affinity for the worker to inherit, unless this machine has none of the listed CPUs."""
    ranges = [(int(first), int(last or first)) for first, last in re.findall(r"(\d+)(?:-(\d+))?", cpu_list)]
    if cpus := {
        cpu for cpu in os.sched_getaffinity(0) if any(first <= cpu <= last for first, last in ranges)
    }:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, cpus)


def _answer(**fields: object) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(1, json.dumps(fields).encode() + b"\n")


def _forward_signals(requests: Iterable[bytes], group: int) -> None:
    for _ in requests:
        signal_group(group, signal.SIGTERM)
    signal_group(group, signal.SIGKILL)


def _reap_until(worker: int) -> int:
    while True:
        pid, status = os.wait()
        if pid == worker:
            return os.waitstatus_to_exitcode(status)


def _kill_descendants(group: int) -> None:
    """Kills all descendants. Each death reparents the next generation here, until no child is left."""
    signal_group(group, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG) == (0, 0):
                for child in _children():
                    with contextlib.suppress(PermissionError):
                        os.kill(child, signal.SIGKILL)
                os.wait()


def _children() -> Iterator[int]:
    for pid in filter(str.isdecimal, os.listdir("/proc") if sys.platform == "linux" else ()):  # noqa: PTH208
        with contextlib.suppress(OSError):
            _state, parent, *_ = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()
            if int(parent) == os.getpid():
                yield int(pid)


if __name__ == "__main__":
    main()
