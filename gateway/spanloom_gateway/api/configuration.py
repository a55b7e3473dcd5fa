"""The routes about changing the region."""

import asyncio

from aiohttp import web

from spanloom_gateway.api.calls import Call, Route, reply
from spanloom_gateway.core.commands import RefusedError
from spanloom_schemas.api.region import ChangeReport
from spanloom_schemas.errors import InputError, quote
from spanloom_schemas.parsing.documents import parse_json
from spanloom_schemas.spec.region import RegionChange
from spanloom_schemas.spec.region_checks import check_change
from spanloom_schemas.values import Document

_MAX_REGION_BYTES = 16 * 1024 * 1024  # it names every node


class ApplyQuery(Document, frozen=True):
    dry_run: bool = False


async def _apply(call: Call) -> web.Response:
    query, change = call.query(ApplyQuery), await _read_change(call.request)
    if change.name != (name := call.gateway.state.config.name):
        raise InputError(f"this gateway serves region {quote(name)}, not {quote(change.name)}")
    check_change(change)
    if query.dry_run:
        return reply(await call.gateway.changes.dry_run(change))
    # A caller that hangs up must not leave a change in the log that the local edges never hear of.
    return reply(await asyncio.shield(call.gateway.changes.apply(call.actor, change)))


async def _read_change(request: web.Request) -> RegionChange:
    try:
        return parse_json(await request.clone(client_max_size=_MAX_REGION_BYTES).read(), RegionChange)
    except web.HTTPRequestEntityTooLarge:
        raise RefusedError("too_large", f"a region may take {_MAX_REGION_BYTES} bytes at most") from None


ROUTES = (
    Route(
        "PUT",
        "/v1/region",
        _apply,
        "Replace the tenants, policy, storage, clusters and links, or say what that would do.",
        ChangeReport,
        body=RegionChange,
        query=ApplyQuery,
    ),
)
