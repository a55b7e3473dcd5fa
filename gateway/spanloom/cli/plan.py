"""`plan`: the real scheduler, with nothing at stake."""

from collections.abc import Iterator
from pathlib import Path

import click

from spanloom.cli.job_arguments import TakesCommand, Wanted, job_arguments, live_leaves
from spanloom.cli.options import json_option
from spanloom.cli.output import print_json, say
from spanloom.cli.placements import show_plan
from spanloom.client import RefusalError, connect
from spanloom_schemas.api.jobs import Plan
from spanloom_schemas.errors import InputError


@click.command(cls=TakesCommand)
@job_arguments
@click.option(
    "--region", type=Path, metavar="REGION", help="Plan on this region file, empty, with no server."
)
@json_option
def plan(wanted: Wanted, region: Path | None, as_json: bool) -> None:
    """Show where a job would run, and change nothing.

    It takes what `submit` does. Each job of a file is planned as if it were alone.
    """
    for index, (name, answer) in enumerate(_offline(wanted, region) if region else _live(wanted)):
        if as_json:
            print_json(answer)
            continue
        if index:
            say("")
        show_plan(name, answer)


def _live(wanted: Wanted) -> Iterator[tuple[str, Plan]]:
    for spec in wanted.specs(lambda: live_leaves(connect().tenants().tenants)):
        try:
            yield spec.name, connect().plan(spec)
        except RefusalError as error:
            raise InputError(str(error), source=wanted.source) from error


def _offline(wanted: Wanted, path: Path) -> Iterator[tuple[str, Plan]]:
    from spanloom.files.region import leaf_paths, load_region
    from spanloom_gateway.core.commands import RefusedError
    from spanloom_sim.simulate import plan_offline

    region = load_region(path)
    for spec in wanted.specs(lambda: leaf_paths(region.config.tenants)):
        try:
            yield spec.name, plan_offline(region, spec)
        except RefusedError as error:
            raise InputError(str(error), source=wanted.source) from error
