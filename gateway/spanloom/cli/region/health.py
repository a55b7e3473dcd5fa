"""`health`, `inject`, `repair` and `trust`: show unhealthy hardware, and simulate or clear faults."""

import time
from typing import Any

import click

from spanloom.cli.options import json_option, option_group, validate_options
from spanloom.cli.output import duration, echo, print_json, print_table, state_counts
from spanloom.client import connect
from spanloom_schemas.api.health import Accepted, LinkHealth, Offender
from spanloom_schemas.errors import first_few
from spanloom_schemas.wire.monitor import DeviceView, Fault, SourceView, Target

_MAX_ROWS = 100
_DEVICE_HEADINGS = ("CLUSTER", "NODE", "DEVICE", "HEALTH", "FOR", "JOBS", "MOVED OFF", "WHY")
_LINK_HEADINGS = ("SPINE LINK", "GBPS", "USABLE", "RESERVED", "LATENCY US", "FOR", "JOBS", "WHY")
_OFFENDER_HEADINGS = ("CLUSTER", "REPEAT OFFENDER", "STANDING", "FAILURES", "THE LATEST")
_MAX_FAILURES = 4
_SOURCE_HEADINGS = ("CLUSTER", "SOURCE", "READS", "FAILED", "FAILING NOW", "OF NO NODE", "LAST ERROR")
_target_options = option_group(
    click.argument("node", required=False),
    click.option("--gpu", type=int, metavar="INDEX", help="One of the node's GPUs."),
    click.option("--nic", metavar="NAME", help="One of the node's NICs."),
    click.option("--cluster", metavar="NAME", help="Needed if two clusters have such a node."),
    click.option("--spine", nargs=2, metavar="CLUSTER CLUSTER", help="A link, in place of a node."),
    json_option,
)


@click.command()
@json_option
def health(as_json: bool) -> None:
    """List what is unwell, since when, why, and which jobs it touches."""
    view = connect().health()
    if as_json:
        print_json(view)
        return
    if view.devices:
        print_table(_DEVICE_HEADINGS, map(_device_row, view.devices[:_MAX_ROWS]))
    else:
        echo("No node, GPU or NIC is known to be unwell.")
    if len(view.devices) > _MAX_ROWS:
        echo(f"... and {len(view.devices) + view.omitted - _MAX_ROWS:,} more; see --json.")
    if view.offenders:
        echo("")
        print_table(_OFFENDER_HEADINGS, map(_offender_row, view.offenders))
    if view.links:
        echo("")
        print_table(_LINK_HEADINGS, map(_link_row, view.links))
    if view.sources:
        echo("")
        print_table(_SOURCE_HEADINGS, map(_source_row, view.sources))
    elif not view.unanswered:
        echo(
            "", "No edge has a source of readings, so GPU faults go unseen. Give each cluster a `telemetry`."
        )
    if view.unanswered:
        echo("", f"No answer from the edge of {first_few(view.unanswered)}: its readings are unknown.")


@click.command()
@_target_options
@click.option("--health", type=click.Choice(["faulty", "throttled", "down"]), default="faulty")
@click.option("--gbps", type=float, help="What is left of the link.")
def inject(as_json: bool, **options: Any) -> None:
    """Make a node, a GPU or a NIC unwell, or shrink a link, until `repair`.

    Jobs react as they would to the real thing.
    """
    _send("/v1/faults", validate_options(options, Fault), as_json)


@click.command()
@_target_options
def repair(as_json: bool, **options: Any) -> None:
    """Undo `inject`, or bring back repaired hardware without its wait.

    Whatever the readings still show stays.
    """
    _send("/v1/repairs", validate_options(options, Target), as_json)


@click.command()
@click.argument("cluster")
@click.argument("node")
@json_option
def trust(cluster: str, node: str, as_json: bool) -> None:
    """Clear the failures that count against a node, so that it takes any job again."""
    view = connect().trust(cluster, node)
    if as_json:
        print_json(view)
    else:
        echo(f"No failure counts against {view.node} in {view.cluster} now.")


def _send(path: str, target: Target, as_json: bool) -> None:
    accepted = connect().call("POST", path, Accepted, target)
    if as_json:
        print_json(accepted)
    else:
        echo(f"Sent to the edge of {accepted.cluster}. `spanloom health` shows the effect.")


def _device_row(view: DeviceView) -> tuple[object, ...]:
    device = view.nic or ("node" if view.gpu is None else f"GPU {view.gpu}")
    jobs = first_few(view.jobs), first_few(view.moved)
    return view.cluster, view.node, device, view.health, _age(view.since_s), *jobs, "; ".join(view.reasons)


def _offender_row(view: Offender) -> tuple[object, ...]:
    latest = (
        f"{failure.cause} in {failure.name or 'another job'} {_age(failure.at_s)} ago"
        for failure in reversed(view.failures[-_MAX_FAILURES:])
    )
    return view.cluster, view.node, view.standing, len(view.failures), "; ".join(latest)


def _link_row(view: LinkHealth) -> tuple[object, ...]:
    figures = view.gbps, view.usable_gbps, view.reserved_gbps, view.latency_us
    ends, reasons = " - ".join(view.between), "; ".join(view.reasons)
    return ends, *figures, _age(view.since_s), first_few(view.jobs), reasons


def _source_row(view: SourceView) -> tuple[object, ...]:
    failures = state_counts({str(kind): amount for kind, amount in view.failures.items()})
    unmatched = (
        f"{view.unmatched}, such as {view.first_unmatched}" if view.first_unmatched else view.unmatched
    )
    return view.cluster, view.name, view.reads, failures, view.failing, unmatched, view.last_error


def _age(since_s: float | None) -> str | None:
    return None if since_s is None else duration(time.time() - since_s)
