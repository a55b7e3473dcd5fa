"""`simulate`: runs the real scheduler on a virtual clock, with the jobs of a scenario or a trace."""

import re
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource
from msgspec import UNSET

from spanloom.cli.display import clusters_of
from spanloom.cli.gpu_time import show_gpu_time
from spanloom.cli.options import json_option, option_group
from spanloom.cli.output import echo, print_json, print_table, progress, state_counts, warn
from spanloom_schemas.api.jobs import JobRecord
from spanloom_schemas.api.simulation import SimulationResult
from spanloom_schemas.errors import InputError
from spanloom_schemas.spec.scenario import Scenario

_MAX_JOB_ROWS = 40
_TRACE_SUFFIXES = (".csv", ".tsv")
# Three or more names, as `sacct` prints them, with none of YAML's punctuation.
_HEADER = re.compile(r"\s*\w+(?:[|,;\t ]+\w+){2,}\|?[ \t]*\r?\n")
_UNITS_S = {"us": 1e-6, "ms": 1e-3, "s": 1, "min": 60, "h": 3600, "d": 86400}
_SECONDS, _INTERVAL_S = click.IntRange(0, 86400), click.IntRange(1, 365 * 86400)
_COLUMNS = {
    "gpus": "each job's GPUs",
    "submit": "when it was submitted",
    "duration": "how long it ran",
    "start": "when it started, if there is no duration",
    "end": "when it ended, if there is no duration",
    "name": "its name",
    "tenant": "its tenant",
    "priority": "its priority",
}


_column_options = option_group(
    *(
        click.option(f"--{role}-column", role, metavar="HEADING", help=f"Trace: {holds}.")
        for role, holds in _COLUMNS.items()
    )
)


@click.command()
@click.argument("file", metavar="SCENARIO|TRACE", type=Path)
@click.option("--report", type=Path, metavar="PAGE", help="Also write an HTML page with plots.")
@click.option("--region", type=Path, metavar="REGION", help="Trace: where to play it; else the example.")
@_column_options
@click.option("--time-unit", type=click.Choice(_UNITS_S), default="s", help="Trace: of plain numbers.")
@click.option("--date-format", metavar="FORMAT", help="Trace: such as '%d/%m/%Y %H:%M'; else ISO 8601.")
@click.option("--decimal", type=click.Choice(".,"), help="Trace: the decimal mark, where it is in doubt.")
@click.option("--checkpoint-s", type=_SECONDS, default=30, help="Trace: a job's time to save when asked.")
@click.option("--no-checkpoint-on-request", is_flag=True, help="Trace: jobs do not save when asked.")
@click.option(
    "--checkpoint-every-s", type=_INTERVAL_S, help="Trace: jobs also save by themselves this often."
)
@click.option("--checkpoint-grace-s", type=_SECONDS, help="Trace: the time that a job gets to save.")
@click.option("--restart-s", type=_SECONDS, default=0, help="Trace: lost at the start of each later run.")
@click.option("--skip-bad-rows", is_flag=True, help="Trace: leave out the rows that cannot be read.")
@json_option
def simulate(file: Path, report: Path | None, as_json: bool, **trace: Any) -> None:
    """Play a scenario, or a CSV trace of jobs, on a virtual clock.

    The file is a trace if its name ends in .csv or .tsv, if it starts with a table's header, or if an option
    for traces is given.
    """
    from spanloom.files.scenario import load_scenario
    from spanloom_sim.simulate import simulate as play

    if report and (report.is_dir() or not report.parent.is_dir() or report.resolve() == file.resolve()):
        raise InputError("name a page to write, in a folder that exists", source=f"--report {report}")
    sources = map(click.get_current_context().get_parameter_source, trace)
    if any(source is not ParameterSource.DEFAULT for source in sources) or _is_table(file):
        scenario = _load_trace(file, **trace)
        length_s = max(job.at_s + (job.runs_s or 0) for job in scenario.jobs)
    else:
        scenario = load_scenario(file)
        length_s = scenario.until_s
    with progress("Simulating", length_s) as on_progress:
        outcome = play(scenario, on_progress)
    if as_json:
        print_json(outcome)
    else:
        _show_outcome(outcome)
    if report:
        from spanloom_sim.report.page import report_page

        report.write_text(report_page(click.format_filename(file.name), scenario, outcome), encoding="utf-8")
        warn(f"The report is {report}.")


def _is_table(file: Path) -> bool:
    from spanloom_schemas.parsing.documents import read_text

    if file.suffix.lower() in _TRACE_SUFFIXES:
        return True
    return file.is_file() and bool(_HEADER.match(read_text(file)))  # a pipe can be read only once


def _load_trace(
    path: Path,
    *,
    region: Path | None,
    time_unit: str,
    date_format: str | None,
    decimal: str | None,
    checkpoint_s: int,
    no_checkpoint_on_request: bool,
    checkpoint_every_s: int | None,
    checkpoint_grace_s: int | None,
    restart_s: int,
    skip_bad_rows: bool,
    **columns: str | None,
) -> Scenario:
    from spanloom.files.region import EXAMPLE_REGION, load_region
    from spanloom.files.trace import SavingHabit, TraceOptions, load_trace
    from spanloom.files.trace_csv import CellFormat

    named = {role: heading for role, heading in columns.items() if heading}
    save_s = None if no_checkpoint_on_request else checkpoint_s
    saving = SavingHabit(save_s, checkpoint_every_s, checkpoint_grace_s, restart_s)
    options = TraceOptions(
        named, CellFormat(_UNITS_S[time_unit], decimal, date_format), saving, skip_bad_rows
    )
    trace = load_trace(path, load_region(region or EXAMPLE_REGION), options)
    for warning in trace.warnings:
        warn(f"Warning: {path}: {warning}")
    return trace.scenario


def _show_outcome(outcome: SimulationResult) -> None:
    headings = ("JOB", "TENANT", "GPUS", "STATE", "RUNS", "START S", "END S", "CLUSTERS", "REASON")
    print_table(headings, map(_job_row, outcome.jobs[:_MAX_JOB_ROWS]))
    if len(outcome.jobs) > _MAX_JOB_ROWS:
        echo(f"... and {len(outcome.jobs) - _MAX_JOB_ROWS:,} more, which --json lists.")
    summary = outcome.summary
    echo("", f"Jobs: {state_counts(summary.jobs)}. GPU use: {summary.gpu_use:.1%}.")
    if summary.speed is not UNSET:
        echo(f"Jobs with a model ran at {summary.speed:.1%} of their speed on a perfect fabric.")
    show_gpu_time(summary.gpu_time)
    echo("")
    timings = {
        "wait for the first run (s)": summary.wait_s,
        "successful search (us)": summary.placement_us,
        "spanning search (us)": summary.spanning_us,
        "failed search (us)": summary.failed_search_us,
    }
    rows = ((name, t.count, *((t.p50, t.p99) if t.count else (None, None))) for name, t in timings.items())
    print_table(("TIME", "COUNT", "P50", "P99"), rows)


def _job_row(job: JobRecord) -> tuple[object, ...]:
    times_s = (job.runs[0].start_s, job.runs[-1].end_s) if job.runs else (None, None)
    reason = job.reason and job.reason.code
    return job.name, job.tenant, job.gpus, job.state, len(job.runs), *times_s, clusters_of(job), reason
