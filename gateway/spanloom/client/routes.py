"""Builds the request behind each of the clients' methods."""

import os
import urllib.parse
from collections.abc import Mapping, Sequence
from typing import TypedDict

from spanloom.client.address import is_header_safe
from spanloom.client.request import Request, T
from spanloom_schemas.api.access import TokenView
from spanloom_schemas.api.calendar import CalendarEntry, CalendarView
from spanloom_schemas.api.console import Position, QueueView
from spanloom_schemas.api.health import HealthView, Offender
from spanloom_schemas.api.jobs import Endpoints, JobPage, JobRecord, JobState, Plan, SliceList, Why
from spanloom_schemas.api.region import RegionView, TenantTree
from spanloom_schemas.api.timeline import Timeline
from spanloom_schemas.api.usage import UsageKey, UsageTable
from spanloom_schemas.api.workers import Output
from spanloom_schemas.errors import InputError
from spanloom_schemas.spec.calendar import EntrySpec
from spanloom_schemas.spec.job import JobSpec

Spec = JobSpec | Mapping[str, object]  # a mapping has the keys of a job file
Entry = EntrySpec | Mapping[str, object]
JobOrId = JobRecord | str


class Filters(TypedDict, total=False):
    name: str | None
    tenant: str | None
    submitted_by: str | None
    state: JobState | None
    array: str | None  # an id
    slice: str | None  # an id


class Changes(TypedDict, total=False):
    """The keys that may be changed after a submission, each in the form that it has in a job file."""

    priority: int
    suspended: bool
    time_limit_s: float  # 0 removes the limit
    gpus: int  # of a slice
    replicas: int  # this and the keys below apply to a service
    schedule: Mapping[str, object]
    rollout: Mapping[str, object]
    image: str
    command: Sequence[str]
    env: Mapping[str, object]  # merged; None removes a variable
    template: Mapping[str, object]
    roles: Sequence[Mapping[str, object]]
    per_cluster: Mapping[str, object]


REGION = Request("GET", "/v1/region", RegionView)
TENANTS = Request("GET", "/v1/tenants", TenantTree)
HEALTH = Request("GET", "/v1/health", HealthView)
SLICES = Request("GET", "/v1/slices", SliceList)
RENEWAL = Request("POST", "/v1/identity/renewals", TokenView)
CALENDAR = Request("GET", "/v1/calendar", CalendarView)
POSITION = Request("GET", "/v1/position", Position)

_PAGE_JOBS = 500
_KEY_BYTES = 16


def submit(spec: Spec, key: str | None) -> Request[JobRecord]:
    key = new_key() if key is None else _checked_key(key)
    return Request("POST", "/v1/jobs", JobRecord, _body(spec), key=key)


def resubmit(
    job: JobOrId, priority: int | None, time_limit_s: float | None, key: str | None
) -> Request[JobRecord]:
    key = new_key() if key is None else _checked_key(key)
    body = {"priority": priority, "time_limit_s": time_limit_s}
    return Request("POST", f"{job_path(job)}/resubmissions", JobRecord, body, key=key)


def any_route(
    method: str, path: str, response_type: type[T], body: object, query: Mapping[str, object], key: str
) -> Request[T]:
    # With no leading slash, the path would extend the host name, and the token would go to another host.
    if not (path.startswith("/") and is_header_safe(path)):
        raise InputError("expected one such as /v1/region, with any odd character escaped", source="path")
    return Request(method.upper(), path, response_type, body, query, key and _checked_key(key))


def plan(spec: Spec) -> Request[Plan]:
    return Request("POST", "/v1/plans", Plan, _body(spec))


def page(filters: Filters, cursor: str | None) -> Request[JobPage]:
    query = {**filters, "limit": _PAGE_JOBS, "cursor": cursor}
    return Request("GET", "/v1/jobs", JobPage, query=query)


def queue(limit: int) -> Request[QueueView]:
    return Request("GET", "/v1/queue", QueueView, query={"limit": limit})


def read(job: JobOrId) -> Request[JobRecord]:
    return Request("GET", job_path(job), JobRecord)


def change(job: JobOrId, changes: Changes) -> Request[JobRecord]:
    return Request("PATCH", job_path(job), JobRecord, changes)


def cancel(job: JobOrId) -> Request[JobRecord]:
    return Request("DELETE", job_path(job), JobRecord)


def why(job: JobOrId) -> Request[Why]:
    return Request("GET", f"{job_path(job)}/why", Why)


def timeline(job: JobOrId) -> Request[Timeline]:
    return Request("GET", f"{job_path(job)}/timeline", Timeline)


def endpoints(service: JobOrId) -> Request[Endpoints]:
    return Request("GET", f"{job_path(service)}/endpoints", Endpoints)


def output(
    job: JobRecord, worker: int, attempt: int | None, offset: int, tail: int | None
) -> Request[Output]:
    """Requests a worker's output. It pins the attempt, so that a restart cannot join two runs' output."""
    if attempt is None and job.runs:
        attempt = job.runs[-1].attempt
    query = {"worker": worker, "attempt": attempt, "offset": offset, "tail": tail}
    return Request("GET", f"{job_path(job)}/output", Output, query=query)


def add_entry(entry: Entry) -> Request[CalendarEntry]:
    """The same entry is only ever added once, so the key serves only to let the request be sent again."""
    body = dict(entry) if isinstance(entry, Mapping) else entry
    return Request("POST", "/v1/calendar", CalendarEntry, body, key=new_key())


def cancel_entry(name: str) -> Request[CalendarEntry]:
    return Request("DELETE", f"/v1/calendar/{segment(name)}", CalendarEntry)


def trust(cluster: str, node: str) -> Request[Offender]:
    return Request("DELETE", f"/v1/clusters/{segment(cluster)}/offenders/{segment(node)}", Offender)


def usage(by: Sequence[UsageKey], from_s: float | None, to_s: float | None) -> Request[UsageTable]:
    query = {"by": ",".join(by), "from_s": from_s, "to_s": to_s}
    return Request("GET", "/v1/audit/usage", UsageTable, query=query)


def events(since: int) -> Request[bytes]:
    return Request("GET", "/v1/events", bytes, query={"since": since})


def job_path(job: JobOrId) -> str:
    return f"/v1/jobs/{segment(job.id if isinstance(job, JobRecord) else job)}"


def segment(name: str) -> str:
    """Escapes a name for use in a path. A name from the command line may hold bytes that are not text."""
    return urllib.parse.quote(name, safe="", errors="replace")


def new_key() -> str:
    return os.urandom(_KEY_BYTES).hex()


def _checked_key(key: str) -> str:
    if not is_header_safe(key):
        raise InputError("expected one word of printable ASCII", source="key")
    return key


def _body(spec: Spec) -> object:
    return dict(spec) if isinstance(spec, Mapping) else spec
