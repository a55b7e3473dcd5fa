"""Checks that the edge can reach NATS and publish to the log, without adding to it."""

import asyncio
import contextlib
import re
import ssl
from collections.abc import Sequence

import nats.errors
import nats.js.errors
from nats.aio.client import Client

from spanloom_edge.backends.kubernetes.doctor.findings import Finding
from spanloom_schemas.spec.edge import EdgeConfig
from spanloom_schemas.wire.subjects import Subjects

_MIN_SERVER_VERSION = (2, 10, 27)
_TIMEOUT_S = 5
_WRONG_STREAM = 10060
_URL = re.compile(r"(?:nats|tls)://(?:[^/]*@)?((?:[\w.-]+|\[[0-9a-fA-F:]+\])(?::[1-9][0-9]{0,4})?)/?")


async def check_nats(url: str | None, config: EdgeConfig) -> list[Finding]:
    if url is None:
        remedy = "set SPANLOOM_NATS_URL as the edge has it"
        return [Finding("nats", "unchecked", "No address is given.", remedy)]
    if not (parts := _URL.fullmatch(url)):
        remedy = "write it as nats://USER:PASSWORD@HOST:PORT"
        return [Finding("nats", "failed", "The URL cannot be read.", remedy)]
    address = parts[1]  # without the password
    client, errors = Client(), list[Exception]()

    async def on_error(error: Exception) -> None:
        errors.append(error)

    try:
        async with asyncio.timeout(_TIMEOUT_S):
            await client.connect(url, error_cb=on_error, max_reconnect_attempts=1, reconnect_time_wait=0)
    except (nats.errors.Error, OSError) as error:
        return [_not_connected(address, errors[-1] if errors else error)]
    else:
        return [_too_old(client) or await _try_log(client, config, address, errors)]
    finally:
        # The client trips over its own missing parts if it is closed before it has ever connected.
        with contextlib.suppress(Exception):
            await client.close()


def _not_connected(address: str, error: Exception) -> Finding:
    if "authorization" in str(error).lower():
        remedy = "copy this cluster's URL again from the Secret that the gateway's chart made"
    elif isinstance(error, ssl.SSLError):
        remedy = "check that the certificate names this host; for a private CA, set `nats.privateCa`"
    else:
        remedy = "check the address, and that this cluster may dial out to it"
    return Finding("nats", "failed", f"Cannot connect to {address}: {str(error) or 'no answer'}.", remedy)


def _too_old(client: Client) -> Finding | None:
    version = client.connected_server_version
    if (version.major, version.minor, version.patch) >= _MIN_SERVER_VERSION:
        return None
    message = (
        f"The server is version {version.major}.{version.minor}.{version.patch}, "
        "which can let a gateway that no longer leads write to the log."
    )
    return Finding(
        "nats", "failed", message, f"upgrade it to {'.'.join(map(str, _MIN_SERVER_VERSION))} or newer"
    )


async def _try_log(client: Client, config: EdgeConfig, address: str, errors: Sequence[Exception]) -> Finding:
    """Publishes with the wrong expected stream. The log's stream refuses that, which shows it is there."""
    subjects = Subjects(config.region)
    subject = subjects.observations(config.cluster)
    try:
        await client.jetstream(timeout=_TIMEOUT_S).publish(subject, b"", stream=f"not-{subjects.stream}")
    except nats.errors.Error as error:
        if isinstance(error, nats.js.errors.APIError) and error.err_code == _WRONG_STREAM:
            return Finding("nats", "ok", f"The log of region {config.region} answers at {address}.")
        errors = [error, *errors]
    remedy = "check that the gateway has started, that `region` and `cluster` are as in the region file, "
    remedy += "and that the URL is this cluster's"
    cause = str(errors[-1]) if errors else "another stream took the write"
    return Finding(
        "nats",
        "failed",
        f"Connected to {address}, but no region's log stores what is sent to {subject}: {cause}.",
        remedy,
    )
