"""The routes about slices. A slice is also a job, so the routes about jobs take its id too."""

from http import HTTPStatus

from aiohttp import web
from msgspec.structs import replace

from spanloom_gateway.api.http.routing import Call, RouteTable, reply
from spanloom_gateway.api.routes.changes import execute
from spanloom_gateway.api.routes.jobs import REQUEST_KEY, submit_spec
from spanloom_gateway.core.commands import Cancel, Change, RefusedError
from spanloom_gateway.core.queries.jobs import slice_list, slice_record
from spanloom_gateway.core.queries.slices import require_slice
from spanloom_schemas.api.jobs import SliceList, SliceView
from spanloom_schemas.spec.job import JobChange, JobSpec, SliceChange

_SLICE = "/v1/slices/{id}"
ROUTES = RouteTable()


@ROUTES.add(
    "POST",
    "/v1/slices",
    SliceView,
    status=HTTPStatus.CREATED,
    body=JobSpec,
    headers=REQUEST_KEY,
    needs="member",
    filtered=True,
)
async def _create(call: Call) -> web.Response:
    """Ask for a slice."""
    spec = await call.body(JobSpec)
    if spec.kind == "service":
        raise RefusedError("invalid_job", "kind: this route makes slices")
    job = await submit_spec(call, replace(spec, kind="slice"))
    response = reply(slice_record(call.gateway.state, job, call.reader), HTTPStatus.CREATED)
    response.headers["Location"] = _SLICE.format(id=job.id)
    return response


@ROUTES.add("GET", "/v1/slices", SliceList, needs="any", filtered=True)
async def _list(call: Call) -> web.Response:
    """List the slices that have not ended."""
    return reply(slice_list(call.gateway.state, call.reader))


@ROUTES.add("GET", _SLICE, SliceView, needs="any", filtered=True)
async def _read(call: Call) -> web.Response:
    """Read a slice."""
    return reply(slice_record(call.gateway.state, call.gateway.state.job(call.job_id), call.reader))


@ROUTES.add("PATCH", _SLICE, SliceView, body=SliceChange, needs="member", filtered=True)
async def _resize(call: Call) -> web.Response:
    """Resize a slice."""
    require_slice(call.gateway.state, call.job_id)
    change = await call.body(SliceChange)
    job = await execute(call, Change(call.actor, call.job_id, JobChange(gpus=change.gpus)))
    return reply(slice_record(call.gateway.state, job, call.reader))


@ROUTES.add("DELETE", _SLICE, SliceView, needs="member", filtered=True)
async def _delete(call: Call) -> web.Response:
    """End a slice, and cancel the jobs in it."""
    require_slice(call.gateway.state, call.job_id)
    job = await execute(call, Cancel(call.actor, call.job_id))
    return reply(slice_record(call.gateway.state, job, call.reader))
