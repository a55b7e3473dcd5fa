"""Builds the next record of the log. The runtime, the simulator and the fault simulation all call this."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain, islice
from math import inf

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from spanloom_gateway.core.commands import (
    AddEntry,
    CancelEntry,
    Command,
    Configure,
    RefusedError,
    Schedule,
    Submit,
)
from spanloom_gateway.core.decide.dispatch import decide
from spanloom_gateway.core.decide.memory import LeaderMemory
from spanloom_gateway.core.decide.round import next_deadline_s
from spanloom_gateway.core.placement.search import Search, find_placement
from spanloom_gateway.core.state.region import RegionState
from spanloom_schemas.log.decisions import (
    Decision,
    GangPlaced,
    GangStopped,
    JobChanged,
    JobFailed,
    JobSubmitted,
    ReportsDated,
    ServiceUpdated,
    VettingBegan,
    subject_of,
)
from spanloom_schemas.log.packing import MAX_MESSAGE_BYTES
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.values import TraceContext

# Counted before compression. The rest is room for the record's own fields.
_BUDGET_BYTES = MAX_MESSAGE_BYTES - 4096
_SEAL_BYTES = 256  # a digest, a salt and their keys
_MAX_COMMANDS = 128  # so that applying them, and then answering them, each make a short turn
_RETRY_ROUND_S = 1.0
_OVERSIZED = Reason("too_large", "its placement is too large for one record of the log; use fewer workers")
_SCHEDULE = Schedule()
# Anything else in the same record would be decided on the configuration, or the calendar, before it.
_ALONE = (Configure, AddEntry, CancelEntry)
_decoder = msgspec.json.Decoder(list[Decision])

Fits = Callable[[list[Decision]], bool]  # whether the log takes a record of just these events


class Proposal(Struct):
    """The events of one record, and what became of the commands."""

    events: list[Decision] = field(default_factory=list)
    traces: dict[str, TraceContext] = field(default_factory=dict)  # by job
    # For each command that was taken, in order: None, its RefusedError, or whatever else it raised.
    outcomes: list[Exception | None] = field(default_factory=list)
    round_error: Exception | None = None
    job_errors: dict[str, Exception] = field(default_factory=dict)  # by job; the events fail each of these
    size_bytes: int = 0

    def postpone(self, delay_s: float) -> None:
        """Dates the events later, so that the time taken to decide them shortens no grace and no timeout."""
        for at, event in enumerate(self.events):
            times_s = {key: getattr(event, key) for key in _postponed_keys(type(event))}
            self.events[at] = replace(
                event, **{key: time_s + delay_s for key, time_s in times_s.items() if time_s is not None}
            )


@cache
def _postponed_keys(kind: type[Struct]) -> list[str]:
    return [key for key in kind.__struct_fields__ if key == "at_s" or key.endswith("_by_s")]


def next_record(
    state: RegionState,
    memory: LeaderMemory,
    commands: Iterable[tuple[Command, TraceContext | None]],
    now_s: float,
    *,
    fits: Fits | None,
    search: Search = find_placement,
    with_round: bool = True,
) -> Proposal:
    """Runs a round if one is due, and then takes commands in order for as long as they may share its record.

    All are decided on the same state, so apply the events before the next call. Commands with no outcome
    must be passed again. With no `fits` the record is not stored, and so may have any size.
    """
    proposal, pending = Proposal(), islice(commands, _MAX_COMMANDS)
    first = next(pending, None)
    if first and isinstance(first[0], _ALONE):
        _add_command(proposal, state, *first, now_s, fits)
        if proposal.events:
            return proposal
        first = next(pending, None)
    if with_round:
        _add_round(proposal, state, memory, now_s, fits, search)
    for command, trace in chain([first], pending) if first else ():
        if isinstance(command, _ALONE) or not _add_command(proposal, state, command, trace, now_s, fits):
            break
        if isinstance(command, Submit) and command.spec.array and proposal.outcomes[-1] is None:
            break  # applying many would hold the thread, and together they could pass their tenant's limits
    return proposal


def _add_round(
    proposal: Proposal,
    state: RegionState,
    memory: LeaderMemory,
    now_s: float,
    fits: Fits | None,
    search: Search,
) -> None:
    if memory.round_version == state.version and (memory.next_round_s is None or now_s < memory.next_round_s):
        return
    if _only_reports_came(state, memory, now_s):
        memory.round_version, memory.next_round_s = state.version, memory.rests_until_s
        _add(proposal, [ReportsDated(now_s)] if state.attempts.undated else [], {}, fits)
        return
    # Unless a later deadline is found: neither an error nor a deadline left unmet may spin the caller's loop.
    memory.round_version, memory.next_round_s = state.version, now_s + _RETRY_ROUND_S
    try:
        events = decide(state, _SCHEDULE, now_s, memory, search)
        proposal.job_errors = memory.job_errors
        if events:
            _add_what_fits(proposal, events, now_s, fits)
        elif (deadline_s := next_deadline_s(state, memory, now_s)) is None or deadline_s > now_s:
            memory.next_round_s = memory.rests_until_s = deadline_s
            memory.rested_at = state.version - state.reports
    except Exception as error:
        proposal.round_error = error


def _only_reports_came(state: RegionState, memory: LeaderMemory, now_s: float) -> bool:
    """Whether a round would do no more than date some checkpoints, which jobs report all the time."""
    if memory.rested_at != state.version - state.reports or (memory.rests_until_s or inf) <= now_s:
        return False
    return now_s < memory.awaits_saves_from_s or bool(state.attempts.undated)


def _add_what_fits(proposal: Proposal, events: list[Decision], now_s: float, fits: Fits | None) -> None:
    """Adds a round whole if it is within the budget and can be read back, or else group by group."""
    if fits is None:
        proposal.events += events
        return
    with suppress(RefusedError, msgspec.ValidationError):
        if _add(proposal, events, {}, lambda _: False):
            return
    for group in _atomic_groups(events):
        if not _add_group(proposal, group, now_s, fits):
            break


def _add_group(proposal: Proposal, group: list[Decision], now_s: float, fits: Fits) -> bool:
    try:
        return _add(proposal, group, {}, fits)
    except RefusedError:
        # A gang that can never be recorded fails, or it would block every round.
        jobs = [event.attempt.job for event in group if isinstance(event, GangPlaced)]
        jobs += [event.job for event in group if isinstance(event, VettingBegan)]
        _add(proposal, [JobFailed(now_s, job, _OVERSIZED) for job in jobs], {}, fits)
        return False  # the rest of the round took that placement for granted


def _add_command(
    proposal: Proposal,
    state: RegionState,
    command: Command,
    trace: TraceContext | None,
    now_s: float,
    fits: Fits | None,
) -> bool:
    """Returns False if the command must wait for the next record."""
    outcome = None
    try:
        events = decide(state, command, now_s)
        traces = {command.job: trace} if trace and isinstance(command, Submit) else {}
        if events and (_conflicts(events, proposal.events) or not _add(proposal, events, traces, fits)):
            return False
    except Exception as error:
        outcome = error
    proposal.outcomes.append(outcome)
    return True


def _add(
    proposal: Proposal, events: list[Decision], traces: dict[str, TraceContext], fits: Fits | None
) -> bool:
    """Adds all of the events or none. Raises RefusedError if no record could hold them."""
    if fits:
        json = msgspec.json.encode(events)
        _decoder.decode(json)  # a stored event that cannot be read would stop every reader, for ever
        size = len(json) + _SEAL_BYTES * len(events) + (len(msgspec.json.encode(traces)) if traces else 0)
        if proposal.size_bytes + size > _BUDGET_BYTES:
            if proposal.events:
                return False
            if not fits(events):
                raise RefusedError("too_large", "it is too large for a record of the log")
            traces = {}  # they were not measured
        proposal.size_bytes += size
    proposal.events += events
    proposal.traces |= traces
    return True


def _conflicts(events: list[Decision], earlier: list[Decision]) -> bool:
    """Whether the command behind `events` must be decided again, once the earlier ones are applied."""
    if isinstance(last := events[-1], JobChanged) and last.time_limit_s is not None:
        # The job, or a copy of it, may have been let into a reserved place for its old limit.
        placed = (event.attempt.job for event in earlier if isinstance(event, GangPlaced))
        if any(last.job in (job, job.rpartition("-")[0]) for job in placed):
            return True
    keys = {*map(_conflict_key, events)} - {None}
    return bool(keys) and not keys.isdisjoint(map(_conflict_key, earlier))


def _conflict_key(event: Decision) -> tuple[str, ...] | None:
    """Returns what two events of one record may not share: a slice's or service's name, or an update."""
    if isinstance(event, JobSubmitted) and event.spec.kind != "job":
        return event.spec.kind, event.tenant, event.spec.name
    return (event.job,) if isinstance(event, ServiceUpdated) else None


def _atomic_groups(events: list[Decision]) -> Iterator[list[Decision]]:
    """Splits a round where it may be cut. What is cut off is decided again in the next round."""
    group: list[Decision] = []
    for event in events:
        if group and not _belong_together(group[-1], event):
            yield group
            group = []
        group.append(event)
    yield group


def _belong_together(before: Decision, after: Decision) -> bool:
    """Victims stop only with the placement that they make room for, and a job takes its step whole."""
    if isinstance(before, GangStopped) and (before.preempted_by or isinstance(after, GangPlaced)):
        return True
    return subject_of(before) == subject_of(after)
