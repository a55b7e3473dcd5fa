"""Fetches the makers' release of nats-server, and checks it against their checksums."""

import hashlib
import http.client
import io
import platform
import tarfile
import urllib.request
from pathlib import Path

from spanloom.errors import CommandError

_RELEASES = "https://github.com/nats-io/nats-server/releases/download"
_GO_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_MAX_BYTES = 100 * 2**20
_TIMEOUT_S = 60


def fetch(version: str, scratch: Path) -> Path:
    machine = platform.machine().lower()
    stem = f"nats-server-v{version}-{platform.system().lower()}-{_GO_ARCHITECTURES.get(machine, machine)}"
    name = f"{stem}.tar.gz"
    checksums = [line.split() for line in _download(version, "SHA256SUMS").splitlines()]
    archive = _download(version, name)
    if [hashlib.sha256(archive).hexdigest().encode(), name.encode()] not in checksums:
        raise CommandError(f"{name} does not match the makers' SHA256SUMS")
    binary = scratch / "nats-server"
    binary.write_bytes(_read_member(archive, f"{stem}/nats-server"))
    binary.chmod(0o755)
    return binary


def _download(version: str, name: str) -> bytes:
    url = f"{_RELEASES}/v{version}/{name}"
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_S) as reply:
            return bytes(reply.read(_MAX_BYTES))
    except (OSError, http.client.HTTPException) as error:
        raise CommandError(f"{url}: {error}") from error


def _read_member(archive: bytes, name: str) -> bytes:
    try:
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            if member := tar.extractfile(name):
                return member.read()
    except (tarfile.TarError, KeyError) as error:
        raise CommandError(f"the release cannot be unpacked: {error}") from error
    raise CommandError(f"{name} in the release is not a file")
