"""The bed's programs, fetched into the user's cache on first use. None is installed on the machine."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import platformdirs

from spanloom.local.nats_debian import find_mirrors
from tests.bed.machines.sandbox import RefusedError
from tests.support import conda, kube
from tests.support.nats import nats_binary

_GO_PROGRAMS = "containerd", "containerd-shim-runc-v2", "ctr", "docker-registry"


def fetch():
    """Returns the folders to put on PATH."""
    nats_binary(), nats_server(), python_root()
    return kube.programs(), _from_conda(), _from_debian()


def cni_plugins():
    return _from_conda().parent / "lib/cni"


def debian_root():
    packages = "containerd", "docker-registry", "nftables", "iproute2", "netavark", "busybox-static"
    return _unpacked("bed-tools", *packages)


def python_root():
    """Stands in for python:3.11-slim, which is also Debian with a Python."""
    system = "base-files", "base-passwd", "coreutils", "dash", "libc-bin", "login", "netbase", "passwd"
    return _unpacked("bed-python", "python3-venv", "python-is-python3", *system)


def nats_server():
    """Debian's stable releases have none as new as the chart's."""
    return next(_unpacked("bed-nats", "nats-server", suite="unstable").glob("usr/*bin/nats-server"))


def _from_conda():
    return conda.installed(
        "bed-1.34", "kubernetes-client 1.34.*", "runc", "coredns", "buildah", "cni-plugins"
    )


def _from_debian():
    """Go's programs need only the machine's libc. The others are started with their own libraries."""
    root = debian_root()
    (folder := root / "programs").mkdir(exist_ok=True)
    loader = next(root.glob("lib/*/ld-linux*"))
    libraries = f"{loader.parent}:{root}/usr/lib/{loader.parent.name}"
    starts = {name: f'"{root}/usr/bin/{name}"' for name in _GO_PROGRAMS}
    for name, path in (("ip", "bin/ip"), ("nft", "usr/sbin/nft")):
        starts[name] = f'"{loader}" --library-path "{libraries}" "{root / path}"'
    for name, start in starts.items():
        (folder / name).write_text(f'#!/bin/sh\nexec {start} "$@"\n')
        (folder / name).chmod(0o755)
    return folder


def _unpacked(name, *packages, suite=None):
    """Returns a folder with the files of these Debian packages, and of all that they depend on."""
    root = platformdirs.user_cache_path("spanloom", ensure_exists=True) / name
    if root.exists():
        return root
    if not shutil.which("apt-get"):
        raise RefusedError("it needs Debian's apt-get, to fetch containerd")
    with tempfile.TemporaryDirectory(dir=root.parent) as scratch:
        apt = ["apt-get", "-qq", "--yes", "--no-install-recommends", "-oAPT::Sandbox::User=root"]
        apt += [
            f"-oDir::Cache={scratch}",
            f"-oDir::State::Lists={scratch}/lists",
            "-oDir::State::Status=/dev/null",
        ]
        Path(scratch, "lists").mkdir()
        if suite:
            Path(scratch, "own.list").write_text(f"deb {find_mirrors()[0]} {suite} main\n")
            apt += [f"-oDir::Etc::SourceList={scratch}/own.list", "-oDir::Etc::SourceParts=/dev/null"]
        subprocess.run([*apt, "update"], check=True)
        subprocess.run([*apt, "--download-only", "install", *packages], check=True)
        for package in Path(scratch).glob("archives/*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, f"{scratch}/root"], check=True)
        Path(scratch, "root").rename(root)
    return root
