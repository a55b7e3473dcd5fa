"""Runs the gateway or an edge as this process's one job. Each process imports only its own."""

import asyncio
import contextlib
import signal
from collections.abc import Awaitable
from pathlib import Path
from typing import TYPE_CHECKING

from spanloom.client import is_header_safe
from spanloom.errors import CommandError
from spanloom_schemas.errors import InputError
from spanloom_schemas.parsing.documents import read_text
from spanloom_schemas.spec.region import Region

if TYPE_CHECKING:
    from spanloom_gateway.api.server import GatewaySettings


def serve_gateway(settings: "GatewaySettings", source: str) -> None:
    """`source` names the file that the region came from."""
    from spanloom_gateway.api.server import run_gateway
    from spanloom_gateway.runtime.process.errors import ConfigRefusedError, GatewayError
    from spanloom_gateway.runtime.process.garbage import with_short_gc_pauses

    try:
        asyncio.run(until_signalled(with_short_gc_pauses(run_gateway(settings))))
    except ConfigRefusedError as error:
        raise CommandError(f"{source}: {error}") from error
    except GatewayError as error:
        raise CommandError(str(error)) from error


def serve_edge(region: Region, cluster: str, *, nats_url: str, data: Path, most_processes: int) -> None:
    from spanloom_edge.backends.local.service import run_local_edge

    service = run_local_edge(
        nats_url=nats_url,
        region=region.config.name,
        cluster=cluster,
        hardware=region.hardware[cluster],
        data=data,
        max_processes=most_processes,
    )
    asyncio.run(until_signalled(service))


def read_token(path: Path) -> str:
    token = read_text(path).strip()
    if not is_header_safe(token):
        raise InputError("expected a token: one word of printable ASCII", source=str(path))
    return token


async def until_signalled(service: Awaitable[None]) -> None:
    task = asyncio.ensure_future(service)

    def stop() -> None:
        if not task.cancelling():  # a second signal must not cut the clean-up short
            task.cancel()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    with contextlib.suppress(asyncio.CancelledError):
        await task
