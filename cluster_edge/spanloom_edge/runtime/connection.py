"""Keeps a connection to NATS open, and restarts the tasks that use it when it has to be replaced."""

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

ClientTask = Callable[[Client], Coroutine[Any, Any, None]]
Setup = Callable[[Client, asyncio.TaskGroup], Coroutine[Any, Any, None]]


async def stay_connected(
    url: str, name: str, tasks: Sequence[ClientTask], setup: Setup | None = None
) -> None:
    """Runs `setup` to its end and then the tasks, on each new client, until cancelled.

    A client reconnects by itself, but closes for good after most server errors, and is then replaced.
    NATS handles a connection's commands in order, so what `setup` subscribes to precedes any publish.
    """
    last_error = ""

    async def on_error(error: Exception) -> None:
        nonlocal last_error
        if repr(error) != last_error:
            last_error = repr(error)
            _log.warning("%s has trouble with NATS, and keeps trying: %s", name, str(error) or last_error)

    while True:
        client = Client()
        try:
            closed = await _connect(client, url, name, on_error)
            async with asyncio.TaskGroup() as group:
                if setup:
                    await setup(client, group)
                for task in tasks:
                    group.create_task(task(client))
                await closed.wait()
                raise nats.errors.Error(f"the connection was closed ({client.last_error})")
        except* nats.errors.Error as errors:
            await on_error(errors.exceptions[0])
        finally:
            # Closing a client that has never connected raises arbitrary errors.
            with contextlib.suppress(Exception):
                await client.close()
        await asyncio.sleep(_RECONNECT_AFTER_S)


async def _connect(
    client: Client, url: str, name: str, on_error: Callable[[Exception], Coroutine[Any, Any, None]]
) -> asyncio.Event:
    """Connects the client. Returns an event that is set once it has closed for good."""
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
    return closed
