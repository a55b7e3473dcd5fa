"""Runs a session's command beside a local worker, with its environment and under a supervisor of its own."""

import asyncio
import contextlib
import os
import termios
from collections.abc import AsyncIterable, Mapping, Sequence
from typing import BinaryIO

from spanloom_edge.backends.local.run import ForkServer, StartError, SupervisorLostError, Worker, read_pipe
from spanloom_edge.runtime.logs.files import Piece
from spanloom_edge.runtime.sessions import SHELL, STDERR, STDOUT, Session, SessionError

_NOT_FOUND_STATUS, _SIGNAL_STATUS_BASE = 127, 128  # as a shell counts


async def run_session(fork_server: ForkServer, environment: Mapping[str, str], session: Session) -> int:
    async def relay(stream: int, output: AsyncIterable[Sequence[Piece]]) -> None:
        with contextlib.suppress(OSError):  # which is how a terminal ends
            async for pieces in output:
                await session.print(stream, b"".join(data for _, data in pieces))

    terminal, command = session.spec.terminal, session.spec.command or SHELL
    with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
        if terminal:
            master, slave = os.openpty()
            termios.tcsetwinsize(master, (terminal.rows, terminal.columns))
            stdin, writer, reader, stdout = slave, master, os.dup(master), os.dup(slave)
            environment = {**environment, "TERM": terminal.kind}
        else:
            (stdin, writer), (reader, stdout) = os.pipe(), os.pipe()
        streams = [theirs.enter_context(os.fdopen(end, "rb", 0)) for end in (stdin, stdout)]
        to_command = ours.enter_context(os.fdopen(writer, "wb", 0))
        from_command = ours.enter_context(os.fdopen(reader, "rb", 0))
        worker = await Worker.launch(
            fork_server, command, environment, lambda out: relay(STDERR, out), streams
        )
        theirs.close()
        printing = asyncio.create_task(relay(STDOUT, read_pipe(from_command)))
        exiting = asyncio.create_task(_exit_code(worker))
        helpers = [printing, asyncio.create_task(_feed(session, to_command))]
        helpers += [asyncio.create_task(_resize(session, from_command))] if terminal else []
        try:
            await asyncio.wait([exiting, printing, worker.copying])
            return exiting.result()
        finally:
            worker.kill()
            for task in (*helpers, worker.copying):
                task.cancel()
            await asyncio.gather(exiting, *helpers, return_exceptions=True)


async def _exit_code(worker: Worker) -> int:
    try:
        await worker.running()
        code = await worker.exit_code()
    except StartError:
        return _NOT_FOUND_STATUS  # the supervisor has printed why
    except SupervisorLostError:
        raise SessionError("the process that watched over it was killed") from None
    return code if code >= 0 else _SIGNAL_STATUS_BASE - code


async def _feed(session: Session, pipe: BinaryIO) -> None:
    loop, descriptor, is_writable = asyncio.get_running_loop(), pipe.fileno(), asyncio.Event()
    os.set_blocking(descriptor, False)
    while (data := await session.input.get()) is not None:
        with contextlib.suppress(OSError):  # the command has closed its input
            while data:
                is_writable.clear()
                loop.add_writer(descriptor, is_writable.set)
                try:
                    await is_writable.wait()
                finally:
                    loop.remove_writer(descriptor)
                with contextlib.suppress(BlockingIOError):
                    data = data[os.write(descriptor, data) :]
    pipe.close()


async def _resize(session: Session, terminal: BinaryIO) -> None:
    while size := await session.sizes.get():
        termios.tcsetwinsize(terminal, (size.rows, size.columns))
