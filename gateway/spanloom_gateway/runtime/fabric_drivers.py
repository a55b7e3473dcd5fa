"""The ways to apply a desired fabric: an operator's controller over HTTP, a model of one, or not at all."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from http import HTTPStatus

import aiohttp
import msgspec

from spanloom_gateway.audit.fold import Fold
from spanloom_gateway.core.circuits.model import ModelledSwitches
from spanloom_schemas.fabric import DesiredFabric, DriverAddress, DriverReply
from spanloom_schemas.wording import quote

_ANSWER_WITHIN_S = 5.0
_MAX_REPLY_BYTES = 4096

# Gives the newest version that is in effect. Raises DriverError.
Driver = Callable[[DesiredFabric], Awaitable[int]]


class DriverError(Exception):
    """Its text enters the log and reaches the owners of the jobs that waited."""


def choose_driver(address: DriverAddress | None, fold: Fold, *, is_local: bool) -> Driver:
    """A deployed gateway never takes the model's word for it that a real switch is set."""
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
            timeout=aiohttp.ClientTimeout(total=_ANSWER_WITHIN_S),
        ) as response:
            body = await _beginning(response.content)
    except TimeoutError:
        raise DriverError(f"it gave no answer in {_ANSWER_WITHIN_S:g} s") from None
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


async def _beginning(content: aiohttp.StreamReader) -> bytes:
    body = b""
    while more := await content.read(_MAX_REPLY_BYTES - len(body)):
        body += more
    return body


async def _put_in_model(model: ModelledSwitches, fold: Fold, desired: DesiredFabric) -> int:
    return model.put(desired, fold.state.config.switches, time.monotonic())


async def _refuse(desired: DesiredFabric) -> int:
    raise DriverError("there is none; start the gateway with --fabric-driver")
