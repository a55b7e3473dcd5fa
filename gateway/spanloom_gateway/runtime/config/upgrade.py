"""Whether every live process could bear a newer format of the log."""

from spanloom_gateway.core.commands import RefusedError
from spanloom_schemas.api.failover import Processes

_EDGES_MAY_LAG_BY = 1


def format_to_finalise(processes: Processes) -> int:
    """The newest that any gateway knows. Raises RefusedError, which names each process in the way."""
    newest = max(processes.format, *(gateway.format for gateway in processes.gateways))
    if newest == processes.format:
        return newest
    obstacles = [
        f"gateway {gateway.name} knows only format {gateway.format}"
        for gateway in processes.gateways
        if gateway.format < newest
    ]
    for edge in processes.edges:
        if edge.silent:
            continue
        if edge.format is None:
            obstacles.append(f"the edge of {edge.cluster} has not said which format it writes")
        elif edge.format < newest - _EDGES_MAY_LAG_BY:
            obstacles.append(f"the edge of {edge.cluster} writes format {edge.format}")
    if obstacles:
        raise RefusedError(
            "conflict",
            f"format {newest} cannot be finalised: {'; '.join(obstacles)}. Every gateway must know it, and "
            f"every edge must write format {newest - _EDGES_MAY_LAG_BY} or newer",
        )
    return newest


def unchecked_edges(processes: Processes) -> list[str]:
    return [
        f"Cluster {edge.cluster} is silent, so its edge's version is unchecked."
        for edge in processes.edges
        if edge.silent
    ]
