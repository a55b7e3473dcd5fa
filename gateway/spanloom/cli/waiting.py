"""`wait`, and the waiting that other commands do."""

import contextlib
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence

import click

from spanloom.cli.logs import print_output, read_output
from spanloom.cli.lookup import find_job
from spanloom.cli.options import json_option
from spanloom.cli.output import print_json, warn
from spanloom.cli.placements import headline
from spanloom.client import Client, UnavailableError, connect
from spanloom.client.following import Watch, has_ended
from spanloom.errors import ClientError, CommandError
from spanloom_schemas.api.jobs import JobRecord, Why

_DECISION_WAIT_S = 3
_DECISION_POLL_S = 0.05
_LONGEST_OUTAGE_S = 600  # jobs run on while the gateway is away
_BY_SIGNAL = 128  # as a shell counts


@click.command()
@click.argument("job", metavar="JOB...", nargs=-1, required=True)
@click.option(
    "-f", "--follow", is_flag=True, help="Print worker 0's output meanwhile, from its first run on."
)
@json_option
def wait(job: tuple[str, ...], follow: bool, as_json: bool) -> None:
    """Wait for jobs to end, and exit with their status.

    That of the first that did not succeed counts. A service or a slice is waited for until it is ready.
    """
    client = connect()
    jobs = [find_job(client, wanted) for wanted in job]
    for record in jobs:
        _tell(record)
    see_out(client, jobs, follow, as_json)


def see_out(client: Client, jobs: Sequence[JobRecord], follow: bool, as_json: bool) -> None:
    """Tells what changes from these records on. Ends the command, with the first status that is not 0."""
    statuses = []
    for job in jobs:
        try:
            ended = _await_end(client, job, follow, as_json)
        except KeyboardInterrupt:
            warn(f"\nThe job goes on. `spanloom cancel {job.id}` stops it.")
            raise click.exceptions.Exit(_BY_SIGNAL + signal.SIGINT) from None
        if as_json:
            print_json(ended)
        statuses.append(_exit_status(ended))
    raise click.exceptions.Exit(next(filter(None, statuses), 0))


def watch_briefly(client: Client, job: JobRecord, until: Callable[[JobRecord], bool]) -> Why:
    """The request is in the log by now, so a failure to learn more must not look like its failure."""
    deadline_s = time.monotonic() + _DECISION_WAIT_S
    latest = Why(job, explanation=[])
    with contextlib.suppress(CommandError):
        while True:
            latest = client.why(job)
            if until(latest.job) or time.monotonic() > deadline_s:
                break
            time.sleep(_DECISION_POLL_S)
    return latest


def is_settled(job: JobRecord) -> bool:
    if job.state == "queued":
        return job.reason is not None and job.reason.code != "about_to_start"
    return job.state != "starting"


def _await_end(client: Client, job: JobRecord, follow: bool, as_json: bool) -> JobRecord:
    def output() -> Iterator[bytes]:
        nonlocal job
        offsets: dict[int, int | None] = {}  # by attempt; None once a run is over and read
        for look in _looks(client, job):
            job = look
            if follow:
                yield from _new_output(client, job, offsets)

    if follow and job.kind != "job":
        warn(f"{job.name} prints nothing itself. `spanloom logs` shows the output of its jobs.")
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        print_output(output())
    return job


def _looks(client: Client, job: JobRecord) -> Iterator[JobRecord]:
    """The record, again and again until it is the last. News is told after the output that came before it."""
    watch, answered_s = Watch(None), time.monotonic()
    watch.is_news(job)
    while True:
        try:
            job, answered_s = client.job(job), time.monotonic()
        except UnavailableError as error:
            if time.monotonic() > answered_s + _LONGEST_OUTAGE_S:
                raise
            warn(f"Still waiting: {error}")
        else:
            yield job
            if watch.is_news(job):
                _tell(job)
            if _is_done(job):
                return
        time.sleep(watch.pause_s(job))


def _tell(job: JobRecord) -> None:
    warn(f"{headline(job)} ({job.reason.message})" if job.reason else headline(job))


def _new_output(client: Client, job: JobRecord, offsets: dict[int, int | None]) -> Iterator[bytes]:
    for run in job.runs:
        if (offset := offsets.get(run.attempt, 0)) is None:
            continue
        try:
            for chunk in read_output(client, job, 0, run.attempt, offset):
                offset += len(chunk)
                yield chunk
        except ClientError as error:  # the job's status matters more than its words
            if run.end_s is not None:
                warn(f"Warning: some output of attempt {run.attempt} may be missing: {error}")
        offsets[run.attempt] = offset if run.end_s is None else None


def _is_done(job: JobRecord) -> bool:
    """A service or a slice never ends by itself, so it is waited for until it is ready."""
    if job.serving and job.serving.ready >= job.serving.wanted:
        return True
    return has_ended(job) or (job.kind == "slice" and job.state == "running")


def _exit_status(job: JobRecord) -> int:
    if job.state != "failed" or not job.runs:
        return int(job.state in ("failed", "cancelled"))
    run = job.runs[-1]
    code = next((each.exit_code for at, each in enumerate(run.workers) if at == run.failed_worker), None) or 1
    return code if code > 0 else _BY_SIGNAL - code
