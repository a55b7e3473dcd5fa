"""Resolves a name, an id or an id's prefix to a job."""

import re
from collections.abc import Iterator

from spanloom.cli.output import warn
from spanloom.client import CommandClient, RefusalError
from spanloom.client.watch import has_ended
from spanloom.errors import CommandError
from spanloom_schemas.api.access import Identity
from spanloom_schemas.api.console import JobSummary, Roster
from spanloom_schemas.api.jobs import JobRecord
from spanloom_schemas.errors import first_few

# With a shorter prefix, a mistyped name could match an id by chance, and cancel that job.
_MIN_PREFIX_LENGTH = 4


def newest_jobs(client: CommandClient, **query: object) -> Iterator[JobSummary]:
    cursor = None
    while True:
        page = client.get("/v1/roster", Roster, order="newest", cursor=cursor, **query)
        yield from page.jobs
        if (cursor := page.next) is None:
            return


def find_job(client: CommandClient, reference: str, *, to_change: bool = False) -> JobRecord:
    """Finds a job by id, then by name, then by id prefix. With `to_change`, a shared name is an error."""
    if job := _by_id(client, reference):
        return job
    if named := list(client.jobs(name=reference)) if reference else []:
        return _choose(_prefer_own(client, named), to_change)
    similar = newest_jobs(client, text=reference) if len(reference) >= _MIN_PREFIX_LENGTH else ()
    matches = {job.id for job in similar if job.id.startswith(reference)}
    # A member's or a replica's id is its array's or its service's, with a dash and a number.
    ids = sorted(job for job in matches if job.rpartition("-")[0] not in matches)
    if not ids:
        raise CommandError(f"no job has the name or id {reference!r}. `spanloom jobs` lists them.")
    if len(ids) > 1:
        raise CommandError(f"{reference!r} begins more than one id: {first_few(ids)}")
    return client.job(ids[0])


def _by_id(client: CommandClient, reference: str) -> JobRecord | None:
    if not re.fullmatch(r"[A-Za-z0-9_-]+", reference):
        return None
    try:
        return client.job(reference)
    except RefusalError as error:
        if error.code == "not_found":
            return None
        raise


def _prefer_own(client: CommandClient, named: list[JobRecord]) -> list[JobRecord]:
    """Returns the caller's jobs among these, or else all. Colleagues often share a name such as `train`."""
    if len({job.submitted_by for job in named}) == 1:
        return named
    actor = client.get("/v1/identity", Identity).actor
    return [job for job in named if job.submitted_by == actor] or named


def _choose(named: list[JobRecord], to_change: bool) -> JobRecord:
    """Picks the newest job that has not ended, or else the newest. `named` is oldest first."""
    live = [job for job in named if not has_ended(job)]
    *others, job = live or named
    if others:
        choice = f"{len(others) + 1:,} {'live jobs' if live else 'jobs'} are named {job.name}"
        if live and to_change:
            raise CommandError(f"{choice}. Give an id: {first_few([match.id for match in reversed(live)])}")
        warn(f"{choice}. Using the newest, {job.id}.")
    return job
