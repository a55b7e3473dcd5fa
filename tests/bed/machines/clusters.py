"""Starts the bed's network, registry, control planes and nodes, and then runs the given command."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import threading

from tests.bed.machines import device_plugin, dns, images, nodes
from tests.bed.machines.layout import GPUS_PER_NODE, HALL_B, HALLS, NODES, REGISTRY, ROUTER, bed_folder
from tests.support.certificates import certificate
from tests.support.kube import ApiError, Cluster, write_kubeconfig
from tests.support.up import eventually

_ETCD = "http://127.0.0.1:2379"
_PATIENCE_S = 300
# What NVIDIA's GPU Feature Discovery would add, and the pool that the edges select.
_GPU_LABELS = {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3", "pool": "spanloom"}
_GPU_TAINT = {"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}


def main(command):
    print("bed: starting two clusters", flush=True)
    _make_network()
    _start_registry()
    progress = "--experimental-watch-progress-notify-interval=500ms"  # watches time out without it
    _spawn(bed_folder(), "etcd", f"--data-dir={bed_folder() / 'etcd'}", progress)
    apis = {hall: _start_api_server(hall) for hall in HALLS}
    for hall, api in apis.items():
        _wait_for(f"{hall.name}'s API server", lambda api=api: api.open("GET", "/readyz").read())
        _start_controllers(hall)
        threading.Thread(target=dns.keep_zone, args=(hall, api), daemon=True).start()
    images.push()
    with contextlib.ExitStack() as stack:
        for node in NODES.values():
            labels = _GPU_LABELS if node.has_gpus else {}
            # The first cluster's nodes are all needed for NATS.
            spec = {"taints": [_GPU_TAINT] if node.has_gpus and node.hall == HALL_B else []}
            apis[node.hall].call(
                "POST", "/api/v1/nodes", {"metadata": {"name": node.name, "labels": labels}, "spec": spec}
            )
            stack.enter_context(nodes.running(node))
        for node in NODES.values():
            if node.has_gpus:
                threading.Thread(target=device_plugin.serve, args=(node,), daemon=True).start()
        for node in NODES.values():
            _wait_for(f"node {node.name}", lambda node=node: _is_up(apis[node.hall], node))
        print(f"bed: ready. The kubeconfigs are {bed_folder()}/hall-*/admin.kubeconfig", flush=True)
        return subprocess.call(command)


def _make_network():
    """One switch, and a router on it that knows which node has which pods."""
    lines = ["ip link set lo up", "ip link add lan up type bridge", "echo 1 >/proc/sys/net/ipv4/ip_forward"]
    lines += [f"ip address add {address}/16 dev lan" for address in (ROUTER, *(h.address for h in HALLS))]
    for name, node in NODES.items():
        lines += [
            f"ip netns add {name}",
            f"ip link add name {name} up master lan type veth peer name eth0 netns {name}",
            f"ip -n {name} address add {node.address}/16 dev eth0",
            f"ip -n {name} link set lo up",
            f"ip -n {name} link set eth0 up",
            f"ip -n {name} route add default via {ROUTER}",
            f"ip route add {node.pod_range} via {node.address}",
        ]
    subprocess.run(["sh", "-ec", "\n".join(lines)], check=True)


def _start_registry():
    config = bed_folder() / "registry.json"
    storage = {"filesystem": {"rootdirectory": str(bed_folder() / "registry")}}
    config.write_text(json.dumps({"version": "0.1", "storage": storage, "http": {"addr": REGISTRY}}))
    _spawn(bed_folder(), "docker-registry", "serve", config)


def _start_api_server(hall):
    folder, token = hall.folder, secrets.token_hex(16)
    folder.mkdir()
    authority = certificate(folder, f"IP:{hall.address}", "IP:10.96.0.1")
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    cluster = {"server": f"https://{hall.address}:6443", "certificate-authority": str(authority)}
    write_kubeconfig(hall.kubeconfig, cluster, token)
    _spawn(
        folder,
        "kube-apiserver",
        f"--etcd-servers={_ETCD}",
        f"--etcd-prefix=/{hall.name}",
        f"--bind-address={hall.address}",
        f"--advertise-address={hall.address}",
        f"--tls-cert-file={authority}",
        f"--tls-private-key-file={folder / 'tls.key'}",
        f"--token-auth-file={folder / 'tokens.csv'}",
        "--authorization-mode=RBAC",
        "--service-account-issuer=https://kubernetes.default.svc",
        f"--service-account-key-file={folder / 'tls.key'}",
        f"--service-account-signing-key-file={folder / 'tls.key'}",
        "--service-cluster-ip-range=10.96.0.0/16",
        "--kubelet-preferred-address-types=InternalIP",
    )
    return Cluster(hall.name, folder, hall.kubeconfig).api


def _start_controllers(hall):
    common = f"--kubeconfig={hall.kubeconfig}", "--leader-elect=false", "--secure-port=0"
    _spawn(hall.folder, "kube-scheduler", *common)
    _spawn(
        hall.folder,
        "kube-controller-manager",
        *common,
        f"--root-ca-file={hall.folder / 'tls.crt'}",
        f"--service-account-private-key-file={hall.folder / 'tls.key'}",
        "--flex-volume-plugin-dir=/var/lib/volume-plugins",
        "--node-monitor-grace-period=30s",
    )
    _spawn(hall.folder, "coredns", "-conf", dns.write_corefile(hall))


def _is_up(api, node):
    status = api.call("GET", f"/api/v1/nodes/{node.name}")["status"]
    is_ready = any(
        (each["type"], each["status"]) == ("Ready", "True") for each in status.get("conditions", ())
    )
    return is_ready and int(status["allocatable"].get("nvidia.com/gpu", 0)) == GPUS_PER_NODE * node.has_gpus


def _wait_for(what, holds):
    def tried():
        with contextlib.suppress(OSError, ApiError):
            return holds()

    try:
        eventually(tried, every_s=0.5, patience_s=_PATIENCE_S)
    except AssertionError:
        logs = [log for pattern in ("*.log", "*/*.log", "*/*/*.log") for log in bed_folder().glob(pattern)]
        subprocess.run(["tail", "--lines=5", *logs])
        sys.exit(f"bed: {what} did not start. The logs end as above.")


def _spawn(folder, *command):
    """The process ends with the sandbox."""
    with (folder / f"{command[0]}.log").open("ab") as log:
        subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"GOGC": "300"})


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
