"""`audit`: exports the log, and checks and replays an export with no server."""

import contextlib
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from spanloom.cli.log_files import Point, log_argument, log_lines, sequence_or_time
from spanloom.cli.options import json_option
from spanloom.cli.output import print_json, print_table, say
from spanloom.cli.placements import clusters_of
from spanloom.cli.progress import progress
from spanloom.cli.reports import REPORTS
from spanloom.client import connect

if TYPE_CHECKING:
    from spanloom_schemas.log.chain import Head


def _noted_head(text: str) -> "Head":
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
        say(f"{newest.sequence}:{newest.hash}")


@audit.command()
@log_argument
@click.option(
    "--head", "noted", type=_noted_head, metavar="SEQUENCE:HASH", help="One that was noted earlier."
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
        say(f"{log} is intact. Its head is {last.sequence}:{last.hash}")


@audit.command()
@log_argument
@click.option("--at", type=sequence_or_time, metavar="SEQUENCE_OR_TIME", help="Instead of the log's end.")
@json_option
def state(log: Path, at: Point | None, as_json: bool) -> None:
    """Show the jobs as of any point in a log."""
    from spanloom_gateway.audit.reports import state_at

    sequence, time_s = at or (None, None)
    with log_lines(log) as lines:
        past = state_at(lines, sequence=sequence, time_s=time_s)
    if as_json:
        print_json(past)
        return
    say(f"As of record {past.sequence}:", "")
    rows = ((job.id, job.name, job.tenant, job.gpus, job.state, clusters_of(job)) for job in past.jobs)
    print_table(("ID", "NAME", "TENANT", "GPUS", "STATE", "CLUSTERS"), rows)


for _report in REPORTS:
    audit.add_command(_report)
