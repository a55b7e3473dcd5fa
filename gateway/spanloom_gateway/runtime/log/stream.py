"""Creates the region's JetStream stream, and refuses a server or settings that could lose history."""

import asyncio
import logging

from nats.js.api import RetentionPolicy, StorageType, StreamConfig, StreamInfo, StreamState
from nats.js.errors import APIError, NotFoundError

from spanloom_gateway.runtime.log.connection import TRANSIENT_ERRORS, Connection
from spanloom_gateway.runtime.process.errors import GatewayError
from spanloom_schemas.log.packing import MAX_MESSAGE_BYTES
from spanloom_schemas.wire.subjects import Subjects

_RETRY_WHILE_FORMING_S = 1
_NO_LEADER_CODE = 10008
_LASTING_CODES = (10039, 10074, 10076)  # no JetStream for the account; no cluster; no JetStream at all
# Older servers accept some stale writes under a per-subject expected sequence, which is the fence.
_MIN_SERVER_VERSION = (2, 10, 27)
_HEADER_BYTES = 1024

_REQUIRED_SETTINGS: dict[str, object] = {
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

_logger = logging.getLogger(__name__)


async def ensure_stream(
    connection: Connection, subjects: Subjects, replicas: int, archived: int
) -> StreamState:
    """Finds or creates the stream, and returns its state.

    Raises GatewayError if its settings are unsafe, if it has gaps, or if it ends before `archived`, the
    archive's last sequence.
    """
    check_server(connection)
    try:
        info = await _open_with_retries(connection, subjects, replicas, archived)
    except TRANSIENT_ERRORS as error:
        raise GatewayError(_cannot_open(subjects, replicas, error)) from None
    if unsafe := _unsafe_settings(info.config, subjects, replicas):
        raise GatewayError(
            f"stream {subjects.stream} is not safe to keep a log in: {'; '.join(unsafe)}. "
            "Correct it with `nats stream edit`"
        )
    if info.state.num_deleted or (info.state.last_seq and not info.state.messages):
        raise GatewayError(missing_records_message(subjects, info.state))
    return info.state


async def _open_with_retries(
    connection: Connection, subjects: Subjects, replicas: int, archived: int
) -> StreamInfo:
    """Opens the stream, retrying while a new NATS cluster elects its leader and finds its peers."""
    logged = ""
    while True:
        await connection.wait_until_up()
        try:
            return await _open(connection, subjects, replicas, archived)
        except TRANSIENT_ERRORS as error:
            if connection.client.is_connected and not _may_be_forming(error, replicas):
                raise
            if (message := _cannot_open(subjects, replicas, error)) != logged:
                logged = message
                _logger.warning("waiting for NATS: %s", message)
        await asyncio.sleep(_RETRY_WHILE_FORMING_S)


def _may_be_forming(error: Exception, replicas: int) -> bool:
    code = error.err_code if isinstance(error, APIError) else None
    return code == _NO_LEADER_CODE or (replicas > 1 and code not in _LASTING_CODES)


def _cannot_open(subjects: Subjects, replicas: int, error: Exception) -> str:
    return (
        f"cannot open stream {subjects.stream}: {error}. Check that the server runs JetStream, that "
        f"this user may use it, and that there are servers for {replicas} replica(s)"
    )


async def _open(connection: Connection, subjects: Subjects, replicas: int, archived: int) -> StreamInfo:
    info = await find_stream(connection, subjects)
    if archived > (info.state.last_seq if info else 0):
        raise GatewayError(
            f"the archive runs to record {archived}, but stream {subjects.stream} "
            f"{f'ends at {info.state.last_seq}' if info else 'does not exist'}. Rebuild it with "
            "`spanloom restore`, or move the archive away to begin a new log"
        )
    return info or await connection.jetstream.add_stream(stream_config(subjects, replicas))


def missing_records_message(subjects: Subjects, stored: StreamState) -> str:
    return (
        f"stream {subjects.stream} lacks {stored.last_seq - stored.messages} of its {stored.last_seq} "
        "records, so the region cannot be rebuilt from it. Restore the NATS server's store, give the gateway "
        "the region's --archive, or run `spanloom restore`"
    )


def check_server(connection: Connection) -> None:
    version = connection.client.connected_server_version
    if (version.major, version.minor, version.patch) < _MIN_SERVER_VERSION:
        raise GatewayError(
            f"nats-server {version.major}.{version.minor}.{version.patch} is too old to fence writers; "
            f"run {'.'.join(map(str, _MIN_SERVER_VERSION))} or newer"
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
    """Returns a new stream's settings. Those left out default to unlimited or off."""
    return StreamConfig(
        name=subjects.stream,
        subjects=[subjects.log],
        storage=StorageType.FILE,
        num_replicas=replicas,
        deny_delete=True,
    )


def _unsafe_settings(config: StreamConfig, subjects: Subjects, replicas: int) -> list[str]:
    unsafe = [
        f"{name} is {found}, and must be {wanted}"
        for name, wanted in (_REQUIRED_SETTINGS | {"subjects": [subjects.log]}).items()
        # A server leaves out what is off, or what it is too old to know.
        if (found := getattr(config, name, None)) != wanted and (found or wanted)
    ]
    if (config.num_replicas or 1) < replicas:
        unsafe.append(f"num_replicas is {config.num_replicas}, and must be at least {replicas}")
    return unsafe
