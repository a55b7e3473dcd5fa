"""`audit gpu`, `job`, `usage` and `whatif`: questions put to a log, with no server."""

import csv
import math
import sys
from pathlib import Path

import click
from msgspec.structs import astuple

from spanloom.cli.log_files import Point, log_argument, log_lines, sequence_or_time, unix_time, written_time
from spanloom.cli.options import json_option
from spanloom.cli.output import duration, print_json, print_table, printable, say

_FORMULA_STARTS = ("=", "+", "-", "@")


@click.command()
@log_argument
@click.argument("node")
@click.argument("index", metavar="GPU", type=click.IntRange(min=0))
@click.option("--cluster", metavar="NAME", help="Needed only if two clusters have a node of that name.")
@click.option("--at", type=sequence_or_time, metavar="SEQUENCE_OR_TIME", help="Only who held it then.")
@json_option
def gpu(log: Path, node: str, index: int, cluster: str | None, at: Point | None, as_json: bool) -> None:
    """Show who held a GPU, and when."""
    from spanloom_gateway.audit.reports import gpu_allocations

    with log_lines(log) as lines:
        found = [
            each for each in gpu_allocations(lines, node, index, cluster) if at is None or each.covers(*at)
        ]
    if as_json:
        print_json({"holdings": found})
    elif not found:
        say(f"Nobody held GPU {index} of {node}{' then' if at else ''}.")
    else:
        rows = (
            (
                *(written_time(each.from_s), written_time(each.to_s)),
                f"{each.from_sequence}-{each.to_sequence or ''}",
                *(each.job, each.name, each.tenant, each.submitted_by),
                each.ended_by or ("aborted" if each.to_sequence and not each.ran else None),
            )
            for each in found
        )
        print_table(("FROM", "TO", "RECORDS", "JOB", "NAME", "TENANT", "SUBMITTED BY", "ENDED BY"), rows)


@click.command()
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
        own = story.job
        say(f"Job {own.id} ({own.name}) of {own.tenant}, submitted by {own.submitted_by}: {own.state}.")
        rows = ((str(each.sequence), written_time(each.at_s), each.by, each.text) for each in story.moments)
        print_table(("RECORD", "TIME", "BY", "WHAT"), rows)


@click.command()
@log_argument
@click.option("--from", "from_s", type=unix_time, metavar="TIME", help="Instead of the log's start.")
@click.option("--to", "to_s", type=unix_time, metavar="TIME", help="Instead of its last decision.")
@json_option
def usage(log: Path, from_s: float | None, to_s: float | None, as_json: bool) -> None:
    """Write GPU-hours by tenant and model, as CSV."""
    from spanloom_gateway.audit.reports import Usage
    from spanloom_gateway.audit.reports import usage as count_up

    from_s, to_s = from_s or 0, math.inf if to_s is None else to_s
    if to_s < from_s:
        raise click.UsageError("--to is before --from")
    with log_lines(log) as lines:
        rows = count_up(lines, from_s, to_s)
    if as_json:
        print_json({"usage": rows})
        return
    writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(Usage.__struct_fields__)
    writer.writerows((_inert(row.tenant), _inert(row.model), *astuple(row)[2:]) for row in rows)


@click.command()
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
    say("", f"GPU use over {duration(comparison.span_s)}: {uses}.")


def _inert(text: str) -> str:
    """A spreadsheet runs a cell that looks like a formula, quoted or not. An apostrophe marks it as text."""
    return printable(f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text)


REPORTS = (gpu, job, usage, whatif)
