"""Finds the jobs that a user means."""

import re
from collections.abc import Iterator

from spanloom.cli.output import warn
from spanloom.client import CommandClient, RefusalError
from spanloom.client.following import has_ended
from spanloom.errors import CommandError
from spanloom_schemas.api.access import Identity
from spanloom_schemas.api.console import JobSummary, Roster
from spanloom_schemas.api.jobs import JobRecord
from spanloom_schemas.errors import first_few

# Any shorter, and a mistyped name could cancel a job that it happens to begin.
_SHORTEST_PREFIX = 4


def newest_jobs(client: CommandClient, **query: object) -> Iterator[JobSummary]:
    cursor = None
    while True:
        page = client.get("/v1/roster", Roster, order="newest", cursor=cursor, **query)
        yield from page.jobs
        if (cursor := page.next) is None:
            return


def find_job(client: CommandClient, wanted: str, *, to_change: bool = False) -> JobRecord:
    """By id, then by name, then by the start of an id. A job that is to be changed is never guessed."""
    if job := _by_id(client, wanted):
        return job
    if named := list(client.jobs(name=wanted)) if wanted else []:
        return _choose(_own_or_all(client, named), to_change)
    similar = newest_jobs(client, text=wanted) if len(wanted) >= _SHORTEST_PREFIX else ()
    begun = {job.id for job in similar if job.id.startswith(wanted)}
    # A member's or a replica's id is its array's or its service's, with a dash and a number.
    ids = sorted(job for job in begun if job.rpartition("-")[0] not in begun)
    if not ids:
        raise CommandError(f"no job has the name or id {wanted!r}. `spanloom jobs` lists them.")
    if len(ids) > 1:
        raise CommandError(f"{wanted!r} begins more than one id: {first_few(ids)}")
    return client.job(ids[0])


def _by_id(client: CommandClient, wanted: str) -> JobRecord | None:
    if not re.fullmatch(r"[A-Za-z0-9_-]+", wanted):
        return None
    try:
        return client.job(wanted)
    except RefusalError as error:
        if error.code == "not_found":
            return None
        raise


def _own_or_all(client: CommandClient, named: list[JobRecord]) -> list[JobRecord]:
    """Colleagues' jobs often share a name, since `train.py` makes it `train`."""
    if len({job.submitted_by for job in named}) == 1:
        return named
    actor = client.get("/v1/identity", Identity).actor
    return [job for job in named if job.submitted_by == actor] or named


def _choose(named: list[JobRecord], to_change: bool) -> JobRecord:
    """`named` is oldest first."""
    live = [job for job in named if not has_ended(job)]
    *others, job = live or named
    if others:
        choice = f"{len(others) + 1:,} {'live jobs' if live else 'jobs'} are named {job.name}"
        if live and to_change:
            raise CommandError(f"{choice}. Give an id: {first_few([each.id for each in reversed(live)])}")
        warn(f"{choice}. Using the newest, {job.id}.")
    return job
