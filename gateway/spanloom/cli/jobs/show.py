"""`show`: a job's runs as a timeline."""

from collections.abc import Callable, Iterator
from functools import partial

import click

from spanloom.cli.advice import advise_on_job
from spanloom.cli.display import date, describe_estimate, headline
from spanloom.cli.gpu_time import describe_gpu_time
from spanloom.cli.jobs.lookup import find_job
from spanloom.cli.options import json_option
from spanloom.cli.output import duration, echo, number, print_json
from spanloom.client import Client, connect
from spanloom.errors import ClientError
from spanloom_schemas.api.jobs import HIDDEN_ID, Checkpoint, JobRecord
from spanloom_schemas.api.timeline import Ending, Loss, RunSummary, Timeline
from spanloom_schemas.errors import count
from spanloom_schemas.log.reasons import JobRef

_LATEST_RUNS = 20
_LAST_LINES, _MAX_LINE = 20, 500
_INDENT = "    "
_ENDINGS: dict[Ending, str] = {
    "fault": "Ended by a fault",
    "migrated": "Moved",
    "time_limit": "Timed out",
}


@click.command()
@click.argument("job")
@click.option("--all", "show_all", is_flag=True, help=f"Not just the last {_LATEST_RUNS} runs.")
@json_option
def show(job: str, show_all: bool, as_json: bool) -> None:
    """Show a job's runs, why each ended, and what was lost."""
    client = connect()
    timeline = client.timeline(record := find_job(client, job))
    if as_json:
        print_json(timeline)
    else:
        echo(*describe_timeline(timeline, show_all, partial(_last_lines, client, record)))


def _last_lines(client: Client, job: JobRecord, attempt: int, worker: int) -> list[str]:
    """Reads them from the worker's edge. Output is private, so the log never holds it."""
    try:
        output = b"".join(client.logs(job, worker=worker, attempt=attempt, tail=_LAST_LINES))
    except ClientError as error:
        return [f"Its output cannot be read: {error}"]
    return [f"| {line[:_MAX_LINE]}" for line in output.decode(errors="replace").splitlines()[-_LAST_LINES:]]


def describe_timeline(
    timeline: Timeline, show_all: bool = False, last_lines: Callable[[int, int], list[str]] = lambda *_: []
) -> Iterator[str]:
    yield from _describe_job(timeline)
    runs = timeline.runs if show_all else timeline.runs[-_LATEST_RUNS:]
    first = len(timeline.runs) - len(runs)
    free_s = timeline.runs[first - 1].end_s if first else timeline.job.submitted_s
    if first:
        yield from ("", f"--all shows {count(first, 'earlier run')}.")
    last_crash = next((run for run in reversed(runs) if run.failed_worker), None)
    for run in runs:
        yield from ("", _heading(run, free_s, timeline.as_of_s))
        # A reason may quote a worker's output, which must not pass for another run's heading.
        yield from (_INDENT + line for text in _describe_run(run) for line in text.split("\n"))
        if run is last_crash and run.failed_worker:
            yield from (_INDENT + line for line in last_lines(run.attempt, run.failed_worker.index))
        free_s = run.end_s
    if account := describe_gpu_time(timeline.gpu_time, timeline.job.gpus):
        yield from ("", *account)
    if advice := advise_on_job(timeline.job):
        yield from ("", *advice)


def _describe_job(timeline: Timeline) -> Iterator[str]:
    job = timeline.job
    yield headline(job)
    yield f"Submitted by {job.submitted_by} to {job.tenant} at {date(job.submitted_s)}."
    settings = [count(job.gpus, "GPU"), f"class {job.job_class}", f"priority {job.priority}"]
    if timeline.time_limit_s is not None:
        settings.append(f"time limit {number(timeline.time_limit_s)} s")
    if timeline.retries:
        retries = "1 retry" if timeline.retries == 1 else f"{timeline.retries:,} retries"
        settings.append(f"{timeline.retries_used:,} of {retries} used")
    yield ", ".join(settings) + "."
    if job.reason and not (timeline.runs and timeline.runs[-1].reason == job.reason):
        yield job.reason.message
    yield from describe_estimate(job.estimated_start_s)
    if timeline.resume_from and job.state in ("queued", "suspended"):
        yield f"It will resume from {timeline.resume_from}."
    if job.kind in ("array", "service"):
        yield f"Its jobs have the runs. Name one, such as {job.name}-0."


def _heading(run: RunSummary, free_s: float | None, now_s: float) -> str:
    wait_s = run.start_s - (run.start_s if free_s is None else free_s)
    wait = f", after a wait of {duration(wait_s)}" if wait_s >= 1 else ""
    length = duration((now_s if run.end_s is None else run.end_s) - run.start_s)
    hardware = count(run.gpus, f"{run.model} GPU") if run.gpus else "CPUs"
    so_far = " so far" if run.end_s is None else ""
    where = f"{hardware} in {', '.join(run.clusters)}"
    return f"{date(run.start_s)}  attempt {run.attempt}{wait}: {length}{so_far} on {where}"


def _describe_run(run: RunSummary) -> Iterator[str]:
    if run.ending:
        ending = _ENDINGS.get(run.ending, run.ending.capitalize())
        ending = ending if run.end_s is not None else f"Stopping ({ending.lower()})"
        if not run.reason or run.ending == "suspended":
            yield f"{ending}."
        elif run.reason.message.startswith(f"{ending.lower()} "):
            yield f"{ending}{run.reason.message[len(ending) :]}."
        else:
            yield f"{ending}: {run.reason.message}"
    if run.evicted_by:
        yield f"Evicted by {_describe_evictor(run.evicted_by)}."
    if worker := run.failed_worker:
        yield f"Worker {worker.index} failed first, on {worker.node} in {worker.cluster}."
    progress = [f"Last step {run.last_step:,}."] if run.last_step is not None else []
    if run.checkpoint:
        progress.append(f"Last checkpoint {_describe_checkpoint(run.checkpoint)}.")
    if progress:
        yield " ".join(progress)
    if run.lost and (run.ending not in ("finished", "cancelled") or run.lost.overhead_s >= 1):
        yield _describe_loss(run.lost)


def _describe_evictor(job: JobRef) -> str:
    if job.id == HIDDEN_ID:
        return "another job"
    return f"{job.name} ({job.id}), submitted by {job.submitted_by}" if job.name else f"job {job.id}"


def _describe_checkpoint(checkpoint: Checkpoint) -> str:
    step = None if checkpoint.step is None else f"at step {checkpoint.step:,}"
    return ", ".join(filter(None, (step, checkpoint.path)))


def _describe_loss(loss: Loss) -> str:
    bound = "at most " if loss.is_upper_bound and loss.redone_s >= 1 else ""
    work = f"{bound}{_span(loss.redone_s)} of work" if loss.redone_s else "no work"
    overhead = f", and {_span(loss.overhead_s)} in restarting and saving" if loss.overhead_s else ""
    cost = f" ({number(loss.gpu_hours)} GPU-hours)" if round(loss.gpu_hours, 2) else ""
    return f"Lost {work}{overhead}{cost}."


def _span(seconds: float) -> str:
    return duration(seconds) if seconds >= 1 else "under 1s"
