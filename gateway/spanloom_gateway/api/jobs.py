"""The routes about jobs."""

import secrets
from functools import lru_cache
from http import HTTPStatus
from typing import Annotated

from aiohttp import web
from msgspec import Meta

from spanloom_gateway.api.calls import Call, Route, reply
from spanloom_gateway.api.literals import secret_warnings
from spanloom_gateway.api.routes.offload import explained, planned
from spanloom_gateway.core.commands import Cancel, Change, RefusedError, Submit
from spanloom_gateway.core.queries import explain
from spanloom_gateway.core.queries.jobs import find_worker, job_page, job_record
from spanloom_gateway.core.queries.reasons import Reasons
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.runtime.process.tasks import TimeBudget
from spanloom_schemas.api.access import WARNING_HEADER
from spanloom_schemas.api.jobs import JobPage, JobRecord, JobState, Plan, Why
from spanloom_schemas.spec.job import JobChange, JobSpec
from spanloom_schemas.values import Count, Document, PositiveCount
from spanloom_schemas.wire.assignments import LogRequest

_ID_BYTES = 6
_MAX_SCANNED = 128  # jobs, between two chances for others to run
_BYTES = "application/octet-stream"
_KEY_HEADER = "Idempotency-Key"
_RequestKey = Annotated[str, Meta(pattern=r"^[ -~]+\Z", max_length=255)]
REQUEST_KEY = {_KEY_HEADER: _RequestKey}


class JobsQuery(Document, frozen=True):
    name: str | None = None
    tenant: str | None = None
    state: JobState | None = None
    array: str | None = None  # an id, like the next
    slice: str | None = None
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100
    cursor: str | None = None


class LogsQuery(Document, frozen=True):
    worker: Count = 0
    attempt: PositiveCount | None = None  # None: the latest
    offset: Count = 0


async def _submit(call: Call) -> web.Response:
    return await submit_spec(call, await call.body(JobSpec))


async def submit_spec(call: Call, spec: JobSpec) -> web.Response:
    """For a route that takes the REQUEST_KEY header."""
    key = call.header(_KEY_HEADER, _RequestKey)
    spec = call.sight.own_job(spec)
    state = call.gateway.state
    job = _new_id(state)
    await call.gateway.execute(Submit(call.actor, job, spec, key))
    if key and (first := state.jobs.request_keys[call.actor, key]) != job:
        earlier = state.jobs[first]
        if not call.caller.sees(earlier.tenant):  # the holder has another token, with other grants
            raise RefusedError("key_reused", f"this {_KEY_HEADER} was used for a different job")
        if earlier.submission.spec != spec:
            raise RefusedError("key_reused", f"this {_KEY_HEADER} was used for a different job, {first}")
        job = first
    reasons = _reasons_at(state, call.gateway.log.fold.sequence)
    response = reply(job_record(state, job, reasons), HTTPStatus.CREATED)
    response.headers["Location"] = f"/v1/jobs/{job}"
    return _with_warnings(response, spec)


@lru_cache(maxsize=1)
def _reasons_at(state: RegionState, sequence: int) -> Reasons:
    """The submissions of one record are answered together, and those that are alike share a search."""
    return Reasons(state)


def _with_warnings(response: web.Response, spec: JobSpec | JobChange) -> web.Response:
    response.headers.extend((WARNING_HEADER, warning) for warning in secret_warnings(spec))
    return response


def _new_id(state: RegionState) -> str:
    while (job := secrets.token_hex(_ID_BYTES)) in state.jobs:
        pass
    return job


async def _list(call: Call) -> web.Response:
    """A few jobs at a time, so that neither a long page nor a long search holds the gateway."""
    query, budget = call.query(JobsQuery), TimeBudget()
    jobs: list[JobRecord] = []
    cursor = query.cursor
    while True:
        # One more than is wanted, which shows that there is a next page, and where.
        page = _short_page(call, query, cursor, query.limit + 1 - len(jobs))
        jobs += page.jobs
        if len(jobs) > query.limit:
            return reply(JobPage(jobs[:-1], str(call.gateway.state.jobs[jobs[-1].id].number)))
        if (cursor := page.next) is None:
            return reply(JobPage(jobs, None))
        await budget.yield_if_spent()


def _short_page(call: Call, query: JobsQuery, cursor: str | None, limit: int) -> JobPage:
    state = call.gateway.state
    tenants = [query.tenant] if call.caller.sees_all else call.sight.subtrees_under(query.tenant)
    pages = [
        job_page(
            state,
            name=query.name,
            tenant=tenant,
            job_state=query.state,
            array=query.array,
            slice=query.slice,
            limit=limit,
            cursor=cursor,
            most_scanned=_MAX_SCANNED,
        )
        for tenant in tenants
    ]
    return _merged(state, pages, limit)


def _merged(state: RegionState, pages: list[JobPage], limit: int) -> JobPage:
    """A cursor is the number of the first job that is left out."""
    jobs = sorted((job for page in pages for job in page.jobs), key=lambda job: state.jobs[job.id].number)
    left_out = [state.jobs[job.id].number for job in jobs[limit:]]
    left_out += [int(page.next) for page in pages if page.next]
    return JobPage(jobs[:limit], str(min(left_out)) if left_out else None)


async def _read(call: Call) -> web.Response:
    return reply(job_record(call.gateway.state, _id(call)))


async def _change(call: Call) -> web.Response:
    change = await call.body(JobChange)
    await call.gateway.execute(Change(call.actor, _id(call), change))
    return _with_warnings(await _read(call), change)


async def _cancel(call: Call) -> web.Response:
    await call.gateway.execute(Cancel(call.actor, _id(call)))
    return await _read(call)


async def _why(call: Call) -> web.Response:
    return reply(await explained(call, _id(call), explain.why))


async def _logs(call: Call) -> web.Response:
    query = call.query(LogsQuery)
    cluster, attempt = find_worker(call.gateway.state, _id(call), query.worker, query.attempt)
    data = await call.gateway.read_worker_log(cluster, LogRequest(attempt, query.worker, query.offset))
    return web.Response(body=data, content_type=_BYTES)


async def _plan(call: Call) -> web.Response:
    asked = await call.body(JobSpec)
    spec = call.sight.own_job(asked)
    return _with_warnings(reply(await planned(call, spec)), spec)


def _id(call: Call) -> str:
    return call.request.match_info["id"]


ROUTES = (
    Route(
        "POST",
        "/v1/jobs",
        _submit,
        "Submit a job. The answer comes once it is in the log.",
        JobRecord,
        HTTPStatus.CREATED,
        body=JobSpec,
        headers=REQUEST_KEY,
        needs="member",
    ),
    Route("GET", "/v1/jobs", _list, "List jobs, a page at a time.", JobPage, query=JobsQuery, needs="any"),
    Route("GET", "/v1/jobs/{id}", _read, "Read a job.", JobRecord, needs="any"),
    Route(
        "PATCH",
        "/v1/jobs/{id}",
        _change,
        "Reprioritise, suspend or resume; resize a slice; scale or update a service.",
        JobRecord,
        body=JobChange,
        needs="member",
    ),
    Route("DELETE", "/v1/jobs/{id}", _cancel, "Cancel a job.", JobRecord, needs="member"),
    Route(
        "GET", "/v1/jobs/{id}/why", _why, "Say why a job waits, or why it is where it is.", Why, needs="any"
    ),
    Route(
        "GET",
        "/v1/jobs/{id}/logs",
        _logs,
        "Read a worker's output from an offset.",
        _BYTES,
        query=LogsQuery,
        needs="member",
    ),
    Route(
        "POST",
        "/v1/plans",
        _plan,
        "Say where a job would go now. Changes nothing.",
        Plan,
        body=JobSpec,
        needs="member",
    ),
)
