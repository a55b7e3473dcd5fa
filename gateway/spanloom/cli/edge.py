"""The command that runs an edge."""

from pathlib import Path

import click
from msgspec.structs import replace

from spanloom.cli.options import json_logs_option, most_processes_option, nats_option
from spanloom.cli.servers import process_limit, state_folder
from spanloom_schemas.errors import InputError


@click.command()
@click.argument("region_file", metavar="[REGION]", type=Path, required=False)
@click.option("--cluster", metavar="NAME", help="Which of the region's clusters to serve.")
@click.option(
    "--kubernetes", type=Path, metavar="FILE", help="Serve the Kubernetes cluster that FILE describes."
)
@click.option(
    "--kubeconfig", type=Path, metavar="FILE", help="How to reach it, from outside one of its pods."
)
@nats_option(required=True)
@click.option("--data", type=Path, metavar="DIR", help="Where the workers' logs are kept.")
@most_processes_option
@json_logs_option
def edge(
    region_file: Path | None,
    cluster: str | None,
    kubernetes: Path | None,
    kubeconfig: Path | None,
    nats_url: str,
    data: Path | None,
    most_processes: int | None,
    as_json: bool,
) -> None:
    """Run one cluster's edge.

    With REGION and --cluster, workers are processes on this machine. With --kubernetes they are pods.
    """
    from spanloom.logs import log_to_stderr

    log_to_stderr(as_json=as_json)
    if kubernetes and not (region_file or cluster or data or most_processes):
        _serve_kubernetes(kubernetes, kubeconfig, nats_url)
    elif region_file and cluster and not (kubernetes or kubeconfig):
        _serve_locally(region_file, cluster, nats_url, data, most_processes)
    else:
        raise click.UsageError(
            "give REGION and --cluster, perhaps with --data and --most-processes; "
            "or else --kubernetes, perhaps with --kubeconfig"
        )


def _serve_kubernetes(file: Path, kubeconfig: Path | None, nats_url: str) -> None:
    import asyncio

    from spanloom.services import until_signalled
    from spanloom_edge.backends.kubernetes.service import run_kubernetes_edge
    from spanloom_schemas.parsing.documents import load_document
    from spanloom_schemas.spec.edge import EdgeConfig
    from spanloom_schemas.spec.telemetry import resolve_paths

    config = load_document(file, EdgeConfig)
    config = replace(config, telemetry=resolve_paths(config.telemetry, file.parent))
    asyncio.run(until_signalled(run_kubernetes_edge(config, nats_url=nats_url, kubeconfig=kubeconfig)))


def _serve_locally(
    region_file: Path, cluster: str, nats_url: str, data: Path | None, most_processes: int | None
) -> None:
    from spanloom.files.region import load_region
    from spanloom.services import serve_edge

    region = load_region(region_file)
    if cluster not in region.hardware:
        cause = f"has no cluster {cluster!r}, only {', '.join(region.hardware)}"
        raise InputError(cause, source=str(region_file))
    folder = (data or state_folder("edges", region.config.name, cluster)).absolute()
    serve_edge(region, cluster, nats_url=nats_url, data=folder, most_processes=process_limit(most_processes))
