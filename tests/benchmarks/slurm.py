"""`POST /v1/plans` beside Slurm's `sbatch --test-only`, for whole nodes of the same 1,280.

Slurm's time is what `sdiag` gives for the request's handler. Spanloom's is all the CPU time of the gateway,
HTTP included. The same nodes are drained in both to fragment the cluster.
"""

import contextlib
import getpass
import json
import os
import re
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import platformdirs

from tests.benchmarks.figures import Figure
from tests.benchmarks.halls import GPUS_PER_NODE, PeerHall
from tests.benchmarks.live import live_region, request, used_cpu_s
from tests.support.nats import free_port

_PACKAGES = ("slurmctld", "slurm-client", "slurm-wlm-basic-plugins")
_NODES = (8, 64, 512)
_TIMES_FASTER = 10
_SLURM_REQUESTS = 30
_OWN_REQUESTS = 1500  # enough to outweigh the 10 ms tick of a process's CPU clock
_SETTINGS = """\
ClusterName=benchmark
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={port}
SlurmdPort={dead_port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
PluginDir={plugins}
StateSaveLocation={folder}
SlurmctldPidFile={folder}/pid
AuthType=auth/none
CredType=cred/none
MailProg=/bin/true
SelectType=select/cons_tres
TopologyPlugin=topology/tree
GresTypes=gpu
ResumeProgram=/bin/true
SuspendProgram=/bin/true
SuspendTime=86400
NodeName=DEFAULT CPUs=64 Sockets=2 CoresPerSocket=32 RealMemory=524288 Gres=gpu:8 State=CLOUD
{nodes}
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def measure():
    hall = PeerHall()
    with live_region(hall.region) as live, _slurm(hall) as slurm:
        idle_ms = _gateway_ms(live, request("GET", "/v1/audit/head"))
        yield Figure("HTTP and the token alone, in a request that does nothing", idle_ms, "ms")
        for case, closed in hall.closed_nodes.items():
            if closed:
                live.call("PATCH", "/v1/clusters/a/drain", {"drained": True, "nodes": closed})
                slurm.drain(closed)
            for nodes in _NODES:
                (own_ms, own), (their_ms, theirs) = _plan(live, nodes), slurm.plan(nodes)
                racks, blocks = hall.spread(own, case, nodes)
                their_racks, their_blocks = hall.spread(theirs, case, nodes)
                what = f"{nodes} nodes, {case}: {own_ms:.2f} ms against Slurm's {their_ms:.2f}"
                yield Figure(what, their_ms / own_ms, "times faster", ("at least", _TIMES_FASTER))
                what = f"  in {blocks} blocks against {their_blocks}, and no more racks"
                yield Figure(what, racks, "racks", ("at most", their_racks))


def _plan(live, nodes):
    data = request("POST", "/v1/plans", {"name": "j", "gpus": nodes * GPUS_PER_NODE})
    (answer,) = live.send_all([data], connections=1)
    return _gateway_ms(live, data), [worker["node"] for worker in json.loads(answer)["workers"]]


def _gateway_ms(live, data):
    began_s = used_cpu_s(live.gateway)
    live.send_all([data] * _OWN_REQUESTS, connections=1)
    return 1000 * (used_cpu_s(live.gateway) - began_s) / _OWN_REQUESTS


class _Client:
    """Slurm's names for the nodes are `n0` onwards, which its host lists can shorten."""

    def __init__(self, hall, environment):
        self._names, self._environment = list(hall.paths), environment

    def run(self, *command):
        done = subprocess.run(command, env=self._environment, capture_output=True, text=True, timeout=120)
        if done.returncode:
            raise RuntimeError(f"{command[0]} said: {done.stderr or done.stdout}")
        return done.stdout + done.stderr

    def drain(self, nodes):
        names = ",".join(f"n{self._names.index(node)}" for node in nodes)
        self.run("scontrol", "update", f"NodeName={names}", "State=DRAIN", "Reason=taken")

    def plan(self, nodes):
        command = ("sbatch", "--test-only", "--exclusive", f"--nodes={nodes}", "--gres=gpu:8", "--wrap=true")
        chosen = re.search(r"on nodes (\S+)", self.run(*command))[1]
        self.run("sdiag", "--reset")
        for _ in range(_SLURM_REQUESTS):
            self.run(*command)
        mean_us = int(re.search(r"REQUEST_JOB_WILL_RUN.*ave_time:(\d+)", self.run("sdiag"))[1])
        names = self.run("scontrol", "show", "hostnames", chosen).split()
        return mean_us / 1000, [self._names[int(name[1:])] for name in names]


@contextlib.contextmanager
def _slurm(hall):
    """A controller with no node daemons, so it can run nothing."""
    root = _unpacked()
    (plugins,) = root.glob("usr/lib/*/slurm-wlm")
    with tempfile.TemporaryDirectory() as name, socket.socket() as dead:
        folder = Path(name)
        dead.bind(("127.0.0.1", 0))  # held, so that a call to a node reaches nobody else
        _configure(folder, hall, plugins=plugins, dead_port=dead.getsockname()[1])
        (folder / "slurmctld").symlink_to(root / "usr/sbin/slurmctld-wlm")  # it acts by its name
        environment = {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "LD_LIBRARY_PATH": str(plugins),
            "PATH": os.pathsep.join(map(str, (folder, root / "usr/bin"))),
        }
        with (
            (folder / "log").open("w") as log,
            subprocess.Popen(["slurmctld", "-D"], env=environment, stdout=log, stderr=log) as controller,
        ):
            try:
                while "Running as primary" not in (said := (folder / "log").read_text()):
                    if controller.poll() is not None:
                        raise RuntimeError(f"slurmctld did not start:\n{said[-2000:]}")
                    time.sleep(0.1)
                yield _Client(hall, environment)
            finally:
                controller.terminate()


def _configure(folder, hall, **settings):
    numbers = {name: number for number, name in enumerate(hall.paths)}
    nodes = "\n".join(f"NodeName=n{number} NodeAddr=127.0.0.1" for number in numbers.values())
    (folder / "slurm.conf").write_text(
        _SETTINGS.format(folder=folder, port=free_port(), user=getpass.getuser(), nodes=nodes, **settings)
    )
    (folder / "gres.conf").write_text(f"NodeName=n[0-{len(numbers) - 1}] Name=gpu File=/dev/nvidia[0-7]\n")
    blocks = {block: [rack for own, rack in hall.racks if own == block] for block, _ in hall.racks}
    switches = [
        *(f"{rack} Nodes=n[{numbers[own[0]]}-{numbers[own[-1]]}]" for (_, rack), own in hall.racks.items()),
        *(f"{block} Switches={','.join(racks)}" for block, racks in blocks.items()),
        f"top Switches={','.join(blocks)}",
    ]
    (folder / "topology.conf").write_text("".join(f"SwitchName={each}\n" for each in switches))


def _unpacked():
    """Debian's packages, unpacked in the user's cache. Nothing is installed, so no service is started."""
    root = platformdirs.user_cache_path("spanloom", ensure_exists=True) / "slurm"
    if not root.exists():
        with tempfile.TemporaryDirectory(dir=root.parent) as name:
            done = subprocess.run(
                ["apt-get", "download", *_PACKAGES], cwd=name, capture_output=True, text=True
            )
            if done.returncode:
                raise RuntimeError(f"cannot fetch Slurm; try `apt-get update` first. {done.stderr}")
            for package in list(Path(name).glob("*.deb")):
                subprocess.run(["dpkg", "--extract", package, "root"], cwd=name, check=True)
            Path(name, "root").rename(root)
    return root
