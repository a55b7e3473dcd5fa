"""Runs the gateway or an edge as a long-lived process, with its logging and its handling of signals.

The gateway's and the edge's code is imported only by the function that runs it.
"""

import asyncio
import contextlib
import json
import logging
import os
import signal
from collections.abc import Awaitable
from pathlib import Path
from typing import TYPE_CHECKING

from opentelemetry import trace

from spanloom.client import is_header_safe
from spanloom.errors import CommandError
from spanloom.settings import LOG_LEVEL_VARIABLE
from spanloom_schemas.errors import InputError
from spanloom_schemas.parsing.documents import load_document, read_text
from spanloom_schemas.spec.region import Region
from spanloom_schemas.spec.webhooks import Webhook, WebhooksFile, without_secrets

if TYPE_CHECKING:
    from spanloom_gateway.api.server import GatewaySettings

_MIN_ADMIN_TOKEN_CHARS = 16
_LEVELS = ("debug", "info", "warning", "error")
_SPANLOOM_LOGGERS = ("spanloom", "spanloom_gateway", "spanloom_edge")
# Any other attribute of a record came from `extra`.
_BUILT_IN_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime"}


def serve_gateway(settings: "GatewaySettings", source: str) -> None:
    """Runs the gateway until a signal stops it. `source` names the region's file in errors."""
    from spanloom_gateway.api.server import run_gateway
    from spanloom_gateway.runtime.process.errors import ConfigRefusedError, GatewayError
    from spanloom_gateway.runtime.process.garbage import with_short_gc_pauses

    try:
        asyncio.run(until_signalled(with_short_gc_pauses(run_gateway(settings))))
    except ConfigRefusedError as error:
        raise CommandError(f"{source}: {error}") from error
    except GatewayError as error:
        raise CommandError(str(error)) from error


def serve_edge(region: Region, cluster: str, *, nats_url: str, data: Path, max_processes: int) -> None:
    """Runs an edge whose workers are local processes, until a signal stops it."""
    from spanloom_edge.backends.local.service import run_local_edge

    service = run_local_edge(
        nats_url=nats_url,
        region=region.config.name,
        cluster=cluster,
        hardware=region.hardware[cluster],
        data=data,
        max_processes=max_processes,
    )
    asyncio.run(until_signalled(service))


def read_token(path: Path) -> str:
    token = read_text(path).strip()
    if not is_header_safe(token):
        raise InputError("expected a token: one word of printable ASCII", source=str(path))
    return token


def read_admin_token(path: Path) -> str:
    token = read_token(path)
    if len(token) < _MIN_ADMIN_TOKEN_CHARS:
        raise InputError(
            f"an admin token needs at least {_MIN_ADMIN_TOKEN_CHARS} characters, or it could be guessed. "
            "Replace it with the output of `openssl rand -hex 32`",
            source=str(path),
        )
    return token


def read_webhooks(path: Path) -> tuple[Webhook, ...]:
    try:
        return load_document(path, WebhooksFile).webhooks
    except InputError as error:
        raise InputError(without_secrets(str(error))) from None


async def until_signalled(service: Awaitable[None]) -> None:
    """Awaits the service, and cancels it on SIGINT or SIGTERM."""
    task = asyncio.ensure_future(service)

    def stop() -> None:
        if not task.cancelling():  # a second signal must not cut the clean-up short
            task.cancel()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    with contextlib.suppress(asyncio.CancelledError):
        await task


def log_to_stderr(*, as_json: bool) -> None:
    """Sends logs to standard error, as text or as JSON lines, at the level that the environment sets."""
    level = os.environ.get(LOG_LEVEL_VARIABLE, "").strip().lower() or "info"
    if level not in _LEVELS:
        raise InputError(f"expected one of {', '.join(_LEVELS)}", source=LOG_LEVEL_VARIABLE)
    handler = logging.StreamHandler()
    plain = logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s")
    handler.setFormatter(_JsonFormatter() if as_json else plain)
    # Libraries never get `debug`, at which they would print requests with their tokens.
    logging.basicConfig(level="INFO" if level == "debug" else level.upper(), handlers=[handler])
    for name in _SPANLOOM_LOGGERS:
        logging.getLogger(name).setLevel(level.upper())


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "at_s": record.created,
            "level": record.levelname,
            "from": record.name,
            "message": record.getMessage(),
        }
        line |= {name: value for name, value in vars(record).items() if name not in _BUILT_IN_FIELDS}
        if (span := trace.get_current_span().get_span_context()).is_valid:
            line["trace_id"] = trace.format_trace_id(span.trace_id)
            line["span_id"] = trace.format_span_id(span.span_id)
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)
