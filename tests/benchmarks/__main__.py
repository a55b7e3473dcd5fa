"""The one benchmark command: `python -m tests.benchmarks [NAME ...]`."""

import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
from rich.console import Console
from rich.table import Column, Table

from tests.benchmarks.catalogue import MEASURES, ON_REQUEST, take


@click.command()
@click.argument("names", nargs=-1, type=click.Choice([*MEASURES]))
@click.option(
    "--trace",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="The jobs for `overload`: CSV with submission_time, duration and num_gpu. Default: random ones.",
)
def main(names, trace):
    """Measures Spanloom against its targets and its peers.

    With no names, it takes all but `finished`, `goodput` and `offenders`. A missed target is a result.
    The exit status is 1 only if a measure could not be taken.
    """
    table = Table("Name", "Measure", Column("Target", justify="right"), Column("Figure", justify="right"), "")
    table.caption = f"{os.cpu_count()} cores; the load average before was {os.getloadavg()[0]:.1f}"
    failed = False
    for name in names or [each for each in MEASURES if each not in ON_REQUEST]:
        began_s = time.monotonic()
        try:
            # A new process, so that no measure pays for the heap of another.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                rows = [figure.cells() for figure in process.submit(take, name, trace).result()]
        except Exception as error:
            click.echo(error.__cause__ or repr(error), err=True)
            rows, failed = [("could not be taken", "", "", "failed")], True
        click.echo(f"{name} took {time.monotonic() - began_s:.0f} s", err=True)
        for at, row in enumerate(rows):
            table.add_row("" if at else name, *row, end_section=at == len(rows) - 1)
    Console(width=None if sys.stdout.isatty() else 160, markup=False).print(table)
    sys.exit(failed)


if __name__ == "__main__":
    main()
