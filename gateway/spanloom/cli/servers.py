"""`up` and `gateway`, which run until they are stopped."""

import logging
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

import click
import platformdirs

from spanloom.cli.gateway_options import access_options, fabric_options, retention_options
from spanloom.cli.options import (
    json_logs_option,
    json_option,
    most_processes_option,
    nats_option,
    replicas_option,
)
from spanloom.cli.output import count, print_json, say
from spanloom.settings import DEFAULT_PORT, LOOPBACK
from spanloom_schemas.spec.region import Region
from spanloom_schemas.wire.fabric_driver import DriverAddress


@click.command()
@click.argument("region_file", metavar="[REGION]", type=Path, required=False)
@click.option("--data", type=Path, metavar="DIR", help="Where the log is kept. The same folder resumes.")
@click.option("--port", type=click.IntRange(0, 65535), default=DEFAULT_PORT, help="The API's; 0 takes any.")
@nats_option(required=False)
@most_processes_option
@fabric_options
@json_option
def up(
    region_file: Path | None,
    data: Path | None,
    port: int,
    nats_url: str | None,
    most_processes: int | None,
    fabric_driver: DriverAddress | None,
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
    folder = DataFolder((data or state_folder("regions", region.config.name)).absolute())

    def welcome(running: Region, url: str) -> None:
        if as_json:
            print_json({"region": region.config.name, "url": url, "token_file": str(folder.token_file)})
        else:
            _show_welcome(running, url, folder.token_file, is_example=not (resumed or region_file))

    limit = process_limit(most_processes)
    run_region(
        region,
        None if resumed else source,
        folder,
        port=port,
        nats_url=nats_url,
        most_processes=limit,
        fabric_driver=fabric_driver,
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
@json_logs_option
def gateway(region_file: Path, as_json: bool, **options: Any) -> None:
    """Run one of a region's gateways. The first decides, and the others stand by."""
    from spanloom.files.region import load_live_region
    from spanloom.logs import log_to_stderr
    from spanloom.services import serve_gateway
    from spanloom_gateway.api.server import GatewaySettings

    config = load_live_region(region_file).config
    log_to_stderr(as_json=as_json)
    settings = GatewaySettings(config=config, config_written_s=region_file.stat().st_mtime, **options)
    serve_gateway(settings, str(region_file))


def state_folder(*names: str) -> Path:
    return platformdirs.user_state_path("spanloom").joinpath(*names)


def process_limit(given: int | None) -> int:
    from spanloom_edge.backends.local import DEFAULT_MAX_PROCESSES

    return given or DEFAULT_MAX_PROCESSES


def _show_welcome(region: Region, url: str, token_file: Path, *, is_example: bool) -> None:
    from spanloom.files.region import count_gpus

    gpus = count_gpus(region)
    command = "spanloom" if shutil.which("spanloom") else shlex.join([sys.executable, "-m", "spanloom"])
    # Larger than any hall of the example, so that the first thing a user sees is a job that spans.
    make_job = ["  echo '{name: big, gpus: 6144}' > job.yaml"] if is_example else []
    # In the fragment, which a browser keeps to itself. A pipe may lead to a log, so it gets no token.
    sign_in = f"#token={token_file.read_text().strip()}" if sys.stdout.isatty() else ""
    say(
        f"Region {region.config.name} is up: {count(len(region.hardware), 'cluster')}, {count(gpus, 'GPU')}.",
        f"  Console  {url}/{sign_in}",
        f"  API      {url}",
        f"  Token    {token_file}",
        "",
        "Ctrl-C stops it. In another terminal, try:",
        f"  {command} status",
        *make_job,
        f"  {command} submit job.yaml",
        f"  {command} jobs",
        f"  {command} cancel {'big' if is_example else 'NAME'}",
    )
