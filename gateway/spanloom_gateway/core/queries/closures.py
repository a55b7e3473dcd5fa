"""The nodes that take no new work, and why."""

from collections import defaultdict
from collections.abc import Iterable

from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.topology.node import CLOSED, Node
from spanloom_schemas.api.region import ClosedNodes


def closed_nodes(state: RegionState, cluster: str) -> list[ClosedNodes]:
    """Returns a cluster's closed nodes by reason, the most numerous first."""
    by_reason = defaultdict[str, list[str]](list)
    for node in state.clusters[cluster].degraded_nodes if cluster in state.clusters else ():
        if node.leaf is not None and node.condition == CLOSED:
            by_reason[_why_closed(node)].append(node.name)
    groups = (ClosedNodes.of(reason, nodes) for reason, nodes in by_reason.items())
    return sorted(groups, key=lambda group: (-group.count, group.reason))


def describe_closed(state: RegionState, clusters: Iterable[str]) -> list[str]:
    return [f"In {name}, {group.sentence()}" for name in clusters for group in closed_nodes(state, name)]


def _why_closed(node: Node) -> str:
    if node.standing == "closed":
        return "jobs keep failing there"
    if node.in_maintenance:
        return "it is out for maintenance"
    return node.closed or ("it is drained" if node.drained else f"it is {node.health}")
