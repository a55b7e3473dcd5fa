"""Stores the latest snapshot in a NATS object store, which every gateway can reach."""

import asyncio
import io

from nats.js.errors import NotFoundError

from spanloom_gateway.runtime.log.connection import Connection
from spanloom_schemas.log.snapshot import SNAPSHOT_FORMAT
from spanloom_schemas.wire.subjects import Subjects

# Named by format, so that a gateway that is rolled back finds one that it can read.
_OBJECT_NAME = f"format-{SNAPSHOT_FORMAT}"
_TIMEOUT_S = 30  # nats-py waits for ever for a chunk that is gone


async def load_snapshot(connection: Connection, subjects: Subjects) -> bytes | None:
    data = io.BytesIO()
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            store = await connection.jetstream.object_store(bucket_of(subjects))
            await store.get(_OBJECT_NAME, data)
    except NotFoundError:
        return None
    return data.getvalue()


async def store_snapshot(connection: Connection, subjects: Subjects, data: bytes) -> None:
    jetstream, bucket = connection.jetstream, bucket_of(subjects)
    try:
        store = await jetstream.object_store(bucket)
    except NotFoundError:
        replicas = (await jetstream.stream_info(subjects.stream)).config.num_replicas
        store = await jetstream.create_object_store(bucket, replicas=replicas)
    before = await jetstream.stream_info(f"OBJ_{bucket}", subjects_filter=f"$O.{bucket}.C.>")
    await store.put(_OBJECT_NAME, data)
    # A gateway that was killed while it stored one left chunks that no object names.
    async with asyncio.timeout(_TIMEOUT_S):
        named = {f"$O.{bucket}.C.{info.nuid}" for info in await store.list()}
    for subject in (before.state.subjects or {}).keys() - named:
        await jetstream.purge_stream(f"OBJ_{bucket}", subject=subject)


def bucket_of(subjects: Subjects) -> str:
    return f"{subjects.stream}-snapshots"
