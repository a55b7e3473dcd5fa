"""The edge's view of its cluster, kept by informers: its nodes, its own pods, and what other pods use."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

import msgspec
from msgspec import Raw, Struct

from spanloom_edge.backends.kubernetes.client.api import DRA, Api
from spanloom_edge.backends.kubernetes.client.informer import Informer
from spanloom_edge.backends.kubernetes.client.objects import Claim, Json, Key, Pod
from spanloom_edge.backends.kubernetes.discovery import CLOSED_BY_MODE, Discovered, discover
from spanloom_edge.backends.kubernetes.pods import shares, usage
from spanloom_edge.backends.kubernetes.pods.devices import Node, gpus_among
from spanloom_edge.backends.kubernetes.pods.identity import IDENTITY, PREFIX, Identity, PodSet, identify
from spanloom_schemas.log.observations import Restriction
from spanloom_schemas.spec.edge import EdgeConfig
from spanloom_schemas.spec.job import PerWorker
from spanloom_schemas.spec.pod_template import as_requests
from spanloom_schemas.spec.quantity import Amounts

_DRIVER_WITHDRAWN = "its DRA driver has withdrawn its devices"
_OUT_OF_SERVICE = "node.kubernetes.io/out-of-service"
_AUTOSCALERS_TAINTS = {"karpenter.sh/disrupted", "ToBeDeletedByClusterAutoscaler"}
_MILLI_GIB = 2**30  # in thousandths of a byte


class WorkerPod(Struct, frozen=True):
    identity: Identity
    pod: Pod


class ClusterCache:
    """Indexes the watched objects by node and by pod set, and notes which nodes need reporting again."""

    def __init__(self, api: Api, config: EdgeConfig) -> None:
        self._config = config
        self.nodes: dict[str, Node] = {}  # as last discovered
        self.pod_sets: dict[PodSet, dict[int, WorkerPod]] = {}  # the edge's pods, whenever they were made
        self.on_pod_set_changed: Callable[[PodSet], None] = lambda pod_set: None
        # What is booked for a pod that the edge did not create, with its GPUs.
        self.booking_of_other: Callable[[Pod], tuple[PerWorker, tuple[int, ...]] | None] = lambda pod: None
        self.changed = asyncio.Event()
        self.needs_discovery = True
        self.stale_nodes: set[str] = set()  # whose restrictions may have changed
        self._bound: defaultdict[str, dict[Key, Pod]] = defaultdict(dict)  # by node
        self._foreign_devices: set[tuple[str, str, str]] | None = None  # None: to be worked out
        self._last_slices: dict[tuple[str, str], list[Json]] = {}  # by node and driver
        self._nodes = Informer(api, "/api/v1/nodes", _decode_node, self._on_hardware)
        self._slices = Informer(api, f"{DRA}/resourceslices", _decode_slice, self._on_hardware)
        self._pods = Informer(api, "/api/v1/pods", _decode_pod, self._on_pod)
        self._claims = Informer(api, f"{DRA}/resourceclaims", _CLAIM.decode, self._on_claim)
        self.informers = (self._nodes, self._slices, self._pods, self._claims)

    def rediscover(self) -> Discovered:
        """Runs discovery on the cached Nodes and ResourceSlices, and updates `nodes`."""
        self.needs_discovery = False
        slices, driverless = self._stable_slices()
        found = discover(list(self._nodes.items.values()), slices, self._config.discovery)
        before, self.nodes = self.nodes, {}
        for group in found.inventory.groups:
            for name in group.names:
                raw = self._nodes.items["", name]
                addresses = raw["status"].get("addresses", ())
                node = self.nodes[name] = Node(
                    name,
                    found.inventory.profiles[group.profile],
                    found.access[name],
                    raw["metadata"].get("labels", {}),
                    raw["status"].get("allocatable", {}),
                    next((entry["address"] for entry in addresses if entry["type"] == "InternalIP"), None),
                    found.gpu_uuids.get(name, ()),
                    found.closed.get(name, _DRIVER_WITHDRAWN if name in driverless else None),
                )
                if node != before.get(name):
                    self.stale_nodes.add(name)
        return found

    def conditions(self, node: str) -> list[Json]:
        raw = self._nodes.items.get(("", node))
        return raw["status"].get("conditions", []) if raw else []

    def addresses(self, node: str) -> tuple[str, ...]:
        """Returns all of the node's IP addresses and host names."""
        raw = self._nodes.items.get(("", node))
        return tuple(entry["address"] for entry in raw["status"].get("addresses", ())) if raw else ()

    def is_alive(self, node: str) -> bool:
        return any((item["type"], item["status"]) == ("Ready", "True") for item in self.conditions(node))

    def is_cordoned(self, node: str) -> bool:
        return bool(self._nodes.items.get(("", node), {}).get("spec", {}).get("unschedulable"))

    def is_being_removed(self, node: str) -> bool:
        """Returns whether an autoscaler is taking the node away. It waits for workers, and evicts none."""
        raw = self._nodes.items.get(("", node))
        return bool(raw and (raw["metadata"].get("deletionTimestamp") or _AUTOSCALERS_TAINTS & _taints(raw)))

    def is_off(self, node: str) -> bool:
        """Returns whether an operator has vouched that the node runs nothing, or has deleted it."""
        raw = self._nodes.items.get(("", node))
        return raw is None or (_OUT_OF_SERVICE in _taints(raw) and not self.is_alive(node))

    def pods_on(self, node: str) -> list[tuple[Pod, Identity | None]]:
        """Returns the pods that take room on a node, with the identities of those that are the edge's."""
        return [(pod, identify(pod.metadata, self._config)) for pod in self._bound.get(node, {}).values()]

    def share_of(self, node: Node, gpus: int) -> Amounts:
        pods = self.pods_on(node.name)
        in_use = sum(len(identity.gpus) for _, identity in pods if identity)
        return shares.share_of(node, gpus, usage.total(pod for pod, _ in pods), in_use)

    def nodes_with_any(self, ports: Collection[str]) -> list[str]:
        """Returns the nodes on which a pod has one of these host ports."""
        return [node for node, pods in self._bound.items() if {*ports} & {*usage.host_ports(pods.values())}]

    def claim(self, pod_set: PodSet, worker: int) -> Claim | None:
        return self._claims.items.get((pod_set.namespace, pod_set.pod_name(worker)))

    def runs_any(self, labels: dict[str, str]) -> bool:
        """Returns whether any of the edge's pods with these labels has yet to end."""
        pods = (worker.pod for workers in self.pod_sets.values() for worker in workers.values())
        return any(labels.items() <= pod.metadata.labels.items() and not pod.has_ended for pod in pods)

    def restriction(
        self, name: str, booking_of: Callable[[Identity], PerWorker | None], in_slices: Collection[int]
    ) -> Restriction:
        """Returns what is used of a node beyond the gateway's bookings, which `booking_of` gives.

        That includes the edge's own pods once they are not booked, and what admission has added to them.
        """
        node, foreign, booked = self.nodes[name], Amounts(), set[int]()
        known = {*self._claimed_by_others(node), *node.access.tainted_gpus}
        for pod, identity in self.pods_on(name):
            requests = _firm_requests([(pod, identity)])
            booking, gpus = (
                (booking_of(identity), identity.gpus)
                if identity
                else self.booking_of_other(pod) or (None, ())
            )
            if booking:
                booked.update(gpus)
                added = requests - as_requests(booking)
                foreign += Amounts(cpu=added["cpu"], memory=added["memory"] // _MILLI_GIB * _MILLI_GIB)
            else:
                foreign += requests
                known.update(gpus)
        closed = node.closed or CLOSED_BY_MODE.get(self._config.mode)
        return usage.restriction(node, closed, foreign, known, booked, in_slices)

    def why_unavailable(self, name: str, unbound: Collection[WorkerPod]) -> str | None:
        """Returns why these pods cannot run on this node, if so, as a phrase that follows its name."""
        node, bound = self.nodes.get(name), self.pods_on(name)
        if node is None:
            return "has left the cluster"
        if node.closed:
            return f"takes no new work: {node.closed}"
        gpus = {gpu for worker in unbound for gpu in worker.identity.gpus}
        if taken := gpus.intersection((*self._claimed_by_others(node), *node.access.tainted_gpus)):
            return f"has GPU {min(taken)} in another claim, or tainted"
        if ports := {*usage.host_ports(w.pod for w in unbound)} & {
            *usage.host_ports(pod for pod, _ in bound)
        }:
            return f"has the port {min(ports)} taken by another pod"
        wanted = _firm_requests((worker.pod, worker.identity) for worker in unbound)
        if short := usage.shortfall(node, _firm_requests(bound), wanted):
            return f"has too little {short} left beside its other pods"
        return None

    def mark_stale(self, nodes: Collection[str]) -> None:
        self.stale_nodes.update(nodes)
        self.changed.set()

    def _claimed_by_others(self, node: Node) -> list[int]:
        if self._foreign_devices is None:
            claims = (c for c in self._claims.items.values() if not identify(c.metadata, self._config))
            self._foreign_devices = {device for claim in claims for device in claim.devices}
        return gpus_among(node, self._foreign_devices)

    def _stable_slices(self) -> tuple[list[Json], set[str]]:
        """Returns the ResourceSlices, keeping those that a restarting kubelet withdraws, and their nodes."""
        present: defaultdict[tuple[str, str], list[Json]] = defaultdict(list)
        for item in self._slices.items.values():
            present[item["spec"].get("nodeName", ""), item["spec"]["driver"]].append(item)
        withdrawn = {
            source: slices
            for source, slices in self._last_slices.items()
            if source not in present and ("", source[0]) in self._nodes.items
        }
        self._last_slices = withdrawn | present
        return [item for slices in self._last_slices.values() for item in slices], {
            node for node, _ in withdrawn
        }

    def _on_hardware(self, key: Key, old: Json | None, new: Json | None) -> None:
        self.needs_discovery = True
        self.changed.set()

    def _on_claim(self, key: Key, old: Claim | None, new: Claim | None) -> None:
        claim = new or old
        assert claim is not None
        if identity := identify(claim.metadata, self._config):
            self.on_pod_set_changed(identity.pod_set)
        elif (old.devices if old else set()) != (new.devices if new else set()):
            self._foreign_devices = None
            self.mark_stale(self.nodes)

    def _on_pod(self, key: Key, old: Pod | None, new: Pod | None) -> None:
        if old and (node := old.spec.node_name) and self._bound[node].pop(key, None):
            self.mark_stale([node])
        if new and (node := new.spec.node_name) and not new.has_ended:
            self._bound[node][key] = new
            self.mark_stale([node])
        if old and (identity := identify(old.metadata, self._config)):
            workers = self.pod_sets[identity.pod_set]
            del workers[identity.worker]
            if not workers:
                del self.pod_sets[identity.pod_set]
            self.on_pod_set_changed(identity.pod_set)
        if new and (identity := identify(new.metadata, self._config)):
            self.pod_sets.setdefault(identity.pod_set, {})[identity.worker] = WorkerPod(identity, new)
            self.on_pod_set_changed(identity.pod_set)


def _firm_requests(pods: Iterable[tuple[Pod, Identity | None]]) -> Amounts:
    """Returns the pods' requests, less the shares that they would give up."""
    return sum((usage.requested(pod.spec) - shares.spare(pod, identity) for pod, identity in pods), Amounts())


def _taints(node: Json) -> set[str]:
    return {taint["key"] for taint in node.get("spec", {}).get("taints", ())}


_POD, _CLAIM = msgspec.json.Decoder(Pod), msgspec.json.Decoder(Claim)


def _decode_pod(raw: Raw) -> Pod:
    pod = _POD.decode(raw)
    for key in pod.metadata.annotations.keys() - {IDENTITY}:
        del pod.metadata.annotations[key]
    for key in [key for key in pod.metadata.labels if not key.startswith(PREFIX)]:
        del pod.metadata.labels[key]
    return pod


def _decode_node(raw: Raw) -> Json:
    """Decodes a Node without its bulky fields, or those that change with every heartbeat."""
    node = _decode_slice(raw)
    status = node.setdefault("status", {})
    for key in ("images", "volumesInUse", "volumesAttached"):
        status.pop(key, None)
    for condition in status.get("conditions", ()):
        condition.pop("lastHeartbeatTime", None)
    return node


def _decode_slice(raw: Raw) -> Json:
    decoded = msgspec.json.decode(raw, type=Json)
    for key in ("managedFields", "resourceVersion"):
        decoded["metadata"].pop(key, None)
    return decoded
