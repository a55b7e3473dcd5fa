"""The routes about jobs. Services and arrays are submitted, read and changed as any job is."""

import secrets
from functools import lru_cache, partial
from http import HTTPStatus
from typing import Annotated

import msgspec
from aiohttp import web
from msgspec import Meta
from msgspec.structs import replace

from spanloom_gateway.api.auth.limits import Service
from spanloom_gateway.api.http.routing import Call, RouteTable, reply
from spanloom_gateway.api.routes.as_of import AsOf, is_now, query_as_of
from spanloom_gateway.api.routes.changes import execute
from spanloom_gateway.api.routes.estimates import why_with_estimate, with_estimates
from spanloom_gateway.api.routes.offload import answer, explain_job, plan_job
from spanloom_gateway.api.routes.secret_warnings import secret_warnings
from spanloom_gateway.core.commands import Cancel, Change, RefusedError, Submit
from spanloom_gateway.core.decide.completion import completed
from spanloom_gateway.core.queries import explain
from spanloom_gateway.core.queries.jobs import job_page, record_of
from spanloom_gateway.core.queries.queue import queue_view
from spanloom_gateway.core.queries.reasons import Reasons
from spanloom_gateway.core.queries.resubmission import spec_to_resubmit
from spanloom_gateway.core.queries.services import endpoints
from spanloom_gateway.core.queries.timeline import timeline
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_schemas.api.access import WARNING_HEADER
from spanloom_schemas.api.console import QueueView
from spanloom_schemas.api.jobs import Endpoints, JobPage, JobRecord, JobState, Plan, Resubmission, Why
from spanloom_schemas.api.timeline import Timeline
from spanloom_schemas.spec.job import JobChange, JobSpec
from spanloom_schemas.values import Document

_ID_BYTES = 6
_MAX_PAGE_BYTES = 8 * 2**20
_LISTING = Service("listing", places=4)
_KEY_HEADER = "Idempotency-Key"
_RequestKey = Annotated[str, Meta(pattern=r"^[ -~]+\Z", max_length=255)]
REQUEST_KEY = {_KEY_HEADER: _RequestKey}
ROUTES = RouteTable()


class QueueQuery(AsOf, frozen=True):
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100


class JobsQuery(Document, frozen=True):
    name: str | None = None
    tenant: str | None = None
    submitted_by: str | None = None
    state: JobState | None = None
    array: str | None = None  # an id, like the next
    slice: str | None = None
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100
    cursor: str | None = None


@ROUTES.add(
    "POST",
    "/v1/jobs",
    JobRecord,
    status=HTTPStatus.CREATED,
    body=JobSpec,
    headers=REQUEST_KEY,
    needs="member",
    filtered=True,
)
async def _submit(call: Call) -> web.Response:
    """Submit a job. The answer comes once it is in the log."""
    spec = await call.body(JobSpec)
    return _with_warnings(_created(call, await submit_spec(call, spec)), spec)


@ROUTES.add(
    "POST",
    "/v1/jobs/{id}/resubmissions",
    JobRecord,
    status=HTTPStatus.CREATED,
    body=Resubmission,
    headers=REQUEST_KEY,
    needs="member",
    filtered=True,
)
async def _resubmit(call: Call) -> web.Response:
    """Submit a job that has ended again, as a new job."""
    asked = await call.body(Resubmission) if call.request.body_exists else Resubmission()
    state = call.gateway.state
    spec = spec_to_resubmit(state, state.job(call.job_id), asked, call.actor, call.reader)
    return _created(call, await submit_spec(call, spec, len(msgspec.json.encode(spec))))


def _created(call: Call, job: Job) -> web.Response:
    state = call.gateway.state
    reasons = _reasons_at(state, call.gateway.log.fold.sequence)
    response = reply(record_of(state, job, call.reader, reasons), HTTPStatus.CREATED)
    response.headers["Location"] = f"/v1/jobs/{job.id}"
    return response


async def submit_spec(call: Call, spec: JobSpec, unsent_bytes: int = 0) -> Job:
    """Submits a job, and returns it. If the request repeats a REQUEST_KEY, that is the first job."""
    key, state = call.header(_KEY_HEADER, _RequestKey), call.gateway.state
    spec, job_id = call.caller.with_tenant(state, spec), _new_id(state)
    job = await execute(call, Submit(call.actor, job_id, spec, key), unsent_bytes)
    if not call.reader.sees(job.tenant):  # the holder has another token, with other grants
        raise RefusedError("key_reused", f"this {_KEY_HEADER} was used for a different job")
    if job.id != job_id and job.submission.spec not in (spec, completed(state, spec)):
        raise RefusedError("key_reused", f"this {_KEY_HEADER} was used for a different job, {job.id}")
    return job


def _reply_with(call: Call, job: Job) -> web.Response:
    return reply(record_of(call.gateway.state, job, call.reader, Reasons(call.gateway.state)))


@lru_cache(maxsize=1)
def _reasons_at(state: RegionState, sequence: int) -> Reasons:
    """Returns one `Reasons` for all of a record's submissions, so that similar jobs share a search."""
    return Reasons(state)


def _with_warnings(response: web.Response, spec: JobSpec | JobChange) -> web.Response:
    for warning in secret_warnings(spec):
        response.headers.add(WARNING_HEADER, warning)
    return response


def _new_id(state: RegionState) -> str:
    while (job_id := secrets.token_hex(_ID_BYTES)) in state.jobs:
        pass
    return job_id


@ROUTES.add("GET", "/v1/jobs", JobPage, query=JobsQuery, needs="any", filtered=True)
async def _list(call: Call) -> web.Response:
    """List jobs, a page at a time."""
    query, cursor = call.query(JobsQuery), None
    call.caller.require_listable(query.tenant)
    rows: list[msgspec.Raw] = []
    size = 0
    # A tenant's long pages are made a few at a time, since each takes memory until it is whole.
    async with call.meter.queued_for(_LISTING):
        while True:
            await call.meter.pace()
            call.meter.check_memory()
            page = job_page(
                call.gateway.state,
                call.reader,
                name=query.name,
                tenant=query.tenant,
                submitted_by=query.submitted_by,
                job_state=query.state,
                array=query.array,
                slice=query.slice,
                limit=query.limit - len(rows),
                cursor=cursor or query.cursor,
                should_pause=call.meter.has_run_long,
            )
            encoded = list(map(msgspec.json.encode, page.jobs))
            rows += map(msgspec.Raw, encoded)
            size += sum(map(len, encoded))
            # A full page goes on until the next match, so that the last page has no cursor.
            is_done = len(rows) == query.limit and not page.jobs and page.next == cursor
            if page.next is None or is_done or size > _MAX_PAGE_BYTES:
                return reply({"jobs": rows, "next": page.next})
            cursor = page.next


@ROUTES.add("GET", "/v1/queue", QueueView, query=QueueQuery, needs="any", filtered=True)
async def _queue(call: Call) -> web.Response:
    """List the first waiting jobs in the order of their turns, with estimated starts."""
    query = call.query(QueueQuery)
    question = partial(queue_view, reader=call.reader, limit=query.limit)
    if not is_now(call, query):
        return reply(await query_as_of(call, query, question))
    view = await answer(call, question)
    return reply(replace(view, jobs=await with_estimates(call, view.jobs)))


@ROUTES.add("GET", "/v1/jobs/{id}", JobRecord, needs="any", filtered=True)
async def _read(call: Call) -> web.Response:
    """Read a job."""
    return _reply_with(call, call.gateway.state.job(call.job_id))


@ROUTES.add("PATCH", "/v1/jobs/{id}", JobRecord, body=JobChange, needs="member", filtered=True)
async def _change(call: Call) -> web.Response:
    """Change a priority or a time limit; suspend or resume; resize a slice; scale or update a service."""
    change = await call.body(JobChange)
    job = await execute(call, Change(call.actor, call.job_id, change))
    return _with_warnings(_reply_with(call, job), change)


@ROUTES.add("DELETE", "/v1/jobs/{id}", JobRecord, needs="member", filtered=True)
async def _cancel(call: Call) -> web.Response:
    """Cancel a job."""
    return _reply_with(call, await execute(call, Cancel(call.actor, call.job_id)))


@ROUTES.add("GET", "/v1/jobs/{id}/timeline", Timeline, query=AsOf, needs="any", filtered=True)
async def _timeline(call: Call) -> web.Response:
    """List a job's runs, with why each ended and what was lost."""
    if not is_now(call, point := call.query(AsOf)):
        return reply(
            await query_as_of(call, point, partial(timeline, job_id=call.job_id, reader=call.reader))
        )
    found = await explain_job(call, timeline)
    (job,) = await with_estimates(call, [found.job])
    return reply(replace(found, job=job))


@ROUTES.add("GET", "/v1/jobs/{id}/why", Why, needs="any", filtered=True)
async def _why(call: Call) -> web.Response:
    """Say why a job waits, or why it is where it is."""
    return reply(await why_with_estimate(call, await explain_job(call, explain.why)))


@ROUTES.add("GET", "/v1/jobs/{id}/endpoints", Endpoints, needs="any", filtered=True)
async def _endpoints(call: Call) -> web.Response:
    """List a service's ready replicas."""
    return reply(endpoints(call.gateway.state, call.job_id))


@ROUTES.add("POST", "/v1/plans", Plan, body=JobSpec, needs="member", filtered=True)
async def _plan(call: Call) -> web.Response:
    """Say where a job would go now. Changes nothing."""
    requested = await call.body(JobSpec)
    spec = call.caller.with_tenant(call.gateway.state, requested)
    return _with_warnings(reply(await plan_job(call, spec)), spec)
