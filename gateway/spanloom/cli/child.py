"""The entry point of the gateway and edge processes that `spanloom up` starts. They read its data folder."""

import os
from pathlib import Path

import click
import msgspec

from spanloom.cli.group import ErrorReportingGroup
from spanloom.daemon import log_to_stderr, read_admin_token, serve_edge, serve_gateway
from spanloom.local.data_folder import DataFolder
from spanloom.local.region import DRIVER_VARIABLE, WEBHOOKS_VARIABLE
from spanloom.settings import LOOPBACK, NATS_URL_VARIABLE
from spanloom_schemas.spec.webhooks import Webhook
from spanloom_schemas.wire.fabric_driver import DriverAddress


@click.group(cls=ErrorReportingGroup)
def main() -> None:
    log_to_stderr(as_json=False)


@main.command()
@click.argument("data", type=Path)
@click.argument("port", type=int)
@click.argument("source")
def gateway(data: Path, port: int, source: str) -> None:
    from spanloom_gateway.api.auth.authentication import AccessConfig
    from spanloom_gateway.api.server import GatewaySettings
    from spanloom_gateway.runtime.log.live import Retention

    folder = DataFolder(data)
    settings = GatewaySettings(
        nats_url=os.environ[NATS_URL_VARIABLE],
        config=folder.offered_region().config,
        host=LOOPBACK,
        port=port,
        access=AccessConfig(read_admin_token(folder.token_file)),
        retention=Retention(folder.archive),
        wait_for_edges=True,
        local_edges=folder,
        fabric_driver=msgspec.json.decode(os.environ[DRIVER_VARIABLE], type=DriverAddress | None),
        webhooks=msgspec.json.decode(os.environ[WEBHOOKS_VARIABLE], type=tuple[Webhook, ...]),
    )
    serve_gateway(settings, source)


@main.command()
@click.argument("data", type=Path)
@click.argument("cluster")
@click.argument("max_processes", type=int)
def edge(data: Path, cluster: str, max_processes: int) -> None:
    serve_edge(
        DataFolder(data).offered_region(),
        cluster,
        nats_url=os.environ[NATS_URL_VARIABLE],
        data=DataFolder(data).subfolder("edges") / cluster,
        max_processes=max_processes,
    )


if __name__ == "__main__":
    main()
