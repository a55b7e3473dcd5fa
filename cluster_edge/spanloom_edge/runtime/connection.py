"""A connection to NATS that comes back, whatever ended it."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

import nats.errors
from nats.aio.client import Client

from spanloom_schemas.errors import InputError

_log = logging.getLogger(__name__)

_RECONNECT_AFTER_S = 1
_PING_EVERY_S = 5  # the default of two minutes would leave a dead connection unnoticed for six

Duty = Callable[[Client], Coroutine[Any, Any, None]]


async def stay_connected(url: str, name: str, duties: Sequence[Duty]) -> None:
    """Runs until cancelled. The client mends a broken connection itself, but after most errors that the
    server sends it closes for good: then the duties are cancelled, and begin again with a new client."""
    last_error = ""

    async def on_error(error: Exception) -> None:
        nonlocal last_error
        if repr(error) != last_error:
            last_error = repr(error)
            _log.warning("%s has trouble with NATS, and keeps trying: %s", name, str(error) or last_error)

    while True:
        client = Client()
        try:
            await _serve(client, url, name, on_error, duties)
        except* nats.errors.Error as errors:
            await on_error(errors.exceptions[0])
        finally:
            # The client trips over its own missing parts if it is closed before it has ever connected.
            with contextlib.suppress(Exception):
                await client.close()
        await asyncio.sleep(_RECONNECT_AFTER_S)


async def _serve(
    client: Client,
    url: str,
    name: str,
    on_error: Callable[[Exception], Coroutine[Any, Any, None]],
    duties: Sequence[Duty],
) -> None:
    closed = asyncio.Event()

    async def on_closed() -> None:
        closed.set()

    try:
        await client.connect(
            url,
            name=name,
            error_cb=on_error,
            closed_cb=on_closed,
            max_reconnect_attempts=-1,
            reconnect_time_wait=_RECONNECT_AFTER_S,
            ping_interval=_PING_EVERY_S,
        )
    except nats.errors.Error as error:  # it retries all but a URL that it cannot read
        raise InputError(f"{error}: expected nats://HOST:PORT", place="--nats-url") from error
    async with asyncio.TaskGroup() as group:
        for duty in duties:
            group.create_task(duty(client))
        await closed.wait()
        raise nats.errors.Error(f"the connection was closed ({client.last_error})")
