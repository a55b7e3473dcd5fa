"""A session, which is a command run inside a worker. The gateway passes these between client and edge.

Every request can be repeated, so that a session lasts through a lost answer or a change of gateway.
"""

from typing import Annotated

from msgspec import Meta, Struct

from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.values import Argument, Count, Document, Message

MAX_INPUT_BYTES = 128 * 1024
MAX_WAIT_S = 2  # for which an edge holds a request
ABANDONED_AFTER_S = 15  # with no request for this long, the client has gone

_Cells = Annotated[int, Meta(ge=0, le=65535)]


class Terminal(Document, frozen=True):
    rows: _Cells
    columns: _Cells
    kind: Annotated[str, Meta(pattern=r"^[A-Za-z0-9._+-]{1,64}\Z")] = "xterm"  # its TERM


class SessionSpec(Document, frozen=True):
    command: tuple[Argument, ...] = ()  # empty: a shell
    worker: Count = 0
    terminal: Terminal | None = None  # None: pipes


class SessionInput(Document, frozen=True):
    """With nothing set, it only shows that the client is there."""

    offset: Count = 0  # of `data`, in all of the input
    data: Annotated[bytes, Meta(max_length=MAX_INPUT_BYTES)] = b""
    is_last: bool = False
    terminal: Terminal | None = None  # its new size


class SessionState(Struct, frozen=True):
    id: str
    input_offset: int = 0  # how much input has been taken. Send the rest again.
    is_input_closed: bool = False
    next_batch: int = 0  # to ask for, which confirms this one
    stdout: bytes = b""
    stderr: bytes = b""
    exit_code: int | None = None  # once all output has been given
    error: str | None = None  # in place of an exit code: why the session ended


class SessionRequest(Message, frozen=True):
    """From the gateway to an edge. It opens, writes or reads, or else it closes."""

    id: str
    attempt: AttemptId
    open: SessionSpec | None = None
    write: SessionInput | None = None
    read: int | None = None  # a batch


class SessionReply(Message, frozen=True):
    state: SessionState | None = None
    refusal: str = ""
