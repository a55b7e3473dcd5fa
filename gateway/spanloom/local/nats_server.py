"""Finds a nats-server that is new enough, or installs one for this user."""

import hashlib
import http.client
import io
import logging
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import urllib.request
from pathlib import Path

import platformdirs

from spanloom.errors import CommandError
from spanloom.local import nats_debian

# Older servers accept stale writes, and silently ignore the options that they lack.
_MIN_VERSION = (2, 10, 27)
_MIN_VERSION_TEXT = ".".join(map(str, _MIN_VERSION))
_NAME = "nats-server"
_VERSION_TIMEOUT_S = 20

_log = logging.getLogger(__name__)
_RELEASES = "https://github.com/nats-io/nats-server/releases/download"
_GO_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_MAX_DOWNLOAD_BYTES = 100 * 2**20
_DOWNLOAD_TIMEOUT_S = 60


def find_or_install() -> Path:
    """Returns the first usable server on PATH, or else the one in the user's cache, installing it there."""
    cached = platformdirs.user_cache_path("spanloom") / _NAME
    on_path = (shutil.which(_NAME, path=folder) for folder in os.get_exec_path())
    for binary in (*(Path(found).absolute() for found in on_path if found), cached):
        if _is_usable(binary):
            return binary
    _log.info("Installing %s in %s", _NAME, cached.parent)
    try:
        _install(cached)
    except (CommandError, OSError) as error:
        raise CommandError(
            f"{_NAME} {_MIN_VERSION_TEXT} or newer is not on PATH, and could not be installed: {error}\n"
            f"Install it, so that it is on PATH, with: {_install_command()}"
        ) from error
    return cached


def _install(target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    # Staged beside the target, so that a concurrent or interrupted install never leaves half a file.
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        _fetch(Path(scratch)).replace(target)


def _fetch(scratch: Path) -> Path:
    try:
        if mirrors := nats_debian.find_mirrors():
            return _require_usable(nats_debian.fetch(mirrors, scratch, "nats-server"))
    except CommandError as error:
        _log.warning("Trying the makers' release, since Debian's build could not be had: %s", error)
    return _require_usable(_fetch_release(_MIN_VERSION_TEXT, scratch))


def _require_usable(fetched: Path) -> Path:
    if not _is_usable(fetched):
        raise CommandError("the build that was fetched is too old, or does not run on this machine")
    return fetched


def _is_usable(binary: Path) -> bool:
    try:
        output = subprocess.run([binary, "--version"], capture_output=True, timeout=_VERSION_TIMEOUT_S).stdout
    except (OSError, subprocess.TimeoutExpired):
        return False
    version = re.search(rb"(\d+)\.(\d+)\.(\d+)", output)
    return version is not None and tuple(map(int, version.groups())) >= _MIN_VERSION


def _install_command() -> str:
    if sys.platform == "darwin":
        return "brew install nats-server"
    return "go install github.com/nats-io/nats-server/v2@latest"


def _fetch_release(version: str, scratch: Path) -> Path:
    """Downloads the makers' release, and verifies it against their checksums."""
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
        with urllib.request.urlopen(url, timeout=_DOWNLOAD_TIMEOUT_S) as reply:
            return bytes(reply.read(_MAX_DOWNLOAD_BYTES))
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
