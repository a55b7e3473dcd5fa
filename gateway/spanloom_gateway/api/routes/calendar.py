"""The routes about the calendar: bookings of GPUs, and maintenance."""

import time
from functools import partial
from http import HTTPStatus

from aiohttp import web

from spanloom_gateway.api.http.routing import Call, RouteTable, reply
from spanloom_gateway.api.routes.as_of import AsOf, is_now, query_as_of
from spanloom_gateway.api.routes.offload import answer
from spanloom_gateway.core.commands import AddEntry, CancelEntry, RefusedError
from spanloom_gateway.core.queries.calendar import calendar_view, entry_view
from spanloom_gateway.core.queries.visibility import Reader
from spanloom_gateway.core.state.region import RegionState
from spanloom_schemas.api.calendar import CalendarEntry, CalendarView
from spanloom_schemas.errors import describe_unknown
from spanloom_schemas.spec.calendar import EntrySpec

ROUTES = RouteTable()


@ROUTES.add("GET", "/v1/calendar", CalendarView, query=AsOf, needs="any", filtered=True)
async def _list(call: Call) -> web.Response:
    """List the bookings and maintenance that have not ended."""
    if is_now(call, point := call.query(AsOf)):
        return reply(await answer(call, lambda state: calendar_view(state, time.time(), call.reader)))
    return reply(await query_as_of(call, point, partial(_calendar_then, call.reader)))


def _calendar_then(reader: Reader, state: RegionState) -> CalendarView:
    return calendar_view(state, state.now_s, reader)


@ROUTES.add("POST", "/v1/calendar", CalendarEntry, status=HTTPStatus.CREATED, body=EntrySpec)
async def _add(call: Call) -> web.Response:
    """Book GPUs for a tenant, or plan maintenance.

    The same body sent again changes nothing.
    """
    spec = await call.body(EntrySpec)
    await call.gateway.execute(AddEntry(call.actor, spec))
    return reply(_find(call, spec.name), HTTPStatus.CREATED)


@ROUTES.add("DELETE", "/v1/calendar/{entry}", CalendarEntry)
async def _cancel(call: Call) -> web.Response:
    """Cancel a booking or maintenance, or end it early."""
    view = _find(call, name := call.request.match_info["entry"])
    await call.gateway.execute(CancelEntry(call.actor, name))
    return reply(view)


def _find(call: Call, name: str) -> CalendarEntry:
    state = call.gateway.state
    if name not in state.calendar:
        raise RefusedError("not_found", describe_unknown("entry", name, state.calendar))
    return entry_view(state, state.calendar[name], time.time())
