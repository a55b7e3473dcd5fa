"""The routes about slices. A slice is also a job, so the routes about jobs take its id too."""

from http import HTTPStatus

from aiohttp import web
from msgspec.structs import replace

from spanloom_gateway.api.calls import ANSWER, Call, Route, reply
from spanloom_gateway.api.jobs import REQUEST_KEY, submit_spec
from spanloom_gateway.core.commands import Cancel, Change, RefusedError
from spanloom_gateway.core.queries.slices import slice_view
from spanloom_gateway.core.state.slices import Slice, as_slice
from spanloom_schemas.api.jobs import JobRecord, SliceList, SliceView
from spanloom_schemas.spec.job import JobChange, JobSpec, SliceChange

_ONE = "/v1/slices/{id}"


async def _create(call: Call) -> web.Response:
    spec = await call.body(JobSpec)
    if spec.kind == "service":
        raise RefusedError("invalid_job", "kind: this route makes slices")
    job = (await submit_spec(call, replace(spec, kind="slice")))[ANSWER]
    assert isinstance(job, JobRecord)
    response = reply(slice_view(call.gateway.state, _find(call, job.id)), HTTPStatus.CREATED)
    response.headers["Location"] = _ONE.format(id=job.id)
    return response


async def _list(call: Call) -> web.Response:
    state = call.gateway.state
    return reply(SliceList([slice_view(state, own) for own in state.slices.all()]))


async def _read(call: Call) -> web.Response:
    return reply(slice_view(call.gateway.state, _find(call, call.request.match_info["id"])))


async def _resize(call: Call) -> web.Response:
    own, change = _find(call, call.request.match_info["id"], to_act=True), await call.body(SliceChange)
    await call.gateway.execute(Change(call.actor, own.job.id, JobChange(gpus=change.gpus)))
    return await _read(call)


async def _delete(call: Call) -> web.Response:
    own = _find(call, call.request.match_info["id"], to_act=True)
    await call.gateway.execute(Cancel(call.actor, own.job.id))
    return await _read(call)


def _find(call: Call, job_id: str, *, to_act: bool = False) -> Slice:
    call.sight.require_job(job_id, to_act=to_act)
    if own := as_slice(call.gateway.state.job(job_id)):
        return own
    raise RefusedError("not_found", f"job {job_id!r} is not a slice")


ROUTES = (
    Route(
        "POST",
        "/v1/slices",
        _create,
        "Ask for a slice.",
        SliceView,
        HTTPStatus.CREATED,
        body=JobSpec,
        headers=REQUEST_KEY,
        needs="member",
    ),
    Route("GET", "/v1/slices", _list, "List the slices that have not ended.", SliceList, needs="any"),
    Route("GET", _ONE, _read, "Read a slice.", SliceView, needs="any"),
    Route("PATCH", _ONE, _resize, "Resize a slice.", SliceView, body=SliceChange, needs="member"),
    Route("DELETE", _ONE, _delete, "End a slice, and cancel the jobs in it.", SliceView, needs="member"),
)
