"""`submit`: sends the jobs of a file or of the command line, and may see them to their end."""

import contextlib
import sys

import click

from spanloom.cli.job_arguments import TakesCommand, Wanted, job_arguments, live_leaves
from spanloom.cli.options import json_option
from spanloom.cli.output import print_json, say
from spanloom.cli.placements import show_why
from spanloom.cli.waiting import is_settled, see_out, watch_briefly
from spanloom.client import Client, RefusalError, UnavailableError, connect, is_header_safe
from spanloom.client.routes import new_key
from spanloom.errors import CommandError
from spanloom_schemas.api.jobs import JobRecord
from spanloom_schemas.errors import InputError
from spanloom_schemas.spec.job import JobSpec


@click.command(cls=TakesCommand)
@job_arguments
@click.option("-w", "--wait", is_flag=True, help="Wait for its end, and exit with its status.")
@click.option("-f", "--follow", is_flag=True, help="The same, and print worker 0's output meanwhile.")
@click.option("--idempotency-key", metavar="KEY", help="Submissions with the same key make one job.")
@json_option
def submit(wanted: Wanted, wait: bool, follow: bool, idempotency_key: str | None, as_json: bool) -> None:
    """Submit a job, and show where it runs and why.

    FILE is a job file, or a PyTorchJob, JobSet, Job or LeaderWorkerSet, and - is standard input. Options
    override what it says.
    """
    key = idempotency_key or new_key()
    if not is_header_safe(key):
        raise click.BadParameter("expected one word of printable ASCII", param_hint="--idempotency-key")
    specs = wanted.specs(lambda: live_leaves(connect().tenants().tenants))
    client, jobs = connect(), []
    for index, spec in enumerate(specs):
        source = f"{wanted.source}: {spec.name}" if len(specs) > 1 else wanted.source
        try:
            job = _send(client, spec, f"{key}-{index}" if index else key, source)
        except UnavailableError as error:
            advice = f"It may have been recorded. To try again safely, add --idempotency-key {key}"
            raise CommandError(f"{source}: {error}\n{advice}") from error
        why = watch_briefly(client, job, is_settled)
        jobs.append(why.job)
        if not as_json:
            # Under --follow, standard output is kept for what the job prints.
            with contextlib.redirect_stdout(sys.stderr if follow else sys.stdout):
                if index:
                    say("")
                show_why(why)
        elif not (wait or follow):
            print_json(why.job)
    if wait or follow:
        see_out(client, jobs, follow, as_json)


def _send(client: Client, spec: JobSpec, key: str, source: str) -> JobRecord:
    try:
        return client.submit(spec, key=key)
    except RefusalError as error:
        if _is_wrong_in_itself(client, spec):
            raise InputError(str(error), source=source) from error
        raise CommandError(f"{source}: {error}") from error


def _is_wrong_in_itself(client: Client, spec: JobSpec) -> bool:
    """A dry run answers for a job that the region merely cannot hold, and refuses only a bad file."""
    try:
        client.plan(spec)
    except CommandError as error:
        return isinstance(error, RefusalError)
    return False
