"""Adds up what pods request of a node, as kube-scheduler does."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from spanloom_edge.backends.kubernetes.client.objects import Pod, PodSpec
from spanloom_edge.backends.kubernetes.client.quantity import parse_quantity
from spanloom_edge.backends.kubernetes.pods.devices import Node
from spanloom_schemas.log.observations import Restriction
from spanloom_schemas.values import from_milli

Amounts = Counter[str]  # in thousandths, by resource


def amounts(quantities: Mapping[str, str] | None) -> Amounts:
    return Counter({name: round(parse_quantity(text) * 1000) for name, text in (quantities or {}).items()})


def requested(spec: PodSpec) -> Amounts:
    """Returns a pod's effective requests. Init containers run in turn, beside the sidecars before them."""
    peak, running = Amounts(), Amounts()
    for container in spec.init_containers:
        with_it = running + amounts(container.resources.requests)
        peak |= with_it
        if container.restart_policy == "Always":
            running = with_it
    for container in spec.containers:
        running += amounts(container.resources.requests)
    whole_pod = amounts(spec.resources.requests if spec.resources else None)
    return (peak | running | whole_pod) + amounts(spec.overhead) + Counter(pods=1000)


def total(pods: Iterable[Pod]) -> Amounts:
    return sum((requested(pod.spec) for pod in pods), Amounts())


def shortfall(node: Node, used: Amounts, wanted: Amounts) -> str | None:
    """Returns the first resource of which the node has too little left, if any."""
    allocatable = amounts(node.allocatable)
    return next((name for name in sorted(+wanted) if used[name] + wanted[name] > allocatable[name]), None)


def restriction(
    node: Node, closed: str | None, foreign: Amounts, known: Collection[int], booked: Collection[int]
) -> Restriction:
    """Returns what foreign pods take of a node. They hold `known` GPUs, and the edge's pods `booked` ones.

    A device plugin does not say which GPUs it gave out, so unbooked ones are assumed first.
    """
    unknown = max(foreign[node.access.gpu_resource or ""] // 1000 - len(known), 0)
    gpus = range(node.profile.wiring.gpus)
    assumed = sorted((gpu for gpu in gpus if gpu not in known), key=lambda gpu: (gpu in booked, -gpu))
    return Restriction(
        node.name,
        closed,
        tuple(sorted([*(gpu for gpu in gpus if gpu in known), *assumed[:unknown]])),
        from_milli(foreign["cpu"]),
        from_milli(-(-foreign["memory"] // 2**30)),
    )
