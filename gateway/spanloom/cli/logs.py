"""`logs`: what one worker has printed."""

import codecs
import sys
import time
from collections.abc import Iterable, Iterator

import click

from spanloom.cli.lookup import find_job
from spanloom.cli.output import print_json, printable
from spanloom.client import Client, connect
from spanloom.client.following import has_ended
from spanloom.client.routes import job_path
from spanloom.errors import CommandError
from spanloom_schemas.api.jobs import JobRecord

_FOLLOW_POLL_S = 0.3


@click.command()
@click.argument("job")
@click.option("--worker", type=click.IntRange(min=0), default=0, help="The worker's index in the gang.")
@click.option("--attempt", type=click.IntRange(min=1), help="An earlier try, instead of the latest.")
@click.option("-f", "--follow", is_flag=True, help="Wait for the run to start, and print until it ends.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON: with -f, one object for each new piece.")
def logs(job: str, worker: int, attempt: int | None, follow: bool, as_json: bool) -> None:
    """Print a worker's output."""
    client = connect()
    record = find_job(client, job)
    if record.kind in ("service", "array"):
        raise CommandError(
            f"{record.name} prints nothing itself. Name one of its jobs, such as {record.name}-0."
        )
    while follow and not record.runs and not has_ended(record):
        record = _look_again(client, record)
    if attempt is None:
        if not record.runs:
            raise CommandError(f"{record.name} has not run. `spanloom why {record.id}` says why.")
        attempt = record.runs[-1].attempt
    chunks = _read(client, record, worker, attempt, follow)
    if as_json:
        texts = codecs.iterdecode(chunks, "utf-8", "replace")
        for text in texts if follow else ["".join(texts)]:
            print_json({"job": record.id, "attempt": attempt, "worker": worker, "text": text})
    else:
        print_output(chunks)


def read_output(client: Client, job: JobRecord, worker: int, attempt: int, offset: int) -> Iterator[bytes]:
    path = f"{job_path(job)}/logs"
    while chunk := client.call("GET", path, bytes, worker=worker, attempt=attempt, offset=offset):
        offset += len(chunk)
        yield chunk


def print_output(chunks: Iterable[bytes]) -> None:
    if sys.stdout.isatty():
        for text in codecs.iterdecode(chunks, "utf-8", "replace"):
            # Progress bars redraw their line with a carriage return.
            click.echo("\r".join(map(printable, text.split("\r"))), nl=False)
    else:
        for chunk in chunks:
            click.echo(chunk, nl=False)


def _read(client: Client, job: JobRecord, worker: int, attempt: int, follow: bool) -> Iterator[bytes]:
    offset = 0
    while True:
        # Judged before reading, so that a worker's last words are never missed.
        may_grow = any(run.attempt == attempt and run.end_s is None for run in job.runs)
        for chunk in read_output(client, job, worker, attempt, offset):
            offset += len(chunk)
            yield chunk
        if not (follow and may_grow):
            return
        job = _look_again(client, job)


def _look_again(client: Client, job: JobRecord) -> JobRecord:
    time.sleep(_FOLLOW_POLL_S)
    return client.job(job)
