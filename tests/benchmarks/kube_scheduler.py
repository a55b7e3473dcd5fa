"""Choosing whole nodes for 256 workers among the same 1,280, beside kube-scheduler.

Its time is the sum of its own `scheduling_algorithm_duration_seconds`, which leaves out queueing and binding.
It runs as it comes, and then with each pod preferring its fellows' rack and block. The same nodes are
closed in both to fragment the cluster.
"""

import contextlib
import json
import re
import ssl
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from tests.benchmarks.figures import Figure, cpu_s
from tests.benchmarks.halls import GPUS_PER_NODE, PeerHall
from tests.support import kube
from tests.support.fabrics import occupy, search
from tests.support.kube_nodes import node
from tests.support.nats import free_port
from tests.support.regions import RecordedWorld, job
from tests.support.up import eventually

_WORKERS = 256
_REPEATS = 101
_PODS = "/api/v1/namespaces/default/pods"
_TOGETHER = {
    "podAffinity": {
        "preferredDuringSchedulingIgnoredDuringExecution": [
            {"weight": weight, "podAffinityTerm": {"labelSelector": {}, "topologyKey": level}}
            for level, weight in (("rack", 100), ("block", 10))
        ]
    }
}


def measure():
    hall = PeerHall()
    with (
        tempfile.TemporaryDirectory() as folder,
        kube.control_planes(folder, ["a"], schedulers=False) as planes,
    ):
        plane = planes["a"]
        _send(plane, [("POST", "/api/v1/nodes", _node(name, *path)) for name, path in hall.paths.items()])
        for case, closed in hall.closed_nodes.items():
            cordon = {"spec": {"unschedulable": True}}
            _send(plane, [("PATCH", f"/api/v1/nodes/{name}", cordon) for name in closed])
            own_s, own = _choose(hall, closed)
            racks, blocks = hall.spread(own, case, _WORKERS)
            for manner, affinity in (("as it comes", {}), ("with affinity", _TOGETHER)):
                their_s, theirs = _schedule(plane, affinity)
                their_racks, their_blocks = hall.spread(theirs, case, _WORKERS)
                what = (
                    f"{case}, {manner}: {1000 * own_s:.3f} ms against kube-scheduler's {1000 * their_s:,.0f}"
                )
                yield Figure(what, their_s / own_s, "times faster", ("at least", 1000))
                what = f"  in {blocks} blocks against {their_blocks}, and no more racks"
                yield Figure(what, racks, "racks", ("at most", their_racks))


def _choose(hall, closed):
    """One node changes before each search, so that none finds the index as the last one left it."""
    world, spec = RecordedWorld(hall.region), job("j", _WORKERS * GPUS_PER_NODE)
    occupy(world, *closed)
    times_s = []
    for each in list(world.state.clusters["a"].nodes.values())[:_REPEATS]:
        each.set_excluded(False)
        times_s.append(cpu_s(search, world, spec))
    return median(times_s), [each.name for each in search(world, spec).nodes]


def _node(name, block, rack):
    return node(name, labels={"block": block, "rack": rack}) | {"spec": {}}


def _schedule(plane, affinity):
    """The pods are there first, so that the scheduler need not share the machine with their creation."""
    container = {"name": "main", "image": "none", "resources": {"limits": {"nvidia.com/gpu": GPUS_PER_NODE}}}
    spec = {"containers": [container], "affinity": affinity}
    _send(plane, [("POST", _PODS, {"metadata": {"name": f"w{at}"}, "spec": spec}) for at in range(_WORKERS)])
    with _scheduler(plane) as read:
        eventually(lambda: read("count") >= _WORKERS)
        eventually(lambda: not plane.api.items(f"{_PODS}?fieldSelector=spec.nodeName="))
        took_s = read("sum")
    nodes = [pod["spec"]["nodeName"] for pod in plane.api.items(_PODS)]
    plane.api.call("DELETE", _PODS, {"gracePeriodSeconds": 0})
    return took_s, nodes


@contextlib.contextmanager
def _scheduler(plane):
    """A new one, whose metrics start at zero. Yields their reader."""
    port, config = free_port(), plane.folder / "benchmark.json"
    settings = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "clientConnection": {"kubeconfig": str(plane.kubeconfig), "qps": 2000, "burst": 2000},
        "leaderElection": {"leaderElect": False},
    }
    config.write_text(json.dumps(settings))
    command = [
        kube.programs() / "kube-scheduler",
        f"--config={config}",
        "--bind-address=127.0.0.1",
        f"--secure-port={port}",
        f"--tls-cert-file={plane.certificate}",
        f"--tls-private-key-file={plane.key}",
        "--authorization-always-allow-paths=/metrics",
    ]
    api = kube.Api(f"https://127.0.0.1:{port}", ssl.create_default_context(cafile=plane.certificate))

    def read(part):
        with contextlib.suppress(OSError), api.open("GET", "/metrics") as page:
            pattern = rf"^scheduler_scheduling_algorithm_duration_seconds_{part} (\S+)"
            if found := re.search(pattern, page.read().decode(), re.MULTILINE):
                return float(found[1])
        return 0

    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as scheduler:
        try:
            yield read
        finally:
            scheduler.kill()


def _send(plane, requests):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda each: plane.api.call(*each), requests))
