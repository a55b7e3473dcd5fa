"""Checks that a part's unbound pods still have room on their nodes, and lowers shares to make it."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from http import HTTPStatus

from spanloom_edge.backends.kubernetes.cache import WorkerPod
from spanloom_edge.backends.kubernetes.client.api import ApiError
from spanloom_edge.backends.kubernetes.controllers.context import Context
from spanloom_edge.backends.kubernetes.pods import admission, shares, usage
from spanloom_edge.backends.kubernetes.pods.admission import Refusal
from spanloom_schemas.log.gang import PlacedPart
from spanloom_schemas.log.reasons import Reason


async def make_room(context: Context, placed: PlacedPart, workers: Mapping[int, WorkerPod]) -> Refusal | None:
    """Returns why the pods that are not yet bound cannot be, if so."""
    cache = context.cache
    unbound: defaultdict[str, list[WorkerPod]] = defaultdict(list)
    for index, node in zip(placed.workers, placed.nodes, strict=True):
        if (worker := workers.get(index)) and not worker.pod.spec.node_name:
            unbound[node].append(worker)
    if clash := next(filter(None, map(_port_clash, unbound.values())), None):
        return clash
    problems = {node: why for node, pods in unbound.items() if (why := cache.why_unavailable(node, pods))}
    if problems and (ports := usage.host_ports(w.pod for node in problems for w in unbound[node])):
        # The gateway knows nothing of ports, so it is told of every such node, and one retry is enough.
        problems |= {node: problems.get(node, "") for node in cache.nodes_with_any(ports)}
    for name, pods in () if problems else unbound.items():
        if not await _lower_shares(context, name, pods):
            problems[name] = "has too little left, and another worker's requests cannot be lowered"
    return admission.of_nodes("node_unavailable", problems) if problems else None


async def _lower_shares(context: Context, name: str, unbound: list[WorkerPod]) -> bool:
    """Returns False if the API server refuses. If it does not answer, the next check tries again."""
    node = context.cache.nodes.get(name)
    # One of these may have been bound meanwhile, and must not count twice.
    both = (*((worker.pod, worker.identity) for worker in unbound), *context.cache.pods_on(name))
    pods = {pod.metadata.uid: (pod, identity) for pod, identity in both}.values()
    try:
        for identity, requests in shares.lowered(node, pods) if node else ():
            await context.writer.resize(identity, requests)
    except ApiError as error:
        return not HTTPStatus.BAD_REQUEST <= error.status.code < HTTPStatus.LOCKED
    return True


def _port_clash(workers: list[WorkerPod]) -> Refusal | None:
    takers = Counter(port for worker in workers for port in set(usage.host_ports([worker.pod])))
    if shared := [port for port, count in takers.items() if count > 1]:
        message = f"two workers on one node need its port {min(shared)}: give each a node, or drop the port"
        return Refusal(Reason("port_clash", message), lasting=True)
    return None
