"""`wait`, which follows a job, and the waiting that other commands do after a change."""

import contextlib
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence

import click

from spanloom.cli.advice import advise_on_job
from spanloom.cli.display import headline
from spanloom.cli.jobs.logs import OutputReader, print_output
from spanloom.cli.jobs.lookup import find_job
from spanloom.cli.options import json_option
from spanloom.cli.output import print_json, warn
from spanloom.client import Client, UnavailableError, connect
from spanloom.client.blocking import CommandClient
from spanloom.client.watch import Poller, has_ended
from spanloom.errors import ClientError, CommandError
from spanloom_schemas.api.jobs import JobRecord, Why

_DECISION_WAIT_S = 3
_DECISION_POLL_S = 0.05
_MAX_OUTAGE_S = 600  # jobs run on while the gateway is away
_SIGNAL_STATUS_BASE = 128  # as a shell counts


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
    jobs = [find_job(client, reference) for reference in job]
    for record in jobs:
        _report_state(record)
    wait_and_exit(client, jobs, follow, as_json)


def wait_and_exit(client: CommandClient, jobs: Sequence[JobRecord], follow: bool, as_json: bool) -> None:
    """Waits for each job to end, reporting its changes, and exits with the first status that is not 0."""
    statuses = []
    for job in jobs:
        try:
            ended = _await_end(client, job, follow, as_json)
        except KeyboardInterrupt:
            warn(f"\nThe job goes on. `spanloom cancel {job.id}` stops it.")
            raise click.exceptions.Exit(_SIGNAL_STATUS_BASE + signal.SIGINT) from None
        if as_json:
            print_json(ended)
        statuses.append(_exit_status(ended))
    raise click.exceptions.Exit(next(filter(None, statuses), 0))


def await_decision(client: Client, job: JobRecord, until: Callable[[JobRecord], bool]) -> Why:
    """Polls for a few seconds until the condition holds, and returns the latest explanation.

    Errors are ignored: the request is already in the log, so they must not look like its failure.
    """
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
    """Returns whether the job has either started or been given a reason to wait."""
    if job.state == "queued":
        return job.reason is not None and job.reason.code != "about_to_start"
    return job.state != "starting"


def _await_end(client: CommandClient, job: JobRecord, follow: bool, as_json: bool) -> JobRecord:
    def output() -> Iterator[bytes]:
        nonlocal job
        readers: dict[int, OutputReader | None] = {}  # by attempt; None once a run is over and read
        for record in _poll_until_done(client, job):
            job = record
            if follow:
                yield from _new_output(client, job, readers)

    if follow and job.kind != "job":
        warn(f"{job.name} prints nothing itself. `spanloom logs` shows the output of its jobs.")
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        print_output(output())
    return job


def _poll_until_done(client: Client, job: JobRecord) -> Iterator[JobRecord]:
    """Yields the job's record until it is done. A change is reported after the output that preceded it."""
    watch, answered_s = Poller(None), time.monotonic()
    watch.has_changed(job)
    while True:
        try:
            job, answered_s = client.job(job), time.monotonic()
        except UnavailableError as error:
            if time.monotonic() > answered_s + _MAX_OUTAGE_S:
                raise
            warn(f"Still waiting: {error}")
        else:
            yield job
            if watch.has_changed(job):
                _report_state(job)
            if _is_done(job):
                return
        time.sleep(watch.pause_s(job))


def _report_state(job: JobRecord) -> None:
    warn(f"{headline(job)} ({job.reason.message})" if job.reason else headline(job))
    for advice in advise_on_job(job) if job.state in ("failed", "suspended") else ():
        warn(advice)


def _new_output(
    client: CommandClient, job: JobRecord, readers: dict[int, OutputReader | None]
) -> Iterator[bytes]:
    for run in job.runs:
        if (reader := readers.setdefault(run.attempt, OutputReader(client, job, 0, run.attempt))) is None:
            continue
        try:
            yield from reader.read()
        except ClientError as error:  # the job's status matters more than its output
            if run.end_s is not None:
                warn(f"Warning: some output of attempt {run.attempt} may be missing: {error}")
        if run.end_s is not None:
            readers[run.attempt] = None


def _is_done(job: JobRecord) -> bool:
    """Returns whether the job has ended, or is a service or a slice that is ready."""
    if job.serving and job.serving.ready >= job.serving.wanted:
        return True
    return has_ended(job) or (job.kind == "slice" and job.state == "running")


def _exit_status(job: JobRecord) -> int:
    if job.state != "failed" or not job.runs:
        return int(job.state in ("failed", "cancelled"))
    run = job.runs[-1]
    code = (
        next(
            (worker.exit_code for index, worker in enumerate(run.workers) if index == run.failed_worker), None
        )
        or 1
    )
    return code if code > 0 else _SIGNAL_STATUS_BASE - code
