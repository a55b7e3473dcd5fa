"""Checks whether every live gateway and edge can work with a newer format of the log."""

from spanloom_gateway.core.commands import RefusedError
from spanloom_schemas.api.failover import Processes

_MAX_EDGE_LAG = 1


def format_to_finalise(processes: Processes) -> int:
    """Returns the newest format that any gateway knows. Raises RefusedError if a process is too old."""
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
        elif edge.format < newest - _MAX_EDGE_LAG:
            obstacles.append(f"the edge of {edge.cluster} writes format {edge.format}")
    if obstacles:
        raise RefusedError(
            "conflict",
            f"format {newest} cannot be finalised: {'; '.join(obstacles)}. Every gateway must know it, and "
            f"every edge must write format {newest - _MAX_EDGE_LAG} or newer",
        )
    return newest


def unchecked_edges(processes: Processes) -> list[str]:
    """Returns a warning for each silent edge, whose version is unknown."""
    return [
        f"Cluster {edge.cluster} is silent, so its edge's version is unchecked."
        for edge in processes.edges
        if edge.silent
    ]
