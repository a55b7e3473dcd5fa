"""`audit`: exports the log, and verifies, replays and reports on an export with no server."""

import contextlib
import csv
import re
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, get_args

import click
from msgspec.structs import astuple

from spanloom.cli.display import clusters_of
from spanloom.cli.log_files import (
    LogPosition,
    format_time,
    log_argument,
    log_lines,
    sequence_or_time,
    unix_time,
)
from spanloom.cli.options import json_option
from spanloom.cli.output import duration, echo, print_json, print_table, printable, progress, warn
from spanloom.client import connect
from spanloom_schemas.api.usage import UsageKey

if TYPE_CHECKING:
    from spanloom_schemas.log.chain import Head

# Where commas are decimal points, a spreadsheet also begins a cell at each semicolon or tab.
_FORMULA_START = re.compile(r"""(?:^|(?<=[;\t\n]))(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])""")


def _parse_head(text: str) -> "Head":
    from spanloom_schemas.log.chain import Head

    if not (match := re.fullmatch(r"([0-9]+):([0-9a-f]{64})", text.strip())):
        raise ValueError("expected SEQUENCE:HASH, as `spanloom audit head` prints it")
    return Head(int(match[1]), match[2])


@click.group()
def audit() -> None:
    """Export, check and replay the log. LOG is an export or an archive folder."""


@audit.command()
@click.option("--since", type=click.IntRange(min=0), metavar="N", help="Only what follows this sequence.")
@click.option("--redact", is_flag=True, help="Leave out jobs' env, command and templates. It still verifies.")
@click.option("--json", is_flag=True, expose_value=False, help="An export is always JSON.")
def export(since: int | None, redact: bool) -> None:
    """Write the log to standard output, one record a line."""
    chunks = connect().stream("/v1/audit/export", since=since, redact="true" if redact else None)
    with contextlib.nullcontext() if sys.stdout.isatty() else progress("Exporting"):
        for chunk in chunks:
            click.echo(chunk, nl=False)


@audit.command()
@json_option
def head(as_json: bool) -> None:
    """Print the newest sequence and hash, for `verify --head`."""
    from spanloom_schemas.log.chain import Head

    newest = connect().get("/v1/audit/head", Head)
    if as_json:
        print_json(newest)
    else:
        echo(f"{newest.sequence}:{newest.hash}")


@audit.command()
@log_argument
@click.option(
    "--head", "noted", type=_parse_head, metavar="SEQUENCE:HASH", help="One that was noted earlier."
)
@json_option
def verify(log: Path, noted: "Head | None", as_json: bool) -> None:
    """Check the hashes and the invariants, and name the first bad record."""
    from spanloom_gateway.audit.verify import verify as check

    with log_lines(log) as lines:
        last = check(lines, noted)
    if as_json:
        print_json(last)
    else:
        echo(f"{log} is intact. Its head is {last.sequence}:{last.hash}")


@audit.command()
@log_argument
@click.option("--at", type=sequence_or_time, metavar="SEQUENCE_OR_TIME", help="Instead of the log's end.")
@json_option
def state(log: Path, at: LogPosition | None, as_json: bool) -> None:
    """Show the jobs as of any point in a log."""
    from spanloom_gateway.audit.reports import state_at

    sequence, time_s = at or (None, None)
    with log_lines(log) as lines:
        past = state_at(lines, sequence=sequence, time_s=time_s)
    if as_json:
        print_json(past)
        return
    echo(f"As of record {past.sequence}:", "")
    rows = ((job.id, job.name, job.tenant, job.gpus, job.state, clusters_of(job)) for job in past.jobs)
    print_table(("ID", "NAME", "TENANT", "GPUS", "STATE", "CLUSTERS"), rows)


@audit.command()
@log_argument
@click.argument("node")
@click.argument("index", metavar="GPU", type=click.IntRange(min=0))
@click.option("--cluster", metavar="NAME", help="Needed only if two clusters have a node of that name.")
@click.option("--at", type=sequence_or_time, metavar="SEQUENCE_OR_TIME", help="Only who held it then.")
@json_option
def gpu(log: Path, node: str, index: int, cluster: str | None, at: LogPosition | None, as_json: bool) -> None:
    """Show who held a GPU, and when."""
    from spanloom_gateway.audit.reports import gpu_allocations

    with log_lines(log) as lines:
        found = [
            holding
            for holding in gpu_allocations(lines, node, index, cluster)
            if at is None or holding.covers(*at)
        ]
    if as_json:
        print_json({"holdings": found})
    elif not found:
        echo(f"Nobody held GPU {index} of {node}{' then' if at else ''}.")
    else:
        rows = (
            (
                *(format_time(holding.from_s), format_time(holding.to_s)),
                f"{holding.from_sequence}-{holding.to_sequence or ''}",
                *(holding.job, holding.name, holding.tenant, holding.submitted_by),
                holding.ending or ("aborted" if holding.to_sequence and not holding.ran else None),
            )
            for holding in found
        )
        print_table(("FROM", "TO", "RECORDS", "JOB", "NAME", "TENANT", "SUBMITTED BY", "ENDED BY"), rows)


@audit.command()
@log_argument
@click.argument("name", metavar="JOB")
@json_option
def job(log: Path, name: str, as_json: bool) -> None:
    """Tell the whole story of a job, by its id or name."""
    from spanloom_gateway.audit.story import stories

    with log_lines(log) as lines:
        found = stories(lines, name)
    if as_json:
        print_json({"stories": found})
        return
    for story in found:
        record = story.job
        owner = f"of {record.tenant}, submitted by {record.submitted_by}"
        echo(f"Job {record.id} ({record.name}) {owner}: {record.state}.")
        rows = (
            (str(moment.sequence), format_time(moment.at_s), moment.by, moment.text)
            for moment in story.moments
        )
        print_table(("RECORD", "TIME", "BY", "WHAT"), rows)


@audit.command()
@log_argument
@click.option("--from", "from_s", type=unix_time, metavar="TIME", help="Instead of the log's start.")
@click.option("--to", "to_s", type=unix_time, metavar="TIME", help="Instead of its last decision.")
@click.option(
    "--by",
    "keys",
    type=click.Choice(get_args(UsageKey)),
    multiple=True,
    help="Only GPU-hours, in a row for each of these. Repeat it to combine them.",
)
@json_option
def usage(log: Path, from_s: float | None, to_s: float | None, keys: tuple[str, ...], as_json: bool) -> None:
    """Write GPU-hours by tenant and model, and what became of them, as CSV."""
    from spanloom_gateway.audit.breakdown import Breakdown, breakdown
    from spanloom_gateway.audit.usage import Usage
    from spanloom_gateway.audit.usage import usage as count_up

    from_s = from_s or 0
    if to_s is not None and to_s < from_s:
        raise click.UsageError("--to is before --from")
    with log_lines(log) as lines:
        window = (from_s, to_s, time.time())
        report = breakdown(lines, keys, *window) if keys else count_up(lines, *window)
    if report.is_open:
        ending = f"Warning: jobs still run at the log's last decision, at {format_time(report.log_ends_s)}."
        if to_s is None:
            warn(f"{ending} They count only until then; give --to to count them on.")
        else:
            until = format_time(report.counted_to_s)
            warn(f"{ending} They count until {until}, which is right if the log was read after that.")
    if isinstance(report, Breakdown):
        if as_json:
            print_json({"usage": report.records()})
        else:
            _print_csv(report.columns, report.rows)
    elif as_json:
        print_json({"usage": report.rows, "gpu_time": report.gpu_time})
    else:
        _print_csv(Usage.__struct_fields__, map(astuple, report.rows))


@audit.command()
@log_argument
@click.option("--region", type=Path, metavar="FILE", help="Other hardware, tenants and policy.")
@click.option("--tenants", type=Path, metavar="FILE", help="Holds only `tenants`, and perhaps `policy`.")
@json_option
def whatif(log: Path, region: Path | None, tenants: Path | None, as_json: bool) -> None:
    """Play a log's jobs on another region or tenant tree."""
    from spanloom.whatif import compare
    from spanloom_gateway.audit.workload import workload_of

    if not (region or tenants):
        raise click.UsageError("name what to change, with --region or --tenants")
    with log_lines(log) as lines:
        workload = workload_of(lines)
    comparison = compare(workload, region, tenants)
    if as_json:
        print_json(comparison)
        return
    cases = {"recorded": comparison.recorded, "baseline": comparison.baseline, "changed": comparison.changed}
    rows = [("(all)", name, *astuple(case.total)) for name, case in cases.items()]
    for tenant in comparison.recorded.tenants:
        rows += [(tenant, name, *astuple(case.tenants[tenant])) for name, case in cases.items()]
    counts = ("JOBS", "STARTED", "REJECTED", "PREEMPTIONS")
    print_table(("TENANT", "CASE", *counts, "WAIT P50 S", "WAIT P99 S", "GPU-HOURS"), rows)
    uses = ", ".join(f"{case.gpu_use:.1%} {name}" for name, case in cases.items())
    echo("", f"GPU use over {duration(comparison.span_s)}: {uses}.")


def _print_csv(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(columns)
    writer.writerows([_escape_formula(v) if isinstance(v, str) else v for v in row] for row in rows)


def _escape_formula(text: str) -> str:
    """Puts an apostrophe before text that a spreadsheet would run as a formula, even if it is quoted."""
    return _FORMULA_START.sub("'", printable(text))
