"""Runs a command in namespaces and cgroups of its own. The bed is one sandbox, and each node is another."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from tests.support.up import eventually

_CONTROLLERS = {"cpu", "cpuacct", "cpuset", "memory", "devices", "freezer", "blkio", "pids"}
_UNSHARE = ["unshare", "--mount", "--pid", "--uts", "--ipc", "--cgroup", "--kill-child", "--mount-proc"]


class RefusedError(Exception):
    pass


def check_rights():
    if sys.platform != "linux" or os.geteuid() != 0:
        raise RefusedError("it needs root on Linux, to make namespaces and cgroups")
    if missing := _CONTROLLERS.difference(*(name.split(",") for name in _own_cgroups())):
        raise RefusedError(f"it needs cgroup v1, and found none for {', '.join(sorted(missing))}")
    tried = subprocess.run([*_UNSHARE, "--net", "true"], capture_output=True, text=True)
    if tried.returncode:
        raise RefusedError(f"it may not make namespaces ({tried.stderr.strip()})")


@contextlib.contextmanager
def sandbox(name, command, *, network=None, **options):
    """Yields the process. Its mounts, children and cgroups end with the block.

    `network` names a network namespace for it to join.
    """
    with contextlib.ExitStack() as stack:
        parents = _own_cgroups()
        cgroups = [stack.enter_context(_cgroup(parent / name)) for parent in parents.values()]

        def join():
            for cgroup in cgroups:
                (cgroup / "cgroup.procs").write_text("0")

        line = ["setpriv", "--pdeathsig=KILL"]
        line += ["nsenter", f"--net=/run/netns/{network}"] if network else []
        line += [*_UNSHARE, "bash", Path(__file__).with_name("sandbox.sh"), " ".join(parents), *command]
        process = stack.enter_context(subprocess.Popen(line, preexec_fn=join, **options))
        stack.callback(process.kill)
        yield process


def _own_cgroups():
    """Returns this process's cgroup in each hierarchy that a kubelet uses."""
    rows = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    return {
        hierarchy: Path(f"/sys/fs/cgroup/{hierarchy}{path}")
        for _, hierarchy, path in rows
        if _CONTROLLERS.intersection(hierarchy.split(","))
    }


@contextlib.contextmanager
def _cgroup(folder):
    try:
        folder.mkdir()
    except OSError as error:
        raise RefusedError(f"it may not make a cgroup ({error})") from error
    try:
        for setting in (folder / "cpuset.cpus", folder / "cpuset.mems"):
            if setting.exists():
                setting.write_text((folder.parent / setting.name).read_text())
        yield folder
    finally:
        eventually(lambda: _remove(folder))


def _remove(cgroup):
    """Returns False while killed processes are still leaving it."""
    with contextlib.suppress(OSError):
        for folder, _, _ in os.walk(cgroup, topdown=False):
            Path(folder).rmdir()
    return not cgroup.exists()
