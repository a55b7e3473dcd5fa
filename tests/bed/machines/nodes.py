"""A node: containerd, a kubelet and kube-proxy, in a sandbox with a network namespace of its own."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import psutil

from tests.bed.machines import programs
from tests.bed.machines.images import BUSYBOX
from tests.bed.machines.layout import REGISTRY
from tests.bed.machines.sandbox import sandbox

_CONTAINERD = """
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{bin_dir = "{plugins}", conf_dir = "{folder}/cni"}}
registry = {{config_path = "{folder}/registries"}}
"""


def running(node):
    """Returns a context in which the node runs."""
    files = {
        "containerd.toml": _CONTAINERD.format(
            pause=BUSYBOX, plugins=programs.cni_plugins(), folder=node.folder
        ),
        "registries/docker.io/hosts.toml": f'server = "http://{REGISTRY}"\n[host."http://{REGISTRY}"]',
        "cni/pods.conflist": json.dumps(_pod_network(node)),
        "kubelet.json": json.dumps(_kubelet(node)),
        "kube-proxy.json": json.dumps(_proxy(node)),
    }
    for name, text in files.items():
        (node.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (node.folder / name).write_text(text)
    (node.folder / "log").mkdir()
    subprocess.run(["mount", "--mkdir", "-t", "tmpfs", node.name, node.folder / "lib"], check=True)
    command = ["bash", Path(__file__).with_name("node.sh"), node.name, node.address, node.folder]
    return sandbox(node.name, command, network=node.name, env=os.environ | {"GOGC": "300"})


@contextlib.contextmanager
def kubelet_killed(node):
    """Sends the kubelet SIGKILL, and lets it start again after the block. Its containers run on."""
    (node.folder / "kubelet.off").touch()
    try:
        config = str(node.folder / "kubelet.json")
        (kubelet,) = (
            each for each in psutil.process_iter(["cmdline"]) if config in (each.info["cmdline"] or ())
        )
        kubelet.kill()
        yield
    finally:
        (node.folder / "kubelet.off").unlink()


def _pod_network(node):
    addresses = {"type": "host-local", "subnet": node.pod_range, "routes": [{"dst": "0.0.0.0/0"}]}
    return {"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": addresses}]}


def _kubelet(node):
    return {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "clusterDNS": [node.hall.address],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "nodeLeaseDurationSeconds": 20,
        "nodeStatusUpdateFrequency": "3s",
        # Nothing outside the bed can reach it.
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        # The rest keeps it from changing, or depending on, the machine.
        "protectKernelDefaults": True,
        "makeIPTablesUtilChains": False,
        "volumePluginDir": "/var/lib/volume-plugins",
        "failSwapOn": False,
        "oomScoreAdj": 0,
        "maxOpenFiles": 4096,
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "100Mi"},
    }


def _proxy(node):
    return {
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "clientConnection": {"kubeconfig": str(node.hall.kubeconfig)},
        "mode": "nftables",
        "clusterCIDR": f"10.{node.hall.number}.0.0/16",
        # Zeros leave the machine's settings alone.
        "conntrack": {"maxPerCore": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"},
        "oomScoreAdj": 0,
    }
