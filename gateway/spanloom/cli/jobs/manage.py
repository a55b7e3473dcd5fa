"""The commands that list, explain and change jobs."""

import time
from collections.abc import Callable
from itertools import islice
from typing import get_args

import click

from spanloom.cli.display import headline, show_submitted, show_why
from spanloom.cli.jobs.lookup import find_job, newest_jobs
from spanloom.cli.jobs.wait import await_decision, is_settled
from spanloom.cli.options import json_option, validate_options
from spanloom.cli.output import duration, echo, number, print_json, print_table, progress
from spanloom.client import RefusalError, connect
from spanloom.client.routes import job_path
from spanloom.client.watch import has_ended
from spanloom.errors import CommandError
from spanloom_schemas.api.access import Identity
from spanloom_schemas.api.console import JobSummary
from spanloom_schemas.api.jobs import JobPage, JobRecord, JobState, Resubmission
from spanloom_schemas.spec.job import JobChange

_TABLE_JOBS = 50
_PAGE_JOBS = 1000
_LIVE_STATES = [state for state in get_args(JobState) if state != "rejected"]

_jobs_argument = click.argument("job", metavar="JOB...", nargs=-1, required=True)
_priority_option = click.option("--priority", type=int, help="Ranks it inside its tenant; higher goes first.")
_limit_option = click.option("--time-limit-s", type=float, help="For each run. 0 removes the limit.")


@click.command()
@click.option("--tenant", metavar="PATH", help="Only this tenant's.")
@click.option("--mine", is_flag=True, help="Only those that you submitted.")
@click.option("--owner", metavar="NAME", help="Only those that this user submitted.")
@click.option("--state", type=click.Choice(_LIVE_STATES), help="Only jobs in this state.")
@click.option("--all", "show_all", is_flag=True, help=f"Not just the newest {_TABLE_JOBS}. --json lists all.")
@json_option
def jobs(
    tenant: str | None, mine: bool, owner: str | None, state: JobState | None, show_all: bool, as_json: bool
) -> None:
    """List jobs, oldest first."""
    if mine and owner:
        raise click.UsageError("give --mine or --owner, not both")
    client = connect()
    owner = client.get("/v1/identity", Identity).actor if mine else owner
    if as_json:
        with progress("Listing jobs"):
            records = list(client.jobs(tenant=tenant, submitted_by=owner, state=state))
        print_json(JobPage(records, next=None))
        return
    limit = None if show_all else _TABLE_JOBS + 1  # one more shows that there are others
    with progress("Listing jobs"):
        found = newest_jobs(client, tenant=tenant, submitted_by=owner, state=state, limit=limit or _PAGE_JOBS)
        newest = list(islice(found, limit))
    if len(newest) == limit:
        _show_jobs(newest[:-1])
        echo(f"These are the newest {_TABLE_JOBS}. --all lists the rest.")
    elif newest:
        _show_jobs(newest)
    else:
        echo("No jobs.")


@click.command()
@click.option("--limit", type=click.IntRange(1, _PAGE_JOBS), default=_TABLE_JOBS, help="How many to list.")
@json_option
def queue(limit: int, as_json: bool) -> None:
    """List waiting jobs in the order of their turns."""
    view, now_s = connect().queue(limit=limit), time.time()
    if as_json:
        print_json(view)
        return
    rows = [
        (
            *(job.id, job.name, job.tenant, job.submitted_by, job.gpus, job.job_class, job.priority),
            *(_estimate(job, now_s), job.reason and job.reason.code),
        )
        for job in view.jobs
    ]
    if not rows:
        echo("No jobs are in the queue.")
        return
    print_table(("ID", "NAME", "TENANT", "OWNER", "GPUS", "CLASS", "PRIORITY", "EST. START", "REASON"), rows)
    if view.waiting > len(rows):
        echo(f"These are the first {len(rows):,} of {view.waiting:,}. --limit lists more.")
    echo("`spanloom why JOB` explains a reason.")


@click.command()
@click.argument("job")
@json_option
def why(job: str, as_json: bool) -> None:
    """Say where a job runs and why, or why it waits."""
    client = connect()
    answer = client.why(find_job(client, job))
    if as_json:
        print_json(answer)
    else:
        show_why(answer)


@click.command()
@_jobs_argument
@_priority_option
@_limit_option
@json_option
def change(job: tuple[str, ...], priority: int | None, time_limit_s: float | None, as_json: bool) -> None:
    """Set waiting or running jobs' priority or time limit."""
    if priority is None and time_limit_s is None:
        raise click.UsageError("say what changes: --priority or --time-limit-s")
    asked = validate_options({"priority": priority, "time_limit_s": time_limit_s}, JobChange)
    _change(job, "PATCH", asked, lambda _: True, as_json, _describe_settings)


@click.command()
@click.argument("job")
@_priority_option
@_limit_option
@json_option
def resubmit(job: str, priority: int | None, time_limit_s: float | None, as_json: bool) -> None:
    """Submit a job that has ended again, as a new job."""
    validate_options({"priority": priority, "time_limit_s": time_limit_s}, Resubmission)
    client = connect()
    new = client.resubmit(find_job(client, job), priority=priority, time_limit_s=time_limit_s)
    answer = await_decision(client, new, is_settled)
    if as_json:
        print_json(answer.job)
    else:
        show_submitted(answer)


@click.command()
@_jobs_argument
@json_option
def cancel(job: tuple[str, ...], as_json: bool) -> None:
    """Stop jobs for good."""
    _change(job, "DELETE", None, has_ended, as_json)


@click.command()
@_jobs_argument
@json_option
def suspend(job: tuple[str, ...], as_json: bool) -> None:
    """Free jobs' GPUs, and keep them from starting."""
    _change(job, "PATCH", JobChange(suspended=True), _is_suspended_or_ended, as_json)


@click.command()
@_jobs_argument
@json_option
def resume(job: tuple[str, ...], as_json: bool) -> None:
    """Let suspended jobs start again."""
    _change(job, "PATCH", JobChange(suspended=False), is_settled, as_json)


def _describe_settings(job: JobRecord) -> str:
    limit = f"a time limit of {number(job.time_limit_s)} s" if job.time_limit_s else "no time limit"
    return f"{headline(job)}, with priority {job.priority} and {limit}"


def _is_suspended_or_ended(job: JobRecord) -> bool:
    return job.state == "suspended" or has_ended(job)


def _change(
    names: tuple[str, ...],
    method: str,
    change: JobChange | None,
    until: Callable[[JobRecord], bool],
    as_json: bool,
    describe: Callable[[JobRecord], str] = headline,
) -> None:
    client = connect()
    # All are found first, so that a mistyped name changes nothing.
    found, refusals = [find_job(client, name, to_change=True) for name in names], []
    for target in found:
        try:
            recorded = client.call(method, job_path(target), JobRecord, change)
        except RefusalError as error:  # a job that has just ended must not block the others
            refusals.append(str(error))
            continue
        # The answer comes before the round that acts on the change, so it may still show the old state.
        job = recorded if until(recorded) else await_decision(client, recorded, until).job
        if as_json:
            print_json(job)
        else:
            echo(describe(job))
    if refusals:
        raise CommandError("\n".join(refusals))


def _kind(job: JobSummary) -> str:
    kind = "member" if job.array else job.kind
    return f"{kind} in {job.slice}" if job.slice else kind


def _estimate(job: JobSummary, now_s: float) -> str | None:
    return None if job.estimated_start_s is None else f"in ~{duration(job.estimated_start_s - now_s)}"


def _show_jobs(newest: list[JobSummary]) -> None:
    now_s = time.time()
    rows = (
        (
            *(job.id, job.name, _kind(job), job.tenant, job.submitted_by, job.gpus, job.state),
            *(
                duration(now_s - job.submitted_s),
                _estimate(job, now_s),
                ", ".join(job.clusters),
                job.reason and job.reason.code,
            ),
        )
        for job in reversed(newest)
    )
    headings = ("ID", "NAME", "KIND", "TENANT", "OWNER", "GPUS", "STATE", "AGE", "EST. START", "CLUSTERS")
    print_table((*headings, "REASON"), rows)
