"""`restore`: rebuilds a region's stream from its archive."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from spanloom.cli.log_files import format_time, log_lines
from spanloom.cli.options import json_option, nats_option, replicas_option
from spanloom.cli.output import echo, print_json, progress
from spanloom.errors import CommandError
from spanloom_schemas.errors import InputError, count

if TYPE_CHECKING:
    from spanloom_gateway.fold.fold import Fold
    from spanloom_gateway.runtime.history.restore import Restored

_REMOVE_STREAM = "delete it with `nats stream rm`"


@click.command()
@click.argument("archive", type=Path, required=False)
@nats_option(required=False)
@replicas_option
@click.option("--data", type=Path, metavar="DIR", help="Restore this folder of `spanloom up` instead.")
@json_option
def restore(
    archive: Path | None, nats_url: str | None, replicas: int, data: Path | None, as_json: bool
) -> None:
    """Rebuild a region's stream from its archive.

    Stop the gateways first. Leave the edges, and their jobs, running.
    """
    with progress("Restoring"):
        if data and not archive:
            restored = _restore_data_folder(data)
        elif archive and nats_url and not data:
            restored = _restore_stream(archive, _replay(archive), nats_url, replicas, _REMOVE_STREAM)
        else:
            raise click.UsageError("give ARCHIVE with --nats-url, or else only --data")
    if as_json:
        print_json(restored)
        return
    echo(
        f"Restored region {restored.region} at record {restored.sequence}, with "
        f"{count(restored.running_jobs, 'running job')} and {restored.waiting_jobs:,} waiting.",
        f"Whatever was decided after {format_time(restored.archived_s)} is lost. Start the gateways again.",
    )


def _restore_data_folder(path: Path) -> "Restored":
    from spanloom.local.data_folder import DataFolder
    from spanloom.local.region import run_nats_only

    data = DataFolder(path.absolute())
    fold = _replay(data.archive)
    with run_nats_only(data) as nats_url:
        return _restore_stream(data.archive, fold, nats_url, 1, removal=f"move {data.path / 'nats'} away")


def _replay(folder: Path) -> "Fold":
    from spanloom_gateway.fold.replay import Replay, read_whole_log
    from spanloom_gateway.runtime.log.live import Retention

    if not folder.is_dir():  # an export may be redacted, and gateways could not append to it
        raise InputError("is not an archive folder", source=str(folder))
    with log_lines(folder) as lines:
        replay = Replay(read_whole_log(lines), Retention().max_finished_jobs)
        replay.finish()
        if not replay.state.config.name:
            raise InputError("it ends before the region is configured")
    return replay.fold


def _restore_stream(folder: Path, fold: "Fold", nats_url: str, replicas: int, removal: str) -> "Restored":
    """`removal` says how to get rid of a stream that is in the way."""
    import asyncio

    from spanloom_gateway.fold.archive import Archive
    from spanloom_gateway.runtime.history.restore import StreamInTheWayError
    from spanloom_gateway.runtime.history.restore import restore as rebuild
    from spanloom_gateway.runtime.log.connection import Connection
    from spanloom_gateway.runtime.process.errors import GatewayError

    async def run() -> "Restored":
        connection = Connection()
        try:
            await connection.open(nats_url)
            return await rebuild(connection, Archive(folder), fold, replicas)
        except StreamInTheWayError as error:
            raise CommandError(f"{error}. If it is beyond repair, {removal}, and restore again") from error
        except GatewayError as error:
            raise CommandError(str(error)) from error
        finally:
            await connection.close()

    return asyncio.run(run())
