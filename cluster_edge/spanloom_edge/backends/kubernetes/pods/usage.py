"""What pods take of a node, counted as kube-scheduler counts it. The API server itself counts nothing."""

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
    """Init containers run one by one, each beside the sidecars that started before it."""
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
    """The first resource of which the node has too little left."""
    allocatable = amounts(node.allocatable)
    return next((name for name in sorted(+wanted) if used[name] + wanted[name] > allocatable[name]), None)


def restriction(
    node: Node, closed: str | None, foreign: Amounts, known: Collection[int], ours: Collection[int]
) -> Restriction:
    """`known` are GPUs that others are known to have, and `ours` those of the edge's own bound pods.

    A device plugin does not say which GPUs it gave, so any that are not ours stand in for them.
    """
    unknown = max(foreign[node.access.gpu_resource or ""] // 1000 - len(known), 0)
    gpus = range(node.profile.wiring.gpus)
    stand_ins = sorted((gpu for gpu in gpus if gpu not in known), key=lambda gpu: (gpu in ours, -gpu))
    return Restriction(
        node.name,
        closed,
        tuple(sorted([*(gpu for gpu in gpus if gpu in known), *stand_ins[:unknown]])),
        from_milli(foreign["cpu"]),
        from_milli(-(-foreign["memory"] // 2**30)),
    )
