"""Finds the gateway's URL, token and TLS settings: from arguments, the environment or a local `spanloom up`.

A running `spanloom up` advertises its address in a file in the user's state folder, and holds a lock on that
file. The lock tells a live file from a stale one. A pid or an open port could not, as both get reused.
"""

import contextlib
import fcntl
import os
import re
import ssl
import time
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

import msgspec
import platformdirs

from spanloom.errors import ClientError
from spanloom.private_files import create_private
from spanloom.settings import CA_FILE_VARIABLE, TOKEN_VARIABLE, URL_VARIABLE
from spanloom_schemas.errors import InputError


class GatewayAddress(msgspec.Struct, frozen=True):
    url: str
    token: str


@contextlib.contextmanager
def advertise(address: GatewayAddress) -> Iterator[None]:
    """Publishes the address to this user's clients for as long as the context lasts."""
    _running_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    path = _running_folder() / f"{time.time_ns()}-{os.getpid()}.json"
    # Locked before it gets its name, or a client would delete it as stale.
    temporary = path.with_suffix(".new")
    with create_private(temporary) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(msgspec.json.encode(address))
        file.flush()
        temporary.replace(path)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def find_running() -> list[GatewayAddress]:
    """Returns the addresses of this user's running regions, newest first, and deletes stale files."""
    found = []
    for path in sorted(_running_folder().glob("*.json"), reverse=True):
        with contextlib.suppress(OSError, msgspec.DecodeError), path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                found.append(msgspec.json.decode(file.read(), type=GatewayAddress))
            else:
                path.unlink()
    return found


def _running_folder() -> Path:
    return platformdirs.user_state_path("spanloom") / "running"


def find_gateway(url: str | None, token: str | None) -> GatewayAddress:
    """Returns the gateway to use, from the arguments, then the environment, then a local `spanloom up`."""
    address = (url or os.environ.get(URL_VARIABLE, "")).strip().rstrip("/")
    secret = (token or os.environ.get(TOKEN_VARIABLE, "")).strip()
    if address and not _is_gateway_url(address):
        cause = "expected an address such as http://127.0.0.1:7420"
        raise InputError(cause, source="url" if url else URL_VARIABLE)
    if secret and not is_header_safe(secret):
        raise InputError(
            "a token is one word of printable ASCII", source="token" if token else TOKEN_VARIABLE
        )
    if address and secret:
        return GatewayAddress(address, secret)
    # A local token goes only to the very address that it was made for.
    for local in find_running():
        if address in ("", local.url):
            return GatewayAddress(local.url, secret or local.token)
    if address:
        raise ClientError("unauthorized", f"set {TOKEN_VARIABLE} to the token for {address}")
    advice = f"Start `spanloom up`, or set {URL_VARIABLE} and {TOKEN_VARIABLE}."
    raise ClientError("no_gateway", f"no region is running. {advice}")


def tls_context_for(url: str) -> ssl.SSLContext | None:
    """Returns a context that trusts the CA file if one is set, or else the system's CAs; None for HTTP."""
    if not url.lower().startswith("https:"):
        return None  # loading them would slow every local command
    try:
        return ssl.create_default_context(cafile=os.environ.get(CA_FILE_VARIABLE) or None)
    except OSError as error:
        cause = f"expected the name of a file of PEM certificates ({error.strerror})"
        raise InputError(cause, source=CA_FILE_VARIABLE) from None


def is_header_safe(word: str) -> bool:
    return re.fullmatch(r"[!-~]+", word) is not None


def _is_gateway_url(url: str) -> bool:
    try:
        parts = urllib.parse.urlsplit(url)
        addressed = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return addressed and is_header_safe(url) and not (parts.username or parts.query or parts.fragment)
