"""Turns chosen leaves into a node and a set of devices for each worker."""

from collections.abc import Sequence
from functools import reduce
from itertools import islice
from operator import and_

from spanloom_gateway.core.placement.selection.devices import best_gpus, pin_workers
from spanloom_gateway.core.placement.selection.domains import Selection, select_nodes
from spanloom_gateway.core.topology.bits import pick
from spanloom_gateway.core.topology.cluster import Cluster
from spanloom_gateway.core.topology.node import Availability, Node
from spanloom_gateway.core.topology.shape import SLOTS, WorkerShape, fit_of, island_gpus_in_node, usable_gpus
from spanloom_schemas.log.gang import Devices

# A node is listed once for each of its workers, and those entries are adjacent.
NodesByLeaf = dict[int, Sequence[Node]]


def seat_workers(cluster: Cluster, selection: Selection) -> NodesByLeaf:
    counts = selection.counts
    if selection.only_node is not None:
        ((leaf, workers),) = selection.leaves
        return {leaf: [cluster.leaves[leaf].nodes[selection.only_node]] * workers}
    seated: NodesByLeaf = {}
    leaves, nodes_by_fit = cluster.leaves, counts.nodes_by_fit
    # Large gangs take whole nodes that are all alike, and then there is nothing to choose between.
    fit = min(counts.leaves_by_fit)
    all_alike = len(counts.leaves_by_fit) == 1 and fit & SLOTS == 1
    for leaf, workers in selection.leaves:
        nodes = leaves[leaf].nodes
        if not all_alike:
            seated[leaf] = [
                nodes[at] for at, here in select_nodes(counts, leaf, workers) for _ in range(here)
            ]
        elif workers == len(nodes):
            seated[leaf] = nodes
        else:
            seated[leaf] = [*islice(pick(nodes, nodes_by_fit[leaf][fit]), workers)]
    return seated


def whole_node_devices(clusters: list[Cluster], shape: WorkerShape) -> Devices | None:
    """The one set of devices that workers of this shape can have, if they fill nodes that are all alike."""
    kinds = {kind for cluster in clusters for kind in cluster.types if fit_of(shape, kind.empty_availability)}
    if not shape.gpus or any(kind.gpus > shape.gpus for kind in kinds):
        return None
    devices = {pin_workers(kind, kind.all_gpus, 1, shape.host[2], shape.local_nics)[0] for kind in kinds}
    return devices.pop() if len(devices) == 1 else None


def deal_devices(nodes: Sequence[Node], shape: WorkerShape) -> list[Devices]:
    """Devices for each worker. Those that share a node get its GPUs in the order in which they are listed."""
    if nodes.count(nodes[0]) == len(nodes):
        return list(_pin(shape, nodes[0].availability, len(nodes), rails=0))
    # GPUs of one index share a rail, so workers take those that are free on all their nodes, if they can.
    rails = reduce(and_, {node.free_gpus for node in nodes})
    workers = dict.fromkeys(nodes, 0)
    for node in nodes:
        workers[node] += 1
    hands = {node: iter(_pin(shape, node.availability, count, rails)) for node, count in workers.items()}
    return [next(hands[node]) for node in nodes]


def _pin(shape: WorkerShape, room: Availability, workers: int, rails: int) -> tuple[Devices, ...]:
    kind = room[0]
    free = room[1] & usable_gpus(shape, kind)
    count, island_gpus = workers * shape.gpus, island_gpus_in_node(shape, kind)
    gpus = best_gpus(kind, rails & free, count, island_gpus) if rails else None
    if gpus is None:
        gpus = best_gpus(kind, free, count, island_gpus)
    assert gpus is not None, "the index counted these slots"
    return pin_workers(kind, gpus, workers, shape.host[2], shape.local_nics)
