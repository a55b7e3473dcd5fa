"""What the service needs of a backend, and what the backends share."""

from collections.abc import Callable
from typing import Protocol

from msgspec import Struct

from spanloom_edge.core.instructions import Effects, Instruction
from spanloom_schemas.log.observations import PartOutcome
from spanloom_schemas.log.packing import MAX_MESSAGE_BYTES
from spanloom_schemas.wire.assignments import LogReply, LogRequest

# A backend calls one of the reconciler's report methods and passes on what it returns. It may do so from
# inside `carry_out`: what follows from the report waits its turn.
Emit = Callable[[Effects], None]

MAX_LOG_REPLY_BYTES = MAX_MESSAGE_BYTES // 2  # base64 adds a third


class Ending(Struct, frozen=True):
    outcome: PartOutcome
    message: str = ""
    worker: int | None = None  # that the message is about
    exit_codes: tuple[tuple[int, int], ...] = ()


class Backend(Protocol):
    async def __aenter__(self) -> None: ...

    async def __aexit__(self, *_: object) -> None: ...

    def carry_out(self, instruction: Instruction) -> None:
        """Must not block: slow work goes on in a task of the backend's own."""

    async def read_log(self, request: LogRequest) -> LogReply: ...
