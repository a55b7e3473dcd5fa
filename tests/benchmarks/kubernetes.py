"""How fast a checkpoint request reaches pods, a large gang is bound, and a large cluster is reported.

    python -m tests.benchmarks.kubernetes

All run against real API servers and schedulers on this machine, which share its cores with the edges.
"""

import contextlib
import json
import statistics
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from tests.support import kube_nodes
from tests.support.kube import control_planes
from tests.support.kube_jobs import python, sleeper
from tests.support.kube_region import PODS, Region, eventually

NODES, PODS_IN_ALL, ROUNDS = 1250, 256, 3
PODS_PER_CLUSTER = PODS_IN_ALL // 2

_TIMED_TRAINER = """
ask()
say(f"polling{rank}")
while not ask("?wait_s=30")["requested"]:
    pass
say(f"told{rank}", time.monotonic())
if rank == 0:
    wait_for("told1")
    say("acknowledged", time.monotonic())
    ask(body={"path": "/ckpt/1", "final": True})
time.sleep(300)
"""


def add_nodes(site, indices):
    """With the bulk of real ones: a labeller's hundred labels and a kubelet's fifty images."""

    def add(index):
        labels = {f"feature.node.kubernetes.io/cpu-cpuid.FLAG{i}": "true" for i in range(100)}
        node = kube_nodes.node(f"{site.name}{index:04}", labels=labels)
        names = [
            [f"example.org/team/image-{i}@sha256:{i:064}", f"example.org/team/image-{i}:1"] for i in range(50)
        ]
        node["status"]["images"] = [{"names": each, "sizeBytes": 10**9} for each in names]
        site.api.call("POST", "/api/v1/nodes", node)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add, indices))


def bound_pods(site):
    """A watch begins with what there is, so one that the server closes for being slow can begin again."""
    while True:
        with site.api.open("GET", f"{PODS}?watch=1&fieldSelector=spec.nodeName!=", timeout_s=600) as lines:
            yield from (json.loads(line)["object"]["metadata"]["name"] for line in lines)


def play_kubelet(site, all_bound):
    """Gives worker 0 its address, and notes when the last pod is bound. No process is started."""
    bound = set()
    for name in bound_pods(site):
        if name.endswith("-0") and name not in bound:
            site.api.call("PATCH", f"{PODS}/{name}/status", {"status": {"podIP": "127.0.0.1"}})
        bound.add(name)
        if len(bound) == PODS_PER_CLUSTER:
            all_bound.append(time.monotonic())
            return


def cpu_s(service):
    return sum(psutil.Process(service.process.pid).cpu_times()[:2])


def cpu_s_by_program():
    used_s = Counter()
    for child in psutil.Process().children():
        words = child.cmdline()
        used_s[words[3] if words[1:3] == ["-m", "spanloom"] else Path(words[0]).name] += sum(
            child.cpu_times()[:2]
        )
    return used_s


def checkpoint_a_gang(region):
    """From the call that suspends it until both workers know, and from their answer until it is logged."""
    folder = Path(tempfile.mkdtemp(dir=region.folder))
    job = region.submit(**python(folder, _TIMED_TRAINER, gpus=2 * kube_nodes.GPUS))
    region.wait_for(job, "running")
    eventually(lambda: len(list(folder.glob("polling*"))) == 2)
    began_s = time.monotonic()
    region.api.call("PATCH", f"/v1/jobs/{job}", {"suspended": True})
    eventually(lambda: region.events("checkpoint.saved", job), every_s=0.02)
    logged_s = time.monotonic()
    region.cancel(job)
    *told_s, answered_s = (float((folder / name).read_text()) for name in ("told0", "told1", "acknowledged"))
    return max(told_s) - began_s, logged_s - answered_s


def bind_a_gang(region):
    gpus, all_bound = PODS_IN_ALL * kube_nodes.GPUS, []
    eventually(lambda: region.fits(gpus=gpus))
    kubelets = [threading.Thread(target=play_kubelet, args=(site, all_bound)) for site in region.sites]
    for kubelet in kubelets:
        kubelet.start()
    began_s, cpu_before_s = time.monotonic(), cpu_s_by_program()
    job = region.submit(**sleeper(gpus=gpus))
    for kubelet in kubelets:
        kubelet.join()
    used_s = cpu_s_by_program() - cpu_before_s
    print("  CPU seconds:", ", ".join(f"{name} {each_s:.2f}" for name, each_s in used_s.most_common()))
    region.api.call("DELETE", f"/v1/jobs/{job}")
    for site in region.sites:
        site.api.call("DELETE", f"{PODS}?gracePeriodSeconds=0")
    return max(all_bound) - began_s, used_s.total()


def report_a_cluster(region):
    site = region.a
    site.edge.stop()
    reports = len(region.events("spine.reported"))
    began_s = time.monotonic()
    site.edge = site.launch_edge()
    eventually(lambda: site.edge.says(f"has found {NODES:,} nodes"), every_s=0.02)
    eventually(lambda: len(region.events("spine.reported")) > reports, every_s=0.02)
    took_s, used_s = time.monotonic() - began_s, cpu_s(site.edge)
    status = Path(f"/proc/{site.edge.process.pid}/status").read_text()
    return took_s, used_s, int(status.partition("VmHWM:")[2].split()[0]) / 1000


def medians(measure, region):
    return [
        statistics.median(column) for column in zip(*(measure(region) for _ in range(ROUNDS)), strict=True)
    ]


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        control_planes(folder, "ab") as planes,
        contextlib.ExitStack() as stack,
    ):
        region = Region(Path(folder), planes, stack)
        for site in region.sites:
            site.add_node(site.name)
            site.edge = site.launch_edge()
        eventually(lambda: region.fits(gpus=2 * kube_nodes.GPUS))
        told_s, logged_s = medians(checkpoint_a_gang, region)
        print(
            f"checkpoint request to both pods: {told_s:.3f} s; acknowledgement to the log: {logged_s:.3f} s"
        )
        eventually(lambda: all(site.is_clean() for site in region.sites))
        for site in region.sites:
            site.remove(f"/api/v1/nodes/{site.kubelet.nodes.pop()}")
            add_nodes(site, range(PODS_PER_CLUSTER))
        took_s, used_s = medians(bind_a_gang, region)
        print(f"{PODS_IN_ALL} pods, submitted to all bound: {took_s:.2f} s (all CPU {used_s:.2f} s)")
        region.a.edge.stop()
        add_nodes(region.a, range(PODS_PER_CLUSTER, NODES))
        took_s, used_s, peak_mb = medians(report_a_cluster, region)
        print(
            f"{NODES} nodes, launched to logged: {took_s:.2f} s (CPU {used_s:.2f} s), peak {peak_mb:.0f} MB"
        )


if __name__ == "__main__":
    main()
