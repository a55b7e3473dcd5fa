"""A job's story: each event that concerns it, from its submission to its end."""

from collections.abc import Collection, Iterable
from functools import partial
from itertools import takewhile

from msgspec import Struct

from spanloom_gateway.audit.narration import narrate, tag_of
from spanloom_gateway.core.queries.jobs import job_record
from spanloom_gateway.core.queries.visibility import (
    AUDITOR,
    Reader,
    StoredReason,
    job_ref,
    reason_in_event,
    visible_reason,
)
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.slices import as_slice
from spanloom_gateway.fold.fold import Event
from spanloom_gateway.fold.replay import Replay, read_whole_log
from spanloom_schemas.api.console import Moment
from spanloom_schemas.api.jobs import JobRecord
from spanloom_schemas.errors import InputError, quote
from spanloom_schemas.log.decisions import (
    ClusterFellSilent,
    ClusterHeard,
    ClusterLost,
    JobChanged,
    JobSubmitted,
    LogRestored,
    ReplicasAdded,
    subject_of,
)
from spanloom_schemas.log.observations import Observation
from spanloom_schemas.log.reasons import JobRef


class StoryEntry(Struct, frozen=True, omit_defaults=True):
    """One event of a job's story, before it is filtered for a reader and put into words."""

    sequence: int
    at_s: float | None
    type: str
    by: str
    action: str  # what happened to the job; empty if it evicts a victim
    cause: StoredReason | None = None
    victim: JobRef | None = None


class Story(Struct):
    job: JobRecord  # as the log leaves it
    moments: list[Moment]


def stories(lines: Iterable[bytes], job: str) -> list[Story]:
    """Returns, from an export, the story of the job with this id, or of every job with this name."""
    replay = Replay(read_whole_log(lines))
    state, recorder = replay.state, StoryRecorder(replay.state)
    found: dict[str, Story] = {}
    for event in replay.applied():
        for created in filter(None, map(state.jobs.get, _created_by(event))):
            if job in (created.id, created.spec.name):
                found[created.id] = Story(job_record(state, created.id), [])
        for job_id, entry in recorder.entries_for(replay.fold.sequence, event, found):
            found[job_id].moments.append(moment_of(state, state.jobs[job_id], entry))
            if state.jobs[job_id].outcome:  # it may be forgotten before the log ends
                found[job_id].job = job_record(state, job_id)
    if not found:
        raise InputError(f"no job has the id or name {quote(job)}")
    for job_id in found.keys() & state.jobs.keys():
        found[job_id].job = job_record(state, job_id)
    return list(found.values())


def moment_of(state: RegionState, job: Job, entry: StoryEntry, reader: Reader = AUDITOR) -> Moment:
    """Puts an entry of the job's story into words, without what the reader may not see."""
    text = f"evicts {_title(reader.job_ref(entry.victim))}" if entry.victim else entry.action
    if entry.cause:
        text += f": {visible_reason(state, job, entry.cause, reader).message}"
        if preemptor := reader.job_ref(entry.cause.preemptor):
            text += f"; evicted by {_title(preemptor)}"
    return Moment(entry.sequence, entry.at_s, entry.type, entry.by, text)


def _title(job: JobRef | None) -> str:
    if job is None:
        return "another job"
    details = f" ({job.name}, of tenant {job.tenant}, submitted by {job.submitted_by})" if job.name else ""
    return f"job {job.id}{details}"


class StoryRecorder:
    """Turns events into story entries. It must be given every event, just after the state has applied it."""

    def __init__(self, state: RegionState) -> None:
        self._state = state
        self._last_ended = next(reversed(state.jobs.finished), None)

    def entries_for(self, sequence: int, event: Event, jobs: Collection[str]) -> list[tuple[str, StoryEntry]]:
        """Returns what the event adds to the stories of these jobs, each with its job's id."""
        state = self._state
        by = f"edge {event.cluster}" if isinstance(event, Observation) else getattr(event, "actor", "gateway")
        entry = partial(StoryEntry, sequence, getattr(event, "at_s", None), tag_of(event), by)
        # A job may end with its slice, its array or its service, and have no event of its own.
        entries = {
            job.id: entry(str(job.outcome), StoredReason(job.reason) if job.reason else None)
            for job in self._take_ended()
            if job.id in jobs
        }
        if concerned := [job for job in _concerned(state, event) if job in jobs and job in state.jobs]:
            entries |= dict.fromkeys(concerned, entry(narrate(event), reason_in_event(state, event)))
        preemptor, victim = getattr(event, "preempted_by", None), subject_of(event)
        if preemptor and preemptor in jobs and preemptor in state.jobs and victim and victim != preemptor:
            entries[preemptor] = entry("", victim=job_ref(state, victim))
        return list(entries.items())

    def _take_ended(self) -> list[Job]:
        """Returns the jobs that have ended since the last call."""
        ended = list(takewhile(lambda job: job is not self._last_ended, reversed(self._state.jobs.finished)))
        self._last_ended = ended[0] if ended else self._last_ended
        return ended


def _concerned(state: RegionState, event: Event) -> list[str]:
    """Returns the ids of the jobs whose stories the event belongs in."""
    if isinstance(event, JobChanged) and (job := state.jobs.get(event.job)):
        return [job.id, *(() if as_slice(job) else (member.id for member in job.kind.members))]
    if subject := subject_of(event):
        return list(dict.fromkeys((subject, *_created_by(event))))
    if isinstance(event, ClusterFellSilent | ClusterHeard | ClusterLost):
        current = (attempt for attempt in state.attempts.values() if attempt is attempt.job.attempt)
        return [attempt.job.id for attempt in current if event.cluster in attempt.clusters]
    if isinstance(event, LogRestored):
        return [job.id for job in state.jobs.by_age if job.outcome is None]
    return []


def _created_by(event: Event) -> list[str]:
    """Returns the ids of the jobs that the event creates, with an array's copies and a service's replicas."""
    if isinstance(event, JobSubmitted):
        return [event.job, *(f"{event.job}-{index}" for index in range(event.spec.array or 0))]
    if isinstance(event, ReplicasAdded):
        return [f"{event.job}-{number}" for number in range(event.first, event.first + event.count)]
    return []
