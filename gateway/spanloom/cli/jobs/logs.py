"""`logs`, which prints one worker's output, or that of all in the order of its times."""

import codecs
import sys
import time
from collections.abc import Iterable, Iterator

import click

from spanloom.cli.jobs.lookup import find_job
from spanloom.cli.output import print_json, printable, warn
from spanloom.client import connect, routes
from spanloom.client.blocking import CommandClient
from spanloom.client.output import Interleaver, LogLine
from spanloom.client.watch import has_ended
from spanloom.errors import CommandError
from spanloom_schemas.api.jobs import JobRecord
from spanloom_schemas.errors import count

_FOLLOW_POLL_S = 0.3


@click.command()
@click.argument("job")
@click.option("--worker", type=click.IntRange(min=0), help="The worker's index in the gang. Default: 0.")
@click.option(
    "-a", "--all", "of_all", is_flag=True, help="Every worker's lines, in the order of their times."
)
@click.option("--attempt", type=click.IntRange(min=1), help="An earlier try, instead of the latest.")
@click.option("-n", "--tail", type=click.IntRange(0, 10**9), help="Begin with each worker's last N lines.")
@click.option("-f", "--follow", is_flag=True, help="Wait for the run to start, and print until it ends.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON: with -f or -a, an object for each piece.")
def logs(
    job: str,
    worker: int | None,
    of_all: bool,
    attempt: int | None,
    tail: int | None,
    follow: bool,
    as_json: bool,
) -> None:
    """Print a worker's output."""
    if of_all and worker is not None:
        raise click.UsageError("give --worker or --all, not both")
    client = connect()
    record = find_job(client, job)
    if record.kind in ("service", "array"):
        raise CommandError(
            f"{record.name} prints nothing itself. Name one of its jobs, such as {record.name}-0."
        )
    while follow and not record.runs and not has_ended(record):
        record = _poll_job(client, record)
    if attempt is None:
        if not record.runs:
            raise CommandError(f"{record.name} has not run. `spanloom why {record.id}` says why.")
        attempt = record.runs[-1].attempt
    passes, about = _passes(client, record, attempt, follow), {"job": record.id, "attempt": attempt}
    if of_all:
        lines = _interleave(client, Interleaver(record, attempt, tail), passes)
        _print_lines(lines, about if as_json else None)
        return
    reader = OutputReader(client, record, worker or 0, attempt, tail)
    chunks = (chunk for _ in passes for chunk in reader.read())
    if as_json:
        texts = codecs.iterdecode(chunks, "utf-8", "replace")
        for text in texts if follow else ["".join(texts)]:
            print_json(about | {"worker": worker or 0, "text": text})
    else:
        print_output(chunks)


class OutputReader:
    """Keeps its place in one worker's log, and warns of what was dropped before it could be read."""

    def __init__(
        self, client: CommandClient, job: JobRecord, worker: int, attempt: int, tail: int | None = None
    ) -> None:
        self._client, self._log, self._offset, self._tail = client, (job, worker, attempt), 0, tail

    def read(self) -> Iterator[bytes]:
        while True:
            output = self._client.send(routes.output(*self._log, self._offset, self._tail))
            if self._tail is None and (dropped := output.offset - self._offset):
                warn(f"Warning: dropped {count(dropped, 'byte')} here, to keep the logs within their limit.")
            self._offset, self._tail = output.offset + len(output.data), None
            if not output.data:
                return
            yield output.data


def print_output(chunks: Iterable[bytes]) -> None:
    if sys.stdout.isatty():
        for text in codecs.iterdecode(chunks, "utf-8", "replace"):
            # Progress bars redraw their line with a carriage return.
            click.echo("\r".join(map(printable, text.split("\r"))), nl=False)
    else:
        for chunk in chunks:
            click.echo(chunk, nl=False)


def _print_lines(lines: Iterable[LogLine], about: dict[str, object] | None) -> None:
    if about is None:
        print_output(b"[%d] %s\n" % (line.worker, line.data.removesuffix(b"\n")) for line in lines)
        return
    for line in lines:
        text = line.data.decode(errors="replace")
        print_json(about | {"worker": line.worker, "time_s": line.time_s, "text": text})


def _interleave(client: CommandClient, merge: Interleaver, passes: Iterable[bool]) -> Iterator[LogLine]:
    for is_last in passes:
        merge.begin(is_last=is_last)
        yield from client.interleave(merge)


def _passes(client: CommandClient, job: JobRecord, attempt: int, follow: bool) -> Iterator[bool]:
    """Yields whenever it is time to read, with whether that is the last time."""
    # Checked before reading, so that a worker's last output is never missed.
    while follow and any(run.attempt == attempt and run.end_s is None for run in job.runs):
        yield False
        job = _poll_job(client, job)
    yield True


def _poll_job(client: CommandClient, job: JobRecord) -> JobRecord:
    time.sleep(_FOLLOW_POLL_S)
    return client.job(job)
