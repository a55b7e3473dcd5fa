"""Checks, as a log is replayed, that jobs keep to their dependencies, their settings and the calendar."""

from collections.abc import Iterator, Sequence
from itertools import combinations

from spanloom_gateway.core.state.calendar import Entry
from spanloom_gateway.core.state.job import Attempt, Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.fold.fold import Event
from spanloom_schemas.log.decisions import (
    EntryAdded,
    EntryBegan,
    EntryMoved,
    GangPlaced,
    GangStopped,
    WriterStarted,
)
from spanloom_schemas.log.gang import AttemptId

# A round may put a stop off for a second, and a new leader begins that second again.
_MAX_OVERDUE_SECONDS = 3


class JobRules:
    """Each method yields breaches, in words."""

    def __init__(self) -> None:
        self._overdue_at: dict[AttemptId, set[int]] = {}  # the seconds in which a record left it running

    def after_event(self, state: RegionState, event: Event) -> Iterator[str]:
        match event:
            case GangPlaced(at_s, attempt) if gang := state.attempts.get(attempt):
                yield from _placed_too_soon(state, gang.job)
                for entry in _entries_in_the_way(state, gang, at_s):
                    if not _stays_on(entry, gang.job):
                        yield f"in the calendar's way: {attempt} is placed on the nodes of {entry.spec.name}"
            case GangStopped(at_s, attempt, "time_limit") if gang := state.attempts.get(attempt):
                if not _is_past_its_limit(gang, at_s):
                    yield f"stopped too soon: {attempt} has not reached its time limit"
            case EntryBegan(at_s, name) if at_s < state.calendar[name].spec.from_s:
                yield f"begun too soon: {name}"

    def after_record(self, state: RegionState, events: Sequence[Event]) -> Iterator[str]:
        """Counts records and not time, since there may have been no leader for long."""
        if any(isinstance(event, EntryAdded | EntryMoved) for event in events):
            for one, other in combinations(state.calendar.values(), 2):
                is_at_once = max(one.spec.from_s, other.spec.from_s) < min(one.spec.to_s, other.spec.to_s)
                is_shared = is_at_once and not one.nodes.keys().isdisjoint(other.nodes)
                if is_shared and (one.tenant or other.tenant):
                    yield f"booked twice: {one.spec.name} and {other.spec.name} share a node"
        has_round = not any(isinstance(event, WriterStarted | EntryAdded) for event in events)
        for gang in state.attempts.values() if has_round else ():
            if cause := _why_overdue(state, gang):
                seconds = self._overdue_at.setdefault(gang.id, set())
                seconds.add(int(state.now_s))
                if len(seconds) > _MAX_OVERDUE_SECONDS:
                    yield f"not stopped: {gang.id} {cause}"


def _placed_too_soon(state: RegionState, job: Job) -> Iterator[str]:
    if job.suspended:
        yield f"placed too soon: {job.id} is suspended"
    for name in job.spec.after:
        if state.jobs[name].outcome != "succeeded":
            yield f"placed too soon: {job.id} depends on {name}, which has not succeeded"


def _stays_on(entry: Entry, job: Job) -> bool:
    """A slice is placed anew at each change, and may keep the nodes that it has until it must leave."""
    return job.kind.name == "slice" and bool(job.runs) and entry.place.overlaps(job.runs[-1].placement)


def _is_past_its_limit(gang: Attempt, now_s: float) -> bool:
    limit_s = gang.job.spec.time_limit_s
    return bool(gang.run and limit_s and gang.run.start_s + limit_s <= now_s)


def _entries_in_the_way(state: RegionState, gang: Attempt, now_s: float) -> Iterator[Entry]:
    """No entry of a seed is far enough off, or long enough, to lend its nodes to jobs that merely save."""
    job, start_s = gang.job, gang.run.start_s if gang.run else now_s
    gone_by_s = start_s + (job.spec.time_limit_s or float("inf")) + state.grace_s(job)
    for entry in state.calendar.values() if job.is_charged else ():
        is_closed = entry.tenant != job.tenant and now_s < entry.spec.to_s and entry.spec.from_s < gone_by_s
        if is_closed and entry.place.overlaps(gang.placement):
            yield entry


def _why_overdue(state: RegionState, gang: Attempt) -> str | None:
    if gang.is_leaving or state.contact.unconfirmed or not state.is_reachable(gang):
        return None
    if gang.job.suspended:
        return "is suspended"
    if _is_past_its_limit(gang, state.now_s):
        return "is past its time limit"
    for entry in _entries_in_the_way(state, gang, state.now_s):
        if entry.ask_by_s(state.grace_s(gang.job)) <= state.now_s:
            return f"is in the way of {entry.spec.name}"
    return None
