"""`gateways`, `finalise` and `lost`: show the leader, finish an upgrade, and declare a cluster lost."""

import click

from spanloom.cli.options import json_option
from spanloom.cli.output import echo, print_json, print_table, warn
from spanloom.client import connect
from spanloom.client.routes import segment
from spanloom_schemas.api.failover import Finalised, Loss, Processes
from spanloom_schemas.errors import count, first_few

_RISK = (
    "Its jobs are placed again. If any still runs there, it then runs twice, and both runs may write the "
    "same checkpoints, until the edge comes back and stops the old one. Be sure that its workers are gone."
)


@click.command()
@json_option
def gateways(as_json: bool) -> None:
    """Show which gateway leads, and each process's format."""
    processes = connect().get("/v1/gateways", Processes)
    if as_json:
        print_json(processes)
        return
    rows = [
        *((peer.name, "leader" if peer.leads else "follower", peer.format) for peer in processes.gateways),
        *((edge.cluster, "silent edge" if edge.silent else "edge", edge.format) for edge in processes.edges),
    ]
    print_table(("NAME", "ROLE", "FORMAT"), rows)
    echo(f"The log is written in format {processes.format}.")


@click.command()
@json_option
def finalise(as_json: bool) -> None:
    """End an upgrade. After this, it cannot be rolled back.

    It is refused while any live gateway or edge is too old.
    """
    result = connect().call("POST", "/v1/upgrade/finalise", Finalised)
    if as_json:
        print_json(result)
    elif result.changed:
        echo(f"The log is now written in format {result.format}. Upgrade the edges next.")
        echo(*(f"Warning: {warning}" for warning in result.warnings))
    else:
        echo(f"The log is already written in format {result.format}, the newest that the gateways know.")


@click.command(help=f"Declare that nothing runs in a silent cluster.\n\n{_RISK}")
@click.argument("cluster")
@click.option("--yes", is_flag=True, help="Accept the risk without being asked.")
@json_option
def lost(cluster: str, yes: bool, as_json: bool) -> None:
    client, path = connect(), f"/v1/clusters/{segment(cluster)}/lost"
    if not yes:
        _confirm(client.call("POST", path, Loss, dry_run="true"))
    loss = client.call("POST", path, Loss)
    if as_json:
        print_json(loss)
    else:
        echo(f"Declared {loss.cluster} lost. It held {_jobs(loss)}.")


def _confirm(loss: Loss) -> None:
    warn(f"Cluster {loss.cluster} holds {_jobs(loss)}. {_RISK}")
    click.confirm("Declare it lost? (--yes skips this question)", abort=True, err=True)


def _jobs(loss: Loss) -> str:
    names = [job.name for job in loss.jobs]
    return f"{count(len(names), 'job')}: {first_few(names)}" if names else "no job"
