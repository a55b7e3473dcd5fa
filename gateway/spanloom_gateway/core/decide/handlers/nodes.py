"""Looks up the nodes that an operator has named."""

from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.core.state.region import RegionState
from spanloom_schemas.errors import describe_unknown


def find_nodes(
    state: RegionState, cluster_name: str, names: tuple[str, ...], domain: tuple[str, ...]
) -> tuple[str, ...]:
    """Returns the named nodes and those of the domain, each once. Raises RefusedError."""
    cluster = state.clusters.get(cluster_name)
    if cluster is None:
        raise RefusedError("not_found", describe_unknown("cluster", cluster_name, state.clusters))
    for name in names:
        if name not in cluster.nodes:
            raise RefusedError(
                "not_found", f"in {cluster.name}: {describe_unknown('node', name, cluster.nodes)}"
            )
    groups, depth = cluster.inventory.groups, len(domain)
    inside = [name for group in groups if depth and group.path[:depth] == domain for name in group.names]
    if depth and not inside:
        known = {"/".join(group.path[:depth]) for group in groups}
        raise RefusedError(
            "not_found", f"in {cluster.name}: {describe_unknown('domain', '/'.join(domain), known)}"
        )
    return tuple(dict.fromkeys((*names, *inside)))
