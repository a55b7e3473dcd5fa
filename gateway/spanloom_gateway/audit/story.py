"""One job's whole story, from its submission to its end."""

from collections.abc import Collection, Iterable
from itertools import takewhile

from msgspec import Struct

from spanloom_gateway.audit.narration import ending, narrate, tag_of, title
from spanloom_gateway.core.queries.jobs import job_record
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.slices import as_slice
from spanloom_gateway.fold.fold import Event
from spanloom_gateway.fold.replay import Replay, read_whole_log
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
)
from spanloom_schemas.log.observations import Observation


class Moment(Struct, frozen=True):
    sequence: int
    at_s: float | None  # None for an edge's report, which the gateway's clock does not date
    type: str
    by: str  # the person who caused it, else `gateway` or the edge
    text: str


class Story(Struct):
    job: JobRecord  # as the log leaves it
    moments: list[Moment]


class JobStory(Struct, frozen=True):
    moments: list[Moment]


def stories(lines: Iterable[bytes], job: str) -> list[Story]:
    """Of the job with this id, or of every job with this name."""
    replay = Replay(read_whole_log(lines))
    state, teller = replay.state, Teller(replay.state)
    found: dict[str, Story] = {}
    for event in replay.applied():
        for own in filter(None, map(state.jobs.get, _born_of(event))):
            if job in (own.id, own.spec.name):
                found[own.id] = Story(job_record(state, own.id), [])
        for own_id, moment in teller.moments_of(replay.fold.sequence, event, found):
            found[own_id].moments.append(moment)
            if state.jobs[own_id].outcome:  # it may be forgotten before the log ends
                found[own_id].job = job_record(state, own_id)
    if not found:
        raise InputError(f"no job has the id or name {quote(job)}")
    for own_id in found.keys() & state.jobs.keys():
        found[own_id].job = job_record(state, own_id)
    return list(found.values())


class Teller:
    """Must be shown every event, just after it is applied."""

    def __init__(self, state: RegionState) -> None:
        self._state = state
        self._last_ended = next(reversed(state.jobs.finished), None)

    def moments_of(self, sequence: int, event: Event, jobs: Collection[str]) -> list[tuple[str, Moment]]:
        """What the event adds to the stories of these jobs."""
        state = self._state
        # A job may end with its slice, its array or its service, and have no event of its own.
        texts = {job.id: ending(job) for job in self._take_ended() if job.id in jobs}
        if concerned := [own for own in _concerned(state, event) if own in jobs and own in state.jobs]:
            texts |= dict.fromkeys(concerned, narrate(state, event))
        evictor, victim = getattr(event, "preempted_by", None), subject_of(event)
        if evictor and evictor in jobs and evictor in state.jobs and victim and victim != evictor:
            texts[evictor] = f"evicts {title(state, victim)}"
        return [(own, _moment(sequence, event, text)) for own, text in texts.items()]

    def _take_ended(self) -> list[Job]:
        ended = list(takewhile(lambda job: job is not self._last_ended, reversed(self._state.jobs.finished)))
        self._last_ended = ended[0] if ended else self._last_ended
        return ended


def subject_of(event: Event) -> str | None:
    """The id of the job that an event is about, if it is about one."""
    attempt = getattr(event, "attempt", None)
    return attempt.job if attempt else getattr(event, "job", None)


def _concerned(state: RegionState, event: Event) -> list[str]:
    if isinstance(event, JobChanged) and (job := state.jobs.get(event.job)):
        return [each.id for each in (job, *(() if as_slice(job) else job.kind.members))]
    if subject := subject_of(event):
        return list(dict.fromkeys((subject, *_born_of(event))))
    if isinstance(event, ClusterFellSilent | ClusterHeard | ClusterLost):
        current = (attempt for attempt in state.attempts.values() if attempt is attempt.job.attempt)
        return [attempt.job.id for attempt in current if event.cluster in attempt.clusters]
    if isinstance(event, LogRestored):
        return [job.id for job in state.jobs.by_age if job.outcome is None]
    return []


def _born_of(event: Event) -> list[str]:
    """An array's jobs and a service's replicas have no submission of their own."""
    if isinstance(event, JobSubmitted):
        return [event.job, *(f"{event.job}-{index}" for index in range(event.spec.array or 0))]
    if isinstance(event, ReplicasAdded):
        return [f"{event.job}-{number}" for number in range(event.first, event.first + event.count)]
    return []


def _moment(sequence: int, event: Event, text: str) -> Moment:
    by = f"edge {event.cluster}" if isinstance(event, Observation) else getattr(event, "actor", "gateway")
    return Moment(sequence, getattr(event, "at_s", None), tag_of(event), by, text)
