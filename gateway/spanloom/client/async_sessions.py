"""A session in a worker, for the asyncio client."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Self

from spanloom.client.routes import JobOrId
from spanloom.client.sessions import KEEP_ALIVE_S, BaseSession, SessionCall
from spanloom.errors import ClientError
from spanloom_schemas.wire.sessions import SessionInput, SessionState, Terminal


class AsyncSession(BaseSession):
    """`Session` for `async with`."""

    def __init__(
        self, send: Callable[[SessionCall], Awaitable[SessionState]], job: JobOrId, opened: SessionState
    ) -> None:
        super().__init__(job, opened)
        self._send = send

    async def __aenter__(self) -> Self:
        self._keeping_alive = asyncio.create_task(self._keep_alive())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._keeping_alive.cancel()
        with contextlib.suppress(ClientError):
            await self._send(self._closing())

    async def write(self, data: bytes, *, is_last: bool = False) -> None:
        for request in self._writes(data, is_last):
            self._written = await self._send(request)

    async def resize(self, terminal: Terminal) -> None:
        await self._send(self._input(SessionInput(terminal=terminal)))

    async def output(self) -> AsyncIterator[tuple[bytes, bytes]]:
        for request in self._reads():
            self._state = state = await self._send(request)
            if state.stdout or state.stderr:
                yield state.stdout, state.stderr

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE_S)
            with contextlib.suppress(ClientError):
                await self._send(self._input(SessionInput()))
