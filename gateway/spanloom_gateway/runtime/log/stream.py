"""Makes the region's stream, and refuses a server or settings under which history could be lost."""

import asyncio
import contextlib

from nats.js.api import RetentionPolicy, StorageType, StreamConfig, StreamInfo, StreamState
from nats.js.errors import NotFoundError

from spanloom_gateway.runtime.log.connection import TRANSIENT_ERRORS, Connection
from spanloom_gateway.runtime.process.errors import GatewayError
from spanloom_schemas.log.packing import MAX_MESSAGE_BYTES
from spanloom_schemas.wire.subjects import Subjects

# Older servers accept some stale writes under a per-subject expected sequence, and that is the fence.
_TRIES_WHILE_FORMING = 10
_OLDEST_SERVER = (2, 10, 27)
_HEADER_BYTES = 1024

_SETTINGS: dict[str, object] = {
    "storage": StorageType.FILE.value,
    "retention": RetentionPolicy.LIMITS.value,
    "max_msgs": -1,
    "max_msgs_per_subject": -1,
    "max_bytes": -1,
    "max_msg_size": -1,
    "max_age": 0,
    "deny_delete": True,
    "deny_purge": False,  # it cannot be unset, and what is archived is purged
    "allow_rollup_hdrs": False,
    "allow_msg_ttl": False,
    "sealed": False,
    "no_ack": False,
    "subject_transform": None,
    "sources": None,
}


async def ensure_stream(
    connection: Connection, subjects: Subjects, replicas: int, archived: int
) -> StreamState:
    """`archived` is the archive's last sequence. A stream that ends before it has lost history."""
    check_server(connection)
    try:
        info = await _open_patiently(connection, subjects, replicas, archived)
    except TRANSIENT_ERRORS as error:
        raise GatewayError(
            f"cannot open stream {subjects.stream}: {error}. Check that the server runs JetStream, that "
            f"this user may use it, and that there are servers for {replicas} replica(s)"
        ) from None
    if faults := _faults(info.config, subjects, replicas):
        raise GatewayError(
            f"stream {subjects.stream} is not safe to keep a log in: {'; '.join(faults)}. "
            "Correct it with `nats stream edit`"
        )
    if info.state.num_deleted or (info.state.last_seq and not info.state.messages):
        raise GatewayError(lacking(subjects, info.state))
    return info.state


async def _open_patiently(
    connection: Connection, subjects: Subjects, replicas: int, archived: int
) -> StreamInfo:
    """A cluster of servers that has just started refuses until it has a leader and enough peers."""
    for _ in range(_TRIES_WHILE_FORMING if replicas > 1 else 0):
        with contextlib.suppress(*TRANSIENT_ERRORS):
            return await _open(connection, subjects, replicas, archived)
        await asyncio.sleep(1)
    return await _open(connection, subjects, replicas, archived)


async def _open(connection: Connection, subjects: Subjects, replicas: int, archived: int) -> StreamInfo:
    info = await find_stream(connection, subjects)
    if archived > (info.state.last_seq if info else 0):
        raise GatewayError(
            f"the archive runs to record {archived}, but stream {subjects.stream} "
            f"{f'ends at {info.state.last_seq}' if info else 'does not exist'}. Rebuild it with "
            "`spanloom restore`, or move the archive away to begin a new log"
        )
    return info or await connection.jetstream.add_stream(stream_config(subjects, replicas))


def lacking(subjects: Subjects, held: StreamState) -> str:
    return (
        f"stream {subjects.stream} lacks {held.last_seq - held.messages} of its {held.last_seq} records, so "
        "the region cannot be rebuilt from it. Restore the NATS server's store, give the gateway the "
        "region's --archive, or run `spanloom restore`"
    )


def check_server(connection: Connection) -> None:
    version = connection.client.connected_server_version
    if (version.major, version.minor, version.patch) < _OLDEST_SERVER:
        raise GatewayError(
            f"nats-server {version.major}.{version.minor}.{version.patch} is too old to fence writers; "
            f"run {'.'.join(map(str, _OLDEST_SERVER))} or newer"
        )
    if connection.client.max_payload < MAX_MESSAGE_BYTES + _HEADER_BYTES:
        raise GatewayError(
            f"the NATS server's max_payload is {connection.client.max_payload} bytes; set it to 1MB or more"
        )


async def find_stream(connection: Connection, subjects: Subjects) -> StreamInfo | None:
    try:
        return await connection.jetstream.stream_info(subjects.stream)
    except NotFoundError:
        return None


def stream_config(subjects: Subjects, replicas: int) -> StreamConfig:
    """What is left out is unlimited or off by default, and is checked like any other stream's."""
    return StreamConfig(
        name=subjects.stream,
        subjects=[subjects.log],
        storage=StorageType.FILE,
        num_replicas=replicas,
        deny_delete=True,
    )


def _faults(config: StreamConfig, subjects: Subjects, replicas: int) -> list[str]:
    faults = [
        f"{name} is {found}, and must be {wanted}"
        for name, wanted in (_SETTINGS | {"subjects": [subjects.log]}).items()
        # A server leaves out what is off, or what it is too old to know.
        if (found := getattr(config, name, None)) != wanted and (found or wanted)
    ]
    if (config.num_replicas or 1) < replicas:
        faults.append(f"num_replicas is {config.num_replicas}, and must be at least {replicas}")
    return faults
