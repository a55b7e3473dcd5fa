"""Drives the optical switches: sends the desired fabric to a driver, and records what it has applied.

The driver is an operator's controller over HTTP, or a model of one under `spanloom up`.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from http import HTTPStatus

import aiohttp
import msgspec

from spanloom_gateway.core.assignments.fabric import ModelledSwitches, desired_fabric, may_ask
from spanloom_gateway.core.commands import ReportFabric
from spanloom_gateway.fold.fold import Fold
from spanloom_gateway.runtime.leader.decider import Decider
from spanloom_gateway.runtime.log.live import Log
from spanloom_gateway.runtime.process.errors import UnavailableError
from spanloom_schemas.errors import quote
from spanloom_schemas.wire.fabric_driver import DesiredFabric, DriverAddress, DriverReply

_DRIVER_TIMEOUT_S = 5.0
_MAX_REPLY_BYTES = 4096
_RETRY_AFTER_S = 0.25
_MAX_PAUSE_S = 5.0
_RESYNC_EVERY_S = 30.0  # restores a controller that has lost its state
_MAX_FAILURES = 3  # in a row, before the waiting gangs are aborted

_logger = logging.getLogger(__name__)

# Returns the newest version that is in effect. Raises DriverError.
Driver = Callable[[DesiredFabric], Awaitable[int]]


class DriverError(Exception):
    """The driver failed. The message enters the log, and reaches the owners of the waiting jobs."""


def choose_driver(address: DriverAddress | None, fold: Fold, *, is_local: bool) -> Driver:
    """Returns the HTTP driver if there is an address. Else only a local region gets the model."""
    if address is not None:
        return partial(_put, address)
    return partial(_put_in_model, ModelledSwitches(), fold) if is_local else _refuse


async def _put(address: DriverAddress, desired: DesiredFabric) -> int:
    url = f"{address.url.rstrip('/')}/v1/fabrics/{desired.region}"
    headers = {"Content-Type": "application/json"}
    if address.token:
        headers["Authorization"] = f"Bearer {address.token}"
    try:
        async with aiohttp.request(
            "PUT",
            url,
            data=msgspec.json.encode(desired),
            headers=headers,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(total=_DRIVER_TIMEOUT_S),
        ) as response:
            body = await _read_limited(response.content)
    except TimeoutError:
        raise DriverError(f"it gave no answer in {_DRIVER_TIMEOUT_S:g} s") from None
    except aiohttp.ClientError as error:
        raise DriverError(f"it could not be reached: {error}") from None
    if response.status != HTTPStatus.OK:
        raise DriverError(f"it answered {response.status}: {quote(body.decode(errors='replace'))}")
    try:
        applied = msgspec.json.decode(body, type=DriverReply).applied
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DriverError(f'its answer is not {{"applied": VERSION}}: {error}') from None
    if applied > desired.version:
        raise DriverError(f"it has applied version {applied}, but was asked for {desired.version}")
    return applied


async def _read_limited(content: aiohttp.StreamReader) -> bytes:
    body = b""
    while more := await content.read(_MAX_REPLY_BYTES - len(body)):
        body += more
    return body


async def _put_in_model(model: ModelledSwitches, fold: Fold, desired: DesiredFabric) -> int:
    return model.put(desired, fold.state.config.switches, time.monotonic())


async def _refuse(desired: DesiredFabric) -> int:
    raise DriverError("there is none; start the gateway with --fabric-driver")


class FabricReconciler:
    def __init__(self, log: Log, decider: Decider, driver: Driver) -> None:
        self._log = log
        self._decider = decider
        self._driver = driver
        self._failures = 0

    async def run(self) -> None:
        """Reconciles for one term of leadership. Each try sends the newest version, so none is queued."""
        fold = self._log.fold
        self._failures = 0
        while True:
            await self._log.wait_until(lambda: not self._log.is_midway and may_ask(fold.state))
            if desired := desired_fabric(fold.state):
                await self._send(desired)
                await self._pause(desired.version)

    async def _send(self, desired: DesiredFabric) -> None:
        try:
            report = ReportFabric(await self._driver(desired))
            self._failures = 0
        except DriverError as error:
            self._failures += 1
            if self._failures < _MAX_FAILURES:
                return
            if self._failures == _MAX_FAILURES:
                _logger.warning("the fabric driver failed, and is tried until it works: %s", error)
            report = ReportFabric(desired.version, str(error))
        if report.version > self._log.fold.state.fabric.confirmed:
            with contextlib.suppress(UnavailableError):  # the next try reports it again
                await self._decider.execute(report)

    async def _pause(self, version: int) -> None:
        fold = self._log.fold
        if self._failures:
            pause_s = min(_RETRY_AFTER_S * self._failures, _MAX_PAUSE_S)
        else:
            pause_s = _RESYNC_EVERY_S if fold.state.fabric.confirmed >= version else _RETRY_AFTER_S
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(pause_s):
                await self._log.wait_until(lambda: fold.state.fabric.version != version)
