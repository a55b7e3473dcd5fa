"""The console's paged lists. A page ends early, perhaps empty, rather than hold up the event loop."""

import time
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal, TypeVar

from msgspec import Meta

from spanloom_gateway.api.routes.as_of import AsOf
from spanloom_gateway.core.queries.console import Stage, belongs_to, holdings_of, stage_of, summary_of
from spanloom_gateway.core.queries.jobs import state_of
from spanloom_gateway.core.queries.reasons import Reasons
from spanloom_gateway.core.queries.visibility import AUDITOR, Reader, is_within
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.queue import age
from spanloom_gateway.core.state.region import RegionState
from spanloom_schemas.api.console import HoldingPage, JobSummary, Roster
from spanloom_schemas.api.jobs import JobState

Row = TypeVar("Row")
Order = Literal["oldest", "newest"]

_PAGE_S = 0.01
_MAX_HOLDINGS = 2000


class HoldingsQuery(AsOf, frozen=True):
    cursor: Annotated[str, Meta(pattern=r"^[0-9]{1,18}\Z")] | None = None


class SummaryQuery(HoldingsQuery, frozen=True):
    stage: Stage | None = None
    state: JobState | None = None
    tenant: str | None = None
    submitted_by: str | None = None
    parent: str | None = None  # the id of a slice, an array or a service
    text: str = ""  # part of a name, or the start of an id
    order: Order = "oldest"
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100


def holdings_page(query: HoldingsQuery, state: RegionState, reader: Reader = AUDITOR) -> HoldingPage:
    rows, cursor = _page(state, partial(holdings_of, reader=reader), "oldest", _MAX_HOLDINGS, query.cursor)
    gangs = [gang for row in rows for gang in row]
    return HoldingPage(
        [holding for holding, is_claim in gangs if not is_claim],
        cursor,
        [holding for holding, is_claim in gangs if is_claim],
    )


def summary_page(query: SummaryQuery, state: RegionState, reader: Reader = AUDITOR) -> Roster:
    """Returns a page of the reader's jobs that match the query."""
    reasons, text = Reasons(state), query.text.casefold()
    parent = state.jobs.get(query.parent or "")

    def row_of(job: Job) -> JobSummary | None:
        is_wanted = (
            (text in job.spec.name.casefold() or job.id.startswith(text))
            and (query.stage is None or query.stage == stage_of(job))
            and (query.state is None or query.state == state_of(job))
            and (query.parent is None or (parent is not None and belongs_to(job, parent)))
            and (query.tenant is None or is_within(job.tenant, query.tenant))
            and reader.sees(job.tenant)
            and query.submitted_by in (None, job.submission.actor)
        )
        return summary_of(state, job, reader, reasons) if is_wanted else None

    return Roster(*_page(state, row_of, query.order, query.limit, query.cursor))


def _page(
    state: RegionState, row_of: Callable[[Job], Row | None], order: Order, limit: int, cursor: str | None
) -> tuple[list[Row], str | None]:
    """Returns a page's rows and the next cursor, which is the number of the first job not yet looked at."""
    jobs, deadline_s = state.jobs.by_age, time.perf_counter() + _PAGE_S
    if order == "oldest":
        indices = range(bisect_left(jobs, int(cursor or 0), key=age), len(jobs))
    else:
        indices = range(bisect_right(jobs, int(cursor or state.jobs.submissions), key=age) - 1, -1, -1)
    rows: list[Row] = []
    for at in indices:
        if len(rows) == limit or (at != indices.start and time.perf_counter() > deadline_s):
            return rows, str(jobs[at].number)
        if (row := row_of(jobs[at])) is not None:
            rows.append(row)
    return rows, None
