"""Checks what discovery makes of the nodes, and whether their kubelets will admit the edge's workers."""

import asyncio
from collections import defaultdict
from http import HTTPStatus

import msgspec
from msgspec import Struct

from spanloom_edge.backends.kubernetes.client.api import DRA, Api, ApiError, as_api_errors, list_all
from spanloom_edge.backends.kubernetes.client.objects import Json, Namespace
from spanloom_edge.backends.kubernetes.discovery import CLOSED_BY_MODE, Discovered, discover
from spanloom_edge.backends.kubernetes.doctor.findings import Finding
from spanloom_edge.backends.kubernetes.pods.builder import may_lock_memory
from spanloom_schemas.api.region import ClosedNodes
from spanloom_schemas.errors import first_few
from spanloom_schemas.spec.edge import EdgeConfig

# Admission tolerates these for any pod that asks for a GPU.
_NO_PROTECTION = ("nvidia.com/gpu", "amd.com/gpu")
_MAX_KUBELETS = 16  # like nodes come from one image, so one of each kind is asked


class _KubeletConfig(Struct, frozen=True, rename="camel"):
    topology_manager_policy: str = "none"


class _Configz(Struct, frozen=True):
    kubeletconfig: _KubeletConfig


async def check_nodes(api: Api, config: EdgeConfig) -> list[Finding]:
    nodes, slices = await asyncio.gather(
        list_all(api, "/api/v1/nodes"), list_all(api, f"{DRA}/resourceslices")
    )
    found = discover(nodes, slices, config.discovery)
    return [
        *_labels(found),
        *_closed(found, config),
        *_untainted(found, nodes),
        *await _device_classes(api, found),
        *await _memory_locking(api, found, config),
        *await _kubelets(api, found),
    ]


def _labels(found: Discovered) -> list[Finding]:
    inventory = found.inventory
    findings = []
    if found.access:
        gpus = sum(
            len(group.names) * inventory.profiles[group.profile].wiring.gpus for group in inventory.groups
        )
        levels = ", ".join(inventory.levels) or "none"
        message = f"Nodes: {len(found.access):,}. GPUs: {gpus:,}. Levels: {levels}."
        findings.append(Finding("nodes", "ok", message))
    for note in found.notes:
        message = f"{first_few(note.nodes)}: {note.message}" if note.nodes else note.message
        findings.append(Finding("nodes", "warning" if found.access else "failed", message, note.remedy))
    return findings


def _closed(found: Discovered, config: EdgeConfig) -> list[Finding]:
    closed: dict[str, list[str]] = defaultdict(list)
    for node in found.access:
        if why := found.closed.get(node) or CLOSED_BY_MODE.get(config.mode):
            closed[why].append(node)
    findings = []
    for why, names in closed.items():
        remedy = "if the taint marks this pool, add it to `tolerations`" if "has the taint" in why else None
        remedy = "set `mode: active`" if why in CLOSED_BY_MODE.values() else remedy
        findings.append(Finding("nodes", "warning", ClosedNodes.of(why, names).sentence(), remedy))
    return findings


def _untainted(found: Discovered, nodes: list[Json]) -> list[Finding]:
    def is_protected(node: Json) -> bool:
        taints = node.get("spec", {}).get("taints", ())
        return any(t["effect"] != "PreferNoSchedule" and t["key"] not in _NO_PROTECTION for t in taints)

    with_gpus = {name for name, access in found.access.items() if access.gpu_resource or access.gpu_claims}
    names = sorted(with_gpus & {node["metadata"]["name"] for node in nodes if not is_protected(node)})
    message = f"{first_few(names)}: No taint keeps other pods off, so they can take a slice's idle GPUs."
    remedy = "give these nodes a taint of their own, and add it to `tolerations`"
    return [Finding("nodes", "warning", message, remedy)] if names else []


async def _memory_locking(api: Api, found: Discovered, config: EdgeConfig) -> list[Finding]:
    if config.mode == "observe" or not any(
        each.rdma_resources or each.nic_claims for each in found.access.values()
    ):
        return []
    findings = []
    for name in sorted(set(config.namespaces.values())):
        namespace = msgspec.json.decode(await api.get(f"/api/v1/namespaces/{name}"), type=Namespace)
        if not may_lock_memory(config, namespace):
            message = f"Workers in {name} do not get IPC_LOCK, with which RDMA pins their memory."
            remedy = "allow it in `templates.capabilities` and Pod Security, or raise `memlock`"
            findings.append(Finding("nodes", "warning", message, remedy))
    return findings


async def _device_classes(api: Api, found: Discovered) -> list[Finding]:
    sources = (
        source for access in found.access.values() for source in (access.gpu_claims, access.nic_claims)
    )
    findings = []
    for driver, name in sorted({(source.driver, source.device_class) for source in sources if source}):
        try:
            await api.get(f"{DRA}/deviceclasses/{name}")
        except ApiError as error:
            if error.status.code != HTTPStatus.NOT_FOUND:
                message = f"DeviceClass {name} cannot be read: {error}"
                findings.append(Finding("nodes", "unchecked", message))
                continue
            remedy = f"create it, with the selector `device.driver == '{driver}'`, or see `device_classes`"
            findings.append(Finding("nodes", "failed", f"Claims need a DeviceClass called {name}.", remedy))
    return findings


async def _kubelets(api: Api, found: Discovered) -> list[Finding]:
    samples: dict[str, str] = {}
    for group in found.inventory.groups:
        if found.inventory.profiles[group.profile].wiring.gpus:
            for name in (name for name in group.names if name not in found.closed):
                samples.setdefault(group.profile, name)
    asked = (_kubelet(api, found, profile, node) for profile, node in list(samples.items())[:_MAX_KUBELETS])
    return list(dict.fromkeys(await asyncio.gather(*asked)))


async def _kubelet(api: Api, found: Discovered, profile: str, node: str) -> Finding:
    try:
        body = await api.get(f"/api/v1/nodes/{node}/proxy/configz")
        with as_api_errors():
            policy = msgspec.json.decode(body, type=_Configz).kubeletconfig.topology_manager_policy
    except ApiError as error:
        if error.status.code != HTTPStatus.FORBIDDEN:
            return Finding("kubelets", "unchecked", f"{node}: The kubelet's settings cannot be read: {error}")
        # Whoever may get `nodes/proxy` may run commands in any pod, so the edge is never given that.
        remedy = "run this with an administrator's --kubeconfig, and --service-account"
        message = "The edge itself may not read the kubelets' settings."
        return Finding("kubelets", "unchecked", message, remedy)
    numa = found.inventory.profiles[profile].wiring.numa
    setting, has_one_socket = f"{node}: topologyManagerPolicy is {policy}", numa and len(set(numa)) == 1
    # The topology manager aligns what device plugins give out, and knows nothing of claims.
    if has_one_socket or policy == "best-effort" or (policy == "none" and found.access[node].gpu_claims):
        return Finding("kubelets", "ok", f"{setting}.")
    if policy == "none":
        effect = "a worker on part of the node may get GPUs, NICs and CPUs on different sockets"
    else:
        effect = "the kubelet may reject a worker whose devices are on several sockets"
    remedy = "set `topologyManagerPolicy: best-effort` in the kubelet's configuration"
    return Finding("kubelets", "warning", f"{setting}, so {effect}.", remedy)
