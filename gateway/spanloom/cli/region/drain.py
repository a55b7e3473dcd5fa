"""`drain`, `undrain` and `drained`: move jobs off nodes, and put the nodes back in service."""

import time
from collections.abc import Sequence

import click

from spanloom.cli.options import json_option, option_group
from spanloom.cli.output import echo, print_json, print_table
from spanloom.client import connect
from spanloom.client.routes import segment
from spanloom.errors import CommandError
from spanloom_schemas.api.region import DrainChange, DrainView
from spanloom_schemas.errors import count, first_few
from spanloom_schemas.hostlist import expand

_POLL_S = 0.5

node_options = option_group(
    click.argument("cluster"),
    click.argument("nodes", metavar="[NODES]...", nargs=-1),
    click.option("--domain", metavar="PATH", help="A domain, from the widest level: b0/r3."),
    click.option("--all", "is_whole", is_flag=True, help="Every node that the cluster has now."),
    json_option,
)


@click.command()
@node_options
@click.option("--wait-s", type=click.IntRange(min=0), help="Wait this long at most for the jobs to leave.")
def drain(
    cluster: str, nodes: Sequence[str], domain: str | None, is_whole: bool, as_json: bool, wait_s: int | None
) -> None:
    """Move jobs off nodes, a domain or a cluster, and place none there.

    NODES are names or host lists. Preemptible jobs checkpoint and are queued again; others stay.
    """
    change, client = DrainChange(True, *selection(nodes, domain, is_whole)), connect()
    view = client.call("PATCH", _path(cluster), DrainView, change)
    deadline_s = time.monotonic() + (wait_s or 0)
    while view.jobs and time.monotonic() < deadline_s:
        time.sleep(_POLL_S)
        view = client.get(_path(cluster), DrainView)
    _show(view, as_json)
    if view.jobs and wait_s is not None:
        left = f"the drained nodes still hold {count(len(view.jobs), 'job')} after {wait_s} s"
        raise CommandError(
            f"{left}. They stay drained: run this again to wait longer, or cancel what is there."
        )


@click.command()
@node_options
def undrain(cluster: str, nodes: Sequence[str], domain: str | None, is_whole: bool, as_json: bool) -> None:
    """Let drained nodes take work again."""
    change = DrainChange(False, *selection(nodes, domain, is_whole))
    _show(connect().call("PATCH", _path(cluster), DrainView, change), as_json)


@click.command()
@click.argument("cluster")
@json_option
def drained(cluster: str, as_json: bool) -> None:
    """Show a cluster's drained nodes, and the jobs still on them."""
    _show(connect().get(_path(cluster), DrainView), as_json)


def selection(
    nodes: Sequence[str], domain: str | None, is_whole: bool
) -> tuple[tuple[str, ...] | None, tuple[str, ...] | None]:
    """Returns the domain's path and the nodes' names. With neither, the whole cluster is meant."""
    if is_whole == bool(nodes or domain) or domain == "":
        raise click.UsageError("give NODES or --domain, or else --all for the whole cluster")
    names = tuple(name for host_list in nodes for name in expand(host_list))
    return (tuple(domain.strip("/").split("/")) if domain else None, names or None)


def _path(cluster: str) -> str:
    return f"/v1/clusters/{segment(cluster)}/drain"


def _show(view: DrainView, as_json: bool) -> None:
    if as_json:
        print_json(view)
    elif not view.nodes:
        echo(f"No node of {view.cluster} is drained.")
    else:
        echo(f"{view.cluster} has {count(len(view.nodes), 'drained node')}: {first_few(view.nodes)}.")
        if view.jobs:
            outcomes = {True: "is leaving", False: "stays until it ends or is cancelled"}
            print_table(
                ("ID", "NAME", "STILL THERE"), ((j.id, j.name, outcomes[j.preemptible]) for j in view.jobs)
            )
        else:
            echo("No job is on them.")
