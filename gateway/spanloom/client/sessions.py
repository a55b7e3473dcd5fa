"""A session in a worker, in which a command runs."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Self

from spanloom.client.request import Request
from spanloom.client.routes import JobOrId, job_path, segment
from spanloom.errors import ClientError
from spanloom_schemas.wire.sessions import (
    ABANDONED_AFTER_S,
    MAX_INPUT_BYTES,
    SessionInput,
    SessionSpec,
    SessionState,
    Terminal,
)

KEEP_ALIVE_S = ABANDONED_AFTER_S / 5
SessionCall = Request[SessionState]


def opening(job: JobOrId, command: Sequence[str], worker: int, terminal: Terminal | None) -> SessionCall:
    if isinstance(command, str):
        raise TypeError("a command is a list of words, such as ['nvidia-smi', '-L']")
    return Request(
        "POST", f"{job_path(job)}/sessions", SessionState, SessionSpec(tuple(command), worker, terminal)
    )


class BaseSession:
    """Builds a session's requests, and keeps its place in the input and the output."""

    def __init__(self, job: JobOrId, opened: SessionState) -> None:
        self.id = opened.id
        self.exit_code: int | None = None  # once `output` has ended
        self._path = f"{job_path(job)}/sessions/{segment(opened.id)}"
        self._written = self._state = opened

    @property
    def is_input_closed(self) -> bool:
        return self._written.is_input_closed

    def _input(self, given: SessionInput) -> SessionCall:
        return Request("PUT", f"{self._path}/input", SessionState, given)

    def _writes(self, data: bytes, is_last: bool) -> Iterator[SessionCall]:
        """Yields requests until the data is taken. Each one's answer goes in `_written`."""
        start = self._written.input_offset
        while not self._written.is_input_closed:
            sent = self._written.input_offset - start
            if sent == len(data) and not is_last:
                return
            piece = data[sent : sent + MAX_INPUT_BYTES]
            yield self._input(SessionInput(start + sent, piece, is_last and sent + len(piece) == len(data)))

    def _reads(self) -> Iterator[SessionCall]:
        """Yields requests until the command has ended. Each one's answer goes in `_state`."""
        while self._state.exit_code is None:
            if self._state.error:
                raise ClientError("session_ended", f"the session has ended: {self._state.error}")
            yield Request(
                "GET", f"{self._path}/output", SessionState, query={"batch": self._state.next_batch}
            )
        self.exit_code = self._state.exit_code

    def _closing(self) -> SessionCall:
        return Request("DELETE", self._path, SessionState)


class Session(BaseSession):
    """Use it in `with`, which keeps it alive and then closes it. One thread may write, and one read."""

    def __init__(
        self, send: Callable[[SessionCall], SessionState], job: JobOrId, opened: SessionState
    ) -> None:
        super().__init__(job, opened)
        self._send, self._closed = send, threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._keep_alive, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(ClientError):  # the edge soon ends it anyway
            self._send(self._closing())

    def write(self, data: bytes, *, is_last: bool = False) -> None:
        """Sends input, and waits while the command does not read it."""
        for request in self._writes(data, is_last):
            self._written = self._send(request)

    def resize(self, terminal: Terminal) -> None:
        self._send(self._input(SessionInput(terminal=terminal)))

    def output(self) -> Iterator[tuple[bytes, bytes]]:
        """Yields standard output and error until the command exits. Raises ClientError if it is cut off."""
        for request in self._reads():
            self._state = state = self._send(request)
            if state.stdout or state.stderr:
                yield state.stdout, state.stderr

    def _keep_alive(self) -> None:
        while not self._closed.wait(KEEP_ALIVE_S):
            with contextlib.suppress(ClientError):
                self._send(self._input(SessionInput()))
