"""The calendar as a reader may see it, and what it means for one job."""

from collections.abc import Iterator
from datetime import UTC, datetime

from spanloom_gateway.core import effort
from spanloom_gateway.core.decide.calendar.planning import (
    Obstacle,
    gangs_on,
    gpus_short,
    must_leave,
    obstacle_of,
)
from spanloom_gateway.core.decide.scheduler.nomination import in_free_room
from spanloom_gateway.core.decide.transaction import Nomination, Transaction
from spanloom_gateway.core.placement.search import find_any_placement
from spanloom_gateway.core.queries.visibility import AUDITOR, Reader
from spanloom_gateway.core.state.calendar import Entry, can_make_way, notice_s
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_schemas.api.calendar import CalendarEntry, CalendarView
from spanloom_schemas.errors import count
from spanloom_schemas.log.reasons import Reason

_NODES_PER_STEP = 4  # with the gangs on them


def calendar_view(state: RegionState, now_s: float, reader: Reader = AUDITOR) -> CalendarView:
    entries = sorted(state.calendar.values(), key=lambda entry: entry.spec.from_s)
    effort.spend(sum(len(entry.nodes) for entry in entries) // _NODES_PER_STEP)
    return CalendarView([entry_view(state, entry, now_s, reader) for entry in entries])


def entry_view(state: RegionState, entry: Entry, now_s: float, reader: Reader = AUDITOR) -> CalendarEntry:
    spec, is_shown = entry.spec, entry.tenant is None or reader.sees(entry.tenant)
    at_risk = (
        gang.job.id
        for gang in gangs_on(state, entry.nodes)
        if reader.sees(gang.job.tenant) and obstacle_of(state, entry, gang, now_s) >= Obstacle.UNSAVED
    )
    return CalendarEntry(
        name=spec.name if is_shown else None,
        kind="booking" if spec.booking else "maintenance",
        tenant=entry.tenant if is_shown else None,
        from_s=spec.from_s,
        to_s=spec.to_s,
        state="active" if entry.has_begun else "planned",
        gpus=spec.booking.gpus if spec.booking else entry.gpus,
        gpus_short=gpus_short(state, entry, now_s),
        nodes={cluster: list(names) for cluster, names in entry.names.items()},
        jobs_at_risk=list(dict.fromkeys(at_risk)),
        made_by=entry.added.actor if is_shown else None,
    )


def why_kept_out(state: RegionState, job: Job, entries: list[Entry]) -> Reason | None:
    """For a job that has room: returns a reason if all that room is in these entries. It names no tenant."""
    with Transaction(state, state.now_s, find_any_placement) as tx, tx.minding_calendar(job):
        if isinstance(in_free_room(tx, job, None), Nomination):
            return None
    first = min(entries, key=lambda entry: entry.spec.from_s)
    cures = []
    if not first.has_begun and first.ask_by_s(state.grace_s(job)) > state.now_s:
        cures.append("with a `time_limit_s` that ends first")
    if job.spec.preemptible and not can_make_way(job):
        cures.append("if it could save (`checkpoint_on_request` or `checkpoint_every_s`)")
    cure = f"; it could use them {', or '.join(cures)}" if cures else ""
    return Reason("behind_calendar", f"the free GPUs are {_purpose(first)}{cure}")


def calendar_stop(state: RegionState, job: Job, now_s: float) -> tuple[str, float] | None:
    """Returns a sentence on the first entry for which a running job will be stopped, and the latest time."""
    gang = job.attempt
    if not (gang and gang.is_active and job.spec.preemptible):
        return None
    nodes = gang.footprint.all_nodes()
    in_the_way = (
        entry
        for entry in state.calendar.values()
        if not nodes.isdisjoint(entry.nodes) and must_leave(state, entry, gang, now_s)
    )
    if (first := min(in_the_way, key=lambda entry: entry.spec.from_s, default=None)) is None:
        return None
    at_s = first.ask_by_s(state.grace_s(job))
    when = "by" if notice_s(job) else "at"
    return f"Some of its nodes are {_purpose(first)}. It will be asked to stop {when} {_time(at_s)}.", at_s


def own_entries(state: RegionState, job: Job) -> Iterator[str]:
    for entry in state.calendar.values():
        if entry.spec.booking and entry.tenant == job.tenant:
            yield f"Its tenant has booked {count(entry.spec.booking.gpus, 'GPU')} {_period(entry)}."


def _purpose(entry: Entry) -> str:
    return f"{'booked for another tenant' if entry.tenant else 'due for maintenance'} {_period(entry)}"


def _period(entry: Entry) -> str:
    return f"from {_time(entry.spec.from_s)} to {_time(entry.spec.to_s)}"


def _time(time_s: float) -> str:
    return f"{datetime.fromtimestamp(time_s, UTC):%Y-%m-%dT%H:%MZ}"
