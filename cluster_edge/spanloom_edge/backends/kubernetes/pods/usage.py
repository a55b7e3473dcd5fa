"""Adds up what pods take of a node, as kube-scheduler does."""

from collections.abc import Collection, Iterable

from spanloom_edge.backends.kubernetes.client.objects import Pod, PodSpec
from spanloom_edge.backends.kubernetes.pods.devices import Node
from spanloom_schemas.log.observations import Restriction
from spanloom_schemas.spec.pod_template import as_per_worker
from spanloom_schemas.spec.quantity import Amounts, amounts, effective_requests


def requested(spec: PodSpec) -> Amounts:
    requests = effective_requests(
        (amounts(container.resources.requests) for container in spec.containers),
        ((amounts(each.resources.requests), each.restart_policy) for each in spec.init_containers),
        amounts(spec.resources.requests if spec.resources else None),
    )
    return requests + amounts(spec.overhead) + Amounts(pods=1000)


def host_ports(pods: Iterable[Pod]) -> list[str]:
    """Returns the ports of their node that the pods take, such as `8000/TCP`, once for each taker."""
    containers = (each for pod in pods for each in (*pod.spec.containers, *pod.spec.init_containers))
    return [
        f"{port.host_port}/{port.protocol}" for each in containers for port in each.ports if port.host_port
    ]


def total(pods: Iterable[Pod]) -> Amounts:
    return sum((requested(pod.spec) for pod in pods), Amounts())


def shortfall(node: Node, used: Amounts, wanted: Amounts) -> str | None:
    """Returns the first resource of which the node has too little left, if any."""
    allocatable = amounts(node.allocatable)
    return next((name for name in sorted(+wanted) if used[name] + wanted[name] > allocatable[name]), None)


def restriction(
    node: Node, closed: str | None, foreign: Amounts, known: Collection[int], *booked: Collection[int]
) -> Restriction:
    """Returns what foreign pods take of a node. They are `known` to hold some GPUs.

    A device plugin does not say which GPUs it gave out, so those that are not `booked` are assumed first,
    and those in the first of these sets last.
    """
    unknown = max(foreign[node.access.gpu_resource or ""] // 1000 - len(known), 0)
    gpus, host = range(node.profile.wiring.gpus), as_per_worker(foreign)
    candidates = (gpu for gpu in gpus if gpu not in known)
    assumed = sorted(candidates, key=lambda gpu: (*(gpu in each for each in booked), -gpu))
    taken = sorted([*(gpu for gpu in gpus if gpu in known), *assumed[:unknown]])
    return Restriction(node.name, closed, tuple(taken), host.cpus, host.memory_gib, node.access.missing_gpus)
