"""Prints a job's state, placement and explanation, in a few lines however large the job is."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from spanloom.cli.advice import advise_on_job
from spanloom.cli.gpu_time import COST_HEADINGS, cost_cells, describe_costs, describe_gpu_time
from spanloom.cli.output import duration, echo, print_table
from spanloom.client.watch import has_ended
from spanloom_schemas.api.console import JobSummary
from spanloom_schemas.api.gpu_time import StopCost
from spanloom_schemas.api.jobs import HIDDEN_ID, JobRecord, Plan, Why, Worker
from spanloom_schemas.api.timeline import ending_of
from spanloom_schemas.errors import count, first_few
from spanloom_schemas.log.gang import SpineHold

_MAX_NAMED_VICTIMS = 10
_MAX_WORKER_ROWS = 8
_LAST_DATE_S = datetime(9999, 1, 1, tzinfo=UTC).timestamp()  # a time limit may be longer than a date can be


def show_plan(name: str, plan: Plan) -> None:
    echo(f"{name} would start now." if plan.fits else f"{name} would not start now.")
    if plan.reason:
        echo(plan.reason.message)
    _show_gang(plan.workers, plan.spine)
    if plan.victims:
        echo("", f"It would preempt {_describe_victims(plan.victims)}.")
    if plan.costs:
        _show_costs(plan.costs)
    _show_explanation(plan.explanation, already_said=plan.reason.message if plan.reason else "")


def show_why(why: Why) -> None:
    job = why.job
    echo(headline(job), *describe_service(job))
    if job.reason:
        echo(job.reason.message)
    if why.place_in_line is not None:
        among = f"those that wait in slice {job.slice}" if job.slice else "its tenant's waiting jobs"
        echo(f"It is number {why.place_in_line:,} among {among}.")
    echo(*describe_estimate(why.estimated_start_s))
    if why.latest_start_s is not None:
        echo(f"Even if the jobs in its way take all their time, it has room by {date(why.latest_start_s)}.")
    if why.stop_expected_s is not None:
        echo(f"Expect it to be stopped at about {date(why.stop_expected_s)}.")
    if job.runs:
        run = job.runs[-1]
        if run.ended_by:
            ending = ending_of(run.ended_by, run.reason)
            echo(f"Its last run, attempt {run.attempt}, is over ({ending}). This is what it had:")
        _show_gang(run.workers, run.spine)
    _show_explanation(why.explanation, already_said=job.reason.message if job.reason else "")
    if why.gpu_time and (account := describe_gpu_time(why.gpu_time, job.gpus)):
        echo("", *account)
    if advice := advise_on_job(job):
        echo("", *advice)


def show_submitted(why: Why) -> None:
    """Explains a job that has to wait. One that has its GPUs needs only a line on where."""
    job = why.job
    if not job.runs or job.state == "queued":
        show_why(why)
        return
    workers = job.runs[-1].workers
    gpus = count(sum(len(worker.gpus) for worker in workers), "GPU")
    nodes = count(len({(worker.cluster, worker.node) for worker in workers}), "node")
    echo(headline(job), *([job.reason.message] if job.reason else []))
    echo(f"It got {gpus} on {nodes} in {clusters_of(job)}. `spanloom why {job.id}` says which, and why.")
    echo(*advise_on_job(job))


def describe_estimate(start_s: float | None) -> list[str]:
    if start_s is None:
        return []
    return [f"Estimated start: {date(start_s)}, in about {duration(start_s - time.time())}. It may change."]


def headline(job: JobRecord | JobSummary) -> str:
    return f"{job.name} ({job.id}): {job.state}"


def describe_service(job: JobRecord) -> list[str]:
    if (status := job.serving) is None or has_ended(job):
        return []
    lines = [
        f"{count(status.wanted, 'replica')} wanted, {status.running:,} running, {status.ready:,} ready, "
        f"and {status.updated:,} of those on revision {status.revision}."
    ]
    if status.wanted != job.replicas:
        lines.append(f"Its schedule asks for more than the {job.replicas:,} that are set.")
    return lines


def clusters_of(job: JobRecord) -> str:
    """Returns the clusters of the job's last run, as text."""
    return ", ".join(dict.fromkeys(worker.cluster for run in job.runs[-1:] for worker in run.workers))


def _describe_victims(ids: Sequence[str]) -> str:
    """Names the jobs that the reader may see, and counts the rest."""
    visible = [job_id for job_id in ids if job_id != HIDDEN_ID]
    parts = [first_few(visible, _MAX_NAMED_VICTIMS)] if visible else []
    if hidden := len(ids) - len(visible):
        parts.append(f"{count(hidden, 'job')} of {'another tenant' if hidden == 1 else 'other tenants'}")
    return ", as well as ".join(parts)


def date(at_s: float) -> str:
    return f"{datetime.fromtimestamp(min(at_s, _LAST_DATE_S), UTC):%Y-%m-%d %H:%M:%S} UTC"


def _show_costs(costs: Mapping[str, StopCost]) -> None:
    dearest = sorted(costs, key=lambda job_id: -costs[job_id].redone - costs[job_id].overhead)
    rows = ((job_id, *cost_cells(costs[job_id])) for job_id in dearest[:_MAX_NAMED_VICTIMS])
    print_table(("VICTIM", *COST_HEADINGS), rows)
    if len(costs) > _MAX_NAMED_VICTIMS:
        echo(f"... and {len(costs) - _MAX_NAMED_VICTIMS:,} more, which --json lists.")
    echo(*describe_costs(costs.values()))


def _show_gang(workers: Sequence[Worker], spine: Sequence[SpineHold]) -> None:
    if workers:
        echo("")
        (_show_workers if len(workers) <= _MAX_WORKER_ROWS else _show_clusters)(workers)
    if spine:
        echo("")
        print_table(("SPINE LINK", "RESERVED GBPS"), ((" - ".join(h.between), h.gbps) for h in spine))


def _show_workers(workers: Sequence[Worker]) -> None:
    rows = (
        (index, w.cluster, w.node, ",".join(map(str, w.gpus)), first_few(w.nics, 2), w.exit_code)
        for index, w in enumerate(workers)
    )
    print_table(("WORKER", "CLUSTER", "NODE", "GPUS", "NICS", "EXIT"), rows)


def _show_clusters(workers: Sequence[Worker]) -> None:
    by_cluster = defaultdict(list)
    for worker in workers:
        by_cluster[worker.cluster].append(worker)
    rows = []
    for cluster, part in by_cluster.items():
        nodes = list(dict.fromkeys(worker.node for worker in part))
        rows.append((cluster, len(part), sum(len(worker.gpus) for worker in part), first_few(nodes)))
    print_table(("CLUSTER", "WORKERS", "GPUS", "NODES"), rows)


def _show_explanation(sentences: Sequence[str], already_said: str) -> None:
    if remaining := [sentence for sentence in sentences if sentence != already_said]:
        echo("", *remaining)
