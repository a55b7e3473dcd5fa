"""The interface between the edge and a backend."""

from collections.abc import Callable
from typing import Protocol

from msgspec import Struct

from spanloom_edge.core.instructions import Effects, Instruction
from spanloom_edge.runtime.sessions import Sessions
from spanloom_schemas.log.observations import PartOutcome
from spanloom_schemas.wire.assignments import LogReply, LogRequest

# A backend passes on what a report method of the reconciler returns. It may do so from inside
# `execute`, in which case the new effects are queued.
Emit = Callable[[Effects], None]


class PartResult(Struct, frozen=True):
    outcome: PartOutcome
    message: str = ""
    worker: int | None = None  # that the message is about
    exit_codes: tuple[tuple[int, int], ...] = ()


class Backend(Protocol):
    sessions: Sessions

    async def __aenter__(self) -> None: ...

    async def __aexit__(self, *_: object) -> None: ...

    def execute(self, instruction: Instruction) -> None:
        """Starts on an instruction without blocking. Slow work continues in the backend's own tasks."""

    async def read_log(self, request: LogRequest) -> LogReply: ...
