"""Runs a restore: against a NATS server, or in the data folder of `spanloom up`."""

import asyncio
from pathlib import Path

from spanloom.cli.log_files import log_lines
from spanloom.errors import CommandError
from spanloom.local.data_folder import DataFolder
from spanloom.local.region import nats_alone
from spanloom_gateway.fold.archive import Archive
from spanloom_gateway.fold.fold import Fold
from spanloom_gateway.fold.replay import Replay, read_whole_log
from spanloom_gateway.runtime.history.restore import Restored, restore
from spanloom_gateway.runtime.log.connection import Connection
from spanloom_gateway.runtime.log.live import Retention
from spanloom_gateway.runtime.process.errors import GatewayError
from spanloom_schemas.errors import InputError


def restore_stream(folder: Path, nats_url: str, replicas: int) -> Restored:
    return asyncio.run(_restore(folder, _replayed(folder), nats_url, replicas))


def restore_data_folder(path: Path) -> Restored:
    data = DataFolder(path.absolute())
    fold = _replayed(data.archive)
    with nats_alone(data) as nats_url:
        return asyncio.run(_restore(data.archive, fold, nats_url, 1))


def _replayed(folder: Path) -> Fold:
    if not folder.is_dir():  # an export may be redacted, and gateways could not append to it
        raise InputError("is not an archive folder", source=str(folder))
    with log_lines(folder) as lines:
        replay = Replay(read_whole_log(lines), Retention().max_finished_jobs)
        replay.finish()
        if not replay.state.config.name:
            raise InputError("it ends before the region is configured")
    return replay.fold


async def _restore(folder: Path, fold: Fold, nats_url: str, replicas: int) -> Restored:
    connection = Connection()
    try:
        await connection.open(nats_url)
        return await restore(connection, Archive(folder), fold, replicas)
    except GatewayError as error:
        raise CommandError(str(error)) from error
    finally:
        await connection.close()
