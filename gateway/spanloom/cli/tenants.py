"""The commands about tenants and configuration."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from spanloom.cli.options import json_option
from spanloom.cli.output import amounts, count, print_json, print_table, say
from spanloom.client import RefusalError, connect
from spanloom.errors import CommandError
from spanloom_schemas.api.region import ChangeReport, TenantView
from spanloom_schemas.errors import InputError
from spanloom_schemas.spec.region import as_region_change

_HEADINGS = ("TENANT", "WEIGHT", "FLOOR", "CEILING", "USED", "BORROWED", "DOMINANT", "SHARE", "WAITING")


@click.command()
@json_option
def tenants(as_json: bool) -> None:
    """Show the tenant tree, with floors, use and shares."""
    tree = connect().tenants()
    if as_json:
        print_json(tree)
        return
    print_table(_HEADINGS, _rows(tree.tenants))
    _show_warnings(tree.warnings)


@click.command()
@click.argument("region_file", metavar="REGION", type=Path)
@click.option("--dry-run", is_flag=True, help="Say who would be evicted, and change nothing.")
@json_option
def apply(region_file: Path, dry_run: bool, as_json: bool) -> None:
    """Change the running region to match a file."""
    from spanloom.files.region import load_live_region

    change = as_region_change(load_live_region(region_file))
    try:
        report = connect().call("PUT", "/v1/region", ChangeReport, change, dry_run=str(dry_run).lower())
    except RefusalError as error:
        if error.code == "bad_input":
            raise InputError(str(error), source=str(region_file)) from error
        raise CommandError(f"{region_file}: {error}. Nothing has changed.") from error
    if as_json:
        print_json(report)
    else:
        _show_report(report, region_file, dry_run)


def _show_report(report: ChangeReport, region_file: Path, dry_run: bool) -> None:
    jobs = count(len(report.evicted), "job") if report.evicted else "no job"
    if not report.changed:
        say(f"The region already matches {region_file}.")
    elif dry_run:
        say(f"Applying {region_file} would evict {jobs}. Nothing has changed.")
    else:
        say(f"Applied {region_file}, which evicts {jobs}.")
    if report.evicted:
        rows = ((job.id, job.name, job.tenant, job.message) for job in report.evicted)
        print_table(("ID", "NAME", "TENANT", "WHY"), rows)
    _show_warnings(report.warnings)


def _show_warnings(warnings: Sequence[str]) -> None:
    say(*(f"Warning: {warning}" for warning in warnings))


def _rows(siblings: Sequence[TenantView]) -> Iterator[tuple[object, ...]]:
    for tenant in siblings:
        # A job uses many resources at once. These are the ones that bind the tenant.
        telling = {"gpus", tenant.dominant_resource, *tenant.floor, *tenant.ceiling}
        used = {resource: amount for resource, amount in tenant.used.items() if resource in telling}
        *ancestors, name = tenant.path.split("/")
        yield (
            "  " * len(ancestors) + name,
            tenant.weight,
            *map(amounts, (tenant.floor, tenant.ceiling, used, tenant.borrowed)),
            tenant.dominant_resource,
            f"{tenant.share:.1%}",
            tenant.waiting_jobs,
        )
        yield from _rows(tenant.children)
