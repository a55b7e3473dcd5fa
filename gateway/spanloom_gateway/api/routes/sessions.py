"""The routes of sessions, in which a job's owner runs a command inside one of its workers.

A gateway keeps nothing of a session, so any gateway can answer any of its requests.
"""

import re
import secrets
from http import HTTPStatus
from typing import Any

from aiohttp import web

from spanloom_gateway.api.http.routing import Call, RouteTable, reply
from spanloom_gateway.api.routes.changes import execute
from spanloom_gateway.core.commands import OpenSession, RefusedError
from spanloom_gateway.core.decide.handlers.sessions import require_owner
from spanloom_gateway.core.queries.jobs import find_worker
from spanloom_schemas.values import Count, Document
from spanloom_schemas.wire.sessions import SessionInput, SessionRequest, SessionSpec, SessionState

_ID = re.compile(r"([0-9]{1,13})-([0-9]{1,13})-[0-9a-f]{16}")  # the attempt, the worker, and chance
_ONE = "/v1/jobs/{id}/sessions/{session}"
_OWNERS: dict[str, Any] = {"needs": "member", "filtered": True}
ROUTES = RouteTable()


class OutputQuery(Document, frozen=True):
    batch: Count = 0


@ROUTES.add(
    "POST", "/v1/jobs/{id}/sessions", SessionState, status=HTTPStatus.CREATED, body=SessionSpec, **_OWNERS
)
async def _open(call: Call) -> web.Response:
    """Run a command inside a worker of your own job. It starts once the session is in the log.

    It ends after 15 s with no request.
    """
    require_owner(call.gateway.state.job(call.job_id), call.actor)
    spec = await call.body(SessionSpec)
    _, attempt = find_worker(call.gateway.state, call.job_id, spec.worker)
    session = f"{attempt.number}-{spec.worker}-{secrets.token_hex(8)}"
    await execute(
        call, OpenSession(call.actor, call.job_id, attempt, spec.worker, session, bool(spec.terminal))
    )
    return reply(await _ask_edge(call, session, open=spec), HTTPStatus.CREATED)


@ROUTES.add("PUT", f"{_ONE}/input", SessionState, body=SessionInput, **_OWNERS)
async def _write(call: Call) -> web.Response:
    """Send a session input, or its terminal's new size.

    It takes up to 128 KiB. Send again what lies past the answer's `input_offset`.
    """
    given = await call.body(SessionInput)
    return reply(await _ask_edge(call, call.request.match_info["session"], write=given))


@ROUTES.add("GET", f"{_ONE}/output", SessionState, query=OutputQuery, **_OWNERS)
async def _read(call: Call) -> web.Response:
    """Wait briefly for a session's next batch of output, or its end.

    That is up to 2 s. The last answer has `exit_code` or `error`.
    """
    batch = call.query(OutputQuery).batch
    return reply(await _ask_edge(call, call.request.match_info["session"], read=batch))


@ROUTES.add("DELETE", _ONE, SessionState, **_OWNERS)
async def _close(call: Call) -> web.Response:
    """End a session, and kill its command."""
    return reply(await _ask_edge(call, call.request.match_info["session"]))


async def _ask_edge(call: Call, session: str, **what: Any) -> SessionState:
    require_owner(call.gateway.state.job(call.job_id), call.actor)
    if not (parts := _ID.fullmatch(session)):
        raise RefusedError("not_found", "there is no such session")
    cluster, attempt = find_worker(call.gateway.state, call.job_id, int(parts[2]), int(parts[1]))
    with call.meter.streaming():
        return await call.gateway.ask_session(cluster, SessionRequest(session, attempt, **what))
