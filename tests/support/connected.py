"""A gateway's connection to NATS, for a test's own use."""

import contextlib

from spanloom_gateway.runtime.log.connection import Connection


@contextlib.asynccontextmanager
async def connected(nats_url):
    connection = Connection()
    await connection.open(nats_url)
    try:
        yield connection
    finally:
        await connection.close()
