"""`exec`, and the shell of `submit --interactive`: joins this terminal, or these pipes, to a session."""

import contextlib
import os
import queue
import re
import signal
import sys
import termios
import threading
import tty
from collections.abc import Callable, Iterator, Sequence

import click

from spanloom.cli.jobs.arguments import TrailingCommand, trailing_command
from spanloom.cli.jobs.lookup import find_job
from spanloom.cli.output import print_json, warn
from spanloom.client import Client, connect
from spanloom.client.sessions import Session
from spanloom.client.watch import has_ended
from spanloom.errors import ClientError, CommandError
from spanloom_schemas.api.jobs import JobRecord
from spanloom_schemas.wire.sessions import MAX_INPUT_BYTES, Terminal

_STDIN, _STDOUT = 0, 1
_SIGNAL_STATUS_BASE = 128  # as a shell counts
_FINISH_WAIT_S = 10


@click.command(cls=TrailingCommand)
@click.argument("job")
@click.option("--worker", type=click.IntRange(min=0), default=0, help="The worker's index in the gang.")
@click.option(
    "-t/-T", "--tty/--no-tty", "wants_terminal", default=None, help="Default: if this is a terminal."
)
@click.option("--json", "as_json", is_flag=True, help="Use pipes, and print one object at the end.")
def exec(job: str, worker: int, wants_terminal: bool | None, as_json: bool) -> None:
    """Run a command, or a shell, inside a worker of your own job.

    It exits with the command's status.
    """
    client = connect()
    record = find_job(client, job)
    with _signals_as_exits():
        if as_json:
            status = _collect(client, record, trailing_command(), worker)
        else:
            status = _attach(client, record, trailing_command(), worker, wants_terminal)
    raise click.exceptions.Exit(status)


def interact(client: Client, job: JobRecord, command: Sequence[str]) -> None:
    """Waits for an interactive job, runs its shell, and sees that the job ends however that goes."""
    with _signals_as_exits():
        try:
            if has_ended(job := client.wait(job, "running")):
                raise CommandError(f"{job.name} has ended: {job.reason.message if job.reason else job.state}")
            status = _attach(client, job, command, 0, None)
            with contextlib.suppress(TimeoutError, ClientError):
                job = client.wait(job, timeout_s=_FINISH_WAIT_S)
        finally:
            if not has_ended(job):
                _cancel(client, job)
    raise click.exceptions.Exit(status)


def _cancel(client: Client, job: JobRecord) -> None:
    try:
        client.cancel(job)
    except ClientError as error:
        if error.code != "conflict":  # it has just ended
            warn(f"Warning: could not cancel job {job.id}: {error}")


def _attach(
    client: Client, job: JobRecord, command: Sequence[str], worker: int, wants_terminal: bool | None
) -> int:
    if wants_terminal is None:
        wants_terminal = os.isatty(_STDIN) and os.isatty(_STDOUT)
    with contextlib.ExitStack() as stack:
        terminal = _terminal() if wants_terminal else None
        session = stack.enter_context(client.exec(job, command, worker=worker, terminal=terminal))
        if terminal and os.isatty(_STDIN):
            stack.callback(termios.tcsetattr, _STDIN, termios.TCSADRAIN, termios.tcgetattr(_STDIN))
            tty.setraw(_STDIN, termios.TCSADRAIN)
            resized = queue.SimpleQueue[None]()
            signal.signal(signal.SIGWINCH, lambda *_: resized.put(None))
            _in_background(session, lambda: _send_sizes(session, resized))
        _in_background(session, lambda: _send_input(session, is_terminal=bool(terminal)))
        for stdout, stderr in session.output():
            for stream, data in ((sys.stdout.buffer, stdout), (sys.stderr.buffer, stderr)):
                stream.write(data)
                stream.flush()
    assert session.exit_code is not None
    return session.exit_code


def _collect(client: Client, job: JobRecord, command: Sequence[str], worker: int) -> int:
    with client.exec(job, command, worker=worker) as session:
        _in_background(session, lambda: _send_input(session, is_terminal=False))
        pieces = list(session.output())
    stdout, stderr = (b"".join(piece[i] for piece in pieces).decode(errors="replace") for i in (0, 1))
    print_json({"stdout": stdout, "stderr": stderr, "exit_code": session.exit_code})
    assert session.exit_code is not None
    return session.exit_code


def _terminal() -> Terminal:
    columns, rows = os.get_terminal_size(_STDOUT) if os.isatty(_STDOUT) else (80, 24)
    kind = os.environ.get("TERM", "")
    return Terminal(rows, columns, kind if re.fullmatch(r"[A-Za-z0-9._+-]{1,64}", kind) else "xterm")


def _send_input(session: Session, is_terminal: bool) -> None:
    with contextlib.suppress(OSError):
        while data := os.read(_STDIN, MAX_INPUT_BYTES):
            session.write(data)
            if session.is_input_closed:
                return
    session.write(b"\x04" if is_terminal else b"", is_last=not is_terminal)  # a terminal's end is Ctrl-D


def _send_sizes(session: Session, resized: queue.SimpleQueue[None]) -> None:
    while True:
        resized.get()
        session.resize(_terminal())


def _in_background(session: Session, work: Callable[[], None]) -> None:
    def run() -> None:
        try:
            work()
        except ClientError:
            session.close()  # or the command might wait for ever for its input

    threading.Thread(target=run, daemon=True).start()


@contextlib.contextmanager
def _signals_as_exits() -> Iterator[None]:
    """Lets the terminal be restored, and the session closed, when this process is told to go."""

    def leave(number: int, _: object) -> None:
        raise click.exceptions.Exit(_SIGNAL_STATUS_BASE + number)

    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    before = {number: signal.signal(number, leave) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
