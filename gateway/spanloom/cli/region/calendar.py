"""`calendar`: book GPUs for a tenant, plan maintenance, and list or cancel either."""

from collections.abc import Sequence
from typing import Any

import click

from spanloom.cli.log_files import format_time
from spanloom.cli.options import json_option, option_group, validate_options
from spanloom.cli.output import echo, print_json, print_table
from spanloom.cli.region.drain import node_options, selection
from spanloom.cli.times import length_s, start_time_s, zoned_time_s
from spanloom.client import connect
from spanloom_schemas.api.calendar import CalendarEntry, CalendarView
from spanloom_schemas.errors import count
from spanloom_schemas.spec.calendar import EntrySpec

_entry_options = option_group(
    click.option(
        "--from",
        "from_s",
        type=start_time_s,
        metavar="TIME",
        required=True,
        help="With its zone; now; or +2h.",
    ),
    click.option("--to", "to_s", type=zoned_time_s, metavar="TIME", help="With its zone."),
    click.option("--for", "for_s", type=length_s, metavar="LENGTH", help="In place of --to, such as 8h."),
    click.option("--stop-unsaved", is_flag=True, help="Even if running jobs would lose their work."),
)


@click.group()
def calendar() -> None:
    """Book GPUs for a tenant, and plan maintenance."""


@calendar.command()
@click.argument("name")
@click.option("--tenant", required=True, help="Whose the GPUs are.")
@click.option("--gpus", type=int, required=True, help="Rounded up to whole nodes.")
@click.option("--model", "models", multiple=True, help="A GPU model that will do. Repeatable.")
@click.option("--cluster", "clusters", multiple=True, help="A cluster that will do. Repeatable.")
@click.option("--within", metavar="LEVEL", help="Such as rack, or region to allow a span.")
@_entry_options
@json_option
def book(
    tenant: str, gpus: int, models: Sequence[str], clusters: Sequence[str], within: str | None, **entry: Any
) -> None:
    """Book GPUs for a tenant. A booking that could not be kept is refused."""
    where = {"models": models or None, "clusters": clusters or None, "within": within}
    _add({"booking": {"tenant": tenant, "gpus": gpus, **where}}, **entry)


@calendar.command()
@click.argument("name")
@node_options
@_entry_options
def maintain(cluster: str, nodes: Sequence[str], domain: str | None, is_whole: bool, **entry: Any) -> None:
    """Take nodes, a domain or a cluster out of service for a time. NODES are names or host lists."""
    path, names = selection(nodes, domain, is_whole)
    _add({"maintenance": {"cluster": cluster, "nodes": names, "domain": path}}, **entry)


@calendar.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List the bookings and maintenance that have not ended."""
    entries = connect().calendar()
    if as_json:
        print_json(CalendarView(entries))
    elif entries:
        _print_entries(entries)
    else:
        echo("The calendar is empty.")


@calendar.command()
@click.argument("name")
@json_option
def cancel(name: str, as_json: bool) -> None:
    """Cancel a booking or maintenance, or end it early. No job is stopped."""
    entry = connect().cancel_entry(name)
    if as_json:
        print_json(entry)
    else:
        echo(f"Cancelled {entry.kind} {name}.")


def _add(
    keys: dict[str, object],
    from_s: float,
    to_s: float | None,
    for_s: float | None,
    as_json: bool,
    **rest: object,
) -> None:
    if (to_s is None) == (for_s is None):
        raise click.UsageError("give either --to or --for")
    times = {"from_s": from_s, "to_s": to_s if for_s is None else from_s + for_s}
    entry = connect().add_entry(validate_options(keys | times | rest, EntrySpec))
    if as_json:
        print_json(entry)
    else:
        _print_entries([entry])


def _print_entries(entries: list[CalendarEntry]) -> None:
    print_table(("NAME", "KIND", "TENANT", "FROM", "TO", "GPUS", "NODES", "STATE"), map(_row, entries))


def _row(entry: CalendarEntry) -> tuple[object, ...]:
    nodes = ", ".join(f"{len(names):,} in {cluster}" for cluster, names in entry.nodes.items())
    state: list[str] = [entry.state]
    if entry.gpus_short:
        state.append(f"{count(entry.gpus_short, 'GPU')} short")
    if entry.jobs_at_risk:
        state.append(f"{count(len(entry.jobs_at_risk), 'job')} at risk")
    times = format_time(entry.from_s), format_time(entry.to_s)
    return entry.name, entry.kind, entry.tenant, *times, entry.gpus, nodes, ", ".join(state)
