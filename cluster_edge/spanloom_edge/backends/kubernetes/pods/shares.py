"""Gives a worker that requests no CPUs or no memory its GPUs' share of the node.

A pod that requests nothing is the first to be starved or evicted. The gateway books no share, so a share is
lowered in place whenever a booked worker needs the room.
"""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from spanloom_edge.backends.kubernetes.client.objects import Pod
from spanloom_edge.backends.kubernetes.pods import usage
from spanloom_edge.backends.kubernetes.pods.builder import Manifests, quantities
from spanloom_edge.backends.kubernetes.pods.devices import Node
from spanloom_edge.backends.kubernetes.pods.identity import SHARE_LABEL, Identity
from spanloom_schemas.spec.quantity import Amounts, amounts

_RESOURCES = ("cpu", "memory")
_GIVEN_PERCENT = 90  # the rest is for the cluster's own pods
# One byte stays, since a resize cannot make a pod best-effort.
_LEAST = Amounts(memory=1000)


def share_of(node: Node, gpus: int, used: Amounts, gpus_in_use: int) -> Amounts:
    """Returns the share of this many GPUs, which is never more than their part of what is left."""
    whole, installed = amounts(node.allocatable), max(node.profile.wiring.gpus, 1)
    free = max(installed - gpus_in_use, gpus, 1)
    per_gpu = {name: min(whole[name] // installed, (whole[name] - used[name]) // free) for name in _RESOURCES}
    return +Amounts({name: amount * gpus * _GIVEN_PERCENT // 100 for name, amount in per_gpu.items()})


def with_share(manifests: Manifests, share: Amounts) -> Manifests:
    """Returns the manifests with a request for each resource that the worker's container leaves open."""
    metadata, spec = manifests.pod["metadata"], manifests.pod["spec"]
    worker, *sidecars = spec["containers"]
    resources = worker["resources"]
    stated = {*resources["requests"], *resources["limits"]}
    given = Amounts({name: amount for name, amount in share.items() if name not in stated})
    if not given or spec.get("resources"):
        return manifests
    worker = worker | {"resources": resources | {"requests": resources["requests"] | quantities(given)}}
    pod = {
        "metadata": metadata | {"labels": metadata["labels"] | {SHARE_LABEL: ".".join(given)}},
        "spec": spec | {"containers": [worker, *sidecars]},
    }
    return replace(manifests, pod=pod, pod_without_share=manifests.pod)


def spare(pod: Pod, identity: Identity | None) -> Amounts:
    """Returns how much of its requests a pod can be made to give up."""
    if identity is None or pod.metadata.deletion_timestamp:
        return Amounts()
    return _share_in(pod, identity) - _LEAST


def lowered(node: Node, pods: Iterable[tuple[Pod, Identity | None]]) -> Iterator[tuple[Identity, Amounts]]:
    """Yields the new requests with which these pods all fit the node. Every share gives in proportion."""
    spares = [(pod, identity, spare(pod, identity)) for pod, identity in pods]
    excess = usage.total(pod for pod, _, _ in spares) - amounts(node.allocatable)
    total = sum((amount for _, _, amount in spares), Amounts())
    for pod, identity, amount in spares:
        cuts = {name: min(-(-amount[name] * excess[name] // total[name]), amount[name]) for name in amount}
        if identity and any(cuts.values()):
            share = _share_in(pod, identity)
            yield identity, Amounts({name: share[name] - cut for name, cut in cuts.items() if cut})


def _share_in(pod: Pod, identity: Identity) -> Amounts:
    names = pod.metadata.labels.get(SHARE_LABEL, "").split(".")
    requests = next((c.resources.requests for c in pod.spec.containers if c.name == identity.container), {})
    return amounts({name: text for name, text in requests.items() if name in names})
