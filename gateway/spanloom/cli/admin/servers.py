"""`up`, `gateway` and `edge`: run Spanloom's services until they are stopped."""

import logging
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

import click
import platformdirs
from msgspec.structs import replace

from spanloom.cli.admin.gateway_options import (
    access_options,
    fabric_options,
    retention_options,
    webhooks_option,
)
from spanloom.cli.options import (
    json_logs_option,
    json_option,
    max_processes_option,
    nats_option,
    replicas_option,
)
from spanloom.cli.output import echo, print_json
from spanloom.settings import DEFAULT_PORT, LOOPBACK
from spanloom_schemas.errors import InputError, count
from spanloom_schemas.spec.region import Region
from spanloom_schemas.spec.webhooks import Webhook
from spanloom_schemas.wire.fabric_driver import DriverAddress


@click.command()
@click.argument("region_file", metavar="[REGION]", type=Path, required=False)
@click.option("--data", type=Path, metavar="DIR", help="Where the log is kept. The same folder resumes.")
@click.option("--port", type=click.IntRange(0, 65535), default=DEFAULT_PORT, help="The API's; 0 takes any.")
@nats_option(required=False)
@max_processes_option
@fabric_options
@webhooks_option
@json_option
def up(
    region_file: Path | None,
    data: Path | None,
    port: int,
    nats_url: str | None,
    max_processes: int | None,
    fabric_driver: DriverAddress | None,
    webhooks: tuple[Webhook, ...],
    as_json: bool,
) -> None:
    """Run a whole region on this machine.

    With no REGION, it is the one that DIR last ran, or else the example.
    """
    from spanloom.files.region import EXAMPLE_REGION, load_live_region
    from spanloom.local.data_folder import DataFolder
    from spanloom.local.region import run_region

    logging.basicConfig(level=logging.INFO, format="%(message)s")
    resumed = DataFolder(data).last_region() if data and not region_file else None
    source = region_file or EXAMPLE_REGION
    region = resumed or load_live_region(source)
    folder = DataFolder((data or _state_folder("regions", region.config.name)).absolute())

    def welcome(running: Region, url: str) -> None:
        if as_json:
            print_json({"region": region.config.name, "url": url, "token_file": str(folder.token_file)})
        else:
            _show_welcome(running, url, folder.token_file, is_example=not (resumed or region_file))

    limit = _process_limit(max_processes)
    run_region(
        region,
        None if resumed else source,
        folder,
        port=port,
        nats_url=nats_url,
        max_processes=limit,
        fabric_driver=fabric_driver,
        webhooks=webhooks,
        on_ready=welcome,
    )


@click.command()
@click.argument("region_file", metavar="REGION", type=Path)
@nats_option(required=True)
@click.option("--host", default=LOOPBACK, help="The address to listen on.")
@click.option("--port", type=click.IntRange(1, 65535), default=DEFAULT_PORT, help="The API's.")
@replicas_option
@access_options
@retention_options
@fabric_options
@webhooks_option
@json_logs_option
def gateway(region_file: Path, as_json: bool, no_archive: bool, **options: Any) -> None:
    """Run one of a region's gateways. The first decides, and the others stand by."""
    from spanloom.daemon import log_to_stderr, serve_gateway
    from spanloom.files.region import load_live_region
    from spanloom_gateway.api.server import GatewaySettings

    retention = options.pop("retention")
    if no_archive and retention.archive:
        raise click.UsageError("give --archive or --no-archive, not both")
    config = load_live_region(region_file).config
    log_to_stderr(as_json=as_json)
    if not (no_archive or retention.archive):
        retention = replace(retention, archive=_state_folder("gateways", config.name, "archive"))
        logging.getLogger(__name__).info("the log's archive is in %s", retention.archive)
    settings = GatewaySettings(
        config=config, config_written_s=region_file.stat().st_mtime, retention=retention, **options
    )
    serve_gateway(settings, str(region_file))


def _state_folder(*names: str) -> Path:
    return platformdirs.user_state_path("spanloom").joinpath(*names)


def _process_limit(given: int | None) -> int:
    from spanloom_edge.backends.local import DEFAULT_MAX_PROCESSES

    return given or DEFAULT_MAX_PROCESSES


def _show_welcome(region: Region, url: str, token_file: Path, *, is_example: bool) -> None:
    from spanloom.files.region import count_gpus

    gpus = count_gpus(region)
    command = "spanloom" if shutil.which("spanloom") else shlex.join([sys.executable, "-m", "spanloom"])
    # Larger than any hall of the example, so that the first thing a user sees is a job that spans.
    size = 6144 if is_example else min(gpus, 1)
    # A browser never sends the fragment to the server. A pipe may lead to a log, so it gets no token.
    sign_in = f"#token={token_file.read_text().strip()}" if sys.stdout.isatty() else ""
    echo(
        f"Region {region.config.name} is up: {count(len(region.hardware), 'cluster')}, {count(gpus, 'GPU')}.",
        f"  Console  {url}/{sign_in}",
        f"  API      {url}",
        f"  Token    {token_file}",
        "",
        "Ctrl-C stops it. In another terminal, try:",
        f"  {command} status",
        f"  {command} submit --name trial --gpus {size}",
        f"  {command} jobs",
        f"  {command} cancel trial",
    )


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
@max_processes_option
@json_logs_option
def edge(
    region_file: Path | None,
    cluster: str | None,
    kubernetes: Path | None,
    kubeconfig: Path | None,
    nats_url: str,
    data: Path | None,
    max_processes: int | None,
    as_json: bool,
) -> None:
    """Run one cluster's edge.

    With REGION and --cluster, workers are processes on this machine. With --kubernetes they are pods.
    """
    from spanloom.daemon import log_to_stderr

    log_to_stderr(as_json=as_json)
    if kubernetes and not (region_file or cluster or max_processes):
        _serve_kubernetes(kubernetes, kubeconfig, nats_url, data)
    elif region_file and cluster and not (kubernetes or kubeconfig):
        _serve_locally(region_file, cluster, nats_url, data, max_processes)
    else:
        raise click.UsageError(
            "give REGION and --cluster, perhaps with --data and --most-processes; "
            "or else --kubernetes, perhaps with --kubeconfig and --data"
        )


def _serve_kubernetes(file: Path, kubeconfig: Path | None, nats_url: str, data: Path | None) -> None:
    import asyncio

    from spanloom.daemon import until_signalled
    from spanloom_edge.backends.kubernetes.service import run_kubernetes_edge
    from spanloom_schemas.parsing.documents import load_document
    from spanloom_schemas.spec.edge import EdgeConfig
    from spanloom_schemas.spec.telemetry import resolve_paths

    config = load_document(file, EdgeConfig)
    config = replace(config, telemetry=resolve_paths(config.telemetry, file.parent))
    folder = data or _state_folder("edges", config.region, config.cluster)
    serving = run_kubernetes_edge(config, nats_url=nats_url, kubeconfig=kubeconfig, data=folder)
    asyncio.run(until_signalled(serving))


def _serve_locally(
    region_file: Path, cluster: str, nats_url: str, data: Path | None, max_processes: int | None
) -> None:
    from spanloom.daemon import serve_edge
    from spanloom.files.region import load_region

    region = load_region(region_file)
    if cluster not in region.hardware:
        cause = f"has no cluster {cluster!r}, only {', '.join(region.hardware)}"
        raise InputError(cause, source=str(region_file))
    folder = (data or _state_folder("edges", region.config.name, cluster)).absolute()
    serve_edge(region, cluster, nats_url=nats_url, data=folder, max_processes=_process_limit(max_processes))
